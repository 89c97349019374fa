"""Decoding a series into a volume."""

from dataclasses import dataclass, field

import numpy as np
from pydicom import Dataset

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.dicom.elements import quiet_pydicom, read_header
from sgunet_plugin.imaging.dicom.pixels import decode
from sgunet_plugin.imaging.dicom.series import Series
from sgunet_plugin.imaging.dicom.stacks import Stack, check_gaps, grid_of, group_by
from sgunet_plugin.imaging.volume import Volume

AIR_HU = -1024
DENSEST_TISSUE_HU = 3071
#: Air in an MR is within this share of its range from the lowest value.
BACKGROUND_SHARE = 0.1
JOINED = Finding(
    Code.SERIES_JOINED,
    "each slice has a series or frame of reference UID of its own, as some anonymisers leave; "
    "they share all else, so they were read as one scan",
)


@dataclass(frozen=True, eq=False)
class DicomHeader:
    """What a SEG or RTSTRUCT must refer to: the first slice's elements, without pixels, and every slice in order.

    `warning` is one line for the user if slices seem to be missing. `number` and `place` are the `Series`'s.
    """

    dataset: Dataset = field(repr=False)
    slices: Stack = field(repr=False)
    warning: str | None
    number: int = 0
    place: int = 0


@quiet_pydicom()
def read_series(series: Series) -> Volume:
    with blaming(series.origin):
        if series.damage:
            raise InputError(series.damage)
        slices = series.slices
        grid, gap = grid_of(slices), check_gaps(slices)
        voxels, (slope, intercept) = _read_voxels(slices, grid.shape)
        header = read_header(slices[0].source)
        if header is None:
            raise InputError(f"{slices[0].source.name} has changed; run again")
    dataset = header.dataset
    if series.modality == "CT":
        _blank_padding(voxels, dataset.get("PixelPaddingValue"), slope, intercept)
    elif series.modality == "MR" and dataset.get("PhotometricInterpretation") == "MONOCHROME1":
        slope, intercept = _as_positive(voxels, slope, intercept)
    findings = [Finding(Code.SLICE_GAP, gap)] if gap else []
    findings += [JOINED] if len({image.key for image in slices}) > 1 else []
    header_for_writers = DicomHeader(dataset, slices, gap, series.number, series.place)
    return Volume(voxels, grid, slope, intercept, header_for_writers, series.modality or None, findings=findings)


def _read_voxels(slices: Stack, shape: tuple[int, ...]) -> tuple[np.ndarray, tuple[float, float]]:
    """Stored values if all slices share one type and scale, else true values as float32."""
    intercepts = {image.rescale[1] for image in slices if image.has_intercept}
    for image in slices:
        if intercepts and 0 not in intercepts and not image.has_intercept:
            raise InputError(f"{image.source.name} lacks the RescaleIntercept of the other slices; export it again")
    storage = {(image.rescale, image.pixels.kind) for image in slices}
    as_stored = len(storage) == 1
    voxels = np.empty(0)
    for in_file in group_by(enumerate(slices), lambda item: item[1].source):
        wanted = {image.frame or 0: index for index, image in in_file}
        for frame, pixels in decode(in_file[0][1], set(wanted)):
            if not voxels.size:
                voxels = np.empty(shape, pixels.dtype.newbyteorder("=") if as_stored else np.float32)
            slope, intercept = slices[wanted[frame]].rescale
            voxels[wanted[frame]] = pixels if as_stored else pixels * slope + intercept
    if voxels.dtype == np.uint16 and voxels.max() <= np.iinfo(np.int16).max:
        voxels = voxels.view(np.int16)
    return voxels, slices[0].rescale if as_stored else (1.0, 0.0)


def _as_positive(voxels: np.ndarray, slope: float, intercept: float) -> tuple[float, float]:
    """The scale that turns a negative into signal. If its air is already lowest, only its display is inverted."""
    low, high = sorted(float(value) * slope for value in (voxels.min(), voxels.max()))
    corners = float(np.median(voxels[:, [0, 0, -1, -1], [0, -1, 0, -1]])) * slope
    return (slope, intercept) if corners < low + BACKGROUND_SHARE * (high - low) else (-slope, high)


def _blank_padding(voxels: np.ndarray, padding: object, slope: float, intercept: float) -> None:
    """Unsigned CT may mark what is outside the field of view with a huge value, which would look like metal."""
    if isinstance(padding, int) and padding * slope + intercept > DENSEST_TISSUE_HU:
        air = (AIR_HU - intercept) / slope
        for plane in voxels:
            plane[plane == padding] = max(air, 0) if voxels.dtype.kind == "u" else air
