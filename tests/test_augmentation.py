"""Random patches and the anatomy that training simulates."""

from typing import get_args

import numpy as np
import pytest
import torch

from sgunet_plugin.datasets.phantoms import NAMES, make_phantom, phantom_grid
from sgunet_plugin.inference.spec import Channel, Label, ModelSpec, Tiling
from sgunet_plugin.training import augmentation as changes
from sgunet_plugin.training.augmentation.change import Patches
from sgunet_plugin.training.augmentation.cutting import Cutting, sample
from sgunet_plugin.training.case_cache import CachedCase

SPACING, SIZE = (6, 4, 4), (16, 64, 64)
KIDNEYS = ("right_kidney", "left_kidney")
SPEC = ModelSpec(
    modality="CT",
    channels=(Channel("CT", "hounsfield", (-125, 275)),),
    labels=tuple(Label(*label) for label in NAMES.items()),
    orientation="SPL",
    spacing=SPACING,
    width_mm=(300, 300),
    tiling=Tiling(SIZE, SIZE, SIZE),
)
APPEARANCES = [
    changes.ContrastPhase(prob=1, arteries=("spleen",), veins=("liver",)),
    changes.OralContrast(prob=1, organs=("spleen",)),
    changes.OrganSignal(prob=1, alike=KIDNEYS),
    changes.PaintedContrast(prob=1, alike=KIDNEYS),
    changes.FattyOrgan(prob=1, organ="liver"),
    changes.Lesions(prob=1, organs=("liver",), levels=(0.2, 0.4)),
    changes.Mass(prob=1, levels=(0.6, 1)),
    *(kind(prob=1) for kind in (changes.Clipping, changes.Noise, changes.Resolution, changes.Shading)),
    changes.ToneCurve(prob=1, strength=0.3),
]


@pytest.fixture(scope="module")
def case():
    scan, mask = make_phantom(3, phantom_grid((40, 72, 88), SPACING))
    image = np.clip((scan.values() + 125) / 400, 0, 1)
    return CachedCase(image[None], mask.voxels[None], np.argwhere(mask.voxels), np.ones(4, bool))


def blocks(case, count=8, **options):
    random = np.random.default_rng(0)
    return [Cutting(foreground=1, **options).block(case, SIZE, SPACING, random) for _ in range(count)]


def patches(case, count=8, **options):
    return sample(blocks(case, count, **options), SIZE, torch.device("cpu"))


def changed(change, image, label):
    batch = Patches(image, label, SPEC, np.random.default_rng(0), torch.Generator())
    change.apply(batch)
    return batch.image, batch.label


@pytest.mark.parametrize(
    "options", [{}, {"slab": 1}, {"strip": 1}, {"warp": 0.05, "tilt_degrees": 10}, {"reversed": 1}]
)
def test_a_patchs_label_stays_on_its_image(case, options):
    images, labels = patches(case._replace(image=(case.label == 1).astype(np.float32)), **options)
    assert images.shape == (8, 1, *SIZE)
    assert ((images > 0.5) != (labels == 1)).sum() <= 0.02 * (labels == 1).sum()


def test_a_patchs_pose_says_how_it_was_reversed_and_shrunk(case):
    still = {"degrees": 0, "tilt_degrees": 0, "warp": 0, "scale": 0, "reversed": 1, "children": 0.5}
    for axis, ramp in enumerate(np.indices(case.label.shape[1:], np.float32)):
        cut = blocks(case._replace(image=1 + ramp[None]), **still)
        for block, (image,) in zip(cut, sample(cut, SIZE, torch.device("cpu"))[0], strict=True):
            middle = [slice(side // 2 - 4, side // 2 + 4) for side in SIZE]
            slope = image[tuple(middle)].diff(dim=axis).mean().item()
            assert slope == pytest.approx((1 - 2 * block.pose[axis]) / np.exp(block.pose[3]), abs=0.15)


def test_a_slab_repeats_its_end_slices_as_a_thin_scan_is_padded(case):
    images, labels = patches(case, slab=1)
    assert torch.equal(images[:, :, 0], images[:, :, 1]) and torch.equal(labels[:, :, -1], labels[:, :, -2])


def test_patches_beyond_the_labels_hold_none(case):
    label = case.label.copy()
    label[:, :10] = label[:, 30:] = 0
    images, labels = patches(case._replace(label=label, landmarks=np.argwhere(label[0])), beyond=1)
    assert images.flatten(1).any(1).all() and not labels.any()


@pytest.mark.parametrize("change", APPEARANCES, ids=lambda change: type(change).__name__)
def test_a_change_of_appearance_keeps_the_label_the_range_and_its_input(case, change):
    image, label = patches(case, 1)
    images, labels = image.repeat(12, 1, 1, 1, 1), label.repeat(12, 1, 1, 1, 1)
    after, same = changed(change, images, labels)
    assert torch.equal(images[3], image[0]) and torch.equal(same, labels)
    assert 0 <= after.min() <= after.max() <= 1.001
    assert (after - images).abs().max() > 0.1
    assert len(after.flatten(1).unique(dim=0)) > 3  # each patch has its own luck


def test_every_change_is_tested_and_none_waits_for_its_device(case):
    """A tensor on the meta device has no values, so reading one on the host would fail."""
    every = [*APPEARANCES, changes.Removal(prob=1, organs=(KIDNEYS,), liver="liver")]
    every.append(changes.ClosedKidneys(prob=1, organs=KIDNEYS))
    assert set(map(type, every)) == set(get_args(changes.AnyChange))
    for change in every:
        image, label = changed(change, *sample(blocks(case, 2), SIZE, torch.device("meta")))
        assert image.is_meta and image.shape == label.shape == (2, 1, *SIZE)


@pytest.mark.parametrize("fat_is_bright", [False, True])
def test_a_removed_organ_loses_its_label_and_its_look(case, fat_is_bright):
    images, labels = patches(case, 16)
    images = 1 - images if fat_is_bright else images
    after, left = changed(changes.Removal(prob=1, organs=(("right_kidney",),)), images, labels)
    assert torch.equal(left, labels * (labels != 2))
    with_kidney = [row for row in range(16) if (labels[row] == 2).sum() > 300]
    assert with_kidney
    for row in with_kidney:
        assert abs(after[row][labels[row] == 2].median() - images[row][labels[row] == 2].median()) > 0.2


def test_only_a_part_of_the_liver_is_removed_and_on_the_left(case):
    images, labels = patches(case)
    left = changed(changes.Removal(prob=1, liver="liver"), images, labels)[1]
    row = (labels == 1).flatten(1).sum(1).argmax()
    before, after = (torch.nonzero(label[row] == 1)[:, 3].float() for label in (labels, left))
    assert 0.6 < len(after) / len(before) < 0.95
    assert after.mean() < before.mean()


def test_a_kidney_is_closed_over_its_sinus():
    label = torch.zeros(1, 1, 2, 30, 30, dtype=torch.uint8)
    label[..., 8:20, 8:20], label[..., 13:16, 12:20] = 2, 0
    closed = changed(changes.ClosedKidneys(prob=1, organs=KIDNEYS), label.float(), label)[1]
    assert closed[..., 13:16, 12:20].unique().tolist() == [2]
    assert not closed[..., 20:].any()
