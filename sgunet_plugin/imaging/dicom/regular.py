"""Evening out slice gaps, for formats that hold only a regular grid."""

from dataclasses import replace

import numpy as np

from sgunet_plugin.imaging.volume import Grid, Volume, check_size

#: One very narrow gap must not multiply the size of the mask without bound.
MAX_GROWTH = 8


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
