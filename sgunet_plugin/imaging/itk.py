"""NRRD and MHA files, and images in memory, through SimpleITK."""

import errno
import math
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from isal import isal_zlib

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.itk_files import TextHeader
from sgunet_plugin.imaging.organs import ANATOMICAL_STRUCTURE, Code, coding, colour
from sgunet_plugin.imaging.volume import LPS_TO_RAS, REVERSE_AXES, Grid, Volume, check_size

SLICER_FIELDS = {
    "Segmentation_SourceRepresentation": "Binary labelmap",
    "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
    "Segmentation_ReferenceImageExtentOffset": "0 0 0",
}
#: Slicer's lists have this code where DICOM now has another.
SLICER_ANATOMY = Code("123037004", "Anatomical Structure")
META_TYPES = {"i1": "CHAR", "i2": "SHORT", "i4": "INT", "i8": "LONG_LONG", "f4": "FLOAT", "f8": "DOUBLE"}
META_TYPES |= {"u1": "UCHAR", "u2": "USHORT", "u4": "UINT", "u8": "ULONG_LONG"}


class _Pixels:
    """An image's memory, for numpy to use in place while keeping the image alive."""

    def __init__(self, image: sitk.Image) -> None:
        self.image = image
        self.__array_interface__ = sitk.GetArrayViewFromImage(image).__array_interface__


def read_itk(path: Path) -> Volume:
    image, grid = read_with_grid(path)
    return replace(from_simpleitk(image), grid=grid)


def read_with_grid(path: Path, segments: bool = False) -> tuple[sitk.Image, Grid]:
    """3D Slicer's `segments` may have several layers, and be cropped to one slice."""
    try:
        header = TextHeader(path)
        reader = sitk.ImageFileReader()
        reader.SetFileName(str(path))
        reader.SetImageIO("NrrdImageIO" if header.is_nrrd else "MetaImageIO")
        reader.ReadImageInformation()
        grid = _grid(reader, 1 if segments else reader.GetNumberOfComponents(), segments)
        check_size((*(max(size, 2) for size in grid.shape[1:]), max(grid.shape[0], 2) * reader.GetNumberOfComponents()))
        header.check_orientation()
        values = math.prod(grid.shape) * reader.GetNumberOfComponents()
        header.check_voxels(values * sitk.Image(1, 1, reader.GetPixelID()).GetSizeOfPixelComponent())
        grid = replace(grid, affine=np.diag([*header.millimetres(), 1]) @ grid.affine)
        return reader.Execute(), grid
    except (RuntimeError, EOFError) as error:
        cause = str(error).strip().splitlines()[-1]
        cause = "its header cannot be parsed" if cause.startswith("Reason:") else cause  # MetaIO quotes a stale errno
        if "allocate" in cause or "bad_alloc" in cause:
            raise MemoryError from None
        raise InputError(f"it is truncated, corrupt or of another format ({cause}); copy or export it again") from None


def write_itk(volume: Volume, path: Path) -> None:
    """ITK overlooks an error in its last writes, so the file is checked to its end."""
    image = to_simpleitk(volume)
    if path.suffix == ".mha":
        return _write_metaimage(image, path)
    try:
        sitk.WriteImage(image, str(path), useCompression=True, compressionLevel=1)
        TextHeader(path).check_voxels(image.GetNumberOfPixels() * image.GetSizeOfPixelComponent())
    except (RuntimeError, EOFError) as error:
        if shutil.disk_usage(path.parent).free < volume.voxels.nbytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
        cause = str(error).strip().splitlines()[-1]
        raise OSError(f"writing failed ({cause}); check the disk and your quota, or write elsewhere") from None


def _write_metaimage(image: sitk.Image, path: Path) -> None:
    """ITK's own writer prints its errors, and that cannot be turned off."""
    voxels = sitk.GetArrayViewFromImage(image)
    data = isal_zlib.compress(voxels.data, 1)
    fields = {
        "ObjectType": "Image",
        "NDims": 3,
        "BinaryData": True,
        "BinaryDataByteOrderMSB": sys.byteorder == "big",
        "CompressedData": True,
        "CompressedDataSize": len(data),
        "TransformMatrix": np.reshape(image.GetDirection(), (3, 3)).T,
        "Offset": image.GetOrigin(),
        "ElementSpacing": image.GetSpacing(),
        **{key: text for key in image.GetMetaDataKeys() if (text := " ".join(image.GetMetaData(key).split()))},
        "DimSize": image.GetSize(),
        "ElementType": f"MET_{META_TYPES[voxels.dtype.str[1:]]}",
        "ElementDataFile": "LOCAL",
    }
    header = "".join(f"{key} = {' '.join(map(str, np.ravel(value)))}\n" for key, value in fields.items())
    path.write_bytes(header.encode(errors="surrogateescape") + data)


def from_simpleitk(image: sitk.Image) -> Volume:
    grid = _grid(image, image.GetNumberOfComponentsPerPixel())
    return Volume(
        np.asarray(_Pixels(image)).reshape(grid.shape), grid, names=_read_names(image), notes=read_notes(image)
    )


def to_simpleitk(volume: Volume) -> sitk.Image:
    scaled = (volume.slope, volume.intercept) != (1, 0)
    image = sitk.GetImageFromArray(volume.values() if scaled else volume.voxels, isVector=False)
    affine = LPS_TO_RAS @ volume.grid.affine @ REVERSE_AXES
    spacing = volume.grid.spacing[::-1]
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    for key, text in {**_slicer_fields(volume), **volume.notes}.items():
        image.SetMetaData(key, text)
    return image


def _grid(image: Any, components: int, segments: bool = False) -> Grid:
    """The grid of an image, or of a reader that has only seen the header."""
    if components != 1 and image.HasMetaDataKey("Segment0_Layer"):
        raise InputError("its segments overlap; in 3D Slicer, export them to a label map, and give that")
    if components != 1 or "complex" in sitk.GetPixelIDValueAsString(image.GetPixelID()):
        raise InputError("its voxels are RGB, vectors or complex; give a scan with one value per voxel")
    shape = image.GetSize()[::-1] if segments and image.GetDimension() == 3 else check_size(image.GetSize())
    directions = np.array(image.GetDirection()).reshape(image.GetDimension(), -1)
    affine = np.eye(4)
    affine[:3, :3] = directions[:3, :3] * image.GetSpacing()[:3]
    affine[:3, 3] = image.GetOrigin()[:3]
    return Grid(shape, LPS_TO_RAS @ affine @ REVERSE_AXES)


def _slicer_fields(mask: Volume) -> dict[str, str]:
    """The fields from which 3D Slicer takes a segmentation's names, colours and terminology."""
    fields = dict(SLICER_FIELDS) if mask.names else {}
    for index, (value, name) in enumerate(item for item in mask.names.items() if item[0]):
        segment = {
            "ID": f"Segment_{value}",
            "Name": " ".join(name.split()),
            "NameAutoGenerated": "0",
            "LabelValue": str(value),
            "Layer": "0",
            "Color": " ".join(f"{part / 255:.3f}" for part in colour(name, value)),
            "ColorAutoGenerated": "0",
            # Slicer crops a whole layer to its first segment's extent, so each gets the layer's.
            "Extent": " ".join(f"0 {size - 1}" for size in mask.grid.shape[::-1]),
            "Tags": f"TerminologyEntry:{_terminology(name)}|",
        }
        fields |= {f"Segment{index}_{key}": text for key, text in segment.items()}
    return fields


def _terminology(name: str) -> str:
    category, kind, side = coding(name)
    category = SLICER_ANATOMY if category == ANATOMICAL_STRUCTURE else category
    codes = "~".join(f"SCT^{code.value}^{code.meaning}" if code else "^^" for code in (category, kind, side))
    return f"Segmentation category and type - DICOM master list~{codes}~Anatomic codes - DICOM master list~^^~^^"


def read_notes(image: sitk.Image) -> dict[str, str]:
    return {key: image.GetMetaData(key) for key in image.GetMetaDataKeys() if key.startswith("sgunet_")}


def _read_names(image: sitk.Image) -> dict[int, str]:
    fields = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys() if key.startswith("Segment")}
    return {
        int(value): fields[name]
        for key, value in fields.items()
        if key.endswith("_LabelValue") and value.isdigit() and (name := key.replace("LabelValue", "Name")) in fields
    }
