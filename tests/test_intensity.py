"""Which values each kind of model takes, and whether the advice in a refusal works."""

from dataclasses import replace

import numpy as np
import pytest

from sgunet_plugin.datasets.phantoms import make_phantom
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.io import list_volumes, read_volume
from sgunet_plugin.inference.intensity import checked_window, looks_like_hounsfield, sample_values
from sgunet_plugin.inference.model import Model

SCAN = make_phantom(0)[0]
HU = SCAN.values()
SIGNED = np.random.default_rng(0).normal(0, 150, HU.shape).round()
WINDOWS = [(-125, 275), (-160, 240), (-200, 250), (-45, 160), (-100, 400), (-100, np.inf), (-200, 1000)]
WINDOWS += [(-300, np.inf), (-500, np.inf), (-500, 500), (-700, np.inf), (-57, 164), (-79, 304)]


def z_scores(values):
    return (values - values.mean()) / values.std()


RESCALED = {
    "z-scores × 100": z_scores(HU) * 100,
    "the same, rounded": (z_scores(HU) * 100).round(),
    "z-scores of a window × 100": z_scores(HU.clip(-160, 240)) * 100,
    "halved": HU / 2,
    "doubled": HU * 2,
}


@pytest.fixture(scope="module")
def refusal():
    specs = {name: Model(name, threads=1).spec for name in ("ct", "mr")}

    def check(model, values, modality):
        try:
            checked_window(replace(SCAN, voxels=values, modality=modality), specs[model].channels[0], model.upper())
        except InputError as error:
            return str(error)
        return ""

    return check


@pytest.mark.parametrize("kind", RESCALED)
def test_a_rescaled_ct_is_refused(refusal, kind):
    assert "not the Hounsfield units" in refusal("ct", RESCALED[kind], None)


@pytest.mark.parametrize("window", WINDOWS)
def test_a_clipped_ct_is_not(refusal, window):
    assert refusal("ct", HU.clip(*window), None) == ""


@pytest.mark.parametrize("window", [(-57, 164), (-160, 240), (-500, 500)])
def test_a_ct_that_averages_zero_is_no_z_score(window):
    values = np.sort(HU.clip(*window).ravel())[::-1]
    bright = values[values.cumsum() > 0]
    assert abs(bright.mean()) < 1 and looks_like_hounsfield(bright)


def test_signed_mr_is_for_the_mr_model(refusal):
    assert refusal("mr", SIGNED, "MR") == refusal("mr", SIGNED, None) == ""
    assert "--model mr" in refusal("ct", SIGNED, None)


@pytest.mark.parametrize("modality", [None, "CT", "MR"])
def test_no_advice_is_refused_in_turn(refusal, modality):
    for values in HU, HU + 1024, SIGNED, HU.clip(0), *RESCALED.values():
        for model, other in ("ct", "mr"), ("mr", "ct"):
            assert f"--model {other}" not in refusal(model, values, modality) or not refusal(other, values, modality)


@pytest.mark.full
def test_real_cts_pass_whole_and_clipped_but_not_rescaled(real_data):
    folders = ["btcv_ct/imagesTr", "lits_liver/imagesTr", "nih_pancreas/imagesTr", "unlabelled_ct", "no_abdomen_ct"]
    for path in (path for name in folders if (real_data / name).is_dir() for path in list_volumes(real_data / name)):
        values = sample_values(read_volume(path))
        assert looks_like_hounsfield(values) and not looks_like_hounsfield(z_scores(values) * 100), path
        assert all(looks_like_hounsfield(values.clip(*window)) for window in WINDOWS), path
