"""What the tables say about one scan. It holds no voxels, so a cohort can store it, as msgspec does any dataclass."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sgunet_plugin.findings import Finding
from sgunet_plugin.reports.measurements import OrganMeasurement
from sgunet_plugin.reports.phase import contrast_phase

if TYPE_CHECKING:
    from pydicom import Dataset

    from sgunet_plugin.inference.result import Result

#: The columns that `--identifiers` adds, and the DICOM element in each.
IDENTIFIERS = {
    "patient_id": "PatientID",
    "accession_number": "AccessionNumber",
    "study_date": "StudyDate",
    "study_uid": "StudyInstanceUID",
    "series_uid": "SeriesInstanceUID",
}


@dataclass(frozen=True, kw_only=True)
class Record:
    """A scan that failed has the cause in `failure`, and no organs.

    Each key of `identifiers` and of `extra`, such as a reviewer's verdict, becomes a column of text.
    """

    organs: list[OrganMeasurement] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    modality: str = ""
    model: str = ""
    phase: str = ""
    source: str = ""
    failure: str = ""
    identifiers: dict[str, str] = field(default_factory=dict)
    extra: dict[str, str] = field(default_factory=dict)


def record_of(result: "Result", identifiers: bool = False) -> Record:
    modality = result.modality or ""
    return Record(
        organs=result.organs,
        findings=list(result.findings),
        modality=modality,
        model=str(result.model or ""),
        phase=contrast_phase(result) if modality == "CT" else "",
        identifiers=identifiers_in(getattr(result.mask.header, "dataset", {})) if identifiers else {},
    )


def identifiers_in(dataset: "Dataset | dict[str, str]") -> dict[str, str]:
    """Every column, though empty for a scan that is not DICOM."""
    return {column: str(dataset.get(keyword) or "") for column, keyword in IDENTIFIERS.items()}
