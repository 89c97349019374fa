"""What every importer returns, and the ways of finding and reading cases that they share."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.imaging.dicom.sources import Source, list_sources
from sgunet_plugin.imaging.volume import Volume

NUMBER = "([0-9]{1,6})"

#: A case's channels and, if it has them, its labels in their voxel order.
Content = tuple[list[Volume], np.ndarray | None]


@dataclass(frozen=True)
class Published:
    """A dataset as its publisher lays it out. A case's reader takes a list, to which it adds notes for the user.

    `patients` are the labelled ones, and are what is split. Some may have no case, being only in another sequence.
    A case that `same_patient` lists goes wherever the patient that it names goes.
    """

    channels: list[str]
    labels: list[str]  # 1, 2, and so on, unless there are `values`
    licence: str | None
    cases: Mapping[str, Callable[[list[str]], Content]]
    patients: Collection[str]
    test_share: float
    folds: int
    held_out_first: Collection[str] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)  # the reason, by case
    same_patient: Mapping[str, str] = field(default_factory=dict)
    not_labelled: Mapping[str, Collection[str]] = field(default_factory=dict)  # the labels that a case's mask omits
    values: Collection[int] = ()

    def cases_of(self, patients: Iterable[str]) -> list[str]:
        wanted = set(patients)
        return sorted(name for name in self.cases if self.same_patient.get(name, name) in wanted)


def list_files(source: Path) -> list[Source]:
    with blaming(source):
        return list_sources(source)


def by_patient(files: Iterable[Source], pattern: str) -> dict[int, list[Source]]:
    """The files whose path matches, by the patient's number, which is the pattern's first group."""
    found: dict[int, list[Source]] = {}
    places: dict[int, str] = {}
    for file in files:
        if match := re.search(pattern, file.name.as_posix()):
            number, place = int(match[1]), match.string[: match.end()]
            if places.setdefault(number, place) != place:
                raise InputError(f"{places[number]} and {place} are the same patient; keep one copy")
            found.setdefault(number, []).append(file)
    return found


def check_found(source: Path, scans: Mapping, masks: Mapping, scan_name: str, mask_name: str) -> dict[int, str]:
    """Refuse a scan with no mask. A mask with no scan is usual in part of a download, so say why it is left out."""
    if not scans:
        raise InputError(f"{source}: it holds no {scan_name}; give the folder of the unpacked download")
    for number in sorted(scans.keys() - masks.keys()):
        raise InputError(f"{source}: it holds no {mask_name.format(number)}; unpack it there, or remove its scan")
    return dict.fromkeys(sorted(masks.keys() - scans.keys()), "left out, having a mask but no scan")


def read_dicom(files: list[Source], notes: list[str]) -> Volume:
    # Only here, since MONAI Label's training imports this module beside a pydicom that is too old for these.
    from sgunet_plugin.imaging.dicom.read import read_series
    from sgunet_plugin.imaging.dicom.series import survey, usable_series

    folder = files[0].name.parent
    series = usable_series(folder, survey(folder, files))
    if len(series) > 1:
        raise InputError(f"{folder}: it holds {len(series)} scans, not one; unpack the download again")
    scan = read_series(series[0])
    notes += [scan.header.warning.partition(";")[0]] if scan.header.warning else []
    return scan


def slice_names(scan: Volume) -> list[str]:
    """The name of each DICOM slice's file."""
    return [image.source.name.name for image in scan.header.slices]


def ranks(keys: list) -> np.ndarray:
    """Where each key comes in sorted order."""
    return np.argsort(sorted(range(len(keys)), key=keys.__getitem__))
