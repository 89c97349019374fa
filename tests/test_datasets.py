"""Reading, checking and planning on nnU-Net raw datasets."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from voxel_orders import ORDERS, reordered

from sgunet_plugin import InputError
from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid, write_phantom_dataset
from sgunet_plugin.datasets.raw import read_dataset
from sgunet_plugin.datasets.selection import select
from sgunet_plugin.datasets.survey import survey
from sgunet_plugin.imaging.io import read_volume, write_volume
from sgunet_plugin.imaging.volume import Grid
from sgunet_plugin.nn.networks import FastSGUNet
from sgunet_plugin.training.augmentation import RandPatchd
from sgunet_plugin.training.case_cache import LoadCachedCased
from sgunet_plugin.training.planning import Budget, make_plan

BUDGET = Budget(spatial_dims=3, stem_stride=2, scan_voxels=6e6, plane_side=256, patch_voxels=80_000)
CASES = [f"phantom_{number:02d}" for number in range(4)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    write_phantom_dataset(folder, len(CASES), 0, phantom_grid((16, 30, 36), (10, 8, 8.8)))
    return folder


@pytest.fixture
def dataset(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my data.v2")


def describe(dataset, /, **changes):
    path = dataset / "dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def split(dataset, train, val):
    (dataset / "splits_final.json").write_text(json.dumps([{"train": train, "val": val}]))


def rewrite(path, change):
    write_volume(replace(change(read_volume(path)), header=None), path)


def shifted(millimetres):
    return lambda mask: replace(mask, grid=Grid(mask.grid.shape, mask.grid.affine + np.eye(4, k=3) * millimetres))


def plan(dataset, **options):
    selection = select(dataset, **options)
    return make_plan(selection, survey(selection), BUDGET)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_dataset_json_as_people_save_it_and_rounded_geometry_give_the_same_plan(dataset, original, encoding):
    labels = {"background": "0", "spleen": "4", "liver": "1", "right_kidney": 2.0, "left_kidney": [3]}
    content = {"labels": labels, "channel_names": {"0": "ct"}, "numTraining": "4", "file_ending": ".nii.gz"}
    (dataset / "dataset.json").write_text(json.dumps(content, indent=1), encoding=encoding, newline="\r\n")
    (dataset / "imagesTr" / "._phantom_00_0000.nii.gz").write_bytes(b"\0")
    rewrite(dataset / "labelsTr" / "phantom_01.nii.gz", shifted(1e-5))
    assert plan(dataset) == plan(original)


FAULTS = {
    "phantom_01.*label 18": lambda d: rewrite(
        d / "labelsTr/phantom_01.nii.gz", lambda m: replace(m, voxels=m.voxels * 9)
    ),
    "phantom_02.*5 mm": lambda d: rewrite(d / "labelsTr/phantom_02.nii.gz", shifted(5)),
    "phantom_03.*not Hounsfield": lambda d: rewrite(
        d / "imagesTr/phantom_03_0000.nii.gz", lambda s: replace(s, intercept=1024)
    ),
    "phantom_02.*truncated": lambda d: (d / "imagesTr/phantom_02_0000.nii.gz").write_bytes(b""),
    "phantom_01.*no mask": lambda d: (d / "labelsTr/phantom_01.nii.gz").unlink(),
    "phantom_00.*both train and val": lambda d: split(d, CASES, CASES[:1]),
    "phantom_9.*lacks": lambda d: split(d, CASES, ["phantom_9"]),
    "phantom_00.*same scan as phantom_01": lambda d: shutil.copy(
        *(d / f"imagesTr/phantom_0{n}_0000.nii.gz" for n in "01")
    ),
    "'kidneys' is a region": lambda d: describe(d, labels={"background": 0, "kidneys": [2, 3]}),
    "ignore label": lambda d: describe(d, labels={"background": 0, "liver": 1, "ignore": 2}),
    "2D pictures": lambda d: describe(d, file_ending=".png"),
    "2 channels": lambda d: describe(d, channel_names={"0": "T1", "1": "T2"}),
    "numTraining is 7": lambda d: describe(d, numTraining=7),
    "dataset.json.*line 1": lambda d: (d / "dataset.json").write_text('{"labels": {},}'),
}


def test_half_the_cases_without_their_intercept_are_refused_too(dataset):
    for name in CASES[2:]:
        rewrite(dataset / f"imagesTr/{name}_0000.nii.gz", lambda scan: replace(scan, intercept=1024))
    with pytest.raises(InputError, match="phantom_02.*not Hounsfield"):
        plan(dataset)


@pytest.mark.parametrize(("name", "modality"), [("CT_venous", "CT"), ("CECT", "CT"), ("T2w", "MR"), ("OCT", "other")])
def test_the_modality_comes_from_the_channels_name(dataset, name, modality):
    describe(dataset, channel_names={"0": name})
    assert select(dataset).modality == modality


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_before_training(dataset, message):
    FAULTS[message](dataset)
    with pytest.raises(InputError, match=message):
        plan(dataset)


json_values = st.recursive(
    st.none() | st.integers(-2, 70000) | st.sampled_from(["0", "1", "CT", "background", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["0", "1", "a", "background"]), inner),
    max_leaves=5,
)


@given(st.sampled_from(["labels", "channel_names", "file_ending", "numTraining", "dataset"]), json_values)
def test_any_dataset_json_is_read_or_refused_in_one_line(original, tmp_path_factory, key, value):
    dataset = shutil.copytree(original, tmp_path_factory.mktemp("fuzz") / "data")
    describe(dataset, **{key: value})
    try:
        assert list(read_dataset(dataset).cases) == CASES
    except InputError as error:
        assert "\n" not in str(error)


def test_splits_are_honoured_and_a_patient_stays_in_one_fold_across_datasets(dataset, original):
    split(dataset, CASES[:2], CASES[3:])
    names = lambda cases: [case["name"] for case in cases]  # noqa: E731
    assert (names(select(dataset).train), names(select(dataset).validation)) == (CASES[:2], CASES[3:])
    assert (names(select(dataset, "all").train), select(dataset, "all").validation) == (CASES, [])
    both = select([dataset, original])
    patients = [{name.split("/")[1] for name in names(cases)} for cases in (both.train, both.validation)]
    assert not patients[0] & patients[1]
    assert sum(name.endswith(CASES[3]) for name in names(both.validation)) == 2
    with pytest.raises(InputError, match="no fold 1"):
        select(dataset, 1)


def test_labels_are_selected_merged_and_renumbered_by_name(dataset):
    selection = select(dataset, labels="spleen, kidneys=Kidney Left+right_kidney", auxiliary_labels=("liver",))
    assert selection.labels == {1: "spleen", 2: "kidneys"}
    assert selection.train[0]["classes"] == {0: 0, 4: 1, 2: 2, 3: 2, 1: 3}
    with pytest.raises(InputError, match="no label 'pancreas'"):
        select(dataset, labels="pancreas")


@given(st.tuples(*[st.integers(6, 700)] * 3), st.tuples(*[st.floats(0.4, 9)] * 3))
def test_every_plan_fits_its_network_and_its_budget(original, shape, spacing):
    selection = select(original)
    facts = [replace(case, grid=phantom_grid(shape, spacing)) for case in survey(selection)]
    planned = make_plan(selection, facts, BUDGET)
    assert not np.mod(planned.patch_size, FastSGUNet(1, 2, planned.strides).divisor).any()
    assert np.prod(planned.patch_size) / np.prod(planned.strides[0]) < 2 * BUDGET.patch_voxels
    assert np.prod(shape) * np.prod(spacing) / np.prod(planned.spec.spacing) < 1.05 * BUDGET.scan_voxels


def test_patches_keep_image_and_label_together_and_left_on_the_left(dataset, tmp_path):
    for kind, volume in zip(("imagesTr/phantom_01_0000", "labelsTr/phantom_01"), make_phantom(1), strict=True):
        write_volume(reordered(volume, ORDERS[29]), dataset / f"{kind}.nii.gz")
    spec = make_plan(selection := select(dataset), survey(selection), BUDGET, spacing=(5, 3, 4)).spec
    case = LoadCachedCased(spec, tmp_path / "cache")(selection.train[0])
    assert isinstance(case["image"], np.memmap)
    cut = RandPatchd((24, 64, 64), spec.spacing).set_random_state(0)
    for _ in range(10):
        patch = cut(case)
        image, label = patch["image"][0].numpy(), patch["label"][0].numpy()
        assert np.median(image[label == 2]) * 475 - 200 == pytest.approx(180, abs=25)
        assert (label == 2).nonzero()[2].mean() < (label == 3).nonzero()[2].mean()
