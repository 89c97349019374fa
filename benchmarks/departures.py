"""Undo one of the fast preset's departures from the paper at a time, at equal steps. Finished arms are kept."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

TRAIN = [
    "-m",
    "monai.bundle",
    "run",
    "training",
    "--config_file",
    Path(__file__).parents[1] / "bundle/configs/train.json",
]
ARMS = {
    "fast": {},
    "adam": {
        "presets#fast#optimizer": "$torch.optim.Adam",
        "presets#fast#schedule": "$optimizers.poly",
        "learning_rate": 1e-3,
    },
    "boundary": {"alpha": 0.5, "presets#fast#dice": 0},
    "theta5": {"theta1": 5, "presets#fast#ramp": "0,0"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()
    for arm, overrides in ARMS.items():
        folder = options.output / arm
        settings = {"dataset_dir": options.dataset, "output_dir": folder, "epochs": options.epochs, "batch_size": 2}
        if not (folder / "model.onnx").exists():
            arguments = [f"--{key}={value}" for key, value in (settings | overrides).items()]
            subprocess.run([sys.executable, *TRAIN, *arguments], check=True, stdout=sys.stderr)
        means = json.loads((folder / "validation.json").read_bytes())["mean"]
        print(f"{arm}: mean Dice {fmean(scores['dice'] for scores in means.values()):.3f}", flush=True)


if __name__ == "__main__":
    main()
