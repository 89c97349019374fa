"""Written bundles in the hands of MONAI's other tools: MONAI Label, MONAI Deploy and the model zoo."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import monai.bundle
import numpy as np
import pytest
import requests
import torch
from dicom_files import write_series
from voxel_orders import ORDERS, reordered

from sgunet_plugin.cli import main
from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.errors import one_line
from sgunet_plugin.imaging.geometry import on_grid
from sgunet_plugin.imaging.io import read_mask, read_volume, write_volume
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.scans import find_scan
from sgunet_plugin.training.checkpoints import load_safely
from sgunet_plugin.training.network_files import read_trained

GRID = phantom_grid((16, 30, 36), (10, 8, 8.8))
#: Torch and ONNX Runtime round differently, which moves a voxel here and there.
MOST_DIFFERENT = 1e-3

pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")


def written(folder, model):
    main(["bundle", str(folder), "--model", str(model)])
    return folder


def assert_agrees(voxels, bundle, scan):
    expected = Model(bundle).run(scan).mask.voxels
    assert voxels.shape == expected.shape and len(np.unique(expected)) > 3
    assert np.count_nonzero(voxels != expected) < MOST_DIFFERENT * np.count_nonzero(expected)


@pytest.fixture(scope="module")
def real_ct(as_published):
    scan = read_volume(as_published / "totalsegmentator" / "example_ct.nii.gz")
    return replace(scan, voxels=scan.values().astype(np.int16), slope=1.0, intercept=0.0, header=None)


def test_listed_masks_fine_tune_the_bundle_and_keep_its_labels(phantom_model, tmp_path):
    bundle, cases = written(tmp_path / "bundle", phantom_model), []
    for seed in range(3):
        cases.append({"image": str(tmp_path / f"scan{seed}.nii"), "label": str(tmp_path / f"mask{seed}.nii")})
        scan, mask = make_phantom(seed, GRID)
        write_volume(scan, Path(cases[-1]["image"]))
        write_volume(reordered(replace(mask, names={}), ORDERS[21]), Path(cases[-1]["label"]))
    options = {"config_file": str(bundle / "configs" / "train.json"), "epochs": 1, "steps_per_epoch": 2}
    options |= {"train#dataset#data": cases[:2], "validate#dataset#data": cases[2:]}
    before = read_trained(bundle)
    monai.bundle.run(**options)
    after, (run,) = read_trained(bundle / "models" / "model.pt"), (bundle / "runs").iterdir()
    assert (after.definition, after.spec.names) == (before.definition, before.spec.names)
    assert not torch.equal(after.weights["head.weight"], before.weights["head.weight"])
    assert torch.equal(read_trained(bundle).weights["head.weight"], after.weights["head.weight"])
    assert (run / "before.onnx").read_bytes() == phantom_model.read_bytes()
    assert list(json.loads((run / "validation.json").read_text())["cases"]) == ["3_scan2"]
    assert not list(bundle.rglob("*.nii*"))
    write_volume(replace(mask, voxels=mask.voxels * 2, names={}), Path(cases[0]["label"]))
    with pytest.raises(RuntimeError) as caught:
        monai.bundle.run(**options)
    assert "label 6 has no name" in one_line(caught.value)


@pytest.mark.parametrize("model", ["ct", pytest.param("mr", marks=pytest.mark.full)])
def test_ckpt_export_gives_the_network_at_any_size(model, tmp_path):
    bundle = written(tmp_path / "bundle", model)
    monai.bundle.ckpt_export(config_file=str(bundle / "configs" / "inference.json"), bundle_root=str(bundle))
    network = monai.bundle.load("bundle", bundle_dir=tmp_path, device="cpu").eval()
    torch.testing.assert_close(network.state_dict(), load_safely(bundle / "models" / "model.pt"))
    image = torch.rand(2, 1, *np.multiply(network.divisor, (1, 3, 1)))
    torch.testing.assert_close(torch.jit.load(bundle / "models" / "model.ts")(image), network(image), atol=1e-3, rtol=0)
    pred = json.loads((bundle / "configs" / "metadata.json").read_text())["network_data_format"]["outputs"]["pred"]
    assert list(pred["channel_def"].values()) == ["background", *Model(model).spec.names.values()]


@pytest.mark.full
@pytest.mark.parametrize("model", ["ct", "mr"])
def test_the_model_zoos_own_checks_and_the_official_schema_pass(model, tmp_path):
    if not {"SGUNET_MODEL_ZOO", "SGUNET_BUNDLE_SCHEMA"} <= os.environ.keys():
        pytest.skip("set SGUNET_MODEL_ZOO to a clone of it, and SGUNET_BUNDLE_SCHEMA to the file that metadata names")
    zoo, bundle = Path(os.environ["SGUNET_MODEL_ZOO"]), written(tmp_path / "sgunet", model)
    shutil.copy(zoo / "models" / "model_info.json", tmp_path)
    (bundle / "eval").mkdir()
    shutil.copy(os.environ["SGUNET_BUNDLE_SCHEMA"], bundle / "eval" / "schema.json")  # or else it is downloaded
    command = [sys.executable, zoo / "ci" / "verify_bundle.py", "-b", "sgunet", "-p", tmp_path, "-m", "full"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "export weights into TorchScript module successfully" in result.stdout, result.stderr


@pytest.mark.full
def test_deploys_bundle_operator_agrees_on_pixels_that_are_not_square(operator_python, real_ct, tmp_path):
    bundle = written(tmp_path / "bundle", "ct")
    monai.bundle.ckpt_export(config_file=str(bundle / "configs" / "inference.json"), bundle_root=str(bundle))
    write_series(real_ct.part([slice(None), slice(None, None, 2), slice(None)]), tmp_path / "series")
    for _ in ("with a model.ts, which the operator prefers", "without"):
        app = [operator_python, Path(__file__).with_name("bundle_operator_app.py"), bundle, "series", "mask.npy"]
        result = subprocess.run(app, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        assert_agrees(np.load(tmp_path / "mask.npy"), bundle, find_scan(tmp_path / "series").read_first())
        (bundle / "models" / "model.ts").unlink(missing_ok=True)


@pytest.fixture
def label_server(label_python, real_ct, tmp_path):
    """As docs/slicer.md starts it. The second scan's header is mirrored, which a first pass puts right."""
    environment = os.environ | {"PATH": f"{label_python.parent}{os.pathsep}{os.environ['PATH']}"}
    options = {"cwd": tmp_path, "env": environment | {"MLFLOW_DISABLE_TELEMETRY": "true", "HOME": str(tmp_path)}}
    subprocess.run(
        ["monailabel", "apps", "--download", "--name", "monaibundle", "--output", "."], check=True, **options
    )
    written(tmp_path / "monaibundle" / "model" / "sgunet", "ct")
    write_volume(reordered(real_ct, ORDERS[21]), tmp_path / "scans" / "a.nii.gz")
    write_volume(replace(real_ct, grid=real_ct.grid.scaled([-1, 1, 1])), tmp_path / "scans" / "mirrored.nii.gz")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"monailabel start_server --app monaibundle --studies scans --host 127.0.0.1 --port {port}"
    command += " --conf models sgunet --conf zoo_source github --conf sam2 false"
    with (
        (log := tmp_path / "server.log").open("w") as file,
        subprocess.Popen(command.split(), stdout=file, stderr=file, **options) as server,
    ):
        try:
            while "Uvicorn running" not in log.read_text():
                assert server.poll() is None, log.read_text()[-3000:]
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.mark.full
def test_monai_label_segments_and_learns_from_a_submitted_mask(label_server, tmp_path):
    bundle, session = tmp_path / "monaibundle" / "model" / "sgunet", requests.Session()
    session.trust_env = False

    def ask(method, path, **options):
        response = session.request(method, label_server + path, **options)
        assert response.ok, (tmp_path / "server.log").read_text()[-5000:]
        return response

    def segmented(name):
        params = json.dumps({"result_extension": ".nrrd", "result_dtype": "uint8"})
        answer = ask("POST", f"/infer/sgunet?image={name}&output=image", data={"params": params})
        (tmp_path / "answer.nrrd").write_bytes(answer.content)
        mask, scan = read_mask(tmp_path / "answer.nrrd"), read_volume(tmp_path / "scans" / f"{name}.nii.gz")
        assert mask.grid.matches(scan.grid)
        assert_agrees(mask.voxels, bundle, scan)
        return mask

    names = Model(bundle).spec.names
    assert ask("GET", "/info/").json()["models"]["sgunet"]["labels"] == {name: n for n, name in names.items()}
    mask, _ = segmented("a"), segmented("mirrored")
    assert not list(tmp_path.rglob("None"))

    # As 3D Slicer sends it once every segment but these two has been deleted.
    write_volume(mask.with_labels(np.uint8((mask.voxels == 4) + 2 * (mask.voxels == 1)), {}), tmp_path / "a.nii.gz")
    info = {"label_info": [{"name": "spleen", "idx": 1}, {"name": "liver", "idx": 2}]}
    files = {"label": ("a.nii.gz", (tmp_path / "a.nii.gz").read_bytes())}
    ask("PUT", "/datastore/label?image=a", data={"params": json.dumps(info)}, files=files)
    config = json.loads((path := bundle / "configs" / "train.json").read_text())
    path.write_text(json.dumps(config | {"steps_per_epoch": 8}))
    ask("POST", "/train/sgunet?run_sync=true", json={"max_epochs": 1, "val_split": 0.2, "tracking": "None"})
    assert read_trained(bundle).steps == read_trained("ct").steps + 8
    after = on_grid(segmented("a"), mask.grid).voxels
    assert not np.array_equal(after, mask.voxels)
    for organ in (1, 2, 3, 4):
        old, new = mask.voxels == organ, after == organ
        assert 2 * (old & new).sum() / (old.sum() + new.sum()) > 0.9
