"""What one file's header says about the slices in it."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset, uid

from sgunet_plugin.imaging.dicom.elements import (
    DAMAGED,
    PixelData,
    Unusable,
    is_other_object,
    numbers,
    quiet_pydicom,
    read_header,
    text,
    unreadable,
)
from sgunet_plugin.imaging.dicom.sources import Source
from sgunet_plugin.imaging.volume import by

NOT_SCANS = {"SEG", "RTDOSE", "RTIMAGE", "RTPLAN", "RTSTRUCT", "SR", "PR", "KO", "DOC"}
NOT_SLICES = {"LOCALIZER", "SCREEN SAVE"}
#: In ImageType, as the vendors write it, or in VolumeBasedCalculationTechnique.
PROJECTION = re.compile(r"(?<![A-Z])(MIP|MINIP|(MAX|MIN)_IP|VRT|(VOLUME|SURFACE)_RENDER|PROJECTION IMAGE)(?![A-Z])")
IS_PROJECTION = "is a MIP or another thick projection, in which organs look too large; give the original slices"
#: What may tell apart scans that share a series, most telling first, and what a listing calls it.
DISTINCTIONS = {
    "EchoNumbers": "echo",
    "EchoTime": "TE",
    "EffectiveEchoTime": "TE",
    "ImageType": "type",
    "FrameType": "type",
    "TemporalPositionIdentifier": "phase",
    "TemporalPositionIndex": "phase",
    "DiffusionBValue": "b",
    "ContrastBolusAgentPhase": "contrast",
    "ConvolutionKernel": "kernel",
    "AcquisitionNumber": "acquisition",
    "FrameAcquisitionNumber": "acquisition",
    "StackID": "stack",
    "TriggerTime": "trigger",
    "NominalCardiacTriggerDelayTime": "trigger",
    "DimensionIndexValues": "index",
}
#: When a slice was taken, most telling first, and how many digits of a date come before the time.
CLOCKS = {"FrameAcquisitionDateTime": 8, "AcquisitionTime": 0, "AcquisitionDateTime": 8, "ContentTime": 0}
FUNCTIONAL_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "MREchoSequence",
    "MRDiffusionSequence",
    "MRImageFrameTypeSequence",
    "CTImageFrameTypeSequence",
    "CTReconstructionSequence",
    "ContrastBolusUsageSequence",
    "CardiacSynchronizationSequence",
)


class SeriesKey(NamedTuple):
    """What all files of one series share. `folder` stands in for a blank series UID."""

    study_uid: str
    series_uid: str
    number: str
    sop_class: str
    modality: str
    frame_of_reference: str
    patient: str
    folder: str


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Slice:
    """One image, or frame `frame` of a multi-frame one. Geometry is DICOM's: LPS, and spacing by (row, column).

    `time` is in seconds since midnight. It and `thickness` are 0 where the header lacks them.
    `distinctions` holds the value, or "", of each keyword in `DISTINCTIONS`.
    """

    source: Source
    frame: int | None
    key: SeriesKey
    sop_uid: str
    number: float
    description: str
    shape: tuple[int, int]
    spacing: np.ndarray
    position: np.ndarray
    orientation: np.ndarray
    thickness: float
    time: float
    rescale: tuple[float, float]
    has_intercept: bool
    pixels: PixelData
    distinctions: dict[str, str]

    @property
    def is_original(self) -> bool:
        return "ORIGINAL" in self.distinctions["ImageType"]


@quiet_pydicom()
def read_slices(source: Source) -> list[Slice]:
    """The slices in a file, or none for a report, scout, segmentation and the like. Raises `Unusable`."""
    try:
        header = read_header(source)
        if header is None or _is_no_scan(header.dataset):
            return []
        dataset = header.dataset
        if header.pixels:
            return _slices(source, dataset, header.pixels)
        if "Rows" not in dataset and uid.UID(text(dataset, "SOPClassUID")).is_private and "Modality" in dataset:
            return []  # a vendor's raw data or settings
        # Only if a later element follows is the UID known to be whole.
        series_uid = text(dataset, "SeriesInstanceUID") if "Rows" in dataset else ""
        raise Unusable(
            "is truncated or corrupt, or was saved without its pixels; export it again, or remove it", series_uid
        )
    except Unusable:
        raise
    except Exception as error:  # pydicom and zipfile fail in many ways on damaged bytes
        raise Unusable(unreadable(error) or DAMAGED) from None


def is_screenshot(key: SeriesKey) -> bool:
    return "Secondary Capture" in uid.UID(key.sop_class).name


def _is_no_scan(dataset: Dataset) -> bool:
    return (
        is_other_object(uid.UID(text(dataset, "SOPClassUID")))
        or text(dataset, "Modality") in NOT_SCANS
        or not NOT_SLICES.isdisjoint(dataset.get("ImageType") or ())
    )


def _slices(source: Source, dataset: Dataset, pixels: PixelData) -> list[Slice]:
    series_uid, sop_class = text(dataset, "SeriesInstanceUID"), text(dataset, "SOPClassUID")
    if text(dataset, "PhotometricInterpretation").startswith(("RGB", "YBR", "PALETTE")):
        raise Unusable("is an RGB picture; give the scanner's greyscale slices", harmless=True)
    if PROJECTION.search(f"{text(dataset, 'ImageType')} {text(dataset, 'VolumeBasedCalculationTechnique')}".upper()):
        raise Unusable(IS_PROJECTION, harmless=True)
    if "MOSAIC" in text(dataset, "ImageType"):
        raise Unusable("is a mosaic, with many slices in one picture; convert it to NIfTI with dcm2niix", harmless=True)
    description = text(dataset, "SeriesDescription")
    key = SeriesKey(
        text(dataset, "StudyInstanceUID"),
        series_uid,
        text(dataset, "SeriesNumber"),
        sop_class,
        text(dataset, "Modality"),
        text(dataset, "FrameOfReferenceUID"),
        text(dataset, "PatientID"),
        "" if series_uid else f"{source.name.parent}/{description}",
    )
    frames = dataset.get("PerFrameFunctionalGroupsSequence") or ()
    if _number(dataset, "NumberOfFrames", 1) > max(len(frames), 1):
        raise Unusable("has frames with no position, as a time series does; give a 3D scan", harmless=True)
    shared = _flatten(*dataset.get("SharedFunctionalGroupsSequence") or ())
    shape = (int(_vector(dataset, "Rows", 1, key)[0]), int(_vector(dataset, "Columns", 1, key)[0]))
    slices = []
    for frame, groups in enumerate(frames) if frames else [(None, Dataset())]:
        image = Dataset({**dict(dataset.items()), **shared, **_flatten(groups)}) if frames else dataset
        spacing, position, orientation = (
            _vector(image, keyword, length, key)
            for keyword, length in [("PixelSpacing", 2), ("ImagePositionPatient", 3), ("ImageOrientationPatient", 6)]
        )
        if spacing.min() <= 0 or not 0.9 < np.linalg.norm(np.cross(orientation[:3], orientation[3:])) < 1.1:
            found = f"a pixel spacing of {by(spacing)} mm and an orientation of {orientation.round(2).tolist()}"
            raise Unusable(f"has {found}; correct its header", series_uid)
        slope, intercept = (
            float(_vector(image, keyword, 1, key)[0]) if numbers(image, keyword) else None
            for keyword in ("RescaleSlope", "RescaleIntercept")
        )
        slices.append(
            Slice(
                source=source,
                frame=frame,
                key=key,
                sop_uid=text(dataset, "SOPInstanceUID"),
                number=_number(dataset, "InstanceNumber", 0) + (frame or 0),
                description=description,
                shape=shape,
                spacing=spacing,
                position=position,
                orientation=orientation,
                thickness=_number(image, "SliceThickness", 0),
                time=_time(image),
                rescale=(slope or 1, intercept or 0),
                has_intercept=intercept is not None,
                pixels=pixels,
                distinctions={keyword: text(image, keyword) for keyword in DISTINCTIONS},
            )
        )
    return slices


def _flatten(*functional_groups: Dataset) -> dict[Any, Any]:
    """The elements inside functional groups, to be looked up as a single-frame image's would be."""
    items = (item for groups in functional_groups for name in FUNCTIONAL_GROUPS for item in groups.get(name) or ())
    return {tag: element for item in items for tag, element in item.items()}


def _vector(dataset: Dataset, keyword: str, length: int, key: SeriesKey) -> np.ndarray:
    vector = np.array(numbers(dataset, keyword))
    if vector.shape != (length,) or not np.isfinite(vector).all():
        raise Unusable(
            f"has no valid {keyword}; export it again, or correct its header", key.series_uid, is_screenshot(key)
        )
    return vector


def _number(dataset: Dataset, keyword: str, default: float) -> float:
    return next(filter(np.isfinite, numbers(dataset, keyword)), default)


def _time(dataset: Dataset) -> float:
    for keyword, skipped in CLOCKS.items():
        if found := re.match(r"(\d\d):?(\d\d):?(\d\d(\.\d+)?)", text(dataset, keyword)[skipped:]):
            return int(found[1]) * 3600 + int(found[2]) * 60 + float(found[3])
    return 0
