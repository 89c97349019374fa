"""Random patches and the anatomy that training simulates."""

import numpy as np
import pytest
import torch

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.training import abdomen_augmentation as abdomen
from sgunet_plugin.training import anatomy_augmentation as anatomy
from sgunet_plugin.training.augmentation import RandPatchd

SPACING, SIZE = (6, 4, 4), (16, 64, 64)
FAT = 0.07


@pytest.fixture(scope="module")
def case():
    scan, mask = make_phantom(3, phantom_grid((40, 72, 88), SPACING))
    image = np.clip((scan.values() + 125) / 400, 0, 1)
    return {"image": image[None], "label": mask.voxels[None], "landmarks": np.argwhere(mask.voxels)}


def patches(case, count=8, **options):
    cut = RandPatchd(SIZE, SPACING, foreground=1, **options).set_random_state(0)
    return [cut(case) for _ in range(count)]


@pytest.mark.parametrize("options", [{}, {"slab": 1}, {"warp": 0.05, "tilt_degrees": 10}])
def test_a_patchs_label_stays_on_its_image(case, options):
    for patch in patches(case | {"image": (case["label"] == 1).astype(np.float32)}, **options):
        assert patch["image"].shape == (1, *SIZE)
        assert ((patch["image"] > 0.5) != (patch["label"] == 1)).sum() <= 0.02 * (patch["label"] == 1).sum()


def test_a_slab_repeats_its_end_slices_as_a_thin_scan_is_padded(case):
    for patch in patches(case, slab=1):
        assert torch.equal(patch["image"][:, 0], patch["image"][:, 1])
        assert torch.equal(patch["label"][:, -1], patch["label"][:, -2])


def test_patches_beyond_the_labels_hold_none(case):
    label = case["label"].copy()
    label[:, :10] = label[:, 30:] = 0
    found = patches(case | {"label": label, "landmarks": np.argwhere(label[0])}, beyond=1)
    assert all(patch["image"].any() and not patch["label"].any() for patch in found)


@pytest.mark.parametrize(
    "change",
    [
        abdomen.RandContrastPhased(1, (-125, 275)),
        abdomen.RandLesionsd(1, [1], SPACING, (0.3, 0.5)),
        abdomen.RandFattyd(1, 1, FAT),
        abdomen.RandOrganSignald(1, [2, 3]),
        abdomen.RandBoweld(1, SPACING, (0.3, 0.5), 0.6),
        abdomen.RandMassd(1, SPACING, (0.3, 1)),
    ],
    ids=lambda change: type(change).__name__,
)
def test_a_change_of_appearance_keeps_the_label_the_range_and_its_input(case, change):
    change.set_random_state(0)
    differences = []
    for patch in patches(case):
        before = patch["image"].clone()
        changed = change(patch)
        assert torch.equal(patch["image"], before) and torch.equal(changed["label"], patch["label"])
        assert -0.2 < changed["image"].min() <= changed["image"].max() <= 1.001
        differences.append((changed["image"] - before).abs().max())
    assert max(differences) > 0.1


@pytest.mark.parametrize("fat_is_bright", [False, True])
def test_a_removed_organ_loses_its_label_and_its_look(case, fat_is_bright):
    remove = anatomy.RandRemovald(1, [[2]]).set_random_state(0)
    with_kidney = [patch for patch in patches(case, 16) if (patch["label"] == 2).sum() > 300]
    assert with_kidney
    for patch in with_kidney:
        patch["image"] = 1 - patch["image"] if fat_is_bright else patch["image"]
        kidney, changed = patch["label"] == 2, remove(patch)
        assert torch.equal(changed["label"], patch["label"] * ~kidney)
        assert abs(changed["image"][kidney].median() - patch["image"][kidney].median()) > 0.2


def test_only_a_part_of_the_liver_is_removed_and_on_the_left(case):
    remove = anatomy.RandRemovald(1, [], liver=1).set_random_state(0)
    patch = max(patches(case), key=lambda patch: (patch["label"] == 1).sum())
    before, after = (torch.nonzero(sample["label"] == 1)[:, 3].float() for sample in (patch, remove(patch)))
    assert 0.6 < len(after) / len(before) < 0.95
    assert after.mean() < before.mean()


@pytest.mark.parametrize(("extra", "sinus"), [(True, 2), (False, 0)])
def test_the_sinus_is_closed_only_in_extra_cases(extra, sinus):
    label = torch.zeros(1, 2, 30, 30, dtype=torch.uint8)
    label[..., 8:20, 8:20], label[..., 13:16, 12:20] = 2, 0
    closed = anatomy.CloseKidneysd([2, 3], SPACING)({"label": label, "extra": extra})["label"]
    assert closed[..., 13:16, 12:20].unique().tolist() == [sinus]
    assert not closed[..., 20:].any()
