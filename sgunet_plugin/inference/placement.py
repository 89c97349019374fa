"""Where a scan's voxels lie on the grid that a model sees, whatever its voxel order, spacing and tilt."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from nibabel.orientations import axcodes2ornt, io_orientation

from sgunet_plugin.imaging.resampling import Box, linear_weights, resample_in_slabs
from sgunet_plugin.imaging.volume import Grid

#: Models are trained to tolerate this much tilt, and straightening less would only blur.
MAX_TILT_DEGREES = 10
#: Likewise for slices whose spacing is within this factor of the model's: they are kept, not blended.
SLICE_SPACING_TOLERANCE = 1.16


def axis_directions(orientation: str) -> np.ndarray:
    """The RAS unit vector of each axis, as columns."""
    axes, signs = axcodes2ornt(orientation).T
    return np.eye(3)[:, axes.astype(int)] * signs


def match_axes(grid: Grid, orientation: str) -> tuple[list[int], list[bool]]:
    """For each axis of `orientation`, the grid's nearest axis and whether that runs the other way."""
    relative = np.eye(4)
    relative[:3, :3] = axis_directions(orientation).T @ grid.affine[:3, :3]
    axes, signs = io_orientation(relative).T
    order = np.argsort(axes)
    return order.tolist(), (signs[order] < 0).tolist()


class Focus(NamedTuple):
    """The part of a scan that a model sees, and the factors along R, A and S that make it an adult who lies right."""

    box: Box
    pose: tuple[float, ...] = (1.0, 1.0, 1.0)


class Placement:
    """First a change of order and spacing along the scan's own axes; then, for an oblique scan, a rotation."""

    def __init__(self, grid: Grid, orientation: str, spacing: Sequence[float], focus: Focus | None = None) -> None:
        self.focus, self._whole_shape = focus, grid.shape
        self.grid = grid = grid.part(focus.box).scaled(focus.pose) if focus else grid
        self.order, self.flipped = match_axes(grid, orientation)
        native = grid.spacing[self.order[0]]
        if max(native / spacing[0], spacing[0] / native) < SLICE_SPACING_TOLERANCE:
            spacing = (native, *spacing[1:])
        # Rounded first, so that a header's last digits cannot change the count.
        self.reduced_shape = tuple(max(1, round(round(n, 2))) for n in grid.extent[self.order] / spacing)
        steps = axis_directions(orientation).T @ grid.affine[:3, self.order] * np.where(self.flipped, -1, 1)
        steps *= np.array(grid.shape)[self.order] / self.reduced_shape
        self.voxel_ml = abs(float(np.linalg.det(steps))) / 1000
        self.shape = self.reduced_shape
        self._rotation = None
        if (np.diag(steps) / np.linalg.norm(steps, axis=0)).min() < math.cos(math.radians(MAX_TILT_DEGREES)):
            self._rotation = steps / np.array(spacing)[:, None]
            self.shape = tuple(math.ceil(round(n, 2)) for n in np.abs(self._rotation) @ self.reduced_shape)

    def to_model(self, read: Callable[[slice], np.ndarray], outside: float, threads: int) -> np.ndarray:
        """Resample the values that `read` gives for a range of the scan's slices, or of its box's."""
        weights = []
        for axis in range(3):
            coordinates, count = self._coordinates(axis), self.reduced_shape[self.order.index(axis)]
            rising = np.argsort(coordinates)
            weights.append(linear_weights(np.interp(range(count), coordinates[rising], rising), len(rising), True))
        reduced = np.empty(self.reduced_shape, np.float32)
        resample_in_slabs(read, weights, reduced.transpose(np.argsort(self.order)), threads)
        if self._rotation is None:
            return reduced
        return _rotate(reduced, np.linalg.inv(self._rotation), self.reduced_shape, self.shape, (1, 1, 1), outside)

    def to_scan(self, scores: np.ndarray, stride: Sequence[int]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Turn (labels, *space) scores to the scan's axes, with the matrices that take them to its voxels."""
        if self._rotation is not None:
            scores = np.stack([_rotate(s, self._rotation, self.shape, self.reduced_shape, stride) for s in scores])
        scores = scores.transpose(0, *(1 + np.argsort(self.order)))
        weights = [
            linear_weights((self._coordinates(axis) + 0.5) / stride[self.order.index(axis)] - 0.5, length)
            for axis, length in enumerate(scores.shape[1:])
        ]
        for axis, side in enumerate(self.focus.box if self.focus else ()):  # zero weights leave background
            weights[axis] = np.pad(weights[axis], [(side.start, self._whole_shape[axis] - side.stop), (0, 0)])
        return scores, weights

    def _coordinates(self, axis: int) -> np.ndarray:
        """The reduced grid's fractional index of each voxel along one of the scan's axes."""
        model_axis = self.order.index(axis)
        count = self.reduced_shape[model_axis]
        coordinates = (self.grid.positions(axis) + 0.5) * count / self.grid.shape[axis] - 0.5
        return count - 1 - coordinates if self.flipped[model_axis] else coordinates


def _rotate(
    array: np.ndarray,
    matrix: np.ndarray,
    source_shape: Sequence[int],
    target_shape: Sequence[int],
    stride: Sequence[int],
    outside: float | None = None,
) -> np.ndarray:
    """Turn about the centres. `matrix` takes target steps to source steps; both arrays are `stride` times coarser."""
    from scipy.ndimage import affine_transform  # slow to import, and few scans need it

    coarse = np.array(stride)
    matrix = matrix * coarse / coarse[:, None]
    source_centre, target_centre = (np.array(shape) / coarse / 2 - 0.5 for shape in (source_shape, target_shape))
    shape = tuple(-(-np.array(target_shape) // coarse))
    mode = "nearest" if outside is None else "grid-constant"
    return affine_transform(array, matrix, source_centre - matrix @ target_centre, shape, None, 1, mode, outside or 0)
