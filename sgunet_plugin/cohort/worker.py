"""Bringing one entry of a cohort up to date."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from threading import Lock

from sgunet_plugin import __version__
from sgunet_plugin.cohort.entries import Entry
from sgunet_plugin.cohort.receipts import Case, Receipt, Receipts, digest, fingerprint
from sgunet_plugin.errors import InputError, one_line
from sgunet_plugin.files import atomic_output, check_output
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.inference.job import run_job
from sgunet_plugin.inference.modality import default_model
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.scans import Scan
from sgunet_plugin.inference.shipped import SHIPPED, model_path
from sgunet_plugin.reports.formats import FORMATS
from sgunet_plugin.reports.outputs import Outputs
from sgunet_plugin.reports.preview import write_preview

JPEG_QUALITY = 70
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class Worker:
    """Any number of threads may share one, and with it each model, which is opened once."""

    def __init__(
        self,
        root: Path,
        output: Path,
        model: str | Path | None,
        format: str,
        series: str | None,
        threads: int,
        device: str,
    ) -> None:
        self.root, self.receipts = root, Receipts(output)
        self._model, self._format, self._series = model, format, series
        self._open, self._lock = cache(partial(Model, threads=threads, device=device)), Lock()
        files = [model_path(model)] if model else SHIPPED.values()
        self._settings = " ".join([__version__, format, "chosen" if model else "by modality", *map(digest, files)])
        # Opening a model now stops the run at once if it or the device is unusable.
        self.channels = len(self._opened(model or "ct").spec.channels)

    def mask_path(self, name: str) -> Path:
        return self.receipts.output / f"{name}{FORMATS[self._format]}"

    def finished(self, entry: Entry) -> Receipt | None:
        """The entry's receipt, if it has been tried as it now is."""
        receipt = self.receipts.read(entry.name)
        is_current = receipt.finished and receipt.series == self._choice(entry)
        return receipt if is_current and receipt.fingerprint == fingerprint(self._settings, entry.paths) else None

    def update(self, entry: Entry) -> tuple[Receipt, int]:
        """Do what is missing or failed before. Also returns how many masks were there already."""
        old = self.receipts.read(entry.name)
        new = Receipt(fingerprint=fingerprint(self._settings, entry.paths), series=self._choice(entry))
        intact = {case.name: case for case in old.cases if self.receipts.is_intact(case)}
        outdated = {}
        if old.fingerprint != new.fingerprint:
            outdated, intact = intact, {}
        elif old.finished and old.series == new.series and not old.failures and len(intact) == len(old.cases):
            return old, len(intact)
        reusable = set(intact)
        with _noting_failure(entry, new):
            for scan in entry.scans(self._series):
                with _noting_failure(entry, new):
                    if isinstance(scan, InputError):
                        raise scan
                    if scan.name not in intact:
                        earlier, former = [*intact.values()], outdated.get(scan.name)
                        intact[scan.name] = self._segment(scan, entry, new.fingerprint, earlier, former)
                    new.cases.append(intact[scan.name])
        # If the scan now fails, the mask of its former self must not pass for its own.
        for case in (case for case in outdated.values() if case.name not in intact):
            if case.mask == self.mask_path(case.name).name:
                moved = self.receipts.set_aside(self.receipts.mask(case))
                if new.failures:
                    new.failures[-1] += f". Its earlier mask is now {moved}"
        new.finished = True
        self.receipts.write(entry.name, new)
        return new, sum(case.name in reusable for case in new.cases)

    def _segment(self, scan: Scan, entry: Entry, fingerprint: str, earlier: list[Case], former: Case | None) -> Case:
        """The mask is put in place last, after its receipt, so that one which is there is never done again."""
        path = self.mask_path(scan.name)
        check_output(path, scan.files)
        with atomic_output(path) as mask:
            result = run_job(
                scan,
                Outputs(mask, self._format),
                lambda first: self._opened(self._model or default_model(first)),
                keep_scan=True,
            )
            write_preview(result, self.receipts.preview(scan.name), quality=JPEG_QUALITY, subsampling=0)
            written = digest(mask)
            if path.exists() and digest(path) not in (written, former and former.mask_digest):
                sentence = f"an edited or unknown file had its mask's name, and is now {self.receipts.set_aside(path)}"
                result = result.noting(Finding(Code.SET_ASIDE, sentence))
            source = entry.name if entry.origin == self.root else str(entry.origin.relative_to(self.root))
            case = Case(
                name=scan.name,
                source=f"{source}: {scan.series.description}" if scan.series else source,
                modality=result.modality or "",
                mask=path.name,
                mask_digest=written,
                organs=result.organs,
                findings=list(result.findings),
            )
            self.receipts.write(entry.name, Receipt(fingerprint=fingerprint, cases=[*earlier, case]))
        return case

    def _choice(self, entry: Entry) -> str | None:
        return None if entry.kind == "volume" else self._series

    def _opened(self, model: str | Path) -> Model:
        with self._lock:
            return self._open(model)


@contextmanager
def _noting_failure(entry: Entry, receipt: Receipt) -> Iterator[None]:
    """Only a full disk, which every other scan would meet too, stops the run."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise
        line = (one_line(error) or f"unexpected {type(error).__name__}; segment it alone to see why").removeprefix(
            "error: "
        )
        receipt.failures.append(line if line.startswith(str(entry.origin)) else f"{entry.origin}: {line}")
