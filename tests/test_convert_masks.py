"""`sgunet convert`, and the masks that it, `measure` and `evaluate` read."""

import csv
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import highdicom
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import oriented_grid, write_series
from dicom_readers import area, read_rtstruct, read_seg
from nibabel.affines import apply_affine, from_matvec
from pydicom import dcmread, uid
from pydicom.sr.codedict import codes
from scipy import ndimage
from skimage.measure import points_in_poly
from test_dicom_write import GRID, GRIDS, program
from voxel_orders import ORDERS, reordered

from sgunet_plugin.cli import main
from sgunet_plugin.datasets.phantoms import NAMES, make_phantom, phantom_grid
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.dicom import painting
from sgunet_plugin.imaging.dicom.derived import item
from sgunet_plugin.imaging.dicom.regular import as_label_map
from sgunet_plugin.imaging.dicom.seg import write_seg
from sgunet_plugin.imaging.geometry import slice_voxel_ml
from sgunet_plugin.imaging.io import read_mask, write_volume
from sgunet_plugin.imaging.itk import to_simpleitk
from sgunet_plugin.imaging.masks import open_mask, read_any_mask
from sgunet_plugin.imaging.surfaces import STL_TRIANGLE
from sgunet_plugin.imaging.volume import LPS_TO_RAS, Grid, Volume
from sgunet_plugin.inference.scans import find_scan

pytestmark = pytest.mark.filterwarnings("ignore:::pydicom")
SCAN, MASK = make_phantom(0, GRID)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_series(SCAN, tmp_path / "scan")
    write_volume(MASK, tmp_path / "mask.nii.gz")
    return tmp_path


def sgunet(line):
    main(line.split())


def read_scan(path):
    return find_scan(path).read_first()


def volumes(mask, scan="scan"):
    sgunet(f"measure {scan} {mask} -o table.csv")
    with Path("table.csv").open(encoding="utf-8-sig") as file:
        return {row["organ"]: float(row["volume_ml"] or 0) for row in csv.DictReader(file)}


def dice(line, capsys):
    capsys.readouterr()
    sgunet(f"evaluate {line} --json")
    return [scores["dice"] for scores in json.loads(capsys.readouterr().out)["mean"].values()]


def square(index, low, high, kind="CLOSED_PLANAR"):
    """Around the pixels from `low` to `high`, exclusive, in both directions."""
    corners = [(index, row - 0.5, column - 0.5) for row, column in [(low, low), (low, high), (high, high), (high, low)]]
    points = apply_affine(LPS_TO_RAS @ GRID.affine, corners).round(3)
    return item(ContourGeometricType=kind, NumberOfContourPoints=4, ContourData=points.ravel().tolist())


def write_structures(structures, path="rt.dcm"):
    sgunet(f"convert mask.nii.gz --scan scan -o {path} --format rtstruct")
    dataset = dcmread(path)
    dataset.Manufacturer = "Other"
    del dataset.RTROIObservationsSequence
    dataset.StructureSetROISequence = [
        item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID)
        for number, name in enumerate(structures, 1)
    ]
    dataset.ROIContourSequence = [
        item(ReferencedROINumber=number, ContourSequence=own) for number, own in enumerate(structures.values(), 1)
    ]
    dataset.save_as(path)


def write_clinical():
    """Returns each structure's count of voxels."""
    point = item(ContourGeometricType="POINT", ContourData=[0, 0, 0])
    structures = {
        "BODY": [square(index, 1, 29) for index in range(9)],
        "isocentre": [point],
        "never drawn": [],
        "liver": [square(index, 4, 14) for index in (2, 3, 4)],
        "tumour": [square(3, 6, 9)],
        "ring/island": [square(6, 8, 10), square(6, 6, 12), square(6, 4, 14)],
        "twice and crossing": [square(7, 4, 8), square(7, 4, 8), square(7, 6, 10)],
        "xor": [square(8, 4, 8, "CLOSEDPLANAR_XOR"), square(8, 6, 10, "CLOSEDPLANAR_XOR")],
    }
    write_structures(structures)
    return {"BODY": 9 * 784, "liver": 300, "tumour": 9, "ring/island": 68, "twice and crossing": 28, "xor": 24}


@pytest.mark.parametrize(("format", "read"), [("seg", read_seg), ("rtstruct", read_rtstruct)])
@pytest.mark.parametrize("name", ["prone", "oblique", "tilted", "uneven"])
def test_a_mask_goes_to_dicom_and_back_voxel_for_voxel(folder, name, format, read):
    scan, mask = make_phantom(0, GRIDS[name])
    write_series(scan, folder / "own")
    write_volume(reordered(as_label_map(mask), ORDERS[29]), folder / "in.nii.gz")
    sgunet(f"convert in.nii.gz --scan own -o out.dcm --format {format}")
    np.testing.assert_array_equal(read(folder / "out.dcm", mask.grid), mask.voxels)
    back = read_any_mask(folder / "out.dcm", scan := read_scan(folder / "own"))
    np.testing.assert_array_equal(back.voxels, make_phantom(0, scan.grid)[1].voxels)
    assert back.names == NAMES and list(back.findings) == list(scan.findings)


@pytest.mark.parametrize("format", ["seg", "rtstruct"])
def test_dicom_is_read_onto_a_scan_in_any_voxel_order_and_keeps_its_numbers(folder, format):
    sgunet(f"convert mask.nii.gz --scan scan -o out.dcm --format {format} --organs spleen,right_kidney")
    kept = replace(MASK, voxels=MASK.voxels * np.isin(MASK.voxels, [2, 4]))
    mask = open_mask(folder / "out.dcm")
    for order in ORDERS:
        (layer,) = mask.layers(reordered(SCAN, order))
        np.testing.assert_array_equal(layer.voxels, reordered(kept, order).voxels)
        assert layer.names == {2: "right_kidney", 4: "spleen"} and not layer.findings


@pytest.mark.parametrize("format", ["seg", "rtstruct"])
@pytest.mark.parametrize("turn", [0, 20])
def test_volumes_hold_on_a_finer_or_oblique_scan(folder, format, turn):
    sgunet(f"convert mask.nii.gz --scan scan -o out.dcm --format {format}")
    grid = oriented_grid(phantom_grid((54, 90, 90), (3.5, 3.1, 3.3)), (turn, 0, turn))
    mask = read_any_mask(folder / "out.dcm", Volume(np.zeros(grid.shape), grid))
    assert [finding.code for finding in mask.findings] == ["mask_resampled"]
    found, true = (np.bincount(one.voxels.ravel())[1:] * one.grid.voxel_ml for one in (mask, MASK))
    np.testing.assert_allclose(found, true, rtol=0.03)


def test_overlapping_structures_and_holes_keep_their_volumes(folder, capsys):
    expected = pytest.approx({name: count * GRID.voxel_ml for name, count in write_clinical().items()}, abs=0.06)
    assert volumes("rt.dcm") == expected
    sgunet("convert rt.dcm --scan scan -o seg.dcm")
    sgunet("convert seg.dcm --scan scan -o again.dcm --format rtstruct")
    assert volumes("seg.dcm") == expected and volumes("again.dcm") == expected
    assert not capsys.readouterr().err
    assert dice("again.dcm rt.dcm --scan scan", capsys) == dice("seg.dcm rt.dcm", capsys) == [1] * 6
    sources = [dcmread(path).SOPInstanceUID for path in sorted((folder / "scan").iterdir())]
    theirs = highdicom.seg.segread("seg.dcm").get_pixels_by_source_instance(sources)
    assert theirs.sum(axis=(0, 1, 2)).tolist() == [9 * 784, 300, 9, 68, 28, 24]


def test_a_label_map_shows_the_smallest_structure_and_says_what_the_others_lost(folder, capsys):
    write_clinical()
    sgunet("convert rt.dcm --scan scan -o flat.nii.gz")
    assert "'liver' loses 3 % to smaller" in capsys.readouterr().err
    assert np.bincount(read_mask(folder / "flat.nii.gz").voxels.ravel())[4:6].tolist() == [291, 9]
    sgunet("convert rt.dcm --scan scan -o whole.nii.gz --organs liver,xor")
    sgunet("convert rt.dcm --scan scan -o split --split")
    assert not capsys.readouterr().err
    assert np.count_nonzero(read_mask(folder / "whole.nii.gz").voxels == 4) == 300
    assert [read_mask(folder / f"split/{name}.nii.gz").voxels.sum() for name in ("liver", "ring_island")] == [300, 68]


def test_skipped_slices_are_filled_and_what_lies_beyond_the_scan_is_reported(folder, monkeypatch):
    monkeypatch.setattr(painting, "MAX_FILLED_MM", 30)  # this phantom's slices are 14 mm apart
    structures = {
        "sparse": [square(index, 4, 8) for index in (0, 2, 4, 6)],
        "long": [square(index, 9, 12) for index in range(7, 11)],
        "clips": [square(index, 14 + index, 16 + index) for index in (0, 2, 4)],
    }
    write_structures(structures)
    mask = read_any_mask(folder / "rt.dcm", read_scan(folder / "scan"))
    assert np.bincount(mask.voxels.ravel())[1:].tolist() == [7 * 16, 2 * 9, 3 * 4]
    assert [(one.code, *one.organs) for one in mask.findings] == [("slices_skipped", "sparse"), ("mask_cut", "long")]


@pytest.mark.parametrize("format", ["seg", "rtstruct"])
@pytest.mark.parametrize("slices", [[], [3], [1, 7], [0, 2, 4, 6]])
def test_our_own_masks_of_few_slices_come_back_as_they_were(folder, format, slices):
    voxels = np.zeros_like(MASK.voxels)
    voxels[slices, 5:9, 6:20] = 2
    write_volume(replace(MASK, voxels=voxels), folder / "few.nii")
    sgunet(f"convert few.nii --scan scan -o few.dcm --format {format}")
    for scan in (read_scan(folder / "scan"), SCAN):
        np.testing.assert_array_equal(read_any_mask(folder / "few.dcm", scan).voxels, voxels)


def test_the_series_is_the_one_that_the_mask_refers_to(folder, capsys):
    sgunet("convert mask.nii.gz --scan scan -o rt/rt.dcm --format rtstruct")
    first = dcmread(next((folder / "scan").iterdir()))
    shared = {keyword: first.get(keyword) for keyword in ("StudyInstanceUID", "FrameOfReferenceUID")}
    write_series(SCAN, folder / "scan" / "second", SeriesNumber=1, **shared)
    assert volumes("rt")["liver"] > 0 and not capsys.readouterr().err
    sgunet("convert rt --scan scan --series 1 -o out.nii.gz")
    assert "drawn on another series" in capsys.readouterr().err
    write_series(SCAN, folder / "stranger")
    with pytest.raises(SystemExit, match="frame of reference is not the scan's"):
        volumes("rt", "stranger")


@pytest.mark.parametrize(
    ("kind", "syntax"),
    [("BINARY", uid.ImplicitVRLittleEndian), ("FRACTIONAL", uid.RLELossless), ("LABELMAP", uid.JPEGLSLossless)],
)
def test_another_librarys_seg_in_any_frame_order_and_on_its_own_grid(folder, kind, syntax):
    sources = [dcmread(path) for path in sorted((folder / "scan").iterdir())]
    for source in sources:
        source.PatientName = "A^B"
    segments = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in NAMES.items()
    ]
    # Rows and columns change places, slices run backwards, and the pixels are half as wide.
    voxels = MASK.voxels.repeat(2, axis=2).transpose(0, 2, 1)[::-1]
    affine = LPS_TO_RAS @ GRID.affine @ from_matvec(np.array([[-1, 0, 0], [0, 0, 1], [0, 0.5, 0]]), [8, 0, -0.25])
    pixels = np.where(voxels[..., None] == list(NAMES), 0.8, 0.1) if kind == "FRACTIONAL" else voxels
    volume = highdicom.Volume(
        pixels, affine, "PATIENT", channels={"SegmentNumber": list(NAMES)} if pixels.ndim > 3 else None
    )
    made_by = ("Other", "other", "1", "1")
    seg = highdicom.seg.Segmentation(
        sources, volume, kind, segments, "1.2", 3, "1.3", 1, *made_by, transfer_syntax_uid=syntax
    )
    seg.save_as("other.dcm")
    mask = read_any_mask(folder / "other.dcm", read_scan(folder / "scan"))
    np.testing.assert_array_equal(mask.voxels, MASK.voxels)
    assert mask.names == NAMES
    assert {one.code for one in mask.findings} == {"mask_resampled"} | (
        {"mask_thresholded"} if pixels.ndim > 3 else set()
    )
    own = read_any_mask(folder / "other.dcm")
    assert np.count_nonzero(own.voxels) * own.grid.voxel_ml == pytest.approx(
        np.count_nonzero(MASK.voxels) * GRID.voxel_ml
    )


@pytest.mark.parametrize("box", [np.s_[2:7, 3:28, 2:35], np.s_[4:5, 3:28, 2:35]], ids=["cropped", "one slice"])
def test_slicers_cropped_layers(folder, capsys, box):
    liver = (MASK.voxels == 1)[box]
    layers = np.stack([MASK.voxels[box], ndimage.binary_erosion(liver, np.ones((1, 3, 3)))], axis=-1)
    grid = Grid(liver.shape, GRID.affine @ from_matvec(np.eye(3), [side.start for side in box]))
    image = sitk.GetImageFromArray(layers, isVector=True)
    plain = to_simpleitk(Volume(layers[..., 0], grid, names=NAMES))
    image.CopyInformation(plain)
    fields = {key: plain.GetMetaData(key) for key in plain.GetMetaDataKeys()}
    fields |= {"Segment4_ID": "x", "Segment4_Name": "core", "Segment4_Layer": "1", "Segment4_LabelValue": "1"}
    for key, text in fields.items():
        image.SetMetaData(key, text)
    sitk.WriteImage(image, "edited.seg.nrrd")
    found = volumes("edited.seg.nrrd")
    assert [found["liver"], found["core"]] == pytest.approx(
        [liver.sum() * GRID.voxel_ml, layers[..., 1].sum() * GRID.voxel_ml], abs=0.06
    )
    assert found["core"] > 0 and not capsys.readouterr().err
    assert dice("edited.seg.nrrd mask.nii.gz", capsys)[0] == pytest.approx(
        2 * liver.sum() / (liver.sum() + (MASK.voxels == 1).sum())
    )


def test_evaluate_takes_dicom_on_either_side_and_resamples_only_onto_a_scan(folder, capsys):
    sgunet("convert mask.nii.gz --scan scan -o segs/mask.dcm")
    sgunet("convert mask.nii.gz --scan scan -o rt.dcm --format rtstruct")
    sgunet("convert segs/mask.dcm -o maps/mask.seg.nrrd")
    for pair in ("segs mask.nii.gz", "mask.nii.gz rt.dcm", "segs maps", "rt.dcm rt.dcm --scan scan"):
        assert dice(pair, capsys) == [1] * 4
    write_volume(make_phantom(0, phantom_grid((18, 40, 40), (7, 6, 7.5)))[1], folder / "finer.nii.gz")
    for pair in ("rt.dcm rt.dcm", "rt.dcm finer.nii.gz"):
        with pytest.raises(SystemExit, match="--scan"):
            dice(pair, capsys)
    assert min(dice("rt.dcm finer.nii.gz --scan scan", capsys)) > 0.6


def test_the_model_and_its_findings_survive_each_conversion(folder):
    write_volume(replace(MASK, notes={"sgunet_model": "ct 0123", "sgunet_findings": "low_quality"}), folder / "0.nii")
    for source, target in [("0.nii", "1.dcm"), ("1.dcm", "2.nrrd"), ("2.nrrd", "3.dcm --format rtstruct")]:
        sgunet(f"convert {source} --scan scan -o {target}")
    assert dcmread("3.dcm").StructureSetDescription.splitlines()[:2] == ["Findings: low_quality", "Model: ct 0123"]


def read_stl(path):
    """Its volume in ml and centre in LPS, once it is seen to be closed and to face one way."""
    content = path.read_bytes()
    assert b"SPACE=LPS" in content[:80] and not content.startswith(b"solid")
    corners = np.frombuffer(content, STL_TRIANGLE, offset=84)["corners"].astype(float)
    faces = np.unique(corners.reshape(-1, 3), axis=0, return_inverse=True)[1].reshape(-1, 3)
    edges = list(zip(faces.ravel().tolist(), np.roll(faces, 1, axis=1).ravel().tolist(), strict=True))
    assert len(set(edges)) == len(edges) and set(edges) == {edge[::-1] for edge in edges}
    cones = np.linalg.det(corners) / 6000
    surface = np.linalg.norm(np.cross(*(corners[:, 1:] - corners[:, :1]).transpose(1, 0, 2)), axis=1).sum() / 2
    return cones.sum(), cones @ corners.sum(axis=1) / 4 / cones.sum(), surface


@pytest.mark.parametrize("name", ["axial", "prone", "oblique", "uneven"])
def test_surfaces_are_closed_and_have_each_organs_place_and_volume(folder, name):
    scan, mask = make_phantom(0, GRIDS[name])
    write_series(scan, folder / "own")
    voxels = mask.voxels.copy()
    voxels[:, 0, 0], voxels[4, 0, 9:30], voxels[0, -1, -1] = 5, 6, 7
    voxels[:4, -6:, :6] = 8 * (np.random.default_rng(0).random((4, 6, 6)) < 0.5)
    write_seg(replace(mask, voxels=voxels), folder / "in.dcm", read_scan(folder / "own"))
    sgunet("convert in.dcm --scan own -o surfaces --format stl")
    for label in range(1, 9):
        volume, centre, _ = read_stl(folder / "surfaces" / f"{NAMES.get(label, f'label_{label}')}.stl")
        indices = np.argwhere(voxels == label)
        weights = slice_voxel_ml(mask.grid)[indices[:, 0]]
        assert volume == pytest.approx(weights.sum(), rel=1e-3)
        points = np.column_stack([mask.grid.positions(0)[indices[:, 0]], indices[:, 1:]])
        expected = apply_affine(LPS_TO_RAS @ mask.grid.affine, np.average(points, 0, weights))
        assert np.linalg.norm(centre - expected) < (2 if label in NAMES else 6)


def test_the_surface_of_a_ball_is_round_and_a_persons_file_is_kept(folder):
    grid = phantom_grid((24, 64, 64), (3, 1, 1))
    ball = np.linalg.norm(apply_affine(grid.affine, np.indices(grid.shape).T).T, axis=0) < 28
    write_volume(Volume(ball.astype(np.uint8), grid), folder / "ball.nii")
    (folder / "ball.stl").write_text("a person's work")
    sgunet("convert ball.nii -o ball.stl")
    assert read_stl(folder / "ball.stl")[2] == pytest.approx(4 * np.pi * 28**2, rel=0.03), "its voxels' faces have 1.5"
    assert [path.read_text() for path in folder.glob("set_aside/*/*")] == ["a person's work"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mask.nii.gz -o out.dcm", "give those with --scan"),
        ("mask.nii.gz --scan mask.nii.gz -o out.dcm", "not DICOM"),
        ("mask.nii.gz --scan scan -o mask.nii.gz", "would replace an input"),
        ("mask.nii.gz -o out.dcm --format stl", "give a folder"),
        ("mask.nii.gz -o out.stl --organs heart", "no 'heart'"),
        ("scan/IM0000.dcm -o out.nii", "give the mask, not the scan"),
        ("scan -o out.nii", "give the one file"),
        ("missing.dcm -o out.nii", "no such file"),
    ],
)
def test_what_cannot_be_converted_is_refused(folder, line, message):
    with pytest.raises(SystemExit, match=message):
        sgunet(f"convert {line}")
    assert not list(folder.glob("out*"))


@pytest.mark.parametrize("format", ["seg", "rtstruct"])
def test_a_truncated_file_is_refused_or_still_holds_every_voxel(folder, format):
    sgunet(f"convert mask.nii.gz --scan scan -o whole.dcm --format {format}")
    content, scan, refused = (folder / "whole.dcm").read_bytes(), read_scan(folder / "scan"), 0
    for length in np.linspace(0, len(content) - 4, 40).astype(int):
        (folder / "cut.dcm").write_bytes(content[:length])
        try:
            np.testing.assert_array_equal(read_any_mask(folder / "cut.dcm", scan).voxels, MASK.voxels)
        except InputError:
            refused += 1
    assert refused >= 30


@pytest.mark.full
@pytest.mark.parametrize(
    "options", [[], ["--skip", "0"], ["--segmentationType", "labelmap"], ["--compress", "deflate"]]
)
def test_a_seg_from_dcmqi(folder, options):
    write_volume(replace(MASK, names={}), folder / "mask.nrrd")
    code = {"CodeValue": "85756007", "CodingSchemeDesignator": "SCT", "CodeMeaning": "Tissue"}
    shared = {
        "SegmentAlgorithmType": "MANUAL",
        "SegmentedPropertyCategoryCodeSequence": code,
        "SegmentedPropertyTypeCodeSequence": code,
    }
    segments = [{"labelID": label, "SegmentLabel": name, **shared} for label, name in NAMES.items()]
    (folder / "meta.json").write_text(
        json.dumps({"SeriesNumber": "7", "InstanceNumber": "1", "segmentAttributes": [segments]})
    )
    files = ["--inputImageList", "mask.nrrd", "--inputDICOMDirectory", "scan", "--inputMetadata", "meta.json"]
    subprocess.run(
        [program("itkimage2segimage"), *files, "--outputDICOM", "theirs.dcm", *options], check=True, capture_output=True
    )
    mask = read_any_mask(folder / "theirs.dcm", read_scan(folder / "scan"))
    np.testing.assert_array_equal(mask.voxels, MASK.voxels)
    assert mask.names == NAMES and not mask.findings


@pytest.mark.full
def test_other_programs_accept_overlapping_segments(folder):
    counts = write_clinical()
    sgunet("convert rt.dcm --scan scan -o seg.dcm")
    assert "Error" not in subprocess.run([program("dciodvfy"), "seg.dcm"], capture_output=True, text=True).stderr
    (folder / "out").mkdir()
    subprocess.run([program("segimage2itkimage"), "--inputDICOM", "seg.dcm", "--outputDirectory", "out"], check=True)
    assert [np.count_nonzero(read_mask(path).voxels) for path in sorted(folder.glob("out/*.nrrd"))] == [
        *counts.values()
    ]


@pytest.mark.full
@pytest.mark.parametrize("number", ["0", "1", "2"])
def test_clinical_structures_have_the_volume_of_their_contours(real_data, number):
    study = real_data / "studies" / "radiotherapy"
    (path,) = (study / number).iterdir()
    found, dataset = volumes(path, study), dcmread(path)
    scan = find_scan(study, drawn_on=open_mask(path).series_uids).read_first()
    names = {roi.ROINumber: roi.ROIName for roi in dataset.StructureSetROISequence}
    for roi in dataset.ROIContourSequence:
        polygons = [np.reshape(one.ContourData, (-1, 3)) for one in roi.ContourSequence]
        depths = [apply_affine(np.linalg.inv(LPS_TO_RAS @ scan.grid.affine), one[0])[0] for one in polygons]
        within = [one for one, depth in zip(polygons, depths, strict=True) if -0.5 < depth < scan.grid.shape[0] - 0.5]
        total = 0
        for polygon in within:
            around = sum(
                points_in_poly(polygon[:, :2], one[:, :2]).all()
                for one in within
                if one is not polygon and one[0, 2] == polygon[0, 2]
            )
            total += (-1) ** around * area(polygon[:, :2]) * 3 / 1000
        assert found[names[roi.ReferencedROINumber]] == pytest.approx(total, rel=0.01)
