"""The cases and labels of one training run, drawn from one dataset or several."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path

from sgunet_plugin.datasets.inner_labels import Inner, inner_labels
from sgunet_plugin.datasets.patients import patient_of
from sgunet_plugin.datasets.raw import RawDataset, read_dataset
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.io import list_volumes, volume_stem
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.inference.channels import channel_files, first_channel_files

DEFAULT_FOLDS = 5
MAX_CLASSES = 255
#: The share of the patches that each kind of source gives, unless it is given a weight.
USUAL_SHARES = {"background": 0.08, "unlabelled": 0.25, "extra": 0.25}
_CT_NAME = re.compile(r"(?<![a-z])(ce|nc|ld)?cta?(?![a-z])", re.IGNORECASE)
_MR_NAME = re.compile(r"(?<![a-z])(mri?|t1|t2|flair|adc|dwi|pd|stir|dixon)(?![a-z]{3})", re.IGNORECASE)

#: Each output's name, and the datasets' labels that it merges.
Groups = Mapping[str, Sequence[str]]
Paths = Sequence[str | Path]


@dataclass(frozen=True)
class Case:
    """`classes` takes each value that the mask may hold to a network output, after `inner` ones join their organs.

    `known` are the outputs that the mask shows. Any other may be in the scan, unlabelled.
    An `extra` case is of another kind than the model's: it shapes no plan, and is never validated on.
    """

    name: str
    images: Sequence[Path]
    mask: Path | None
    known: frozenset[int]
    classes: Mapping[int, int] = field(default_factory=lambda: {0: 0})
    extra: bool = False
    inner: Sequence[Inner] = ()


@dataclass(frozen=True)
class Source:
    name: str
    cases: Sequence[Case]
    share: float = 0.0


@dataclass(frozen=True)
class Selection:
    channels: list[str]
    modality: str
    labels: dict[int, str]  # by their value in masks; outputs 1, 2, … in this order
    auxiliary: list[str]  # the outputs after those
    train: list[Case]  # of the datasets themselves
    validation: list[Case]
    others: list[Case]  # background, unlabelled and extra cases
    sources: list[Source]
    licence: str | None


def select(
    datasets: Paths,
    fold: int | str = 0,
    labels: Groups | None = None,
    auxiliary: Groups | None = None,
    *,
    background: Paths = (),
    unlabelled: Paths = (),
    extra: Paths = (),
    weights: Mapping[str, float] | None = None,
    whole: Sequence[str] = (),
    taught: Sequence[str] = (),
    inherited: tuple[str, Mapping[int, str]] | None = None,
) -> Selection:
    """The datasets named in `whole` leave no fold out. `taught` are labels that a teacher adds where none has them.

    Datasets that have the modality of an `inherited` model, and none of its labels, add theirs to its own.
    """
    own, extras = ([read_dataset(Path(folder)) for folder in folders] for folders in (datasets, extra))
    first = own[0]
    for other in (*own, *extras):
        same_names = len(first.channels) == 1 or other.channels == first.channels or other in extras
        if len(other.channels) != len(first.channels) or not same_names:
            raise InputError(f"{other.folder}: its channels, {other.channels}, are not {first.folder}'s")
    everything = {canonical_name(name): name for dataset in reversed(own) for name in dataset.labels}
    in_order = dict.fromkeys(everything[canonical_name(name)] for dataset in own for name in dataset.labels)
    modalities = {modality_of(dataset.channels) for dataset in own}
    kept: Mapping[int, str] = {}
    if inherited and not labels and modalities == {inherited[0]}:
        kept = inherited[1] if everything.keys().isdisjoint(map(canonical_name, inherited[1].values())) else {}
    groups, auxiliary = labels or {name: [name] for name in (*kept.values(), *in_order)}, auxiliary or {}
    outputs = _checked_outputs([*groups.items(), *auxiliary.items()], [*own, *extras], [*taught, *kept.values()])
    for name in set(whole) - set(map(_name, own)):
        raise InputError(f"--train_on_all names {name!r}; use {', '.join(map(_name, own))}")
    split = [dataset for dataset in own if _name(dataset) not in whole]
    train_names, validation_names = _split(split, fold if split else "all")
    validated = set(map(patient_of, validation_names))
    unseen = {name for d in (*own, *extras) if d not in split for name in d.cases if patient_of(name) not in validated}
    train_names |= {name for dataset in own if dataset not in split for name in dataset.cases} & unseen
    _check_held_out(own, train_names | unseen)
    cases = [_cases(dataset, outputs, name_dataset=len(own) > 1) for dataset in own]
    train = [[case for name, case in some.items() if name in train_names] for some in cases]
    if not any(train):
        raise InputError(f"fold {fold} leaves no case to train on; add cases, or use --fold all")
    others = {
        "background": _unmasked("background", background, len(first.channels), frozenset(range(1, len(outputs) + 1))),
        "unlabelled": _unmasked("unlabelled", unlabelled, len(first.channels), frozenset()),
        "extra": [
            Source(
                _name(dataset),
                [replace(c, extra=True) for n, c in _cases(dataset, outputs).items() if patient_of(n) not in validated],
            )
            for dataset in extras
        ],
    }
    keeps_values = not labels and len(groups) == len(first.labels)
    values = first.labels.values() if keeps_values else chain(kept, count(max(kept, default=0) + 1))
    return Selection(
        channels=["/".join(dict.fromkeys(names)) for names in zip(*(d.channels for d in own), strict=True)],
        modality=modalities.pop() if len(modalities) == 1 else "other",
        labels=dict(zip(values, groups, strict=False)),
        auxiliary=list(auxiliary),
        train=[case for some in train for case in some],
        validation=[case for some in cases for name, case in some.items() if name in validation_names],
        others=[case for sources in others.values() for source in sources for case in source.cases],
        sources=_weighted([Source(_name(d), some) for d, some in zip(own, train, strict=True)], others, weights or {}),
        licence="; ".join(dict.fromkeys(d.licence for d in (*own, *extras) if d.licence)) or None,
    )


def is_ct(channel: str) -> bool:
    return all(_CT_NAME.search(name) for name in channel.split("/"))


def modality_of(channels: Sequence[str]) -> str:
    if all(map(is_ct, channels)):
        return "CT"
    return "MR" if all(_MR_NAME.search(channel) for channel in channels) else "other"


def _name(dataset: RawDataset) -> str:
    return dataset.folder.absolute().name


def _checked_outputs(
    outputs: list[tuple[str, Sequence[str]]], datasets: Sequence[RawDataset], taught: Sequence[str]
) -> list[tuple[str, Sequence[str]]]:
    if len(outputs) > MAX_CLASSES:
        raise InputError(f"there are more labels than the limit of {MAX_CLASSES}; choose some with --labels")
    offered = {canonical_name(name): name for name in (*(n for d in datasets for n in d.labels), *taught)}
    for source in (s for _, sources in outputs for s in sources if canonical_name(s) not in offered):
        raise InputError(f"no dataset has the label {source!r}, only {', '.join(offered.values())}")
    return outputs


def _cases(
    dataset: RawDataset, outputs: Sequence[tuple[str, Sequence[str]]], name_dataset: bool = True
) -> dict[str, Case]:
    """Less any case that is labelled for none of the outputs."""
    by_name = {canonical_name(name): value for name, value in dataset.labels.items()}
    merged: dict[int, int] = {}
    for output, (name, sources) in enumerate(outputs, 1):
        values = [dataset.labels.get(source, by_name.get(canonical_name(source))) for source in sources]
        if not any(values):  # a dataset may have merged them itself
            values = [by_name.get(canonical_name(name))]
        if None in values:
            continue
        for value in filter(None, values):
            if value in merged:
                raise InputError(f"a label of {name!r} is used twice; each can go to one output")
            merged[value] = output
    if not merged:
        raise InputError(f"{dataset.folder}: it has none of the labels, only {', '.join(dataset.labels)}")
    prefix, inner = f"{_name(dataset)}/" * name_dataset, tuple(inner_labels(dataset.labels, merged))
    cases = {}
    for name, (images, mask) in dataset.cases.items():
        if known := frozenset(merged.values()) - {merged.get(value) for value in dataset.not_labelled.get(name, ())}:
            classes = {v: merged[v] if merged.get(v) in known else 0 for v in (0, *dataset.labels.values())}
            cases[name] = Case(prefix + name, images, mask, known, classes, inner=inner)
    return cases


def _unmasked(name: str, paths: Paths, channels: int, known: frozenset[int]) -> list[Source]:
    files = []
    for path in map(Path, paths):
        if path.is_dir() and not list_volumes(path):
            raise InputError(f"{path}: it holds no NIfTI, NRRD or MHA scan; give --{name} the folder that does")
        files += first_channel_files(path, channels) if path.is_dir() else [path]
    return [Source(name, [Case(volume_stem(file), channel_files(file, channels), None, known) for file in files])]


def _weighted(own: list[Source], others: Mapping[str, list[Source]], weights: Mapping[str, float]) -> list[Source]:
    """A weight is a share of the patches. The datasets without one divide what is left, by their sizes."""
    names = [source.name for sources in (own, *others.values()) for source in sources if source.cases]
    for name in weights.keys() - set(names):
        raise InputError(f"--source_weights names {name!r}, which gives no case; use {', '.join(names)}")

    def shared(sources: list[Source], share: float) -> list[Source]:
        cases = sum(len(source.cases) for source in sources if source.name not in weights)
        return [
            replace(s, share=weights[s.name] if s.name in weights else share * len(s.cases) / cases)
            for s in sources
            if s.cases
        ]

    added = [source for kind, sources in others.items() for source in shared(sources, USUAL_SHARES[kind])]
    left = 1 - sum(source.share for source in added) - sum(weights.get(source.name, 0) for source in own)
    sources = shared(own, left) + added
    for source in (source for source in sources if source.share <= 0):
        raise InputError(f"--source_weights leaves nothing for {source.name}; give shares that add up to 1 at most")
    return sources


def _check_held_out(datasets: Sequence[RawDataset], train: set[str]) -> None:
    """Unrelated datasets often share names, so only a patient who is known by two counts."""
    trained = {patient_of(name): name for name in sorted(train)}
    for folder in (folder for dataset in datasets if (folder := dataset.folder / "labelsTs").is_dir()):
        for name in map(volume_stem, list_volumes(folder)):
            if (twin := trained.get(patient_of(name), name)) != name:
                raise InputError(
                    f"case {twin} is for training, but is the same patient as {name} in {folder}; import LiTS and "
                    "3Dircadb with --test-cases 5, or all with --test-cases 0"
                )


def _split(datasets: Sequence[RawDataset], fold: int | str) -> tuple[set[str], set[str]]:
    """Cases of one name are one patient, and stay on one side in every dataset."""
    if str(fold).lower() == "all":
        return {name for dataset in datasets for name in dataset.cases}, set()
    folds = min(DEFAULT_FOLDS if dataset.splits is None else len(dataset.splits) for dataset in datasets)
    if not str(fold).isdigit() or int(fold) >= folds:
        raise InputError(f"there is no fold {fold!r}; choose 0 to {folds - 1}, or all")
    given = [dataset.splits[int(fold)] for dataset in datasets if dataset.splits]
    train, validation = {n for split in given for n in split.train}, {n for split in given for n in split.val}
    trained, validated = ({patient_of(name): name for name in sorted(names)} for names in (train, validation))
    for patient in sorted(trained.keys() & validated.keys()):
        twin = "" if trained[patient] == validated[patient] else f", as {validated[patient]}"
        raise InputError(
            f"case {trained[patient]} is in train in one dataset and in val in another{twin}; make their splits agree, "
            "or name one of the two in --train_on_all"
        )
    rest = sorted({name for dataset in datasets if not dataset.splits for name in dataset.cases})
    free = list(dict.fromkeys(p for p in map(patient_of, rest) if p not in trained and p not in validated))
    chosen = {*validated, *free[int(fold) :: DEFAULT_FOLDS]}
    validation |= {name for name in rest if patient_of(name) in chosen}
    if not validation and not given:
        raise InputError(f"there are too few cases for fold {fold} to validate on one; use --fold 0 or --fold all")
    return train | (set(rest) - validation), validation
