import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from scipy.spatial.transform import Rotation
from voxel_orders import ORDERS, reordered

from sgunet_plugin.datasets.phantoms import NAMES, make_phantom, phantom_grid
from sgunet_plugin.imaging.organs import colour
from sgunet_plugin.imaging.volume import Grid, Volume
from sgunet_plugin.reports.preview import BORDER, FONT_SIZE, LEGEND_CELL, PANEL_PIXELS, TEXT, draw_preview

SCAN, MASK = make_phantom()
LEGEND_HEIGHT = LEGEND_CELL[1] + BORDER // 2
GRID = phantom_grid((60, 90, 120), (4.0, 3.0, 3.0))  # 360 mm wide, so that a pixel is a millimetre


def panels(picture):
    return np.split(np.asarray(picture)[:-LEGEND_HEIGHT], 3, axis=1)


def outline(panel, label):
    """The outline's pixels as (right, down) from the panel's centre."""
    return np.argwhere((panel == colour(NAMES[label], label)).all(axis=2))[:, ::-1] - np.array(panel.shape[1::-1]) / 2


def ball(grid, centre, radius):
    index = np.stack(np.meshgrid(*map(grid.positions, range(3)), indexing="ij"), axis=-1)
    inside = np.linalg.norm(index @ grid.affine[:3, :3].T + grid.affine[:3, 3] - centre, axis=-1) < radius
    return Volume(inside.astype(np.int16) * 1200 - 1000, grid), Volume(inside.astype(np.uint8), grid, names=NAMES)


@given(st.sampled_from(ORDERS))
def test_orientation_is_radiological_in_any_voxel_order(order):
    scan, mask = ball(GRID, (90, 50, 30), 30)  # right, anterior and superior
    picture = draw_preview(reordered(scan, order), reordered(mask, order))
    for panel, expected in zip(panels(picture), [(-90, -50), (-90, -30), (-50, -30)], strict=True):
        assert outline(panel, 1).mean(axis=0) == pytest.approx(expected, abs=2)


def test_side_letters():
    axial, coronal, sagittal = panels(draw_preview(*ball(GRID, (0, 0, 0), 30)))
    for panel, size, letters in (
        (axial, (360, 270), "RLAP"),
        (coronal, (360, 240), "RLSI"),
        (sagittal, (270, 240), "APSI"),
    ):
        dx, dy = ((length + BORDER) // 2 for length in size)
        for letter, (x, y) in zip(letters, [(-dx, 0), (dx, 0), (0, -dy), (0, dy)], strict=True):
            expected = Image.new("RGB", (20, 20))
            ImageDraw.Draw(expected).text((10, 10), letter, TEXT, ImageFont.load_default(FONT_SIZE), "mm")
            x, y = x + panel.shape[1] // 2, y + panel.shape[0] // 2
            assert np.array_equal(panel[y - 10 : y + 10, x - 10 : x + 10], expected)


def turned(matrix):
    affine = GRID.affine.copy()
    affine[:3] = matrix @ affine[:3]
    return Grid(GRID.shape, affine)


@pytest.mark.parametrize(
    "grid",
    [
        GRID,
        turned(Rotation.from_euler("xz", (30, 83), degrees=True).as_matrix()),
        turned(np.array([[1, 0, 0], [0, 1, 0], [0, 0.6, 1]])),
        replace(GRID, slice_positions=np.interp(np.arange(60), [0, 8, 51, 59], [0, 17, 42, 59])),
    ],
    ids=["axial", "oblique", "tilted", "uneven"],
)
def test_a_ball_is_round_outlined_and_the_same_size_in_every_panel(grid):
    three = panels(draw_preview(*ball(grid, (20, -10, 0), 45)))
    diameter = np.ptp(outline(three[0], 1)[:, 0])
    assert diameter > PANEL_PIXELS / 8
    for panel in three:
        ring = outline(panel, 1)
        assert np.ptp(ring, axis=0) == pytest.approx([diameter] * 2, rel=0.07)
        x, y = (ring.mean(axis=0) + np.array(panel.shape[1::-1]) / 2).astype(int)
        assert panel[y, x].tolist() == [229] * 3  # 200 HU in the soft-tissue window


def test_the_planes_show_every_organ_of_the_phantom():
    three = panels(draw_preview(SCAN, MASK))
    assert all(any(len(outline(panel, label)) for panel in three) for label in NAMES)


def test_a_long_scan_is_cropped_around_its_organs():
    for panel in panels(draw_preview(*ball(phantom_grid((300, 40, 60), (6, 6, 6)), (0, 0, 600), 48))):
        assert np.ptp(outline(panel, 1), axis=0) == pytest.approx([96, 96], abs=7)


def test_mr_is_windowed_by_its_own_values():
    mr = replace(SCAN, voxels=(SCAN.voxels + 1100).astype(">u2"))
    picture = np.asarray(draw_preview(mr, MASK), int)
    assert abs(picture - np.asarray(draw_preview(replace(mr, slope=1e-4, modality="MR"), MASK))).max() <= 1
    assert 100 < np.median(panels(picture)[0][100:-100, 100:-100]) < 250


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fill", [np.nan, -np.inf, 0, None])
def test_an_empty_mask_and_a_blank_scan(fill):
    scan = SCAN if fill is None else replace(SCAN, voxels=np.full(SCAN.grid.shape, fill, np.float32))
    picture = draw_preview(scan, replace(MASK, voxels=np.zeros_like(MASK.voxels)))
    assert all(np.ptp(panel, axis=2).max() == 0 for panel in panels(picture))
    assert panels(picture)[0][100:-100, 100:-100].any() == (fill is None)


def test_the_legend_tells_found_from_missing_and_grows_with_many_labels():
    legend = np.asarray(draw_preview(*ball(GRID, (0, 0, 0), 30)))[-LEGEND_HEIGHT:]
    assert len(outline(legend, 1)) > 2 * len(outline(legend, 2)) > 0
    voxels = MASK.voxels.astype(np.uint16)
    voxels[0, 0, 1] = voxels[-1, -1, 0] = 40_000  # unnamed specks
    many = replace(MASK, voxels=voxels, names=dict.fromkeys(range(1, 30), "肝 long\nname " * 50))
    picture = draw_preview(SCAN, many)
    assert picture.height == draw_preview(SCAN, MASK).height + 5 * LEGEND_CELL[1]
    assert (np.asarray(picture)[-LEGEND_HEIGHT:] == colour("", 40_000)).all(axis=2).any()


def test_memory_does_not_grow_with_the_scan():
    grid = phantom_grid((220, 512, 512), (1, 0.7, 0.7))
    scan, mask = (Volume(np.broadcast_to(np.zeros(512, kind), grid.shape), grid) for kind in (np.int16, np.uint8))
    tracemalloc.start()
    draw_preview(scan, mask)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15e6
