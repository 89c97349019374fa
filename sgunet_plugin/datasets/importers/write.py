"""Writing a published dataset in nnU-Net's raw layout, whole or not at all."""

import json
from collections import defaultdict
from itertools import count
from pathlib import Path

import msgspec
import numpy as np
from nibabel.orientations import aff2axcodes

from sgunet_plugin.datasets.importers.published import Published
from sgunet_plugin.datasets.importers.splits import split_patients
from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.files import atomic_folder, write_text
from sgunet_plugin.imaging.dicom.regular import on_regular_grid, without_tilt
from sgunet_plugin.imaging.io import write_volume
from sgunet_plugin.imaging.organs import ABNORMAL_STRUCTURE, coding
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.progress import map_cases


def write_dataset(
    dataset: Published, folder: Path, test_cases: int | None, whole_organ: bool, threads: int
) -> tuple[str, list[str]]:
    """Returns a summary, and a note on each thing that was changed, left out or could not be confirmed."""
    if whole_organ and [coding(name).category == ABNORMAL_STRUCTURE for name in dataset.labels] != [False, True]:
        raise InputError(f"--whole-organ needs an organ and its tumours, not {', '.join(dataset.labels)}; leave it out")
    training, folds = split_patients(dataset, test_cases)
    labels = zip(dataset.labels[: 1 if whole_organ else None], dataset.values or count(1), strict=False)
    description: dict[str, object] = {
        "channel_names": dict(enumerate(dataset.channels)),
        "labels": {"background": 0, **dict(labels)},
        "numTraining": len(training),
        "file_ending": ".nii.gz",
        "licence": dataset.licence,
    }
    parts = dict.fromkeys(sorted(dataset.cases), "Ts") | dict.fromkeys(training, "Tr")
    notes = {name: [reason] for name, reason in dataset.left_out.items()}
    with atomic_folder(folder) as partial:
        done = map_cases(lambda n: _write_case(dataset, n, parts[n], partial, whole_organ), parts, threads, "Importing")
        notes |= {name: own for name, (own, _) in zip(parts, done, strict=True)}
        if len({order for _, order in done}) > 1:  # nnU-Net's usual reader would mix up left and right
            description["overwrite_image_reader_writer"] = "SimpleITKIOWithReorient"
        if not_labelled := {name: [*dataset.not_labelled[name]] for name in training if dataset.not_labelled.get(name)}:
            description["not_labelled"] = not_labelled
        if len(folds) > 1 and len(training) > 1:
            write_text(partial / "splits_final.json", json.dumps(msgspec.to_builtins(folds), indent=2))
        write_text(partial / "dataset.json", json.dumps(description, indent=2))
    labelled = len(dataset.cases_of(dataset.patients))
    counts = f"{len(training)} for training, {labelled - len(training)} held out, {len(parts) - labelled} unlabelled"
    return f"{folder}: {counts}", _by_note(notes)


def _write_case(dataset: Published, name: str, part: str, folder: Path, whole_organ: bool) -> tuple[list[str], tuple]:
    """Returns its notes and its voxel order."""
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
            even = on_regular_grid(volume)
            square = without_tilt(even, 0 if stem.startswith("labels") else _darkest(even))
            write_volume(square, folder / f"{stem}.nii.gz")
        if square is not even:
            notes.append("shifted each tilted slice by whole pixels, since ITK cannot read a sheared NIfTI")
    return notes, aff2axcodes(square.grid.affine)


def _darkest(scan: Volume) -> float:
    return (np.nanmin if scan.slope > 0 else np.nanmax)(scan.voxels[len(scan.voxels) // 2])


def _by_note(notes: dict[str, list[str]]) -> list[str]:
    cases = defaultdict(list)
    for name in sorted(notes):
        for note in notes[name]:
            cases[note].append(name)
    return [f"{note}: {', '.join(names)}" for note, names in cases.items()]
