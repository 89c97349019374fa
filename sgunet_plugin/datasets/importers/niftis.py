"""The NIfTI files that `imaging.io` rightly refuses: several channels in one, and masks with no usable geometry."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.imaging import nifti
from sgunet_plugin.imaging.io import read_volume
from sgunet_plugin.imaging.volume import MAX_VOXELS, Volume, by


def read_channels(path: Path, count: int) -> list[Volume]:
    if count == 1:
        return [read_volume(path)]
    with blaming(path), nifti.opened(path) as (file, header):
        size = header.get_data_shape()
        if size[3:] != (count,):
            raise InputError(f"it is {by(size)}, but dataset.json lists {count} modalities; correct one of them")
        header.set_data_shape(size[:3])
        grid = nifti.grid_of(header)
        if np.prod(size, dtype=float) > MAX_VOXELS:
            raise InputError(f"its header claims {by(size)} voxels, over the limit of {MAX_VOXELS:,}; remove it")
        voxels = np.empty((count, *grid.shape), header.get_data_dtype())
        nifti.fill(voxels, file)
        slope, intercept = header.get_slope_inter()
    return [Volume(channel, grid, slope or 1.0, intercept or 0.0, header) for channel in voxels]


def read_labels(path: Path, scan: Volume, highest: int) -> tuple[np.ndarray, bool]:
    """A mask of the scan's size in its stored order, and whether its header puts it on the scan's grid."""
    with blaming(path), nifti.opened(path) as (file, header):
        size = header.get_data_shape()
        if size[2::-1] != scan.grid.shape or set(size[3:]) - {1} or header.get_data_dtype().kind not in "iuf":
            found = f"{by(size)} voxels of {header.get_value_label('datatype')}"
            raise InputError(f"it has {found}, but its scan has {by(scan.grid.shape[::-1])}; download both again")
        slope, intercept = header.get_slope_inter()
        labels, stored = np.empty(scan.grid.shape, np.uint8), np.empty(scan.grid.shape[1:], header.get_data_dtype())
        for plane in labels:
            nifti.fill(stored, file)
            values = stored if slope in (None, 1) and not intercept else stored * slope + intercept
            whole = values.round() if values.dtype.kind == "f" else values
            if not 0 <= whole.min() <= whole.max() <= highest or (whole is not values and _differ(whole, values)):
                found = f"{values.min():g} to {values.max():g}"
                raise InputError(f"it holds values of {found}, not whole labels up to {highest}; download it again")
            plane[:] = whole
        on_grid = False
        with suppress(*nifti.DAMAGE):
            on_grid = nifti.grid_of(header).matches(scan.grid)
    return labels, on_grid


def _differ(whole: np.ndarray, values: np.ndarray) -> bool:
    return abs(whole - values).max() > 0.01
