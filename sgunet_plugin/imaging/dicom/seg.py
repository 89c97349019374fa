"""Writing a mask as a binary DICOM Segmentation.

highdicom would take longer to load than this takes to write, and refuses much that real headers hold.
"""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.tag import ItemTag, Tag
from pydicom.valuerep import format_number_as_ds

from sgunet_plugin import __version__
from sgunet_plugin.findings import Finding
from sgunet_plugin.imaging.dicom import derived
from sgunet_plugin.imaging.dicom.derived import code_item, item, reference
from sgunet_plugin.imaging.dicom.elements import quiet_pydicom
from sgunet_plugin.imaging.dicom.headers import Slice
from sgunet_plugin.imaging.dicom.regular import seg_findings
from sgunet_plugin.imaging.dicom.stacks import mean_gap, usual_gap
from sgunet_plugin.imaging.organs import Code, coding, colour
from sgunet_plugin.imaging.volume import Volume

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result

ARTIFICIAL_INTELLIGENCE = Code("123110", "Artificial Intelligence")
SEGMENTATION = Code("113076", "Segmentation")
SOURCE_IMAGE = Code("121322", "Source image for image processing operation")
MAX_COMMENT_BYTES = 10240
LOSSY = ("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod")
#: What the frames are ordered by, and the functional group that holds each.
DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "ImagePositionPatient": "PlanePositionSequence",
}
BINARY_SEG = {
    "SOPClassUID": uid.SegmentationStorage,
    "Modality": "SEG",
    "ImageType": ["DERIVED", "PRIMARY"],
    "SegmentationType": "BINARY",
    "ContentLabel": "SEGMENTATION",
    "ContentDescription": "",
    "ContentCreatorName": "",
    "SamplesPerPixel": 1,
    "PhotometricInterpretation": "MONOCHROME2",
    "PresentationLUTShape": "IDENTITY",
    "BitsAllocated": 1,
    "BitsStored": 1,
    "HighBit": 0,
    "PixelRepresentation": 0,
    "LossyImageCompression": "00",
}
#: From linear sRGB to CIE XYZ, as shares of white's.
TO_XYZ = np.array([[0.43395, 0.37621, 0.18984], [0.21267, 0.71516, 0.07217], [0.01776, 0.10948, 0.87276]])


class _Frame(NamedTuple):
    """The pixels that have a label's `value` in one `plane`, which lies on the slice at `place`."""

    value: int
    place: int
    plane: np.ndarray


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
    frames = [
        _Frame(value, place, layer.voxels[place])
        for layer in layers
        for place, values in enumerate(derived.labels_by_slice(layer))
        for value in values
    ]
    names = derived.label_names(mask, {frame.value for frame in frames})
    # A SEG must have a frame, so an empty mask keeps two slices: enough to state their spacing.
    frames = frames or [_Frame(min(names), place, mask.voxels[place]) for place in (0, 1)]
    frames.sort(key=lambda frame: frame[:2])
    seg = derived.new_instance(result, derived.Kind.ORGANS, uid_seed)
    seg.update(item(**BINARY_SEG, ContentDate=seg.SeriesDate, ContentTime=seg.SeriesTime))
    seg.ImageComments = derived.comments(result, MAX_COMMENT_BYTES)
    seg.SegmentSequence = [_segment(number, *label, result) for number, label in enumerate(names.items(), 1)]
    seg.SegmentsOverlap = "YES" if layers[1:] else "NO"
    _add_scan(seg, mask)
    _add_frames(seg, frames, mask.header.slices, list(names))
    derived.save(seg, path, uid.ExplicitVRLittleEndian, names, as_encoded=True)
    return result.findings


def _add_scan(seg: Dataset, mask: Volume) -> None:
    slices, source = mask.header.slices, mask.header.dataset
    first = slices[0]
    if source.get(LOSSY[0]) == "01":
        for keyword in filter(source.get, LOSSY):
            seg.add(source[keyword])
    images = [reference(image, with_frame=False) for image in {image.sop_uid: image for image in slices}.values()]
    seg.ReferencedSeriesSequence = [item(SeriesInstanceUID=first.key.series_uid, ReferencedInstanceSequence=images)]
    seg.SourceImageSequence = images
    seg.Rows, seg.Columns = first.shape
    # Readers that assume a regular grid take this for its spacing. With a slice missing, the mean would misplace all.
    (gap,) = _decimals(np.round([mean_gap(slices) if mask.grid.slice_positions is None else usual_gap(slices)], 6))
    measures = item(PixelSpacing=_decimals(first.spacing), SliceThickness=gap, SpacingBetweenSlices=gap)
    plane = item(ImageOrientationPatient=_decimals(first.orientation))
    seg.SharedFunctionalGroupsSequence = [item(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[plane])]


def _add_frames(seg: Dataset, frames: list[_Frame], slices: list[Slice], values: list[int]) -> None:
    """What frames share is encoded once, which makes thousands of them cheap."""
    organisation = {"DimensionOrganizationUID": uid.generate_uid(entropy_srcs=[seg.SOPInstanceUID])}
    seg.DimensionOrganizationSequence = [item(**organisation)]
    seg.DimensionIndexSequence = [
        item(**organisation, DimensionIndexPointer=Tag(keyword), FunctionalGroupPointer=Tag(group))
        for keyword, group in DIMENSIONS.items()
    ]
    ranks = {place: rank for rank, place in enumerate(sorted({frame.place for frame in frames}), 1)}
    numbers = {value: number for number, value in enumerate(values, 1)}
    sources = {place: _encoded(DerivationImageSequence=_derivation(slices[place])) for place in ranks}
    positions = {
        place: _encoded(PlanePositionSequence=item(ImagePositionPatient=_decimals(slices[place].position)))
        for place in ranks
    }
    segments = {v: _encoded(SegmentIdentificationSequence=item(ReferencedSegmentNumber=numbers[v])) for v in values}
    content = _encoded(FrameContentSequence=item(DimensionIndexValues=[0, 0]))[:-8]
    groups = (
        sources[place] + content + struct.pack("<II", numbers[value], ranks[place]) + positions[place] + segments[value]
        for value, place, _ in frames
    )
    items = b"".join(struct.pack("<HHI", ItemTag.group, ItemTag.element, len(group)) + group for group in groups)
    tag = Tag("PerFrameFunctionalGroupsSequence")
    seg[tag], seg.NumberOfFrames = RawDataElement(tag, "SQ", len(items), items, 0, False, True), len(frames)
    # Eight frames end on a byte, whatever their size.
    eights = ([plane == value for value, _, plane in frames[start : start + 8]] for start in range(0, len(frames), 8))
    seg.add_new("PixelData", "OB", b"".join(np.packbits(eight, bitorder="little").tobytes() for eight in eights))


def _encoded(**sequences: Dataset) -> bytes:
    """A functional group, given as its one item."""
    buffer = DicomBytesIO()
    buffer.is_implicit_VR, buffer.is_little_endian = False, True
    write_dataset(buffer, item(**{keyword: [only] for keyword, only in sequences.items()}))
    return buffer.getvalue()


def _derivation(image: Slice) -> Dataset:
    source = reference(image)
    source.SpatialLocationsPreserved, source.PurposeOfReferenceCodeSequence = "YES", [code_item(SOURCE_IMAGE, "DCM")]
    return item(SourceImageSequence=[source], DerivationCodeSequence=[code_item(SEGMENTATION, "DCM")])


def _segment(number: int, value: int, name: str, result: "Result | Volume") -> Dataset:
    category, kind, laterality = coding(name)
    kind_item = code_item(kind)
    if laterality:
        kind_item.SegmentedPropertyTypeModifierCodeSequence = [code_item(laterality)]
    algorithm = item(
        AlgorithmFamilyCodeSequence=[code_item(ARTIFICIAL_INTELLIGENCE, "DCM")],
        AlgorithmName=derived.PRODUCT,
        AlgorithmVersion=derived.model_of(result) or __version__,
    )
    return item(
        SegmentNumber=number,
        SegmentLabel=name,
        SegmentDescription=f"{derived.LABEL_VALUE}{value}",
        SegmentedPropertyCategoryCodeSequence=[code_item(category)],
        SegmentedPropertyTypeCodeSequence=[kind_item],
        SegmentAlgorithmType=derived.algorithm_type(result),
        SegmentAlgorithmName=derived.PRODUCT,
        SegmentationAlgorithmIdentificationSequence=[algorithm],
        RecommendedDisplayCIELabValue=_cielab(colour(name, value)),
    )


def _cielab(rgb: Sequence[int]) -> list[int]:
    """In DICOM's 16 bits, against the D65 white that dcmqi and highdicom assume."""
    shares = np.divide(rgb, 255)
    xyz = TO_XYZ @ np.where(shares > 0.04045, ((shares + 0.055) / 1.055) ** 2.4, shares / 12.92)
    x, y, z = np.where(xyz > (6 / 29) ** 3, np.cbrt(xyz), xyz * 841 / 108 + 4 / 29)
    lab = np.array([(116 * y - 16) / 100, (500 * (x - y) + 128) / 255, (200 * (y - z) + 128) / 255])
    return (lab * 0xFFFF).round().astype(int).tolist()


def _decimals(numbers: np.ndarray) -> list[str]:
    return [format_number_as_ds(number) for number in numbers.tolist()]
