"""Running a cohort, or one shard of it."""

import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from sgunet_plugin.cohort.entries import Entry, list_entries
from sgunet_plugin.cohort.receipts import STATE_FOLDER
from sgunet_plugin.cohort.report import PAGE, TABLE, wide_path, write_report
from sgunet_plugin.cohort.request import Request
from sgunet_plugin.cohort.verdicts import FILE_NAME
from sgunet_plugin.cohort.worker import Outcome, update
from sgunet_plugin.errors import InputError
from sgunet_plugin.files import FULL, PARTIAL_PREFIX, check_writable
from sgunet_plugin.guard import holds_work, is_sealed
from sgunet_plugin.imaging.io import volume_suffix
from sgunet_plugin.reports.outputs import Outputs
from sgunet_plugin.threads import checked_threads

#: No running process is still writing a scratch folder of this age.
ABANDONED_SECONDS = 24 * 3600


@dataclass
class Summary:
    """What this run or shard did. `table` and `page` are set if it found the whole cohort finished, and wrote them."""

    segmented: int = 0
    already_done: int = 0
    edited: int = 0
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
    identifiers: bool = False,
    organs: Sequence[str] | None = None,
    names: str | None = None,
    split: bool = False,
    probabilities: str | Path | None = None,
    threads: int | None = None,
    device: str = "cpu",
    progress: bool = False,
) -> Summary:
    """Do what `sgunet segment FOLDER -o FOLDER` does. A bad scan is a line in the summary, not an exception."""
    root, output, threads = Path(scans), Path(output), checked_threads(threads)
    root = root.parent if root.name.upper() == "DICOMDIR" and root.is_file() else root
    part, table = _parse_shard(shard or "1/1"), Path(volumes or output / TABLE)
    folders = [output, *([Path(probabilities)] if probabilities else [])]
    _check_folders(folders, table)
    format = format or "nii.gz"
    Outputs(output if split else None, format, table, organs=organs, names=names, split=split).check()
    outputs = Outputs(
        None, format, None, None, organs, names, split, folders[1] if probabilities else None, identifiers
    )
    request = Request(root, output, model, outputs, None if series is None else str(series), threads, device)
    entries = list_entries(root, request.channels)
    _check_apart(entries, folders)
    _check_unused(
        [*(output / request.mask_name(entry.name) for entry in entries), output / TABLE, output / PAGE], output
    )
    total = Outcome()
    try:
        for folder in folders:  # the marker also keeps them from being taken for scans
            (folder / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
            _remove_leftovers(folder)
        for outcome in _update_all(entries[part], request, progress):
            total.counts += outcome.counts
            total.failures += outcome.failures
            total.warnings += outcome.warnings
        own = {entry.name for entry in entries[part]}
        is_whole = write_report(entries, [entry for entry in entries if entry.name not in own], request, table, total)
    except OSError as error:
        if error.errno not in FULL:
            raise
        raise InputError(f"{output}: the disk is full; make room and run again, which does only the rest") from None
    summary = Summary(**total.counts, failures=sorted(total.failures), warnings=sorted(set(total.warnings)))  # type: ignore[arg-type]
    if is_whole:
        summary.table, summary.page = table, output / PAGE
    return summary


def _parse_shard(text: str) -> slice:
    """Shard N is shard 0, so a job array may count from either 0 or 1."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or int(match[2]) < max(int(match[1]), 1):
        raise InputError(f"the shard must be I/N, such as 3/10, with I from 1 to N or from 0 to N-1, not {text!r}")
    return slice((int(match[1]) - 1) % int(match[2]), None, int(match[2]))


def _check_folders(folders: Sequence[Path], table: Path) -> None:
    output, *others = folders
    if any(volume_suffix(folder) or folder.resolve() == output.resolve() for folder in others):
        raise InputError(
            f"a cohort's probabilities need a folder of their own; give one, such as {output}/probabilities"
        )
    if FILE_NAME.fullmatch(table.name):
        raise InputError(f"{table}: files of that name are read as verdicts; give the table another")
    for folder in folders:
        if folder.is_file():
            raise InputError(f"{folder}: it is a file; give a folder")
        check_writable(folder)
    Outputs(volumes=wide_path(table) if table.suffix.lower() == ".csv" else None).check()


def _check_apart(entries: Sequence[Entry], folders: Sequence[Path]) -> None:
    given = {folder.resolve(): folder for folder in folders}
    for entry in entries:
        for path in entry.paths[0], entry.paths[-1]:
            # Unlike `resolve`, `realpath` takes a link to itself.
            if folder := given.get(Path(os.path.realpath(path)).parent) or given.get(Path(path).parent.resolve()):
                raise InputError(f"{folder}: the output folder holds the input {entry.origin}; choose another")


def _check_unused(paths: Sequence[Path], output: Path) -> None:
    """Such as a dataset's own labels. The files are looked for first, since another shard may be starting."""
    if not (output / STATE_FOLDER).exists():
        files = (file for path in paths for file in (path.iterdir() if path.is_dir() else [path]))
        taken = next((file for file in files if holds_work(file) and not is_sealed(file)), None)
        if taken and not (output / STATE_FOLDER).exists():
            raise InputError(
                f"{taken}: it would be replaced, and no cohort's run wrote it; choose another output folder"
            )


def _remove_leftovers(folder: Path) -> None:
    for scratch in [*folder.glob(f"{PARTIAL_PREFIX}*"), *folder.glob(f"{STATE_FOLDER}/{PARTIAL_PREFIX}*")]:
        with suppress(OSError):  # another run's may be gone already
            if time.time() - scratch.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(scratch)


def _update_all(entries: Sequence[Entry], request: Request, progress: bool) -> Iterator[Outcome]:
    """One at a time, since each takes much memory. Progress is a bar in a terminal, and a line for each in a log."""
    progress &= len(entries) > 1
    known = set(request.receipts.names())
    # Names that the folder has seen come first, so that another cohort is refused before much is done.
    in_order = sorted(entries, key=lambda entry: entry.name not in known)
    bar = tqdm(in_order, unit="scan", disable=None if progress else True)
    for count, entry in enumerate(bar, 1):
        outcome = update(entry, request)
        if progress and bar.disable:
            word = "failed" if outcome.failures else ", ".join(outcome.counts).replace("_", " ")
            print(f"[{count}/{len(entries)}] {entry.name}: {word}", file=sys.stderr)
        yield outcome
