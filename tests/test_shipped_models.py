"""The shipped models on real scans that they never trained on."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import binary_dilation

from sgunet_plugin import InputError
from sgunet_plugin.datasets.phantoms import phantom_grid
from sgunet_plugin.datasets.selection import select
from sgunet_plugin.datasets.survey import read_case
from sgunet_plugin.imaging.io import read_volume
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.shipped import SHIPPED
from sgunet_plugin.training.network_files import read_trained

ORGANS = {1: "liver", 2: "right_kidney", 3: "left_kidney", 4: "spleen"}


@pytest.mark.parametrize(("name", "labels"), [("ct", ORGANS | {5: "pancreas"}), ("mr", ORGANS)])
def test_a_shipped_model_is_small_states_its_terms_and_loads_in_torch(name, labels):
    trained = read_trained(name)
    assert SHIPPED[name].stat().st_size < 5e6
    assert (trained.spec.modality, trained.spec.names) == (name.upper(), labels)
    assert "Trained on" in trained.spec.licence
    assert trained.build().head.out_channels > len(labels)


@pytest.mark.parametrize("brain_hu", [28, 40])
def test_a_head_ct_gets_no_organ(brain_hu):
    grid = phantom_grid((60, 120, 110), (3.1, 1.9, 1.7))
    centred = np.indices(grid.shape).T - np.array(grid.shape) / 2
    radius = np.linalg.norm(centred * grid.spacing / (85, 95, 75), axis=-1).T
    head = np.select([radius < 0.88, radius < 0.96, radius < 1.02], [brain_hu, 1000, 0], -1000)
    scan = Volume(head + np.random.default_rng(0).normal(0, 6, grid.shape), grid)
    assert not Model("ct").segment([scan]).voxels.any()


@pytest.mark.full
def test_the_bed_of_a_kidney_replaced_by_fat_gets_no_kidney(real_data):
    model = Model("ct")
    for case in select(real_data / "btcv_ct", 0, list(ORGANS.values())).validation:
        (scan,), truth = read_case(case)
        bed = binary_dilation(truth.voxels == 2, np.ones((1, 3, 3)), 2) & np.isin(truth.voxels, (0, 2))
        labels = model.segment([Volume(np.where(bed, -90, scan.values()), scan.grid)]).voxels
        assert 2 not in labels[bed] and 3 in labels, case["name"]


@pytest.mark.full
def test_ct_from_another_hospital(sgunet, as_published, tmp_path):
    folder = as_published / "totalsegmentator"
    assert sgunet("segment", folder / "example_ct_sm.nii.gz", "-o", tmp_path / "mask.nii.gz").returncode == 0
    result = sgunet("evaluate", tmp_path / "mask.nii.gz", folder / "example_seg.nii.gz", "--json")
    scores = json.loads(result.stdout)["mean"]
    assert scores["1"]["dice"] > 0.95
    assert min(scores[label]["dice"] for label in "234") > 0.89


@pytest.mark.full
def test_a_thin_slab_keeps_the_kidneys_that_it_cuts(real_data):
    model = Model("ct")
    for case in select(real_data / "btcv_ct", 0, list(ORGANS.values())).validation:
        (scan,), truth = read_case(case)
        top = np.flatnonzero((truth.voxels == 3).any(axis=(1, 2)))[-1]
        slab = slice(top - 11, top + 9)
        voxels = scan.values(slab)
        found = model.segment([Volume(voxels, replace(scan.grid, shape=voxels.shape))]).voxels == 3
        assert (found & (truth.voxels[slab] == 3)).sum() > 0.5 * (truth.voxels[slab] == 3).sum(), case["name"]


@pytest.mark.full
def test_hips_and_limbs_get_no_organ_on_ct(real_data):
    model = Model("ct")
    found = {path.name: model.segment([read_volume(path)]).voxels.any() for path in real_data.glob("no_abdomen/ct_*")}
    assert set(found.values()) == {False}, found


@pytest.mark.full
@pytest.mark.parametrize(("name", "dataset", "other"), [("ct", "chaos_mr_t2", "mr"), ("mr", "btcv_ct", "ct")])
def test_each_model_refuses_the_other_modality(real_data, name, dataset, other):
    model = Model(name)
    for path in real_data.glob(f"{dataset}/imagesTr/*"):
        with pytest.raises(InputError, match=f"--model {other}"):
            model.segment([read_volume(path)])
