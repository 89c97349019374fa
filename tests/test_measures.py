"""Each measure, on shapes with known answers, in oblique and anisotropic grids."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from voxel_orders import ORDERS, reordered

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.volume import Grid, Volume
from sgunet_plugin.inference.result import Result
from sgunet_plugin.reports.measurements import measure_organs
from sgunet_plugin.reports.phase import contrast_phase

ANGLES = st.tuples(*[st.floats(-40, 40)] * 3)
SPACINGS = st.sampled_from([(1.5, 1.5, 1.5), (2.5, 1.2, 1.6), (5, 1.4, 1.1)])
SCAN, MASK = make_phantom()


def turned(angles):
    return Rotation.from_euler("xyz", angles, degrees=True).as_matrix()


def space(spacing, angles=(0, 0, 0), size=(130, 100, 100)):
    """A grid, and the RAS position of each of its voxels."""
    grid = phantom_grid(tuple(round(mm / step) for mm, step in zip(size, spacing, strict=True)), spacing)
    affine = grid.affine.copy()
    affine[:3] = turned(angles) @ affine[:3]
    return Grid(grid.shape, affine), np.moveaxis(np.indices(grid.shape), 0, -1) @ affine[:3, :3].T + affine[:3, 3]


def measured(name, inside, grid, values=None, order=ORDERS[0]):
    scan = Volume(np.zeros(grid.shape, np.int16) if values is None else values, grid)
    return measure_organs(reordered(scan, order), Volume(inside.astype(np.uint8), grid, names={1: name}))[0]


@given(SPACINGS, ANGLES, st.tuples(*[st.floats(-20, 20)] * 3), st.sampled_from(ORDERS))
def test_lengths_of_an_ellipsoid(spacing, scan_angles, organ_angles, order):
    grid, points = space(spacing, scan_angles, (130, 120, 120))
    radii, axes = np.array([20, 26, 52]), turned(organ_angles)
    inside = (((points - (0.3, 1.1, 0.7)) @ axes / radii) ** 2).sum(axis=-1) <= 1
    kidney, spleen = (measured(name, inside, grid, order=order) for name in ("Kidney_L", "spleen"))
    assert kidney.volume_ml == pytest.approx(4 / 3 * np.pi * radii.prod() / 1000, rel=0.01)
    assert kidney.length_mm == pytest.approx(104, abs=spacing[0])
    assert spleen.length_mm == pytest.approx(2 * np.linalg.norm(axes[2] * radii), abs=spacing[0])


def test_an_accessory_spleen_adds_volume_but_no_length():
    grid, points = space((2, 2, 2))
    main, accessory = (np.linalg.norm(points - (0, 0, z), axis=-1) <= radius for z, radius in ((21, 30), (-45, 8)))
    assert measured("spleen", main | accessory, grid).length_mm == pytest.approx(60, abs=1)


@given(SPACINGS, ANGLES, ANGLES, st.sampled_from([0, 12]), st.sampled_from(ORDERS))
def test_the_aorta_is_measured_across_itself_and_at_its_aneurysm(spacing, scan_angles, own_angles, bulge, order):
    grid, points = space(spacing, scan_angles)
    x, y, along = np.moveaxis(points @ turned(own_angles), -1, 0)
    inside = np.hypot(x, y) <= 10 + bulge * np.exp(-((along / 22) ** 2))
    assert measured("aorta", inside, grid, order=order).diameter_mm == pytest.approx(20 + 2 * bulge, abs=1.5)


@pytest.mark.parametrize("spacing", [(1.5, 1.5, 1.5), (5, 1.4, 1.1)])
def test_an_arch_is_no_wider_than_its_tube_even_beside_a_speck_and_a_stub_has_no_diameter(spacing):
    grid, points = space(spacing, size=(130, 120, 60))
    x, y, z = np.moveaxis(points, -1, 0)
    arch = np.hypot(np.hypot(y, np.maximum(z, 0)) - 38, x) <= 13
    assert measured("aorta", arch, grid).diameter_mm == pytest.approx(26, abs=1.5)
    speck = np.linalg.norm(points - (0, 0, -30), axis=-1) <= 5
    assert measured("aorta", arch | speck, grid).diameter_mm == pytest.approx(26, abs=1.5)
    assert measured("aorta", arch & (z < -50), grid).diameter_mm is None


@pytest.mark.parametrize("noise", [0, 15, 40])
@pytest.mark.parametrize("spacing", [(1.5, 1.5, 1.5), (5, 1.4, 1.1)])
def test_the_core_leaves_out_the_edge_vessels_and_lesions(spacing, noise):
    grid, points = space(spacing, (20, 10, 30))
    depth = 48 - np.linalg.norm(points, axis=-1)
    values = np.where(depth > 3, 55.0, -90.0)
    values[np.linalg.norm(points - (14, 0, 8), axis=-1) < 22] = -10
    values[np.hypot(points[..., 0] + 18, points[..., 1]) < 6] = 180
    values += np.random.default_rng(0).normal(0, noise, grid.shape)
    liver, inside = measured("liver", depth > 0, grid, values), values[depth > 0]
    assert liver.core_intensity == pytest.approx(55, abs=2)
    found = liver.mean_intensity, liver.median_intensity, liver.sd_intensity
    assert found == pytest.approx((inside.mean(), np.median(inside), inside.std()), rel=1e-5)


def statuses(slices=slice(None), without=(), order=ORDERS[0], **fields):
    """The phantom's, with a gallbladder and a tumour among its names, in a range of its slices."""
    affine = SCAN.grid.affine.copy()
    affine[:, 3] += (slices.start or 0) * affine[:, 0]
    labels = np.where(np.isin(MASK.voxels, without), 0, MASK.voxels)[slices]
    scan = reordered(Volume(SCAN.voxels[slices], Grid(labels.shape, affine)), order)
    mask = Volume(labels, Grid(labels.shape, affine), names={**MASK.names, 6: "gallbladder", 7: "tumour"})
    return {organ.organ: (organ.status, organ.volume_ml) for organ in Result(mask, scan, **fields).organs}


@given(st.sampled_from(ORDERS))
def test_a_removed_organ_is_absent_and_one_beyond_the_scan_is_outside(order):
    whole = statuses(without=[3], order=order)
    assert whole["liver"][0] == "found"
    assert whole["left_kidney"] == whole["gallbladder"] == whole["tumour"] == ("absent", 0)
    top = statuses(slice(19, None), order=order)
    assert top["liver"][0] == "cut_off"
    assert top["left_kidney"] == top["right_kidney"] == top["gallbladder"] == ("outside", None)


def test_an_organ_beyond_a_scan_with_reversed_slices_is_not_absent():
    labels = MASK.voxels[:18:-1]
    labels = np.concatenate([np.zeros((20, *labels.shape[1:]), np.uint8), labels])
    mask = Volume(labels, phantom_grid(labels.shape), names=MASK.names).noting(Finding(Code.WRONG_ORIENTATION, ""))
    assert [organ.status for organ in measure_organs(mask, mask)] == ["cut_off", "outside", "outside", "cut_off"]


def test_a_scan_with_no_organ_gives_no_volumes():
    assert set(statuses(without=[1, 2, 3, 4]).values()) == {("outside", None)}


def test_what_was_dropped_is_uncertain_and_has_no_volume():
    assert statuses(without=[3], dropped=frozenset({3}))["left_kidney"] == ("uncertain", None)


@pytest.mark.parametrize(
    ("aorta", "portal", "cava", "liver", "kidney", "ceiling", "phase"),
    [
        (42, 40, 40, 58, 32, 3000, "unenhanced"),
        (330, 145, 70, 75, 170, 3000, "arterial"),
        (330, None, 70, 65, None, 3000, "arterial"),
        (165, 180, 120, 115, 180, 3000, "portal"),
        (100, 103, 98, 85, 140, 3000, "delayed"),
        (215, 138, 80, 85, 170, 3000, "unknown"),
        (330, 145, 70, 75, 170, 160, "unknown"),
        (None, 180, 120, 115, 180, 3000, "unknown"),
    ],
)
def test_phase(aorta, portal, cava, liver, kidney, ceiling, phase):
    names = dict(enumerate(["aorta", "portal_vein_and_splenic_vein", "IVC", "liver", "left_kidney"], 1))
    values, labels = SCAN.voxels.copy(), np.zeros_like(MASK.voxels)
    for label, hounsfield in zip(names, (aorta, portal, cava, liver, kidney), strict=True):
        if hounsfield:
            place = np.s_[5:25, 20:25, 8 * label : 8 * label + 5]
            values[place], labels[place] = hounsfield, label
    scan = replace(SCAN, voxels=values.clip(None, ceiling), modality="CT")
    result = Result(scan.with_labels(labels, names), scan)
    assert contrast_phase(result) == contrast_phase(result.chosen(["liver"])) == phase
    assert contrast_phase(replace(result, scan=replace(scan, modality="MR"))) == "unknown"
