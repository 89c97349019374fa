"""Files of format version 1, as users stored them. Every release must open these: migrate them, never remake them."""

import shutil
from pathlib import Path

import monai.bundle
import numpy as np
import pytest
import torch
from nnunet_setups import prepare, started, train_epoch, use_folder

from nnunet_trainers import SGUNetTrainer
from sgunet_plugin.cli import main
from sgunet_plugin.errors import one_line
from sgunet_plugin.imaging.io import read_mask, read_volume
from sgunet_plugin.inference.model import Model
from sgunet_plugin.training.checkpoints import load_safely

FIXTURES = Path(__file__).parent / "fixtures"
TRAIN = str(Path(__file__).parents[1] / "bundle" / "configs" / "train.json")
#: The run that `bundle_checkpoint.pt` is from. It was stopped after its eighth epoch.
RUN = {"dataset_dir": str(FIXTURES / "phantoms"), "epochs": 9, "steps_per_epoch": 20, "batch_size": 2, "fold": "all"}
RUN |= {"network_def#widths": [16] * 5, "network_def#depths": [1] * 5, "shape_guidance_def#width": 4}

pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")


@pytest.fixture
def checkpoint(tmp_path):
    return Path(shutil.copy(FIXTURES / "bundle_checkpoint.pt", tmp_path / "checkpoint.pt"))


def resume(checkpoint, **changes):
    monai.bundle.run(config_file=TRAIN, output_dir=str(checkpoint.parent), **RUN | changes)


def liver_dice(model):
    found = Model(model).run([read_volume(FIXTURES / "phantoms/imagesTr/phantom_00_0000.nii.gz")]).mask.voxels == 1
    true = read_mask(FIXTURES / "phantoms/labelsTr/phantom_00.nii.gz").voxels == 1
    return 2 * (found & true).sum() / (found.sum() + true.sum())


def test_the_model_file_segments(phantom_model):
    assert liver_dice(phantom_model) > 0.8


def test_the_bundles_checkpoint_exports(checkpoint, tmp_path):
    main(["export", str(checkpoint), "-o", str(tmp_path / "exported.onnx")])
    assert liver_dice(tmp_path / "exported.onnx") > 0.9


def test_the_bundles_checkpoint_resumes(checkpoint):
    before = load_safely(checkpoint)
    resume(checkpoint)
    after = load_safely(checkpoint)
    assert after["history"][:-1] == before["history"] and after["position"][:2] == [9, 180]
    assert after["shape_guidance"]["_extra_state"]["steps"] == after["optimizer"]["state"][0]["step"] == 180
    assert liver_dice(checkpoint.parent) > 0.9


def test_a_default_that_a_release_changed_lets_it_resume_but_a_users_change_does_not(checkpoint):
    state = load_safely(checkpoint)
    state["settings"]["values"] |= {"theta2": "0.02", "train#since_removed": "1"}
    torch.save(state, checkpoint)
    for change in ({"theta2": 0.03}, {"train#patch#warp": 0.5}):
        with pytest.raises(RuntimeError) as caught:
            resume(checkpoint, **change)
        assert f"other --{next(iter(change)).replace('train#patch#warp', 'patch')} (it had the default);" in one_line(
            caught.value
        )
    resume(checkpoint)
    assert (checkpoint.parent / "model.onnx").exists()


def test_a_stored_run_folder_becomes_a_bundle_of_this_release(phantom_model, tmp_path):
    main(["bundle", str(tmp_path / "new"), "--model", str(phantom_model)])
    scan = FIXTURES / "phantoms/imagesTr/phantom_00_0000.nii.gz"
    monai.bundle.run(
        config_file=str(tmp_path / "new/configs/inference.json"), dataset_dir=str(scan), output_dir=str(tmp_path)
    )
    expected = Model(phantom_model).run(scan).mask.voxels
    assert expected.any() and np.mean(read_mask(tmp_path / scan.name).voxels != expected) < 1e-4


def test_a_checkpoint_of_a_newer_format_is_refused_by_name(checkpoint, tmp_path):
    torch.save(load_safely(checkpoint) | {"format_version": 99}, checkpoint)
    with pytest.raises(SystemExit, match="format version 99"):
        main(["export", str(checkpoint), "-o", str(tmp_path / "exported.onnx")])


def test_nnunets_checkpoint_exports_and_resumes(tmp_path, monkeypatch):
    use_folder(tmp_path, monkeypatch)
    monkeypatch.setenv("SGUNET_EPOCHS", "2")
    prepare("2d")
    trainer = started(SGUNetTrainer, "2d")
    stored = shutil.copy(FIXTURES / "nnunet_checkpoint.pth", Path(trainer.output_folder, "checkpoint_final.pth"))
    main(["export", str(stored), "-o", str(tmp_path / "exported.onnx")])
    trainer.load_checkpoint(str(stored))
    assert (trainer.current_epoch, trainer.guidance.steps) == (1, 4)
    tile = torch.rand(1, 1, 32, 24)
    exported = Model(tmp_path / "exported.onnx").logits(tile[:, :, None].numpy())[:, :, 0]
    np.testing.assert_allclose(exported, trainer.network.eval()(tile)[0].detach(), atol=1e-3)
    assert np.isfinite([output["loss"] for output in train_epoch(trainer)]).all()
