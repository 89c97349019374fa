"""A vessel's largest diameter, across its own centreline."""

from collections.abc import Iterator
from typing import NamedTuple

import cc3d
import numpy as np

from sgunet_plugin.imaging.geometry import patient_points
from sgunet_plugin.imaging.resampling import Box
from sgunet_plugin.imaging.volume import Grid
from sgunet_plugin.reports.regions import eroded, lattice

MIN_PIECE_ML = 2
#: A centreline is traced on voxels about this far apart, or as far as thick slices are, up to the second figure.
TRACE_MM = (3, 5)
#: It is smoothed over this standard deviation, or over this share of a wide vessel's radius.
SMOOTHING_MM, SMOOTHING_RADII = 9, 0.75
#: Nearer an end than this many radii, a section may be incomplete. A shorter piece than this has no direction.
END_RADII, MIN_LENGTH_RADII = 1.5, 4
#: A section is taken from the wall beside this many of the centreline's points, to either side.
STRETCH = 4
#: Its width is taken every ten degrees, which loses under 0.4 %.
ANGLES = np.radians(np.arange(0, 180, 10))


class Centreline(NamedTuple):
    """Its points, their unit tangents, and which of them are away from the ends."""

    centres: np.ndarray
    tangents: np.ndarray
    is_inner: np.ndarray


def largest_diameter(labels: np.ndarray, label: int, box: Box, grid: Grid) -> float | None:
    """The widest of the sections that the scan's edge does not cut, or None if every piece is too short."""
    pieces = cc3d.connected_components(np.ascontiguousarray(labels[box] == label))
    large = np.flatnonzero(np.bincount(pieces[pieces > 0]) * grid.voxel_ml >= MIN_PIECE_ML)
    return max((width for piece in large for width in _widths(pieces == piece, box, grid)), default=None)


def _widths(inside: np.ndarray, box: Box, grid: Grid) -> Iterator[float]:
    if not (line := _centreline(inside, box, grid)):
        return
    wall = patient_points(inside & ~eroded(inside, grid.spacing, 0), box, grid)
    order = (nearest := _nearest(wall, line.centres)).argsort()
    wall, nearest, half_thickness = wall[order], nearest[order], max(*grid.spacing, TRACE_MM[0]) / 2
    indices = (wall - grid.affine[:3, 3]) @ np.linalg.inv(grid.affine[:3, :3]).T
    is_cut = ((indices < 0.01) | (indices > np.array(grid.shape) - 1.01)).any(axis=1)
    across = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)]) @ np.linalg.svd(line.tangents[:, None])[2][:, 1:]
    for station in np.flatnonzero(line.is_inner):
        # The plane may also cut another limb of an arch, so only the wall of this stretch counts.
        stretch = np.arange(*nearest.searchsorted([station - STRETCH, station + STRETCH + 1]))
        section = stretch[abs((wall[stretch] - line.centres[station]) @ line.tangents[station]) <= half_thickness]
        if len(section) > 1 and not is_cut[section].any():
            yield float(np.ptp(across[station] @ wall[section].T, axis=1).max())


def _centreline(inside: np.ndarray, box: Box, grid: Grid) -> Centreline | None:
    """Through the fronts of a wave from one end. They cross a bend at a slant, so they are then cut square."""
    sparse, _ = lattice(box, grid, np.clip(grid.spacing.max(), *TRACE_MM))
    coarse = inside[tuple(slice(s.start - side.start, None, s.step) for s, side in zip(sparse, box, strict=True))]
    if not coarse.any():
        return None
    coarse = np.ascontiguousarray(cc3d.largest_k(np.ascontiguousarray(coarse), 1) > 0)
    points = patient_points(coarse, sparse, grid)
    stations = _steps_from(coarse, int(np.linalg.norm(points - points.mean(axis=0), axis=1).argmax()))
    for _ in range(2):
        if line := _smoothed(points, stations):
            stations = _nearest(points, line.centres)
    return _smoothed(points, stations)


def _steps_from(inside: np.ndarray, start: int) -> np.ndarray:
    """How many steps within a connected piece each of its voxels is from one of them."""
    remaining = np.pad(inside, 1)
    neighbours = (np.indices((3, 3, 3)).reshape(3, -1).T - 1) @ np.array(remaining.strides)
    places, remaining = np.flatnonzero(remaining), remaining.ravel()
    steps, front, count = np.zeros(len(places), int), places[[start]], 0
    while len(front):
        remaining[front], steps[places.searchsorted(front)], count = False, count, count + 1
        reached = (front[:, None] + neighbours).ravel()
        reached = np.sort(reached[remaining[reached]])
        front = reached[np.diff(reached, prepend=-1) > 0]
    return steps


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    parts = np.array_split(points, len(points) // 1000 + 1)
    return np.concatenate([((centres**2).sum(axis=1) - part @ (2 * centres.T)).argmin(axis=1) for part in parts])


def _smoothed(points: np.ndarray, stations: np.ndarray) -> Centreline | None:
    """A straight line is fitted around each station's centre, to the whole sections only."""
    counts = np.bincount(stations)
    sums = np.column_stack([np.bincount(stations, values) for values in (*points.T, (points**2).sum(axis=1))])
    means = sums[counts > 0] / counts[counts > 0, None]
    centres, radii = means[:, :3], np.sqrt(2 * abs(means[:, 3] - (means[:, :3] ** 2).sum(axis=1)))
    along = np.append(0, np.linalg.norm(np.diff(centres, axis=0), axis=1).cumsum())
    radius = np.sort(radii)[len(radii) // 2]
    is_inner = np.minimum(along, along[-1] - along) >= END_RADII * radius
    if is_inner.sum() < 3 or along[-1] < MIN_LENGTH_RADII * radius:
        return None
    apart = along[is_inner] - along[:, None]
    weights = np.exp(-0.5 * (apart / np.maximum(SMOOTHING_MM, SMOOTHING_RADII * radii)[:, None]) ** 2) + 1e-12
    weights /= weights.sum(axis=1, keepdims=True)
    shift = (weights * apart).sum(axis=1, keepdims=True)
    slopes = (weights * (apart - shift)) @ centres[is_inner] / (weights * (apart - shift) ** 2).sum(1, keepdims=True)
    tangents = slopes / np.linalg.norm(slopes, axis=1, keepdims=True)
    return Centreline(weights @ centres[is_inner] - shift * slopes, tangents, is_inner)
