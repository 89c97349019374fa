"""One dataset in nnU-Net's raw layout: its `dataset.json`, its files and its `splits_final.json`."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.imaging.io import MAX_LABEL, SUFFIXES, list_volumes, volume_stem
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.inference.channels import CHANNEL_NAME

MAX_JSON_BYTES = 50_000_000
USE_NNUNET = "which the bundle does not train on; use nnUNetv2_train -tr SGUNetTrainer"

Schema = TypeVar("Schema")


class Split(msgspec.Struct):
    train: list[str]
    val: list[str]


class _ListedCase(msgspec.Struct):
    images: list[str]
    label: str


class _Description(msgspec.Struct):
    labels: dict[str, int | list[int]]
    channel_names: dict[int, str]
    file_ending: str = ""
    numTraining: int | None = None
    dataset: dict[str, _ListedCase] | None = None
    licence: Any = None
    license: Any = None
    not_labelled: dict[str, list[str]] = {}


@dataclass(frozen=True)
class RawDataset:
    folder: Path
    channels: list[str]
    labels: dict[str, int]  # without the background
    cases: dict[str, tuple[list[Path], Path]]  # images and mask, by name
    splits: list[Split] | None
    licence: str | None
    not_labelled: dict[str, frozenset[int]]  # the labels that a case's mask says nothing about


def read_dataset(folder: Path) -> RawDataset:
    path = folder / "dataset.json"
    if not path.is_file():
        raise InputError(f"{folder}: it has no dataset.json; give a dataset in nnU-Net's raw layout")
    with blaming(path):
        description = read_json(path, _Description)
        if description.file_ending and "." + description.file_ending.strip().lower().lstrip(".") not in SUFFIXES:
            raise InputError(
                f"file_ending {description.file_ending!r} means 2D pictures or another format; the bundle trains on "
                f"3D {', '.join(SUFFIXES)} files"
            )
        if not description.channel_names or sorted(description.channel_names) != [
            *range(len(description.channel_names))
        ]:
            raise InputError("channel_names must be numbered 0, 1, 2 and so on")
        labels = plain_labels(description.labels)
        not_labelled = unknown_labels(description.not_labelled, labels)
    channels = [
        "CT" if name.strip().upper() == "CT" else name.strip() for _, name in sorted(description.channel_names.items())
    ]
    cases = _listed_cases(folder, description.dataset) if description.dataset else _found_cases(folder)
    for name, (images, _) in cases.items():
        if len(images) != len(channels):
            raise InputError(f"case {name}: it has {len(images)} images, but {path} lists {len(channels)} channels")
    if not cases or description.numTraining not in (None, len(cases)):
        raise InputError(f"{path}: numTraining is {description.numTraining}, but {len(cases)} cases were found")
    for name in sorted(not_labelled.keys() - cases.keys()):
        raise InputError(f"{path}: not_labelled lists case {name}, which the dataset lacks; correct the name")
    licence, splits = description.licence or description.license, _read_splits(folder, cases)
    return RawDataset(folder, channels, labels, cases, splits, licence and str(licence), not_labelled)


def unknown_labels(listed: dict[str, list[str]], labels: dict[str, int]) -> dict[str, frozenset[int]]:
    """The values of the labels that `not_labelled` names for each case."""
    values = {canonical_name(name): value for name, value in labels.items()}
    for name in (name for names in listed.values() for name in names if canonical_name(name) not in values):
        raise InputError(f"not_labelled names {name!r}, which is not one of its labels; correct the name")
    return {case: frozenset(values[canonical_name(name)] for name in names) for case, names in listed.items()}


def read_json(path: Path, schema: type[Schema]) -> Schema:
    """json takes a BOM and UTF-16, and shows repeated keys; msgspec then checks the types."""

    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"it is over the limit of {MAX_JSON_BYTES:,} bytes")
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        return msgspec.convert(content, schema, strict=False, str_keys=True)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{error}; write it as UTF-8 JSON in nnU-Net v2's format") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} appears {count} times")
    return dict(pairs)


def plain_labels(declared: dict[str, int | list[int]]) -> dict[str, int]:
    labels: dict[str, int] = {}
    for name, listed in declared.items():
        values = listed if isinstance(listed, list) else [listed]
        if len(values) != 1:
            raise InputError(f"label {name!r} is a region, {USE_NNUNET}")
        if canonical_name(name) == "ignore":
            raise InputError(f"it has the ignore label, {USE_NNUNET}")
        if (canonical_name(name) == "background" and values[0] != 0) or not 0 <= values[0] <= MAX_LABEL:
            raise InputError(f"label {name!r} is {values[0]}; the background must be 0, and others 1 to {MAX_LABEL}")
        if values[0] in labels.values():
            raise InputError(f"label {name!r} has the same value as another, {values[0]}; give each its own")
        labels[name.strip()] = values[0]
    organs = {name: value for name, value in sorted(labels.items(), key=lambda item: item[1]) if value}
    if not organs:
        raise InputError("it lists no label but the background")
    return organs


def _listed_cases(folder: Path, listed: dict[str, _ListedCase]) -> dict[str, tuple[list[Path], Path]]:
    return {name: ([folder / image for image in case.images], folder / case.label) for name, case in listed.items()}


def _found_cases(folder: Path) -> dict[str, tuple[list[Path], Path]]:
    for part in ("imagesTr", "labelsTr"):
        if not (folder / part).is_dir():
            raise InputError(f"{folder}: it has no {part} folder; give a dataset in nnU-Net's raw layout")
    images: dict[str, list[Path]] = {}
    for path in list_volumes(folder / "imagesTr"):
        match = CHANNEL_NAME.fullmatch(volume_stem(path))
        if not match or int(match[2]) != len(images.setdefault(match[1], [])):
            raise InputError(f"{path}: a case's images must be named CASE_0000, CASE_0001 and so on, once each")
        images[match[1]].append(path)
    masks: dict[str, Path] = {}
    for path in list_volumes(folder / "labelsTr"):
        if masks.setdefault(volume_stem(path), path) != path:
            raise InputError(f"case {volume_stem(path)}: it has two masks in {path.parent}; remove one")
    for name in sorted(images.keys() ^ masks.keys()):
        missing = "mask in labelsTr" if name in images else "image in imagesTr"
        raise InputError(f"case {name}: it has no {missing} of {folder}; add it, or remove the case")
    return {name: (images[name], masks[name]) for name in sorted(images)}


def _read_splits(folder: Path, cases: dict[str, Any]) -> list[Split] | None:
    path = folder / "splits_final.json"
    if not path.exists():
        return None
    with blaming(path):
        splits = read_json(path, list[Split])
        for fold, split in enumerate(splits):
            for name in sorted({*split.train, *split.val} - cases.keys()):
                raise InputError(f"fold {fold} lists case {name}, which the dataset lacks; correct the name")
            for name in sorted({*split.train} & {*split.val}):
                raise InputError(f"case {name} is in both train and val of fold {fold}; keep it in one")
    return splits
