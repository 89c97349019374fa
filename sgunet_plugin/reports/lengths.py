"""An organ's length, and a vessel's diameter, in the patient's own space."""

from collections.abc import Iterator

import numpy as np

from sgunet_plugin.imaging.geometry import patient_points
from sgunet_plugin.reports.regions import Region, eroded, lattice

ALONG_BODY = np.array([0.0, 0.0, 1.0])
#: How sharply an organ's end curves, which decides how much of it falls between oblique slices.
TIP_RADIUS_MM = 15
#: A centreline is traced on voxels about this far apart, and smoothed over this standard deviation.
TRACE_MM, SMOOTHING_MM = 3, 9
#: A stretch is this many of the centreline's points to either side.
STRETCH = 4
#: A section's width is taken every ten degrees, which loses under 0.4 %.
ANGLES = np.radians(np.arange(0, 180, 10))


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


def largest_diameter(labels: np.ndarray, label: int, region: Region) -> float | None:
    """The widest of a vessel's sections across its centreline, or None if it is too short to have one."""
    inside, grid = labels[region.box] == label, region.grid
    lines = [_centreline(fronts) for fronts in _waves(labels, label, region)]
    if not lines:
        return None
    centres, tangents, is_inner = map(np.concatenate, zip(*lines, strict=True))
    wall = patient_points(inside & ~eroded(inside, grid.spacing, 0), region.box, grid)
    order = (nearest := _nearest(wall, centres)).argsort()
    wall, nearest, half_thickness = wall[order], nearest[order], max(*grid.spacing, TRACE_MM) / 2
    planes = np.linalg.svd(tangents[:, None])[2][:, 1:]
    turns = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])
    widths = []
    for station in np.flatnonzero(is_inner):
        # The plane may also cut another limb of an arch, so only the wall of this stretch counts.
        stretch = wall[slice(*nearest.searchsorted([station - STRETCH, station + STRETCH + 1]))]
        section = stretch[abs((stretch - centres[station]) @ tangents[station]) <= half_thickness]
        if len(section) > 1:
            widths.append(float(np.ptp(turns @ planes[station] @ section.T, axis=1).max()))
    return max(widths, default=None)


def _waves(labels: np.ndarray, label: int, region: Region) -> Iterator[list[np.ndarray]]:
    """For each piece, the points of each front of a wave that runs from one end to the other."""
    sparse, _ = lattice(region.box, region.grid, np.clip(region.grid.spacing.max(), TRACE_MM, 5))
    inside = np.pad(np.ascontiguousarray(labels[sparse] == label), 1)
    places = np.flatnonzero(inside)
    points = patient_points(inside[1:-1, 1:-1, 1:-1], sparse, region.grid)
    neighbours = (np.indices((3, 3, 3)).reshape(3, -1).T - 1) @ np.array(inside.strides)
    unseen, unmeasured = inside.ravel().copy(), inside.ravel().copy()
    for start in places.tolist():
        if unseen[start]:
            piece = np.concatenate(_fronts(unseen, start, neighbours))
            own = points[places.searchsorted(piece)]
            end = piece[np.linalg.norm(own - own.mean(axis=0), axis=1).argmax()]
            fronts = _fronts(unmeasured, end, neighbours)
            if len(fronts) > 4:
                yield [points[places.searchsorted(front)] for front in fronts]


def _fronts(remaining: np.ndarray, start: int, neighbours: np.ndarray) -> list[np.ndarray]:
    """A breadth-first search, which clears what it reaches from `remaining`."""
    fronts, front = [], np.array([start])
    while len(front):
        fronts.append(front)
        remaining[front] = False
        reached = (front[:, None] + neighbours).ravel()
        reached = np.sort(reached[remaining[reached]])
        front = reached[np.diff(reached, prepend=-1) > 0]
    return fronts


def _centreline(fronts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A wave crosses a bend at a slant, so its fronts are cut again, square to the line that they gave."""
    points = np.concatenate(fronts)
    for _ in range(2):
        nearest = _nearest(points, _smoothed(fronts)[0])
        fronts = [points[nearest == station] for station in np.flatnonzero(np.bincount(nearest))]
    return _smoothed(fronts)


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    parts = np.array_split(points, len(points) // 1000 + 1)
    return np.concatenate([((centres**2).sum(axis=1) - part @ (2 * centres.T)).argmin(axis=1) for part in parts])


def _smoothed(fronts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Centres, unit tangents, and which are a radius or more from both ends, where a front is a whole section."""
    centres = np.array([front.mean(axis=0) for front in fronts])
    along = np.append(0, np.linalg.norm(np.diff(centres, axis=0), axis=1).cumsum())
    radii = np.sqrt([2 * front.var(axis=0).sum() for front in fronts])
    margin = 1.5 * np.sort(radii)[len(radii) // 2]
    is_inner = (along >= margin) & (along <= along[-1] - margin)
    if is_inner.sum() < 3:
        return centres, np.broadcast_to(ALONG_BODY, centres.shape), np.zeros(len(centres), bool)
    # A straight line is fitted around each centre, to the whole sections only, and over more of a wide vessel.
    apart = along[is_inner] - along[:, None]
    weights = np.exp(-0.5 * (apart / np.maximum(SMOOTHING_MM, 0.75 * radii)[:, None]) ** 2) + 1e-12
    weights /= weights.sum(axis=1, keepdims=True)
    shift = (weights * apart).sum(axis=1, keepdims=True)
    slopes = (weights * (apart - shift)) @ centres[is_inner] / (weights * (apart - shift) ** 2).sum(1, keepdims=True)
    tangents = slopes / np.linalg.norm(slopes, axis=1, keepdims=True)
    return weights @ centres[is_inner] - shift * slopes, tangents, is_inner
