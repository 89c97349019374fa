"""The SEG, report, picture and contours that stand for a result in an archive."""

import csv
import json
import re
import subprocess
from dataclasses import replace

import highdicom
import pytest
from dicom_files import make_enhanced, make_slices, save, write_series
from pydicom import dcmread
from pydicom.sr.codedict import codes
from test_dicom_write import INVALID, program
from test_series_choice import NO_ORGANS, SCAN, TOP, TRUTH

from sgunet_plugin import Model
from sgunet_plugin.cli import main
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.io import write_volume
from sgunet_plugin.reports.dicom_results import result_files, write_results
from sgunet_plugin.reports.formats import RESULTS
from sgunet_plugin.reports.structured import write_failure

pytestmark = pytest.mark.filterwarnings("ignore:::pydicom")
GAP = Finding(Code.SLICE_GAP, "a gap – of 2×")


def written(result, folder):
    files = result_files(folder, "segmentation", RESULTS)
    write_results(result, files)
    return files


def groups_of(report):
    groups = highdicom.sr.srread(report).content.get_volumetric_roi_measurement_groups()
    return {group.tracking_identifier: group for group in groups}


def volumes_in(report):
    return {name: group.get_measurements(codes.SCT.Volume)[0].value for name, group in groups_of(report).items()}


@pytest.fixture(scope="module")
def model(phantom_model):
    return Model(phantom_model, 1)


@pytest.fixture(scope="module")
def result(model, tmp_path_factory):
    write_series(SCAN, folder := tmp_path_factory.mktemp("study"), SeriesNumber=4)
    return model.run(folder).noting(GAP)


@pytest.fixture(scope="module")
def files(result, tmp_path_factory):
    return written(result, tmp_path_factory.mktemp("results"))


def test_each_names_its_source_its_model_its_use_and_the_findings(result, files):
    objects = {format: dcmread(file) for format, file in files.items()}
    assert sorted(one.SeriesNumber for one in objects.values()) == [904001, 904002, 904003, 904004]
    assert len({one.SeriesDescription for one in objects.values()}) == 4
    for format, one in objects.items():
        assert re.fullmatch(r"SGU-Net research \w+ of #4: has warnings, check it", one.SeriesDescription)
        assert str(result.model) in one.SoftwareVersions
        for text in result.mask.header.slices[0].key.series_uid, "For research only", GAP.code, GAP.sentence:
            assert text.encode() in files[format].read_bytes()


def test_the_report_and_the_contours_hold_the_tables_volumes(result, files):
    volumes = pytest.approx({organ.organ: organ.volume_ml for organ in result.organs}, abs=0.006)
    assert volumes_in(files["sr"]) == volumes
    assert {roi.ROIName: roi.ROIVolume for roi in dcmread(files["rtstruct"]).StructureSetROISequence} == volumes
    seg = dcmread(files["seg"])
    for name, group in groups_of(files["sr"]).items():
        segment = group.referenced_segment
        assert segment.referenced_sop_instance_uid == seg.SOPInstanceUID
        assert seg.SegmentSequence[segment.referenced_segment_numbers[0] - 1].SegmentLabel == name


def test_only_the_same_work_has_the_same_uids(result, files, tmp_path):
    changed = replace(result, mask=replace(result.mask, voxels=result.mask.voxels[::-1]))
    runs = files, written(result, tmp_path / "again"), written(changed, tmp_path / "changed")
    first, again, other = ({dcmread(file).SOPInstanceUID for file in run.values()} for run in runs)
    assert first == again and len(first | other) == 8


def test_convert_writes_them_together_or_one_by_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_series(TOP, tmp_path / "study")
    write_volume(replace(TRUTH, voxels=TRUTH.voxels[:14], grid=TOP.grid), tmp_path / "mask.nii.gz")
    convert = ["convert", "mask.nii.gz", "--scan", "study", "--organs", "liver", "-o"]
    main([*convert, "results", "--results", "seg,sr,sc,rtstruct"])
    for format, file in result_files(tmp_path / "results", "segmentation", RESULTS).items():
        main([*convert, "one.dcm", "--format", format])
        assert dcmread("one.dcm").SOPInstanceUID == dcmread(file).SOPInstanceUID
    main(["measure", "study", "mask.nii.gz", "-o", "table.csv"])
    liver = next(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    report = tmp_path / "results" / "segmentation_report.dcm"
    assert volumes_in(report) == {"liver": pytest.approx(float(liver["volume_ml"]), abs=0.06)}
    evaluations = groups_of(report)["liver"].get_qualitative_evaluations()
    assert [one.value.value for one in evaluations if one.name.value == "status"] == ["edited", "cut_off"]
    for arguments, cause in [
        ("new --results sr", "add seg"),
        ("new.dcm --results seg", "give a folder"),
        ("new.nii.gz --format sr", "end the name in .dcm"),
        ("new --results seg,sr --scan mask.nii.gz", "not DICOM"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            main([*convert, *arguments.split()])
    assert not list(tmp_path.glob("new*"))


def assert_valid(path):
    report = subprocess.run([program("dciodvfy"), path], capture_output=True, text=True).stderr
    assert re.search("^(Segmentation|RTStructureSet|SCImage|EnhancedSR|BasicTextSR)$", report, re.MULTILINE), report
    assert "Error" not in report, report


@pytest.mark.full
@pytest.mark.parametrize("case", ["plain", "enhanced", "nothing found", "invalid values", "MR"])
def test_dciodvfy_finds_no_error(model, tmp_path, case):
    tags = {"invalid values": INVALID, "MR": {"Modality": "MR"}}.get(case, {})
    scan = {"nothing found": NO_ORGANS, "MR": replace(SCAN, voxels=(SCAN.voxels + 200).clip(0))}.get(case, SCAN)
    slices = list(make_slices(scan, **tags))
    save([make_enhanced(slices)] if case == "enhanced" else slices, tmp_path / "study")
    result = (Model("mr", 1) if case == "MR" else model).run(tmp_path / "study")
    write_failure(slices[0], GAP.sentence, tmp_path / "failure.dcm")
    for file in *written(result.noting(GAP), tmp_path).values(), tmp_path / "failure.dcm":
        assert_valid(file)


@pytest.mark.full
def test_dcmtk_and_dcmqi_read_a_real_studys_numbers_back(real_data, tmp_path):
    result = Model("ct").run(real_data / "studies" / "three_phase_liver", series=103)
    files = written(result, tmp_path)
    for file in files.values():
        assert_valid(file)
    volumes = {organ.organ: round(organ.volume_ml, 2) for organ in result.organs if organ.volume_ml is not None}
    dump = subprocess.run([program("dsrdump"), files["sr"]], capture_output=True, text=True, check=True).stdout
    assert list(map(float, re.findall(r'"Volume"\)="([\d.]+)" \(ml', dump))) == list(volumes.values())
    options = "--inputDICOM", files["sr"], "--outputMetadata", tmp_path / "report.json"
    subprocess.run([program("tid1500reader"), *options], capture_output=True, check=True)
    read = {
        group["TrackingIdentifier"]: float(item["value"])
        for group in json.loads((tmp_path / "report.json").read_text())["Measurements"]
        for item in group.get("measurementItems") or ()
        if item["quantity"]["CodeMeaning"] == "Volume"
    }
    assert read == volumes and volumes["liver"] > 1000
