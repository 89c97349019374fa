"""Writing a mask as a binary DICOM Segmentation."""

from pathlib import Path
from typing import TYPE_CHECKING

import highdicom
import numpy as np
from pydicom import Dataset, uid
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds

from sgunet_plugin import __version__
from sgunet_plugin.imaging.dicom import derived
from sgunet_plugin.imaging.dicom.elements import quiet_pydicom
from sgunet_plugin.imaging.dicom.headers import Slice
from sgunet_plugin.imaging.dicom.stacks import depths, mean_gap
from sgunet_plugin.imaging.organs import coding, colour
from sgunet_plugin.imaging.volume import Volume

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result

ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
MAX_COMMENT_BYTES = 10240
LOSSY = ("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod")


@quiet_pydicom()
def write_seg(result: "Result | Volume", path: Path) -> None:
    """Segments are numbered from 1 in the order of their label values. An absent organ's segment has no voxels."""
    mask = derived.mask_of(result)
    slices = derived.slices_of(mask)
    labels = derived.labels_by_slice(mask)
    names = derived.label_names(mask, set().union(*labels))
    # A SEG must have a frame, so an empty mask keeps two slices: enough to state their spacing.
    filled = [index for index, values in enumerate(labels) if values]
    span = slice(filled[0], filled[-1] + 1) if filled else slice(0, 2)
    instance = derived.new_instance(mask)
    # Readers that assume a regular grid take this for its spacing. With a slice missing, the mean would misplace all.
    thickness = mean_gap(slices) if mask.grid.slice_positions is None else float(np.median(np.diff(depths(slices))))
    seg = highdicom.seg.Segmentation(
        source_images=[_stand_in(slices, i, thickness, instance) for i in range(span.start, span.stop)],
        pixel_array=_renumbered(mask.voxels[span], list(names)),
        segmentation_type="BINARY",
        segment_descriptions=[_segment(number, *label) for number, label in enumerate(names.items(), 1)],
        omit_empty_frames=bool(filled),
        series_instance_uid=instance.SeriesInstanceUID,
        series_number=instance.SeriesNumber,
        sop_instance_uid=instance.SOPInstanceUID,
        instance_number=instance.InstanceNumber,
        manufacturer=instance.Manufacturer,
        manufacturer_model_name=instance.ManufacturerModelName,
        software_versions=instance.SoftwareVersions,
        device_serial_number=instance.DeviceSerialNumber,
        content_label="SEGMENTATION",
    )
    seg.update(instance)
    seg.ImageComments = derived.comments(result, MAX_COMMENT_BYTES)
    if mask.header.dataset.get(LOSSY[0]) == "01":
        for keyword in filter(mask.header.dataset.get, LOSSY):
            seg.add(mask.header.dataset[keyword])
    _refer_to(slices, seg)
    derived.save(seg, path, uid.ExplicitVRLittleEndian, names)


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


def _refer_to(slices: list[Slice], seg: Dataset) -> None:
    frames = seg.PerFrameFunctionalGroupsSequence
    images = [frame.DerivationImageSequence[0].SourceImageSequence[0] for frame in frames]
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


def _segment(number: int, value: int, name: str) -> highdicom.seg.SegmentDescription:
    category, kind, laterality = coding(name)
    segment = highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=name,
        segmented_property_category=Code(category.value, "SCT", category.meaning),
        segmented_property_type=Code(kind.value, "SCT", kind.meaning),
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            derived.PRODUCT, ARTIFICIAL_INTELLIGENCE, __version__
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*colour(name, value)),
    )
    if laterality:
        kind_item = segment.SegmentedPropertyTypeCodeSequence[0]
        kind_item.SegmentedPropertyTypeModifierCodeSequence = [derived.code_item(laterality)]
    return segment


def _decimals(numbers: np.ndarray) -> list[str]:
    return [format_number_as_ds(number) for number in numbers.tolist()]
