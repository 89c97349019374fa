"""Scoring two mask files, or two folders of them."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tqdm import tqdm

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.evaluation.grids import on_one_grid
from sgunet_plugin.evaluation.metrics import Scores, score_case
from sgunet_plugin.evaluation.pairing import pair_files, pair_labels
from sgunet_plugin.imaging.geometry import label_boxes
from sgunet_plugin.imaging.layers import flattened
from sgunet_plugin.imaging.masks import open_mask
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.scans import find_scan
from sgunet_plugin.threads import default_threads, for_each

DATASET_LABEL_FOLDERS = ("labelsTr", "labelsTs")


@dataclass
class Evaluation:
    """Scores by case and predicted label, those labels' names, and notes on what was left out or assumed."""

    cases: dict[str, dict[int, Scores]] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def evaluate_cases(
    prediction: Path,
    reference: Path,
    pairs: Mapping[int, int] | None = None,
    by_slice: bool = False,
    scan: Path | None = None,
    series: str | None = None,
) -> Evaluation:
    """With a `scan`, the two masks are scored on its voxels."""
    files, notes = pair_files(prediction, reference)
    if scan and len(files) > 1:
        raise InputError(f"--scan is one case's, and {reference} holds {len(files)}; give two files")
    evaluation = Evaluation(notes=notes)
    with tqdm(files.items(), unit="case", leave=False, delay=1, disable=None) as progress:
        for case, paths in progress:
            masks = for_each(open_mask, paths, default_threads())
            image = find_scan(scan, series, drawn_on=masks[1].series_uids).read_first() if scan else None
            both = on_one_grid(masks[0], masks[1], image)
            predicted, true = map(flattened, both)
            for path, mask in zip(paths, (predicted, true), strict=True):
                evaluation.notes += [f"{path}: {finding.sentence}" for finding in mask.findings]
            with blaming(f"{paths[0]} and {paths[1]}"):
                case_pairs = pairs
                if case_pairs is None:
                    predicted, true = _with_dataset_names(predicted, paths[0]), _with_dataset_names(true, paths[1])
                    case_pairs, notes = pair_labels(predicted, true)
                    evaluation.notes += [note for note in notes if note not in evaluation.notes]
                for label, true_label in case_pairs.items():
                    _record_name(evaluation.names, label, predicted.names.get(label) or true.names.get(true_label))
                evaluation.cases[case] = _score_layers(both[0], both[1], case_pairs, by_slice)
    return evaluation


def _score_layers(
    predicted: list[Volume], true: list[Volume], pairs: Mapping[int, int], by_slice: bool
) -> dict[int, Scores]:
    """Each structure is scored whole, in the layer that holds it. The first stands for any label that none holds."""
    homes = [{label: layer for layer in side[1:] for label in label_boxes(layer.voxels)} for side in (predicted, true)]
    groups: dict[tuple[Volume, Volume], dict[int, int]] = defaultdict(dict)
    for label, true_label in pairs.items():
        groups[homes[0].get(label, predicted[0]), homes[1].get(true_label, true[0])][label] = true_label
    scored = (score_case(*layers, some, by_slice) for layers, some in (groups or {(predicted[0], true[0]): {}}).items())
    return {label: scores for some in scored for label, scores in some.items()}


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
