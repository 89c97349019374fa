"""Where other programs place the mask of a scan with a tilted gantry or uneven gaps."""

import subprocess
from dataclasses import replace

import highdicom
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import oriented_grid
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine
from pydicom import dcmread
from test_dicom_write import program, true_mask

from sgunet_plugin.cli import main
from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.imaging.dicom.regular import as_label_map
from sgunet_plugin.imaging.dicom.seg import write_seg
from sgunet_plugin.imaging.io import read_volume, write_volume
from sgunet_plugin.imaging.itk import from_simpleitk
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.result import Result
from sgunet_plugin.reports.outputs import Outputs

pytestmark = pytest.mark.filterwarnings("ignore:::pydicom")
EVEN = phantom_grid((28, 60, 72), (5, 4, 4.4))


def with_gaps(gaps):
    grid = phantom_grid((len(gaps) + 1, 60, 72), (np.mean(gaps), 4, 4.4))
    return replace(grid, slice_positions=np.cumsum([0, *gaps]) / np.mean(gaps))


GRIDS = {"even": EVEN, "tilted": oriented_grid(EVEN, tilt=20), "uneven": with_gaps([2.5] * 30 + [5] * 14)}
GRIDS |= {
    "both": oriented_grid(GRIDS["uneven"], (0, 0, 180), tilt=-15),
    "one missing": with_gaps([5] * 16 + [10, 5, 5]),
}


def written(folder, case, name):
    result = Outputs(folder / name).write("scan", Result(true_mask(folder / "scan", GRIDS[case])))
    return {finding.code for finding in result.findings}


def liver_dice(mask):
    found, true = mask.voxels == 1, make_phantom(0, mask.grid)[1].voxels == 1
    return 2 * (found & true).sum() / (found.sum() + true.sum())


@pytest.mark.parametrize("name", ["mask.nii.gz", "mask.nrrd", "mask.mha"])
@pytest.mark.parametrize("case", ["even", "tilted", "uneven", "both"])
def test_itk_and_nibabel_put_the_organs_where_they_are(tmp_path, case, name):
    keeps_grid = case == "even" or (case == "tilted" and name != "mask.nii.gz")
    assert written(tmp_path, case, name) == (set() if keeps_grid else {"regridded"})
    by_itk = from_simpleitk(sitk.ReadImage(tmp_path / name))
    assert liver_dice(by_itk) > (0.999 if keeps_grid else 0.95)
    if name == "mask.nii.gz":
        image = nib.load(tmp_path / name)
        for affine in image.get_sform(), image.get_qform():
            np.testing.assert_allclose(affine[:, [2, 1, 0, 3]], by_itk.grid.affine, atol=1e-3)


@given(st.tuples(*[st.floats(-180, 180)] * 3), st.booleans(), st.floats(-30, 30))
def test_unshearing_keeps_every_voxel_within_half_a_pixel(angles, descending, tilt):
    grid = oriented_grid(phantom_grid((7, 4, 5), (5, 1.1, 0.8)), angles, descending, tilt)
    numbered = np.arange(1, 141).reshape(grid.shape)
    after = as_label_map(Volume(numbered, grid))
    np.testing.assert_array_equal(after.voxels[after.voxels > 0], numbered.ravel())
    moved = apply_affine(after.grid.affine, np.argwhere(after.voxels)) - apply_affine(
        grid.affine, np.argwhere(numbered)
    )
    assert np.linalg.norm(moved, axis=1).max() < 0.551
    assert after.grid.voxel_ml == pytest.approx(grid.voxel_ml)


def test_the_mask_of_a_sheared_nifti_stays_on_its_grid(tmp_path):
    write_volume(make_phantom(0, GRIDS["tilted"])[1], tmp_path / "scan.nii")
    mask = read_volume(tmp_path / "scan.nii")
    assert as_label_map(mask) is mask


@pytest.mark.parametrize("case", ["even", "tilted", "uneven"])
def test_a_seg_says_if_its_frames_are_no_regular_grid(tmp_path, case):
    assert written(tmp_path, case, "seg.dcm") == (set() if case == "even" else {"irregular_seg"})
    assert ("irregular_seg" in dcmread(tmp_path / "seg.dcm").ImageComments) == (case != "even")


@pytest.mark.parametrize("case", ["tilted", "uneven", "both"])
def test_highdicom_reads_an_irregular_seg_and_convert_makes_it_regular(tmp_path, case):
    mask, seg = true_mask(tmp_path / "scan", GRIDS[case]), tmp_path / "seg.dcm"
    write_seg(mask, seg)
    sources = [image.sop_uid for image in mask.header.slices]
    theirs = highdicom.seg.segread(seg).get_pixels_by_source_instance(
        sources, combine_segments=True, assert_missing_frames_are_empty=True
    )
    np.testing.assert_array_equal(theirs, mask.voxels)
    main(["convert", str(seg), "--scan", str(tmp_path / "scan"), "-o", str(tmp_path / "mask.nii.gz")])
    assert liver_dice(from_simpleitk(sitk.ReadImage(tmp_path / "mask.nii.gz"))) > 0.95


@pytest.mark.full
@pytest.mark.parametrize("case", ["tilted", "uneven", "both"])
def test_an_irregular_seg_meets_the_standard(tmp_path, case):
    written(tmp_path, case, "seg.dcm")
    report = subprocess.run([program("dciodvfy"), tmp_path / "seg.dcm"], capture_output=True, text=True).stderr
    assert "Segmentation" in report and "Error" not in report


@pytest.mark.full
@pytest.mark.parametrize("case", ["even", "one missing"])
def test_dcmqi_puts_each_frame_in_its_place(tmp_path, case):
    written(tmp_path, case, "seg.dcm")
    options = ["--inputDICOM", "seg.dcm", "--outputDirectory", ".", "-t", "nrrd"]
    subprocess.run([program("segimage2itkimage"), *options], cwd=tmp_path, check=True, capture_output=True)
    liver = read_volume(tmp_path / "1.nrrd")
    differs = ((liver.voxels > 0) != (make_phantom(0, liver.grid)[1].voxels == 1)).any((1, 2))
    assert liver.voxels.any() and differs.sum() == (case == "one missing")
