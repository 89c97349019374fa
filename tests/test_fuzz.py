"""Seeded damage to what we parse ourselves, and the stated limits under a cap on memory and processor time."""

import json
import random
import resource
import zipfile

import nibabel as nib
import numpy as np
import onnx
import pytest
import SimpleITK as sitk

from sgunet_plugin import InputError
from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid, write_phantom_dataset
from sgunet_plugin.datasets.selection import select
from sgunet_plugin.imaging.io import read_volume, write_volume
from sgunet_plugin.imaging.itk import to_simpleitk
from sgunet_plugin.inference.model import Model
from sgunet_plugin.training.network_files import read_trained

GRID = phantom_grid((8, 15, 18), (20, 16, 17.6))
ODD_VALUES = [None, True, 0, 1, -1, 2, 3, 7, 255, 4096, 10**30, 0.5, 1e-4, 1e300, "", "a", "SPL", [], [1], {}, {"a": 1}]


def damaged(value, seeded):
    """A copy of JSON data with one thing changed, dropped or repeated, at any depth."""
    if not (isinstance(value, dict | list) and value) or seeded.random() < 0.05:
        return seeded.choice(ODD_VALUES)
    value = value.copy()
    key, action = seeded.choice(list(value) if isinstance(value, dict) else range(len(value))), seeded.random()
    if action < 0.08:
        del value[key]
    elif action < 0.16 and isinstance(value, list):
        value.append(value[key])
    else:
        value[key] = damaged(value[key], seeded)
    return value


def outcomes(work, count):
    """Run `work` with each seed. It must succeed or be refused, and both must happen."""
    seen = set()
    for seed in range(count):
        try:
            work(random.Random(seed))
            seen.add("done")
        except InputError:
            seen.add("refused")
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert seen == {"done", "refused"}


@pytest.mark.parametrize("entry", ["sgunet", "sgunet_network"])
def test_model_metadata(phantom_model, tmp_path, entry):
    model, scan = onnx.load(phantom_model), make_phantom(1, GRID)[0]
    stored = next(pair for pair in model.metadata_props if pair.key == entry)
    original = json.loads(stored.value)

    def work(seeded):
        stored.value = json.dumps(damaged(original, seeded))
        onnx.save(model, tmp_path / "model.onnx")
        if entry == "sgunet":
            assert Model(tmp_path / "model.onnx", threads=1).run([scan]).mask.voxels.shape == GRID.shape
        else:
            read_trained(tmp_path / "model.onnx").build()

    outcomes(work, 150)


@pytest.mark.parametrize("name", ["dataset.json", "splits_final.json"])
def test_dataset_descriptions(tmp_path, name):
    write_phantom_dataset(tmp_path, 3, 0, GRID)
    cases = [f"phantom_{n:02d}" for n in range(3)]
    (tmp_path / "splits_final.json").write_text(json.dumps([{"train": cases[:2], "val": cases[2:]}] * 2))
    original = json.loads((tmp_path / name).read_text())

    def work(seeded):
        text = json.dumps(damaged(original, seeded))
        (tmp_path / name).write_text(text[: seeded.randrange(len(text))] if seeded.random() < 0.1 else text)
        selection = select([tmp_path])
        assert selection.train and selection.labels
        assert not {case.name for case in selection.train} & {case.name for case in selection.validation}

    outcomes(work, 400)


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


def too_many_voxels(folder):
    header = nib.Nifti1Image(np.zeros((2, 2, 2), np.int16), np.eye(4)).header
    header.set_data_shape((1200, 1200, 1200))
    (folder / "scan.nii").write_bytes(header.binaryblock + bytes(100))
    return folder / "scan.nii"


def too_many_voxels_for_the_model(folder):
    write_volume(make_phantom(1, phantom_grid((3000, 16, 16), (19, 60, 60)))[0], folder / "scan.nii")
    return folder / "scan.nii"


def zip_that_expands_too_far(folder):
    with zipfile.ZipFile(folder / "study.zip", "w") as archive:
        for number in range(9):
            archive.writestr(str(number), b"x")
            archive.filelist[-1].file_size = 2**31 - 1
    return folder / "study.zip"


def too_many_files(folder):
    with zipfile.ZipFile(folder / "study.zip", "w") as archive:
        for number in range(500_001):
            archive.writestr(str(number), b"")
    return folder / "study.zip"


@pytest.mark.parametrize(
    "make",
    [
        too_many_voxels,
        too_many_voxels_for_the_model,
        zip_that_expands_too_far,
        pytest.param(too_many_files, marks=pytest.mark.full),
    ],
)
def test_input_past_a_limit_is_refused_within_a_cap(refused, tmp_path, make):
    assert "limit" in refused("segment", make(tmp_path), "-o", tmp_path / "mask.nii.gz", preexec_fn=capped)


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd", "a.nii", "a.hdr"])
def test_volume_headers(tmp_path, name):
    sitk.WriteImage(to_simpleitk(make_phantom(1, GRID)[0]), tmp_path / name)
    original = (tmp_path / name).read_bytes()

    def work(seeded):
        content = bytearray(original)
        content[seeded.randrange(min(len(content), 400))] = seeded.choice(b'\0\n "-.09:=A\xff')
        (tmp_path / name).write_bytes(content)
        read_volume(tmp_path / name)

    outcomes(work, 150)
