"""Choosing the planes that show a mask best, and sampling a scan on them in patient space."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from sgunet_plugin.imaging.geometry import patient_points
from sgunet_plugin.imaging.resampling import Box
from sgunet_plugin.imaging.volume import Grid, Volume

#: An organ's position is estimated from about this many samples along each side of its box.
SAMPLES_PER_SIDE = 16
#: A long scan is cropped to the organs and this much more, above and below.
MARGIN_MM = 40


@dataclass(frozen=True)
class View:
    """Opposite corners of the region to show, and the point where the three planes meet, in RAS millimetres."""

    low: np.ndarray
    high: np.ndarray
    centre: np.ndarray


def choose_view(mask: Volume, boxes: dict[int, Box]) -> View:
    grid = mask.grid
    corners = (np.array(list(np.ndindex(2, 2, 2))) * grid.shape - 0.5) @ grid.affine[:3, :3].T + grid.affine[:3, 3]
    low, high = corners.min(axis=0), corners.max(axis=0)
    if not boxes:
        return View(low, high, (low + high) / 2)
    organs = [_organ_points(mask, label, box) for label, box in boxes.items()]
    heights = np.concatenate([points[:, 2] for points in organs])
    length = min(high[2] - low[2], max(np.ptp(heights) + 2 * MARGIN_MM, *(high - low)[:2]))
    low[2] = np.clip((heights.min() + heights.max() - length) / 2, low[2], high[2] - length)
    high[2] = low[2] + length
    return View(low, high, np.array([_through_most([points[:, axis] for points in organs]) for axis in range(3)]))


def sample_plane(
    scan: Volume, labels: np.ndarray, view: View, across: int, down: int, pixel_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """True values (NaN outside the scan) and labels on a plane. RAS axes `across` and `down` both run backwards."""
    start = view.centre.copy()
    start[[across, down]] = view.high[[across, down]] - pixel_mm / 2
    height, width = (max(round((view.high - view.low)[axis] / pixel_mm), 1) for axis in (down, across))
    inverse = np.linalg.inv(scan.grid.affine)[:3]
    steps = np.ogrid[:height, :width]
    index = np.empty((3, height, width))
    inside = np.ones((height, width), bool)
    for axis, (row, size) in enumerate(zip(inverse, labels.shape, strict=True)):
        along_column = row @ [*start, 1] - pixel_mm * row[down] * steps[0]
        np.subtract(along_column, pixel_mm * row[across] * steps[1], out=index[axis])
        inside &= (index[axis] >= -0.5) & (index[axis] <= size - 0.5)
    _to_slice_numbers(index[0], scan.grid)
    values = ndimage.map_coordinates(scan.voxels, index, np.float32, order=1, mode="nearest")
    values *= scan.slope
    values += scan.intercept
    values[~inside] = np.nan
    return values, ndimage.map_coordinates(labels, index, order=0, mode="nearest") * inside


def _to_slice_numbers(positions: np.ndarray, grid: Grid) -> None:
    if grid.slice_positions is not None:
        positions[:] = np.interp(positions, grid.slice_positions, np.arange(grid.shape[0]))


def _organ_points(mask: Volume, label: int, box: Box) -> np.ndarray:
    """A spread of the organ's voxels. Scattered specks can slip between samples; then all are taken."""
    sparse = tuple(slice(s.start, s.stop, math.ceil((s.stop - s.start) / SAMPLES_PER_SIDE)) for s in box)
    region = sparse if (mask.voxels[sparse] == label).any() else box
    return patient_points(mask.voxels[region] == label, region, mask.grid)


def _through_most(organs: list[np.ndarray]) -> float:
    """The coordinate, among the organs' own, that lies well inside as many of them as it can."""
    candidates = np.unique(np.concatenate(organs))
    merit = np.zeros(len(candidates))
    for coordinates in map(np.sort, organs):
        ranks = coordinates.searchsorted(candidates, "left") + coordinates.searchsorted(candidates, "right")
        share_below = ranks / (2 * len(coordinates))
        merit += np.sqrt(share_below * (1 - share_below))
    return float(candidates[merit.argmax()])
