"""Which scans a study's slices make, and which of them is chosen."""

import random
from dataclasses import replace

import numpy as np
import pytest
from dicom_files import make_enhanced, make_slices, save, write_series
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset, uid
from test_dicom_read import BRIGHTER, GRID, ONE_SERIES, SCAN, assert_same, read, refusal

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.dicom.read import read_series
from sgunet_plugin.imaging.dicom.series import choose_series, find_series, numbered
from sgunet_plugin.imaging.volume import Grid

pytestmark = pytest.mark.filterwarnings("ignore:::pydicom")
LONG = make_phantom(0, phantom_grid((18, 10, 12), (4.0, 24.0, 26.0)))[0]


def raised(volume, mm):
    return replace(volume, grid=Grid(volume.grid.shape, volume.grid.affine + np.outer([0, 0, mm, 0], [0, 0, 0, 1])))


def tagged(volume, **tags):
    """Slices of one series. A tag may be a function of the slice's index."""
    slices = list(make_slices(volume, **ONE_SERIES))
    for index, image in enumerate(slices):
        image.update({keyword: value(index) if callable(value) else value for keyword, value in tags.items()})
    return slices


def assert_scans(path, *expected):
    found = find_series(path)
    assert len(found) == len(expected)
    for series, volume in zip(found, expected, strict=True):
        assert_same(read_series(series), volume)


SECOND_PHASE = {
    "acquisition": {"AcquisitionNumber": 2},
    "acquisition, no thickness": {"AcquisitionNumber": 2, "SliceThickness": ""},
    "echo": {"EchoNumbers": 2},
    "one time": {"AcquisitionTime": "101540"},
    "a time for each slice": {"AcquisitionTime": lambda index: f"101540.{index}"},
    "numbers alone": {"InstanceNumber": lambda index: 7 + index},
}


@pytest.mark.parametrize("offset", [0, 4.5, 2, 18])
@pytest.mark.parametrize("difference", SECOND_PHASE)
def test_two_phases_in_one_series_are_never_merged(tmp_path, difference, offset):
    second, tags = raised(BRIGHTER, offset), SECOND_PHASE[difference]
    first = {"AcquisitionTime": lambda index: f"101500.{index}"} if "AcquisitionTime" in tags else {}
    first |= {"SliceThickness": ""} if "SliceThickness" in tags else {}
    save(tagged(SCAN, **first) + tagged(second, **tags), tmp_path)
    assert_scans(tmp_path, SCAN, second)


def test_phases_made_of_table_moves_stay_whole(tmp_path):
    first = tagged(SCAN, AcquisitionNumber=lambda index: 1 + index // 3)
    second = tagged(BRIGHTER, AcquisitionNumber=lambda index: 3 + index // 3, InstanceNumber=lambda index: 7 + index)
    save(first + second, tmp_path)
    assert_scans(tmp_path, SCAN, BRIGHTER)


def test_interleaved_packages_of_one_scan_stay_together(tmp_path):
    times = {"AcquisitionTime": lambda index: f"1015{index % 2 * 30 + index:02}"}
    save(tagged(SCAN, InstanceNumber=lambda index: index // 2 + index % 2 * 3, **times), tmp_path)
    assert_same(read(tmp_path))


FRAME_CONTENT = {
    "FrameAcquisitionDateTime": lambda phase, index: f"202001021015{phase * 30:02}.{index}",
    "FrameAcquisitionNumber": lambda phase, index: phase + 1,
    "TemporalPositionIndex": lambda phase, index: phase + 1,
    "DimensionIndexValues": lambda phase, index: [1, index + 1, phase + 1],
}


@given(st.sampled_from([*FRAME_CONTENT, None]), st.permutations(range(12)))
def test_shuffled_frames_of_two_phases_are_parted_or_refused(tmp_path_factory, keyword, order):
    slices = tagged(SCAN) + tagged(BRIGHTER)
    dataset = make_enhanced(slices[index] for index in order)
    for frame, index in zip(dataset.PerFrameFunctionalGroupsSequence, order, strict=True):
        frame.FrameContentSequence = [Dataset()]
        frame.FrameContentSequence[0].update({keyword: FRAME_CONTENT[keyword](*divmod(index, 6))} if keyword else {})
    (path,) = save([dataset], tmp_path_factory.mktemp("frames"))
    try:
        scans = sorted(map(read_series, find_series(path)), key=lambda scan: scan.voxels.mean())
    except InputError as error:
        assert keyword is None and "no tag tells their scans apart" in str(error)
    else:
        for scan, expected in zip(scans, [SCAN, BRIGHTER], strict=True):
            assert_same(scan, expected)


@pytest.mark.parametrize("shared", [1, 2])
@pytest.mark.parametrize("acquisition", [1, 2])
def test_table_moves_that_share_positions_make_one_scan(tmp_path, shared, acquisition):
    again = replace(LONG, voxels=LONG.voxels.copy())
    again.voxels[:9] += 3
    second = tagged(again, AcquisitionNumber=acquisition, InstanceNumber=lambda index: index + 1 + shared)
    save(tagged(LONG)[:9] + second[9 - shared :], tmp_path)
    assert_same(read(tmp_path), LONG)


@pytest.mark.parametrize("resent", [slice(2, 4), slice(None)])
def test_slices_sent_again_under_new_uids_are_copies(tmp_path, resent):
    copies = tagged(SCAN, InstanceNumber=lambda index: index + 7)[resent]
    copies[0].compress(uid.RLELossless)
    save(tagged(SCAN) + copies, tmp_path)
    assert_same(read(tmp_path))


@pytest.mark.parametrize("keyword", ["SeriesInstanceUID", "FrameOfReferenceUID"])
def test_a_uid_for_each_slice_gives_one_scan_and_a_finding(tmp_path, keyword):
    own = {keyword: lambda index: uid.generate_uid()}
    save(tagged(SCAN, **own) + tagged(BRIGHTER, SeriesNumber=3, **own), tmp_path)
    assert_scans(tmp_path, SCAN, BRIGHTER)
    assert [finding.code for finding in read_series(find_series(tmp_path)[0]).findings] == ["series_joined"]


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "MIP"]},
        {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "CT_SOM5 MIP"]},
        {"ImageType": ["DERIVED", "SECONDARY", "PROJECTION IMAGE"]},
        {"VolumeBasedCalculationTechnique": "MAX_IP"},
        {"SeriesDescription": "Ax MinIP", "ImageType": ["DERIVED", "SECONDARY"], "SliceThickness": 4},
        {"SliceThickness": 20},
    ],
)
def test_a_projection_is_refused_alone_and_skipped_beside_a_scan(tmp_path, tags):
    save(make_slices(BRIGHTER, SeriesNumber=7, **tags), tmp_path, "projection{}")
    assert "thick projection" in refusal(tmp_path)
    write_series(SCAN, tmp_path, SeriesDescription="Source for MIP", SliceThickness=3)
    assert_same(read(tmp_path))


def test_a_mosaic_is_named(tmp_path):
    write_series(SCAN, tmp_path, Modality="MR", ImageType=["ORIGINAL", "PRIMARY", "M", "MOSAIC"])
    assert "is a mosaic" in refusal(tmp_path)


def test_a_series_goes_by_its_own_number(tmp_path):
    write_series(SCAN, tmp_path / "a", StudyInstanceUID="1.2.3", SeriesNumber="002")
    write_series(SCAN, tmp_path / "b", StudyInstanceUID="1.2.3", SeriesNumber="")
    phases = tagged(SCAN, AcquisitionTime="101540") + tagged(BRIGHTER, AcquisitionTime="101500")
    for image in phases:
        image.SeriesNumber = 5
    save(random.Random(0).sample(phases, 12), tmp_path / "c")
    found = find_series(tmp_path)
    assert list(numbered(found)) == ["0", "2", "5.1", "5.2"]
    assert choose_series(found, "2")[0].files[0].parent.name == "a"
    assert_same(read_series(*choose_series(found, "5.1")), BRIGHTER)
    with pytest.raises(InputError, match=r"several scans are series 5: .*\[5.2\] CT axial .*40 s later"):
        choose_series(found, "5")


def test_a_pet_is_passed_over_unless_it_is_asked_for(tmp_path):
    pet = {"SOPClassUID": uid.PositronEmissionTomographyImageStorage, "SeriesNumber": 1}
    slices = list(make_slices(BRIGHTER, StudyInstanceUID="1.2.3", **pet))
    for image in slices:
        image.Modality = "PT"
    save(slices + tagged(SCAN), tmp_path)
    found = find_series(tmp_path)
    for choice, modality in (None, "CT"), ("all", "CT"), ("1", "PT"):
        assert [series.modality for series in choose_series(found, choice)] == [modality]
    assert read(tmp_path).grid.matches(GRID)


@pytest.mark.full
@pytest.mark.parametrize(
    ("study", "slices"),
    [("three_phase_liver", {"2": 48, "4": 89, "103": 89}), ("radiotherapy", {"201": 79, "46049": 134, "56094": 105})],
)
def test_real_studies(real_data, study, slices):
    scans = {number: read_series(one) for number, one in numbered(find_series(real_data / "studies" / study)).items()}
    assert {number: len(scan.voxels) for number, scan in scans.items()} == slices
    assert not any(scan.findings for scan in scans.values())


@given(st.integers(3, 18), st.integers(1, 6), st.sampled_from([0, 0.05, 1, 7]), st.booleans(), st.randoms())
def test_one_scan_is_never_parted_by_its_times_and_numbers(tmp_path_factory, count, block, pace, renumbered, seeded):
    """Slices come in blocks, each with its acquisition number, and a PACS may number them in any order."""
    volume = replace(LONG, voxels=LONG.voxels[:count], grid=Grid((count, 10, 12), LONG.grid.affine))
    numbers = seeded.sample(range(count), count) if renumbered else range(count, 0, -1)
    times = [f"10{int(seconds // 60):02}{seconds % 60:05.2f}" for seconds in np.arange(count) // block * pace]
    tags = {"AcquisitionNumber": lambda index: index // block, "AcquisitionTime": times.__getitem__}
    folder = tmp_path_factory.mktemp("blocks")
    save(tagged(volume, InstanceNumber=numbers.__getitem__, **tags), folder)
    assert_same(read(folder), volume)
