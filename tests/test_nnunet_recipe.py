"""Our crop, normalisation, resampling and painting, against nnU-Net's own functions."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nnunet_setups import make_plans
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from voxel_orders import ORDERS, reordered

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.volume import Grid, Volume
from sgunet_plugin.inference.postprocessing import label_voxels, postprocess
from sgunet_plugin.inference.preprocessing import preprocess
from sgunet_plugin.inference.spec import Channel, Label, ModelSpec, NnunetRecipe, Normalisation, Tiling

SCHEMES = {
    "ct": "CTNormalization",
    "fixed": "NoNormalization",
    "zscore": "ZScoreNormalization",
    "masked_zscore": "ZScoreNormalization",
    "rescale": "RescaleTo01Normalization",
}
LABELS = {"labels": {"background": 0, "a": 1, "b": 2}}
REGIONS = {"labels": {"background": 0, "both": [1, 2], "b": 2}, "regions_class_order": [1, 2]}
SPACINGS = st.tuples(*[st.sampled_from([5.0, 6.25, 7.7, 10.0, 19.0])] * 3)


def our_spec(scheme, spacing, transpose=(0, 1, 2), two_d=False, regions=False):
    is_ct = scheme == "ct"
    return ModelSpec(
        modality="CT" if is_ct else "other",
        channels=(Channel("x", "hounsfield", (-50, 170)) if is_ct else Channel("x", "percentile", (0, 100)),),
        labels=(Label(1, "a"), Label(2, "b")),
        orientation="".join("SPL"[axis] for axis in transpose),
        spacing=spacing,
        width_mm=(300, 300),
        tiling=Tiling((8, 8, 8), (4, 4, 4), (8, 8, 8)),
        nnunet=NnunetRecipe((Normalisation(scheme, 90, 40) if is_ct else Normalisation(scheme),), two_d, regions),
    )


def scan_with_zeros(spacing):
    """Zeros around the body to crop, and a hole in it to fill."""
    scan, _ = make_phantom(
        1, phantom_grid(tuple(int(mm / s) for mm, s in zip((150, 260, 330), spacing, strict=True)), spacing)
    )
    scan.voxels[scan.voxels < -500] = 0
    scan.voxels[0] = 0
    scan.voxels[tuple(slice(n // 2, n // 2 + 2) for n in scan.grid.shape)] = 0
    return scan


@pytest.mark.parametrize("scheme", SCHEMES)
@given(SPACINGS, SPACINGS, st.permutations(range(3)), st.booleans(), st.booleans(), st.sampled_from(ORDERS))
def test_the_recipe_is_nnunets_in_any_voxel_order(scheme, own, target, transpose, two_d, regions, order):
    scan, dataset = scan_with_zeros(own), REGIONS if regions else LABELS
    plans = PlansManager(make_plans([SCHEMES[scheme]], target, transpose, masked=scheme == "masked_zscore"))
    configuration = plans.get_configuration("2d" if two_d else "3d_fullres")
    expected, _, properties = DefaultPreprocessor(False).run_case_npy(
        scan.voxels[None], None, {"spacing": own}, plans, configuration, dataset
    )
    spec = our_spec(scheme, target, transpose, two_d, regions)
    image, placement = preprocess([reordered(scan, order)], spec)
    np.testing.assert_allclose(image, expected, atol=1e-4 * np.ptp(expected))

    margins = np.random.default_rng(0).standard_normal((2, *image.shape[1:]), np.float32)
    logits = margins if regions else np.concatenate([np.zeros_like(image), margins])
    mask = convert_predicted_logits_to_segmentation_with_correct_shape(
        logits.copy(), plans, configuration, plans.get_label_manager(dataset), properties, num_threads_torch=1
    )
    found = label_voxels(postprocess(margins, placement, spec)[0], spec, 1)
    assert np.mean(found != reordered(Volume(mask, scan.grid), order).voxels) < 1e-4


def test_a_ct_model_refuses_values_that_are_not_hounsfield_units():
    scan, _ = make_phantom()
    with pytest.raises(InputError, match="not the Hounsfield units"):
        preprocess([replace(scan, intercept=1024.0)], our_spec("ct", (5, 5, 5)))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_nan_voxel_does_not_spread(scheme):
    scan, _ = make_phantom()
    voxels = scan.values()
    voxels[5, 1, 1] = np.nan
    assert np.isfinite(preprocess([replace(scan, voxels=voxels)], our_spec(scheme, (5, 5, 5)))[0]).all()


def test_slices_with_uneven_gaps_stay_where_they_are():
    regular = phantom_grid((40, 30, 36), (4.0, 8.0, 9.0))
    grid = Grid(regular.shape, regular.affine, 39 * np.linspace(0, 1, 40) ** 1.4)
    spec = our_spec("ct", (5, 8, 9))
    scan, truth = make_phantom(0, grid, noise_hu=0)
    image, placement = preprocess([scan], spec)
    assert np.abs(image - preprocess([make_phantom(0, regular, noise_hu=0)[0]], spec)[0]).mean() < 0.02
    kidneys = np.abs(image * 40 + 90 - 170) < 10
    scores, _ = postprocess(np.concatenate([kidneys, 0 * kidneys], dtype=np.float32) - 0.5, placement, spec)
    found = label_voxels(scores, spec, 1)
    assert found[np.isin(truth.voxels, (2, 3))].mean() > 0.75
