"""Reading, checking and planning on nnU-Net raw datasets."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from voxel_orders import ORDERS, reordered

from sgunet_plugin import InputError
from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid, write_phantom_dataset
from sgunet_plugin.datasets.raw import read_dataset
from sgunet_plugin.datasets.survey import Survey, survey
from sgunet_plugin.imaging.io import read_volume, write_volume
from sgunet_plugin.imaging.volume import Grid
from sgunet_plugin.nn.networks import FastSGUNet
from sgunet_plugin.training.augmentation.cutting import Cutting, sample
from sgunet_plugin.training.case_cache import CaseCache
from sgunet_plugin.training.planning import Budget, make_plan
from sgunet_plugin.training.settings import parse_settings
from sgunet_plugin.training.setup import select_cases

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


def as_floats(scan):
    return replace(scan, voxels=scan.values(), header=None)


def shifted(millimetres):
    return lambda mask: replace(mask, grid=Grid(mask.grid.shape, mask.grid.affine + np.eye(4, k=3) * millimetres))


def select(dataset, fold=0, **options):
    return select_cases(parse_settings({"dataset_dir": dataset, "fold": fold, **options}))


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
    "phantom_00.*same scan as phantom_02": lambda d: write_volume(
        reordered(as_floats(read_volume(d / "imagesTr/phantom_00_0000.nii.gz")), ORDERS[0]),
        d / "imagesTr/phantom_02_0000.nii.gz",
    ),
    "'kidneys' is a region": lambda d: describe(d, labels={"background": 0, "kidneys": [2, 3]}),
    "ignore label": lambda d: describe(d, labels={"background": 0, "liver": 1, "ignore": 2}),
    "not_labelled names 'lung'": lambda d: describe(d, not_labelled={"phantom_01": ["lung"]}),
    "not_labelled lists case other": lambda d: describe(d, not_labelled={"other": ["liver"]}),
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
    names = lambda cases: [case.name for case in cases]  # noqa: E731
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
    assert selection.train[0].classes == {0: 0, 4: 1, 2: 2, 3: 2, 1: 3}
    with pytest.raises(InputError, match="no dataset has the label 'pancreas'"):
        select(dataset, labels="pancreas")


@given(st.tuples(*[st.integers(6, 700)] * 3), st.tuples(*[st.floats(0.4, 9)] * 3))
def test_every_plan_fits_its_network_and_its_budget(original, shape, spacing):
    selection = select(original)
    facts = [replace(case, grid=phantom_grid(shape, spacing)) for case in survey(selection).train]
    planned = make_plan(selection, Survey(facts, [], []), BUDGET)
    assert not np.mod(planned.patch_size, FastSGUNet(1, 2, planned.strides).divisor).any()
    assert np.prod(planned.patch_size) / np.prod(planned.strides[0]) < 2 * BUDGET.patch_voxels
    assert np.prod(shape) * np.prod(spacing) / np.prod(planned.spec.spacing) < 1.05 * BUDGET.scan_voxels


def test_patches_keep_image_and_label_together_and_left_on_the_left(dataset, tmp_path):
    for kind, volume in zip(("imagesTr/phantom_01_0000", "labelsTr/phantom_01"), make_phantom(1), strict=True):
        write_volume(reordered(volume, ORDERS[29]), dataset / f"{kind}.nii.gz")
    spec = make_plan(selection := select(dataset), survey(selection), BUDGET, spacing=(5, 3, 4)).spec
    (cache := CaseCache(spec, list(spec.names.values()), tmp_path / "cache")).fill(selection.train[:1])
    case, random, size = cache.load(selection.train[0]), np.random.default_rng(0), (24, 80, 80)
    assert isinstance(case.image, np.memmap)
    blocks = [Cutting(foreground=1).block(case, size, spec.spacing, random) for _ in range(10)]
    for (image,), (label,) in zip(*(batch.numpy() for batch in sample(blocks, size, torch.device("cpu"))), strict=True):
        assert np.median(image[label == 2]) * 475 - 200 == pytest.approx(180, abs=25)
        assert (label == 2).nonzero()[2].mean() < (label == 3).nonzero()[2].mean()


def test_a_copy_in_another_voxel_order_cannot_be_unlabelled_data_for_its_own_validation(dataset, tmp_path):
    scan = as_floats(read_volume(dataset / "imagesTr/phantom_00_0000.nii.gz"))
    write_volume(reordered(scan, ORDERS[29]), tmp_path / "more" / "copy.nrrd")
    with pytest.raises(InputError, match="phantom_00.*same scan as copy"):
        plan(dataset, unlabelled=tmp_path / "more")


def test_datasets_that_label_different_organs_join_by_name(dataset, original):
    describe(dataset, labels={"background": 0, "Kidney Left": 3, "stomach": 1, "aorta": 2, "spleen": 4})
    selection = select([original, dataset])
    assert list(selection.labels.values()) == ["liver", "right_kidney", "left_kidney", "spleen", "stomach", "aorta"]
    first, second = (source.cases[0] for source in selection.sources)
    assert (first.known, second.known) == ({1, 2, 3, 4}, {3, 4, 5, 6})
    assert second.classes == {0: 0, 1: 5, 2: 6, 3: 3, 4: 4}


def test_what_a_case_is_not_labelled_for_is_not_its_background(dataset):
    describe(dataset, not_labelled={CASES[1]: ["Spleen", "kidney_left"]})
    assert [case.known for case in select(dataset, "all").train][:2] == [{1, 2, 3, 4}, {1, 2}]
    assert CASES[1] not in [case.name for case in select(dataset, "all", labels="k=left_kidney+right_kidney").train]


def test_masks_named_as_slicer_saves_them_give_the_same_plan(dataset, original):
    for path in sorted(dataset.glob("labelsTr/*")):
        write_volume(read_volume(path), path.with_name(path.name.replace(".nii.gz", ".seg.nrrd")))
        path.unlink()
    describe(dataset, file_ending=".nrrd")
    assert plan(dataset) == plan(original)


def test_each_source_can_have_its_own_share_and_a_dataset_can_keep_its_fold(dataset, original):
    options = {"unlabelled": original / "imagesTr", "fold": "all"}
    shares = [s.share for s in select([original, dataset], source_weights={dataset.name: 0.6}, **options).sources]
    assert shares == pytest.approx([0.15, 0.6, 0.25])
    for weights, cause in ({"other": 1}, "gives no case"), ({"unlabelled": 1}, "leaves nothing"):
        with pytest.raises(InputError, match=cause):
            select(dataset, source_weights=weights, **options)
    assert (len(select(dataset, train_on_all=dataset.name).train), len(select(dataset).train)) == (4, 3)
