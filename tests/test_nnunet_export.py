"""Exported models against nnU-Net's predictor, and what cannot be exported."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunet_setups import ORGANS, REGIONS, prepare, trained, use_folder, with_ignore, write_case
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.postprocessing.remove_connected_components import (
    apply_postprocessing,
    remove_all_but_largest_component_from_segmentation,
)
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from voxel_orders import ORDERS, reordered

import sgunet_plugin
from nnunet_trainers import SGUNetTrainer, SGUNetTrainerFast, SGUNetTrainerPaper
from nnunet_trainers.export import export_nnunet
from nnunet_trainers.geometry import survey
from sgunet_plugin.cli import main
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.io import read_mask, read_volume
from sgunet_plugin.inference.model import Model

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in scalar divide")
FLIPPED, SAGITTAL = ((0, 1, 2), (1, -1, -1)), ((2, 0, 1), (-1, 1, -1))
SETUPS = {
    "2d, two channels": (SGUNetTrainer, "2d", {"channels": 2}),
    "ResEnc, regions, ignore": (SGUNetTrainer, "3d_fullres", {"residual": True, "labels": with_ignore(REGIONS)}),
    "lowres, nibabel": (SGUNetTrainer, "3d_lowres", {"reader": "NibabelIO", "orders": [FLIPPED] * 2}),
    "fast, transposed": (SGUNetTrainerFast, "3d_fullres", {"transpose": (1, 2, 0), "orders": [SAGITTAL] * 2}),
    "fast, reoriented": (SGUNetTrainerFast, "2d", {"reader": "NibabelIOWithReorient", "orders": [FLIPPED, SAGITTAL]}),
    "paper, ignore": (
        SGUNetTrainerPaper,
        "3d_lowres",
        {"labels": with_ignore(ORGANS), "reader": "SimpleITKIOWithReorient", "orders": [ORDERS[0], FLIPPED]},
    ),
}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    use_folder(tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def two_folds(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_folder(tmp_path_factory.mktemp("folds"), monkeypatch)
        prepare("2d")
        return [Path(trained(SGUNetTrainer, "2d", fold).output_folder_base) for fold in (0, 1)][0]


@pytest.fixture
def results(two_folds, tmp_path):
    return shutil.copytree(two_folds, tmp_path / "copy")


def assert_agreement(results, folds, model, folder, channels=1, order=ORDERS[0]):
    """nnU-Net gets the scan in its training order; the model file must cope with another."""
    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(results), folds)
    reader = predictor.plans_manager.image_reader_writer_class()
    image, properties = reader.read_images(write_case(folder / "theirs", 7, channels, order)[0])
    reader.write_seg(predictor.predict_single_npy_array(image, properties), str(folder / "theirs.nii.gz"), properties)
    expected = reordered(read_mask(folder / "theirs.nii.gz"), SAGITTAL).voxels
    turned = (
        tuple(order[0][axis] for axis in SAGITTAL[0]),
        tuple(order[1][axis] * sign for axis, sign in zip(*SAGITTAL, strict=True)),
    )
    sgunet_plugin.segment(write_case(folder / "ours", 7, channels, turned)[0][0], model, folder / "ours.nii.gz")
    assert np.bincount(expected.ravel()).max() < 0.95 * expected.size, "a blank mask would prove nothing"
    assert np.mean(read_mask(folder / "ours.nii.gz").voxels == expected) > 0.995


@torch.no_grad()
def results_full_of_edges(trainer):
    """After a few steps a network may answer the same everywhere, so this gives it a large, unbiased head."""
    for name, value in trainer.network.named_parameters():
        if "seg_layers" in name:
            value.normal_().sub_(value.mean(1, keepdim=True)) if value.ndim > 1 else value.zero_()
    batch = next(trainer.dataloader_train)["data"]
    for _ in range(30):  # batch normalisation's running statistics
        trainer.network.train()(batch)
    trainer.on_train_end()
    return Path(trainer.output_folder_base)


@pytest.mark.parametrize("setup", SETUPS)
def test_the_export_gives_nnunets_mask(setup, tmp_path):
    kind, configuration, options = SETUPS[setup]
    prepare(configuration, **options)
    results = results_full_of_edges(trained(kind, configuration))
    export_nnunet(results, tmp_path / "model.onnx")
    order = options.get("orders", ORDERS)[0]
    assert_agreement(results, ["all"], tmp_path / "model.onnx", tmp_path, options.get("channels", 1), order)
    names = list(Model(tmp_path / "model.onnx").spec.names.values())
    if "regions" in setup:
        assert names == ["organs without kidneys or left_kidney", "kidneys without left_kidney", "left_kidney"]
    else:
        assert names == ["liver", "right_kidney", "left_kidney", "spleen"]


@pytest.mark.parametrize(
    ("source", "folds", "used"),
    [(".", None, [0, 1]), (".", ["1"], [1]), ("fold_1", None, [1]), ("fold_0/checkpoint_final.pth", None, [0])],
)
def test_folds_are_chosen_or_averaged(results, source, folds, used, tmp_path):
    export_nnunet(results / source, tmp_path / "model.onnx", folds)
    assert_agreement(results, used, tmp_path / "model.onnx", tmp_path)


def refusal(results, folds=None):
    with pytest.raises(InputError) as caught:
        export_nnunet(results, results / "model.onnx", folds)
    assert not (results / "model.onnx").exists()
    assert str(results) in str(caught.value)
    return str(caught.value)


def test_mixed_orientations_train_only_with_mirroring_and_are_not_exported(monkeypatch):
    prepare("2d", orders=[ORDERS[0], FLIPPED])
    with pytest.raises(SystemExit, match=r"mixed voxel orders \(1 SAR, 1 SPL\).*SimpleITKIOWithReorient"):
        trained(SGUNetTrainer, "2d", 0)
    monkeypatch.setattr(SGUNetTrainer, "mirror", True)
    assert "mixed orientations (SAR, SPL)" in refusal(Path(trained(SGUNetTrainer, "2d").output_folder_base))


def test_nnunets_postprocessing_is_repeated_from_its_json(tmp_path):
    prepare("2d")
    results = results_full_of_edges(trained(SGUNetTrainer, "2d"))
    (scan,), _ = write_case(tmp_path, 7, 1)

    def exported():
        export_nnunet(results, tmp_path / "model.onnx")
        return Model(tmp_path / "model.onnx").run([read_volume(Path(scan))]).mask.voxels

    raw, steps = exported(), [{"labels_or_regions": labels} for labels in ([1, 2, 3, 4], 1, (2, 3), 4)]
    functions = [remove_all_but_largest_component_from_segmentation] * len(steps)
    (chosen := results / "crossval_results_folds_0_1").mkdir()
    (chosen / "postprocessing.pkl").write_bytes(b"never opened")
    (tmp_path / "model.onnx").unlink()
    assert "not safe to open" in refusal(results)
    content = {"postprocessing_fns": [function.__name__ for function in functions], "postprocessing_kwargs": steps}
    (chosen / "postprocessing.json").write_text(json.dumps(content | {"postprocessing_fns": ["mine"] * 4}))
    assert "not nnU-Net's own" in refusal(results)
    (chosen / "postprocessing.json").write_text(json.dumps(content))
    expected = apply_postprocessing(raw, functions, steps)
    assert np.array_equal(exported(), expected) and not np.array_equal(raw, expected)


def test_pictures_have_no_orientation(results):
    path = results / "fold_0" / "checkpoint_final.pth"
    orientations = survey([{"spacing": (999, 1, 1)}], (0, 1, 2)).orientations
    torch.save(torch.load(path) | {"geometry": {"orientations": orientations, "width_mm": (0, 0)}}, path)
    assert "not 3D scans" in refusal(results)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"resampling_fn_data": "resample_torch_fornnunet"}, "resampling_fn_data"),
        ({"preprocessor_name": "Mine"}, "preprocessor_name"),
        ({"normalization_schemes": ["Mine"]}, "normalisation"),
        ({"spacing": [0, 0]}, "metadata"),
        ({"patch_size": None}, "do not fit together"),
    ],
)
def test_plans_that_cannot_be_reproduced_are_refused(results, change, reason):
    plans = json.loads((results / "plans.json").read_text())
    plans["configurations"]["2d"] |= change
    (results / "plans.json").write_text(json.dumps(plans))
    assert reason in refusal(results)


def test_plans_cannot_run_code(results, tmp_path):
    plans = json.loads((results / "plans.json").read_text())
    arguments = plans["configurations"]["2d"]["architecture"]["arch_kwargs"]
    arguments |= {"nonlin": "os.mkdir", "nonlin_kwargs": {"path": str(tmp_path / "ran")}}
    (results / "plans.json").write_text(json.dumps(plans))
    assert "would run os.mkdir" in refusal(results)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_cannot_run_code(results, tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"network_weights": Runs()}, results / "fold_1" / "checkpoint_final.pth")
    assert "more than weights" in refusal(results)
    assert not (tmp_path / "ran").exists()


def test_other_folders_are_refused(results):
    assert "fold_3: no checkpoint_final.pth" in refusal(results, ["3"])
    with pytest.raises(SystemExit, match="no plans.json"):
        main(["export", str(results.parent), "-o", str(results / "model.onnx")])
    prepare("2d")
    assert "checkpoint_final.pth" in refusal(Path(trained(nnUNetTrainer, "2d").output_folder_base))
