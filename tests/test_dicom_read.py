import random
import shutil
import subprocess
import sys
import tracemalloc
import zipfile
from dataclasses import replace

import gdcm
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import make_enhanced, make_slices, oriented_grid, save, write_series
from hypothesis import given
from hypothesis import strategies as st
from imagecodecs import htj2k_encode, jpeg2k_encode, jpeg8_encode, jpegls_encode
from pydicom import dcmread, dcmwrite, uid
from pydicom.encaps import encapsulate
from pydicom.fileset import FileSet

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.dicom import sources
from sgunet_plugin.imaging.dicom.read import read_series
from sgunet_plugin.imaging.dicom.regular import on_regular_grid
from sgunet_plugin.imaging.dicom.series import choose_series, find_series, survey
from sgunet_plugin.imaging.itk import from_simpleitk
from sgunet_plugin.imaging.volume import Grid, Volume

pytestmark = pytest.mark.filterwarnings("ignore:::pydicom")
GRID = phantom_grid((6, 30, 36), (9.0, 8.0, 8.8))
SCAN = make_phantom(0, GRID)[0]
BRIGHTER = replace(SCAN, voxels=SCAN.voxels + 50)
ONE_SERIES = {"StudyInstanceUID": "1.2.3", "SeriesInstanceUID": "1.2.3.4", "FrameOfReferenceUID": "1.2.3.5"}
BLANK_UIDS = dict.fromkeys([*ONE_SERIES, "SOPInstanceUID", "SOPClassUID", "SeriesNumber", "SliceThickness"], "")


def read(path):
    (series,) = choose_series(find_series(path), None)
    return read_series(series)


def assert_same(volume, expected=SCAN):
    assert volume.grid.matches(expected.grid)
    np.testing.assert_allclose(volume.values(), expected.values(), atol=1e-3)


def refusal(path):
    with pytest.raises(InputError) as error:
        read(path)
    message = str(error.value)
    assert message.startswith(f"{path}: ") and "\n" not in message and "phant" not in message.lower()
    return message


def zipped(folder):
    return folder.with_name(shutil.make_archive(folder, "zip", folder).rpartition("/")[2])


def test_a_series_reads_as_simpleitk_reads_it(tmp_path):
    paths = write_series(SCAN, tmp_path)
    (series,) = find_series(tmp_path)
    assert (series.modality, len(series.slices), series.files) == ("CT", 6, paths)
    scan = read_series(series)
    assert_same(scan)
    assert_same(scan, from_simpleitk(sitk.ReadImage(paths)))
    assert (scan.voxels.dtype, scan.modality, scan.header.warning) == (np.int16, "CT", None)
    assert "PixelData" not in scan.header.dataset


def test_shuffled_nested_files_with_no_extension_and_their_zip(tmp_path):
    folder = tmp_path / "étude 一.1"
    names = random.Random(0).sample(range(1000), 6)
    for name, image in zip(names, make_slices(SCAN, InstanceNumber=""), strict=True):
        save([image], folder / f"level {name % 2}" / "deeper", str(name))
    (folder / "loop").symlink_to(folder)
    assert_same(read(folder))
    (folder / "loop").unlink()
    assert_same(read(zipped(folder)))
    assert find_series(zipped(folder))[0].files == [zipped(folder)]


def test_dicomdir(tmp_path):
    disc = FileSet()
    for path in write_series(SCAN, tmp_path / "loose"):
        disc.add(path)
    disc.write(tmp_path / "disc")
    assert_same(read(tmp_path / "disc" / "DICOMDIR"))
    assert_same(read(tmp_path / "disc"))


def test_junk_reports_scouts_screenshots_and_copies_are_skipped(tmp_path):
    paths = save(make_slices(SCAN, **ONE_SERIES), tmp_path, "IM{}")
    shutil.copy(paths[2], tmp_path / "IM2 copy")
    for name in [".DS_Store", "._IM1", "README", "Thumbs.db", "report1.pdf"]:
        (tmp_path / name).write_bytes(b"\0\5\26\7 junk" * 50)
    (tmp_path / "LOCKFILE").touch()
    write_series(SCAN, tmp_path / "scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **ONE_SERIES)
    write_series(SCAN, tmp_path / "survey", SeriesDescription="3-plane Localizer")
    report, colour, grey, *_ = make_slices(SCAN, SOPClassUID=uid.SecondaryCaptureImageStorage, **ONE_SERIES)
    report.SOPClassUID, report.Modality = uid.BasicTextSRStorage, "SR"
    del report.PixelData, grey.ImagePositionPatient
    colour.set_pixel_data(np.zeros((8, 8, 3), np.uint8), "RGB", 8)
    save([report, colour, grey], tmp_path, "other{}.dcm")
    assert_same(read(tmp_path))


@given(st.tuples(*[st.floats(-180, 180)] * 3), st.booleans(), st.floats(-25, 25))
def test_any_orientation_and_tilt_keeps_each_voxel_in_place(tmp_path_factory, angles, descending, tilt):
    folder = tmp_path_factory.mktemp("turned")
    write_series(make_phantom(0, oriented_grid(GRID, angles, descending, tilt), noise_hu=0)[0], folder)
    scan = read(folder)
    assert scan.grid.slice_positions is None
    assert (scan.voxels == make_phantom(0, scan.grid, noise_hu=0)[0].voxels).mean() > 0.999


def test_rounded_cosines_and_positions_make_one_even_scan(tmp_path):
    slices = list(make_slices(replace(SCAN, grid=phantom_grid(GRID.shape, (0.625, 8, 8.8)))))
    for index, image in enumerate(slices):
        image.ImageOrientationPatient = [1, 0.001 * (index % 2), 0, 0, 0.999, 0]
        image.ImagePositionPatient = [round(x, 1) for x in image.ImagePositionPatient]
    save(slices, tmp_path)
    grid = read(tmp_path).grid
    assert grid.shape == GRID.shape and grid.slice_positions is None


def transcoded(paths, syntax):
    for path in paths:
        reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
        reader.SetFileName(str(path))
        assert reader.Read()
        change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
        change.SetInput(reader.GetImage())
        assert change.Change()
        writer.SetFile(reader.GetFile())
        writer.SetImage(change.GetOutput())
        writer.SetFileName(str(path))
        assert writer.Write()
    return paths


@pytest.mark.parametrize("syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless"])
def test_no_damage_to_a_jpeg_header_ends_the_process(tmp_path, capfd, syntax):
    path = transcoded(write_series(SCAN, tmp_path), syntax)[0]
    (series,), content, refusals = find_series(tmp_path), path.read_bytes(), 0
    start = content.index(b"\xff\xd8\xff")
    for position in range(start, start + 70):
        path.write_bytes(content[:position] + bytes([content[position] ^ 0x5A]) + content[position + 1 :])
        try:
            read_series(series)
        except InputError as error:
            refusals += "IM0000.dcm is truncated or corrupt" in str(error)
    assert refusals > 10 and capfd.readouterr().err == ""


def test_lossless_jpeg_keeps_the_sign_of_twelve_bit_values(tmp_path):
    images = [dcmread(path) for path in transcoded(write_series(SCAN, tmp_path), "JPEGLosslessProcess14_1")]
    for image, plane in zip(images, SCAN.voxels.view(np.uint16) & 0xFFF, strict=True):
        image.BitsStored, image.HighBit = 12, 11
        image.PixelData = encapsulate([jpeg8_encode(plane, lossless=True, bitspersample=12)])
    save(images, tmp_path)
    assert_same(read(tmp_path))


@pytest.mark.parametrize(
    "syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless", "ImplicitVRLittleEndian"]
)
def test_compressed_slices_decode_and_truncated_ones_are_named(tmp_path, capfd, syntax):
    paths = transcoded(write_series(SCAN, tmp_path), syntax)
    assert dcmread(paths[0]).file_meta.TransferSyntaxUID != uid.ExplicitVRLittleEndian
    assert_same(read(tmp_path))
    paths[3].write_bytes(paths[3].read_bytes()[:-300])
    assert "IM0003.dcm is truncated" in refusal(tmp_path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("syntax", [uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian])
def test_big_endian_and_deflated(tmp_path, syntax):
    slices = list(make_slices(SCAN if syntax.is_little_endian else replace(SCAN, voxels=SCAN.voxels.byteswap())))
    for image in slices:
        image.file_meta.TransferSyntaxUID = syntax
    save(slices, tmp_path)
    assert_same(read(tmp_path))


def test_files_with_no_preamble_or_a_long_header(tmp_path):
    for index, image in enumerate(make_slices(SCAN)):
        image.private_block(0x0029, "vendor", create=True).add_new(1, "OB", bytes(10**index * 4))
        del image.file_meta
        dcmwrite(tmp_path / str(index), image, implicit_vr=True, little_endian=True)
    assert_same(read(tmp_path))


@pytest.mark.parametrize("compressed", [False, True])
def test_enhanced_multiframe_with_shuffled_frames_and_their_own_slopes(tmp_path, compressed):
    expected = make_phantom(0, oriented_grid(GRID, (30, 0, 83)))[0]
    slices = list(make_slices(expected))
    slices[2].RescaleSlope = 2
    dataset = make_enhanced(random.Random(1).sample(slices, 6))
    if compressed:
        dataset.compress(uid.RLELossless)
    (path,) = save([dataset], tmp_path / "scan")
    expected.voxels[2] *= 2
    assert_same(read(path), expected)
    assert_same(read(zipped(path.parent)), expected)
    path.write_bytes(path.read_bytes()[:-500])
    assert "truncated" in refusal(path)


@pytest.mark.parametrize(("offset", "dtype"), [(1100, np.int16), (40000, np.uint16)])
def test_unsigned_values_stay_compact(tmp_path, offset, dtype):
    write_series(Volume((SCAN.values() + offset).astype(np.uint16), GRID, intercept=-offset), tmp_path)
    assert_same(read(tmp_path))
    assert read(tmp_path).voxels.dtype == dtype


def test_a_scale_that_varies_by_slice_or_is_absent(tmp_path):
    slices, expected = list(make_slices(SCAN)), SCAN.values()
    slices[1].RescaleSlope, slices[1].RescaleIntercept = 0.25, -7
    expected[1] = expected[1] / 4 - 7
    del slices[2].RescaleSlope, slices[2].RescaleIntercept
    slices[3].RescaleSlope = ""
    save(slices, tmp_path)
    assert_same(read(tmp_path), Volume(expected, GRID))


def test_a_slice_that_lost_the_intercept_of_the_rest_is_refused(tmp_path):
    slices = list(make_slices(Volume((SCAN.values() + 1100).astype(np.uint16), GRID, intercept=-1100)))
    del slices[2].RescaleIntercept
    save(slices, tmp_path)
    assert "lacks the RescaleIntercept" in refusal(tmp_path)


def test_huge_padding_is_air(tmp_path):
    stored = (SCAN.values() + 1100).astype(np.uint16)
    stored[:, :2] = 63536
    slices = list(make_slices(Volume(stored, GRID, intercept=-1100)))
    for image in slices:
        image.add_new("PixelPaddingValue", "US", 63536)
    save(slices, tmp_path)
    values = read(tmp_path).values()
    assert (values[:, :2] == -1024).all() and (values[:, 2:] == SCAN.voxels[:, 2:]).all()


def test_blank_uids_are_read_and_folders_keep_patients_apart(tmp_path):
    write_series(SCAN, tmp_path / "a", **BLANK_UIDS)
    write_series(BRIGHTER, tmp_path / "b", **BLANK_UIDS)
    first, second = sorted(find_series(tmp_path), key=lambda series: series.files)
    assert_same(read_series(first))
    assert_same(read_series(second), BRIGHTER)
    assert first.study != second.study


def test_several_series_are_listed_without_identifiers_and_chosen(tmp_path):
    write_series(SCAN, tmp_path / "a", StudyInstanceUID="1.2", SeriesNumber=10, SeriesDescription="Phantom T2_SPIR")
    write_series(BRIGHTER, tmp_path / "b", StudyInstanceUID="1.2", SeriesNumber=9, Modality="MR")
    listing = "[9] MR axial 36×30×6 at 9 mm, [10] CT axial 36×30×6 at 9 mm (t2 spir); choose with --series N"
    assert listing in refusal(tmp_path)
    series = find_series(tmp_path)
    assert series[0].study == series[1].study
    assert choose_series(series, "all") == series
    assert_same(read_series(*choose_series(series, "10")))
    for choice in ["0", "1", "9.1", "-1", "liver"]:
        with pytest.raises(InputError, match=r"has no series .*\[9\]"):
            choose_series(series, choice)


@pytest.mark.parametrize("keyword", ["EchoNumbers", "EchoTime", "AcquisitionNumber", "TemporalPositionIdentifier", ""])
def test_phases_and_echoes_in_one_series_are_split(tmp_path, keyword):
    for turn, volume in enumerate([SCAN, BRIGHTER], 1):
        slices = list(make_slices(volume, **ONE_SERIES, **({keyword: turn} if keyword else {})))
        for image in slices:
            image.InstanceNumber += 6 * turn
        save(slices, tmp_path, f"{-turn}_{{}}")
    assert "2 usable series" in refusal(tmp_path)
    for series, expected in zip(find_series(tmp_path), [SCAN, BRIGHTER], strict=True):
        assert_same(read_series(series), expected)


def test_phases_at_offset_positions_are_not_interleaved(tmp_path):
    shifted = replace(BRIGHTER, grid=Grid(GRID.shape, GRID.affine + np.outer([0, 0, 2, 0], [0, 0, 0, 1])))
    write_series(SCAN, tmp_path / "a", **ONE_SERIES)
    write_series(shifted, tmp_path / "b", AcquisitionNumber=2, **ONE_SERIES)
    for series, expected in zip(find_series(tmp_path), [SCAN, shifted], strict=True):
        assert_same(read_series(series), expected)


def test_acquisitions_that_make_one_scan_stay_together(tmp_path):
    slices = list(make_slices(SCAN))
    for index, image in enumerate(slices):
        image.AcquisitionNumber = index % 2
    save(slices, tmp_path)
    assert_same(read(tmp_path))


@pytest.mark.parametrize("name", ["IM{}.dcm", "IM{}", "1.2.840.{}"])
@pytest.mark.parametrize("index", [0, 3])
def test_a_damaged_slice_is_named(tmp_path, name, index):
    path = save(make_slices(SCAN), tmp_path, name)[index]
    data = path.read_bytes()
    cuts = [data[:length] for length in [*range(0, 1100, 53), len(data) - 2]]
    for damaged in [*cuts, bytes(len(data)), data[:400] + bytes(len(data)), random.Random(0).randbytes(3000)]:
        path.write_bytes(damaged)
        assert f"{path} " in refusal(tmp_path), len(damaged)


@given(st.integers(0, 1100), st.binary(min_size=1, max_size=6))
def test_a_corrupt_header_never_loses_a_slice_or_shows_a_traceback(tmp_path_factory, start, noise):
    folder = tmp_path_factory.mktemp("fuzz")
    path = save(make_slices(SCAN, SOPInstanceUID="1.2", **ONE_SERIES), folder)[0]
    data = path.read_bytes()
    path.write_bytes(data[:start] + noise + data[start + len(noise) :])
    try:
        assert read(folder).grid.shape == GRID.shape
    except InputError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"Rows": 15}, "differs from the other slices"),
        ({"SeriesInstanceUID": "1.2"}, "differs from the other slices"),
        ({"BitsStored": 17}, "invalid BitsStored"),
        ({"ImageOrientationPatient": [0, 1, 0, 1, 0, 0]}, "differs from the other slices"),
        ({"ImagePositionPatient": ""}, "has no valid ImagePositionPatient"),
        ({"ImagePositionPatient": [0, 0, 4.5]}, "to the side"),
        ({"PixelSpacing": [0, 0]}, "spacing of 0×0 mm"),
        ({"ImagePositionPatient": [-154, -116, -4.5]}, "lie at one position"),
    ],
)
def test_a_slice_that_does_not_fit_is_named(tmp_path, change, expected):
    slices = list(make_slices(SCAN))
    slices[3].update(change)
    save(slices, tmp_path)
    message = refusal(tmp_path)
    assert expected in message and "IM0003.dcm" in message


def test_a_corrupt_zip_or_member(tmp_path):
    paths = write_series(SCAN, tmp_path / "scan")
    with zipfile.ZipFile(archive := tmp_path / "scan.zip", "w") as file:
        for path in paths:
            file.write(path, path.name)
    data = archive.read_bytes()
    archive.write_bytes(data.replace(SCAN.voxels[4].tobytes(), BRIGHTER.voxels[4].tobytes()))
    assert "IM0004.dcm is truncated or corrupt" in refusal(archive)
    archive.write_bytes(data[:5000])
    assert "zip is truncated" in refusal(archive)


def test_a_zipped_multiframe_file_is_compared_with_its_checksum(tmp_path):
    (path,) = save([make_enhanced(make_slices(SCAN))], tmp_path / "scan")
    path.write_bytes(path.read_bytes() + bytes(2**15))
    with zipfile.ZipFile(archive := tmp_path / "scan.zip", "w") as file:
        file.write(path, path.name)
    archive.write_bytes(archive.read_bytes().replace(SCAN.voxels[4].tobytes(), BRIGHTER.voxels[4].tobytes()))
    assert "IM0000.dcm is truncated or corrupt" in refusal(archive)


def test_damage_in_a_cohort_stays_with_its_own_scan(tmp_path):
    write_series(SCAN, tmp_path / "good")
    write_series(SCAN, tmp_path / "bad")[2].write_bytes(b"")
    for path in write_series(SCAN, tmp_path / "lost"):
        path.write_bytes(b"")
    found = survey(tmp_path)
    bad, good = sorted(found.series, key=lambda series: series.files)
    assert_same(read_series(good))
    assert "IM0002.dcm is empty" in bad.damage
    assert [line.split()[0] for line in found.unusable] == [str(tmp_path / "lost" / "IM0000.dcm")]


def test_missing_slices_keep_their_gap_and_a_large_hole_is_refused(tmp_path):
    paths = write_series(SCAN, tmp_path)
    paths[2].unlink()
    scan = read(tmp_path)
    (finding,) = scan.findings
    assert finding.code == "slice_gap" and "18 mm between slices 2 and 3" in finding.sentence == scan.header.warning
    np.testing.assert_allclose(scan.grid.positions(0) * scan.grid.spacing[0], [0, 9, 27, 36, 45])
    regular = on_regular_grid(scan)
    assert regular.grid.matches(GRID)
    np.testing.assert_array_equal(regular.voxels[[0, 1, 3, 4, 5]], SCAN.voxels[[0, 1, 3, 4, 5]])
    paths[3].unlink()
    assert "slices are missing: there are 27 mm" in refusal(tmp_path)


@given(st.lists(st.floats(1, 7), min_size=2, max_size=9))
def test_a_regular_grid_takes_the_nearest_slice_and_loses_none(gaps):
    depth = np.cumsum([0, *gaps])
    grid = phantom_grid((len(depth), 2, 3), (np.mean(gaps), 1, 1))
    voxels = np.arange(len(depth))[:, None, None] + np.zeros(grid.shape, int)
    regular = on_regular_grid(Volume(voxels, replace(grid, slice_positions=depth / np.mean(gaps))))
    distances = abs(np.arange(regular.grid.shape[0])[:, None] * regular.grid.spacing[0] - depth)
    np.testing.assert_allclose(
        [row[i] for row, i in zip(distances, regular.voxels[:, 0, 0], strict=True)], distances.min(1)
    )
    assert set(regular.voxels.flat) == set(voxels.flat)


def test_what_is_no_3d_scan_is_refused_with_what_was_found(tmp_path):
    assert "no such file" in refusal(tmp_path / "absent")
    assert "no DICOM slices" in refusal(tmp_path)
    assert "single slice" in refusal(write_series(SCAN, tmp_path / "one")[0])
    write_series(SCAN, tmp_path / "time", ImagePositionPatient=[0, 0, 0])
    assert "one of 6 at one position, a time series" in refusal(tmp_path / "time")
    slices = list(make_slices(SCAN))
    for image in slices:
        image.set_pixel_data(np.zeros((8, 8, 3), np.uint8), "RGB", 8)
    save(slices, tmp_path / "colour")
    assert "RGB" in refusal(tmp_path / "colour")


def test_limits(tmp_path, monkeypatch):
    slices = list(make_slices(SCAN))
    for image in slices:
        image.Rows = image.Columns = 65535
    save(slices, tmp_path / "huge")
    assert "over the limit of 1,500,000,000" in refusal(tmp_path / "huge")
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w") as archive:
        archive.writestr("slice.dcm", b"")
        archive.filelist[0].file_size = 2**40
    assert "expands to 1024.0 GiB" in refusal(tmp_path / "bomb.zip")
    monkeypatch.setattr(sources, "MAX_FILES", 5)
    assert "over 5 files" in refusal(tmp_path / "huge")


@pytest.mark.parametrize("enhanced", [False, True])
def test_reading_holds_one_copy_of_the_voxels(tmp_path, enhanced):
    volume = Volume(np.ones((40, 256, 256), np.uint16), phantom_grid((40, 256, 256)))
    save([make_enhanced(make_slices(volume))] if enhanced else make_slices(volume), tmp_path)
    tracemalloc.start()
    read(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * volume.voxels.nbytes


def test_reading_is_quiet_and_loads_no_writer(tmp_path):
    write_series(SCAN, tmp_path, PatientID="too long " * 9, StudyInstanceUID="not a UID")
    script = (
        "import sys, pathlib, sgunet_plugin.imaging.dicom, sgunet_plugin.imaging.organs\n"
        "assert 'pydicom' not in sys.modules\n"
        "from sgunet_plugin.imaging.dicom import read, series\n"
        "read.read_series(*series.find_series(pathlib.Path(sys.argv[1])))\n"
        "assert not {'highdicom', 'SimpleITK', 'torch'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_reading_leaves_its_host_as_it_was_and_logs_no_header_value(tmp_path):
    paths = write_series(SCAN, tmp_path, PatientID="SECRET " * 12, StudyInstanceUID="SECRET")
    transcoded(paths, "JPEGLSLossless")
    script = """if True:
        import logging, pathlib, sys, warnings, pydicom, imagecodecs
        from concurrent.futures import ThreadPoolExecutor
        logging.basicConfig(level=logging.DEBUG)
        logger, decoder = logging.getLogger("pydicom"), pydicom.pixels.get_decoder(pydicom.uid.JPEGLSLossless)
        def state():
            return list(warnings.filters), list(logger.filters), logger.level, decoder.available_plugins
        before = state()
        from sgunet_plugin.imaging.dicom import read, series
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda path: read.read_series(*series.find_series(path)), [pathlib.Path(sys.argv[1])] * 6))
        assert state() == before
        pydicom.uid.UID("the host's own")
    """
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "SECRET" not in result.stderr and result.stderr.count("the host's own") == 2


def twelve_bits(plane):
    return plane.view(np.uint16) & 0xFFF


SIGNED_FRAMES = {
    "JPEG-LS": (uid.JPEGLSLossless, lambda plane: jpegls_encode(twelve_bits(plane))),
    "JPEG-LS, sign extended": (uid.JPEGLSLossless, lambda plane: jpegls_encode(plane.view(np.uint16))),
    "JPEG 2000": (uid.JPEG2000Lossless, lambda plane: jpeg2k_encode(plane, codecformat="j2k", bitspersample=12)),
    "JPEG 2000, unsigned": (uid.JPEG2000Lossless, lambda plane: jpeg2k_encode(twelve_bits(plane), bitspersample=12)),
    "JPEG 2000, unsigned and wider": (uid.JPEG2000Lossless, lambda plane: jpeg2k_encode(twelve_bits(plane))),
    "HTJ2K": (uid.HTJ2KLossless, lambda plane: htj2k_encode(plane, reversible=True)),
}


def write_encoded(folder, syntax, encode):
    slices = list(make_slices(SCAN))
    for image, plane in zip(slices, SCAN.voxels, strict=True):
        image.BitsStored, image.HighBit, image.file_meta.TransferSyntaxUID = 12, 11, syntax
        image.add_new("PixelData", "OB", encapsulate([bytes(encode(plane))]))
    save(slices, folder)


@pytest.mark.parametrize("kind", SIGNED_FRAMES)
def test_the_header_decides_the_sign_of_compressed_values(tmp_path, kind):
    write_encoded(tmp_path, *SIGNED_FRAMES[kind])
    assert_same(read(tmp_path))


def test_what_cannot_be_decoded_is_named_for_what_it_is(tmp_path):
    write_encoded(tmp_path, uid.JPEG2000Lossless, lambda plane: jpeg2k_encode(np.tile(plane, 2)))
    assert "the frame's size is (30, 72), and the header's (30, 36)" in refusal(tmp_path)
    write_encoded(tmp_path, uid.MPEG2MPML, np.ndarray.tobytes)
    assert "is MPEG2 Main Profile / Main Level, which cannot be read" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"8.000000\\8.800000", b"8,000000\\8,800000", None),
        (b"-154.000000", b"-154,000000", None),
        (b"8.000000\\8.800000", b"8.000000,8.800000", "has no valid PixelSpacing"),
        (b"S\x10DS\x04\x001.0 ", b"S\x10DS\x04\x00one ", "has no valid RescaleSlope"),
        (b"1.2.840.10008.1.2\0", b"1_2_840_10008_1_2\0", None),
        (b"1.2.840.10008.1.2.1", b"1_2_840_10008_1_2_1", None),
        (b"1.2.840.10008.1.2.1", b"2.25.12345678901234", "invalid or private TransferSyntaxUID"),
    ],
)
def test_mangled_values_are_read_or_named(tmp_path, old, new, cause):
    slices = list(make_slices(SCAN))
    for image in slices if old.endswith(b"\0") else ():
        image.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    for path in save(slices, tmp_path):
        assert old in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(old, new, 1))
    if cause:
        assert cause in refusal(tmp_path) and "corrupt" not in refusal(tmp_path).replace(str(tmp_path), "")
    else:
        assert_same(read(tmp_path))


@pytest.mark.parametrize("stored_as_negative", [True, False])
def test_monochrome1_mr_is_read_as_signal(tmp_path, stored_as_negative):
    signal = Volume((SCAN.voxels.clip(-200, 300) + 200).astype(np.uint16), GRID)
    slices = list(make_slices(Volume(4095 - signal.voxels, GRID) if stored_as_negative else signal, Modality="MR"))
    for image in slices:
        image.PhotometricInterpretation = "MONOCHROME1"
    save(slices, tmp_path)
    assert_same(read(tmp_path), signal)


def test_a_file_that_changes_after_it_is_listed_is_not_misread(tmp_path):
    write_series(SCAN, tmp_path)
    (series,) = find_series(tmp_path)
    write_series(SCAN, tmp_path, SeriesDescription="longer")
    with pytest.raises(InputError, match=r"IM0000\.dcm"):
        read_series(series)
