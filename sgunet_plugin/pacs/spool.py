"""The images that the node has acknowledged. They are its only lasting state: all else is made again after a restart.

studies/STUDY/SERIES/IMAGE.dcm    each name is a digest
seen/STUDY                        the names of a study's images that were deleted or turned away
scratch/                          unfinished files, and results that wait for the archive
"""

import errno
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Condition

from filelock import FileLock, Timeout

from sgunet_plugin.errors import InputError
from sgunet_plugin.files import check_writable

MARKER = "sgunet-spool"
SEEN_SECONDS = 7 * 24 * 3600


@dataclass(eq=False)
class Study:
    """`arrived` is the time of its latest image, and `made_for` what that was when its `results` were begun.

    `unsaid` is what the log will say of those results, if no more images come. Times are `time.monotonic`'s.
    """

    name: str
    sizes: dict[str, int] = field(default_factory=dict)
    arrived: float = field(default_factory=time.monotonic)
    made_for: float | None = None
    results: Path | None = None
    results_size: int = 0
    unsaid: list[str] = field(default_factory=list)
    not_before: float = 0
    failures: int = 0
    delivered: bool = False
    taken: bool = False

    def __str__(self) -> str:
        return f"study {self.name[:8]}"


def digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:24]


class Spool:
    """Any thread may use it. `limit` is in bytes."""

    def __init__(self, folder: Path, limit: int) -> None:
        check_writable(folder)
        if not (folder / MARKER).exists() and any(path.name != "lost+found" for path in folder.glob("*")):
            raise InputError(f"{folder}: it holds other files, and the node deletes what it spools; give a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MARKER).touch()
        self._owner = FileLock(folder / "lock", timeout=0)
        try:
            self._owner.acquire()
        except Timeout:
            raise InputError(f"{folder}: another node is using it; stop that one, or give another folder") from None
        self._images, self._seen, self._scratch = (folder.absolute() / name for name in ("studies", "seen", "scratch"))
        shutil.rmtree(self._scratch, ignore_errors=True)
        for private in self._images, self._seen, self._scratch:
            private.mkdir(0o700, exist_ok=True)
        _sync(folder)
        self._limit, self._changed, self._expired = limit, Condition(), -float("inf")
        self._studies = {
            own.name: Study(own.name, {f"{f.parent.name}/{f.name}": f.stat().st_size for f in own.glob("*/*.dcm")})
            for own in sorted(self._images.glob("*/"), key=os.path.getmtime)
        }
        for name in [name for name, study in self._studies.items() if not study.sizes]:
            shutil.rmtree(self.folder(self._studies.pop(name)))  # a kill came before its first image was in place
        self._used = sum(sum(study.sizes.values()) for study in self._studies.values())
        self._expire()

    def __len__(self) -> int:
        return len(self._studies)

    def folder(self, study: Study) -> Path:
        return self._images / study.name

    def scratch(self) -> Path:
        return self._scratch / os.urandom(8).hex()

    def add(self, study_name: str, series_name: str, image_name: str, content: bytes) -> None:
        """Once this returns, the image survives a crash or a power cut. An `OSError` says that there is no room."""
        name, partial = f"{series_name}/{image_name}.dcm", self.scratch()
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            with self._changed:
                self._place(partial, self._studies.get(study_name) or Study(study_name), name, len(content))
        except OSError:
            with self._changed, suppress(OSError):
                self._remember(study_name, [name])
            raise
        finally:
            partial.unlink(missing_ok=True)

    def _place(self, partial: Path, study: Study, name: str, size: int) -> None:
        growth, path = size - study.sizes.get(name, 0), self.folder(study) / name
        if growth > 0 and self._used + growth > self._limit:
            raise OSError(errno.ENOSPC, "the spool is at its limit")
        changed = [path.parent] if path.parent.exists() else path.parents[:3]
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(path)
        self._used += growth
        self._studies[study.name], study.sizes[name] = study, size
        study.arrived = max(time.monotonic(), study.arrived + 1e-6)  # some clocks tick slowly
        study.not_before = study.failures = 0
        self._changed.notify_all()
        for folder in changed:
            _sync(folder)

    @contextmanager
    def next_study(self, due: Callable[[Study], float | None]) -> Iterator[Study]:
        """Wait for the study that is due first. No other thread gets it meanwhile, though images may be added."""
        with self._changed:
            while True:
                free = (study for study in self._studies.values() if not study.taken)
                times = {study: max(at, study.not_before) for study in free if (at := due(study)) is not None}
                if (wait := min(times.values()) - time.monotonic() if times else None) is not None and wait <= 0:
                    break
                self._changed.wait(wait)
            study = min(times, key=times.__getitem__)
            study.taken = True
        try:
            yield study
        finally:
            with self._changed:
                study.taken = False
                self._changed.notify_all()

    def set_results(self, study: Study, results: Path | None) -> None:
        """They count toward the limit, but are never turned away: only their delivery makes room."""
        if study.results:
            shutil.rmtree(study.results, ignore_errors=True)
        size = sum(file.stat().st_size for file in results.glob("*")) if results else 0
        with self._changed:
            self._used += size - study.results_size
            study.results, study.results_size = results, size

    def seen(self, study: Study) -> set[str]:
        with self._changed, suppress(FileNotFoundError):
            return set((self._seen / study.name).read_text().split())
        return set()

    def forget(self, study: Study) -> None:
        """Delete its images in one step, unless more have come since its results were begun."""
        with self._changed:
            if study.made_for != study.arrived:
                return
            with suppress(OSError):  # a full disk is freed only by going on
                self._remember(study.name, study.sizes.keys() - self.seen(study))
            with suppress(FileNotFoundError):
                self.folder(study).rename(gone := self.scratch())
            del self._studies[study.name]
            self._used -= sum(study.sizes.values())
        shutil.rmtree(gone, ignore_errors=True)
        self._expire()

    def _expire(self) -> None:
        if time.monotonic() - self._expired > SEEN_SECONDS / 100:
            self._expired = time.monotonic()
            for record in self._seen.iterdir():
                if time.time() - record.stat().st_mtime > SEEN_SECONDS:
                    record.unlink()

    def _remember(self, study_name: str, names: Iterable[str]) -> None:
        with (self._seen / study_name).open("a") as file:
            file.writelines(f"\n{name}" for name in names)


def _sync(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder, and journals its names anyway
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
