"""Print the mean seconds of a training step, loading included. `interfaces.py` runs this as a process of its own."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import torch
from interface_inputs import DATASET

#: The first few allocate memory and choose kernels.
WARM_UP = {"cpu": 1, "cuda": 20}
STEPS = {"cpu": 3, "cuda": 60}
BUNDLE_NETWORKS = {
    "fast": {},
    "dynunet": {"network": "dynunet", "spatial_dims": 3, "convolution": "vanilla", "saae": False},
}


def bundle_steps(name: str, patch: list[int], device: str, steps: int, work: Path) -> list[float]:
    from ignite.engine import Events

    from sgunet_plugin.training.process import training_process
    from sgunet_plugin.training.run import Run
    from sgunet_plugin.training.run_folder import RunFolder
    from sgunet_plugin.training.settings import parse_settings

    settings = BUNDLE_NETWORKS[name] | {"dataset_dir": work / "raw" / DATASET, "fold": "all", "ramp": [0, 0]}
    settings |= {"patch_size": patch, "spacing": [3, 3, 3], "batch_size": 2, "epochs": 1, "steps_per_epoch": steps}
    with tempfile.TemporaryDirectory() as output, training_process(torch.device(device), seed=0):
        run, ends = Run(parse_settings(settings), RunFolder(output), torch.device(device)), []
        run.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: ends.append(time.perf_counter()))
        run.fit()
    return ends


def nnunet_steps(name: str, patch: list[int], device: str, steps: int, work: Path) -> list[float]:
    """This also leaves a checkpoint, for timing nnUNetv2_predict."""
    from nnunetv2.run.run_training import get_trainer_from_args

    path = work / "preprocessed" / DATASET / "nnUNetPlans.json"
    plans = json.loads(path.read_text())
    plans["configurations"]["3d_fullres"]["patch_size"] = patch
    path.write_text(json.dumps(plans))
    trainer, ends = get_trainer_from_args(DATASET, "3d_fullres", "all", name, device=torch.device(device)), []
    trainer.on_train_start()
    trainer.current_epoch = trainer.num_epochs // 2  # past the shape loss's ramp
    trainer.on_train_epoch_start()
    for _ in range(steps):
        trainer.train_step(next(trainer.dataloader_train))
        ends.append(time.perf_counter())
    trainer.on_train_end()
    return ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help=f"an nnU-Net trainer, or for the bundle one of {', '.join(BUNDLE_NETWORKS)}")
    parser.add_argument("work", type=Path)
    parser.add_argument("device", choices=STEPS)
    parser.add_argument("patch", type=int, nargs=3)
    options = parser.parse_args()
    device = options.device
    if device == "cpu":
        os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    run = bundle_steps if options.name in BUNDLE_NETWORKS else nnunet_steps
    ends = run(options.name, options.patch, device, WARM_UP[device] + STEPS[device], options.work)
    print(f"seconds={(ends[-1] - ends[WARM_UP[device] - 1]) / STEPS[device]}")


if __name__ == "__main__":
    main()
