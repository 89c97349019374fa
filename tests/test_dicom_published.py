"""Files as their publishers wrote them."""

from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_readers import locate, read_rtstruct, read_seg
from PIL import Image
from pydicom import dcmread

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.dicom.derived import check_references
from sgunet_plugin.imaging.dicom.read import read_series
from sgunet_plugin.imaging.dicom.regular import on_regular_grid
from sgunet_plugin.imaging.dicom.rtstruct import write_rtstruct
from sgunet_plugin.imaging.dicom.seg import write_seg
from sgunet_plugin.imaging.dicom.series import choose_series, find_series
from sgunet_plugin.imaging.itk import from_simpleitk

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:::pydicom")]


def read(path):
    return read_series(*choose_series(find_series(path), None))


@pytest.mark.parametrize(
    "name",
    ["CHAOS/Train_Sets/CT/3/DICOM_anon", "CHAOS/Train_Sets/MR/2/T2SPIR/DICOM_anon", "dicom2nifti/philips_enhanced"],
)
def test_simpleitk_agrees(as_published, name):
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(as_published / name))
    expected, scan = from_simpleitk(sitk.ReadImage(files if len(files) > 1 else files[0])), read(as_published / name)
    assert scan.grid.matches(expected.grid)
    np.testing.assert_allclose(scan.values(), expected.values(), rtol=1e-5)


def test_four_codecs_give_equal_voxels(as_published):
    first, *others = (read(folder) for folder in (as_published / "dicom2nifti").glob("compressed_*"))
    assert len(others) == 3 and first.voxels.std() > 10
    for other in others:
        assert other.grid.matches(first.grid)
        np.testing.assert_array_equal(other.voxels, first.voxels)


@pytest.mark.parametrize(("name", "regular_slices"), [("gantrytilting", 4), ("sliceincrement", 5)])
def test_each_slice_stays_at_its_stated_position(as_published, tmp_path, name, regular_slices):
    scan = read(as_published / "dicom2nifti" / name)
    for path in (as_published / "dicom2nifti" / name).iterdir():
        image = dcmread(path)
        index, corner = locate([image.ImagePositionPatient], scan.grid)
        np.testing.assert_allclose(corner, 0, atol=1e-3)
        np.testing.assert_array_equal(scan.values(index), image.pixel_array - 1024.0)
    bone = replace(scan, voxels=(scan.values() > 300).astype(np.uint8), names={1: "bone"})
    write_seg(bone, tmp_path / "seg.dcm")
    np.testing.assert_array_equal(read_seg(tmp_path / "seg.dcm", scan.grid), bone.voxels)
    assert on_regular_grid(bone).grid.shape[0] == regular_slices


@pytest.mark.parametrize(("name", "cause"), [("sliceorientation", "2 usable series"), ("notavolume", "one position")])
def test_what_is_not_one_volume_is_refused(as_published, name, cause):
    with pytest.raises(InputError, match=cause):
        read(as_published / "dicom2nifti" / name)


def test_a_scan_with_blank_uids_lies_under_its_published_mask(as_published):
    scan = read(as_published / "totalsegmentator" / "example_ct_dicom")
    mask = nibabel.load(as_published / "totalsegmentator" / "example_seg_dicom.nii.gz")
    liver = nibabel.affines.apply_affine(
        np.linalg.inv(scan.grid.affine) @ mask.affine, np.argwhere(np.asarray(mask.dataobj) == 5)
    )
    np.testing.assert_allclose(liver, liver.round(), atol=0.01)
    low, high = np.percentile(scan.values(tuple(liver.round().astype(int).T)), [5, 95])
    assert 0 < low < high < 200
    with pytest.raises(InputError, match="StudyInstanceUID, SeriesInstanceUID"):
        check_references(scan)


def test_a_real_liver_survives_both_formats(as_published, tmp_path):
    case = as_published / "CHAOS/Train_Sets/CT/3"
    scan = read(case)
    pictures = dict(zip(sorted((case / "DICOM_anon").iterdir()), sorted((case / "Ground").iterdir()), strict=True))
    voxels = np.array([np.array(Image.open(pictures[image.source.path])) > 0 for image in scan.header.slices], np.uint8)
    assert 40 < np.median(scan.values(voxels > 0)) < 200
    liver = replace(scan, voxels=voxels, names={1: "liver"})
    for write, read_back in [(write_seg, read_seg), (write_rtstruct, read_rtstruct)]:
        write(liver, tmp_path / "out.dcm")
        assert np.array_equal(read_back(tmp_path / "out.dcm", scan.grid), voxels)
