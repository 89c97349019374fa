"""Listing a cohort without reading it, and giving each scan a name of its own."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from unicodedata import normalize

from sgunet_plugin.cohort.receipts import PICTURE_FOLDER, STATE_FOLDER
from sgunet_plugin.errors import InputError
from sgunet_plugin.guard import SET_ASIDE_FOLDER
from sgunet_plugin.imaging.dicom.sources import Source, walk_folders
from sgunet_plugin.imaging.io import is_from_slicer, volume_files, volume_stem, volume_suffix
from sgunet_plugin.inference.channels import channel_files, first_channel_files
from sgunet_plugin.inference.scans import ModelFor, Scan, dicom_name

#: File systems take 255 bytes, and a name still gets a series, a digest and a suffix.
MAX_NAME_BYTES = 220
#: Files that a user would expect to be segmented. Pictures, which often lie beside scans, are not among them.
ARCHIVE = re.compile(r"(?i)\.(tar|tgz|tbz2?|txz|7z|rar|iso|(tar|nii|nrrd|mha|dcm|dicom|ima)\.(gz|bz2|xz|zst))$")
OTHER_FORMAT = re.compile(r"(?i)\.(mg[hz]|mnc|np[yz]|h5|hdf5|mif|gipl|vt[ik]|par|brik|img|z?raw)(\.gz)?$")


@dataclass(frozen=True)
class Entry:
    """The unit that is sharded and resumed: a volume with its channels, a DICOM study, or a whole zip or DICOM file.

    An `unread` one is a file that looks like a scan, but cannot be read as one.
    Paths are kept as text, because a cohort may have a million files.
    """

    name: str
    origin: Path
    kind: Literal["volume", "study", "export", "unread"]
    paths: list[str]

    def scans(self, choice: str | None, model_for: ModelFor) -> Iterator[Scan | InputError]:
        """Each scan to segment, and the reason for each that is left out."""
        if self.kind == "volume":
            yield Scan(self.name, self.origin, [self.origin])
            return
        if self.kind == "unread":
            yield InputError(_why_unread(self.origin) or "it has changed; run again")
            return
        from sgunet_plugin.imaging.dicom.series import numbered, survey, usable_series
        from sgunet_plugin.imaging.dicom.stacks import group_by
        from sgunet_plugin.inference.choice import choose_scans

        found = survey(self.origin, [Source(Path(path)) for path in self.paths] if self.kind == "study" else None)
        numbers = {series: number for number, series in numbered(usable_series(self.origin, found)).items()}
        for study in group_by(numbers, lambda series: series.study):
            try:
                chosen = choose_scans(study, choice, model_for)
            except InputError as error:
                yield error
                continue
            while chosen:  # a chosen scan may hold its voxels
                series = chosen[0].series
                assert series
                name = f"{self.name}_series{numbers[series]}" if len(numbers) > 1 else self.name
                yield replace(chosen.pop(0), name=name, origin=self.origin)
        yield from map(InputError, found.lost)


def list_entries(root: Path, channels: int) -> list[Entry]:
    """At least one, by name. Every shard gets the same list."""
    if not root.exists():
        raise InputError(f"{root}: no such file or folder; check the path")
    if root.is_file() and (cause := _why_unread(root)):
        raise InputError(f"{root}: {cause}")
    entries = list(_walk(root, channels)) if root.is_dir() else [Entry(dicom_name(root), root, "export", [str(root)])]
    if not entries:
        raise InputError(f"{root}: it holds no NIfTI, NRRD, MHA or DICOM scan; give the folder that does")
    return sorted(_with_unique_names(entries, root), key=lambda entry: entry.name)


def _walk(root: Path, channels: int) -> Iterator[Entry]:
    unlistable: list[OSError] = []
    studies: dict[object, list[str]] = defaultdict(list)
    others: list[Entry] = []
    for files in walk_folders(root, unlistable.append, STATE_FOLDER):
        volumes = {file: volume_files(file) for file in files if volume_suffix(file)}
        zips = [file for file in files if file.suffix.lower() == ".zip"]
        firsts = set(first_channel_files(files[0].parent, channels)) if volumes else set()
        others += [
            _volume_entry(file, root, channels) for file in volumes if file in firsts and not is_from_slicer(file)
        ]
        others += [Entry(_name(file.with_suffix(""), root), file, "export", [str(file)]) for file in zips]
        rest = set(files).difference(volumes, zips, *volumes.values())
        # A broken link stays with its folder's study, if there is one, since it may be a lost slice.
        if maybe_dicom := sorted(file for file in rest if not _other_format(file)):
            from sgunet_plugin.imaging.dicom.studies import split_by_study

            for study, own in split_by_study(maybe_dicom).items():
                studies[study] += map(str, own)
                rest -= set(own)
        others += [Entry(_name(file, root), file, "unread", [str(file)]) for file in rest if _why_unread(file)]
    # Surveying such a folder fails in the same way, and so reports it.
    others += [Entry(_name(Path(e.filename), root), Path(e.filename), "export", [e.filename]) for e in unlistable]
    yield from others
    if studies:
        yield from _study_entries(studies.values(), others, root)


def _why_unread(file: Path) -> str | None:
    return _other_format(file) if file.exists() else "it is a link that leads to no file; correct or remove it"


def _other_format(file: Path) -> str | None:
    if ARCHIVE.search(file.name):
        return "it is packed in a way that is not read; unpack it, and move the original out of the folder"
    if not OTHER_FORMAT.search(file.name):
        return None
    from pydicom.misc import is_dicom

    with suppress(OSError):
        if is_dicom(file):  # it may have any suffix, and some scanners use .img
            return None
    return "its format is not read; convert it to NIfTI, and move the original out of the folder"


def _study_entries(studies: Iterable[list[str]], others: list[Entry], root: Path) -> Iterator[Entry]:
    from sgunet_plugin.imaging.dicom.studies import split_copies

    copies = [list(map(str, copy)) for paths in studies for copy in split_copies(list(map(Path, paths)))]
    places = [Path(os.path.commonpath(paths)) for paths in copies]
    sharing = Counter(folder for place in (*places, *(e.origin for e in others)) for folder in (place, *place.parents))
    for place, paths in zip(places, copies, strict=True):
        # A study goes by the outermost folder that holds nothing else, not by `DICOM/SE0001` inside it.
        inner = [folder for folder in (place, *place.parents) if root in folder.parents and sharing[folder] == 1]
        origin = inner[-1] if inner else place
        yield Entry(
            _name(origin.with_name(dicom_name(origin)) if inner else origin, root), origin, "study", sorted(paths)
        )


def _volume_entry(file: Path, root: Path, channels: int) -> Entry:
    stem, files = volume_stem(file), [file]
    if channels > 1 and stem.endswith("_0000"):
        stem, files = stem.removesuffix("_0000"), channel_files(file, channels)
    paths = [str(path) for channel in files for path in volume_files(channel)]
    return Entry("_".join([*file.parent.relative_to(root).parts, stem]), file, "volume", paths)


def _name(path: Path, root: Path) -> str:
    return "_".join(path.relative_to(root).parts) or dicom_name(root)


def _with_unique_names(entries: list[Entry], root: Path) -> list[Entry]:
    """Names that clash, even where case and the encoding of accents are ignored, all get a digest of their paths."""
    while True:
        counts = Counter(_folded(entry.name) for entry in entries)
        counts.update([PICTURE_FOLDER, SET_ASIDE_FOLDER])  # a split mask is a folder too
        dicom = {_folded(entry.name) for entry in entries if entry.kind in ("study", "export")}
        renamed = []
        for entry in entries:
            name = _folded(entry.name)
            like_a_series = (match := re.fullmatch(r"(.*)_series-?[\d.]+", name, re.DOTALL)) and match[1] in dicom
            clashes = counts[name] > 1 or like_a_series or len(os.fsencode(entry.name)) > MAX_NAME_BYTES
            renamed.append(_with_digest(entry, root) if clashes else entry)
        if renamed == entries:
            return entries
        entries = renamed


def _with_digest(entry: Entry, root: Path) -> Entry:
    identity = "\0".join([entry.name, *(os.path.relpath(path, root) for path in entry.paths)])
    start = os.fsencode(entry.name)[: MAX_NAME_BYTES - 9].decode(errors="ignore")
    return replace(entry, name=f"{start}-{hashlib.sha256(os.fsencode(identity)).hexdigest()[:8]}")


def _folded(name: str) -> str:
    return normalize("NFD", name).casefold()
