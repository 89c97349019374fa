"""NRRD and MHA files, and images in memory, through SimpleITK."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from isal import isal_zlib

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.organs import colour
from sgunet_plugin.imaging.volume import LPS_TO_RAS, REVERSE_AXES, Grid, Volume, check_size

IMAGE_IO = {".nrrd": "NrrdImageIO", ".mha": "MetaImageIO"}
HEADER_END = {".nrrd": re.compile(rb"\n\r?\n"), ".mha": re.compile(rb"(?i)ElementDataFile *= *LOCAL *\r?\n")}
ORIENTATION = re.compile(rb"(?im)^ *(space directions:|(TransformMatrix|Orientation|Rotation) *=)")
COMPRESSED = re.compile(rb"(?im)^(encoding: *gz|CompressedData *= *[T1])")
NOT_PLAIN_BYTES = re.compile(rb"(?im)^(encoding:(?! *(gz|raw))|data ?file:|(line|byte) ?skip:|BinaryData *= *[F0])")
GZIP_OR_ZLIB = 32 + 15
CHUNK_BYTES = 1 << 20


class _Pixels:
    """An image's memory, for numpy to use in place while keeping the image alive."""

    def __init__(self, image: sitk.Image) -> None:
        self.image = image
        self.__array_interface__ = sitk.GetArrayViewFromImage(image).__array_interface__


def read_itk(path: Path) -> Volume:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO(IMAGE_IO[path.suffix.lower()])
    try:
        reader.ReadImageInformation()
        grid = _grid(reader, reader.GetNumberOfComponents())
        voxel_bytes = sitk.Image(1, 1, reader.GetPixelID()).GetSizeOfPixelComponent()
        _check_file(path, math.prod(grid.shape) * voxel_bytes)
        return from_simpleitk(reader.Execute())
    except (RuntimeError, EOFError, isal_zlib.error) as error:  # type: ignore[misc]
        cause = str(error).strip().splitlines()[-1]
        raise InputError(f"it is truncated, corrupt or of another format ({cause}); copy or export it again") from None


def _check_file(path: Path, expected_bytes: int) -> None:
    """ITK guesses a missing orientation, and returns garbage for a damaged stream since it ignores the checksum."""
    with path.open("rb") as file:
        start = file.read(CHUNK_BYTES)
        end = HEADER_END[path.suffix.lower()].search(start)
        if not ORIENTATION.search(start, 0, end.end() if end else len(start)):
            raise InputError("its header gives no axis directions, so left and right are unknown; convert it again")
        if end is None or NOT_PLAIN_BYTES.search(start, 0, end.end()):
            return
        found = path.stat().st_size - file.seek(end.end())
        if COMPRESSED.search(start, 0, end.end()):
            stream, found = isal_zlib.decompressobj(GZIP_OR_ZLIB), 0
            while not stream.eof and found <= expected_bytes:
                chunk = stream.unconsumed_tail or file.read(CHUNK_BYTES)
                count = len(stream.decompress(chunk, CHUNK_BYTES))
                if not (chunk or count or stream.eof):
                    raise EOFError("its compressed voxels end early")
                found += count
            if found > expected_bytes:
                raise EOFError("it holds more voxels than its header says")
    if found < expected_bytes:
        raise EOFError(f"{found:,} of {expected_bytes:,} bytes of voxels")


def write_itk(volume: Volume, path: Path) -> None:
    try:
        sitk.WriteImage(to_simpleitk(volume), str(path), useCompression=True, compressionLevel=1)
    except RuntimeError as error:
        raise OSError(f"writing failed: {str(error).strip().splitlines()[-1]}") from None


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
    for key, text in _slicer_fields(volume.names).items():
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
