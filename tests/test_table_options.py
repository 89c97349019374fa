"""`sgunet measure`, the tables, and the options that fit other scripts."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import write_series
from hypothesis import given
from hypothesis import strategies as st
from pydicom import dcmread
from voxel_orders import ORDERS, reordered

from sgunet_plugin import InputError, Model, segment
from sgunet_plugin.cli import main
from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.imaging.io import read_mask, write_volume
from sgunet_plugin.imaging.organs import ORGANS, TISSUE, canonical_name, coding, colour
from sgunet_plugin.imaging.volume import Grid, Volume
from sgunet_plugin.inference.edited import edited_result
from sgunet_plugin.inference.modality import default_model
from sgunet_plugin.reports.measurements import OrganMeasurement, measure_organs
from sgunet_plugin.reports.record import IDENTIFIERS, Record
from sgunet_plugin.reports.table import write_volumes, write_wide

SCAN, MASK = make_phantom()
VOLUMES = {organ.organ: organ.volume_ml for organ in measure_organs(SCAN, MASK)}


@pytest.fixture
def run(tmp_path, monkeypatch, phantom_model):
    """The command, in a folder that holds a scan, its mask and a model."""
    monkeypatch.chdir(tmp_path)
    write_volume(SCAN, tmp_path / "scan.nii.gz")
    write_volume(MASK, tmp_path / "mask.nii.gz")
    shutil.copy(phantom_model, "model.onnx")
    return lambda line: main([*line.split(), *["--model", "model.onnx"] * line.startswith("segment")])


def rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def test_measure_takes_a_mask_that_lost_its_names_and_order(run, tmp_path, capsys):
    write_volume(replace(reordered(MASK, ORDERS[29]), names={}), tmp_path / "bare.nrrd")
    run("measure scan.nii.gz bare.nrrd -o a.csv --labels 1:liver,4:spleen --preview a.png")
    liver, second, _, spleen = rows("a.csv")
    assert (liver["status"], liver["modality"], liver["model"], second["organ"]) == ("edited", "CT", "", "label_2")
    assert float(spleen["volume_ml"]) == pytest.approx(VOLUMES["spleen"], abs=0.001)
    assert float(liver["length_mm"]) > 60 and (tmp_path / "a.png").exists()
    run("measure scan.nii.gz bare.nrrd -o b.csv --labels mr")
    assert [row["organ"] for row in rows("b.csv")] == list(VOLUMES)
    assert not capsys.readouterr().err


@given(st.sampled_from(ORDERS))
def test_a_cropped_mask_with_placeholder_names_is_the_same_mask(order):
    affine = MASK.grid.affine.copy()
    affine[:, 3] = affine @ [1, 2, 3, 1]
    labels = MASK.voxels[1:, 2:, 3:]
    mask = Volume(labels, Grid(labels.shape, affine), names={1: "Segment_1", 2: "Kidney_R"})
    result = edited_result(SCAN, reordered(mask, order), MASK.names)
    assert np.array_equal(result.mask.voxels, MASK.voxels) and not result.findings
    assert result.mask.names == MASK.names | {2: "Kidney_R"}


def test_labels_that_an_editor_closed_up_get_their_numbers_back_but_a_deliberate_swap_stays():
    def relabelled(*numbers):
        return replace(MASK, voxels=np.array([0, *numbers], np.uint8)[MASK.voxels], names={})

    def edited(before, after):
        return edited_result(SCAN, after, MASK.names, earlier=measure_organs(SCAN, before))

    result = edited(relabelled(1, 0, 3, 4), relabelled(1, 0, 2, 3))
    assert np.array_equal(result.mask.voxels, relabelled(1, 0, 3, 4).voxels)
    assert [finding.code for finding in result.findings] == ["mask_renumbered"]
    for before, after in [((1, 2, 3, 4), (1, 3, 2, 4)), ((1, 0, 3, 4), (1, 2, 3, 4)), ((1, 0, 3, 4), (1, 0, 2, 4))]:
        assert np.array_equal(edited(relabelled(*before), relabelled(*after)).mask.voxels, relabelled(*after).voxels)
    assert np.array_equal(edited(MASK, relabelled(1, 0, 2, 3)).mask.voxels, relabelled(1, 0, 3, 4).voxels)


SIZES = dict(enumerate([1500, 170, 150, 250, 70, 35, 300, 0, 90, 60, 25, 4, 5], 1))  # with no oesophagus in view


@pytest.mark.parametrize(
    ("changes", "is_clear"),
    [
        ({6: 0}, True),
        ({6: 0, 1: 1400, 14: 20}, True),
        ({2: 150, 3: 170}, True),
        ({8: 10, 13: 0}, True),
        ({label: size + 2 for label, size in SIZES.items() if size}, True),
        ({2: 0, 3: 140}, False),
        ({label: size + 2 for label, size in SIZES.items() if size} | {6: 0}, False),
    ],
)
def test_thirteen_organs_that_were_edited_and_closed_up_keep_their_numbers_or_are_refused(changes, is_clear):
    def mask_of(sizes):
        voxels = np.zeros(MASK.voxels.size, np.uint8)
        voxels[: sum(sizes.values())] = np.repeat(list(sizes), list(sizes.values()))
        return replace(MASK, voxels=voxels.reshape(MASK.voxels.shape), names={})

    names, earlier, meant = (
        dict(zip(SIZES, ORGANS, strict=False)),
        measure_organs(SCAN, mask_of(SIZES)),
        mask_of(SIZES | changes),
    )
    saved = replace(meant, voxels=np.searchsorted(np.unique(meant.voxels), meant.voxels).astype(np.uint8))
    if is_clear:
        assert np.array_equal(edited_result(SCAN, saved, names, earlier=earlier).mask.voxels, meant.voxels)
    else:
        with pytest.raises(InputError, match="renumbered"):
            edited_result(SCAN, saved, names, earlier=earlier)


def test_a_result_takes_organs_as_text_and_refuses_unknown_names():
    result = edited_result(SCAN, MASK)
    assert [organ.organ for organ in result.chosen("liver,spleen", "tg263").organs] == ["Liver", "Spleen"]
    with pytest.raises(InputError, match="tg263"):
        result.chosen(names="TotalSegmentator")


def test_a_mask_on_another_grid_is_resampled_with_a_finding():
    result = edited_result(SCAN, make_phantom(grid=phantom_grid((50, 80, 90), (3, 2.9, 3.1)))[1])
    assert {organ.organ: organ.volume_ml for organ in result.organs} == pytest.approx(VOLUMES, rel=0.05)
    assert [finding.code for finding in result.findings] == ["mask_resampled"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("measure scan.nii.gz far.nii.gz -o x.csv", "far.nii.gz: 100% of the mask lies outside the scan"),
        ("measure mask.nii.gz positive.nii.gz -o x.csv", "as a scan does"),
        ("measure scan.nii.gz mask.nii.gz -o x.csv --labels liver", "not NUMBER:NAME"),
        ("measure scan.nii.gz mask.nii.gz -o mask.nii.gz", "would replace an input"),
        ("segment scan.nii.gz -o x.nii.gz --organs liver,heart", "no 'heart'; choose from liver, "),
        ("segment scan.nii.gz -o x.nii.gz --split", "give a folder"),
        ("segment scan.nii.gz -o x --split --format seg", "writes label maps"),
        ("segment scan.nii.gz -o x.nii.gz --probabilities x.nii.gz", "same file name"),
        ("segment scan.nii.gz -o x.nii.gz --probabilities x.npy", "a NIfTI file"),
        ("segment liver.nii.gz -o . --split", "would replace an input"),
    ],
)
def test_refusals(run, tmp_path, line, cause):
    affine = MASK.grid.affine.copy()
    affine[2, 3] += 400
    write_volume(replace(MASK, grid=Grid(MASK.grid.shape, affine)), tmp_path / "far.nii.gz")
    write_volume(replace(SCAN, voxels=SCAN.voxels + 2000), tmp_path / "positive.nii.gz")
    shutil.copy("scan.nii.gz", "liver.nii.gz")
    with pytest.raises(SystemExit, match=cause):
        run(line)
    assert not list(tmp_path.glob("x*"))


def test_identifiers_appear_only_when_asked_for(run, tmp_path):
    write_series(SCAN, tmp_path / "study", PatientID="=P17", AccessionNumber="0042", StudyDate="20200304")
    image = dcmread(next((tmp_path / "study").iterdir()))
    run("segment study -o a.nii.gz --volumes a.csv")
    run("measure study a.nii.gz -o b.csv --identifiers")
    expected = ["'=P17", "0042", "20200304", image.StudyInstanceUID, image.SeriesInstanceUID]
    assert [rows("b.csv")[0][column] for column in IDENTIFIERS] == expected
    assert not {*expected, *IDENTIFIERS} & {cell for row in rows("a.csv") for item in row.items() for cell in item}


def test_failures_verdicts_and_the_wide_table(tmp_path):
    cases = {
        "ct": Record(organs=[OrganMeasurement(1, "liver", 1500, 60)], modality="CT", extra={"verdict": "accepted"}),
        "mr": Record(organs=[OrganMeasurement(1, "liver", 1400, 310, length_mm=150)], modality="MR"),
        "bad": Record(failure="it is blank"),
    }
    write_volumes(cases, tmp_path / "long.csv")
    write_wide(cases, tmp_path / "wide.csv")
    for first, _, last in rows(tmp_path / "long.csv"), rows(tmp_path / "wide.csv"):
        assert (first["verdict"], last["status"], last["warnings"]) == ("accepted", "failed", "it is blank")
    wide = rows(tmp_path / "wide.csv")
    columns = ["liver_status", "liver_cut_off", "liver_volume_ml", "liver_mean_hu", "liver_mean_au", "liver_length_mm"]
    assert list(wide[0])[-6:] == columns
    assert [[row[column] for column in columns] for row in wide] == [
        ["found", "False", "1500.0", "60.0", "", ""],
        ["found", "False", "1400.0", "", "310.0", "150.0"],
        [""] * 6,
    ]


def test_organs_keep_their_numbers_and_split_files_have_totalsegmentators_names(run, tmp_path):
    run("segment scan.nii.gz -o all.nii.gz")
    run("segment scan.nii.gz -o two.nii.gz --organs spleen,Kidney_L --names tg263 --volumes two.csv")
    run("segment scan.nii.gz -o parts --split --names totalsegmentator")
    whole = voxels("all.nii.gz")
    assert np.array_equal(voxels("two.nii.gz"), np.where(whole >= 3, whole, 0))
    assert read_mask(tmp_path / "two.nii.gz").names == {3: "Kidney_L", 4: "Spleen"}
    assert [row["organ"] for row in rows("two.csv") if row["length_mm"]] == ["Kidney_L", "Spleen"]
    assert len(list((tmp_path / "parts").iterdir())) == 4
    for label, name in enumerate(["liver", "kidney_right", "kidney_left", "spleen"], 1):
        assert np.array_equal(voxels(f"parts/{name}.nii.gz"), whole == label)
        assert np.array_equal(nib.load(f"parts/{name}.nii.gz").affine, nib.load("scan.nii.gz").affine)


def test_probabilities_agree_with_the_mask_and_with_python(run):
    mask = segment("scan.nii.gz", "model.onnx", organs=["spleen", "liver"], probabilities="p.nii.gz").get_fdata()
    stored, result = voxels("p.nii.gz"), Model("model.onnx").run("scan.nii.gz")
    assert sitk.ReadImage("p.nii.gz").GetSize() == (*mask.shape, 2)
    for frame, (label, organ) in enumerate([(1, "liver"), (4, "spleen")]):
        assert abs(stored[..., frame] - result.to_nibabel(organ).get_fdata()).max() < 0.002
        assert (mask[stored[..., frame] > 0.51] == label).all() and stored[..., frame][mask == label].mean() > 0.8


def test_each_of_the_thirteen_organs_has_its_own_colour_code_and_names():
    assert len({colour(name, 1) for name in ORGANS}) == len({coding(name) for name in ORGANS}) == 13
    for name, organ in ORGANS.items():
        assert canonical_name(organ.totalsegmentator) == canonical_name(organ.tg263) == canonical_name(name) == name
        assert coding(organ.tg263).kind != TISSUE and len(organ.tg263) <= 16
    synonyms = ["Left Adrenal", "oesophagus", "IVC", "gall bladder"]
    assert [*map(canonical_name, synonyms)] == ["left_adrenal", "esophagus", "inferior_vena_cava", "gallbladder"]


def test_slicer_gets_each_segments_terminology_and_an_extent_that_crops_none(tmp_path):
    write_volume(MASK, tmp_path / "x.seg.nrrd")
    field = sitk.ReadImage(tmp_path / "x.seg.nrrd").GetMetaData
    assert field("Segment0_Extent") == "0 71 0 59 0 29"
    parts = field("Segment2_Tags").removeprefix("TerminologyEntry:").removesuffix("|").split("~")
    assert len(parts) == 7 and parts[2:4] == ["SCT^64033007^Kidney", "SCT^7771000^Left"]


def test_values_choose_the_model_and_a_scan_that_is_neither_is_refused():
    ct = SCAN.voxels.astype(np.float32)
    signal = np.random.default_rng(0).gamma(3, 80, ct.shape) * (ct > -500)
    assert [default_model(replace(SCAN, voxels=values)) for values in (ct, signal)] == ["ct", "mr"]
    rescaled = [ct + 1024, (ct - ct.mean()) / ct.std(), (ct - ct.min()) / np.ptp(ct), ct.clip(-160, 240) + 160]
    for values in (*rescaled, MASK.voxels):
        with pytest.raises(InputError, match="not the Hounsfield units"):
            default_model(replace(SCAN, voxels=values))
