"""Reading and writing volumes by their file name. Each format's library loads only when it is needed."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.files import atomic_output
from sgunet_plugin.imaging.volume import Volume

WRITTEN_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".mha")
#: The others are headers, whose voxels are in a second file.
SUFFIXES = (*WRITTEN_SUFFIXES, ".nhdr", ".mhd", ".hdr", ".hdr.gz")
#: 3D Slicer's segmentations, which are never scans.
SLICER_SUFFIX = ".seg.nrrd"
MAX_LABEL = np.iinfo(np.uint16).max


def volume_suffix(path: Path) -> str | None:
    return next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), None)


def volume_stem(path: Path) -> str:
    """The name without its format's suffix, which is `.seg.nrrd` for 3D Slicer's labels; other dots stay."""
    return path.name[: -len(SLICER_SUFFIX if is_from_slicer(path) else checked_suffix(path))]


def is_from_slicer(path: Path) -> bool:
    return path.name.lower().endswith(SLICER_SUFFIX)


def volume_files(path: Path) -> list[Path]:
    """The file and, if it is only a header, the file that holds its voxels."""
    suffix = volume_suffix(path)
    with suppress(InputError, OSError, EOFError):  # reading it will say what is wrong
        if suffix in (".hdr", ".hdr.gz"):
            from sgunet_plugin.imaging.nifti import voxel_file

            return [path, voxel_file(path)]
        if suffix in (".nhdr", ".mhd"):
            from sgunet_plugin.imaging.itk_files import TextHeader

            return [*dict.fromkeys([path, TextHeader(path).voxel_file])]
    return [path]


def checked_suffix(path: Path, allowed: tuple[str, ...] = SUFFIXES) -> str:
    suffix = volume_suffix(path)
    if suffix is None or suffix not in allowed:
        raise InputError(f"{path}: unknown format; the name must end in one of {', '.join(allowed)}")
    return suffix


def list_volumes(folder: Path) -> list[Path]:
    """The volume files directly in a folder, less hidden ones such as macOS's `._*`."""
    return sorted(p for p in folder.iterdir() if volume_suffix(p) and not p.name.startswith(".") and not p.is_dir())


def read_volume(path: Path) -> Volume:
    with blaming(path):
        if not path.exists():
            raise InputError("no such file; check the path")
        if checked_suffix(path).startswith((".nii", ".hdr")):
            from sgunet_plugin.imaging.nifti import read_nifti

            return read_nifti(path)
        from sgunet_plugin.imaging.itk import read_itk

        return read_itk(path)


def read_mask(path: Path) -> Volume:
    """A label map, as unsigned integers whatever type it was stored in."""
    with blaming(path):
        return as_labels(read_volume(path))


def as_labels(mask: Volume) -> Volume:
    unscaled = (mask.slope, mask.intercept) == (1, 0)
    if unscaled and mask.voxels.dtype == np.uint8:
        return mask
    values = mask.voxels if unscaled else mask.values()
    low, high = values.min(), values.max()
    fractional = values.dtype.kind == "f"
    if not -0.01 < low <= high <= MAX_LABEL or (fractional and any(abs(p - p.round()).max() > 0.01 for p in values)):
        raise InputError(f"its values, {low:g} to {high:g}, are not whole label numbers; give a label map")
    labels = (values.round() if fractional else values).astype(np.min_scalar_type(round(high)))
    return replace(mask, voxels=labels, slope=1.0, intercept=0.0)


def write_volume(volume: Volume, path: Path) -> None:
    suffix = checked_suffix(path, WRITTEN_SUFFIXES)
    with atomic_output(path, f"volume{suffix}") as partial:
        if suffix.startswith(".nii"):
            from sgunet_plugin.imaging.nifti import write_nifti

            write_nifti(volume, partial)
        else:
            from sgunet_plugin.imaging.itk import write_itk

            write_itk(volume, partial)
