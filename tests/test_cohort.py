import csv
import os
import shutil
import subprocess
import sys
import time
import unicodedata
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import make_enhanced, make_slices, save, write_series
from dicom_readers import read_seg
from hypothesis import given
from hypothesis import strategies as st

from sgunet_plugin import InputError
from sgunet_plugin.cli import main
from sgunet_plugin.cohort.entries import list_entries
from sgunet_plugin.cohort.run import segment_cohort
from sgunet_plugin.datasets.phantoms import make_phantom
from sgunet_plugin.imaging.io import read_mask, write_volume
from sgunet_plugin.inference.model import Model

EXAMPLES = Path(__file__).parents[1] / "examples"
SCANS = [make_phantom(seed)[0] for seed in range(4)]


@pytest.fixture(scope="module")
def masks(phantom_model):
    model = Model(phantom_model, 1)
    return [model.run([scan]).mask.voxels for scan in SCANS]


@pytest.fixture
def scans(tmp_path):
    (tmp_path / "scans").mkdir()
    return tmp_path / "scans"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(scans, out, phantom_model):
    return lambda model=phantom_model, **options: segment_cohort(scans, out, model, threads=2, **options)


def fill(folder, count):
    for index in range(count):
        write_volume(SCANS[index % len(SCANS)], folder / f"case.{index}.nii.gz")


def written(folder, pattern="*.nii.gz"):
    return {path.name.removesuffix(pattern[1:]): path.stat().st_mtime_ns for path in folder.glob(pattern)}


def table(folder, name="volumes.csv"):
    return list(csv.DictReader((folder / name).read_text().splitlines()))


def assert_masks(folder, expected):
    assert set(written(folder)) == set(expected) == {row["case"] for row in table(folder) if row["organ"]}
    for name, mask in expected.items():
        np.testing.assert_array_equal(read_mask(folder / f"{name}.nii.gz").voxels, mask)


def test_a_mixed_folder_with_bad_scans(sgunet, phantom_model, scans, masks, tmp_path):
    write_volume(SCANS[0], scans / "a 1.é.nii.gz")
    write_volume(SCANS[1], scans / "site" / "ct.nrrd")
    write_series(SCANS[2], scans / "p1" / "DICOM" / "SE2")
    write_series(SCANS[3], tmp_path / "p2")
    shutil.make_archive(scans / "p2", "zip", tmp_path / "p2")
    write_series(SCANS[0], scans / "damaged")[-1].write_bytes(b"")
    (scans / "cut.nii.gz").write_bytes((scans / "a 1.é.nii.gz").read_bytes()[:9000])
    (scans / "lost.nii.gz").symlink_to("nowhere")
    for junk in "README.txt", "._a.nii.gz", "site/ct.json":
        (scans / junk).write_text("junk")
    out = scans / "masks"
    for summary in "4 segmented, 0 already done, 3 failed", "0 segmented, 4 already done, 3 failed":
        result = sgunet("segment", scans, "-o", out, "--model", phantom_model, "--threads", 2)
        assert result.returncode == 1 and summary in result.stdout and "[7/7]" in result.stderr
        errors = [line for line in result.stderr.splitlines() if not line.startswith("[")]
        assert [line.split(": ")[1] for line in errors] == [
            str(scans / n) for n in ("cut.nii.gz", "damaged", "lost.nii.gz")
        ]
        assert "IM0029.dcm is empty" in errors[1]
    assert_masks(out, dict(zip(["a 1.é", "site_ct", "p1", "p2"], masks, strict=True)))
    failed = {row["case"]: row["warnings"] for row in table(out) if row["status"] == "failed"}
    assert set(failed) == {"cut", "damaged", "lost"} and "IM0029.dcm is empty" in failed["damaged"]
    wide = table(out, "volumes_wide.csv")
    assert len(wide) == 7 and [row["case"] for row in wide if row["liver_volume_ml"]] == [
        "a 1.é",
        "p1",
        "p2",
        "site_ct",
    ]
    liver = next(row for row in table(out) if row["case"] == "site_ct")
    assert liver["source"] == "site/ct.nrrd"
    assert float(liver["volume_ml"]) == pytest.approx((masks[1] == 1).sum() * SCANS[1].grid.voxel_ml, abs=0.01)
    assert "PHANTOM-ID" not in "".join(p.read_text() for p in out.rglob("*") if p.suffix in (".html", ".csv", ".json"))


NAMES = st.sampled_from(["a", "A", "a_b", "a/b", "é", "e\u0301", "a_series1", "a_series1/c", "x" * 240, "x" * 241])


@given(st.sets(st.tuples(NAMES, st.sampled_from([".nii", ".nii.gz", ".NII", ".zip"])), min_size=1))
def test_no_two_scans_share_a_name(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("names")
    for name, suffix in files:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}{suffix}").touch()
    entries = list_entries(folder, 1)
    names = [entry.name for entry in entries] + [f"{entry.name}_series1" for entry in entries if entry.kind == "export"]
    assert len(entries) == len(list(folder.rglob("*.*")))
    assert len({unicodedata.normalize("NFC", name).lower() for name in names}) == len(names)
    assert max(len(f"{name}.nii.gz".encode()) for name in names) <= 255


def test_a_case_with_several_channels_is_one_entry(scans):
    for name in "a_0000", "a_0001", "b_0000", "b_0001":
        (scans / f"{name}.nii.gz").touch()
    listed = {entry.name: [Path(path).name for path in entry.paths] for entry in list_entries(scans, 2)}
    assert listed == {name: [f"{name}_0000.nii.gz", f"{name}_0001.nii.gz"] for name in "ab"}


def test_studies_are_told_apart_however_their_files_are_spread(run, scans, out, masks):
    images = [image for scan in SCANS[:3] for image in make_slices(scan)]
    for part in range(4):
        save(images[23 * part : 23 * part + 23], scans / f"disc{part}", "IM{}")
    save([make_enhanced(make_slices(SCANS[3]))], scans / "frames", "whole.dcm")
    (scans / "frames" / "empty.dcm").touch()
    summary = run()
    assert len(summary.failures) == 1 and "empty.dcm: it is empty" in summary.failures[0]
    found = sorted(read_mask(path).voxels.tobytes() for path in out.glob("*.nii.gz"))
    assert found == sorted(mask.tobytes() for mask in masks) and "frames_whole" in written(out)


def test_patients_who_were_given_the_same_uids_stay_apart(run, scans, out, masks):
    uids = {"StudyInstanceUID": "1.1", "SeriesInstanceUID": "1.2", "FrameOfReferenceUID": "1.3"}
    for index in 0, 1:
        images = list(make_slices(SCANS[index], **uids))
        for part in 0, 1:
            save(images[15 * part : 15 * part + 15], scans / f"p{index}" / f"disc{part}")
    shutil.copytree(scans / "p0", scans / "copy")
    assert run().failures == []
    assert_masks(out, {"p0": masks[0], "p1": masks[1], "copy": masks[0]})


@pytest.mark.parametrize("zipped", [False, True])
def test_several_series_are_never_chosen_silently(phantom_model, scans, out, masks, zipped):
    write_series(SCANS[0], scans / "p1", StudyInstanceUID="1.1")
    for number in 1, 2:
        write_series(SCANS[number], scans / "p2" / str(number), StudyInstanceUID="1.2", SeriesNumber=number)
    save([next(make_slices(SCANS[0], StudyInstanceUID="1.2"))], scans / "p2" / "picture")
    source = shutil.make_archive(scans, "zip", scans) if zipped else scans
    first = segment_cohort(source, out, phantom_model, format="seg")
    assert first.segmented == 1 and len(first.failures) == 1 and "--series all" in first.failures[0]
    second = segment_cohort(source, out, phantom_model, format="seg", series="all")
    assert (second.segmented, second.already_done, second.failures) == (2, 1, [])
    found = sorted(read_seg(path, SCANS[0].grid).astype(np.uint8).tobytes() for path in out.glob("*.dcm"))
    assert found == sorted(mask.tobytes() for mask in masks[:3])
    assert zipped or set(written(out, "*.dcm")) == {"p1", "p2_series1", "p2_series2"}


def test_each_study_gets_its_best_series(run, scans, out, masks):
    study = {"StudyInstanceUID": "1.2", "FrameOfReferenceUID": "1.3"}
    write_series(SCANS[0], scans / "p" / "sharp", **study, SeriesNumber=2, ConvolutionKernel="B70f")
    write_series(SCANS[0], scans / "p" / "soft", **study, SeriesNumber=3)
    assert run().failures == []
    assert_masks(out, {"p_series3": masks[0]})


def test_a_headers_voxels_and_slicers_segments_are_not_scans_of_their_own(run, scans, out, masks, phantom_model):
    write_volume(SCANS[0], scans / "a.nrrd")
    write_volume(make_phantom(0)[1], scans / "a.seg.nrrd")
    sitk.WriteImage(sitk.ReadImage(scans / "a.nrrd"), header := scans / "b.mhd")
    header.write_text(header.read_text().replace("b.raw", "voxels.raw"))
    (scans / "b.raw").rename(scans / "voxels.raw")
    assert run().failures == []
    assert_masks(out, {"a": masks[0], "b": masks[0]})
    header.write_text(header.read_text().replace("voxels.raw", "voxels.nii"))
    voxels = (scans / "voxels.raw").rename(scans / "voxels.nii")
    with pytest.raises(SystemExit, match="would replace an input"):
        main(["segment", str(header), "-o", str(voxels), "--model", str(phantom_model)])


def test_a_study_lost_inside_a_zip_is_a_failure(phantom_model, scans, out):
    write_series(SCANS[0], scans / "good")
    save([next(make_slices(SCANS[1]))], scans / "one_slice")
    summary = segment_cohort(shutil.make_archive(scans, "zip", scans), out, phantom_model)
    assert summary.segmented == 1 and len(summary.failures) == 1 and "single slice" in summary.failures[0]


def test_only_what_is_missing_or_outdated_is_done_again(run, scans, out, masks, phantom_model, tmp_path):
    fill(scans, 5)
    for index in 0, 1:
        write_volume(SCANS[index], scans / f"raw{index}.nii")
    run()
    before = written(out)
    (out / "case.0.nii.gz").unlink()
    (out / "case.1.nii.gz").write_bytes(b"")
    (out / ".sgunet" / "case.3.json").write_text("{")
    status = (scans / "raw0.nii").stat()
    shutil.copyfile(scans / "raw1.nii", scans / "raw0.nii")
    os.utime(scans / "raw0.nii", ns=(status.st_atime_ns, status.st_mtime_ns))
    (scans / "case.4.nii.gz").write_bytes(b"")
    summary = run()
    assert (summary.segmented, summary.already_done, len(summary.failures)) == (4, 2, 1)
    assert {name for name, _ in written(out).items() & before.items()} == {"case.2", "case.4", "raw1"}
    (out / "case.4.nii.gz").unlink()  # it stayed, but its scan's row is a failed one
    np.testing.assert_array_equal(read_mask(next(out.glob("set_aside/*/raw0.nii.gz"))).voxels, masks[0])
    assert_masks(out, {f"case.{i}": masks[i] for i in range(4)} | {"raw0": masks[1], "raw1": masks[1]})
    other = tmp_path / "other.onnx"
    other.write_bytes(phantom_model.read_bytes())
    assert run(other).segmented == 0
    other.write_bytes(phantom_model.read_bytes().replace(b"spleen", b"kidney"))
    assert run(other).segmented == 6 and "kidney" in {row["organ"] for row in table(out)}


@pytest.mark.parametrize("name", ["case.1.nii.gz", "volumes.csv", "index.html"])
def test_a_folder_of_the_users_own_labels_is_refused(run, scans, out, name):
    fill(scans, 2)
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name}: it would be replaced"):
        run()
    assert [path.read_text() for path in out.iterdir()] == ["mine"]


def test_after_kill_9_no_mask_is_half_written(run, phantom_model, scans, out, masks):
    fill(scans, 12)
    command = [sys.executable, "-m", "sgunet_plugin", "segment", scans, "-o", out, "--model", phantom_model]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while len(written(out)) < 3 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    survivors = written(out)
    assert 3 <= len(survivors) < 12
    for name in survivors:
        np.testing.assert_array_equal(read_mask(out / f"{name}.nii.gz").voxels, masks[int(name[5:]) % 4])
    (out / ".partial-left").mkdir()
    for leftover in out.rglob(".partial-*"):
        os.utime(leftover, (0, 0))
    assert run().already_done == len(survivors)
    assert_masks(out, {f"case.{index}": masks[index % 4] for index in range(12)})
    assert not [*out.rglob(".partial-*"), *out.rglob("*.work")]


def test_a_full_disk_stops_the_run_and_leaves_only_whole_files(run, scans, out, masks, monkeypatch):
    fill(scans, 4)
    calls = iter(range(12))

    def fsync(descriptor):
        if next(calls, None) is None:
            raise OSError(28, os.strerror(28))

    with monkeypatch.context() as patch, pytest.raises(InputError, match="the disk is full"):
        patch.setattr(os, "fsync", fsync)
        run()
    assert not list(out.rglob(".partial-*")) and not (out / "volumes.csv").exists()
    survivors = len(written(out))
    assert 0 < survivors == run().already_done < 4
    assert_masks(out, {f"case.{index}": mask for index, mask in enumerate(masks)})


@pytest.mark.parametrize("first", [0, 1])
def test_shards_share_out_the_scans_and_the_last_writes_the_table(run, scans, out, masks, first):
    fill(scans, 4)
    (scans / "bad.nii").touch()
    summaries = [run(shard=f"{first + index}/3") for index in range(3)]
    assert [bool(summary.table) for summary in summaries] == [False, False, True]
    assert sum(s.segmented for s in summaries) == 4 and sum(len(s.failures) for s in summaries) == 1
    assert_masks(out, {f"case.{index}": mask for index, mask in enumerate(masks)})
    merged = table(out)
    assert run().segmented == 0 and table(out) == merged


@pytest.mark.parametrize("shard", ["4/3", "0/0", "-1/3", "1", "a/b"])
def test_a_bad_shard_is_refused(run, shard):
    with pytest.raises(InputError, match="must be I/N"):
        run(shard=shard)


def test_an_output_folder_that_holds_inputs_or_an_empty_cohort_is_refused(run, phantom_model, scans, out):
    with pytest.raises(InputError, match="holds no NIfTI"):
        run()
    fill(scans / "site", 1)
    for source in scans, scans / "site":
        with pytest.raises(InputError, match="holds the input"):
            segment_cohort(source, scans / "site", phantom_model)
    assert not out.exists() and len(list(scans.rglob("*"))) == 2


def test_each_scan_gets_its_modalitys_model_and_those_of_the_chosen_organs_that_it_has(run, scans, out):
    signal = replace(SCANS[0], voxels=(SCANS[0].voxels + 200).clip(0))
    write_series(SCANS[0], scans / "ct")
    write_series(signal, scans / "mr", Modality="MR")
    shading = np.linspace(0.2, 1, signal.grid.shape[2], dtype=np.float32)
    write_volume(replace(signal, voxels=signal.voxels * shading), scans / "mr_file.nii")
    write_volume(make_phantom(0)[1], scans / "neither.nii")
    with pytest.raises(InputError, match="is no 'livre'"):
        run(None, organs=["livre"])
    assert run(None, organs=["pancreas", "Liver"]).segmented == 3
    rows = [" ".join(row[key] for key in ("case", "modality", "organ")).strip() for row in table(out)]
    assert rows == ["ct CT liver", "ct CT pancreas", "mr MR liver", "mr_file MR liver", "neither"]


def test_files_that_look_like_scans_get_a_line_and_a_row_until_the_remedy_is_followed(run, scans, out):
    write_volume(SCANS[0], scans / "a.nii.gz")
    write_series(SCANS[1], scans / "p1")
    save(list(make_slices(SCANS[2])), scans / "p2", "I{}.img")
    sitk.WriteImage(sitk.ReadImage(scans / "a.nii.gz"), scans / "pair.mhd")
    unread = ["a.mgz", "b.nii.bz2", "lone.img", "p1/export.tar.gz"]
    for name in [*unread, "notes.csv.gz", "picture.png"]:
        (scans / name).write_bytes(b"x" * 999)
    for name in "loop", "loop.nii.gz":
        (scans / name).symlink_to(name)
    unread += ["loop", "loop.nii.gz"]
    summary = run()
    assert [line.split(": ")[0] for line in summary.failures] == [
        str(scans / name) for name in sorted(unread, key=lambda n: f"{n}:")
    ]
    assert {row["source"] for row in table(out) if row["status"] == "failed"} == set(unread)
    assert len(written(out)) == 4
    for name in unread:
        (scans / name).unlink()
    assert (run().failures, set(written(out))) == ([], {"a", "p1", "p2", "pair"})
    (scans / "pair.raw").write_bytes(SCANS[0].voxels[::-1].tobytes())
    assert run().segmented == 1


def test_identifiers_come_and_go_without_segmenting_again(run, scans, out):
    write_series(SCANS[0], scans / "good")
    write_series(SCANS[1], scans / "damaged")[-1].write_bytes(b"")
    run()
    assert run(identifiers=True).segmented == 0
    for name in "volumes.csv", "volumes_wide.csv":
        assert {(row["case"], row["patient_id"]) for row in table(out, name)} == {
            (n, "PHANTOM-ID") for n in ("good", "damaged")
        }
    assert run().segmented == 0
    assert not any(b"PHANTOM-ID" in path.read_bytes() for path in out.rglob("*") if path.is_file())


def test_split_masks_names_and_probabilities(phantom_model, scans, masks, capsys):
    write_series(SCANS[0], scans / "p0")
    write_volume(SCANS[1], scans / "review.nii.gz")
    out, probabilities = scans / "out", scans / "probabilities"
    options = ["--model", str(phantom_model), "--split", "--names", "totalsegmentator", "--organs", "liver,left_kidney"]
    command = ["segment", str(scans), "-o", str(out), *options, "--probabilities"]
    with pytest.raises(SystemExit, match="need a folder"):
        main([*command, "p.nii.gz"])
    for summary in "2 segmented", "2 already done":
        main([*command, str(probabilities)])
        assert summary in capsys.readouterr().out
    for name, mask in zip(dict.fromkeys(row["case"] for row in table(out)), masks[:2], strict=True):
        assert set(written(out / name)) == {"liver", "kidney_left"}
        np.testing.assert_array_equal(read_mask(out / name / "kidney_left.nii.gz").voxels, mask == 3)
        assert nibabel.load(probabilities / f"{name}.nii.gz").get_fdata().T[1][mask == 3].mean() > 0.8
    main(["segment", str(scans / "p0"), "-o", str(scans / "alone"), *options])
    assert set(written(scans / "alone")) == {"liver", "kidney_left"}


@pytest.mark.full
def test_the_slurm_script_with_its_tasks_running_at_once(phantom_model, scans, out, masks):
    fill(scans, 4)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [EXAMPLES / "slurm_cohort.sh", scans, out, "--model", phantom_model]
    variables = os.environ | {"PATH": path, "SLURM_ARRAY_TASK_COUNT": "2"}
    tasks = [subprocess.Popen(command, env=variables | {"SLURM_ARRAY_TASK_ID": index}) for index in "12"]
    assert [task.wait() for task in tasks] == [0, 0]
    assert_masks(out, {f"case.{index}": mask for index, mask in enumerate(masks)})


@pytest.mark.full
def test_the_dask_example(phantom_model, scans, out, masks):
    fill(scans, 4)
    (scans / "bad.nii").touch()
    command = [sys.executable, EXAMPLES / "dask_cohort.py", scans, out, "--model", phantom_model, "--shards", "3"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and "4 segmented, 1 failed" in result.stdout and "bad.nii" in result.stderr
    assert_masks(out, {f"case.{index}": mask for index, mask in enumerate(masks)})
