"""Train nnU-Net's trainer and ours for equal CPU time on fold 0, and compare exported models with nnUNetv2_predict.

Every job runs alone, in a new process, on one thread. Run it again to continue after the last finished job.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import resource
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from sgunet_plugin.files import write_text

DATASET = "Dataset001_Benchmark"
#: Half the planned resolution in-plane, so that a small patch still shows which side the liver is on.
REDUCED = {
    "2d": {"patch_size": [64, 112], "batch_size": 4},
    "3d_fullres": {"patch_size": [16, 64, 112], "batch_size": 2},
}
STAGES, EPOCHS, FIRST_EPOCH_STEPS = 5, 50, 5

Result = dict[str, Any]


class Run(NamedTuple):
    trainer: str
    configuration: str
    minutes: float

    def __str__(self) -> str:
        return f"{self.trainer}_{self.configuration}_{self.minutes:g}min"


def prepare(dataset: Path, work: Path) -> Result:
    from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints, plan_experiments, preprocess

    shutil.copytree(dataset, work / "raw" / DATASET, dirs_exist_ok=True, copy_function=shutil.copyfile)
    path = work / "preprocessed" / DATASET / "nnUNetPlans.json"
    path.unlink(missing_ok=True)
    extract_fingerprints([1], num_processes=1, verbose=False)
    plan_experiments([1])
    plans = json.loads(path.read_text())
    for name, changes in REDUCED.items():
        configuration = plans["configurations"][name]
        configuration |= changes
        configuration["spacing"][-2:] = [2 * mm for mm in configuration["spacing"][-2:]]
        network = configuration["architecture"]["arch_kwargs"]
        surplus = network["n_stages"] - STAGES
        network |= {key: value[: len(value) - surplus] for key, value in network.items() if isinstance(value, list)}
        network["n_stages"] = STAGES
    path.write_text(json.dumps(plans))
    preprocess([1], configurations=list(REDUCED), num_processes=[1])
    shutil.copyfile(dataset / "splits_final.json", path.with_name("splits_final.json"))
    (work / "unseen").mkdir(exist_ok=True)
    for case in json.loads((dataset / "splits_final.json").read_text())[0]["val"]:
        shutil.copyfile(dataset / "imagesTr" / f"{case}_0000.nii.gz", work / "unseen" / f"{case}_0000.nii.gz")
    return {}


def train(run: Run) -> Result:
    """nnU-Net's loop without its validation, with each epoch's steps set so that the schedules follow CPU time."""
    import numpy as np
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    from sgunet_plugin.nn.convert import count_parameters
    from sgunet_plugin.startup import keep_freed_memory

    keep_freed_memory()  # our trainers do this, and it helps nnU-Net's as much
    torch.manual_seed(0)
    np.random.seed(0)
    trainer = get_trainer_from_args(DATASET, run.configuration, 0, run.trainer, device=torch.device("cpu"))
    trainer.num_epochs = EPOCHS
    trainer.on_train_start()
    start, steps, spent = time.process_time(), 0, 0.0
    for epoch in range(EPOCHS):
        allowed = run.minutes * 60 * (epoch + 1) / EPOCHS - spent
        count = max(1, round(allowed * steps / spent)) if steps else FIRST_EPOCH_STEPS
        trainer.num_iterations_per_epoch = count
        trainer.on_train_epoch_start()
        trainer.on_train_epoch_end([trainer.train_step(next(trainer.dataloader_train)) for _ in range(count)])
        trainer.current_epoch += 1
        steps, spent = steps + count, time.process_time() - start
    trainer.on_train_end()
    return {"parameters": count_parameters(trainer.network), "steps": steps, "seconds": spent}


def predict(run: Run, scans: Path, masks: Path, *options: str) -> Result:
    from nnunetv2.inference.predict_from_raw_data import predict_entry_point
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

    recursive_find_trainer_class_by_name(run.trainer)  # its imports belong to the start-up
    sys.argv[1:] = ["-i", str(scans), "-o", str(masks), "-d", "1", "-c", run.configuration, "-tr", run.trainer]
    sys.argv += ["-f", "0", "-device", "cpu", "-npp", "0", "-nps", "0", "--disable_progress_bar", *options]
    return _timed(predict_entry_point, scans)


def export(run: Run, folder: Path) -> Result:
    from nnunet_trainers.export import export_nnunet

    export_nnunet(folder / DATASET / f"{run.trainer}__nnUNetPlans__{run.configuration}", folder / "model.onnx")
    return {}


def segment(model: Path, scans: Path, masks: Path) -> Result:
    import sgunet_plugin.api
    from sgunet_plugin.inference.model import Model

    def segment_all() -> None:
        loaded = Model(model, threads=1)
        for scan in scans.iterdir():
            sgunet_plugin.segment(scan, loaded, masks / scan.name.replace("_0000", ""))

    return _timed(segment_all, scans)


def compare(masks: Path, references: Path) -> Result:
    """The Dice of each organ in each scan."""
    from sgunet_plugin.evaluation.metrics import score_case
    from sgunet_plugin.imaging.io import read_mask

    scores = []
    for path in masks.glob("*.nii.gz"):
        mask, reference = read_mask(path), read_mask(references / path.name)
        pairs = {label: label for label in range(1, int(max(mask.voxels.max(), reference.voxels.max())) + 1)}
        scores += [score["dice"] for score in score_case(mask, reference, pairs).values()]
    return {"dice": [score for score in scores if score is not None]}


def _timed(work: Callable[[], None], scans: Path) -> Result:
    start_up = time.process_time()
    work()
    return {"start_up": start_up, "a_scan": (time.process_time() - start_up) / len(list(scans.iterdir()))}


def _in_child(log: Path, work: Callable[..., Result], *arguments: Any) -> Result:
    with log.open("w") as file, contextlib.redirect_stdout(file):
        return work(*arguments) | {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def job(record: Path, work: Callable[..., Result], *arguments: Any) -> Result:
    if not record.exists():
        print(record.parent.name, record.stem, file=sys.stderr)
        record.parent.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            write_text(
                record, json.dumps(pool.submit(_in_child, record.with_suffix(".log"), work, *arguments).result())
            )
    return json.loads(record.read_text())


def measure(run: Run, work: Path) -> tuple[str, str]:
    """The run's row in each table."""
    folder, scans, truth = work / str(run), work / "unseen", work / "raw" / DATASET / "labelsTr"
    os.environ.update(nnUNet_results=str(folder))
    trained = job(folder / "train.json", train, run)
    theirs = job(folder / "predict.json", predict, run, scans, folder / "predicted", "--disable_tta")
    dice = mean(job(folder / "score.json", compare, folder / "predicted", truth)["dice"])
    name = f"| `{run.trainer}` | {run.configuration} | {run.minutes:g} |"
    training = (
        f"{name} {trained['parameters']:,} | {trained['seconds'] / trained['steps']:.3f} | {trained['peak_mb']:.0f} | "
        f"{theirs['a_scan']:.2f} | {trained['steps']:,} | {dice:.3f}"
    )
    if run.trainer == "nnUNetTrainer":
        job(folder / "predict_mirrored.json", predict, run, scans, folder / "mirrored")
        dice = mean(job(folder / "score_mirrored.json", compare, folder / "mirrored", truth)["dice"])
        return f"{training} ({dice:.3f} with test-time mirroring) |", ""
    job(folder / "export.json", export, run, folder)
    ours = job(folder / "segment.json", segment, folder / "model.onnx", scans, folder / "segmented")
    agreement = min(job(folder / "agreement.json", compare, folder / "segmented", folder / "predicted")["dice"])
    warm = theirs["a_scan"], ours["a_scan"]
    cold = theirs["a_scan"] + theirs["start_up"], ours["a_scan"] + ours["start_up"]
    times = " | ".join(f"{slow:.2f} → {fast:.2f} ({slow / fast:.1f}×)" for slow, fast in (warm, cold))
    return f"{training} |", f"{name} {agreement:.4f} | {times} | {theirs['peak_mb']:.0f} → {ours['peak_mb']:.0f} |"


def table(columns: str, rows: tuple[str, ...]) -> str:
    header = f"| Trainer | Configuration | CPU minutes | {columns} |"
    return "\n".join([header, "|---" * (header.count("|") - 1) + "|", *filter(None, rows), ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="chaos_mr_t2, in nnU-Net's raw layout with splits_final.json")
    parser.add_argument("work", type=Path, help="a folder for everything that this writes")
    parser.add_argument("--minutes", type=float, default=10, help="CPU time for each trainer; default: 10")
    options = parser.parse_args()
    work, minutes = options.work.absolute(), options.minutes
    os.environ |= dict.fromkeys(
        ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "nnUNet_def_n_proc"], "1"
    )
    os.environ |= {f"nnUNet_{name}": str(work / name) for name in ("raw", "preprocessed", "results")}
    os.environ |= {"nnUNet_n_proc_DA": "1"}
    job(work / "prepare.json", prepare, options.dataset, work)
    os.environ |= {"nnUNet_n_proc_DA": "0"}  # augmenting in the trainer's own process counts towards its time
    runs = [
        Run("nnUNetTrainer", "2d", minutes),
        Run("SGUNetTrainerFast", "2d", minutes / 4),
        Run("SGUNetTrainerFast", "3d_fullres", minutes / 4),
        Run("SGUNetTrainer", "2d", minutes),
        Run("SGUNetTrainerFast", "2d", minutes),
    ]
    training, exports = zip(*(measure(run, work) for run in runs), strict=True)
    print(table("Parameters | Seconds a step | Peak MB | Seconds a scan | Steps | Dice", training))
    print(table("Lowest Dice between the two | Seconds a scan | With start-up | Peak MB", exports))


if __name__ == "__main__":
    main()
