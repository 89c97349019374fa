"""Evening out slice gaps, for formats that hold only a regular grid."""

from dataclasses import replace

import numpy as np

from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.volume import Grid, Volume, check_size

#: One very narrow gap must not multiply the size of the mask without bound.
MAX_GROWTH = 8


def as_label_map(mask: Volume) -> Volume:
    """The mask as NIfTI, NRRD and MHA can hold it, with a finding if that is not on the scan's slices."""
    even = on_regular_grid(mask)
    if even is mask:
        return mask
    sentence = (
        f"its {len(mask.voxels)} slices have uneven gaps, so the mask is on a regular grid of {len(even.voxels)} "
        f"slices, {even.grid.spacing[0]:.3g} mm apart; a DICOM SEG (.dcm) keeps the scan's own"
    )
    return even.noting(Finding(Code.REGRIDDED, sentence))


def on_regular_grid(mask: Volume) -> Volume:
    """The mask from its first slice to its last at its narrowest gap, each new slice a copy of the nearest one."""
    positions = mask.grid.slice_positions
    if positions is None:
        return mask
    count = min(round(positions[-1] / np.diff(positions).min()) + 1, MAX_GROWTH * len(positions))
    shape = check_size((*mask.grid.shape[:0:-1], count))
    targets, step = np.linspace(0, positions[-1], count, retstep=True)
    nearest = np.searchsorted((positions[:-1] + positions[1:]) / 2, targets)
    grid = Grid(shape, mask.grid.affine @ np.diag([step, 1, 1, 1]))
    return replace(mask, voxels=mask.voxels[nearest], grid=grid, header=None)
