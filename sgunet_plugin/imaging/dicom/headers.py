"""What one file's header says about the slices in it."""

import logging
import warnings
import zlib
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset, uid
from pydicom.filereader import read_dataset, read_partial, read_preamble
from pydicom.tag import Tag

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.dicom.sources import Source
from sgunet_plugin.imaging.volume import by

# pydicom's complaints about off-standard values quote them, and they may identify the patient.
warnings.filterwarnings("ignore", module="pydicom")
logging.getLogger("pydicom").setLevel(logging.CRITICAL)

#: Most headers end within the first of these. The last is the limit, and also what a deflated file may expand to.
HEADER_BYTES = (2**14, 2**18, 2**22, 2**26)
PIXEL_TAGS = {0x7FE00008, 0x7FE00009, 0x7FE00010}
#: For a file with no meta header, by whether its value representations are implicit.
BARE_SYNTAXES: dict[bool | None, uid.UID] = {True: uid.ImplicitVRLittleEndian, False: uid.ExplicitVRLittleEndian}
NOT_SCANS = {"SEG", "RTDOSE", "RTIMAGE", "RTPLAN", "RTSTRUCT", "SR", "PR", "KO", "DOC"}
NOT_SLICES = {"LOCALIZER", "SCREEN SAVE", "PROJECTION IMAGE"}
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
    "AcquisitionNumber": "acquisition",
    "StackID": "stack",
    "TriggerTime": "trigger",
    "ConvolutionKernel": "kernel",
}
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
)
_tag = cache(Tag)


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
    """One image, or frame `frame` of a multi-frame one. Geometry is DICOM's: LPS, and spacing by (row, column)."""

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
    rescale: tuple[float, float]
    has_intercept: bool
    pixel_type: tuple[str, str]
    transfer_syntax: uid.UID
    distinctions: dict[str, str]


class Unusable(InputError):
    """A file that gives no slice. It is `harmless` if it cannot be a lost slice of a scan."""

    def __init__(self, cause: str, series_uid: str = "", harmless: bool = False, dicom: bool = True) -> None:
        super().__init__(cause)
        self.series_uid, self.harmless, self.dicom = series_uid, harmless, dicom


DAMAGED = "is truncated or corrupt; copy or export it again, or remove it"


def read_slices(source: Source) -> list[Slice]:
    """The slices in a file, or none for a report, scout, segmentation and the like. Raises `Unusable`."""
    try:
        header = read_header(source)
        if header is None or _is_no_scan(header[0]):
            return []
        dataset, has_pixels = header
        if has_pixels:
            return _slices(source, dataset)
        if "Rows" not in dataset and uid.UID(_text(dataset, "SOPClassUID")).is_private and "Modality" in dataset:
            return []  # a vendor's raw data or settings
        # Only if a later element follows is the UID known to be whole.
        raise Unusable(DAMAGED, _text(dataset, "SeriesInstanceUID") if "Rows" in dataset else "")
    except Unusable:
        raise
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror}); copy it again" if error.errno else DAMAGED) from None
    except Exception:  # pydicom and zipfile fail in many ways on damaged bytes
        raise Unusable(DAMAGED) from None


def read_header(source: Source) -> tuple[Dataset, bool] | None:
    """The elements before the pixel data, and whether there is any; None if the file says that it is no image."""
    last_tag = None

    def at_end(tag: int, vr: str | None, length: int) -> bool:
        nonlocal last_tag
        last_tag = int(tag)
        return last_tag in PIXEL_TAGS or last_tag == 0  # a run of zeros would parse as countless elements

    with source.open() as file:
        head = file.read(HEADER_BYTES[0])
        if head[128:132] != b"DICM" and head[:2] not in (b"\x02\x00", b"\x08\x00"):
            raise Unusable(DAMAGED if head else "is empty; copy or export it again, or remove it", dicom=False)
        meta, start = _file_meta(head)
        if _is_other_object(uid.UID(_text(meta, "MediaStorageSOPClassUID"))):
            return None
        if not any(head[start : start + 8]):
            raise Unusable(DAMAGED)
        if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
            head += file.read(HEADER_BYTES[-1])
            inflater = zlib.decompressobj(-zlib.MAX_WBITS)
            if len(inflater.decompress(head[start:], HEADER_BYTES[-1])) == HEADER_BYTES[-1]:
                raise Unusable(f"inflates past {HEADER_BYTES[-1] // 2**20} MiB, the limit; export it uncompressed")
        for size in HEADER_BYTES:
            head += file.read(max(size - len(head), 0))
            whole = len(head) < size
            try:
                dataset = read_partial(BytesIO(head), at_end, force=True)
            except Exception:
                if whole:
                    raise
                continue
            if whole or last_tag in PIXEL_TAGS or last_tag == 0:
                return dataset, last_tag in PIXEL_TAGS
    raise Unusable(f"has a header of over {HEADER_BYTES[-1] // 2**20} MiB, the limit; remove it")


def is_screenshot(key: SeriesKey) -> bool:
    return "Secondary Capture" in uid.UID(key.sop_class).name


def _file_meta(head: bytes) -> tuple[Dataset, int]:
    """The file meta elements, and where they end."""
    stream = BytesIO(head)
    read_preamble(stream, force=True)
    meta = read_dataset(stream, False, True, stop_when=lambda tag, vr, length: tag >> 16 != 2)
    return meta, stream.tell()


def _is_other_object(sop_class: uid.UID) -> bool:
    return sop_class.type == "SOP Class" and "Image Storage" not in sop_class.name


def _is_no_scan(dataset: Dataset) -> bool:
    return (
        _is_other_object(uid.UID(_text(dataset, "SOPClassUID")))
        or _text(dataset, "Modality") in NOT_SCANS
        or not NOT_SLICES.isdisjoint(dataset.get("ImageType") or ())
    )


def _slices(source: Source, dataset: Dataset) -> list[Slice]:
    series_uid, sop_class = _text(dataset, "SeriesInstanceUID"), _text(dataset, "SOPClassUID")
    if _text(dataset, "PhotometricInterpretation").startswith(("RGB", "YBR", "PALETTE")):
        raise Unusable("is an RGB picture; give the scanner's greyscale slices", harmless=True)
    description = _text(dataset, "SeriesDescription")
    key = SeriesKey(
        _text(dataset, "StudyInstanceUID"),
        series_uid,
        _text(dataset, "SeriesNumber"),
        sop_class,
        _text(dataset, "Modality"),
        _text(dataset, "FrameOfReferenceUID"),
        _text(dataset, "PatientID"),
        "" if series_uid else f"{source.name.parent}/{description}",
    )
    frames = dataset.get("PerFrameFunctionalGroupsSequence") or ()
    if _number(dataset, "NumberOfFrames", 1) > max(len(frames), 1):
        raise Unusable("has frames with no position, as a time series does; give a 3D scan", harmless=True)
    shared = _flatten(*dataset.get("SharedFunctionalGroupsSequence") or ())
    syntax = dataset.file_meta.get("TransferSyntaxUID") or BARE_SYNTAXES[dataset.original_encoding[0]]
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
        slices.append(
            Slice(
                source=source,
                frame=frame,
                key=key,
                sop_uid=_text(dataset, "SOPInstanceUID"),
                number=_number(dataset, "InstanceNumber", 0) + (frame or 0),
                description=description,
                shape=(int(dataset.Rows), int(dataset.Columns)),
                spacing=spacing,
                position=position,
                orientation=orientation,
                rescale=(_number(image, "RescaleSlope", 1) or 1, _number(image, "RescaleIntercept", 0)),
                has_intercept=image.get("RescaleIntercept") is not None,
                pixel_type=(_text(dataset, "BitsAllocated"), _text(dataset, "PixelRepresentation")),
                transfer_syntax=syntax,
                distinctions={keyword: _text(image, keyword) for keyword in DISTINCTIONS},
            )
        )
    return slices


def _flatten(*functional_groups: Dataset) -> dict[Any, Any]:
    """The elements inside functional groups, to be looked up as a single-frame image's would be."""
    items = (item for groups in functional_groups for name in FUNCTIONAL_GROUPS for item in groups.get(name) or ())
    return {tag: element for item in items for tag, element in item.items()}


def _vector(dataset: Dataset, keyword: str, length: int, key: SeriesKey) -> np.ndarray:
    vector = np.array(dataset.get(keyword) or (), float)
    if vector.shape != (length,) or not np.isfinite(vector).all():
        raise Unusable(f"has no valid {keyword}; export it again with its geometry", key.series_uid, is_screenshot(key))
    return vector


def _number(dataset: Dataset, keyword: str, default: float) -> float:
    return float(_text(dataset, keyword) or default)


def _text(dataset: Dataset, keyword: str) -> str:
    tag = _tag(keyword)  # by keyword, each absent element would cost an exception
    value = dataset[tag].value if tag in dataset else None
    return "" if value is None else str(value).strip()
