"""Tiny datasets laid out as their publishers do. Patient N is phantom N; each writer takes a folder and numbers."""

import json
import shutil
from dataclasses import replace
from functools import cache

import nibabel as nib
import numpy as np
from dicom_files import make_slices, save
from PIL import Image

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.imaging.volume import REVERSE_AXES, Grid

GRID = phantom_grid((6, 36, 44), (20.0, 6.0, 6.5))
NIFTI_AFFINE = GRID.affine @ REVERSE_AXES


@cache
def phantom(number):
    """A scan, its four organs, and its liver as 1 with a tumour as 2."""
    scan, mask = make_phantom(number, GRID)
    liver = (mask.voxels == 1).astype(np.uint8)
    liver[4, 13:16, 12:15] = 2
    return scan, mask.voxels, liver


def write_nifti(path, voxels, affine=NIFTI_AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels.T, affine), path)


def write_pngs(folder, planes, name):
    folder.mkdir(parents=True, exist_ok=True)
    for index, plane in enumerate(planes):
        Image.fromarray(plane).save(folder / name(index))


def turned(volume, *axes):
    """The same volume in patient space, stored with these axes reversed."""
    change = np.eye(4)
    for axis in axes:
        change[axis, [axis, 3]] = -1, volume.grid.shape[axis] - 1
    grid = Grid(volume.grid.shape, volume.grid.affine @ change)
    return replace(volume, voxels=np.ascontiguousarray(np.flip(volume.voxels, axes)), grid=grid)


def chaos_ct(root, numbers, part="Train_Sets"):
    for number in numbers:
        scan, organs, _ = phantom(number)
        folder = root / part / "CT" / str(number)
        save(make_slices(turned(scan, 0)), folder / "DICOM_anon", "i{:04d},0000b.dcm")
        if part == "Train_Sets":
            write_pngs(folder / "Ground", organs[::-1] == 1, "liver_GT_{:03d}.png".format)


def chaos_mr(root, numbers, sequence="T2SPIR", appearance=lambda scan: scan):
    for number in numbers:
        scan, organs, _ = phantom(number)
        folder = root / "Train_Sets" / "MR" / str(number) / sequence
        phases = {"": scan} if sequence == "T2SPIR" else {"InPhase": scan, "OutPhase": phantom(99)[0]}
        for phase, volume in phases.items():
            for index, dataset in enumerate(make_slices(appearance(volume), Modality="MR")):
                name = f"IMG-0004-{2 * index + (phase != 'OutPhase'):05d}.dcm"
                save([dataset], folder / "DICOM_anon" / phase, name)
        write_pngs(folder / "Ground", organs * np.uint8(63), lambda index: f"IMG-0004-{2 * index + 1:05d}.png")


def lits(root, numbers):
    for number in numbers:
        scan, _, liver = phantom(number)
        folder = root / f"Training Batch {1 if number < 28 else 2}"
        write_nifti(folder / f"volume-{number}.nii", scan.voxels)
        write_nifti(folder / f"segmentation-{number}.nii", liver)


def nih_pancreas(root, numbers):
    """Rows run forwards and slices downwards, and the file names follow neither. The spleen plays the pancreas."""
    for number in numbers:
        scan, organs, _ = phantom(number)
        folder = root / "manifest-1" / "Pancreas-CT" / f"PANCREAS_{number:04d}" / "11-24-2015-Pancreas-1" / "Pancreas-2"
        for index, dataset in enumerate(make_slices(turned(scan, 0, 1))):
            save([dataset], folder, f"1-{index * 3 % 7:03d}.dcm")
        mask = (organs[::-1, ::-1] == 4).astype(np.uint8)
        write_nifti(root / "TCIA_pancreas_labels-02-05-2017" / f"label{number:04d}.nii.gz", mask, np.eye(4))


def ircadb(root, numbers, tumour="livertumor01"):
    """Odd patients are zipped, with masks of 255. Even ones are unpacked, with masks of 1."""
    for number in numbers:
        scan, organs, liver = phantom(number)
        folder = root / "3Dircadb1" / f"3Dircadb1.{number}"
        save(make_slices(scan), folder / "PATIENT_DICOM", "image_{}")
        cyst = np.zeros(GRID.shape, bool)
        cyst[3] = liver[3] == 1
        structures = {
            "liver": (liver > 0) & ~cyst,
            "liverkyst": cyst,
            tumour: liver == 2,
            "leftsurretumor": organs == 3,
        }
        if tumour == "tumor":
            structures[tumour] |= organs == 3
        for name, inside in structures.items():
            mask = replace(scan, voxels=inside * np.int16(255 if number % 2 else 1))
            save(make_slices(mask), folder / "MASKS_DICOM" / name, "image_{}")
        for part in ("PATIENT_DICOM", "MASKS_DICOM")[: 2 * (number % 2)]:
            shutil.make_archive(folder / part, "zip", folder, part)
            shutil.rmtree(folder / part)


def msd(root, numbers, modalities=("CT",), unlabelled=()):
    """Channel C of patient N is phantom N + 100 C."""
    for number in (*numbers, *unlabelled):
        channels = np.stack([phantom(number + 100 * channel)[0].voxels for channel in range(len(modalities))])
        image = root / ("imagesTr" if number in numbers else "imagesTs") / f"liver_{number}.nii.gz"
        write_nifti(image, channels.astype(np.float32) if len(channels) > 1 else channels[0])
        image.with_name(f"._{image.name}").write_bytes(b"\0\5\26\7")
        if number in numbers:
            write_nifti(root / "labelsTr" / image.name, phantom(number)[2].astype(np.float32))
    description = {
        "licence": "CC-BY-SA 4.0",
        "relase": "1.0 04/05/2018",
        "modality": dict(enumerate(modalities)),
        "labels": {"0": "background", "1": "liver", "2": "cancer"},
        "training": [
            {"image": f"./imagesTr/liver_{n}.nii.gz", "label": f"./labelsTr/liver_{n}.nii.gz"} for n in numbers
        ],
        "test": [f"./imagesTs/liver_{n}.nii.gz" for n in unlabelled],
    }
    (root / "dataset.json").write_text(json.dumps(description))


#: By layout: its writer, a case's name, and which labels patient N must end up with.
LAYOUTS = {
    "chaos-ct": (chaos_ct, "chaos_ct_{:02d}", lambda n: phantom(n)[1] == 1),
    "chaos-t1": (lambda root, numbers: chaos_mr(root, numbers, "T1DUAL"), "chaos_{:02d}", lambda n: phantom(n)[1]),
    "chaos-t2": (chaos_mr, "chaos_{:02d}", lambda n: phantom(n)[1]),
    "lits": (lits, "lits_{:03d}", lambda n: phantom(n)[2]),
    "nih-pancreas": (nih_pancreas, "nih_{:04d}", lambda n: phantom(n)[1] == 4),
    "ircadb": (ircadb, "ircadb_{:02d}", lambda n: phantom(n)[2]),
    "msd": (msd, "liver_{}", lambda n: phantom(n)[2]),
}


def in_phantom_order(path):
    """A file's values as nibabel alone places them in the patient, on GRID."""
    image = nib.load(path)
    orientations = nib.io_orientation(image.affine), nib.io_orientation(NIFTI_AFFINE)
    image = image.as_reoriented(nib.orientations.ornt_transform(*orientations))
    np.testing.assert_allclose(image.affine, NIFTI_AFFINE, atol=1e-3)
    return np.asarray(image.dataobj).T
