"""The files of an export, whether they lie in folders or in a zip."""

import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BufferedReader
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, cast

from sgunet_plugin.errors import InputError

MAX_FILES = 500_000
MAX_ZIP_BYTES = 16 * 2**30
MAX_ZIP_MEMBER_BYTES = 3 * 2**30


@dataclass(frozen=True)
class Source:
    """A file on disk, or a member of the zip at `path`."""

    path: Path
    member: zipfile.ZipInfo | None = None
    archive: zipfile.ZipFile | None = field(default=None, compare=False, repr=False)

    @property
    def name(self) -> Path:
        """What a user would call it."""
        return self.path / self.member.filename.replace("\\", "/").lstrip("/") if self.member else self.path

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        if self.archive and self.member:
            # Without a buffer, each of pydicom's small steps back could inflate the member again from its start.
            with BufferedReader(cast(Any, self.archive.open(self.member)), 2**14) as member:
                yield member
        else:
            with self.path.open("rb") as file:
                yield file


def list_sources(path: Path) -> list[Source]:
    """Every file that is not hidden, sorted by name. A DICOMDIR stands for the folder that it is in."""
    if not path.exists():
        raise InputError("no such file or folder; check the path")
    if path.is_dir():
        sources: Iterable[Source] = _walk(path)
    elif path.name.upper() == "DICOMDIR":
        sources = _walk(path.parent)
    elif path.suffix.lower() == ".zip":
        sources = _members(path)
    else:
        sources = [Source(path)]
    sources = list(islice(sources, MAX_FILES + 1))
    if len(sources) > MAX_FILES:
        raise InputError(f"it holds over {MAX_FILES:,} files, the limit; give a smaller part of it")
    return sorted(sources, key=lambda source: str(source.name))


def _walk(root: Path) -> Iterator[Source]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot list {error.filename} ({error.strerror}); correct its permissions")

    return (Source(path) for paths in walk_folders(root, refuse) for path in paths)


def walk_folders(root: Path, on_error: Callable[[OSError], None], marker: str = "") -> Iterator[list[Path]]:
    """The files that are not hidden, folder by folder. Below `root`, a folder with `marker` in it is left out."""
    visited: set[Path] = set()
    for folder, folders, names in os.walk(root, onerror=on_error, followlinks=True):
        if visited and marker in folders:
            folders.clear()
            continue
        visited.add(Path(folder).resolve())
        folders[:] = sorted(f for f in folders if not _hidden(f) and Path(folder, f).resolve() not in visited)
        paths = (Path(folder, name) for name in sorted(names) if not _hidden(name))
        # Opening a pipe would block, but a broken link may be a lost slice.
        yield [path for path in paths if path.is_file() or not path.exists()]


def _members(path: Path) -> list[Source]:
    """Members are streamed, never unpacked. The archive closes when the last of them is dropped."""
    try:
        archive = zipfile.ZipFile(path)
    except NotImplementedError as error:
        raise InputError(f"the zip is of a kind that cannot be read ({error}); unpack it first") from None
    except (zipfile.BadZipFile, ValueError) as error:
        raise InputError(f"the zip is truncated or corrupt ({error}); copy it again, or unpack it first") from None
    members = [
        m for m in archive.infolist() if not m.is_dir() and not any(map(_hidden, PurePosixPath(m.filename).parts))
    ]
    sizes = [member.file_size for member in members]
    if sum(sizes) > MAX_ZIP_BYTES or max(sizes, default=0) > MAX_ZIP_MEMBER_BYTES:
        limits = f"{MAX_ZIP_BYTES / 2**30:g} GiB in all and {MAX_ZIP_MEMBER_BYTES / 2**30:g} GiB a file"
        raise InputError(f"it expands to {sum(sizes) / 2**30:.1f} GiB, and the limits are {limits}; unpack it first")
    if any(member.flag_bits & 1 for member in members):
        raise InputError("the zip has a password; unpack it first")
    # zipfile bounds what one read expands to only for these two methods.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise InputError("the zip is not compressed with Deflate; unpack it first")
    return [Source(path, member, archive) for member in members]


def _hidden(name: str) -> bool:
    return name == "__MACOSX" or (name.startswith(".") and name != "..")
