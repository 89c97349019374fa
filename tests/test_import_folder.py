"""`sgunet import folder`, on masks as people's tools leave them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from dicom_files import write_series
from pydicom import dcmread
from voxel_orders import ORDERS, reordered

from sgunet_plugin.cli import main
from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.datasets.raw import read_dataset
from sgunet_plugin.datasets.selection import select
from sgunet_plugin.datasets.survey import survey
from sgunet_plugin.imaging.geometry import on_grid
from sgunet_plugin.imaging.io import read_mask, write_volume

GRID = phantom_grid((16, 30, 36), (10, 8, 8.8))
ORGANS = {"liver": 1, "right_kidney": 2, "left_kidney": 3, "spleen": 4}


def phantom(seed):
    scan, mask = make_phantom(seed, GRID)
    return scan, replace(mask, names={value: name for name, value in ORGANS.items()})


def add_case(source, name, seed, change=lambda mask: mask):
    scan, mask = phantom(seed)
    write_volume(scan, source / "images" / f"{name}.nii.gz")
    write_volume(change(mask), source / "masks" / f"{name}.nii.gz")


def imported(source, *options):
    main(["import", "folder", str(source), str(source / "dataset"), *options])
    return read_dataset(source / "dataset")


def labels_of(dataset, case):
    return on_grid(read_mask(dataset.cases[case][1]), GRID).voxels


def write_organs(mask, folder, names):
    for value, name in names.items():
        write_volume(mask.with_labels(np.isin(mask.voxels, value).view(np.uint8), {}), folder / f"{name}.nii.gz")


def test_every_format_and_spelling_gives_the_same_labels(tmp_path):
    images, masks, own = tmp_path / "images", tmp_path / "masks", tmp_path / "own.nii.gz"
    names = {9: "Liver", 7: "Kidney_R", 2: "Left Kidney", 1: "SPLEEN"}
    renumbered = np.array([0, *names], np.uint8)
    add_case(tmp_path, "é.map", 0, lambda m: reordered(m.with_labels(renumbered[m.voxels], names), ORDERS[21]))
    for seed, name, *output in [(1, "slicer", "slicer.seg.nrrd"), (2, "seg", "seg.dcm"), (3, "rt", "rt.dcm")]:
        scan, mask = phantom(seed)
        write_series(scan, images / name, PatientID=name)
        write_volume(mask, own)
        options = ["--format", "rtstruct"] * (name == "rt")
        main(["convert", str(own), "--scan", str(images / name), "-o", str(masks / output[0]), *options])
    write_volume(phantom(4)[0], images / "split_0000.nrrd")
    write_organs(phantom(4)[1], masks / "split", {1: "liver", 2: "kidney_right", 3: "kidney_left", 4: "spleen"})
    dataset = imported(tmp_path)
    assert (dataset.labels, dataset.channels, dataset.not_labelled) == (ORGANS, ["CT"], {})
    for seed, case in enumerate(["é.map", "slicer", "seg", "rt", "split"]):
        assert np.array_equal(labels_of(dataset, case), phantom(seed)[1].voxels), case
    assert len(survey(select([dataset.folder])).validation) == 1


def test_an_organ_that_a_mask_does_not_name_is_unknown_there(tmp_path, capsys):
    add_case(tmp_path, "whole", 0)
    add_case(tmp_path, "liver", 1, lambda m: m.with_labels((m.voxels == 1).view(np.uint8), {1: "liver", 4: "spleen"}))
    write_volume(phantom(2)[0], tmp_path / "images" / "unread.mha")
    assert imported(tmp_path).not_labelled == {"liver": {2, 3}}
    assert "left out, having no mask: unread" in capsys.readouterr().err


def test_a_patients_scans_stay_in_one_fold(tmp_path):
    for seed, name in enumerate(["before", "after", "other", "third"]):
        write_series(phantom(seed)[0], tmp_path / "images" / name, PatientID="same" if seed < 2 else name)
        write_volume(phantom(seed)[1], tmp_path / "masks" / f"{name}.nrrd")
    for seed, name in [(4, "scan"), (4, "copy"), (5, "2019"), (6, "2021")]:
        add_case(tmp_path, name, seed)
    (tmp_path / "patients.csv").write_text("\ufeffOur study\nCase;Patient\n2019;x\n;\n2021; X\n")
    folds = sorted(split.val for split in imported(tmp_path).splits)
    assert folds == [["2019", "2021"], ["after", "before"], ["copy", "scan"], ["other"], ["third"]]


def test_every_case_at_fault_is_named_and_nothing_is_written(tmp_path, sgunet):
    moved = replace(GRID, affine=GRID.affine + np.outer([5, 0, 0, 0], [0, 0, 0, 1]))
    add_case(tmp_path, "good", 0)
    add_case(tmp_path, "nameless", 1, lambda mask: replace(mask, names={}))
    add_case(tmp_path, "shifted", 2, lambda mask: replace(mask, grid=moved))
    add_case(tmp_path, "twice", 3)
    add_case(tmp_path, "cut", 4)
    for name in ("twice.mha", "orphan.mha", "mr.mha"):
        write_volume(phantom(3)[1], tmp_path / "masks" / name)
    scan = phantom(3)[0]
    write_series(replace(scan, voxels=(scan.voxels + 150).clip(0)), tmp_path / "images" / "mr", Modality="MR")
    (tmp_path / "images" / "cut.nii.gz").write_bytes((tmp_path / "images" / "cut.nii.gz").read_bytes()[:2000])
    result = sgunet("import", "folder", tmp_path, tmp_path / "dataset")
    causes = {"cut": "truncated", "mr": "most are CT", "nameless": "--labels", "orphan": "no scan"}
    causes |= {"shifted": "5 mm from it", "twice": "several masks"}
    assert result.returncode == 1 and not (tmp_path / "dataset").exists()
    for line, (case, cause) in zip(result.stderr.splitlines(), causes.items(), strict=True):
        assert line.startswith(f"error: case {case}: ") and cause in line


def test_a_structure_around_others_is_refused_and_a_tumour_that_is_left_out_leaves_no_hole(tmp_path):
    scan, mask = phantom(0)
    liver = mask.voxels == 1
    mask.voxels[tuple(np.argwhere(liver).mean(0).astype(int))] = 5
    write_volume(scan, tmp_path / "images" / "a.nii")
    write_organs(mask, tmp_path / "masks" / "a", {1: "liver", 5: "liver_tumor", (1, 4, 5): "Organs"})
    with pytest.raises(SystemExit, match="of 'organs'.*--organs"):
        imported(tmp_path)
    dataset = imported(tmp_path, "--organs", "Liver")
    assert dataset.labels == {"liver": 1} and np.array_equal(labels_of(dataset, "a"), liver)


def test_names_are_given_for_only_the_labels_that_are_wanted(tmp_path):
    add_case(tmp_path, "a", 0, lambda mask: replace(mask, names={}))
    dataset = imported(tmp_path, "--labels", "4:spleen", "--organs", "spleen")
    assert np.array_equal(labels_of(dataset, "a"), phantom(0)[1].voxels == 4)


def test_labels_do_not_rename_a_folders_only_organ(tmp_path):
    for seed, (case, file) in enumerate({"organ": "spleen", "map": "segmentation"}.items()):
        write_volume(phantom(seed)[0], tmp_path / "images" / f"{case}.nii.gz")
        write_organs(phantom(seed)[1], tmp_path / "masks" / case, {ORGANS.get(file, 1): file})
    dataset = imported(tmp_path, "--labels", "1:liver")
    assert dataset.labels == {"liver": 1, "spleen": 2}
    assert np.array_equal(labels_of(dataset, "organ"), 2 * (phantom(0)[1].voxels == 4))
    assert np.array_equal(labels_of(dataset, "map"), phantom(1)[1].voxels == 1)


def test_a_cohorts_corrected_masks_work_as_they_are(tmp_path, phantom_model):
    images, masks = tmp_path / "images", tmp_path / "masks"
    for seed, name in enumerate(["site/untouched", "snap", "slicer"]):
        write_volume(phantom(seed)[0], images / f"{name}.nii.gz")
    study = dcmread(write_series(phantom(3)[0], images / "p" / "a", SeriesNumber=2)[0]).StudyInstanceUID
    write_series(phantom(4)[0], images / "p" / "b", SeriesNumber=5, StudyInstanceUID=study)
    main(["segment", str(images), "-o", str(masks), "--model", str(phantom_model), "--series", "all"])
    write_volume(replace(phantom(1)[1], names={}), masks / "snap.nii.gz")
    write_volume(phantom(2)[1], masks / "slicer.seg.nrrd")
    dataset = imported(tmp_path)
    assert dataset.labels == ORGANS and ["p_series2", "p_series5"] in [split.val for split in dataset.splits]
    for case in ("site_untouched", "p_series2", "p_series5"):
        assert np.array_equal(labels_of(dataset, case), on_grid(read_mask(masks / f"{case}.nii.gz"), GRID).voxels)
    for seed, case in ((1, "snap"), (2, "slicer")):
        assert np.array_equal(labels_of(dataset, case), phantom(seed)[1].voxels)
    assert "PHANTOM" not in json.dumps(json.loads((dataset.folder / "dataset.json").read_text()))
