"""The tables of organs, for one scan or many: a long one, with a row for each organ, and a wide one."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias
from unicodedata import normalize

from sgunet_plugin.files import atomic_output
from sgunet_plugin.findings import codes, sentences
from sgunet_plugin.reports.measurements import OrganMeasurement, Status
from sgunet_plugin.reports.record import Record, record_of

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result

Case: TypeAlias = "Result | Record | Iterable[OrganMeasurement]"
Row = dict[str, Any]

COLUMNS = (
    *("case", "label", "organ", "volume_ml", "mean_intensity", "cut_off", "warnings", "source"),
    *("status", "quality", "findings", "modality", "model", "median_intensity", "sd_intensity", "core_intensity"),
    *("length_mm", "diameter_mm", "phase"),
)
#: Each measure's format. Intensities have no fixed scale, so they get significant digits.
MEASURES = {
    "quality": ".3f",
    "volume_ml": ".3f",
    **{f"{kind}_intensity": ".6g" for kind in ("mean", "median", "sd", "core")},
    "length_mm": ".1f",
    "diameter_mm": ".1f",
}
FORMULA_STARTS = ("=", "+", "-", "@")


def write_volumes(cases: Mapping[str, Case], path: Path, sources: Mapping[str, str] | None = None) -> None:
    """A CSV file with one row for each case and organ, and one for a case that failed."""
    records = _records(cases, sources)
    rows = []
    for name, record in records.items():
        scan = _scan_cells(name, record)
        rows += [] if record.organs else [scan]
        for organ in record.organs:
            own = codes(finding for finding in record.findings if not finding.organs or organ.organ in finding.organs)
            cells = {key: getattr(organ, key) for key in ("label", "organ", "cut_off", "status")}
            rows.append(scan | cells | _numbers(organ) | {"findings": own})
    has_source = any(record.source for record in records.values())
    _write(path, [*(column for column in COLUMNS if column != "source" or has_source), *_added(records)], rows)


def write_wide(cases: Mapping[str, Case], path: Path) -> None:
    """A CSV file with one row for each case, and a column for each organ and measure that any of them has.

    A CT's intensities, in Hounsfield units, never share a column with those of other scans, in arbitrary units.
    """
    records = _records(cases)
    rows = []
    by_organ: dict[str, dict[str, int]] = {}
    for name, record in records.items():
        row = _scan_cells(name, record)
        for organ in record.organs:
            # A user's mask may give two labels one name.
            stem = f"{organ.organ}_{organ.label}" if f"{organ.organ}_status" in row else organ.organ
            cells = {"status": organ.status, "cut_off": organ.cut_off, **_numbers(organ)}
            for place, (key, value) in enumerate(cells.items()):
                column = f"{stem}_{key}".replace("_intensity", "_hu" if record.modality == "CT" else "_au")
                if value is not None or key == "volume_ml":
                    row[column], by_organ.setdefault(stem, {})[column] = value, place
        rows.append(row)
    first = ["case", "source", *_added(records), "status", "modality", "model", "phase", "findings", "warnings"]
    _write(path, first + [column for own in by_organ.values() for column in sorted(own, key=own.__getitem__)], rows)


def _records(cases: Mapping[str, Case], sources: Mapping[str, str] | None = None) -> dict[str, Record]:
    records = {}
    for name, case in cases.items():
        case = Record(organs=list(case)) if isinstance(case, Iterable) else case
        record = case if isinstance(case, Record) else record_of(case)
        records[name] = replace(record, source=sources[name]) if sources else record
    return records


def _added(records: Mapping[str, Record]) -> list[str]:
    return [*dict.fromkeys(key for record in records.values() for key in (*record.identifiers, *record.extra))]


def _scan_cells(name: str, record: Record) -> Row:
    is_edited = any(organ.status == Status.EDITED for organ in record.organs)
    return {
        **record.identifiers,
        **record.extra,
        **{key: getattr(record, key) for key in ("source", "modality", "model", "phase")},
        "case": name,
        "status": Status.FAILED if record.failure else Status.EDITED if is_edited else "",
        "findings": codes(record.findings),
        "warnings": record.failure or sentences(record.findings),
    }


def _numbers(organ: OrganMeasurement) -> Row:
    values = {key: getattr(organ, key) for key in MEASURES}
    return {key: None if value is None else float(format(value, MEASURES[key])) for key, value in values.items()}


def _write(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    with (
        atomic_output(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    is_formula = isinstance(value, str) and normalize("NFKC", value).lstrip().startswith(FORMULA_STARTS)
    return f"'{value}" if is_formula else value
