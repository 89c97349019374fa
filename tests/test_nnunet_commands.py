"""nnU-Net's real commands with our trainers. They need a plain install: an editable one leaves out the discovery."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from sgunet_plugin.datasets.phantoms import phantom_grid, write_phantom_dataset
from sgunet_plugin.imaging.io import read_mask

DATASET = "Dataset001_Phantoms"
ON_CPU = ("-device", "cpu")
IN_ONE_PROCESS = ("-npp", 0, "-nps", 0)
#: nnU-Net takes no seed, and now and then a short training finds almost nothing.
SEEDED = """
import random, runpy, sys, numpy, torch
random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def nnunet(tmp_path):
    """Run `nnUNetv2_NAME` on a planned dataset of phantoms, and return what it printed."""

    def run(name, *arguments, **variables):
        environment = os.environ | {
            f"nnUNet_{kind}": str(tmp_path / kind) for kind in ("raw", "preprocessed", "results")
        }
        environment |= {"nnUNet_n_proc_DA": "0", "nnUNet_def_n_proc": "1", "OMP_WAIT_POLICY": "passive"}
        environment |= {"SGUNET_EPOCHS": "1", "SGUNET_STEPS_PER_EPOCH": "3"}
        environment |= {key: str(value) for key, value in variables.items()}
        command = [Path(sysconfig.get_path("scripts"), f"nnUNetv2_{name}"), *map(str, arguments)]
        if name == "train":
            command = [sys.executable, "-P", "-c", SEEDED, *command]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
        return result.stdout

    write_phantom_dataset(tmp_path / "raw" / DATASET, cases=5, grid=phantom_grid((10, 24, 30), (16.0, 10.0, 10.5)))
    return run


def test_plan_train_resume_predict_export_segment(nnunet, sgunet, tmp_path):
    nnunet("plan_and_preprocess", "-d", 1, "-c", "2d", "-np", 1, "-npfp", 1, nnUNet_n_proc_DA=1)
    train = ("train", 1, "2d", 0, "-tr", "SGUNetTrainer", *ON_CPU)
    log = nnunet(*train, SGUNET_STEPS_PER_EPOCH=60)
    for expected in ("parameters before the swap", "segmentation_loss", "shape_loss", "reconstruction_loss"):
        assert expected in log
    log = nnunet(*train, "--c", "--npz", SGUNET_EPOCHS=2, SGUNET_STEPS_PER_EPOCH=60)
    assert "Epoch 1" in log and "Epoch 0" not in log
    results = tmp_path / "results" / DATASET / "SGUNetTrainer__nnUNetPlans__2d"
    assert list(results.glob("fold_0/validation/*.npz"))

    scans = tmp_path / "raw" / DATASET / "imagesTs"
    model = ("-d", 1, "-c", "2d", "-f", 0, "-tr", "SGUNetTrainer")
    nnunet("predict", "-i", scans, "-o", tmp_path / "theirs", *model, *ON_CPU, *IN_ONE_PROCESS)
    for arguments in (
        ("export", results, "-o", tmp_path / "model.onnx"),
        (
            "segment",
            scans / "phantom_05_0000.nii.gz",
            "-o",
            tmp_path / "ours.nii.gz",
            "--model",
            tmp_path / "model.onnx",
        ),
    ):
        result = sgunet(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert result.returncode == 0, result.stderr[-2000:]
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "onnxruntime" in imported and not imported & {"torch", "nnunetv2"}
    ours, theirs = (read_mask(tmp_path / name).voxels for name in ("ours.nii.gz", "theirs/phantom_05.nii.gz"))
    # nnU-Net blends its tiles in float16, which may tip a voxel or two.
    assert np.count_nonzero(ours != theirs) <= 2 < np.count_nonzero(theirs) / 10


@pytest.mark.full
def test_validation_pretraining_model_selection_ensembling_and_sharing(nnunet, tmp_path):
    nnunet("plan_and_preprocess", "-d", 1, "-c", "2d", "3d_fullres", "-np", 1, "-npfp", 1, nnUNet_n_proc_DA=1)
    # Model selection needs every case to have been validated.
    cases = [f"phantom_{seed:02d}" for seed in range(5)]
    (tmp_path / "preprocessed" / DATASET / "splits_final.json").write_text(
        json.dumps([{"train": cases, "val": cases}] * 2)
    )
    trainer, results = ("-tr", "SGUNetTrainer"), tmp_path / "results" / DATASET
    nnunet("train", 1, "2d", 0, *trainer, *ON_CPU)
    assert "Epoch" not in nnunet("train", 1, "2d", 0, *trainer, *ON_CPU, "--val", "--npz")
    nnunet("train", 1, "3d_fullres", 0, *trainer, *ON_CPU, "--npz", nnUNet_n_proc_DA=1)
    weights = results / "SGUNetTrainer__nnUNetPlans__2d" / "fold_0" / "checkpoint_final.pth"
    assert "Loading pretrained" in nnunet("train", 1, "2d", 1, *trainer, *ON_CPU, "-pretrained_weights", weights)

    chosen = ("-c", "2d", "3d_fullres", "-f", 0, *trainer)
    nnunet("find_best_configuration", 1, *chosen, "-np", 1)
    assert len(json.loads((results / "inference_information.json").read_text())["all_results"]) == 3
    nnunet("export_model_to_zip", "-d", 1, "-o", tmp_path / "model.zip", *chosen)
    shutil.rmtree(results)
    nnunet("install_pretrained_model_from_zip", tmp_path / "model.zip")
    for name in ("2d", "3d_fullres"):
        folders = ("-i", tmp_path / "raw" / DATASET / "imagesTs", "-o", tmp_path / name)
        nnunet(
            "predict",
            *folders,
            "-d",
            1,
            "-c",
            name,
            "-f",
            0,
            *trainer,
            *ON_CPU,
            *IN_ONE_PROCESS,
            "--save_probabilities",
        )
    nnunet("ensemble", "-i", tmp_path / "2d", tmp_path / "3d_fullres", "-o", tmp_path / "both", "-np", 1)
    assert read_mask(tmp_path / "both" / "phantom_05.nii.gz").grid.shape == (10, 24, 30)


def test_a_search_for_another_trainer_loads_none_of_ours():
    code = (
        "import sys; from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as module;"
        "assert not hasattr(module, 'nnUNetTrainerDA5') and 'nnunet_trainers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
