"""Scoring two mask files, or two folders of them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tqdm import tqdm

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.evaluation.metrics import Scores, score_case
from sgunet_plugin.evaluation.pairing import pair_files, pair_labels
from sgunet_plugin.imaging.io import read_mask
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.threads import default_threads, for_each

DATASET_LABEL_FOLDERS = ("labelsTr", "labelsTs")


@dataclass
class Evaluation:
    """Scores by case and predicted label, those labels' names, and notes on what was left out or assumed."""

    cases: dict[str, dict[int, Scores]] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def evaluate_cases(
    prediction: Path, reference: Path, pairs: Mapping[int, int] | None = None, by_slice: bool = False
) -> Evaluation:
    files, notes = pair_files(prediction, reference)
    evaluation = Evaluation(notes=notes)
    with tqdm(files.items(), unit="case", leave=False, delay=1, disable=None) as progress:
        for case, paths in progress:
            predicted, true = for_each(read_mask, paths, default_threads())
            with blaming(f"{paths[0]} and {paths[1]}"):
                case_pairs = pairs
                if case_pairs is None:
                    predicted, true = _with_dataset_names(predicted, paths[0]), _with_dataset_names(true, paths[1])
                    case_pairs, notes = pair_labels(predicted, true)
                    evaluation.notes += [note for note in notes if note not in evaluation.notes]
                for label, true_label in case_pairs.items():
                    _record_name(evaluation.names, label, predicted.names.get(label) or true.names.get(true_label))
                evaluation.cases[case] = score_case(predicted, true, case_pairs, by_slice)
    return evaluation


def _record_name(names: dict[int, str], label: int, name: str | None) -> None:
    """A mean is taken by label number, so a number must be the same organ in every case."""
    if name and canonical_name(earlier := names.setdefault(label, name)) != canonical_name(name):
        raise InputError(f"label {label} is {name!r} here but {earlier!r} in an earlier case; evaluate them separately")


def _with_dataset_names(mask: Volume, path: Path) -> Volume:
    """The masks of an nnU-Net raw dataset have their names in its `dataset.json`."""
    folder = path.parent.resolve()
    description = folder.parent / "dataset.json"
    if mask.names or folder.name not in DATASET_LABEL_FOLDERS or not description.is_file():
        return mask
    try:
        labels = json.loads(description.read_bytes())["labels"].items()
        # A region, which lists several values, names no one label. Nor does the Decathlon's reversed table.
        return replace(mask, names={int(value): name for name, value in labels if str(value).isdecimal()})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{description} has no readable table of labels; correct it, or use --labels") from None
