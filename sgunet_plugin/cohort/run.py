"""Running a cohort, or one shard of it."""

import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from sgunet_plugin.cohort.entries import Entry, list_entries
from sgunet_plugin.cohort.page import write_page
from sgunet_plugin.cohort.receipts import Receipt
from sgunet_plugin.cohort.worker import DISK_FULL, Worker
from sgunet_plugin.errors import InputError
from sgunet_plugin.files import PARTIAL_PREFIX, check_writable
from sgunet_plugin.reports.outputs import Outputs
from sgunet_plugin.reports.record import Record
from sgunet_plugin.reports.table import write_volumes
from sgunet_plugin.threads import checked_threads

TABLE, PAGE = "volumes.csv", "index.html"
#: One scan is read or written while another is computed. More would only add to the memory.
SCANS_AT_ONCE = 2


@dataclass
class Summary:
    """What this run or shard did. `table` and `page` are set if it found the whole cohort finished, and wrote them."""

    segmented: int = 0
    already_done: int = 0
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    table: Path | None = None
    page: Path | None = None


def segment_cohort(
    scans: str | Path,
    output: str | Path,
    model: str | Path | None = None,
    *,
    shard: str | None = None,
    series: int | str | None = None,
    format: str | None = None,
    volumes: str | Path | None = None,
    threads: int | None = None,
    device: str = "cpu",
    progress: bool = False,
) -> Summary:
    """Do what `sgunet segment FOLDER -o FOLDER` does. A bad scan is a line in the summary, not an exception."""
    root, output, threads = Path(scans), Path(output), checked_threads(threads)
    root = root.parent if root.name.upper() == "DICOMDIR" and root.is_file() else root
    part, table = _parse_shard(shard or "1/1"), Path(volumes or output / TABLE)
    check_writable(output)
    Outputs(format=format, volumes=table).check()
    at_once = min(SCANS_AT_ONCE, threads)
    choice = None if series is None else str(series)
    worker = Worker(root, output, model, format or "nii.gz", choice, threads // at_once, device)
    entries = list_entries(root, worker.channels)
    _check_apart(entries, output)
    _check_unused([*(worker.mask_path(entry.name) for entry in entries), output / TABLE, output / PAGE], worker)
    try:
        worker.receipts.folder.mkdir(parents=True, exist_ok=True)
        if not shard:  # another shard may be writing
            for leftover in [*output.glob(f"{PARTIAL_PREFIX}*"), *worker.receipts.folder.glob(f"{PARTIAL_PREFIX}*")]:
                shutil.rmtree(leftover, ignore_errors=True)
        summary = Summary()
        for receipt, reused in _update_all(entries[part], worker, at_once, progress):
            summary.segmented += len(receipt.cases) - reused
            summary.already_done += reused
            summary.failures += receipt.failures
            summary.warnings += [f"{case.name}: {one.sentence}" for case in receipt.cases for one in case.findings]
        if _write_report(entries, worker, table, output / PAGE):
            summary.table, summary.page = table, output / PAGE
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise InputError(f"{output}: the disk is full; make room and run again, which does only the rest") from None
    summary.failures.sort()
    return summary


def _parse_shard(text: str) -> slice:
    """Shard N is shard 0, so a job array may count from either 0 or 1."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or int(match[2]) < max(int(match[1]), 1):
        raise InputError(f"the shard must be I/N, such as 3/10, with I from 1 to N or from 0 to N-1, not {text!r}")
    return slice((int(match[1]) - 1) % int(match[2]), None, int(match[2]))


def _check_apart(entries: Sequence[Entry], output: Path) -> None:
    folder = output.resolve()
    for entry in entries:
        if any(Path(path).resolve().parent == folder for path in (entry.paths[0], entry.paths[-1])):
            raise InputError(f"{output}: the output folder holds the input {entry.origin}; choose another")


def _check_unused(files: Sequence[Path], worker: Worker) -> None:
    """Such as a dataset's own labels. The files are looked for first, since another shard may be starting."""
    taken = next(filter(Path.exists, files), None)
    if taken and not worker.receipts.folder.exists():
        raise InputError(f"{taken}: it would be replaced, and no cohort's run wrote it; choose another output folder")


def _update_all(
    entries: Sequence[Entry], worker: Worker, at_once: int, progress: bool
) -> Iterator[tuple[Receipt, int]]:
    """Progress is a bar in a terminal, and a line for each entry in a log."""
    progress &= len(entries) > 1
    pool = ThreadPoolExecutor(at_once)
    try:
        updates = {pool.submit(worker.update, entry): entry for entry in entries}
        bar = tqdm(as_completed(updates), total=len(updates), unit="scan", disable=None if progress else True)
        for count, update in enumerate(bar, 1):
            receipt, reused = update.result()
            if progress and bar.disable:
                outcome = "failed" if receipt.failures else "already done" if reused == len(receipt.cases) else "done"
                print(f"[{count}/{len(updates)}] {updates[update].name}: {outcome}", file=sys.stderr)
            yield receipt, reused
    finally:
        pool.shutdown(cancel_futures=True)


def _write_report(entries: Sequence[Entry], worker: Worker, table: Path, page: Path) -> bool:
    """Each shard looks only after its own receipts are written, so the last to finish finds them all."""
    receipts = []
    for entry in entries:
        if not (receipt := worker.finished(entry)):
            return False
        receipts.append(receipt)
    cases = [case for receipt in receipts for case in receipt.cases]
    if not cases and not page.exists():
        return False
    write_volumes({c.name: Record(organs=c.organs, findings=c.findings, source=c.source) for c in cases}, table)
    write_page(cases, [line for receipt in receipts for line in receipt.failures], worker.receipts, page)
    return True
