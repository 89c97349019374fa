"""The table of organs, for one scan or many."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol
from unicodedata import normalize

from sgunet_plugin.files import atomic_output
from sgunet_plugin.findings import Finding, codes, sentences
from sgunet_plugin.reports.measurements import OrganMeasurement

COLUMNS = ("case", "label", "organ", "volume_ml", "mean_intensity", "cut_off", "warnings")
FORMULA_STARTS = ("=", "+", "-", "@")


class Measured(Protocol):
    """A `Result`, or a cohort's record of one."""

    @property
    def organs(self) -> Sequence[OrganMeasurement]: ...

    @property
    def findings(self) -> Sequence[Finding]: ...


def write_volumes(
    cases: Mapping[str, Measured | Iterable[OrganMeasurement]], path: Path, sources: Mapping[str, str] | None = None
) -> None:
    """A CSV file with one row for each case and organ. `sources` adds a column that says where each case came from."""
    with (
        atomic_output(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow([*COLUMNS, *(["source"] if sources else []), "findings"])
        for name, case in cases.items():
            organs, findings = (case, ()) if isinstance(case, Iterable) else (case.organs, case.findings)
            source = [_text(sources[name])] if sources else []
            for row in organs:
                mean = None if row.mean_intensity is None else float(f"{row.mean_intensity:.6g}")
                cells = [_text(name), row.label, _text(row.organ), round(row.volume_ml, 3), mean, row.cut_off]
                own = [finding for finding in findings if not finding.organs or row.organ in finding.organs]
                writer.writerow([*cells, _text(sentences(findings)), *source, codes(own)])


def _text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{text}" if normalize("NFKC", text).lstrip().startswith(FORMULA_STARTS) else text
