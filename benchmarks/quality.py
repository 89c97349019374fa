"""How well a model foresees its own Dice, and which evidence helps.

RUN is a finished run's folder, whose checkpoint holds the shape autoencoder. Each validation patient's Dice is foreseen
by a calibration on the others.
"""

import argparse
import json
from itertools import combinations
from pathlib import Path

import numpy as np
import torch

from sgunet_plugin.datasets.survey import read_case, survey
from sgunet_plugin.errors import exit_with_one_line
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.quality import gather_evidence
from sgunet_plugin.nn.volume_network import score_stride
from sgunet_plugin.training.calibration import fit_errors
from sgunet_plugin.training.checkpoints import load_safely
from sgunet_plugin.training.network_files import read_trained
from sgunet_plugin.training.settings import parse_settings
from sgunet_plugin.training.setup import select_cases
from sgunet_plugin.training.shape_guidance import ShapeGuidance
from sgunet_plugin.training.validation import check_unseen, dice_of

EVIDENCE = ("probabilities", "disagreement of the passes", "SAAE's reconstruction")


def reconstruction_errors(guidance: ShapeGuidance, margins: np.ndarray) -> list[float]:
    """One minus the Dice between each predicted organ and the autoencoder's version of it."""
    labels = torch.from_numpy(np.where(margins.max(axis=0) > 0, margins.argmax(axis=0) + 1, 0))
    rebuilt = guidance.reconstruct(labels[None, None])[0] > 0.5
    return [1 - dice_of(mask.numpy(), (labels == n).numpy()) for n, mask in enumerate(rebuilt, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--model", help="default: the run's own")
    parser.add_argument("--one-patient", nargs="+", default=[], metavar="CASE", help="cases that are one patient's")
    options = parser.parse_args()
    model, checkpoint = Model(options.model or options.run), load_safely(options.run / "checkpoint.pt")
    settings = parse_settings(json.loads(checkpoint["settings"]))
    selection = select_cases(settings)
    cases = selection.validation
    check_unseen(model, survey(selection).validation)
    size = np.floor_divide(
        settings.patch_size or model.spec.tiling.size, score_stride(read_trained(options.run).build())
    )
    guidance = settings.recipe.make_guidance(len(model.spec.labels), size.tolist(), **settings.shape_options)
    guidance.load_state_dict(checkpoint["shape_guidance"])
    rows = []
    for number, case in enumerate(cases):
        scans, truth = read_case(case)
        image, prepared = model.segmenter.prepare(scans)
        margins = model.segmenter.predict(image)
        shapes = reconstruction_errors(guidance, margins)
        result = model.segmenter.finish(margins, prepared)
        evidence = gather_evidence(result.scores, model.spec.labels, prepared.glance)
        patient = -1 if case.name.rpartition("/")[2] in options.one_patient else number
        for output, value in enumerate(model.spec.names, 1):
            if output in case.known and value in evidence:
                error = 1 - dice_of(result.mask.voxels == value, truth.voxels == output)
                rows.append((patient, output - 1, error, *evidence[value], shapes[output - 1]))
    np.save(options.run / "quality.npy", table := np.array(rows))
    report(table)


def report(table: np.ndarray) -> None:
    patients, organs, errors, evidence = table[:, 0], table[:, 1].astype(int), table[:, 2], table[:, 3:]
    print(f"{len(errors)} organs of {len(set(patients))} patients\n\n| Evidence | Mean error in Dice |\n|---|---|")
    guesses = [errors[(organs == o) & (patients != p)].mean() for p, o in zip(patients, organs, strict=True)]
    print(f"| None: each organ's mean | {np.abs(guesses - errors).mean():.4f} |")
    for chosen in (list(some) for count in (1, 2, 3) for some in combinations(range(len(EVIDENCE)), count)):
        foreseen = np.empty_like(errors)
        for own in (patients == patient for patient in set(patients)):
            weights, offsets = fit_errors(evidence[~own][:, chosen], organs[~own], errors[~own])
            foreseen[own] = (evidence[own][:, chosen] @ weights + offsets[organs[own]]).clip(0, 1)
        print(f"| {', '.join(EVIDENCE[n] for n in chosen)} | {np.abs(foreseen - errors).mean():.4f} |")


if __name__ == "__main__":
    with exit_with_one_line():
        main()
