"""An organ's length, in the patient's own space."""

import numpy as np

from sgunet_plugin.reports.regions import Region

ALONG_BODY = np.array([0.0, 0.0, 1.0])
#: How sharply an organ's end curves, which decides how much of it falls between oblique slices.
TIP_RADIUS_MM = 15


def long_axis(region: Region) -> np.ndarray:
    """The direction in which the region's voxels are most spread."""
    first, last = region.points
    weights = region.run_ml[:, None] / region.run_ml.sum()
    middles, spans = (first + last) / 2, last - first + region.grid.affine[:3, 2]
    middles -= (weights * middles).sum(axis=0)
    return np.linalg.eigh((weights * middles).T @ middles + (weights * spans).T @ spans / 12)[1][:, -1]


def length_along(region: Region, direction: np.ndarray) -> float:
    """From end to end. A piece that lies wholly beyond the main one, such as an accessory spleen, is left out."""
    grid = region.grid
    steps = abs(direction @ grid.affine[:3, :3])
    first, last = region.points @ direction
    order = np.minimum(first, last).argsort()
    starts, stops = np.minimum(first, last)[order], np.maximum.accumulate(np.maximum(first, last)[order])
    widest_gap = 1.5 * (steps * [np.diff(grid.positions(0)).max(initial=1), 1, 1]).sum()
    pieces = np.cumsum(np.append(False, starts[1:] - stops[:-1] > widest_gap))
    main = np.flatnonzero(pieces == np.bincount(pieces, region.run_ml[order]).argmax())
    # Voxel centres fall short of the ends: by a whole step along a grid's axis, and by far less between its axes.
    sines_squared = np.maximum(1 - (steps / grid.spacing) ** 2, 1e-9)
    shortfall = np.minimum(steps, grid.spacing**2 / (12 * TIP_RADIUS_MM * sines_squared)).max()
    return float(stops[main[-1]] - starts[main[0]] + shortfall)
