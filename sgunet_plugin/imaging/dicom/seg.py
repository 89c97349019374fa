"""Writing a mask as a binary DICOM Segmentation."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import highdicom
import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import unpack_bits
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds

from sgunet_plugin import __version__
from sgunet_plugin.findings import Finding
from sgunet_plugin.imaging.dicom import derived
from sgunet_plugin.imaging.dicom.elements import quiet_pydicom
from sgunet_plugin.imaging.dicom.headers import Slice
from sgunet_plugin.imaging.dicom.regular import seg_findings
from sgunet_plugin.imaging.dicom.stacks import mean_gap, usual_gap
from sgunet_plugin.imaging.organs import coding, colour
from sgunet_plugin.imaging.volume import Volume

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result

ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
MAX_COMMENT_BYTES = 10240
LOSSY = ("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod")


@quiet_pydicom()
def write_seg(
    result: "Result | Volume", path: Path, scan: Volume | None = None, uid_seed: str | None = None
) -> Sequence[Finding]:
    """Segments are numbered from 1 in the order of their label values. An absent organ's segment has no voxels.

    The mask is put on the slices of `scan`, or of the scan that it came from. Returns the findings in the file.
    """
    result = derived.on_its_scan(result, scan)
    mask, layers = derived.mask_of(result), derived.layers_of(result)
    result = result.noting(*seg_findings(mask.grid))
    labels = [derived.labels_by_slice(layer) for layer in layers]
    names = derived.label_names(mask, {value for by_slice in labels for values in by_slice for value in values})
    instance = derived.new_instance(result, derived.Kind.ORGANS, uid_seed)
    segments = [_segment(number, *label, result) for number, label in enumerate(names.items(), 1)]
    seg, *others = (
        _segmentation(layer, [i for i, values in enumerate(by_slice) if values], list(names), segments, instance)
        for layer, by_slice in zip(layers, labels, strict=True)
    )
    if others:
        _merge(seg, others)
    seg.update(instance)
    seg.ImageComments = derived.comments(result, MAX_COMMENT_BYTES)
    if mask.header.dataset.get(LOSSY[0]) == "01":
        for keyword in filter(mask.header.dataset.get, LOSSY):
            seg.add(mask.header.dataset[keyword])
    _refer_to(mask.header.slices, seg)
    derived.save(seg, path, uid.ExplicitVRLittleEndian, names)
    return result.findings


def _segmentation(mask: Volume, filled: list[int], values: list[int], segments: list, instance: Dataset) -> Dataset:
    slices = mask.header.slices
    # A SEG must have a frame, so an empty mask keeps two slices: enough to state their spacing.
    span = slice(filled[0], filled[-1] + 1) if filled else slice(0, 2)
    # Readers that assume a regular grid take this for its spacing. With a slice missing, the mean would misplace all.
    thickness = mean_gap(slices) if mask.grid.slice_positions is None else usual_gap(slices)
    return highdicom.seg.Segmentation(
        source_images=[_stand_in(slices, i, thickness, instance) for i in range(span.start, span.stop)],
        pixel_array=_renumbered(mask.voxels[span], values),
        segmentation_type="BINARY",
        segment_descriptions=segments,
        omit_empty_frames=bool(filled),
        series_instance_uid=instance.SeriesInstanceUID,
        series_number=instance.SeriesNumber,
        sop_instance_uid=instance.SOPInstanceUID,
        instance_number=instance.InstanceNumber,
        manufacturer=instance.Manufacturer,
        manufacturer_model_name=instance.ManufacturerModelName,
        software_versions=__version__,
        device_serial_number=instance.DeviceSerialNumber,
        content_label="SEGMENTATION",
    )


def _merge(seg: Dataset, others: list[Dataset]) -> None:
    """Add other layers' frames. highdicom would take overlapping segments only as a whole volume for each."""
    parts = [seg, *others]
    bits = [unpack_bits(part.PixelData)[: part.NumberOfFrames * seg.Rows * seg.Columns] for part in parts]
    frames = [frame for part in parts for frame in part.PerFrameFunctionalGroupsSequence]
    indices = [int(_source_image(frame).ReferencedSOPInstanceUID) for frame in frames]
    for frame, rank in zip(frames, np.unique(indices, return_inverse=True)[1].tolist(), strict=True):
        content = frame.FrameContentSequence[0]
        content.DimensionIndexValues = [content.DimensionIndexValues[0], rank + 1]
    seg.PixelData = np.packbits(np.concatenate(bits), bitorder="little").tobytes()
    seg.PerFrameFunctionalGroupsSequence, seg.NumberOfFrames, seg.SegmentsOverlap = frames, len(frames), "YES"


def load_tables() -> None:
    """highdicom loads the standard's tables on first use, which takes longer than writing a SEG."""
    blank = highdicom.SOPClass("1", "1", 1, "1", uid.SegmentationStorage, 1, "SEG")
    blank.copy_patient_and_study_information(blank)


def _stand_in(slices: list[Slice], index: int, thickness: float, instance: Dataset) -> Dataset:
    """A slice's geometry as a plain image whose UID is its index, for `_refer_to` to replace.

    highdicom refuses, or logs, much that real headers hold, and takes neither part of a multi-frame image nor several.
    """
    first = slices[0]
    return derived.item(
        **dict.fromkeys(derived.REQUIRED) | {"StudyInstanceUID": instance.StudyInstanceUID},
        SeriesInstanceUID=first.key.series_uid,
        FrameOfReferenceUID=instance.FrameOfReferenceUID,
        SOPClassUID=uid.CTImageStorage,
        SOPInstanceUID=str(index),
        Rows=first.shape[0],
        Columns=first.shape[1],
        PixelSpacing=_decimals(first.spacing),
        SliceThickness=format_number_as_ds(round(float(thickness), 6)),
        ImageOrientationPatient=_decimals(first.orientation),
        ImagePositionPatient=_decimals(slices[index].position),
    )


def _source_image(frame: Dataset) -> Dataset:
    return frame.DerivationImageSequence[0].SourceImageSequence[0]


def _refer_to(slices: list[Slice], seg: Dataset) -> None:
    images = list(map(_source_image, seg.PerFrameFunctionalGroupsSequence))
    # Segments on one slice may share an item, so read every index before replacing any.
    for image, index in [(image, int(image.ReferencedSOPInstanceUID)) for image in images]:
        image.update(derived.reference(slices[index]))
    instances = {image.sop_uid: image for image in slices}.values()
    seg.SourceImageSequence = [derived.reference(image, with_frame=False) for image in instances]
    seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence = seg.SourceImageSequence


def _renumbered(voxels: np.ndarray, values: list[int]) -> np.ndarray:
    dtype = np.min_scalar_type(len(values))
    if values[-1] == len(values):
        return voxels.astype(dtype, copy=False)
    numbers = np.zeros(values[-1] + 1, dtype)
    numbers[values] = range(1, len(values) + 1)
    return numbers[voxels]


def _segment(number: int, value: int, name: str, result: "Result | Volume") -> highdicom.seg.SegmentDescription:
    category, kind, laterality = coding(name)
    segment = highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=name,
        segmented_property_category=Code(category.value, "SCT", category.meaning),
        segmented_property_type=Code(kind.value, "SCT", kind.meaning),
        algorithm_type=derived.algorithm_type(result),
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            derived.PRODUCT, ARTIFICIAL_INTELLIGENCE, derived.model_of(result) or __version__
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*colour(name, value)),
    )
    segment.SegmentDescription = f"{derived.LABEL_VALUE}{value}"
    if laterality:
        kind_item = segment.SegmentedPropertyTypeCodeSequence[0]
        kind_item.SegmentedPropertyTypeModifierCodeSequence = [derived.code_item(laterality)]
    return segment


def _decimals(numbers: np.ndarray) -> list[str]:
    return [format_number_as_ds(number) for number in numbers.tolist()]
