"""What the objects that we write share: labels, patient, study and series, and references to the scan."""

import re
import uuid
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from datetime import datetime
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydicom import DataElement, Dataset, FileMetaDataset, config, dcmwrite, uid
from pydicom.charset import convert_encodings
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR, PersonName, validate_value

from sgunet_plugin import __version__
from sgunet_plugin.errors import InputError
from sgunet_plugin.files import atomic_output
from sgunet_plugin.findings import Code as FindingCode
from sgunet_plugin.findings import codes, sentences
from sgunet_plugin.imaging.dicom.headers import Slice
from sgunet_plugin.imaging.dicom.read import DicomHeader
from sgunet_plugin.imaging.dicom.stacks import grid_of
from sgunet_plugin.imaging.organs import Code
from sgunet_plugin.imaging.placing import placed
from sgunet_plugin.imaging.volume import MODEL_NOTE, Volume

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result

PRODUCT = "SGU-Net"
RESEARCH_ONLY = "For research only, not for diagnosis or treatment"
#: What is added to this tells the source series, the scan within it, and the `Kind`.
FIRST_SERIES_NUMBER = 900_000
MAX_LABEL_BYTES = 64
#: A SEG must renumber the labels, so each segment's description holds its value after these words.
LABEL_VALUE = "Label value "
ABOUT_THE_MODEL = (FindingCode.NOTHING_FOUND, FindingCode.LOW_QUALITY)
OWN_TEXTS = ("ImageComments", "StructureSetDescription", "SoftwareVersions")
#: Copied from the scan, or else written empty, as the standard asks.
REQUIRED = (
    "PatientName",
    "PatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyInstanceUID",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
    "PositionReferenceIndicator",
)
OPTIONAL = (
    "IssuerOfPatientID",
    "PatientAge",
    "PatientSize",
    "PatientWeight",
    "PatientIdentityRemoved",
    "DeidentificationMethod",
    "DeidentificationMethodCodeSequence",
    "StudyDescription",
)
ENUMERATED = {"PatientSex": ["M", "F", "O"], "PatientIdentityRemoved": ["YES", "NO"]}


class Kind(IntEnum):
    """What an object holds. Its series is described by the name, and its SeriesNumber ends in the number."""

    ORGANS = 1
    CONTOURS = 2
    REPORT = 3
    PREVIEW = 4


def check_references(scan: Volume, rtstruct: bool = False) -> None:
    """Refuse a scan that a SEG, or an RTSTRUCT, could not refer to. It reads no file: call it before segmenting."""
    kind = "an RTSTRUCT" if rtstruct else "a DICOM SEG"
    remedy = "export it again with its UIDs, or write .nii.gz with `sgunet segment`"
    if not isinstance(scan.header, DicomHeader):
        raise InputError(f"{kind} refers to DICOM images, and this scan is not DICOM; write .nii.gz instead")
    slices = scan.header.slices
    key = slices[0].key
    needed = {
        "StudyInstanceUID": [key.study_uid],
        "SeriesInstanceUID": [key.series_uid],
        "SOPClassUID": [key.sop_class],
        "SOPInstanceUID": [image.sop_uid for image in slices],
        "FrameOfReferenceUID": [key.frame_of_reference] if rtstruct else [],
    }
    if lacking := [name for name, uids in needed.items() if not all(re.fullmatch(r"[0-9.]{1,64}", u) for u in uids)]:
        raise InputError(f"{kind} cannot refer to a scan with a blank or invalid {', '.join(lacking)}; {remedy}")
    if len({image.key for image in slices}) > 1:
        raise InputError(f"{kind} cannot refer to slices with a series or frame of reference UID each; {remedy}")
    if len({(image.sop_uid, image.frame) for image in slices}) < len(slices):
        raise InputError(f"{kind} cannot refer to slices that share a SOPInstanceUID; {remedy}")


def mask_of(result: "Result | Volume") -> Volume:
    return result if isinstance(result, Volume) else result.mask


def on_its_scan(result: "Result | Volume", scan: Volume | None, rtstruct: bool = False) -> "Result | Volume":
    """With the mask on the slices of `scan`, or else of the scan whose header it has, whatever its own grid."""
    mask = mask_of(result)
    check_references(scan := scan or mask, rtstruct)
    scan = replace(scan, grid=grid_of(scan.header.slices))
    if isinstance(result, Volume):
        return placed(mask, scan)
    return replace(result, mask=placed(mask, scan), layers=[placed(layer, scan) for layer in result.layers])


def layers_of(result: "Result | Volume") -> list[Volume]:
    return list(getattr(result, "layers", ())) or [mask_of(result)]


def model_of(result: "Result | Volume") -> str:
    """The model's name and digest, which a mask that was read from one of our files has in its notes."""
    return _cut(
        _plain(str(getattr(result, "model", None) or mask_of(result).notes.get(MODEL_NOTE, ""))), MAX_LABEL_BYTES
    )


def algorithm_type(result: "Result | Volume") -> str:
    """A person may have had a hand in any mask that does not come straight from a model."""
    return "SEMIAUTOMATIC" if isinstance(result, Volume) or result.edited else "AUTOMATIC"


def source_of(result: "Result | Volume") -> str:
    """The scan's SeriesNumber, as `--series` takes it."""
    header: DicomHeader = mask_of(result).header
    return f"{header.number}.{header.place}" if header.place else str(header.number)


def comments(result: "Result | Volume", most_bytes: int, **more: str) -> str:
    """The findings' codes come first, so that a script finds them and a limit never cuts them."""
    lines = {
        "Findings": codes(result.findings),
        "Model": model_of(result),
        "Source": f"series {source_of(result)}",
        **more,
        "Use": RESEARCH_ONLY,
        "Warnings": sentences(result.findings),
    }
    return _cut("\r\n".join(f"{key}: {_plain(text)}" for key, text in lines.items() if text), most_bytes)


def _plain(text: str) -> str:
    return "".join(c if c.isprintable() and c != "\\" else " " for c in text)


def _cut(text: str, most_bytes: int) -> str:
    return text.encode()[:most_bytes].decode(errors="ignore").strip()


def labels_by_slice(mask: Volume) -> list[list[int]]:
    """The label values in each slice. Only where a run starts is looked at, which is far faster than every voxel."""
    planes = (plane.ravel() for plane in mask.voxels)
    return [[int(v) for v in np.union1d(flat[:1], flat[1:][flat[1:] != flat[:-1]]) if v] for flat in planes]


def label_names(mask: Volume, present: set[int]) -> dict[int, str]:
    """Every label that is named or present, and at least one, in order, with a name that DICOM can hold."""
    names = {}
    for value in sorted((present | set(mask.names)) - {0}) or [1]:
        names[value] = _cut(_plain(mask.names.get(value, "")), MAX_LABEL_BYTES) or f"label_{value}"
    return names


def item(**values: object) -> Dataset:
    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def code_item(code: Code, scheme: str = "SCT") -> Dataset:
    return item(CodeValue=code.value, CodingSchemeDesignator=scheme, CodeMeaning=code.meaning)


def reference(image: Slice, with_frame: bool = True) -> Dataset:
    frame = {"ReferencedFrameNumber": image.frame + 1} if with_frame and image.frame is not None else {}
    return item(ReferencedSOPClassUID=image.key.sop_class, ReferencedSOPInstanceUID=image.sop_uid, **frame)


def new_instance(result: "Result | Volume", kind: Kind, uid_seed: str | None = None) -> Dataset:
    """The first instance of a new series in the scan's study. Its description, which a PACS lists, flags findings.

    Its UIDs are random, or else always the same for one `uid_seed`, kind, model, release and set of source images.
    """
    header: DicomHeader = mask_of(result).header
    key, model = header.slices[0].key, model_of(result)
    unsure = any(finding.code in ABOUT_THE_MODEL for finding in result.findings)
    remark = ": model unsure, check it" if unsure else ": has warnings, check it" if result.findings else ""
    title = f"{PRODUCT} research {kind.name.lower()} of #{source_of(result)}"
    seed = uuid.uuid4().hex if uid_seed is None else uid_seed
    work = [seed, kind.name, model, __version__, key.series_uid, *((s.sop_uid, s.frame) for s in header.slices)]
    dataset = instance_beside(header.dataset, work)
    dataset.SeriesNumber += 1000 * (header.number % 10**6) + 10 * (header.place % 100) + kind
    dataset.SeriesDescription = title[: MAX_LABEL_BYTES - len(remark)] + remark
    # Positions need a frame of reference; where the scan has lost its own, its series stands for one.
    dataset.FrameOfReferenceUID = key.frame_of_reference or uid.generate_uid(entropy_srcs=[key.series_uid])
    if model:
        dataset.SoftwareVersions = [__version__, model]
    return dataset


def instance_beside(image: Dataset, work: list) -> Dataset:
    """The first instance of a new series of ours, in the study of `image`. The same `work` gives the same UIDs."""
    now = datetime.now()
    dataset = item(
        **dict.fromkeys(REQUIRED),
        SeriesInstanceUID=uid_of("series", *work),
        SeriesNumber=FIRST_SERIES_NUMBER,
        SeriesDate=f"{now:%Y%m%d}",
        SeriesTime=f"{now:%H%M%S}",
        SOPInstanceUID=uid_of("instance", *work),
        InstanceNumber=1,
        Manufacturer=PRODUCT,
        ManufacturerModelName="sgunet",
        DeviceSerialNumber="1",
        SoftwareVersions=__version__,
    )
    for keyword in REQUIRED + OPTIONAL:
        with suppress(Exception):  # an invalid value, such as a weight of "unknown" or an age of "45", is left out
            if value := image.get(keyword):
                _check_value(image[keyword])
                # A name as read remembers the scan's character set.
                setattr(dataset, keyword, str(value) if isinstance(value, PersonName) else deepcopy(value))
    return dataset


def uid_of(*parts: object) -> str:
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, ascii(parts)).int}"


def _check_value(element: DataElement) -> None:
    """Names and IDs are copied even if they break the standard, since a PACS files the result by them."""
    if element.VR in ("AS", "CS", "DA", "DS", "TM"):
        validate_value(element.VR, str(element.value), config.RAISE)
    if element.value not in ENUMERATED.get(element.keyword, [element.value]):
        raise ValueError(element.keyword)


def save(
    dataset: Dataset, path: Path, transfer_syntax: uid.UID, names: dict[int, str], as_encoded: bool = False
) -> None:
    """Write in Latin-1, which older planning systems expect, unless some text needs UTF-8.

    `as_encoded` keeps pydicom from parsing raw elements again, and from choosing between a PixelData's OB and OW.
    """
    copied = (dataset[keyword] for keyword in REQUIRED + OPTIONAL + OWN_TEXTS if keyword in dataset)
    texts = [*names.values(), *(str(element.value) for element in copied if element.VR in CUSTOMIZABLE_CHARSET_VR)]
    dataset.SpecificCharacterSet = "ISO_IR 100" if max("".join(texts)) <= "\xff" else "ISO_IR 192"
    if as_encoded:
        dataset.set_original_encoding(
            transfer_syntax.is_implicit_VR, True, convert_encodings(dataset.SpecificCharacterSet)
        )
    dataset.file_meta = FileMetaDataset(item(TransferSyntaxUID=transfer_syntax))
    with atomic_output(path) as partial:
        dcmwrite(partial, dataset, enforce_file_format=True)
