"""Writing files so that a crash or a full disk never leaves half of one."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sgunet_plugin.errors import InputError

PARTIAL_PREFIX = ".partial-"
FULL = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def atomic_output(path: Path, name: str | None = None) -> Iterator[Path]:
    """Yield a scratch path, called `name` or like `path`, that replaces `path` once the block has succeeded."""
    with _scratch_beside(path) as scratch:
        partial = scratch / (name or path.name)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `folder`, which must be new or empty, once the block has succeeded."""
    folder = folder.resolve()
    check_new_folder(folder)
    with _scratch_beside(folder) as scratch:
        partial = scratch / folder.name
        partial.mkdir()
        yield partial
        if folder.exists():
            folder.rmdir()
        partial.rename(folder)


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    """Not one of tempfile's folders: they are private, and on Windows what is made in them stays private when moved."""
    scratch = path.parent / f"{PARTIAL_PREFIX}{os.urandom(6).hex()}"
    try:
        scratch.mkdir(parents=True)
        yield scratch
    except OSError as error:
        # pydicom raises a copy of the error, without its number.
        if code := next((e.errno for e in (error, error.__cause__) if isinstance(e, OSError) and e.errno in FULL), 0):
            raise OSError(code, "the disk is full; free some space, or write elsewhere", str(path)) from None
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic_output(path) as partial:
        partial.write_text(text, encoding="utf-8")


def check_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any work, an output file that would replace an input or cannot be written."""
    if path.is_dir():
        raise InputError(f"{path}: the output is a folder; give a file name")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path}: the output would replace an input; choose another name")
    check_writable(path.parent)


def check_new_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: it exists already; remove it, or choose another name")
    check_writable(folder.resolve().parent)


def check_writable(folder: Path) -> None:
    """Refuse a folder that cannot be written to or, if it is missing, created."""
    existing = next(parent for parent in (folder, *folder.absolute().parents) if parent.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(f"{folder}: cannot write there ({error.strerror}); choose another folder") from None
