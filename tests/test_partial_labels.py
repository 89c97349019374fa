"""Training from datasets that label different organs, from unlabelled scans, and in parts."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from drawn_abdomen import drawn_abdomen
from test_bundle import BRIEF, GRID, LEARNS, SMALL, command, dataset, train  # noqa: F401

from sgunet_plugin.datasets.phantoms import NAMES, make_phantom
from sgunet_plugin.datasets.selection import select
from sgunet_plugin.imaging.io import read_volume, write_volume
from sgunet_plugin.inference.model import Model
from sgunet_plugin.nn.losses import SegmentationLoss, without_unknown
from sgunet_plugin.training.case_cache import CaseCache
from sgunet_plugin.training.network_files import read_trained
from sgunet_plugin.training.shape_guidance import ShapeGuidance
from sgunet_plugin.training.validation import dice_of

pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")


def only(source, folder, values, change=lambda labels: labels):
    """A copy of a dataset that labels only some organs."""
    shutil.copytree(source, folder)
    for path in folder.glob("labelsTr/*"):
        mask = read_volume(path)
        write_volume(replace(mask, voxels=change(mask.voxels * np.isin(mask.voxels, values)), names={}), path)
    labels = {"background": 0} | {NAMES[value]: value for value in values}
    (folder / "dataset.json").write_text(json.dumps({"channel_names": {"0": "CT"}, "labels": labels}))
    return folder


def test_no_loss_minds_whether_an_unknown_organ_or_background_is_predicted():
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 4, 8, 8, 8), torch.randint(2, (2, 1, 8, 8, 8))
    known, guidance = torch.tensor([[True, False, True]] * 2), ShapeGuidance(3, (8, 8, 8))

    def losses(logits):
        merged = without_unknown(logits, known)
        return torch.stack([SegmentationLoss(alpha=0.5, dice=1)(merged, labels), guidance.loss(merged, labels)])

    torch.testing.assert_close(losses(logits[:, [2, 1, 0, 3]]), losses(logits))
    assert (losses(logits[:, [3, 1, 2, 0]]) != losses(logits)).all()


def test_datasets_that_label_different_organs_train_one_model(dataset, tmp_path):  # noqa: F811
    parts = [only(dataset, tmp_path / "liver", [1]), only(dataset, tmp_path / "rest", [2, 3, 4])]
    settings = LEARNS | {"source_weights": {"liver": 0.25}}
    train(",".join(map(str, parts)), tmp_path / "run", **settings)
    scores = json.loads((tmp_path / "run" / "validation.json").read_text())
    assert list(scores["cases"]["liver/phantom_00"]) == ["1"]
    assert min(organ["dice"] for organ in scores["mean"].values()) > 0.75


def test_a_teacher_fills_in_only_what_a_mask_does_not_say(dataset, phantom_model, tmp_path):  # noqa: F811
    def into_the_spleen(labels):
        return np.flip(labels, axis=2).copy()

    teacher, data = Model(phantom_model), only(dataset, tmp_path / "data", [1], into_the_spleen)
    selection = select([data], "all", {name: [name] for name in NAMES.values()}, taught=list(NAMES.values()))
    labels = {}
    for name, source in ("alone", None), ("taught", teacher):
        (cache := CaseCache(teacher.spec, list(NAMES.values()), tmp_path / name, source)).fill(selection.train[:1])
        labels[name] = cache.load(selection.train[0])
    assert (labels["alone"].known.tolist(), labels["taught"].known.all()) == ([True, False, False, False], True)
    masked, taught = labels["alone"].label == 1, labels["taught"].label
    assert np.mean(taught[masked] == 1) > 0.97 and np.mean(masked[taught == 1]) > 0.97
    assert {2, 3} <= set(np.unique(taught))


def test_unlabelled_scans_are_labelled_by_the_run_itself_from_halfway(dataset, tmp_path):  # noqa: F811
    write_volume(make_phantom(50, GRID)[0], tmp_path / "more" / "scan.nii.gz")
    settings = BRIEF | {"epochs": 2, "fold": "all"}
    plain = train(dataset, tmp_path / "plain", **settings)
    more = train(
        dataset, tmp_path / "run", **settings, unlabelled=str(tmp_path / "more"), source_weights={"unlabelled": 0.9}
    )
    assert more["history"][0] == plain["history"][0] and more["history"][1] != plain["history"][1]
    assert len(more["trained"]["trained_on"]) == len(plain["trained"]["trained_on"]) + 1


def test_a_run_goes_on_from_its_own_model_at_a_constant_rate_with_new_patches(dataset, tmp_path):  # noqa: F811
    constant = {"epochs": 1, "steps_per_epoch": 2, "fold": "all", "warm_up": 0, "decay": 0, "learning_rate": 1e-9}
    first = train(dataset, tmp_path / "1", **SMALL, **constant, saae=False)
    second = train(dataset, tmp_path / "2", **constant, batch_size=2, pretrained=str(tmp_path / "1"), saae=False)
    assert second["optimizer"]["param_groups"][0]["lr"] == 1e-9
    assert (first["trained"]["steps"], second["trained"]["steps"]) == (2, 4)
    torch.testing.assert_close(*(run["trained"]["weights"]["head.weight"] for run in (first, second)))
    assert first["history"][0]["losses"] != pytest.approx(second["history"][0]["losses"])


def test_masks_of_one_new_organ_add_it_to_a_model_which_keeps_the_others(dataset, tmp_path):  # noqa: F811
    train(only(dataset, tmp_path / "three", [1, 2, 4]), tmp_path / "old", **LEARNS)
    lesson = {"pretrained": str(tmp_path / "old"), "batch_size": 2, "epochs": 10, "steps_per_epoch": 20}
    train(only(dataset, tmp_path / "one", [3]), tmp_path / "new", **lesson)
    model, (scan, truth) = Model(tmp_path / "new"), make_phantom(60, GRID)
    assert model.spec.names == {1: NAMES[1], 2: NAMES[2], 4: NAMES[4], 5: NAMES[3]}
    mask = model.run(scan).mask.voxels
    before, after = (read_trained(tmp_path / name).weights for name in ("old", "new"))
    assert all(torch.equal(weight, after[name]) for name, weight in before.items() if name.startswith("encoder"))
    assert min(dice_of(mask == new, truth.voxels == old) for new, old in {1: 1, 2: 2, 4: 4, 5: 3}.items()) > 0.75


def test_a_run_ends_with_each_organs_dice_and_names_what_it_did_not_learn(dataset, tmp_path):  # noqa: F811
    run = subprocess.run(command(dataset_dir=dataset, output_dir=tmp_path, **BRIEF), capture_output=True, text=True)
    *scores, verdict, usage = run.stdout.splitlines()[-6:]
    means = json.loads((tmp_path / "validation.json").read_text())["mean"]
    assert [line.split() for line in scores] == [[name, f"{means[str(v)]['dice']:.3f}"] for v, name in NAMES.items()]
    assert "Not learned: " in verdict and "spleen" in verdict and usage.startswith("Segment with")
    assert "Done" not in run.stdout


@pytest.mark.parametrize(("organ", "shift", "kept"), [("spleen", 0, True), ("spleen", 60, False), ("cyst", 0, False)])
def test_fine_tuning_keeps_a_first_pass_only_if_that_finds_the_masks_organs(tmp_path, organ, shift, kept):
    scan, truth = drawn_abdomen("CT")
    spleen = np.roll(truth.voxels == 4, shift, axis=1).astype(np.uint8)
    write_volume(scan, tmp_path / "data/imagesTr/a_0000.nii.gz")
    write_volume(replace(truth, voxels=spleen), tmp_path / "data/labelsTr/a.nii.gz")
    description = {"channel_names": {"0": "CT"}, "labels": {"background": 0, organ: 1}}
    (tmp_path / "data/dataset.json").write_text(json.dumps(description))
    brief = {"epochs": 1, "steps_per_epoch": 1, "patch_size": [16, 32, 32], "fold": "all", "saae": False}
    train(tmp_path / "data", tmp_path / "run", **brief, pretrained="ct")
    model = Model(tmp_path / "run")
    assert (model.first_pass is not None) == kept
    assert [label.min_ml for label in model.spec.labels[:1]] == [100 if organ == "cyst" else 0]
