"""Writing a published dataset in nnU-Net's raw layout, whole or not at all."""

import json
from collections import defaultdict
from pathlib import Path

import msgspec
import numpy as np

from sgunet_plugin.datasets.importers.published import Published
from sgunet_plugin.datasets.importers.splits import split_patients
from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.files import atomic_folder, write_text
from sgunet_plugin.imaging.dicom.regular import on_regular_grid
from sgunet_plugin.imaging.io import write_volume
from sgunet_plugin.imaging.organs import ABNORMAL_STRUCTURE, coding
from sgunet_plugin.progress import map_cases


def write_dataset(
    dataset: Published, folder: Path, test_cases: int | None, whole_organ: bool, threads: int
) -> tuple[str, list[str]]:
    """Returns a summary, and a note on each thing that was changed, left out or could not be confirmed."""
    if whole_organ and [coding(name).category == ABNORMAL_STRUCTURE for name in dataset.labels] != [False, True]:
        raise InputError(f"--whole-organ needs an organ and its tumours, not {', '.join(dataset.labels)}; leave it out")
    training, folds = split_patients(dataset, test_cases)
    description = {
        "channel_names": dict(enumerate(dataset.channels)),
        "labels": {name: n for n, name in enumerate(["background", *dataset.labels[: 1 if whole_organ else None]])},
        "numTraining": len(training),
        "file_ending": ".nii.gz",
        "licence": dataset.licence,
    }
    parts = dict.fromkeys(sorted(dataset.cases), "Ts") | dict.fromkeys(training, "Tr")
    notes = {name: [reason] for name, reason in dataset.left_out.items()}
    with atomic_folder(folder) as partial:
        done = map_cases(lambda n: _write_case(dataset, n, parts[n], partial, whole_organ), parts, threads, "Importing")
        notes |= zip(parts, done, strict=True)
        if len(training) > 1:
            write_text(partial / "splits_final.json", json.dumps(msgspec.to_builtins(folds), indent=2))
        write_text(partial / "dataset.json", json.dumps(description, indent=2))
    labelled = len(parts.keys() & dataset.patients)
    counts = f"{len(training)} for training, {labelled - len(training)} held out, {len(parts) - labelled} unlabelled"
    return f"{folder}: {counts}", _by_note(notes)


def _write_case(dataset: Published, name: str, part: str, folder: Path, whole_organ: bool) -> list[str]:
    notes: list[str] = []
    with blaming(f"case {name}"):
        scans, labels = dataset.cases[name](notes)
        volumes = {f"images{part}/{name}_{channel:04d}": scan for channel, scan in enumerate(scans)}
        if labels is not None:
            notes += [] if labels.any() else ["the mask is empty"]
            labels = np.minimum(labels, 1, out=labels) if whole_organ else labels
            volumes[f"labels{part}/{name}"] = scans[0].with_labels(labels, {})
        if scans[0].grid.slice_positions is not None:
            notes.append("repeated slices to even out the gaps, since NIfTI holds only a regular grid")
        for stem, volume in volumes.items():
            write_volume(on_regular_grid(volume), folder / f"{stem}.nii.gz")
    return notes


def _by_note(notes: dict[str, list[str]]) -> list[str]:
    cases = defaultdict(list)
    for name in sorted(notes):
        for note in notes[name]:
            cases[note].append(name)
    return [f"{note}: {', '.join(names)}" for note, names in cases.items()]
