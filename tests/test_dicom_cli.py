import csv
import shutil
import subprocess
import sys
import weakref
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from dicom_files import make_enhanced, make_slices, oriented_grid, save, write_series
from dicom_readers import read_rtstruct, read_seg
from PIL import Image
from pydicom import dcmread

from sgunet_plugin import InputError, segment
from sgunet_plugin.datasets.phantoms import make_phantom
from sgunet_plugin.imaging.io import read_mask, write_volume
from sgunet_plugin.imaging.nifti import to_nibabel
from sgunet_plugin.inference.modality import default_model
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.scans import find_scan
from sgunet_plugin.inference.segmenter import Segmenter

SCAN, TRUTH = make_phantom(5)


@pytest.fixture(scope="module")
def model(phantom_model):
    return Model(phantom_model, 1)


@pytest.fixture(scope="module")
def expected(model):
    mask = model.run([SCAN]).mask.voxels
    assert (mask == TRUTH.voxels)[TRUTH.voxels > 0].mean() > 0.8
    return mask


@pytest.fixture
def study(tmp_path):
    write_series(SCAN, tmp_path / "study")
    return tmp_path / "study"


def voxels(image):
    return np.asarray(image.dataobj).T


def test_a_zipped_study_becomes_a_seg_a_table_and_a_preview(sgunet, phantom_model, study, expected, tmp_path):
    seg, table, picture = (tmp_path / "new" / name for name in ("x.dcm", "x.csv", "x.png"))
    archive = shutil.make_archive(study, "zip", study)
    options = "--volumes", table, "--preview", picture, "--model", phantom_model, "--threads", 2
    result = sgunet("segment", archive, "-o", seg, *options)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    np.testing.assert_array_equal(read_seg(seg, SCAN.grid), expected)
    assert dcmread(seg).StudyInstanceUID == dcmread(study / "IM0000.dcm").StudyInstanceUID
    liver = next(csv.DictReader(table.read_text().splitlines()))
    assert (liver["case"], liver["organ"], liver["cut_off"]) == ("study", "liver", "False")
    assert float(liver["volume_ml"]) == pytest.approx((expected == 1).sum() * SCAN.grid.voxel_ml, abs=0.01)
    assert float(liver["mean_intensity"]) == pytest.approx(SCAN.voxels[expected == 1].mean(), abs=0.01)
    assert Image.open(picture).format == "PNG"


def test_one_of_several_series_is_chosen_for_an_rtstruct(sgunet, refused, phantom_model, study, expected, tmp_path):
    same_study = dcmread(study / "IM0000.dcm").StudyInstanceUID
    write_series(make_phantom(1)[0], study / "arterial", StudyInstanceUID=same_study, SeriesNumber=1)
    command = "segment", study, "-o", tmp_path / "x.dcm", "--format", "rtstruct", "--model", phantom_model
    assert "[1] CT axial 72×60×30 at 5.5 mm, [2] CT axial" in refused(*command)
    assert "give a folder" in refused(*command, "--series", "all")
    assert not (tmp_path / "x.dcm").exists()
    assert sgunet(*command, "--series", 2).returncode == 0
    np.testing.assert_array_equal(read_rtstruct(tmp_path / "x.dcm", SCAN.grid), expected)


@pytest.mark.parametrize(
    "turn", [{}, {"angles": (0, 180, 0)}, {"angles": (0, 0, 180), "descending": True}, {"tilt": 14}]
)
@pytest.mark.parametrize("enhanced", [False, True])
def test_dicom_gives_the_mask_of_the_same_scan_as_nifti(model, tmp_path, turn, enhanced):
    scan = make_phantom(5, oriented_grid(SCAN.grid, **turn))[0]
    write_volume(scan, tmp_path / "scan.nii.gz")
    paths = save([make_enhanced(make_slices(scan))] if enhanced else make_slices(scan), tmp_path / "study")
    sources = paths[0] if enhanced else tmp_path / "study", tmp_path / "scan.nii.gz"
    ours, theirs = (nib.as_closest_canonical(to_nibabel(model.run(source).mask)) for source in sources)
    np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-3)
    assert (voxels(ours) != voxels(theirs)).sum() <= 2 and voxels(ours).max() == 4


def test_a_missing_slice_and_the_regular_grid_are_both_reported(sgunet, phantom_model, model, study, tmp_path):
    (study / "IM0012.dcm").unlink()
    result = sgunet("segment", study, "-o", tmp_path / "x.nii.gz", "--model", phantom_model)
    missing, regridded = result.stderr.splitlines()
    assert result.returncode == 0 and "slices may be missing" in missing and "regular grid of 30 slices" in regridded
    assert read_mask(tmp_path / "x.nii.gz").grid.matches(SCAN.grid)
    for output in None, tmp_path / "y.nrrd":
        with pytest.warns(UserWarning) as caught:
            mask = segment(study, model, output)
        assert [f"warning: {warning.message}" for warning in caught] == [missing, regridded]
        np.testing.assert_array_equal(voxels(mask), read_mask(tmp_path / "x.nii.gz").voxels)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"output": "x.png"}, "unknown format"),
        ({"output": "x.nii.gz", "format": "rtstruct"}, "end the name in .dcm"),
        ({"output": "x.dcm", "format": "stl"}, "must be one of"),
        ({"output": "study/IM0007.dcm"}, "would replace an input"),
        ({"output": "x.dcm", "volumes": "x.dcm"}, "end its name in .csv"),
        ({"output": "x.dcm", "preview": "x.jpg"}, "end its name in .png"),
        ({"output": "x.dcm", "preview": "study/IM0000.dcm/x.png"}, "cannot write there"),
        ({"output": "x.dcm", "series": 1}, "has no series '1'"),
    ],
)
def test_a_bad_request_is_refused_and_writes_nothing(model, study, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with pytest.raises(InputError, match=cause):
        segment(study, model, **options)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_scans_that_a_seg_cannot_refer_to_are_refused(model, tmp_path):
    write_volume(SCAN, tmp_path / "scan.nii.gz")
    write_series(SCAN, tmp_path / "blank", SOPInstanceUID="")
    for name, cause in ("scan.nii.gz", "is not DICOM"), ("blank", "blank or invalid SOPInstanceUID"):
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            segment(tmp_path / name, model, tmp_path / "x.dcm", volumes=tmp_path / "x.csv")
    assert not list(tmp_path.glob("x.*"))


def test_other_inputs_are_told_what_to_give(model, tmp_path):
    write_volume(SCAN, tmp_path / "scan.nii.gz")
    (tmp_path / "scan.mgz").touch()
    for path, cause in (tmp_path, "a folder as the output"), (tmp_path / "scan.mgz", "unknown format"):
        with pytest.raises(InputError, match=cause):
            segment(path, model)


def test_modality_names_the_model(model, study, tmp_path):
    write_series(SCAN, tmp_path / "mr", Modality="MR")
    assert [default_model(find_scan(path).read_first()) for path in (study, tmp_path / "mr")] == ["ct", "mr"]
    with pytest.raises(InputError, match="it is MR, but the model is for CT"):
        segment(tmp_path / "mr", model)
    images = list(make_slices(SCAN))
    for image in images:
        image.Modality = "PT"
    save(images, tmp_path / "pet")
    with pytest.raises(InputError, match="its modality is PT"):
        segment(tmp_path / "pet")


@pytest.mark.parametrize("modality", ["CT", "MR"])
def test_with_no_model_dicom_gets_the_shipped_one_for_its_modality(tmp_path, modality):
    scan = SCAN if modality == "CT" else replace(SCAN, voxels=(SCAN.voxels + 200).clip(0))
    write_series(scan, tmp_path, Modality=modality)
    mask, named = segment(tmp_path), segment(tmp_path, modality.lower())
    np.testing.assert_array_equal(voxels(mask), voxels(named))
    assert (b"pancreas" in mask.header.extensions[0].content) == (modality == "CT")


@pytest.mark.full
def test_a_published_study_with_blank_uids_gets_its_published_liver(sgunet, as_published, tmp_path):
    folder = as_published / "totalsegmentator"
    assert sgunet("segment", folder / "example_ct_dicom", "-o", tmp_path / "x.nii.gz").returncode == 0
    paths = tmp_path / "x.nii.gz", folder / "example_seg_dicom.nii.gz"
    ours, theirs = (voxels(nib.as_closest_canonical(nib.load(path))) for path in paths)
    assert 2 * ((ours == 1) & (theirs == 5)).sum() / ((ours == 1).sum() + (theirs == 5).sum()) > 0.8


@pytest.mark.parametrize("name", ["scan.nii.gz", "scan.nrrd", "study"])
def test_the_voxels_are_let_go_before_the_network_runs(phantom_model, study, tmp_path, name):
    watched, held = [], []

    class Watched(Segmenter):
        def prepare(self, scans, keep_scan):
            watched.append(weakref.ref(scans[0].voxels))
            return super().prepare(scans, keep_scan)

        def predict(self, image):
            held.append(watched[-1]() is not None)
            return super().predict(image)

    class WatchedModel(Model):
        segmenter = property(lambda self: Watched(self.spec, self.logits))

    if name != "study":
        write_volume(SCAN, tmp_path / name)
    segment(tmp_path / name, WatchedModel(phantom_model, 1))
    segment(tmp_path / name, WatchedModel(phantom_model, 1), volumes=tmp_path / "x.csv")
    assert held == [False, True]


def test_a_nifti_run_loads_nothing_for_dicom_cohorts_or_pictures(phantom_model, tmp_path):
    write_volume(SCAN, tmp_path / "scan.nii.gz")
    script = "import sys; from sgunet_plugin.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    command = ["segment", tmp_path / "scan.nii.gz", "-o", tmp_path / "x.nii.gz", "--model", phantom_model]
    loaded = subprocess.run([sys.executable, "-c", script, *command], capture_output=True, text=True).stdout.split()
    unwanted = {"pydicom", "highdicom", "imagecodecs", "SimpleITK", "PIL", "jinja2", "tqdm", "scipy.ndimage", "torch"}
    assert "onnxruntime" in loaded and not unwanted & set(loaded)


def test_a_run_to_seg_loads_no_library_that_it_can_do_without(phantom_model, tmp_path):
    write_series(SCAN, tmp_path / "scan")
    script = "import sys; from sgunet_plugin.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    command = ["segment", tmp_path / "scan", "-o", tmp_path / "x.dcm", "--model", phantom_model]
    loaded = subprocess.run([sys.executable, "-c", script, *command], capture_output=True, text=True).stdout.split()
    assert "pydicom" in loaded and not {"highdicom", "pydicom.sr", "gdcm", "requests", "PIL", "scipy"} & set(loaded)
