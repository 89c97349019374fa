"""Finding the organs first, and how the body lies. A rule on the phantom's values stands in for the small network."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from voxel_orders import ORDERS, reordered

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.findings import Code
from sgunet_plugin.imaging.geometry import on_grid
from sgunet_plugin.imaging.volume import Grid
from sgunet_plugin.inference.first_pass import FirstPass
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.quality import Evidence, expected_dice
from sgunet_plugin.inference.spec import Label, Quality, Tiling
from sgunet_plugin.training.calibration import Observation, calibrate

SCAN, TRUTH = make_phantom(5, phantom_grid((110, 61, 72), (5.5, 4.0, 4.4)))


@pytest.fixture(scope="module")
def plain(phantom_model):
    return Model(phantom_model).segmenter


def with_first_pass(segmenter, reversal=(-5, -5, -5), organs_hu=(80, 220)):
    spec = msgspec.structs.replace(
        segmenter.spec,
        labels=(Label(1, "organs"),),
        pose=True,
        spacing=(6, 8, 8),
        tiling=Tiling((64, 128, 128), (64, 128, 128), (1, 1, 1)),
    )
    low, high = spec.channels[0].window

    def logits(tile):
        from scipy.ndimage import binary_opening

        hounsfield = tile[0, 0] * (high - low) + low
        organs = binary_opening((hounsfield > organs_hu[0]) & (hounsfield < organs_hu[1]), np.ones((2, 2, 2)))
        width = np.count_nonzero((hounsfield > -50).any(axis=(0, 1))) * 8 / 252  # of the phantom's muscle
        constant = [np.full(organs.shape, value) for value in (*reversal, np.log(width))]
        return np.stack([0 * hounsfield, 10 * organs - 5, *constant], dtype=np.float32)[None]

    return replace(segmenter, first_pass=FirstPass(spec, logits))


def worst_dice(mask, truth=TRUTH):
    pairs = [(mask.voxels == value, truth.voxels == value) for value in truth.names]
    return min(2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs)


def test_the_network_runs_only_around_the_organs_and_finds_them_as_well(plain):
    boxed = with_first_pass(plain)
    assert boxed.prepare([SCAN])[0].size < 0.4 * plain.prepare([SCAN])[0].size
    result = boxed.run([SCAN])
    assert result.findings == () and result.mask.grid is SCAN.grid
    assert worst_dice(result.mask) > worst_dice(plain.run([SCAN]).mask) - 0.03 > 0.75
    liver = result.probabilities("liver").voxels
    assert np.mean((liver > 0.5) == (result.mask.voxels == 1)) > 0.999 and not liver[0].any()


@given(st.sampled_from(ORDERS))
def test_the_voxel_order_changes_nothing(plain, order):
    boxed = with_first_pass(plain)
    turned = on_grid(boxed.run([reordered(SCAN, order)]).mask, SCAN.grid)
    assert worst_dice(turned, boxed.run([SCAN]).mask) > 0.999


@given(st.tuples(*[st.builds(slice, st.integers(0, 3), st.integers(9, 12), st.integers(1, 4))] * 3))
def test_a_part_of_a_grid_keeps_each_voxel_in_its_place(index):
    grid = Grid((12, 12, 12), SCAN.grid.affine, np.sort([0, *np.random.default_rng(0).uniform(0, 11, 10), 11]))

    def places(grid):
        return np.stack(np.meshgrid(*map(grid.positions, range(3)), [1], indexing="ij"), -1) @ grid.affine.T

    np.testing.assert_allclose(places(grid.part(index)), places(grid)[index], atol=1e-9)


@pytest.mark.parametrize(
    ("pose", "reversal", "code"),
    [
        ((-1, 1, 1), (-5, -5, 5), Code.MIRRORED),
        ((-1, -1, 1), (-5, 5, 5), Code.WRONG_ORIENTATION),
        ((0.5, 0.5, 0.5), (-5, -5, -5), Code.SMALL_BODY),
    ],
)
def test_a_body_that_lies_otherwise_gets_its_organs_and_a_finding(plain, pose, reversal, code):
    scan = replace(SCAN, grid=SCAN.grid.scaled(pose))
    result = with_first_pass(plain, reversal).run([scan])
    assert worst_dice(result.mask) > 0.75 > worst_dice(plain.run([scan]).mask)
    assert [finding.code for finding in result.findings] == [code]


def test_a_right_header_is_not_overruled_by_a_mistaken_first_pass(plain):
    result = with_first_pass(plain, reversal=(-5, 5, 5)).run([SCAN])
    assert worst_dice(result.mask) > 0.75 and result.findings == ()


def test_where_the_first_pass_sees_nothing_nothing_is_found(plain):
    result = with_first_pass(plain, organs_hu=(900, 1000)).run([SCAN])
    assert not result.mask.voxels.any() and [finding.code for finding in result.findings] == [Code.NOTHING_FOUND]


def test_an_organ_that_the_box_cuts_gets_a_finding(plain):
    (finding,) = with_first_pass(plain, organs_hu=(145, 220)).run([SCAN]).findings  # only the kidneys
    assert finding.code == Code.LOW_QUALITY and "liver" in finding.organs and "left_kidney" not in finding.organs


def test_calibration_finds_how_evidence_foretells_dice_despite_a_failure():
    random = np.random.default_rng(0)
    seen = [
        (organ, offset, Evidence(*random.uniform(0, 0.1, 2)))
        for organ, offset in (("a", 0), ("b", 0.1))
        for _ in range(20)
    ]
    observations = [Observation("", organ, e, 1 - offset - 2 * e.doubt) for organ, offset, e in seen]
    fitted = calibrate(
        [*observations, Observation("", "a", Evidence(0, 0), 0), Observation("", "rare", Evidence(0, 0), 1)]
    )
    assert fitted.keys() == {"a", "b"}
    assert expected_dice(Label(1, "b", quality=fitted["b"]), Evidence(0.2, 0.3)) == pytest.approx(0.5, abs=0.02)


def test_a_low_expected_dice_is_a_finding(plain):
    labels = tuple(msgspec.structs.replace(x, quality=Quality(0, 2, 0, lowest=x.value == 4)) for x in plain.spec.labels)
    segmenter = replace(plain, spec=msgspec.structs.replace(plain.spec, labels=labels))
    clean, noisy = (segmenter.run([make_phantom(5, noise_hu=noise)[0]]) for noise in (12, 150))
    assert [(finding.code, finding.organs) for finding in clean.findings] == [(Code.LOW_QUALITY, ("spleen",))]
    assert 0 < noisy.quality[1] < clean.quality[1] < 1


def test_an_organ_that_its_rule_drops_is_uncertain_and_not_absent(plain):
    labels = tuple(msgspec.structs.replace(x, min_ml=500 * (x.value == 2)) for x in plain.spec.labels)
    result = replace(plain, spec=msgspec.structs.replace(plain.spec, labels=labels)).run([SCAN])
    assert [organ.status for organ in result.organs] == ["found", "uncertain", "found", "found"]
