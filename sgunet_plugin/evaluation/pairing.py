"""Which prediction goes with which reference, and which label with which."""

import re
from collections.abc import Iterable
from pathlib import Path

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.geometry import label_boxes
from sgunet_plugin.imaging.io import SUFFIXES, list_volumes, volume_stem, volume_suffix
from sgunet_plugin.imaging.masks import lone_file
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.scans import dicom_name

#: With more distinct values than this, an unnamed mask is far more likely to be a scan.
MAX_LABELS_BY_NUMBER = 200
FIRST_CHANNEL = "_0000"


def parse_pairs(text: str) -> dict[int, int]:
    """`1:5,4:1` as a map from predicted to reference label."""
    pairs: dict[int, int] = {}
    for item in text.split(","):
        match = re.fullmatch(r"\s*0*([1-9][0-9]{0,4})\s*:\s*0*([1-9][0-9]{0,4})\s*", item)
        if not match:
            raise InputError(f"--labels: {item!r} is not PRED:REF; give label numbers above 0, as in 1:5,4:1")
        if int(match[1]) in pairs:
            raise InputError(f"--labels: predicted label {match[1]} appears twice; pair it with one reference label")
        pairs[int(match[1])] = int(match[2])
    return pairs


def pair_files(prediction: Path, reference: Path) -> tuple[dict[str, tuple[Path, Path]], list[str]]:
    """Every reference with its prediction, by the reference's case name, and a note on any prediction left over."""
    for path in (prediction, reference):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder; check the path")
    if not (prediction.is_dir() and reference.is_dir()):
        files = lone_file(prediction), lone_file(reference)
        if any(file.is_dir() for file in files):
            raise InputError(f"{prediction} and {reference} are a file and a folder; give two files or two folders")
        return {_case_of(files[1]): files}, []
    predictions, references = _cases(prediction), _cases(reference)
    for stem in list(predictions):
        case = stem.removesuffix(FIRST_CHANNEL)
        if stem not in references and case in references and case not in predictions:
            predictions[case] = predictions.pop(stem)
    if missing := references.keys() - predictions.keys():
        raise InputError(f"{prediction}: no prediction for {_some(missing)}; add them, or remove their references")
    extra = predictions.keys() - references.keys()
    notes = [f"not scored, having no reference: {_some(extra)}"] if extra else []
    return {case: (predictions[case], path) for case, path in references.items()}, notes


def pair_labels(prediction: Volume, reference: Volume) -> tuple[dict[int, int], list[str]]:
    """Pairs by name where both masks have names, else by number, with notes on what a reader might not expect."""
    if prediction.names and reference.names:
        return _pair_by_name(prediction, reference)
    labels = sorted({*label_boxes(prediction.voxels), *label_boxes(reference.voxels), *prediction.names} - {0})
    if len(labels) > MAX_LABELS_BY_NUMBER:
        raise InputError(
            f"the masks hold {len(labels)} labels, over the limit of {MAX_LABELS_BY_NUMBER}; "
            "check that neither is a scan, or choose some with --labels"
        )
    one_named = prediction.names or reference.names
    notes = ["paired labels by number, as only one side names them; if they differ, use --labels"] if one_named else []
    return {label: label for label in labels}, notes


def _pair_by_name(prediction: Volume, reference: Volume) -> tuple[dict[int, int], list[str]]:
    predicted, true = _labels_by_name(prediction), _labels_by_name(reference)
    pairs = {label: true[name] for name, label in predicted.items() if name in true}
    if not pairs:
        raise InputError(f"no label name is on both sides ({_some(predicted)} against {_some(true)}); use --labels")
    notes = []
    for side, mask, paired in (("prediction", prediction, set(pairs)), ("reference", reference, set(pairs.values()))):
        if unpaired := {*mask.names, *label_boxes(mask.voxels)} - paired - {0}:
            names = (canonical_name(mask.names.get(label, str(label))) for label in unpaired)
            notes.append(f"not scored, being only among the {side}'s labels: {_some(names)}")
    return pairs, notes


def _labels_by_name(mask: Volume) -> dict[str, int]:
    labels: dict[str, int] = {}
    for label, name in mask.names.items():
        if label and (first := labels.setdefault(canonical_name(name), label)) != label:
            raise InputError(f"labels {first} and {label} are both called {name!r}; use --labels")
    return labels


def _cases(folder: Path) -> dict[str, Path]:
    cases: dict[str, Path] = {}
    for path in list_volumes(folder):
        if (first := cases.setdefault(_case_of(path), path)) != path:
            raise InputError(f"{folder}: {first.name} and {path.name} are the same case; remove one")
    for path in sorted(folder.glob("[!.]*.[dD][cC][mM]")):  # a SEG beside its label map is only a copy of it
        cases.setdefault(_case_of(path), path)
    if not cases:
        raise InputError(f"{folder}: no masks there; give a folder of {', '.join(SUFFIXES)} or .dcm files")
    return cases


def _case_of(path: Path) -> str:
    return volume_stem(path) if volume_suffix(path) else dicom_name(path)


def _some(names: Iterable[str], shown: int = 5) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:shown]) + (f" and {len(ordered) - shown} more" if len(ordered) > shown else "")
