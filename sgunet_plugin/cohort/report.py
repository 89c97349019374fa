"""The tables and the page, from the receipts of every run and shard."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from sgunet_plugin.cohort.entries import Entry
from sgunet_plugin.cohort.masks import is_as_measured, on_disk
from sgunet_plugin.cohort.page import write_page
from sgunet_plugin.cohort.receipts import Case, Receipt, read_state, stamp_of, write_state
from sgunet_plugin.cohort.request import Request
from sgunet_plugin.cohort.verdicts import read_verdicts
from sgunet_plugin.cohort.worker import Outcome
from sgunet_plugin.findings import Finding
from sgunet_plugin.guard import digest, guarded_output
from sgunet_plugin.reports.record import Record
from sgunet_plugin.reports.table import write_volumes, write_wide

TABLE, PAGE = "volumes.csv", "index.html"
#: No entry has this name, since hidden files are skipped.
REPORT = ".report"


def wide_path(table: Path) -> Path:
    return table.with_name(f"{table.stem}_wide{table.suffix}")


def write_report(
    entries: Sequence[Entry], others: Sequence[Entry], request: Request, table: Path, outcome: Outcome
) -> bool:
    """Unless one of `others`, the other shards' entries, is not done. The last shard to finish finds them all."""
    store = request.receipts
    with store.lock(REPORT):
        if any(store.read(entry.name).request != request.key(entry, stamp_of(entry.paths)) for entry in others):
            return False
        cases, records = _gather({entry.name for entry in entries}, request, outcome.warnings)
        state = {"numbers": {}, "files": {}} | read_state(store.folder / REPORT)
        numbers = state["numbers"]
        for name in records:
            numbers.setdefault(name, len(numbers) + 1)
        write_state(store.folder / REPORT, state)
        mask_ids = {numbers[name]: case.mask_id for name, case in cases.items()}
        verdicts = read_verdicts(store.output, mask_ids, outcome.warnings, outcome.failures)
        for name, record in records.items():
            extra = {"case_number": str(numbers[name]), "verdict": verdicts.get(numbers[name], "")}
            identifiers = record.identifiers if request.outputs.identifiers else {}
            records[name] = replace(record, extra=extra, identifiers=identifiers)
        writers: dict[Path, Callable[[Path], None]] = {
            table: partial(write_volumes, records),
            wide_path(table): partial(write_wide, records),
            store.output / PAGE: partial(write_page, records, cases, request.outputs.identifiers),
        }
        for path, write in writers.items():
            noted: list[Finding] = []
            with guarded_output(path, noted.append, set(state["files"].values())) as scratch:
                write(scratch)
                state["files"][path.name] = digest(scratch)
            outcome.warnings += [f"{path}: {finding.sentence}" for finding in noted]
        write_state(store.folder / REPORT, state)
    return True


def _gather(names: set[str], request: Request, warnings: list[str]) -> tuple[dict[str, Case], dict[str, Record]]:
    """This cohort's scans, and those that other cohorts put in the folder, as long as their input is still there."""
    cases: dict[str, Case] = {}
    failures: dict[str, Record] = {}

    def belongs(name: str, done: Case | Receipt) -> bool:
        return name in names if done.cohort == request.cohort else bool(done.cohort) and Path(done.cohort).exists()

    for name in request.receipts.names():
        receipt = request.receipts.read(name)
        failures |= receipt.failures if belongs(name, receipt) else {}
        for case in (case for case in receipt.cases.values() if case.listed and belongs(name, case)):
            if case.cohort == request.cohort or is_as_measured(case, request.receipts.output):
                cases[case.name] = case
            elif on_disk(case, request.receipts.output):
                warnings.append(
                    f"{case.name}: its mask has changed, so it has no rows until {case.cohort} is run again"
                )
    return cases, dict(sorted((failures | {name: case.record for name, case in cases.items()}).items()))
