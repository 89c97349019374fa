"""NIfTI through nibabel's headers and ISA-L's gzip, which is several times faster than zlib's."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.organs import colour
from sgunet_plugin.imaging.volume import REVERSE_AXES, Grid, Volume, by, check_size

CHUNK_BYTES = 1 << 20
GZIP_START = b"\x1f\x8b"
MILLIMETRES = {1: 1000.0, 3: 0.001}  # by NIfTI's unit code: metres and micrometres
ANALYZE = "it is Analyze 7.5, which has no orientation, so left and right are unknown; convert the original to NIfTI"
DAMAGE: Any = (
    *(EOFError, ValueError, OverflowError, igzip.BadGzipFile, isal_zlib.error),
    *(nib.spatialimages.HeaderDataError, nib.wrapstruct.WrapStructError),
)
GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "quatern_b", "quatern_c", "quatern_d"),
    *("qoffset_x", "qoffset_y", "qoffset_z", "sform_code", "srow_x", "srow_y", "srow_z"),
)


def read_nifti(path: Path) -> Volume:
    with opened(path) as (file, header):
        grid = grid_of(header)
        voxels = np.empty(grid.shape, header.get_data_dtype())
        fill(voxels, file)
        slope, intercept = header.get_slope_inter()
    return Volume(
        voxels, grid, slope or 1.0, intercept or 0.0, header, None, _read_names(header), (), _read_notes(header)
    )


@contextmanager
def opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The file, at its first voxel, and its header."""
    try:
        with ExitStack() as files:
            file = files.enter_context(_open(path))
            header = _read_header(file)
            if header["magic"] == header.pair_magic and not path.name.lower().endswith((".nii", ".nii.gz")):
                file = files.enter_context(_open(voxel_file(path)))
                file.seek(header.get_data_offset())
            else:
                file.seek(max(header.get_data_offset(), header.single_vox_offset))
            yield file, header
            file.read(CHUNK_BYTES)  # gzip compares its checksum only on reaching the end
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(f"it is truncated, corrupt or not NIfTI ({error}); copy or export it again") from None


def write_nifti(volume: Volume, path: Path, later: Iterable[Volume] = (), frames: int = 0) -> None:
    """With `frames`, the file has a fourth axis, which `later` fills one volume at a time."""
    with igzip.IGzipFile(path, "wb", compresslevel=1, mtime=0) if path.suffix == ".gz" else path.open("wb") as file:
        header = _new_header(volume)
        if frames:
            header.set_data_shape((*header.get_data_shape(), frames))
        header.write_to(file)
        file.write(bytes(header.get_data_offset() - file.tell()))
        for frame in chain([volume], later):
            for plane in frame.voxels:
                file.write(np.ascontiguousarray(plane, header.get_data_dtype()).data)


def from_nibabel(image: Any) -> Volume:
    is_analyze = isinstance(image, nib.AnalyzeImage) and not isinstance(image, nib.Nifti1Pair)
    if is_analyze and np.allclose(image.affine, image.header.get_base_affine()):
        raise InputError(ANALYZE)
    # An image's affine can be edited without its header; building it anew brings the two together.
    kind = type(image) if isinstance(image, nib.Nifti1Pair) else nib.Nifti1Image
    header = kind(image.dataobj, image.affine, image.header).header
    grid = grid_of(header)
    return Volume(np.asanyarray(image.dataobj).T.reshape(grid.shape), grid, header=header, names=_read_names(header))


def to_nibabel(volume: Volume) -> nib.Nifti1Image:
    header = _new_header(volume)
    kind = nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image
    return kind(volume.voxels.T, header.get_best_affine(), header)


def _open(path: Path) -> Any:
    """By its content, since browsers and archives often unpack a file, or pack it, and keep its name."""
    with path.open("rb") as file:
        compressed = file.read(len(GZIP_START)) == GZIP_START
    return igzip.IGzipFile(path, "rb") if compressed else path.open("rb")


def voxel_file(header: Path) -> Path:
    stem = header.name[: header.name.lower().rindex(".hdr")]
    for suffix in (".img", ".img.gz", ".IMG", ".IMG.GZ"):
        if (path := header.with_name(stem + suffix)).is_file():
            return path
    raise InputError(f"its voxels, {stem}.img, are missing; put that file beside it")


def _read_header(file: Any) -> nib.Nifti1Header:
    start = file.read(nib.Nifti2Header.sizeof_hdr)
    file.seek(0)
    for kind in (nib.Nifti1Header, nib.Nifti2Header):
        if kind.may_contain_header(start):
            # nibabel's own check would quietly turn a spacing of zero into one.
            header = kind.from_fileobj(file, check=False)
            header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
            return header
    if nib.AnalyzeHeader.may_contain_header(start):
        raise InputError(ANALYZE)
    raise EOFError("no header" if start else "the file is empty")


def grid_of(header: Any) -> Grid:
    shape = check_size(header.get_data_shape())
    if int(header["datatype"]) not in nib.nifti1.data_type_codes.value_set():
        raise InputError(f"its header's datatype, {header['datatype']}, is none of NIfTI's; convert it again")
    if header.get_data_dtype().kind not in "iuf":
        raise InputError(f"its voxels are {header.get_value_label('datatype')}; give a scan with one value per voxel")
    if not np.all(np.abs(header["pixdim"][1:4]) > 0):
        raise InputError(f"the voxel spacing is {by(header['pixdim'][1:4])} mm; correct the header")
    if header["sform_code"] == 0 and header["qform_code"] == 0:
        raise InputError("it has neither a qform nor an sform, so left and right are unknown; convert it again")
    affine = header.get_best_affine()
    affine[:3] *= MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1.0)
    return Grid(shape, affine @ REVERSE_AXES)


def fill(voxels: np.ndarray, file: Any) -> None:
    buffer = voxels.reshape(-1).view(np.uint8).data
    done = 0
    while done < len(buffer):
        count = file.readinto(buffer[done : done + CHUNK_BYTES])
        if not count:
            raise EOFError(f"{done:,} of {len(buffer):,} bytes of voxels")
        done += count


def _new_header(volume: Volume) -> nib.Nifti1Header:
    """Only geometry is carried over from a scan's header, since its text fields may identify the patient."""
    header = nib.Nifti2Header() if isinstance(volume.header, nib.Nifti2Header) else nib.Nifti1Header()
    header.set_data_shape(volume.grid.shape[::-1])
    header.set_data_dtype(volume.voxels.dtype.newbyteorder("="))
    header.set_slope_inter(volume.slope, volume.intercept)
    if isinstance(volume.header, nib.Nifti1Header):
        for name in GEOMETRY_FIELDS:
            header[name] = volume.header[name]
    else:
        header.set_sform(volume.grid.affine @ REVERSE_AXES, "scanner")
        header.set_qform(volume.grid.affine @ REVERSE_AXES, "scanner")
        header.set_xyzt_units("mm")
    if volume.names:
        header.set_intent("label")
        header.extensions.append(nib.nifti1.Nifti1Extension("caret", _label_table(volume.names)))
    for key, text in volume.notes.items():
        header.extensions.append(nib.nifti1.Nifti1Extension("comment", f"{key}={text}".encode()))
    return header


def _label_table(names: Mapping[int, str]) -> bytes:
    """Caret's label table, which Connectome Workbench and TotalSegmentator also use."""
    root = ElementTree.Element("CaretExtension")
    information = ElementTree.SubElement(root, "VolumeInformation", Index="0")
    table = ElementTree.SubElement(information, "LabelTable")
    for value, name in names.items():
        red, green, blue = (f"{part / 255:.3f}" for part in colour(name, value))
        ElementTree.SubElement(table, "Label", Key=str(value), Red=red, Green=green, Blue=blue, Alpha="1").text = name
    ElementTree.SubElement(information, "VolumeType").text = "Label"
    return ElementTree.tostring(root, encoding="utf-8")


def _read_notes(header: Any) -> dict[str, str]:
    lines = (extension.content for extension in header.extensions if extension.content.startswith(b"sgunet_"))
    return dict(line.rstrip(b"\0").decode("ascii", "replace").partition("=")[::2] for line in lines)


def _read_names(header: Any) -> dict[int, str]:
    for extension in header.extensions:
        if b"<CaretExtension" in extension.content[:200]:
            try:
                labels = ElementTree.fromstring(extension.content.strip(b"\0 \n")).iter("Label")
                return {int(label.attrib["Key"]): label.text for label in labels if label.text}
            except (ElementTree.ParseError, KeyError, ValueError):
                break  # another program's damaged table does not make the voxels unusable
    return {}
