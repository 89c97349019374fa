"""What SEG and RTSTRUCT share: their labels, their patient and study, and their references to the scan."""

import re
from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydicom import DataElement, Dataset, FileMetaDataset, config, dcmwrite, uid
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR, PersonName, validate_value

from sgunet_plugin import __version__
from sgunet_plugin.errors import InputError
from sgunet_plugin.files import atomic_output
from sgunet_plugin.findings import Code as FindingCode
from sgunet_plugin.findings import codes, sentences
from sgunet_plugin.imaging.dicom.headers import Slice
from sgunet_plugin.imaging.dicom.read import DicomHeader
from sgunet_plugin.imaging.organs import Code
from sgunet_plugin.imaging.volume import Volume

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result

PRODUCT = "SGU-Net"
SERIES_NUMBER = 900
MAX_LABEL_BYTES = 64
ABOUT_THE_MODEL = (FindingCode.NOTHING_FOUND, FindingCode.LOW_QUALITY)
COMMENTS = ("ImageComments", "StructureSetDescription")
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


def comments(result: "Result | Volume", most_bytes: int) -> str:
    """The findings' codes come first, so that a script finds them and a limit never cuts them."""
    findings, model = result.findings, None if isinstance(result, Volume) else result.model
    lines = {"Findings": codes(findings), "Model": str(model or ""), "Warnings": sentences(findings)}
    return _cut("\r\n".join(f"{key}: {_plain(text)}" for key, text in lines.items() if text), most_bytes)


def _plain(text: str) -> str:
    return "".join(c if c.isprintable() and c != "\\" else " " for c in text)


def _cut(text: str, most_bytes: int) -> str:
    return text.encode()[:most_bytes].decode(errors="ignore").strip()


def slices_of(mask: Volume, rtstruct: bool = False) -> list[Slice]:
    """The source slice under each slice of the mask."""
    check_references(mask, rtstruct)
    slices = mask.header.slices
    if mask.voxels.shape != (len(slices), *slices[0].shape):
        raise ValueError("the mask is not on the grid of the scan whose header it has")
    return slices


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


def code_item(code: Code) -> Dataset:
    return item(CodeValue=code.value, CodingSchemeDesignator="SCT", CodeMeaning=code.meaning)


def reference(image: Slice, with_frame: bool = True) -> Dataset:
    frame = {"ReferencedFrameNumber": image.frame + 1} if with_frame and image.frame is not None else {}
    return item(ReferencedSOPClassUID=image.key.sop_class, ReferencedSOPInstanceUID=image.sop_uid, **frame)


def new_instance(mask: Volume) -> Dataset:
    """The first instance of a new series in the scan's study. Its description, which a PACS lists, flags findings."""
    header: DicomHeader = mask.header
    key, now = header.slices[0].key, datetime.now()
    unsure = any(finding.code in ABOUT_THE_MODEL for finding in mask.findings)
    remark = ": model unsure, check it" if unsure else ": has warnings, check it" if mask.findings else ""
    dataset = item(
        **dict.fromkeys(REQUIRED),
        SeriesInstanceUID=uid.generate_uid(None),
        SeriesNumber=SERIES_NUMBER,
        SeriesDescription=f"{PRODUCT} segmentation" + remark,
        SeriesDate=f"{now:%Y%m%d}",
        SeriesTime=f"{now:%H%M%S}",
        SOPInstanceUID=uid.generate_uid(None),
        InstanceNumber=1,
        # Positions need a frame of reference; where the scan has lost its own, its series stands for one.
        FrameOfReferenceUID=key.frame_of_reference or uid.generate_uid(entropy_srcs=[key.series_uid]),
        Manufacturer=PRODUCT,
        ManufacturerModelName="sgunet",
        DeviceSerialNumber="1",
        SoftwareVersions=__version__,
    )
    for keyword in REQUIRED + OPTIONAL:
        with suppress(Exception):  # an invalid value, such as a weight of "unknown" or an age of "45", is left out
            if value := header.dataset.get(keyword):
                _check_value(header.dataset[keyword])
                # A name as read remembers the scan's character set.
                setattr(dataset, keyword, str(value) if isinstance(value, PersonName) else deepcopy(value))
    return dataset


def _check_value(element: DataElement) -> None:
    """Names and IDs are copied even if they break the standard, since a PACS files the result by them."""
    if element.VR in ("AS", "CS", "DA", "DS", "TM"):
        validate_value(element.VR, str(element.value), config.RAISE)
    if element.value not in ENUMERATED.get(element.keyword, [element.value]):
        raise ValueError(element.keyword)


def save(dataset: Dataset, path: Path, transfer_syntax: uid.UID, names: dict[int, str]) -> None:
    """Write in Latin-1, which older planning systems expect, unless some text needs UTF-8."""
    copied = (dataset[keyword] for keyword in REQUIRED + OPTIONAL + COMMENTS if keyword in dataset)
    texts = [*names.values(), *(str(element.value) for element in copied if element.VR in CUSTOMIZABLE_CHARSET_VR)]
    dataset.SpecificCharacterSet = "ISO_IR 100" if max("".join(texts)) <= "\xff" else "ISO_IR 192"
    dataset.file_meta = FileMetaDataset(item(TransferSyntaxUID=transfer_syntax))
    with atomic_output(path) as partial:
        dcmwrite(partial, dataset, enforce_file_format=True)
