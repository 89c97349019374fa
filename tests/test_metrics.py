import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from scipy.spatial.distance import cdist
from voxel_orders import ORDERS, reordered

from sgunet_plugin.datasets.phantoms import NAMES, make_phantom, phantom_grid
from sgunet_plugin.errors import InputError
from sgunet_plugin.evaluation.metrics import DISTANCES, METRICS, score_case
from sgunet_plugin.evaluation.report import build_report, format_table
from sgunet_plugin.imaging.volume import Grid, Volume

GRID = phantom_grid((10, 12, 14), (3.0, 2.0, 1.0))
SAME = {label: label for label in NAMES}
PERFECT = dict.fromkeys(METRICS, 0) | {"dice": 1, "jaccard": 1}


def block(region=None, grid=GRID):
    voxels = np.zeros(grid.shape, np.uint8)
    if region is not None:
        voxels[region] = 1
    return Volume(voxels, grid)


def score(prediction, reference, **options):
    return score_case(prediction, reference, {1: 1}, **options)[1]


def test_a_face_cut_by_the_scans_edge_is_not_surface():
    # Each slab's only surface is one plane, and the two planes lie two 3 mm slices apart.
    expected = {"dice": 0.8, "jaccard": 4 / 6, "ravd_percent": 50} | dict.fromkeys(DISTANCES, 6)
    assert score(block(np.s_[:6]), block(np.s_[:4])) == pytest.approx(expected)


@given(seed=st.integers(0, 10_000), uneven=st.booleans())
def test_distances_equal_brute_force_on_sheared_and_uneven_grids(seed, uneven):
    random = np.random.default_rng(seed)
    affine = GRID.affine.copy()
    affine[:3] += random.uniform(-0.3, 0.3, (3, 4))
    positions = np.arange(10.0) + uneven * np.r_[0, random.uniform(-0.4, 0.4, 8), 0]
    grid = Grid(GRID.shape, affine, positions if uneven else None)
    masks = [block(tuple(slice(random.integers(3), random.integers(5, n + 1)) for n in grid.shape), grid) for _ in "ab"]
    surfaces = []
    for mask in masks:
        mask.voxels[random.random(grid.shape) < 0.1] = 2
        organ = mask.voxels == 1
        k, j, i = np.nonzero(organ ^ ndimage.binary_erosion(organ, border_value=1))
        surfaces.append(np.c_[positions[k], j, i] @ affine[:3, :3].T)
    between = cdist(*surfaces)
    distances = np.r_[between.min(axis=0), between.min(axis=1)]
    scores = score(*masks)
    expected = [distances.mean(), distances.max(), np.sqrt(np.mean(distances**2))]
    assert [scores[metric] for metric in DISTANCES] == pytest.approx(expected)


@pytest.mark.parametrize("by_slice", [False, True])
def test_voxel_order_changes_nothing(by_slice):
    prediction, reference = make_phantom(0)[1], make_phantom(1)[1]
    expected = score(prediction, reference, by_slice=by_slice)
    assert 0.5 < expected["dice"] < 0.99
    for one, other in zip(ORDERS, ORDERS[7:] + ORDERS[:7], strict=True):
        found = score(reordered(prediction, one), reordered(reference, other), by_slice=by_slice)
        assert found == pytest.approx(expected)


def test_uneven_slices_count_by_their_thickness_in_either_direction():
    positions = np.array([0, 0.5, 1, 2.5, 4])
    grid = replace(phantom_grid((5, 4, 4)), slice_positions=positions)
    thin, both = block(np.s_[1:2], grid), block(np.s_[1:3], grid)
    assert score(thin, both)["jaccard"] == pytest.approx(0.5 / 1.5)
    flipped = reordered(thin, ((0, 1, 2), (-1, 1, 1)))
    flipped = replace(flipped, grid=replace(flipped.grid, slice_positions=4 - positions[::-1]))
    assert score(flipped, both) == pytest.approx(score(thin, both))
    with pytest.raises(InputError, match="different gaps"):
        score(block(np.s_[1:2], phantom_grid((5, 4, 4))), both)


def test_rounding_is_accepted_but_another_grid_is_refused():
    def moved(mm):
        return block(np.s_[2:5], Grid(GRID.shape, GRID.affine + np.outer([1, 0, 0, 0], [0, 0, 0, mm])))

    assert score(moved(1e-4), moved(0)) == PERFECT
    with pytest.raises(InputError, match="up to 5 mm apart"):
        score(moved(5), moved(0))
    with pytest.raises(InputError, match="72×60×30 voxels against 14×12×10"):
        score(make_phantom()[1], moved(0))


@pytest.mark.parametrize("by_slice", [False, True])
def test_empty_and_full_masks(by_slice):
    organ, empty, full = block(np.s_[2:5, 3:6, 4:8]), block(), block(...)
    worst = {"dice": 0, "jaccard": 0} | dict.fromkeys(DISTANCES, np.linalg.norm([30, 24, 14]))
    assert score(empty, organ, by_slice=by_slice) == pytest.approx(worst | {"ravd_percent": 100})
    assert score(organ, empty, by_slice=by_slice) == pytest.approx(worst | {"ravd_percent": None})
    assert score(empty, empty, by_slice=by_slice) == dict.fromkeys(METRICS)
    assert score(full, full, by_slice=by_slice) == PERFECT
    assert score(full, organ, by_slice=by_slice)["assd_mm"] == pytest.approx(worst["assd_mm"])


def test_by_slice_gives_each_slice_one_vote():
    prediction, reference = block(np.s_[2:5, :4]), block(np.s_[2:6, :4])
    prediction.voxels[4, :8] = 1  # two slices are right, one is 8 mm too wide and one is missed
    scores = score(prediction, reference, by_slice=True)
    assert scores["dice"] == pytest.approx((1 + 1 + 2 / 3 + 0) / 4)
    assert scores["ravd_percent"] == pytest.approx((0 + 0 + 100 + 100) / 4)
    assert scores["mssd_mm"] == pytest.approx((0 + 0 + 8) / 3)


def test_the_mean_counts_failures_and_not_absences():
    organ, empty = block(np.s_[2:5, 3:6, 4:8]), block()
    masks = {"right": (organ, organ), "lost": (empty, organ), "extra": (organ, empty), "none": (empty, empty)}
    report = build_report({case: score_case(*pair, {1: 1, 2: 2}) for case, pair in masks.items()})
    assert json.loads(json.dumps(report, allow_nan=False)) == report
    assert report["mean"]["1"]["dice"] == pytest.approx(1 / 3)
    assert report["mean"]["1"]["assd_mm"] == pytest.approx(2 / 3 * np.linalg.norm(GRID.extent))
    assert report["mean"]["2"] == dict.fromkeys(METRICS)
    lines = format_table(report, {1: "liver\n\x1b"}).splitlines()
    assert lines[1].split() == ["right", "1", "liver", "1.0000", "1.0000", "0.000", "0.00", "0.000", "0.000"]
    notes = {3: "missed", 5: "not in the reference", 7: "in neither mask", -2: "3 of 4 cases, 2 with no overlap"}
    assert all(lines[row].endswith(note) for row, note in notes.items())


def monai_scores(prediction, reference, label):
    import torch
    from monai import metrics

    one, other = (torch.from_numpy(mask.voxels == label)[None, None] for mask in (prediction, reference))
    options = {"include_background": True, "spacing": reference.grid.spacing.tolist()}
    return {
        "dice": metrics.compute_dice(one, other).item(),
        "jaccard": metrics.compute_iou(one, other).item(),
        "assd_mm": metrics.compute_average_surface_distance(one, other, symmetric=True, **options).item(),
        "mssd_mm": metrics.compute_hausdorff_distance(one, other, **options).item(),
    }


def test_agrees_with_monai_away_from_the_edge():
    prediction, reference = make_phantom(2)[1], make_phantom(3)[1]
    for label, scores in score_case(prediction, reference, SAME).items():
        expected = monai_scores(prediction, reference, label)
        assert {metric: scores[metric] for metric in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.full
def test_reproduces_the_chaos_organisers_answer(as_published):
    grid = phantom_grid((78, 512, 512), (2.0, 0.7265625, 0.7265625))  # as the DICOM headers state

    def stack(name):
        paths = sorted((as_published / "CHAOS/Train_Sets/CT/3" / name).glob("*.png"))
        return Volume(np.stack([np.array(Image.open(path).convert("L")) > 0 for path in paths]).astype(np.uint8), grid)

    scores = score(stack("Segmentation"), stack("Ground"))
    found = [round(scores[metric], 3) for metric in ("dice", "ravd_percent", "assd_mm", "mssd_mm")]
    assert found == [0.978, 0.665, 0.734, 14]
