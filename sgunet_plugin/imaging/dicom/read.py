"""Decoding a series into a volume."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from io import BytesIO

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.pixels import iter_pixels

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.imaging.dicom import jpeg
from sgunet_plugin.imaging.dicom.headers import DAMAGED, Slice, read_header
from sgunet_plugin.imaging.dicom.series import Series
from sgunet_plugin.imaging.dicom.stacks import Stack, check_gaps, grid_of, group_by
from sgunet_plugin.imaging.volume import Volume

AIR_HU = -1024
DENSEST_TISSUE_HU = 3071
#: Left to choose, pydicom tries GDCM first if it is installed, which can crash on damaged data.
DECODERS = {uid.JPEG2000Lossless: "pillow", uid.JPEG2000: "pillow", uid.RLELossless: "pydicom"}
DECODERS |= dict.fromkeys(jpeg.SYNTAXES, jpeg.PLUGIN)
READABLE = {*DECODERS, *uid.UncompressedTransferSyntaxes}


@dataclass(frozen=True, eq=False)
class DicomHeader:
    """What a SEG or RTSTRUCT must refer to: the first slice's elements, without pixels, and every slice in order.

    `warning` is one line for the user if slices seem to be missing.
    """

    dataset: Dataset = field(repr=False)
    slices: Stack = field(repr=False)
    warning: str | None


def read_series(series: Series) -> Volume:
    with blaming(series.origin):
        if series.damage:
            raise InputError(series.damage)
        slices = series.slices
        grid, warning = grid_of(slices), check_gaps(slices)
        header = read_header(slices[0].source)
        if header is None:
            raise InputError(f"{slices[0].source.name} has changed; run again")
        dataset = header[0]
        voxels, (slope, intercept) = _read_voxels(slices, grid.shape)
    if series.modality == "CT":
        _blank_padding(voxels, dataset.get("PixelPaddingValue"), slope, intercept)
    header_for_writers = DicomHeader(dataset, slices, warning)
    return Volume(voxels, grid, slope, intercept, header_for_writers, series.modality or None)


def _read_voxels(slices: Stack, shape: tuple[int, ...]) -> tuple[np.ndarray, tuple[float, float]]:
    """Stored values if all slices share one type and scale, else true values as float32."""
    intercepts = {image.rescale[1] for image in slices if image.has_intercept}
    for image in slices:
        if intercepts and 0 not in intercepts and not image.has_intercept:
            raise InputError(f"{image.source.name} lacks the RescaleIntercept of the other slices; export it again")
    storage = {(image.rescale, image.pixel_type) for image in slices}
    as_stored = len(storage) == 1
    voxels = np.empty(0)
    for in_file in group_by(enumerate(slices), lambda item: item[1].source):
        wanted = {image.frame or 0: index for index, image in in_file}
        for frame, pixels in _decode(in_file[0][1], set(wanted)):
            if not voxels.size:
                voxels = np.empty(shape, pixels.dtype.newbyteorder("=") if as_stored else np.float32)
            slope, intercept = slices[wanted[frame]].rescale
            voxels[wanted[frame]] = pixels if as_stored else pixels * slope + intercept
    if voxels.dtype == np.uint16 and voxels.max() <= np.iinfo(np.int16).max:
        voxels = voxels.view(np.int16)
    return voxels, slices[0].rescale if as_stored else (1.0, 0.0)


def _decode(image: Slice, frames: set[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield these frames of the file that `image` is in, one at a time."""
    syntax, missing = image.transfer_syntax, set(frames)
    try:
        with image.source.open() as file:
            # Reading a zip's member to its end checks its CRC.
            stream = BytesIO(file.read()) if image.frame is None and image.source.member else file
            decoded = iter_pixels(
                dcmread(stream) if syntax == uid.DeflatedExplicitVRLittleEndian else stream,
                raw=True,
                decoding_plugin=DECODERS.get(syntax, ""),
                transfer_syntax_uid=syntax,
            )
            for frame, pixels in enumerate(decoded):
                if frame in missing and pixels.shape == image.shape:
                    missing.remove(frame)
                    yield frame, pixels
    except MemoryError:
        raise
    except Exception:  # each codec fails in its own way
        missing = frames
    if missing:
        cause = DAMAGED if syntax in READABLE else "is compressed in a way that cannot be read; export it uncompressed"
        raise InputError(f"{image.source.name} {cause}")


def _blank_padding(voxels: np.ndarray, padding: object, slope: float, intercept: float) -> None:
    """Unsigned CT may mark what is outside the field of view with a huge value, which would look like metal."""
    if isinstance(padding, int) and padding * slope + intercept > DENSEST_TISSUE_HU:
        air = (AIR_HU - intercept) / slope
        for plane in voxels:
            plane[plane == padding] = max(air, 0) if voxels.dtype.kind == "u" else air
