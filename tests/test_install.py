"""The last commit, installed into clean environments and used from outside the checkout."""

import configparser
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from dicom_files import write_series
from dicom_readers import read_seg

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid, write_phantom_dataset
from sgunet_plugin.imaging.io import read_mask, write_volume

ROOT = Path(__file__).parents[1]
SCAN = make_phantom(5)[0]

pytestmark = pytest.mark.install


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, url = (
        tmp_path_factory.mktemp("wheel"),
        f"git+{ROOT.as_uri()}".replace("///", "//localhost/"),
    )  # as pip 23 needs
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, url], check=True)
    return {"wheel": next(folder.glob("*.whl")).as_uri(), "git": url}


@pytest.fixture(params=["wheel", "git"])
def install(request, sources, tmp_path):
    """Installs with these extras, and returns a way to run the environment's programs beside a scan."""
    write_volume(SCAN, tmp_path / "scan.nii.gz")
    write_series(SCAN, tmp_path / "study")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    environment |= {name: str(tmp_path / name) for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")}
    environment |= {"SGUNET_EPOCHS": "1", "SGUNET_STEPS_PER_EPOCH": "2", "nnUNet_n_proc_DA": "1"}

    def run(program, *arguments, fails=False):
        command = [tmp_path / "venv" / "bin" / program, *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert bool(result.returncode) == fails, result.stdout + result.stderr
        return result.stderr

    def installed(extras="", pins=()):
        subprocess.run([os.environ.get("PYTHON", sys.executable), "-m", "venv", tmp_path / "venv"], check=True)
        run("pip", "install", "--quiet", "--no-compile", f"sgunet-plugin{extras} @ {sources[request.param]}", *pins)
        return run

    yield installed
    subprocess.run(["rm", "-rf", tmp_path / "venv"], check=True)  # several gigabytes


def oldest_versions():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return [line.partition(",")[0].replace(">=", "==") + ".*" for line in setup["options"]["install_requires"].split()]


@pytest.mark.parametrize(
    ("install", "pins"),
    [("wheel", ()), ("git", ()), ("wheel", oldest_versions())],
    ids=["wheel", "git", "oldest"],
    indirect=["install"],
)
def test_the_base_install_segments_nifti_and_dicom_and_has_no_torch(install, pins, phantom_model, tmp_path):
    run = install(pins=pins)
    assert "No module named 'torch'" in run("python", "-c", "import torch", fails=True)
    assert "No module named 'nnunetv2'" in run("python", "-c", "import nnunetv2", fails=True)
    run("sgunet", "segment", "scan.nii.gz", "-o", "shipped.nii.gz")
    assert read_mask(tmp_path / "shipped.nii.gz").names[5] == "pancreas"
    run("sgunet", "segment", "study", "-o", "organs.dcm", "--model", phantom_model, "--preview", "preview.png")
    assert read_seg(tmp_path / "organs.dcm", SCAN.grid).max() == 4
    run("sgunet", "segment", "study", "-o", "contours.dcm", "--format", "rtstruct", "--model", phantom_model)
    run("sgunet", "segment", "scan.nii.gz", "-o", "mask.nrrd", "--model", phantom_model)
    run("sgunet", "evaluate", "mask.nrrd", "shipped.nii.gz")
    assert "[train]" in run("sgunet", "bundle", "bundle", fails=True)


def test_the_train_extra_trains_through_the_bundle_and_nnunet(install, tmp_path):
    run, dataset = install("[train]"), tmp_path / "nnUNet_raw" / "Dataset001_Phantoms"
    write_phantom_dataset(dataset, 5, 0, phantom_grid((16, 30, 36), (10, 8, 8.8)))
    run("sgunet", "bundle", "bundle")
    bundle = ["python", "-m", "monai.bundle", "run"]
    brief = ["--dataset_dir", dataset, "--output_dir", "run", "--epochs", "1", "--steps_per_epoch", "2"]
    run(*bundle, "training", "--config_file", "bundle/configs/train.json", *brief)
    scan = ["--dataset_dir", "scan.nii.gz", "--output_dir", "masks"]
    run(*bundle, "inference", "--config_file", "bundle/configs/inference.json", *scan)
    assert read_mask(tmp_path / "masks" / "scan.nii.gz").names[5] == "pancreas"

    run("nnUNetv2_plan_and_preprocess", "-d", "1", "-c", "2d", "-np", "1", "-npfp", "1")
    plans = json.loads((path := tmp_path / "nnUNet_preprocessed" / dataset.name / "nnUNetPlans.json").read_text())
    plans["configurations"]["2d"] |= {"batch_size": 2}
    path.write_text(json.dumps(plans))
    run("nnUNetv2_train", "1", "2d", "0", "-tr", "SGUNetTrainerFast", "-device", "cpu")
    run("sgunet", "export", next((tmp_path / "nnUNet_results" / dataset.name).iterdir()), "-o", "nnunet.onnx")
    for model in ("run/model.onnx", "nnunet.onnx"):
        run("sgunet", "segment", "scan.nii.gz", "-o", "mask.nii.gz", "--model", model)
        assert read_mask(tmp_path / "mask.nii.gz").names[1] == "liver"


FINDS_TRAINERS = """
import sys, nnunetv2
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find
assert nnunetv2.__file__.startswith(sys.argv[1]), nnunetv2.__file__
assert find("nnUNetTrainer").__module__.startswith("nnunetv2.") and "nnunet_trainers" not in sys.modules
assert find("SGUNetTrainerFast").__module__ == "nnunet_trainers.presets"
assert sys.modules["nnunet_trainers"].__file__.startswith(sys.prefix)
"""


@pytest.mark.parametrize("order", ["us, normal", "normal, us", "us, editable", "editable, us"])
def test_nnunet_is_unharmed_and_finds_our_trainers_however_it_is_installed(order, sources, tmp_path):
    """Only the two packages are installed. Their dependencies, which take gigabytes, are borrowed by links."""
    here, clone, venv = Path(sysconfig.get_path("purelib")), tmp_path / "clone", tmp_path / "venv"
    shutil.copytree(here / "nnunetv2", clone / "nnunetv2", ignore=shutil.ignore_patterns("__pycache__", "sgunet*"))
    project = (
        '[project]\nname = "nnunetv2"\nversion = "2.8.1"\n[tool.setuptools.packages.find]\ninclude = ["nnunetv2*"]'
    )
    (clone / "pyproject.toml").write_text(project)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    for path in (path for path in here.iterdir() if not path.name.startswith(("nnunet", "sgunet", "__"))):
        (venv / here.relative_to(sys.prefix) / path.name).symlink_to(path)

    def python(*arguments):
        result = subprocess.run([venv / "bin/python", "-I", *arguments], cwd=tmp_path, capture_output=True, text=True)
        return result.stderr if result.returncode else ""

    for step, package in enumerate(order.split(", ")):
        source = {"us": [sources["wheel"]], "normal": [clone], "editable": ["--editable", clone]}[package]
        assert not python("-m", "pip", "install", "--no-deps", "--no-compile", *source)
        if (step, package) == (0, "us"):
            assert "No module named 'nnunetv2'" in python("-c", "import nnunetv2")
    assert not python("-c", FINDS_TRAINERS, clone if "editable" in order else venv)
    assert not python("-m", "pip", "uninstall", "--yes", "sgunet-plugin")
    assert not list(venv.glob("lib/*/site-packages/sgunet*")) and not python("-c", "import nnunetv2.paths")


@pytest.mark.skipif(sys.platform != "linux", reason="the SDK runs only on Linux")
def test_the_deploy_extra_runs_the_app(install, phantom_model, tmp_path):
    install("[deploy]")("python", "-m", "sgunet_plugin.deploy", "-i", "study", "-o", "out", "-m", phantom_model)
    assert read_seg(tmp_path / "out" / "segmentation.dcm", SCAN.grid).max() == 4
