"""The CUDA paths, through the real commands. Each test skips without a GPU."""

import json
import subprocess

import monai.bundle
import numpy as np
import onnxruntime
import pytest
import torch
from test_bundle import BRIEF, CONFIGS, LEARNS, command, dataset  # noqa: F401
from test_nnunet_commands import DATASET, IN_ONE_PROCESS, nnunet  # noqa: F401

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.imaging.io import read_mask, write_volume

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.filterwarnings("ignore:parsing config_file"),
]
needs_onnxruntime_gpu = pytest.mark.skipif(
    "CUDAExecutionProvider" not in onnxruntime.get_available_providers(), reason="onnxruntime-gpu is not installed"
)


def run(arguments):
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


def assert_alike(first, second):
    """A GPU rounds differently, which may tip a few voxels at an organ's edge."""
    one, other = read_mask(first).voxels, read_mask(second).voxels
    assert np.count_nonzero(one != other) < np.count_nonzero(one) / 200


@pytest.fixture
def scan(tmp_path):
    write_volume(make_phantom(77, phantom_grid((60, 120, 144), (2.7, 2, 2.2)))[0], tmp_path / "in" / "scan.nii.gz")
    return tmp_path / "in" / "scan.nii.gz"


@needs_onnxruntime_gpu
def test_segmenting_gives_the_cpus_mask(sgunet, phantom_model, scan, tmp_path):
    for device in ("cpu", "cuda"):
        result = sgunet("segment", scan, "-o", tmp_path / f"{device}.nii", "--model", phantom_model, "--device", device)
        assert result.returncode == 0, result.stderr
    assert_alike(tmp_path / "cpu.nii", tmp_path / "cuda.nii")


@needs_onnxruntime_gpu
def test_a_hidden_gpu_is_refused(refused, phantom_model, scan, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    line = refused("segment", scan, "-o", tmp_path / "mask.nii", "--model", phantom_model, "--device", "cuda")
    assert "--device cpu" in line and not (tmp_path / "mask.nii").exists()


def test_the_bundle_learns_and_its_inference_gives_the_cpus_mask(dataset, sgunet, scan, tmp_path):  # noqa: F811
    output = tmp_path / "run"
    run(command(dataset_dir=dataset, output_dir=output, device="cuda", **LEARNS))
    assert min(organ["dice"] for organ in json.loads((output / "validation.json").read_text())["mean"].values()) > 0.75
    folders = {"dataset_dir": str(scan.parent), "output_dir": str(tmp_path / "masks")}
    monai.bundle.run("inference", config_file=str(output / "configs" / "inference.json"), device="cuda", **folders)
    assert sgunet("segment", scan, "-o", tmp_path / "cpu.nii", "--model", output).returncode == 0
    assert_alike(tmp_path / "cpu.nii", tmp_path / "masks" / scan.name)


@pytest.mark.parametrize("settings", [{"preset": "paper"}, {"preset": "vnet", "patch_size": "16,32,32"}], ids=str)
def test_the_papers_presets_train(dataset, tmp_path, settings):  # noqa: F811
    run(command(dataset_dir=dataset, output_dir=tmp_path, device="cuda", epochs=1, steps_per_epoch=3, **settings))
    assert (tmp_path / "model.onnx").exists()


def test_the_bundle_trains_under_nccl(dataset, tmp_path):  # noqa: F811
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=gpu", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run(command(CONFIGS / "multi_gpu_train.json", launcher=launcher, dataset_dir=dataset, output_dir=tmp_path, **BRIEF))
    assert (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize(("trainer", "configuration"), [("SGUNetTrainer", "2d"), ("SGUNetTrainerFast", "3d_fullres")])
def test_nnunet_trains_and_predicts_what_the_export_does(nnunet, sgunet, tmp_path, trainer, configuration):  # noqa: F811
    nnunet("plan_and_preprocess", "-d", 1, "-c", configuration, "-np", 1, "-npfp", 1, nnUNet_n_proc_DA=1)
    log = nnunet("train", 1, configuration, 0, "-tr", trainer, SGUNET_STEPS_PER_EPOCH=200)
    assert "cuda" in log and "torch.compile" in log and "shape_loss" in log
    scans = tmp_path / "raw" / DATASET / "imagesTs"
    model = ("-d", 1, "-c", configuration, "-f", 0, "-tr", trainer)
    nnunet("predict", "-i", scans, "-o", tmp_path / "theirs", *model, *IN_ONE_PROCESS)
    results = tmp_path / "results" / DATASET / f"{trainer}__nnUNetPlans__{configuration}"
    assert sgunet("export", results, "-o", tmp_path / "model.onnx").returncode == 0
    sgunet("segment", scans / "phantom_05_0000.nii.gz", "-o", tmp_path / "ours.nii", "--model", tmp_path / "model.onnx")
    assert_alike(tmp_path / "ours.nii", tmp_path / "theirs" / "phantom_05.nii.gz")
