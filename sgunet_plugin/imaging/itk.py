"""NRRD and MHA files, and images in memory, through SimpleITK."""

import errno
import math
import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.itk_files import TextHeader
from sgunet_plugin.imaging.organs import colour
from sgunet_plugin.imaging.volume import LPS_TO_RAS, REVERSE_AXES, Grid, Volume, check_size


class _Pixels:
    """An image's memory, for numpy to use in place while keeping the image alive."""

    def __init__(self, image: sitk.Image) -> None:
        self.image = image
        self.__array_interface__ = sitk.GetArrayViewFromImage(image).__array_interface__


def read_itk(path: Path) -> Volume:
    try:
        header = TextHeader(path)
        reader = sitk.ImageFileReader()
        reader.SetFileName(str(path))
        reader.SetImageIO("NrrdImageIO" if header.is_nrrd else "MetaImageIO")
        reader.ReadImageInformation()
        grid = _grid(reader, reader.GetNumberOfComponents())
        header.check_orientation()
        header.check_voxels(math.prod(grid.shape) * sitk.Image(1, 1, reader.GetPixelID()).GetSizeOfPixelComponent())
        grid = replace(grid, affine=np.diag([*header.millimetres(), 1]) @ grid.affine)
        return replace(from_simpleitk(reader.Execute()), grid=grid)
    except (RuntimeError, EOFError) as error:
        cause = str(error).strip().splitlines()[-1]
        cause = "its header cannot be parsed" if cause.startswith("Reason:") else cause  # MetaIO quotes a stale errno
        if "allocate" in cause or "bad_alloc" in cause:
            raise MemoryError from None
        raise InputError(f"it is truncated, corrupt or of another format ({cause}); copy or export it again") from None


def write_itk(volume: Volume, path: Path) -> None:
    """ITK overlooks an error in its last writes, so the file is checked to its end."""
    image = to_simpleitk(volume)
    try:
        sitk.WriteImage(image, str(path), useCompression=True, compressionLevel=1)
        TextHeader(path).check_voxels(image.GetNumberOfPixels() * image.GetSizeOfPixelComponent())
    except (RuntimeError, EOFError) as error:
        if shutil.disk_usage(path.parent).free < volume.voxels.nbytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
        cause = str(error).strip().splitlines()[-1]
        raise OSError(f"writing failed ({cause}); check the disk and your quota, or write elsewhere") from None


def from_simpleitk(image: sitk.Image) -> Volume:
    grid = _grid(image, image.GetNumberOfComponentsPerPixel())
    return Volume(np.asarray(_Pixels(image)).reshape(grid.shape), grid, names=_read_names(image))


def to_simpleitk(volume: Volume) -> sitk.Image:
    scaled = (volume.slope, volume.intercept) != (1, 0)
    image = sitk.GetImageFromArray(volume.values() if scaled else volume.voxels, isVector=False)
    affine = LPS_TO_RAS @ volume.grid.affine @ REVERSE_AXES
    spacing = volume.grid.spacing[::-1]
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    for key, text in {**_slicer_fields(volume.names), **volume.notes}.items():
        image.SetMetaData(key, text)
    return image


def _grid(image: Any, components: int) -> Grid:
    """The grid of an image, or of a reader that has only seen the header."""
    if components != 1 or "complex" in sitk.GetPixelIDValueAsString(image.GetPixelID()):
        raise InputError("its voxels are RGB, vectors or complex; give a scan with one value per voxel")
    shape = check_size(image.GetSize())
    directions = np.array(image.GetDirection()).reshape(image.GetDimension(), -1)
    affine = np.eye(4)
    affine[:3, :3] = directions[:3, :3] * image.GetSpacing()[:3]
    affine[:3, 3] = image.GetOrigin()[:3]
    return Grid(shape, LPS_TO_RAS @ affine @ REVERSE_AXES)


def _slicer_fields(names: Mapping[int, str]) -> dict[str, str]:
    """The fields from which 3D Slicer takes a segmentation's names and colours."""
    fields: dict[str, str] = {}
    for index, (value, name) in enumerate(names.items()):
        segment = {
            "ID": f"Segment_{value}",
            "Name": " ".join(name.split()),
            "LabelValue": str(value),
            "Layer": "0",
            "Color": " ".join(f"{part / 255:.3f}" for part in colour(name, value)),
        }
        fields |= {f"Segment{index}_{key}": text for key, text in segment.items()}
    return fields


def _read_names(image: sitk.Image) -> dict[int, str]:
    fields = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys() if key.startswith("Segment")}
    return {
        int(value): fields[name]
        for key, value in fields.items()
        if key.endswith("_LabelValue") and value.isdigit() and (name := key.replace("LabelValue", "Name")) in fields
    }
