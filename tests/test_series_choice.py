"""Which of a study's series is segmented when nobody says."""

from dataclasses import replace

import numpy as np
import pytest
from dicom_files import oriented_grid, write_series
from pydicom import dcmread
from test_dicom_series import raised

from sgunet_plugin import InputError, Model, segment
from sgunet_plugin.cli import main
from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.inference.job import model_opener
from sgunet_plugin.inference.scans import find_scan

SCAN, TRUTH = make_phantom(5)
STUDY = {"StudyInstanceUID": "1.2.3", "FrameOfReferenceUID": "1.2.4"}
DERIVED = {"ImageType": ["DERIVED", "SECONDARY"]}
THICK = make_phantom(5, phantom_grid((22, *SCAN.grid.shape[1:]), SCAN.grid.spacing * [30 / 22, 1, 1]))[0]
TOP = replace(SCAN, voxels=SCAN.voxels[:14], grid=replace(SCAN.grid, shape=(14, *SCAN.grid.shape[1:])))
LESS_CONTRAST = replace(SCAN, voxels=np.where(TRUTH.voxels == 1, SCAN.voxels - 15, SCAN.voxels))
NO_ORGANS = replace(SCAN, voxels=SCAN.voxels.clip(max=-20))


@pytest.fixture(scope="module")
def model(phantom_model):
    return Model(phantom_model, 1)


def write_study(folder, *scans):
    """Series 1, 2 and so on. Each is a volume, or a volume and its tags."""
    for number, scan in enumerate(scans, 1):
        volume, tags = scan if isinstance(scan, tuple) else (scan, {})
        write_series(volume, folder / str(number), **STUDY | {"SeriesNumber": number} | tags)
    return folder


def choose(folder, model, series=None):
    """The scan, and how many series the model was shown."""
    shown = []
    return find_scan(folder, series, lambda scan: shown.append(scan) or model), len(shown)


@pytest.mark.parametrize(
    ("other", "reason", "looks"),
    [
        ((SCAN, DERIVED), "derived from other images", 1),
        ((SCAN, {"ManufacturerModelName": "On-board Imager"}), "cone-beam CT", 1),
        ((SCAN, {"ConvolutionKernel": "B70f"}), "a sharp kernel", 2),
        (make_phantom(5, oriented_grid(phantom_grid((60, 30, 72), (4.5, 5.5, 4.5)), (90, 0, 0)))[0], "not axial", 2),
        (raised(TOP, 400), "another part of the body", 1),
        ((NO_ORGANS, {"FrameOfReferenceUID": "1.2.5", "SeriesDescription": "abdomen portal"}), "no organ is in it", 2),
        ((TOP, {"SliceThickness": 1, "FrameOfReferenceUID": "1.2.5"}), "less of the abdomen", 2),
        ((LESS_CONTRAST, {"SeriesDescription": "portal"}), "less contrast", 2),
        (THICK, "thicker slices", 2),
        ((SCAN, {"Modality": "MR"}), "the model cannot take it", 2),
    ],
)
def test_the_better_of_two_series_is_chosen_with_its_reason(tmp_path, model, other, reason, looks):
    scan, shown = choose(write_study(tmp_path, other, SCAN), model)
    assert scan.series.number == 2 and scan.why.startswith("chose [2] CT axial")
    assert scan.why.endswith(f"over [1] ({reason})") and not scan.findings
    assert shown <= looks


@pytest.mark.parametrize(
    ("times", "looks"), [(("101500", "101501"), 1), (("101500", "101540"), 2), (["000001"] * 2, 2)]
)
def test_a_thicker_reconstruction_of_the_same_pass_is_not_looked_at(tmp_path, model, times, looks):
    write_study(tmp_path, *((scan, {"AcquisitionTime": time}) for scan, time in zip((THICK, SCAN), times, strict=True)))
    scan, shown = choose(tmp_path, model)
    assert (scan.series.number, shown) == (2, looks)


def test_a_derived_series_is_taken_if_no_original_shows_the_abdomen(tmp_path, model):
    assert choose(write_study(tmp_path, NO_ORGANS, (SCAN, DERIVED)), model)[0].series.number == 2


def test_the_command_says_what_it_chose_and_segments_that(tmp_path, phantom_model, model, capsys):
    study = write_study(tmp_path / "study", LESS_CONTRAST, SCAN, (THICK, DERIVED))
    main(["segment", str(study), "-o", str(tmp_path / "x.dcm"), "--model", str(phantom_model)])
    said = "chose [2] CT axial 72×60×30 at 5.5 mm, over [1] (less contrast), [3] (derived from other images)"
    assert capsys.readouterr().err == f"{study}: {said}\n"
    source = dcmread(tmp_path / "x.dcm").ReferencedSeriesSequence[0].SeriesInstanceUID
    assert source == dcmread(study / "2" / "IM0000.dcm").SeriesInstanceUID
    expected = model.run(study, series=2).mask.voxels
    np.testing.assert_array_equal(model.run(study).mask.voxels, expected)
    np.testing.assert_array_equal(np.asarray(segment(study, model).dataobj).T, expected)


def test_a_damaged_series_is_a_warning_beside_a_good_one(tmp_path, model):
    write_study(tmp_path, SCAN, THICK)
    (tmp_path / "1" / "IM0003.dcm").write_bytes(b"")
    (finding,) = model.run(tmp_path).findings
    assert finding.code == "series_unread" and finding.sentence.startswith("series 1 ")


@pytest.mark.parametrize(
    ("scans", "series", "cause"),
    [
        ((SCAN, THICK, SCAN), None, r"2 usable series that are equally good: \[1\] CT[^[]*\[3\] CT[^[]*$"),
        ((NO_ORGANS, NO_ORGANS), None, "no series shows the abdomen"),
        ((SCAN, (THICK, {"PatientID": "another"})), None, "2 usable series in 2 studies"),
        ((SCAN,), "portal", "told by the aorta, which the model lacks"),
    ],
)
def test_what_cannot_be_chosen_is_refused(tmp_path, model, scans, series, cause):
    with pytest.raises(InputError, match=cause):
        model.run(write_study(tmp_path, *scans), series=series)


@pytest.mark.full
@pytest.mark.parametrize(
    ("study", "series", "number"),
    [
        ("three_phase_liver", None, 103),
        ("three_phase_liver", "portal", 103),
        ("three_phase_liver", "arterial", 4),
        ("three_phase_liver", "unenhanced", 2),
        ("radiotherapy", None, 201),
    ],
)
def test_real_studies_whose_descriptions_mislead(real_data, study, series, number):
    """Both enhanced phases are described as arterial, and the planning CT of the pancreas as a chest."""
    assert find_scan(real_data / "studies" / study, series, model_opener(None)).series.number == number
