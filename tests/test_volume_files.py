"""NIfTI, NRRD and MetaImage files as other programs leave them, and writing where there is no room."""

import gzip
import os
import resource
import subprocess
from contextlib import contextmanager
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import oriented_grid, write_series

from sgunet_plugin.cli import main
from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.errors import InputError
from sgunet_plugin.files import atomic_folder, atomic_output
from sgunet_plugin.imaging.dicom.read import read_series
from sgunet_plugin.imaging.dicom.rtstruct import write_rtstruct
from sgunet_plugin.imaging.dicom.seg import write_seg
from sgunet_plugin.imaging.dicom.series import find_series
from sgunet_plugin.imaging.io import read_volume, volume_stem, write_volume
from sgunet_plugin.imaging.itk import from_simpleitk, to_simpleitk
from sgunet_plugin.imaging.nifti import from_nibabel, to_nibabel
from sgunet_plugin.imaging.volume import Volume

SCAN, TRUTH = make_phantom(0, phantom_grid((10, 30, 36), (16.0, 8.0, 8.8)))
WRITERS = dict.fromkeys(["a.nii", "a.nii.gz", "a.nrrd", "a.mha"], write_volume)
WRITERS |= {"seg.dcm": write_seg, "rtstruct.dcm": write_rtstruct}


def assert_reads(path):
    volume = read_volume(path)
    assert volume.grid.matches(SCAN.grid) and np.array_equal(volume.voxels, SCAN.voxels)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("suffix", [".mhd", ".nhdr", ".hdr"])
def test_a_header_with_its_voxels_in_a_second_file(tmp_path, suffix, compressed):
    header = tmp_path / f"a scan.1{suffix}{'.gz' if compressed and suffix == '.hdr' else ''}"
    sitk.WriteImage(to_simpleitk(SCAN), header, compressed)
    (voxels,) = set(tmp_path.iterdir()) - {header}
    assert_reads(header)
    assert volume_stem(header) == "a scan.1"
    voxels.write_bytes(voxels.read_bytes()[:-9])
    with pytest.raises(InputError, match="truncated"):
        read_volume(header)
    voxels.unlink()
    with pytest.raises(InputError, match=r"its voxels, a scan\.1\..*are missing"):
        read_volume(header)


def test_a_cohort_of_such_files(tmp_path, phantom_model):
    for name in "a.nii.gz", "b.mhd", "c.hdr", "d.nhdr":
        sitk.WriteImage(to_simpleitk(SCAN), tmp_path / name)
    main(["segment", str(tmp_path), "-o", f"{tmp_path}/masks/", "--model", str(phantom_model), "--threads", "1"])
    first, *others = (read_volume(tmp_path / "masks" / f"{name}.nii.gz").voxels for name in "abcd")
    assert first.any() and all(np.array_equal(first, other) for other in others)


def test_a_metaimage_that_is_cut_in_its_header_gets_one_line(tmp_path, capfd):
    write_volume(SCAN, path := tmp_path / "a.mha")
    whole = path.read_bytes()
    for length in range(0, whole.index(b"LOCAL") + 20, 3):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError):
            read_volume(path)
    assert capfd.readouterr() == ("", "")


def test_a_header_cannot_name_a_file_outside_its_folder(tmp_path):
    sitk.WriteImage(to_simpleitk(SCAN), tmp_path / "a.mhd")
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/a.mhd").write_text((tmp_path / "a.mhd").read_text().replace("a.raw", "../a.raw"))
    with pytest.raises(InputError, match="outside its folder"):
        read_volume(tmp_path / "inner/a.mhd")


def test_analyze_is_refused_by_name(tmp_path):
    nib.save(nib.AnalyzeImage(SCAN.voxels, None), tmp_path / "a.hdr")
    for read in read_volume, lambda path: from_nibabel(nib.load(path)):
        with pytest.raises(InputError, match=r"Analyze 7\.5, which has no orientation"):
            read(tmp_path / "a.hdr")


@pytest.mark.parametrize(("name", "pack"), [("a.nii.gz", bytes), ("a.nii", gzip.compress)])
def test_compression_goes_by_content(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(to_nibabel(SCAN).to_bytes()))
    assert_reads(tmp_path / name)


def nrrd(folder, space):
    fields = "type: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw"
    axes = "space directions: (1,0,0) (0,2,0) (0,0,3)\nspace origin: (4,5,6)"
    (folder / "a.nrrd").write_text(f"NRRD0004\n{fields}\n{space}\n{axes}\n\n12345678")
    return folder / "a.nrrd"


@pytest.mark.parametrize("space", ["space dimension: 3", "space: scanner-xyz", "space: 3D-right-handed"])
def test_an_nrrd_outside_patient_space_is_refused(tmp_path, space):
    with pytest.raises(InputError, match="not the patient's, so left and right are unknown"):
        read_volume(nrrd(tmp_path, space))


@pytest.mark.parametrize(("unit", "mm"), [("mm", 1), ("cm", 10), ("m", 1000), ("microns", 0.001), ("", 1)])
def test_nrrd_units(tmp_path, unit, mm):
    grid = read_volume(nrrd(tmp_path, f'space: RAS\nspace units: "{unit}" "{unit}" "{unit}"')).grid
    np.testing.assert_allclose(grid.affine @ [1, 1, 1, 1], [5 * mm, 7 * mm, 9 * mm, 1])


def test_slicers_labels_have_the_stem_of_their_scan():
    assert [volume_stem(Path(name)) for name in ("c.1.seg.nrrd", "c.1.nrrd", "c.seg.nii")] == ["c.1", "c.1", "c.seg"]


def test_a_scratch_folder_has_the_permissions_of_any_other(tmp_path):
    """On Windows, files keep those of the folder that they were made in."""
    (tmp_path / "plain").mkdir()
    with atomic_output(tmp_path / "file") as file, atomic_folder(tmp_path / "folder") as folder:
        file.touch()
        assert {path.stat().st_mode for path in (file.parent, folder.parent)} == {(tmp_path / "plain").stat().st_mode}


@pytest.fixture(scope="module")
def mask(tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")
    write_series(SCAN, folder)
    speckled = TRUTH.voxels * (SCAN.voxels % 2 == 0) + (SCAN.voxels % 29 == 0)
    return read_series(*find_series(folder)).with_labels(speckled.astype(np.uint8), TRUTH.names)


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha"])
def test_a_write_that_fails_in_its_last_bytes_keeps_the_old_file(tmp_path, mask, name, capfd):
    write_volume(mask, path := tmp_path / name)
    old = path.read_bytes()
    for short in 1, 4, 9, 300, len(old) - 30:
        with pytest.raises(OSError), files_limited_to(len(old) - short):
            write_volume(mask, path)
        assert path.read_bytes() == old and list(tmp_path.iterdir()) == [path]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"])
def test_itk_reads_our_metaimage_as_its_own(tmp_path, dtype, capfd):
    grid, notes = oriented_grid(SCAN.grid, (20, 30, 83), tilt=10), {"sgunet_model": "a = b", "sgunet_findings": ""}
    write_volume(mask := Volume(SCAN.voxels.astype(dtype), grid, names={1: "rén"}, notes=notes), tmp_path / "a.mha")
    read = from_simpleitk(sitk.ReadImage(tmp_path / "a.mha"))
    np.testing.assert_array_equal(read.voxels, mask.voxels, strict=True)
    np.testing.assert_allclose(read.grid.affine, grid.affine, atol=1e-9)
    assert (read.names, read.notes, capfd.readouterr().err) == ({1: "rén"}, {"sgunet_model": "a = b"}, "")


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs root")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


@pytest.mark.full
@pytest.mark.parametrize("name", WRITERS)
def test_a_disk_that_fills_keeps_the_old_file(small_disk, mask, name):
    mask = SCAN if name.startswith("a.") else mask  # it packs into more pages
    WRITERS[name](mask, path := small_disk / name)
    old, disk = path.read_bytes(), os.statvfs(small_disk)
    pages = -(-(len(old) - 64) // disk.f_frsize)  # new UIDs vary in length
    assert pages > 2
    for free in {0, pages // 2, pages - 2, pages - 1}:
        (small_disk / "filler").write_bytes(bytes((disk.f_bavail - free) * disk.f_frsize))
        with pytest.raises(OSError, match=f"the disk is full.*{name}"):
            WRITERS[name](mask, path)
        assert path.read_bytes() == old and len(list(small_disk.iterdir())) == 2
