"""The paper's ablations, and our departures from it, on the `fast` topology at equal steps.

Run it again to resume. Every arm trains on fold 0, and those in the two main questions on every fold.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ablation_report import report

from sgunet_plugin.datasets.raw import read_dataset
from sgunet_plugin.threads import default_threads

CONFIG = Path(__file__).parents[1] / "bundle" / "configs" / "train.json"
DEFAULT, NARROWED, NO_SHAPE_LOSS = "default", "narrowed U-Net", "no shape loss"
ARMS = {
    DEFAULT: {},
    # Dense convolutions, at the widths that give about the default's latency. The report measures both.
    NARROWED: {"convolution": "vanilla", "network_def#widths": "16,16,16,32,64"},
    NO_SHAPE_LOSS: {"saae": False},
    "SAAE at twice the resolution": {"shape_guidance_def#longest_side": 64},
    "SAAE at half the resolution": {"shape_guidance_def#longest_side": 16},
    "SAAE twice as wide": {"shape_guidance_def#width": 64},
    "another seed": {"seed": 1},
    **{f"{kind} convolution": {"convolution": kind} for kind in ("vanilla", "asymmetric", "separable")},
    **{f"delta {delta}": {"delta": delta} for delta in (0.25, 0.75, 1)},
    "GAN": {"shape_loss": "gan"},
    "plain autoencoder": {"shape_loss": "autoencoder"},
    **{f"theta1 {theta}": {"theta1": theta} for theta in (3, 5)},
    **{f"theta2 {theta}": {"theta2": theta} for theta in (0.05, 0.1)},
    **{f"alpha {alpha}": {"alpha": alpha} for alpha in (0.5, 1)},
    "no ramp": {"ramp": "0,0"},
    "no Dice loss": {"alpha": 0.5, "dice": 0},
    "Adam": {"optimizer": "adam", "learning_rate": 1e-3, "warm_up": 0, "decay": 1},
}
QUESTIONS = [(DEFAULT, NARROWED), (DEFAULT, NO_SHAPE_LOSS)]


def train(folder: Path, settings: dict[str, object]) -> None:
    """On one thread, so that the result does not depend on the number of cores."""
    if (folder / "model.onnx").exists():
        return
    command = [sys.executable, "-m", "monai.bundle", "run", "training", f"--config_file={CONFIG}"]
    command += [f"--{key}={value}" for key, value in (settings | {"output_dir": folder}).items()]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if result.returncode:
        raise SystemExit(f"{folder}: {result.stderr[-2000:]}")
    print(f"Finished {folder}", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="an nnU-Net raw dataset with a splits_final.json")
    parser.add_argument("work", type=Path, help="the folder for the runs and for ablations.png")
    parser.add_argument("--epochs", type=int, default=30, help="of 50 steps, for every arm")
    parser.add_argument("--jobs", type=int, default=default_threads(), help="how many arms train at once")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS), metavar="ARM")
    options = parser.parse_args()
    dataset = read_dataset(options.dataset)
    # One rule for all, since choosing it on the validation patients would flatter every arm by a different amount.
    rules = {name: {"min_share": 0.25} for name in dataset.labels}
    shared = {"dataset_dir": options.dataset, "epochs": options.epochs, "piece_rules": rules, "val_interval": 10**6}
    arms = list(dict.fromkeys([DEFAULT, *options.arms]))
    questions = [pair for pair in QUESTIONS if pair[1] in arms]
    folds = {arm: len(dataset.splits or [0]) if any(arm in pair for pair in questions) else 1 for arm in arms}
    work = options.work / f"{options.epochs}_epochs"
    runs = {arm: [work / arm.replace(" ", "_") / f"fold_{n}" for n in range(folds[arm])] for arm in arms}
    jobs = [(folder, shared | ARMS[arm] | {"fold": n}) for arm in arms for n, folder in enumerate(runs[arm])]
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(train, *zip(*jobs, strict=True)))
    report(runs, questions, options.work / "ablations.png")


if __name__ == "__main__":
    main()
