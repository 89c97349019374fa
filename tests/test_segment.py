"""NIfTI, NRRD and MHA scans as users bring them."""

import gzip
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import nibabel as nib
import numpy as np
import onnx
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation
from voxel_orders import ORDERS, reordered

import sgunet_plugin
from sgunet_plugin import InputError
from sgunet_plugin.datasets.phantoms import NAMES, make_phantom, phantom_grid
from sgunet_plugin.imaging.io import read_mask, read_volume, write_volume
from sgunet_plugin.imaging.itk import to_simpleitk
from sgunet_plugin.imaging.nifti import to_nibabel
from sgunet_plugin.imaging.volume import Grid
from sgunet_plugin.inference.model import Model

UNSEEN = 42
GRID = phantom_grid((37, 67, 85), (4.6, 3.5, 3.7))
SCAN, TRUTH = make_phantom(UNSEEN, GRID)
VALUES, AFFINE = SCAN.voxels.T, to_nibabel(SCAN).affine


@pytest.fixture(scope="module")
def model(phantom_model):
    return Model(phantom_model)


@pytest.fixture(scope="module")
def clean(model):
    return model.run([SCAN]).mask.voxels


@pytest.fixture
def segment(model, tmp_path):
    """Save an image with nibabel, segment the file, and read the mask's file back."""

    def run(image, name="scan.nii.gz"):
        nib.save(image, tmp_path / "saved.nii")
        content = (tmp_path / "saved.nii").read_bytes()
        (tmp_path / name).write_bytes(gzip.compress(content, 1) if name.lower().endswith("gz") else content)
        sgunet_plugin.segment(tmp_path / name, model, tmp_path / "mask.nii.gz")
        return nib.load(tmp_path / "mask.nii.gz")

    return run


def voxels(image):
    return np.asarray(image.dataobj).T


def worst_dice(mask, truth):
    return min(2 * np.sum((mask == v) & (truth == v)) / (np.sum(mask == v) + np.sum(truth == v)) for v in NAMES)


def turned(grid, axis, degrees):
    rotation = np.eye(4)
    rotation[:3, :3] = Rotation.from_euler(axis, degrees, degrees=True).as_matrix()
    return Grid(grid.shape, rotation @ grid.affine)


def test_the_command_segments_without_torch_and_names_the_organs(phantom_model, tmp_path, clean):
    write_volume(SCAN, tmp_path / "scan.nii.gz")
    command = [sys.executable, "-X", "importtime", "-m", "sgunet_plugin", "segment", "scan.nii.gz", "-o", "mask.nii.gz"]
    result = subprocess.run([*command, "--model", phantom_model], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "onnxruntime" in imported
    assert not imported & {"torch", "monai", "SimpleITK", "highdicom", "scipy.ndimage"}
    mask = read_mask(tmp_path / "mask.nii.gz")
    assert np.array_equal(mask.voxels, clean)
    assert mask.names == NAMES
    assert worst_dice(clean, TRUTH.voxels) > 0.93


def test_all_48_voxel_orders_give_the_same_organs(model, clean):
    for order in ORDERS:
        mask = model.run([reordered(SCAN, order)]).mask
        assert np.array_equal(mask.voxels, reordered(replace(SCAN, voxels=clean), order).voxels), order


@pytest.mark.parametrize(("axis", "degrees"), [("z", 30), ("x", 30), ("y", -30), ("z", 83), ("x", 83), ("y", 45)])
def test_an_oblique_scan_gives_the_same_organs_in_patient_space(segment, axis, degrees):
    scan, truth = make_phantom(UNSEEN, turned(phantom_grid((70, 76, 82), (4.0, 3.8, 3.6)), axis, degrees))
    mask = segment(to_nibabel(scan))
    np.testing.assert_allclose(mask.affine, to_nibabel(scan).affine, atol=1e-4)
    assert worst_dice(voxels(mask), truth.voxels) > 0.9


@pytest.mark.parametrize(("shape", "spacing"), [((301, 53, 97), (0.5, 4.3, 3.1)), ((17, 131, 67), (10, 1.7, 4.6))])
def test_any_spacing_gives_true_volumes(model, shape, spacing):
    scan, _ = make_phantom(UNSEEN, phantom_grid(shape, spacing))
    found = np.bincount(model.run([scan]).mask.voxels.ravel())[1:] * scan.grid.voxel_ml
    np.testing.assert_allclose(found, np.bincount(TRUTH.voxels.ravel())[1:] * GRID.voxel_ml, rtol=0.1)


@pytest.mark.parametrize("removed", [2, 4])
def test_a_removed_organ_gets_no_label(model, removed):
    without = np.where(TRUTH.voxels == removed, 30, SCAN.voxels)
    assert set(np.unique(model.run([replace(SCAN, voxels=without)]).mask.voxels)) == {0, *NAMES} - {removed}


def test_the_first_and_last_slices_are_segmented(model):
    scan, truth = make_phantom(UNSEEN, phantom_grid((13, 67, 85), (5.3, 3.5, 3.7)))
    mask = model.run([scan]).mask.voxels
    for index in (0, -1):
        assert np.count_nonzero(mask[index]) == pytest.approx(np.count_nonzero(truth.voxels[index]), rel=0.2)


@pytest.mark.parametrize("name", ["a.nii", "A.NII.GZ", "case 1.2.é 肝.nii.gz"])
@pytest.mark.parametrize("dtype", ["<i2", ">i2", "<i4", "<i8", "<f4", ">f8"])
def test_names_and_number_types_do_not_matter(segment, clean, name, dtype):
    header = nib.Nifti1Header(endianness=dtype[0])
    header.set_data_dtype(dtype)
    assert np.array_equal(voxels(segment(nib.Nifti1Image(VALUES, AFFINE, header), name)), clean)


def test_scaling_nifti2_a_fourth_axis_of_one_and_metres_do_not_matter(segment, clean):
    scaled = nib.Nifti1Image(((VALUES + 2000) * 2).astype(np.uint16), AFFINE)
    scaled.header.set_slope_inter(0.5, -2000)
    in_metres = nib.Nifti1Image(VALUES, np.diag([1e-3] * 3 + [1]) @ AFFINE)
    in_metres.header.set_xyzt_units("meter")
    for image in (scaled, in_metres, nib.Nifti2Image(VALUES, AFFINE), nib.Nifti1Image(VALUES[..., None], AFFINE)):
        mask = segment(image)
        assert np.array_equal(voxels(mask), clean)
        assert np.array_equal(mask.header.get_sform(), image.header.get_sform())


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".NRRD", ".MHA"])
def test_itk_formats_in_and_out(model, clean, tmp_path, suffix):
    write_volume(SCAN, tmp_path / "scan.nii")
    image = sitk.ReadImage(tmp_path / "scan.nii")
    sitk.WriteImage(image, tmp_path / f"saved{suffix.lower()}")
    scan = (tmp_path / f"saved{suffix.lower()}").rename(tmp_path / f"é 肝.1{suffix}")
    for output in (tmp_path / f"mask{suffix.lower()}", tmp_path / "mask.nii.gz"):
        sgunet_plugin.segment(scan, model, output)
        mask = sitk.ReadImage(output)
        assert np.array_equal(sitk.GetArrayFromImage(mask), clean)
        assert mask.IsSameImageGeometryAs(image)


def test_an_nrrd_with_a_fourth_axis_of_one(model, clean, tmp_path):
    sitk.WriteImage(sitk.JoinSeries([to_simpleitk(SCAN)]), tmp_path / "scan.nrrd")
    assert np.array_equal(voxels(sgunet_plugin.segment(tmp_path / "scan.nrrd", model)), clean)


@pytest.mark.parametrize("padding", [-2000, -3024, -32768, np.nan])
def test_padding_and_nan_are_air(segment, clean, padding):
    values = np.where(VALUES < -900, padding, VALUES).astype(np.float32)
    assert np.array_equal(voxels(segment(nib.Nifti1Image(values, AFFINE))), clean)


@pytest.mark.parametrize("window", [(-160, 240), (-30, 240)])
def test_hounsfield_units_clipped_to_a_soft_tissue_window_are_fine(segment, window):
    assert worst_dice(voxels(segment(nib.Nifti1Image(VALUES.clip(*window), AFFINE))), TRUTH.voxels) > 0.9


@pytest.mark.parametrize("shear", [1e-3, 0.1])
def test_imperfect_cosines_and_a_sheared_sform_are_read(segment, shear):
    affine = GRID.affine.copy()
    affine[1, 0] += shear * GRID.spacing[0]
    scan, truth = make_phantom(UNSEEN, Grid(GRID.shape, affine))
    image = to_nibabel(scan)
    image.set_qform(None, 0)
    mask = segment(image)
    assert np.array_equal(mask.header.get_sform(), image.header.get_sform())
    assert worst_dice(voxels(mask), truth.voxels) > 0.92


def test_with_qform_and_sform_at_odds_the_mask_overlays_in_both_libraries(segment, tmp_path):
    image = nib.Nifti1Image(VALUES, AFFINE)
    image.set_qform(nib.affines.from_matvec(np.eye(3), [20, -7, 3]) @ AFFINE, "scanner")
    image.set_sform(AFFINE, "aligned")
    image.header["descrip"] = b"Doe^Jane"
    mask = segment(image)
    assert np.array_equal(mask.affine, nib.load(tmp_path / "scan.nii.gz").affine)
    assert sitk.ReadImage(tmp_path / "mask.nii.gz").IsSameImageGeometryAs(sitk.ReadImage(tmp_path / "scan.nii.gz"))
    assert b"Doe" not in gzip.decompress((tmp_path / "mask.nii.gz").read_bytes())


def test_images_in_memory_come_back_as_their_own_kind(phantom_model, clean, tmp_path):
    from_nibabel = sgunet_plugin.segment(nib.Nifti1Image(VALUES, AFFINE), model=phantom_model)
    assert np.array_equal(voxels(from_nibabel), clean)
    np.testing.assert_allclose(from_nibabel.affine, AFFINE, atol=1e-4)
    write_volume(SCAN, tmp_path / "scan.nii")
    image = sitk.ReadImage(tmp_path / "scan.nii")
    from_itk = sgunet_plugin.segment(image, model=str(phantom_model))
    assert np.array_equal(sitk.GetArrayFromImage(from_itk), clean)
    assert from_itk.IsSameImageGeometryAs(image)
    with pytest.raises(InputError, match="no geometry"):
        sgunet_plugin.segment(VALUES, model=phantom_model)


def test_threads_and_daemon_processes_can_segment(model, phantom_model, clean, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        masks = list(pool.map(lambda _: sgunet_plugin.segment(to_nibabel(SCAN), model), range(3)))
    write_volume(SCAN, tmp_path / "scan.nii")
    with multiprocessing.get_context("spawn").Pool(1) as daemons:
        masks.append(daemons.apply(sgunet_plugin.segment, (tmp_path / "scan.nii", phantom_model)))
    assert all(np.array_equal(voxels(mask), clean) for mask in masks)


def nifti(values=VALUES, affine=AFFINE, **fields):
    content = bytearray(nib.Nifti1Image(values, affine).to_bytes())
    header = np.frombuffer(content, nib.nifti1.header_dtype, 1)
    for name, value in fields.items():
        header[name] = value
    return bytes(content)


def flipped_bit(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


RGB = np.zeros((9, 9, 9), [("R", "u1"), ("G", "u1"), ("B", "u1")])
BAD_FILES = {
    "unit_range.nii": (nifti((VALUES.clip(-1000, 1000) + 1000) / np.float32(2000)), "0 to 0.8"),
    "bytes.nii": (nifti((VALUES.clip(-125, 275) * 0.6 + 75).astype(np.uint8)), "0 to 240.*--model mr"),
    "z_scored.nii": (nifti((VALUES - VALUES.mean()) / VALUES.std()), "not the Hounsfield"),
    "no_intercept.nii": (nifti(VALUES + 1024), "not the Hounsfield"),
    "no_intercept_padded.nii": (nifti(np.where(VALUES < -1005, -2000, VALUES + 1000)), "not the Hounsfield"),
    "nearly_empty.nii": (
        nifti(np.where(np.arange(len(VALUES))[:, None, None] == 0, VALUES, -1000).astype("i2")),
        "is air",
    ),
    "intercept_twice.nii": (nifti(VALUES - 1024), "not the Hounsfield"),
    "less_its_mean.nii": (nifti(VALUES - VALUES.mean()), "not the Hounsfield"),
    "no_directions.mha": (
        b"NDims = 3\nDimSize = 2 2 2\nElementType = MET_CHAR\nElementDataFile = LOCAL\n12345678",
        "left and right",
    ),
    "blank.nii": (nifti(VALUES * 0), "blank"),
    "empty.nii.gz": (b"", "empty"),
    "text.nii": (b"not a scan" * 99, "not NIfTI"),
    "short.nii": (nifti()[:-100], "truncated"),
    "short.nii.gz": (gzip.compress(nifti(), 1)[:-9000], "truncated"),
    "short_inside.nii.gz": (gzip.compress(nifti()[:-100], 1), "truncated"),
    "slice.nii": (nifti(VALUES[..., :1]), "85×67×1.*single slice"),
    "series.nii": (nifti(np.stack([VALUES] * 2, -1)), "85×67×37×2, a time series"),
    "colour.nii": (nifti(RGB), "RGB"),
    "zero_spacing.nii": (nifti(pixdim=[1, 3.7, 0, 4.6, 1, 1, 1, 1]), "spacing is 3.7×0×4.6"),
    "tenfold.nii": (nifti(affine=AFFINE * [10, 10, 10, 1]), "spacing of 37×35×46"),
    "tenth.nii": (nifti(affine=AFFINE * [0.1, 0.1, 0.1, 1]), "spacing of 0.37"),
    "no_orientation.nii": (nifti(sform_code=0, qform_code=0), "left and right are unknown"),
    "huge.nii": (nifti(dim=[3, 30000, 30000, 30000, 1, 1, 1, 1]), "limit of 1,500,000,000"),
    "huge.mha": (
        b"NDims = 3\nDimSize = 30000 30000 30000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n",
        "limit",
    ),
    "empty.nrrd": (b"", "corrupt"),
    "no_space.nrrd": (
        b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\n\n12345678",
        "left and right",
    ),
    "scan.png": (b"", "unknown format|DICOM"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_scans_are_refused_by_name_and_leave_nothing(model, tmp_path, name):
    content, cause = BAD_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*({cause})"):
        sgunet_plugin.segment(tmp_path / name, model, tmp_path / "mask.nii.gz")
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".nii.gz"])
@pytest.mark.parametrize("compressed", [False, True])
def test_a_truncated_file_gets_one_line_from_the_command(refused, phantom_model, tmp_path, suffix, compressed):
    scan = tmp_path / f"scan{suffix}"
    sitk.WriteImage(sitk.GetImageFromArray(SCAN.voxels), scan, compressed)
    scan.write_bytes(scan.read_bytes()[: scan.stat().st_size // 2])
    assert f"{scan}: it is truncated" in refused("segment", scan, "-o", tmp_path / "m.nii", "--model", phantom_model)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".nii.gz"])
def test_one_changed_bit_in_compressed_voxels_is_noticed(tmp_path, suffix):
    path = tmp_path / f"scan{suffix}"
    write_volume(SCAN, path)
    content = path.read_bytes()
    for position in np.random.default_rng(0).integers(2000, len(content) - 10, 12):
        path.write_bytes(flipped_bit(content, position))
        with pytest.raises(InputError, match="corrupt"):
            read_volume(path)


def test_unusable_outputs_are_refused_before_the_scan_is_read(refused, phantom_model, tmp_path):
    scan = tmp_path / "scan.nii"
    scan.write_bytes(b"unreadable")
    (tmp_path / "link.nii").symlink_to(scan)
    for output, cause in (("link.nii", "replace an input"), ("scan.nii/m.nii", "cannot write"), ("m.txt", "format")):
        assert cause in refused("segment", scan, "-o", tmp_path / output, "--model", phantom_model)
    assert scan.read_bytes() == b"unreadable"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format_version":1', '"format_version":99,"novelty":1', "format version 99"),
        ('"SPL"', '"SSL"', "damaged"),
        ('"spacing":[5.5', '"spacing":[0', "damaged"),
    ],
)
def test_a_model_file_that_cannot_be_trusted_is_refused(phantom_model, tmp_path, old, new, cause):
    file = onnx.load(phantom_model)
    file.metadata_props[0].value = file.metadata_props[0].value.replace(old, new)
    onnx.save(file, tmp_path / "model.onnx")
    with pytest.raises(InputError, match=cause):
        Model(tmp_path / "model.onnx")


def test_cuda_never_falls_back_to_the_cpu(phantom_model):
    import onnxruntime

    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime has CUDA")
    with pytest.raises(InputError, match="onnxruntime-gpu"):
        Model(phantom_model, device="cuda")
