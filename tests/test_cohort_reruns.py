"""Running a cohort again, after people and other runs have changed things. No work may be lost."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import write_series
from test_cohort import SCANS, fill, table

from sgunet_plugin import InputError
from sgunet_plugin.cli import main
from sgunet_plugin.cohort import run as run_module
from sgunet_plugin.cohort.run import segment_cohort
from sgunet_plugin.guard import digest
from sgunet_plugin.imaging.io import read_mask, write_volume


@pytest.fixture
def run(tmp_path, phantom_model, monkeypatch):
    """The working folder has two scans in `scans`, and their masks go to `out`."""
    monkeypatch.chdir(tmp_path)
    fill(tmp_path / "scans", 2)
    return lambda scans="scans", model=phantom_model, **more: segment_cohort(scans, "out", model, threads=2, **more)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def other_model(tmp_path, phantom_model):
    (tmp_path / "other.onnx").write_bytes(phantom_model.read_bytes().replace(b"spleen", b"muscle"))
    return tmp_path / "other.onnx"


def contents(folder, pattern="*.*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


def rows(out, case):
    return {row["organ"]: row for row in table(out) if row["case"] == case}


def halve_liver(path, target=None):
    """As an editor that drops the names, stores floats and changes the voxel order. Returns the millilitres left."""
    image = nibabel.load(path).as_reoriented([[2, -1], [0, 1], [1, -1]])
    voxels = image.get_fdata()
    liver = np.argwhere(voxels == 1)
    voxels[tuple(liver[: len(liver) // 2].T)] = 0
    nibabel.save(nibabel.Nifti1Image(voxels.astype(np.float32), image.affine), target or path)
    return (voxels == 1).sum() * abs(np.linalg.det(image.affine)) / 1000


def test_an_edited_mask_stays_and_is_measured_whatever_else_changes(run, out, other_model, tmp_path):
    run()
    before, pictures = rows(out, "case.0"), contents(out / "review")
    millilitres = halve_liver(out / "case.0.nii.gz")
    edited = (out / "case.0.nii.gz").read_bytes()
    shutil.copytree("scans", "copied", copy_function=shutil.copyfile)
    for options in {}, {}, {"model": other_model}, {"format": "nrrd"}, {"scans": "copied"}:
        summary, now = run(**options), rows(out, "case.0")
        assert (summary.edited, summary.failures, summary.warnings) == (1, [], [])
        assert (out / "case.0.nii.gz").read_bytes() == edited and not (out / "case.0.nrrd").exists()
        assert list(now) == list(before) and {row["status"] for row in now.values()} == {"edited"}
        assert float(now["liver"]["volume_ml"]) == pytest.approx(millilitres, abs=0.01)
        assert now["spleen"]["volume_ml"] == before["spleen"]["volume_ml"]
    redrawn = contents(out / "review")
    assert len(redrawn) == len(pictures) and len(set(redrawn.values()) - set(pictures.values())) >= 2
    (out / "case.0.nii.gz").unlink()
    assert run().segmented == 1 and rows(out, "case.0") == before


def test_an_edit_that_slicer_saved_beside_the_mask_is_taken_unless_both_are_edited(run, out, tmp_path):
    run()
    millilitres = halve_liver(out / "case.0.nii.gz", tmp_path / "edit.nii")
    sitk.WriteImage(sitk.ReadImage(tmp_path / "edit.nii", sitk.sitkUInt8), out / "case.0.seg.nrrd")
    assert run().edited == 1
    assert float(rows(out, "case.0")["liver"]["volume_ml"]) == pytest.approx(millilitres, abs=0.01)
    halve_liver(out / "case.0.nii.gz")
    assert "move all but one away" in run().failures[0] and rows(out, "case.0")[""]["status"] == "failed"
    (out / "case.0.seg.nrrd").unlink()
    assert run().edited == 1


def test_a_mask_that_is_edited_after_a_run_in_another_format_stays(run, out):
    run()
    run(format="nrrd")
    millilitres = halve_liver(out / "case.0.nii.gz")
    assert [run(format=format).edited for format in ("nrrd", "nii.gz")] == [1, 1]
    assert float(rows(out, "case.0")["liver"]["volume_ml"]) == pytest.approx(millilitres, abs=0.01)


@pytest.mark.parametrize("format", ["seg", "rtstruct"])
def test_an_edit_that_is_saved_as_dicom(run, out, tmp_path, phantom_model, format):
    write_series(SCANS[0], tmp_path / "dicom" / "p")
    segment_cohort("dicom", "maps", phantom_model)
    millilitres = halve_liver(tmp_path / "maps" / "p.nii.gz")
    run("dicom", format=format)
    main(f"convert maps/p.nii.gz --scan dicom/p -o edited.dcm --format {format}".split())
    shutil.copyfile("edited.dcm", out / "p.dcm")
    assert run("dicom", format=format).edited == 1
    (liver,) = (row for row in table(out) if row["label"] == "1")
    assert float(liver["volume_ml"]) == pytest.approx(millilitres, rel=0.01)


def test_an_edited_organ_that_the_editor_also_renumbered(run, out):
    run(organs=["liver", "spleen"])
    before, image = rows(out, "case.0"), nibabel.load(out / "case.0.nii.gz")
    voxels = np.asarray(image.dataobj).clip(max=2)
    voxels[tuple(np.argwhere(voxels == 2)[0])] = 0
    nibabel.save(nibabel.Nifti1Image(voxels, image.affine), out / "case.0.nii.gz")
    run(organs=["liver", "spleen"])
    spleen = rows(out, "case.0")["spleen"]
    assert float(spleen["volume_ml"]) == pytest.approx(
        float(before["spleen"]["volume_ml"]) - SCANS[0].grid.voxel_ml, abs=0.01
    )
    assert spleen["findings"] == "mask_renumbered"


def test_one_edited_organ_of_a_split_mask(run, out):
    run(split=True)
    before, millilitres = rows(out, "case.0"), halve_liver(out / "case.0" / "liver.nii.gz")
    assert run(split=True).edited == run(split=True).edited == 1
    now = rows(out, "case.0")
    assert float(now["liver"]["volume_ml"]) == pytest.approx(millilitres, abs=0.01)
    assert now["spleen"]["volume_ml"] == before["spleen"]["volume_ml"]


def test_an_edit_that_cannot_be_read_stays_and_its_scan_fails(run, out):
    run()
    (out / "case.0.nii.gz").write_text("edited")
    assert "move it away" in run().failures[0] and list(rows(out, "case.0")) == [""]
    assert (out / "case.0.nii.gz").rename("away").read_text() == "edited"
    assert run().segmented == 1


def test_an_edit_is_not_measured_on_another_scan_but_set_aside(run, out, tmp_path):
    run()
    halve_liver(out / "case.0.nii.gz")
    edited = contents(out, "case.0.*")
    write_volume(SCANS[2], tmp_path / "scans" / "case.0.nii.gz")
    assert (run().edited, contents(out, "set_aside/*/*")) == (0, edited)
    assert "set_aside" in rows(out, "case.0")["liver"]["findings"]


def test_an_edited_table_or_page_is_set_aside_but_not_a_copied_one(run, out, other_model):
    run()
    shutil.copytree(out.rename("first"), out, copy_function=shutil.copyfile)
    assert run(model=other_model).warnings == []
    edited = {name: (out / name).read_bytes() + b"mine" for name in ("volumes.csv", "volumes_wide.csv", "index.html")}
    for name, content in edited.items():
        (out / name).write_bytes(content)
    assert len(run().warnings) == 3 and contents(out, "set_aside/*/*") == edited
    assert "spleen" in rows(out, "case.0")


def test_a_model_that_refuses_the_scans_leaves_their_masks_and_rows(run, out):
    run()
    before = contents(out)
    assert len(run(model="mr").failures) == 2 and contents(out) == before
    assert run().already_done == 2


def test_a_second_cohort_is_refused_if_it_shares_a_name_and_else_joins_the_table(run, out, tmp_path):
    run()
    before = contents(out)
    write_volume(SCANS[2], tmp_path / "second" / "case.1.nii.gz")
    for _ in "readable", "empty":
        with pytest.raises(InputError, match="another scan of that name"):
            run("second")
        assert contents(out) == before
        (tmp_path / "second" / "case.1.nii.gz").write_bytes(b"")
    write_volume(SCANS[2], tmp_path / "third" / "a.nii.gz")
    run("third")
    numbers = {row["case"]: row["case_number"] for row in table(out)}
    assert numbers == {"a": "3", "case.0": "1", "case.1": "2"}
    halve_liver(out / "case.0.nii.gz")
    assert "has changed" in run("third").warnings[0] and not rows(out, "case.0")


def test_a_moved_cohort_is_not_segmented_again_and_a_removed_scan_leaves_the_table(run, out, tmp_path):
    run()
    shutil.copytree("scans", "moved", copy_function=shutil.copyfile, ignore=lambda *_: ["case.1.nii.gz"])
    shutil.rmtree("scans")
    summary = run("moved")
    assert (summary.segmented, summary.already_done) == (0, 1)
    assert {row["case"] for row in table(out)} == {"case.0"} and (out / "case.1.nii.gz").exists()


@pytest.mark.parametrize("shards", [[None], ["1/2", "2/2"]])
def test_permissions_that_change_during_the_run_do_not_cost_the_table(run, out, tmp_path, monkeypatch, shards):
    def update(entry, request, real=run_module.update):
        outcome = real(entry, request)
        entry.origin.chmod(0o400)
        return outcome

    monkeypatch.setattr(run_module, "update", update)
    assert [run(shard=shard) for shard in shards][-1].table and len(table(out)) == 8
    assert run().segmented == 0


def test_two_runs_at_once_both_finish_and_share_the_work(run, out, tmp_path):
    fill(tmp_path / "scans", 6)
    (out / ".partial-busy").mkdir(parents=True)
    with ThreadPoolExecutor(2) as pool:
        summaries = [future.result() for future in [pool.submit(run), pool.submit(run)]]
    assert all(one.table and not one.failures and not one.warnings for one in summaries)
    assert sum(one.segmented for one in summaries) == 6 and len(table(out)) == 24
    assert (out / ".partial-busy").exists() and len(contents(out / "review")) == 18


def test_choosing_a_series_for_one_study_costs_the_others_nothing(run, out, tmp_path):
    write_series(SCANS[0], tmp_path / "scans" / "one", SeriesNumber=7)
    for number in 2, 3:
        write_series(
            SCANS[number], tmp_path / "scans" / "two" / str(number), StudyInstanceUID="1.2", SeriesNumber=number
        )
    assert "--series N" in run().failures[0]
    run(series=2)
    assert {row["case"] for row in table(out) if row["organ"]} == {"case.0", "case.1", "one", "two_series2"}
    halve_liver(out / "two_series2.nii.gz")
    assert "edited, but not in the table" in run(series=3).warnings[0]
    summary = run(series="all")
    assert (summary.segmented, summary.edited, summary.failures) == (0, 1, [])


def test_a_folder_from_the_first_release_is_taken_over_with_nothing_lost(run, out, tmp_path):
    for number in 2, 3:
        write_series(SCANS[number], tmp_path / "scans" / "p" / str(number), StudyInstanceUID="1.2", SeriesNumber=number)
    run(series="all")
    shutil.rmtree(out / ".sgunet")
    (out / ".sgunet").mkdir()
    for number in 2, 3:
        (out / f"p_series{number}.nii.gz").rename(out / f"p_series{number - 1}.nii.gz")
    for entry, names in {"case.0": ["case.0"], "case.1": ["case.1"], "p": ["p_series1", "p_series2"]}.items():
        organs = [{"label": 1, "organ": "liver", "volume_ml": 1.0, "mean_intensity": 1.0, "cut_off": False}]
        shared = {"source": "", "modality": "CT", "organs": organs, "warnings": []}
        cases = [shared | {"name": n, "mask": f"{n}.nii.gz", "mask_digest": digest(out / f"{n}.nii.gz")} for n in names]
        receipt = {"fingerprint": "f", "series": None, "finished": True, "cases": cases, "failures": []}
        (out / ".sgunet" / f"{entry}.json").write_text(json.dumps(receipt))
    for name in "case.0", "p_series2":
        halve_liver(out / f"{name}.nii.gz")
    (out / "volumes.csv").write_text("the old table")
    before = contents(out, "*.gz")
    summary = run(series="all")
    assert (summary.segmented, summary.edited, summary.failures) == (3, 1, [])
    assert contents(out, "case.0.*") | contents(out, "set_aside/0.1.0/*") == before
    assert contents(out, "set_aside/*/*.csv") == {"volumes.csv": b"the old table"}
    assert rows(out, "case.0")["liver"]["status"] == "edited" and not (out / "p_series1.nii.gz").exists()
    assert read_mask(out / "p_series2.nii.gz").names and run(series="all").warnings == []
