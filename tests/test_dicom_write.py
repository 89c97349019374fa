import json
import re
import shutil
import socket
import subprocess
import time
import warnings
from dataclasses import replace
from urllib.request import ProxyHandler, Request, build_opener

import highdicom
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import make_enhanced, make_slices, oriented_grid, save
from dicom_readers import area, locate, read_rtstruct, read_seg
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from nibabel.affines import from_matvec
from pydicom import dcmread
from pydicom.sr.codedict import codes
from skimage.draw import polygon2mask

from sgunet_plugin.datasets.phantoms import NAMES, make_phantom, phantom_grid
from sgunet_plugin.errors import InputError
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging import organs
from sgunet_plugin.imaging.dicom.contours import enclosed, outlines
from sgunet_plugin.imaging.dicom.derived import check_references
from sgunet_plugin.imaging.dicom.read import read_series
from sgunet_plugin.imaging.dicom.rtstruct import write_rtstruct
from sgunet_plugin.imaging.dicom.seg import write_seg
from sgunet_plugin.imaging.dicom.series import find_series
from sgunet_plugin.imaging.io import read_mask
from sgunet_plugin.imaging.volume import Grid, Volume
from sgunet_plugin.inference.result import ModelIdentity, Result

pytestmark = pytest.mark.filterwarnings("ignore:::pydicom")
GRID = phantom_grid((9, 31, 37), (14.0, 7.0, 8.2))
GRIDS = {
    "axial": GRID,
    "feet first": oriented_grid(GRID, (0, 180, 0)),
    "prone": oriented_grid(GRID, (0, 0, 180), descending=True),
    "column cosine 0,-1,0": oriented_grid(GRID, (180, 0, 0)),
    "oblique": oriented_grid(GRID, (30, 0, 83)),
    "tilted": oriented_grid(GRID, tilt=14),
    "uneven": replace(GRID, slice_positions=np.array([0, 1.2, 2.4, 3.6, 4.2, 4.8, 5.6, 6.8, 8])),
}
INVALID = {"PatientAge": "45", "PatientSex": "U", "PatientBirthDate": "1970-01-01", "StudyTime": "noon"}
FORMATS = [pytest.param(write_seg, read_seg, id="seg"), pytest.param(write_rtstruct, read_rtstruct, id="rtstruct")]


def true_mask(folder, grid=GRID, enhanced=False, **tags):
    """Write the phantom as DICOM, and return its mask on the grid that reading gives."""
    slices = make_slices(make_phantom(0, grid)[0], **tags)
    save([make_enhanced(slices)] if enhanced else slices, folder)
    scan = read_series(*find_series(folder))
    return replace(make_phantom(0, scan.grid)[1], header=scan.header)


def with_hole_and_islands(mask):
    voxels = mask.voxels.copy()
    voxels[0, :9, :9] = 1
    voxels[0, 2:7, 2:7] = 0
    voxels[0, 4, 4] = voxels[-1, -1, -1] = 1
    return replace(mask, voxels=voxels)


@pytest.mark.parametrize(("write", "read"), FORMATS)
@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_organs_come_back_where_they_are_in_the_patient(tmp_path, grid, write, read):
    write(true_mask(tmp_path, grid), tmp_path / "out.dcm")
    np.testing.assert_array_equal(read(tmp_path / "out.dcm", grid), make_phantom(0, grid)[1].voxels)
    assert [len(series.slices) for series in find_series(tmp_path)] == [9], "our own output is skipped"


@pytest.mark.parametrize(("write", "read"), FORMATS)
def test_holes_pieces_and_edges_survive_in_a_scan_with_rounded_cosines(tmp_path, write, read):
    mask = with_hole_and_islands(true_mask(tmp_path, ImageOrientationPatient=[0.999, 0.001, 0, 0, 1, 0.001]))
    write(mask, tmp_path / "out.dcm")
    np.testing.assert_array_equal(read(tmp_path / "out.dcm", mask.grid), mask.voxels)


def test_itk_and_highdicom_read_the_same_voxels(tmp_path):
    # ITK's decoder gets the last bits wrong unless the frames fill whole bytes.
    mask = with_hole_and_islands(true_mask(tmp_path, phantom_grid((9, 31, 40), (14, 7, 8))))
    write_seg(mask, path := tmp_path / "seg.dcm")
    seg = highdicom.seg.segread(path)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)) > 0, seg.pixel_array)
    uids = [image.sop_uid for image in mask.header.slices]
    np.testing.assert_array_equal(seg.get_pixels_by_source_instance(uids, combine_segments=True), mask.voxels)


@given(st.integers(0, 10**6), st.floats(0.1, 0.95), arrays(bool, (4, 5)))
def test_outlines_hold_exactly_the_pixels_and_have_their_area(seed, density, pattern):
    for inside in (np.random.default_rng(seed).random((19, 23)) < density, np.pad(pattern, 1, constant_values=True)):
        polygons = outlines(np.stack([~inside, inside]))[1]
        for fill in (polygon2mask, enclosed):
            np.testing.assert_array_equal(sum(fill(inside.shape, polygon).astype(int) for polygon in polygons), inside)
        assert sum(map(area, polygons)) == pytest.approx(inside.sum(), rel=1e-3)


@pytest.mark.parametrize("radius", [2.5, 6, 40])
def test_the_outline_of_a_disc_is_round(radius):
    _, rows, columns = np.mgrid[:1, :90, :90]
    (polygon,) = outlines(np.hypot(rows - 44.3, columns - 45.1) < radius)[0]
    perimeter = np.linalg.norm(polygon - np.roll(polygon, 1, axis=0), axis=1).sum()
    assert perimeter**2 / (4 * np.pi * area(polygon)) < 1.025, "a staircase with cut corners has 1.1"
    assert abs(np.linalg.norm(polygon - (44.3, 45.1), axis=1) - radius).max() < 0.35


@pytest.mark.parametrize(("write", "read"), FORMATS)
def test_a_mask_in_another_voxel_order_is_not_flipped(tmp_path, write, read):
    mask = true_mask(tmp_path)
    flipped = Volume(
        mask.voxels[::-1, ::-1], Grid(GRID.shape, GRID.affine @ from_matvec(np.diag([-1, -1, 1]), [8, 30, 0]))
    )
    assert not write(replace(flipped, header=mask.header), tmp_path / "header.dcm")
    assert not write(flipped, tmp_path / "scan.dcm", scan=read_series(*find_series(tmp_path)))
    for name in ("header.dcm", "scan.dcm"):
        np.testing.assert_array_equal(read(tmp_path / name, GRID), mask.voxels)


def test_a_seg_of_a_tilted_scan_says_so_itself(tmp_path):
    (finding,) = write_seg(true_mask(tmp_path, GRIDS["tilted"]), tmp_path / "seg.dcm")
    assert finding.code == Code.IRREGULAR_SEG
    assert dcmread(tmp_path / "seg.dcm").ImageComments.startswith("Findings: irregular_seg")


def test_each_object_says_what_it_is_and_has_the_same_uids_only_for_the_same_work(tmp_path):
    masks = [true_mask(tmp_path / str(number), SeriesNumber=number) for number in (4, 301)]
    first, second = (Result(mask, model=ModelIdentity("ct", "0123456789abcdef", "CT")) for mask in masks)

    def written(write, result, seed="seed"):
        write(result, tmp_path / "out.dcm", uid_seed=seed)
        return dcmread(tmp_path / "out.dcm")

    objects = [written(write, result) for write in (write_seg, write_rtstruct) for result in (first, second)]
    assert [one.SeriesNumber for one in objects] == [904001, 1201001, 904002, 1201002]
    assert objects[0].SeriesDescription == "SGU-Net research organs of #4"
    assert all("ct 0123456789ab" in one.SoftwareVersions for one in objects)
    assert "research only" in objects[0].ImageComments and "research only" in objects[2].StructureSetDescription
    objects += [written(write_seg, first, seed) for seed in ("other", None, None)]
    objects += [
        written(write_seg, replace(first, model=ModelIdentity("ct", "f" * 16, "CT"))),
        written(write_seg, first),
    ]
    uids = [value for one in objects for value in (one.SeriesInstanceUID, one.SOPInstanceUID)]
    assert uids[:2] == uids[-2:] and len(set(uids)) == len(uids) - 2


@pytest.mark.parametrize("enhanced", [False, True])
def test_every_frame_and_contour_refers_to_the_image_under_it(tmp_path, enhanced):
    grid = GRIDS["prone"]
    mask = true_mask(tmp_path / "scan", grid, enhanced)
    sources = [dcmread(path) for path in sorted((tmp_path / "scan").iterdir())]
    write_seg(mask, tmp_path / "seg.dcm")
    write_rtstruct(mask, tmp_path / "rt.dcm")
    seg, rtstruct = dcmread(tmp_path / "seg.dcm"), dcmread(tmp_path / "rt.dcm")
    claims = [
        (frame.DerivationImageSequence[0].SourceImageSequence[0], frame.PlanePositionSequence[0].ImagePositionPatient)
        for frame in seg.PerFrameFunctionalGroupsSequence
    ]
    contours = [contour for roi in rtstruct.ROIContourSequence for contour in roi.ContourSequence]
    for image, point in claims + [(c.ContourImageSequence[0], c.ContourData[:3]) for c in contours]:
        index = locate([point], grid)[0]
        source = sources[0 if enhanced else index]
        assert (image.ReferencedSOPClassUID, image.ReferencedSOPInstanceUID) == (
            source.SOPClassUID,
            source.SOPInstanceUID,
        )
        assert image.get("ReferencedFrameNumber") == (index + 1 if enhanced else None)
    (series,) = seg.ReferencedSeriesSequence
    assert series.SeriesInstanceUID == sources[0].SeriesInstanceUID
    assert {i.ReferencedSOPInstanceUID for i in series.ReferencedInstanceSequence} == {
        s.SOPInstanceUID for s in sources
    }
    for output in (seg, rtstruct):
        for keyword in ["PatientName", "PatientID", "StudyInstanceUID", "AccessionNumber", "FrameOfReferenceUID"]:
            assert output[keyword] == sources[0][keyword]
        assert output.SeriesInstanceUID != sources[0].SeriesInstanceUID


def test_organs_have_their_code_side_and_colour(tmp_path):
    mask = true_mask(tmp_path)
    write_seg(mask, tmp_path / "seg.dcm")
    write_rtstruct(mask, tmp_path / "rt.dcm")
    segments, rtstruct = dcmread(tmp_path / "seg.dcm").SegmentSequence, dcmread(tmp_path / "rt.dcm")
    for kinds in (
        [segment.SegmentedPropertyTypeCodeSequence[0] for segment in segments],
        [observation.RTROIIdentificationCodeSequence[0] for observation in rtstruct.RTROIObservationsSequence],
    ):
        assert [kind.CodeValue for kind in kinds] == ["10200004", "64033007", "64033007", "78961009"]
        sides = [
            [side.CodeValue for side in kind.get("SegmentedPropertyTypeModifierCodeSequence", [])] for kind in kinds
        ]
        assert sides == [[], ["24028007"], ["7771000"], []]
    liver = organs.colour("liver", 1)
    shown = highdicom.color.CIELabColor.from_dicom_value(segments[0].RecommendedDisplayCIELabValue).to_rgb()
    np.testing.assert_allclose([shown, rtstruct.ROIContourSequence[0].ROIDisplayColor], [liver, liver], atol=1)


def test_codes_are_the_standards_own_and_unknown_names_claim_nothing():
    known = organs._ORGANS | organs._PAIRED_ORGANS | organs._ABNORMALITIES | organs._LATERALITIES
    # DICOM's subset of SNOMED CT lacks the two veins together, so that code is TotalSegmentator's for them.
    assert known.pop("portal_and_splenic_vein").value == "110765007"
    for code in [*known.values(), organs.TISSUE, organs.ANATOMICAL_STRUCTURE, organs.ABNORMAL_STRUCTURE]:
        assert getattr(codes.SCT, code.meaning.title().replace(" ", "")).value == code.value
    assert [code.meaning for code in organs.coding("Adrenal (L)")[1:]] == ["Adrenal gland", "Left"]
    assert organs.coding("liver tumor").kind.meaning == "Neoplasm"
    for name in (
        "kidney without tumour",
        "Kidney (excl. cyst)",
        "kidney_no_tumor",
        "kidney w/o mass",
    ):
        assert organs.coding(name).kind.meaning == "Kidney"
    assert organs.coding("kidney without tumour, left").laterality.meaning == "Left"
    assert organs.coding("non-tumour").kind == organs.TISSUE
    assert {organs.coding(name).kind for name in ["", "left", "left liver", "kidney stent"]} == {organs.TISSUE}


def test_absent_unnamed_and_oddly_named_labels_with_any_values(tmp_path):
    mask = true_mask(tmp_path, SpecificCharacterSet="ISO_IR 144", PatientName="Фантом^Тест")
    values = np.array([0, 300, 7, 0, 41], np.uint16)
    mask = replace(mask, voxels=values[mask.voxels], names={300: "肝\\臓\n" + "x" * 99, 7: "thing", 9: "spleen"})
    write_seg(mask, tmp_path / "seg.dcm")
    write_rtstruct(mask, tmp_path / "rt.dcm")
    seg, rtstruct = dcmread(tmp_path / "seg.dcm"), dcmread(tmp_path / "rt.dcm")
    long_name = "肝 臓 " + "x" * 56
    assert [segment.SegmentLabel for segment in seg.SegmentSequence] == ["thing", "spleen", "label_41", long_name]
    assert [roi.ROIName for roi in rtstruct.StructureSetROISequence] == ["thing", "label_41", long_name]
    assert seg.PatientName == rtstruct.PatientName == "Фантом^Тест"
    np.testing.assert_array_equal(np.array([0, 7, 9, 41, 300])[read_seg(tmp_path / "seg.dcm", GRID)], mask.voxels)
    np.testing.assert_array_equal(read_rtstruct(tmp_path / "rt.dcm", GRID), mask.voxels)


@pytest.mark.parametrize(("write", "read"), FORMATS)
@pytest.mark.parametrize("names", [NAMES, {}])
def test_an_empty_mask_of_a_sloppily_anonymised_scan(tmp_path, caplog, write, read, names):
    sloppy = {"PatientName": "phantom", "PatientSex": "U", "PatientBirthDate": "00000000", "SliceThickness": ""}
    mask = true_mask(tmp_path, SeriesNumber="", **sloppy)
    caplog.clear()
    write(replace(mask, voxels=mask.voxels * 0, names=names), tmp_path / "out.dcm")
    assert caplog.text == ""
    assert not read(tmp_path / "out.dcm", GRID).any()


@pytest.mark.parametrize(("write", "read"), FORMATS)
@pytest.mark.parametrize("tags", [{"StudyInstanceUID": ""}, {"SeriesInstanceUID": ""}, {"SOPInstanceUID": "1.2"}])
def test_references_that_cannot_be_made_are_refused(tmp_path, write, read, tags):
    mask = true_mask(tmp_path, **tags)
    with pytest.raises(InputError, match=f"{next(iter(tags))}; export it again"):
        write(mask, tmp_path / "out" / "out.dcm")
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="not DICOM"):
        check_references(replace(mask, header=None))


def test_only_an_rtstruct_needs_the_frame_of_reference(tmp_path):
    mask = true_mask(tmp_path, FrameOfReferenceUID="")
    with pytest.raises(InputError, match="FrameOfReferenceUID"):
        check_references(mask, rtstruct=True)
    write_seg(mask, tmp_path / "seg.dcm")
    np.testing.assert_array_equal(read_seg(tmp_path / "seg.dcm", GRID), mask.voxels)


@pytest.mark.parametrize("write", [write_seg, write_rtstruct])
def test_invalid_values_are_left_out_in_silence_and_valid_ones_kept(tmp_path, write, caplog):
    mask = true_mask(tmp_path, PatientID="too long " * 9, PatientWeight="70.5", **INVALID)
    caplog.clear()
    with warnings.catch_warnings(record=True, action="always") as raised:
        write(mask, tmp_path / "out.dcm")
    assert not raised and "too long" not in caplog.text
    written = dcmread(tmp_path / "out.dcm")
    assert not any(map(written.get, INVALID))
    assert (written.PatientID[:8], written.PatientWeight, written.StudyDate) == ("too long", 70.5, "20200102")


def test_slices_with_a_series_each_cannot_be_referred_to(tmp_path):
    slices = list(make_slices(make_phantom(0, GRID)[0]))
    for index, image in enumerate(slices):
        image.SeriesInstanceUID = f"1.2.{index}"
    save(slices, tmp_path)
    with pytest.raises(InputError, match=r"UID each; .*write \.nii\.gz"):
        check_references(read_series(*find_series(tmp_path)))


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


@pytest.mark.full
@pytest.mark.parametrize("write", [write_seg, write_rtstruct])
@pytest.mark.parametrize("case", [*GRIDS, "enhanced", "empty", "one odd label", "findings", "invalid values"])
def test_dciodvfy_finds_no_error(tmp_path, write, case):
    tags = INVALID if case == "invalid values" else {}
    mask = with_hole_and_islands(true_mask(tmp_path, GRIDS.get(case, GRID), enhanced=case == "enhanced", **tags))
    if case == "empty":
        mask = replace(mask, voxels=mask.voxels * 0)
    if case == "one odd label":
        mask = replace(mask, voxels=(mask.voxels == 1) * np.uint8(7), names={7: "肝臓\\" * 30})
    if case == "findings":
        mask = mask.noting(Finding(Code.SLICE_GAP, "a gap – of 2× " * 999))
    write(mask, tmp_path / "out.dcm")
    report = subprocess.run([program("dciodvfy"), tmp_path / "out.dcm"], capture_output=True, text=True).stderr
    assert re.search("^(Segmentation|RTStructureSet)$", report, re.MULTILINE)
    assert "Error" not in report, report


@pytest.mark.full
def test_plastimatch_reads_the_contours_back(tmp_path):
    mask = with_hole_and_islands(true_mask(tmp_path / "scan", phantom_grid((20, 100, 120), (7, 2.2, 2.5))))
    mask.voxels[3:9, 2, 20:60] = mask.voxels[5, range(3, 13), range(70, 80)] = mask.voxels[:, 97, 3] = 5
    mask = replace(mask, names=NAMES | {5: "thin"})
    write_rtstruct(mask, tmp_path / "rt.dcm")
    options = ["--input", "rt.dcm", "--referenced-ct", "scan", "--output-prefix", "organs", "--prefix-format", "mha"]
    subprocess.run([program("plastimatch"), "convert", *options], cwd=tmp_path, check=True, capture_output=True)
    for value, name in mask.names.items():
        organ = read_mask(tmp_path / "organs" / f"{name}.mha")
        assert organ.grid.matches(mask.grid)
        np.testing.assert_array_equal(organ.voxels > 0, mask.voxels == value)


@pytest.fixture
def orthanc(tmp_path):
    """Call a fresh Orthanc that answers only this machine."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {"HttpPort": port, "DicomServerEnabled": False, "RemoteAccessAllowed": False}
    (tmp_path / "orthanc.json").write_text(json.dumps(settings))
    opener = build_opener(ProxyHandler({}))

    def call(route, data=None):
        request = Request(f"http://127.0.0.1:{port}/{route}", data, {"Content-Type": "application/dicom"})
        with opener.open(request, timeout=30) as response:
            return json.load(response)

    log = tmp_path / "orthanc.log"
    log.touch()
    with subprocess.Popen([program("Orthanc"), f"--logfile={log}", tmp_path / "orthanc.json"]) as server:
        try:
            deadline = time.monotonic() + 60
            while "Orthanc has started" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield call
        finally:
            server.terminate()


@pytest.mark.full
def test_orthanc_files_both_outputs_in_the_source_study(tmp_path, orthanc):
    mask = true_mask(tmp_path / "scan")
    write_seg(mask, tmp_path / "scan" / "seg.dcm")
    write_rtstruct(mask, tmp_path / "scan" / "rt.dcm")
    for path in (tmp_path / "scan").iterdir():
        assert orthanc("instances", path.read_bytes())["Status"] == "Success"
    (study,) = orthanc("studies")
    modalities = [series["MainDicomTags"]["Modality"] for series in orthanc(f"studies/{study}/series")]
    assert sorted(modalities) == ["CT", "RTSTRUCT", "SEG"]
