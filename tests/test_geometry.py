"""Properties of resampling, tiling and postprocessing, on arrays whose right answer is known."""

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from voxel_orders import ORDERS, reordered

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.imaging.resampling import linear_weights, resample
from sgunet_plugin.imaging.volume import Grid, Volume
from sgunet_plugin.inference.doubts import unsure_labels
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.placement import Placement
from sgunet_plugin.inference.postprocessing import drop_pieces, paint
from sgunet_plugin.inference.spec import Label, Tiling
from sgunet_plugin.inference.tiling import predict_margins
from sgunet_plugin.threads import LIMIT_VARIABLES, default_threads

shapes = st.tuples(*[st.integers(18, 40)] * 3)
spacings = st.tuples(*[st.floats(1.5, 3)] * 3)


@given(shapes, spacings, spacings, st.sampled_from(ORDERS), st.tuples(*[st.floats(-50, 50)] * 3), st.booleans())
def test_a_ramp_in_patient_space_is_straight_for_the_model_and_returns_unmoved(shape, own, target, order, turn, uneven):
    affine = phantom_grid(shape, own).affine
    affine[:3] = Rotation.from_euler("xyz", turn, degrees=True).as_matrix() @ affine[:3]
    scan = reordered(Volume(np.zeros(shape), Grid(shape, affine)), order)
    last = scan.grid.shape[0] - 1
    grid = Grid(scan.grid.shape, scan.grid.affine, last * np.linspace(0, 1, last + 1) ** 1.1 if uneven else None)
    index = np.stack(np.meshgrid(*map(grid.positions, range(3)), indexing="ij"), -1)
    rightwards = (index @ grid.affine[0, :3] + grid.affine[0, 3]).astype(np.float32)
    placement = Placement(grid, "SPL", target)

    image = placement.to_model(rightwards.__getitem__, 0, threads=2)
    middle = image[tuple(slice(n // 2 - 1, n // 2 + 2) for n in image.shape)]
    slope = [np.diff(middle, axis=axis).mean() / target[axis] for axis in range(3)]
    np.testing.assert_allclose(slope, [0, 0, -1], atol=0.2)

    scores, weights = placement.to_scan(image[None], (1, 1, 1))
    inner = (slice(6, -6),) * 3
    np.testing.assert_allclose(resample(scores[0], weights)[inner], rightwards[inner], atol=0.3)


def test_reducing_averages_noise_instead_of_picking_it():
    weights = linear_weights(np.arange(50) * 4 + 1.5, 200, smooth=True)
    np.testing.assert_allclose(weights.sum(1), 1, atol=1e-6)
    assert weights.any(axis=0).all()


@given(st.tuples(*[st.integers(1, 50)] * 3), st.sampled_from([1, 2]))
def test_tiles_put_every_score_where_it_belongs(phantom_model, shape, stride):
    tiling = Tiling(size=(8, 16, 24), step=(6, 9.5, 18), divisor=(4, 8, 8), stride=(1, stride, stride))
    spec = msgspec.structs.replace(Model(phantom_model).spec, tiling=tiling, labels=(Label(value=1, name="a"),))
    image = np.random.default_rng(0).random((1, *shape), np.float32)

    def network(tile):
        assert not np.mod(tile.shape[2:], tiling.divisor).any()
        coarse = tile[..., ::stride, ::stride]
        return np.concatenate([coarse, 3 * coarse], axis=1)

    np.testing.assert_allclose(predict_margins(image, spec, network), 2 * image[..., ::stride, ::stride], atol=1e-5)


@given(st.tuples(*[st.integers(0, 9)] * 4))
def test_air_around_the_body_is_background_and_never_reaches_the_network(phantom_model, air):
    tiling = Tiling(size=(4, 64, 64), step=(3, 48, 48), divisor=(4, 2, 2), stride=(1, 2, 2))
    spec = msgspec.structs.replace(Model(phantom_model).spec, tiling=tiling, labels=(Label(value=1, name="a"),))
    body = np.random.default_rng(0).uniform(0.5, 1, (1, 4, 11, 14)).astype(np.float32)
    image = np.pad(body, [(0, 0), (0, 0), air[:2], air[2:]])

    def network(tile):
        assert tile.shape[3] <= 18 and tile.shape[4] <= 20
        return np.concatenate([np.full_like(tile, 0.25), tile], axis=1)[..., ::2, ::2]

    assert np.array_equal(predict_margins(image, spec, network) > 0, image[..., ::2, ::2] > 0)


@given(st.integers(0, 999))
def test_painting_in_boxes_equals_the_argmax_of_everything_upsampled(seed):
    margins = np.random.default_rng(seed).normal(-1.5, 1, (3, 5, 6, 7)).astype(np.float32)
    weights = [linear_weights(np.linspace(n - 1, 0, 3 * n + 1), n) for n in margins.shape[1:]]
    fine = np.stack([resample(margin, weights) for margin in margins])
    expected = np.array([0, 2, 7, 300])[np.concatenate([np.zeros_like(fine[:1]), fine]).argmax(0)]
    assert np.array_equal(paint(margins, weights, [2, 7, 300]), expected)


def pieces_left(label, *boxes):
    margins = np.full((1, 20, 20, 20), -5, np.float32)
    for box in boxes:
        margins[0][box] = 5
    drop_pieces(margins, [label], voxel_ml=1)
    return [bool((margins[0][box] > 0).all()) for box in boxes]


def test_piece_rules_drop_specks_but_not_half_an_organ_or_what_the_edge_cuts():
    organ = Label(value=1, name="organ", min_share=0.25, min_ml=30)
    big, half, speck = np.s_[1:7, 1:7, 1:7], np.s_[10:15, 1:7, 1:6], np.s_[10:12, 15:17, 15:17]
    assert pieces_left(organ, big, half, speck) == [True, True, False]
    assert pieces_left(Label(value=1, name="tumours"), big, half, speck) == [True, True, True]
    assert pieces_left(organ, speck) == [False]
    assert pieces_left(organ, np.s_[:2, 15:17, 15:17]) == [True]
    assert pieces_left(organ, np.s_[:6, 1:7, 1:7], np.s_[:2, 12:15, 12:15]) == [True, True]


@pytest.mark.parametrize("start", [0, 5], ids=["cut by the edge", "inside"])
def test_an_organ_that_the_network_is_nowhere_sure_of_is_dropped(start):
    for min_ml, kept in ((30, False), (0, True)):
        margins = np.full((1, 20, 20, 20), -5, np.float32)
        margins[0, start : start + 6, 4:12, 4:12] = 1
        drop_pieces(margins, [Label(value=1, name="organ", min_share=0.25, min_ml=min_ml)], voxel_ml=1)
        assert (margins > 0).any() == kept


def test_an_organ_is_unsure_if_too_much_of_it_barely_wins_unless_it_is_a_tip():
    margins = np.full((4, 10, 10, 10), -5, np.float32)
    margins[:, :5] = 1
    margins[0, :4], margins[1, :3] = 5, 5
    rules = {"sure": (0.8, 100), "unsure": (0.8, 100), "tip": (0.8, 600), "unruled": (0, 0)}
    labels = [Label(1, name, min_ml=min_ml, min_sure=min_sure) for name, (min_sure, min_ml) in rules.items()]
    assert list(unsure_labels(margins, labels, voxel_ml=1, quality={})) == ["unsure"]


def test_a_labels_bias_moves_its_outline(phantom_model):
    model, scan = Model(phantom_model), make_phantom(5)[0]
    plain = np.bincount(model.run([scan]).mask.voxels.ravel())
    liver, *others = model.spec.labels
    model.spec = msgspec.structs.replace(model.spec, labels=(msgspec.structs.replace(liver, bias=2.0), *others))
    assert 1.01 * plain[1] < np.count_nonzero(model.run([scan]).mask.voxels == 1) < 1.5 * plain[1]


@pytest.mark.parametrize(
    ("files", "variables"),
    [
        ({"cpu.max": "50000 100000\n"}, {}),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, {}),
        ({"cpu.max": "max 100000\n"}, {"SLURM_CPUS_PER_TASK": "1"}),
    ],
)
def test_default_threads_respect_containers_and_schedulers(tmp_path, monkeypatch, files, variables):
    for name in LIMIT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    if default_threads(tmp_path) == 1:
        pytest.skip("there is only one core to begin with")
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert default_threads(tmp_path) == 1
