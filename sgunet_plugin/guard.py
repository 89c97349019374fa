"""Never replacing a file that a person made or changed: it is moved to `set_aside/` instead.

Each output is sealed, by putting a checksum of its content in the last digits of its modification time. That works for
every format and leaves no second file. Where a copy or a file system loses those digits, we only set aside too much.
"""

import hashlib
import os
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sgunet_plugin.files import atomic_output
from sgunet_plugin.findings import Code, Finding

SET_ASIDE_FOLDER = "set_aside"
#: A seal is one of a million times within a tenth of a second. Windows keeps nothing finer than its step.
SEAL_STEP_NS, SEAL_SPAN_NS = 100, 10**8


@contextmanager
def guarded_output(path: Path, tell: Callable[[Finding], object], ours: Container[str] = ()) -> Iterator[Path]:
    """Like `atomic_output`, but `tell` hears of any file that was set aside. `ours` are digests that need no seal."""
    with atomic_output(path) as partial:
        yield partial
        written = seal(partial)
        if holds_work(path) and (found := digest(path)) != written and found not in ours and not is_sealed(path):
            folder = set_aside(path).parent.relative_to(path.parent)
            kind = "".join(path.suffixes[-2:]) if path.suffix == ".gz" else path.suffix
            tell(Finding(Code.SET_ASIDE, f"an edited or unknown {kind} file was in the way, and is now in {folder}"))


def seal(path: Path) -> str:
    """Returns the file's digest."""
    content, status = digest(path), path.stat()
    earlier = status.st_mtime_ns - (status.st_mtime_ns - _seal_of(content)) % SEAL_SPAN_NS
    with suppress(OSError):  # some network drives refuse
        os.utime(path, ns=(status.st_atime_ns, earlier))
    return content


def is_sealed(path: Path) -> bool:
    """Whether we wrote the file, and nothing has changed it since."""
    return path.is_file() and path.stat().st_mtime_ns % SEAL_SPAN_NS == _seal_of(digest(path))


def holds_work(path: Path) -> bool:
    """Scripts often reserve an output's name with an empty file."""
    return path.is_file() and path.stat().st_size > 0


def set_aside(file: Path, folder: Path | None = None, group: str | None = None) -> Path:
    """Move it into `set_aside/GROUP` in `folder`, or in its own. There it replaces nothing but a copy."""
    folder, content = folder or file.parent, digest(file)
    target = folder / SET_ASIDE_FOLDER / (group or content[:8]) / file.relative_to(folder)
    while target.exists() and digest(target) != content:
        target = target.parent / content[:8] / file.name
    target.parent.mkdir(parents=True, exist_ok=True)
    return file.replace(target)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _seal_of(content: str) -> int:
    return int(content, 16) * SEAL_STEP_NS % SEAL_SPAN_NS
