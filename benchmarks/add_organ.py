"""Teach a model the stomach from five BTCV patients whose masks show nothing else, and score it before and after.

DATA holds btcv_ct, nih_pancreas and lits_liver. MODEL must not have a stomach; 0.1.0's ct.onnx has none.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from accuracy import CONFIGS, DATASETS, header, report_outside, row

from sgunet_plugin.datasets.raw import read_dataset
from sgunet_plugin.datasets.selection import select
from sgunet_plugin.datasets.survey import read_case
from sgunet_plugin.imaging.io import read_mask, write_volume
from sgunet_plugin.inference.model import Model
from sgunet_plugin.training.validation import dice_of

ORGAN, PATIENTS = "stomach", 5


def write_lesson(source: Path, folder: Path) -> None:
    dataset = read_dataset(source)
    assert dataset.splits
    (folder / "imagesTr").mkdir(parents=True)
    for name in dataset.splits[0].train[:PATIENTS]:
        (image,), mask = dataset.cases[name][0], read_mask(dataset.cases[name][1])
        (folder / "imagesTr" / image.name).symlink_to(image.absolute())
        alone = (mask.voxels == dataset.labels[ORGAN]).astype("uint8")
        write_volume(replace(mask, voxels=alone, names={}), folder / "labelsTr" / f"{name}.nii.gz")
    description = {"channel_names": {"0": "CT"}, "labels": {"background": 0, ORGAN: 1}}
    (folder / "dataset.json").write_text(json.dumps(description))


def mean_dice(model: Model, dataset: Path) -> dict[str, float]:
    """On fold 0, which the lesson leaves out."""
    names = list(model.spec.names.values())
    cases = select([dataset], 0, {name: [name] for name in names}, taught=names).validation
    means = dict.fromkeys((names[output - 1] for output in sorted(cases[0].known)), 0.0)
    for scans, truth in map(read_case, cases):
        mask = model.run(scans).mask.voxels
        for output, (value, name) in enumerate(model.spec.names.items(), 1):
            if name in means:
                means[name] += dice_of(mask == value, truth.voxels == output) / len(cases)
    return means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("output", type=Path, metavar="OUT")
    parser.add_argument("--minutes", default="9")
    options = parser.parse_args()
    lesson, run = options.output / "lesson", options.output / "run"
    if not lesson.exists():
        write_lesson(options.data / "btcv_ct", lesson)
    settings = {"config_file": CONFIGS / "train.json", "dataset_dir": lesson, "output_dir": run, "fold": "all"}
    settings |= {"pretrained": options.model, "minutes": options.minutes}
    arguments = [str(part) for name, value in settings.items() for part in (f"--{name}", value)]
    subprocess.run([sys.executable, "-m", "monai.bundle", "run", "training", *arguments], check=True)
    models = Model(options.model), Model(run)
    header("Dataset", "Organ", "Before", "After")
    for dataset in DATASETS["CT"]:
        before, after = (mean_dice(model, options.data / dataset) for model in models)
        for name, dice in after.items():
            row(dataset, name, before.get(name, ""), dice)
    for model in models:
        report_outside(model, options.data)


if __name__ == "__main__":
    main()
