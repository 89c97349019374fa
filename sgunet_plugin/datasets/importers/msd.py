"""The Medical Segmentation Decathlon: NIfTI files, listed in nnU-Net v1's `dataset.json`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec

from sgunet_plugin.datasets import raw
from sgunet_plugin.datasets.importers import lits
from sgunet_plugin.datasets.importers.alignment import UNCONFIRMED, aligned
from sgunet_plugin.datasets.importers.niftis import read_channels, read_labels
from sgunet_plugin.datasets.importers.published import Content, Published
from sgunet_plugin.datasets.selection import MAX_CLASSES
from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.imaging.io import volume_stem

#: One folder down and no further, so that a list cannot point outside the task.
File = Annotated[str, msgspec.Meta(pattern=r"^(\./)?\w{1,40}/\w[\w.-]{0,50}\.nii(\.gz)?\Z")]
#: The liver task is LiTS, with its numbers and its faults.
LITS_CASES = 131


class _Listed(msgspec.Struct):
    image: File
    label: File


class _Task(msgspec.Struct):
    modality: dict[int, str]
    labels: dict[int, str]
    training: Annotated[list[_Listed], msgspec.Meta(min_length=1)]
    test: list[File] = []
    licence: str | None = None


def find(source: Path) -> Published:
    path = source / "dataset.json"
    if not path.is_file():
        raise InputError(f"{source}: it has no dataset.json; give one unpacked task's folder, such as Task09_Spleen")
    with blaming(path):
        try:
            task = raw.read_json(path, _Task)
        except InputError as error:
            raise InputError(f"{str(error).partition('; write it')[0]}; give the Decathlon's own file") from None
        channels, labels = _in_order(task.modality, "modality"), _in_order(task.labels, "labels")[1:]
        if len({"background", *(name.strip() for name in labels)}) <= len(labels):
            raise InputError("two labels have one name; give each its own")
        raw.plain_labels({name: value for value, name in enumerate(labels, 1)})
        listed = [(case.image, source / case.label) for case in task.training]
        is_lits = channels == ["CT"] and labels == ["liver", "cancer"]
        numbers = {f"liver_{n}": n for n in range(LITS_CASES if is_lits else 0)}
        cases, left_out, seen = {}, {}, set()
        for image, mask in [*listed, *((image, None) for image in task.test)]:
            name = volume_stem(source / image)
            if name.casefold() in seen:
                raise InputError(f"it lists case {name} twice; remove one")
            seen.add(name.casefold())
            if (source / image).is_file() and (mask is None or mask.is_file()):
                cases[name] = partial(_read, source / image, mask, len(channels), len(labels), numbers.get(name))
            elif mask is None:
                left_out[name] = "left out, being listed as a test image but absent"
            else:
                raise InputError(f"the image or mask of case {name} is missing; unpack the task again")
    patients = [volume_stem(source / image) for image, _ in listed]
    repeated = lits.repeated_patients({n: name for name, n in numbers.items() if name in patients})
    return Published(
        channels, labels, task.licence, cases, patients, test_share=0, folds=5, left_out=left_out, same_patient=repeated
    )


def _in_order(names: dict[int, str], key: str) -> list[str]:
    if not 0 < len(names) <= MAX_CLASSES + 1 or sorted(names) != [*range(len(names))]:
        raise InputError(f"{key} must be numbered 0, 1, 2 and so on, up to {MAX_CLASSES}")
    return [names[number] for number in sorted(names)]


def _read(
    image: Path, mask: Path | None, channels: int, highest: int, in_lits: int | None, notes: list[str]
) -> Content:
    scans = read_channels(image, channels)
    if mask is None:
        return scans, None
    labels, on_grid = read_labels(mask, scans[0], highest)
    if not on_grid:
        labels = aligned(labels, scans[0], notes)
        if UNCONFIRMED in notes:
            raise InputError(f"{mask}: its header is not its image's, nor do its edges fit; put both on one grid")
        notes.append("gave the mask its scan's geometry, as the two headers differ")
    return (scans, labels) if in_lits is None else lits.restored(in_lits, scans[0], labels, notes)
