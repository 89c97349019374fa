"""The cases and labels of one training run, drawn from one dataset or several."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from sgunet_plugin.datasets.raw import RawDataset, read_dataset
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.io import list_volumes, volume_stem
from sgunet_plugin.imaging.organs import canonical_name

DEFAULT_FOLDS = 5
MAX_CLASSES = 255
_CT_NAME = re.compile(r"(?<![a-z])(ce|nc|ld)?cta?(?![a-z])", re.IGNORECASE)
_MR_NAME = re.compile(r"(?<![a-z])(mri?|t1|t2|flair|adc|dwi|pd|stir|dixon)(?![a-z]{3})", re.IGNORECASE)


class Case(TypedDict):
    """`classes` takes each value that the mask may hold to a network output. A case with no mask is all background."""

    name: str
    image: list[str]
    label: str | None
    classes: dict[int, int]
    extra: NotRequired[bool]


@dataclass(frozen=True)
class Selection:
    channels: list[str]
    modality: str
    labels: dict[int, str]  # by their value in masks; outputs 1, 2, … in this order
    auxiliary: list[str]  # the outputs after those
    train: list[Case]
    validation: list[Case]
    background: list[Case]
    extra: list[Case]  # labelled, but of another kind: they shape no plan, and are never validated on
    licence: str | None


def select(
    dataset_dir: Any,
    fold: int | str = 0,
    labels: Any = None,
    auxiliary_labels: Any = None,
    background: Any = None,
    extra_dataset_dir: Any = None,
) -> Selection:
    if dataset_dir is None:  # MONAI builds every component just to check that it is there
        return Selection(["CT"], "CT", {1: "organ"}, [], [], [], [], [], None)
    datasets = [read_dataset(folder) for folder in _paths(dataset_dir)]
    if not datasets:
        raise InputError("--dataset_dir is empty; give a dataset in nnU-Net's raw layout")
    first = datasets[0]
    modalities = {modality_of(dataset.channels) for dataset in datasets}
    for other in datasets[1:]:
        if len(other.channels) != len(first.channels) or (len(first.channels) > 1 and other.channels != first.channels):
            raise InputError(f"{other.folder}: its channels, {other.channels}, are not {first.folder}'s")
        if not labels and {*map(canonical_name, other.labels)} != {*map(canonical_name, first.labels)}:
            raise InputError(f"{other.folder}: its labels are not {first.folder}'s; choose shared ones with --labels")
    groups = _parse_labels(labels) or {name: [name] for name in first.labels}
    auxiliary = _parse_labels(auxiliary_labels)
    if len(groups) + len(auxiliary) > MAX_CLASSES:
        raise InputError(f"there are more labels than the limit of {MAX_CLASSES}; choose some with --labels")
    values = range(1, len(groups) + 1) if labels else first.labels.values()
    train_names, validation_names = _split(datasets, fold)
    outputs = [*groups.values(), *auxiliary.values()]
    cases = [pair for dataset in datasets for pair in _cases(dataset, outputs, len(datasets) > 1).items()]
    train = [case for name, case in cases if name in train_names]
    validation = [case for name, case in cases if name in validation_names]
    extras = [read_dataset(folder) for folder in _paths(extra_dataset_dir or ())]
    for other in (other for other in extras if len(other.channels) != len(first.channels)):
        raise InputError(f"{other.folder}: it has {len(other.channels)} channels, not {len(first.channels)}")
    extra = [pair for dataset in extras for pair in _cases(dataset, outputs, True).items()]
    if not train:
        raise InputError(f"fold {fold} leaves no case to train on; add cases, or use --fold all")
    return Selection(
        channels=["/".join(dict.fromkeys(names)) for names in zip(*(d.channels for d in datasets), strict=True)],
        modality=modalities.pop() if len(modalities) == 1 else "other",
        labels=dict(zip(values, groups, strict=True)),
        auxiliary=list(auxiliary),
        train=train,
        validation=validation,
        background=_background_cases(background),
        extra=[{**case, "extra": True} for name, case in extra if name not in validation_names],
        licence="; ".join(dict.fromkeys(d.licence for d in (*datasets, *extras) if d.licence)) or None,
    )


def _cases(dataset: RawDataset, outputs: Sequence[Sequence[str]], name_dataset: bool) -> dict[str, Case]:
    classes, prefix = _classes(dataset, outputs), f"{dataset.folder.resolve().name}/" * name_dataset
    return {
        name: Case(name=prefix + name, image=[str(path) for path in images], label=str(mask), classes=classes)
        for name, (images, mask) in dataset.cases.items()
    }


def is_ct(channel: str) -> bool:
    return all(_CT_NAME.search(name) for name in channel.split("/"))


def modality_of(channels: Sequence[str]) -> str:
    if all(map(is_ct, channels)):
        return "CT"
    return "MR" if all(_MR_NAME.search(channel) for channel in channels) else "other"


def _items(listed: Any) -> list[str]:
    """The command line gives `a,b` as a tuple or as text, depending on the characters in it."""
    items = listed if isinstance(listed, list | tuple) else str(listed).strip("[]").split(",")
    return [str(item).strip() for item in items if str(item).strip()]


def _paths(listed: Any) -> list[Path]:
    whole = isinstance(listed, str | Path) and Path(listed).exists()
    return [Path(item).expanduser() for item in ([listed] if whole else _items(listed))]


def _parse_labels(labels: Any) -> dict[str, list[str]]:
    """`liver,kidney=left_kidney+right_kidney`, or the same as a list or a mapping."""
    if isinstance(labels, Mapping):
        return {str(name): _items(sources) for name, sources in labels.items()}
    groups = {}
    for item in _items(labels or ()):
        name, _, sources = item.partition("=")
        if name.strip() in groups:
            raise InputError(f"label {name!r} is listed twice; merge with NAME=A+B")
        groups[name.strip()] = (sources or name).split("+")
    return groups


def _classes(dataset: RawDataset, groups: Sequence[Sequence[str]]) -> dict[int, int]:
    by_name = {canonical_name(name): value for name, value in dataset.labels.items()}
    classes = dict.fromkeys([0, *dataset.labels.values()], 0)
    for output, sources in enumerate(groups, 1):
        for source in sources:
            value = dataset.labels.get(source, by_name.get(canonical_name(source)))
            if value is None:
                raise InputError(f"{dataset.folder}: it has no label {source!r}, only {', '.join(dataset.labels)}")
            if classes[value]:
                raise InputError(f"label {source!r} is used twice; each can go to one output")
            classes[value] = output
    return classes


def _split(datasets: Sequence[RawDataset], fold: int | str) -> tuple[set[str], set[str]]:
    """Cases of one name are one patient, and stay on one side in every dataset."""
    if str(fold).lower() == "all":
        return {name for dataset in datasets for name in dataset.cases}, set()
    folds = min(DEFAULT_FOLDS if dataset.splits is None else len(dataset.splits) for dataset in datasets)
    if not str(fold).isdigit() or int(fold) >= folds:
        raise InputError(f"there is no fold {fold!r}; choose 0 to {folds - 1}, or all")
    given = [dataset.splits[int(fold)] for dataset in datasets if dataset.splits]
    train, validation = {n for split in given for n in split.train}, {n for split in given for n in split.val}
    for name in sorted(train & validation):
        raise InputError(f"case {name} is in train in one dataset and in val in another; make their splits agree")
    rest = sorted({name for dataset in datasets if not dataset.splits for name in dataset.cases} - train - validation)
    validation |= set(rest[int(fold) :: DEFAULT_FOLDS])
    if not validation and not given:
        raise InputError(f"there are too few cases for fold {fold} to validate on one; use --fold 0 or --fold all")
    return train | (set(rest) - validation), validation


def _background_cases(listed: Any) -> list[Case]:
    files = [file for path in _paths(listed or ()) for file in (list_volumes(path) if path.is_dir() else [path])]
    return [Case(name=volume_stem(file), image=[str(file)], label=None, classes={0: 0}) for file in files]
