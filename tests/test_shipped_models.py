"""The shipped models. They trained on BTCV and CHAOS, so those scans check behaviour here, never accuracy."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from dicom_files import write_series
from drawn_abdomen import drawn_abdomen
from variations import REMOVALS, head_or_neck, upper_chest

from sgunet_plugin import InputError, segment
from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.datasets.selection import select
from sgunet_plugin.datasets.survey import read_case
from sgunet_plugin.imaging.io import read_volume, write_volume
from sgunet_plugin.imaging.nifti import to_nibabel
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.shipped import SHIPPED
from sgunet_plugin.training.network_files import read_trained
from sgunet_plugin.training.validation import dice_of

ORGANS = {1: "liver", 2: "right_kidney", 3: "left_kidney", 4: "spleen"}
CT_ORGANS = ORGANS | {5: "pancreas", 6: "gallbladder", 7: "stomach", 8: "esophagus", 9: "aorta"}
CT_ORGANS |= {10: "inferior_vena_cava", 11: "portal_and_splenic_vein", 12: "right_adrenal", 13: "left_adrenal"}


@pytest.mark.parametrize(("name", "labels"), [("ct", CT_ORGANS), ("mr", ORGANS)])
def test_a_shipped_model_is_small_states_its_terms_and_loads_in_torch(name, labels):
    trained = read_trained(name)
    assert SHIPPED[name].stat().st_size < 6e6
    assert (trained.spec.modality, trained.spec.names) == (name.upper(), labels)
    assert "Trained on" in trained.spec.licence
    assert trained.build().head.out_channels > len(labels)


def scores(result, truth):
    return {name: dice_of(result.mask.voxels == v, truth.voxels == v) for v, name in result.mask.names.items()}


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_model_finds_each_of_its_organs_in_a_drawn_abdomen(name):
    scan, truth = drawn_abdomen(name.upper())
    result = Model(name).run(scan)
    for value, (organ, dice) in enumerate(scores(result, truth).items(), 1):
        if "adrenal" in organ:  # two voxels thick, which is too thin for Dice
            found, drawn = (np.argwhere(mask.voxels == value).mean(axis=0) for mask in (result.mask, truth))
            assert np.linalg.norm((found - drawn) * scan.grid.spacing) < 15, organ
        else:
            assert dice > (0.9 if value in ORGANS else 0.6), organ


@pytest.mark.parametrize(
    ("pose", "code"),
    [
        ((-1, -1, 1), "wrong_orientation"),
        ((-1, 1, -1), "wrong_orientation"),
        ((1, 1, -1), "wrong_orientation"),
        ((-1, 1, 1), "mirrored"),
        ((0.55, 0.55, 0.55), "small_body"),
    ],
)
def test_a_wrong_header_a_mirrored_body_and_a_child_get_their_organs_and_a_finding(pose, code):
    scan, truth = drawn_abdomen("CT")
    result = Model("ct").run(replace(scan, grid=scan.grid.scaled(pose)))
    assert min(scores(result, truth)[organ] for organ in ORGANS.values()) > 0.9
    assert {finding.code for finding in result.findings} - {"low_quality"} == {code}


def test_the_ct_model_expects_less_of_itself_in_a_worse_scan_and_says_so():
    model, (scan, _) = Model("ct"), drawn_abdomen("CT")
    noise = np.random.default_rng(0).normal(0, 150, scan.grid.shape) * (scan.voxels > -500)
    clean, noisy = model.run(scan), model.run(replace(scan, voxels=scan.voxels + noise))
    assert clean.quality[1] > 0.95 and noisy.quality[1] < clean.quality[1] - 0.02
    assert [finding.code for finding in noisy.findings] == ["low_quality"]


@pytest.mark.parametrize("neck", [False, True])
def test_a_head_or_neck_ct_gets_no_organ(neck):
    scan = head_or_neck(phantom_grid((60, 120, 110), (3.1, 1.9, 1.7)), neck)
    with pytest.warns(UserWarning, match="found no organ"):
        assert not segment(to_nibabel(scan)).get_fdata().any()


@pytest.mark.full
@pytest.mark.parametrize(("name", "dataset"), [("ct", "btcv_ct"), ("mr", "chaos_mr_t1"), ("mr", "chaos_mr_t2")])
def test_a_removed_kidney_or_spleen_gets_no_label_and_the_others_keep_theirs(real_data, name, dataset):
    model = Model(name)
    for case in select([real_data / dataset], 0, {name: [name] for name in ORGANS.values()}).validation:
        (scan,), truth = read_case(case)
        for variation, (vary, absent) in REMOVALS.items():
            found = set(np.unique(model.run([vary(scan, truth)[0]]).mask.voxels)) & set(ORGANS)
            assert found == set(ORGANS) - set(absent), (case.name, variation)


def test_the_mr_model_refuses_a_ct_without_its_intercept():
    scan = make_phantom(5)[0]
    with pytest.raises(InputError, match="subtract 1024"):
        Model("mr").run([Volume(scan.values() + 1024, scan.grid)])


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize("shape", [(40, 10, 85), (40, 67, 10)], ids=["coronal", "sagittal"])
def test_a_slab_too_thin_to_recognise_organs_in_is_refused(name, shape):
    with pytest.raises(InputError, match="only 40 mm across"):
        Model(name).run([make_phantom(5, phantom_grid(shape, (4, 4, 4)))[0]])


def test_every_call_in_a_loop_gets_its_warning(tmp_path):
    write_volume(head_or_neck(phantom_grid((30, 60, 55), (6, 4, 4)), False), tmp_path / "head.nii")
    loop = "import nibabel, sgunet_plugin\nfor _ in range(3): sgunet_plugin.segment(nibabel.load('head.nii'))"
    result = subprocess.run([sys.executable, "-c", loop], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stderr.count("found no organ") == 3


def test_a_seg_and_a_table_carry_the_warning(sgunet, tmp_path):
    head = head_or_neck(phantom_grid((30, 60, 55), (6, 4, 4)), False)
    write_series(replace(head, voxels=head.voxels.astype(np.int16)), tmp_path / "head")
    sgunet("segment", tmp_path / "head", "-o", tmp_path / "seg.dcm", "--volumes", tmp_path / "volumes.csv")
    assert pydicom.dcmread(tmp_path / "seg.dcm").SeriesDescription.endswith("check it")
    assert "found no organ" in (tmp_path / "volumes.csv").read_text()


@pytest.mark.full
def test_a_sagittal_slab_of_60_mm_keeps_most_of_its_liver(as_published):
    model, scan = Model("ct"), read_volume(as_published / "totalsegmentator" / "example_ct.nii.gz")
    expected, voxels = model.run([scan]).mask.voxels[..., 73:93] == 1, scan.values()[..., 73:93]
    found = model.run([Volume(voxels, replace(scan.grid, shape=voxels.shape))]).mask.voxels == 1
    assert 2 * (found & expected).sum() / (found.sum() + expected.sum()) > 0.85


@pytest.mark.full
def test_heart_and_lungs_get_no_organ(real_data):
    model = Model("ct")
    for case in select([real_data / "btcv_ct"], 0, {name: [name] for name in ORGANS.values()}).validation:
        (scan,), truth = read_case(case)
        assert not model.run([upper_chest(scan, truth)[0]]).mask.voxels.any(), case.name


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
    for case in select([real_data / "btcv_ct"], 0, {name: [name] for name in ORGANS.values()}).validation:
        (scan,), truth = read_case(case)
        top = np.flatnonzero((truth.voxels == 3).any(axis=(1, 2)))[-1]
        slab = slice(top - 11, top + 9)
        voxels = scan.values(slab)
        found = model.run([Volume(voxels, replace(scan.grid, shape=voxels.shape))]).mask.voxels == 3
        assert (found & (truth.voxels[slab] == 3)).sum() > 0.5 * (truth.voxels[slab] == 3).sum(), case.name


@pytest.mark.full
@pytest.mark.parametrize("name", SHIPPED)
def test_hips_limbs_and_a_head_get_no_organ(real_data, name):
    model, paths = Model(name), real_data.glob(f"no_abdomen/{name}_*")
    found = {path.name: model.run([read_volume(path)]).mask.voxels.any() for path in paths}
    assert set(found.values()) == {False}, found


@pytest.mark.full
@pytest.mark.parametrize(("name", "dataset"), [("ct", "chaos_mr_t2"), ("mr", "btcv_ct")])
def test_each_model_refuses_the_other_modality(real_data, name, dataset):
    model = Model(name)
    for path in real_data.glob(f"{dataset}/imagesTr/*"):
        with pytest.raises(InputError, match="use --model mr|leave out --model"):
            model.run([read_volume(path)])
