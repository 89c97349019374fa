"""nnU-Net's crop and default resampling, as one matrix per axis."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from sgunet_plugin.imaging.resampling import banded, linear_weights, resample_in_slabs
from sgunet_plugin.imaging.volume import Grid
from sgunet_plugin.inference.placement import Placement

#: Where one spacing is over this many times another, nnU-Net takes the nearest slice instead of interpolating.
ANISOTROPY = 3
#: A cubic spline's weights shrink by this factor with each voxel, so beyond the reach they are under 1e-5.
SPLINE_POLE, SPLINE_REACH = math.sqrt(3) - 2, 10

Weights = Callable[[np.ndarray, int], np.ndarray]


class NnunetPlacement(Placement):
    """`box` of a scan, turned to the training scans' voxel order. Like nnU-Net, it never straightens a tilt."""

    def __init__(
        self, grid: Grid, box: Sequence[slice], orientation: str, spacing: Sequence[float], keep_slices: bool
    ) -> None:
        super().__init__(grid, orientation, spacing)
        self.box = tuple(box)
        own = grid.spacing[self.order]
        target = np.array([own[0], *spacing[1:]] if keep_slices else spacing)
        self._positions = [self._cropped_positions(axis, keep_slices and axis == 0) for axis in range(3)]
        lengths = np.array([positions[-1] + 1 for positions in self._positions])
        self.shape = self.reduced_shape = tuple(max(1, round(count)) for count in own / target * lengths)
        self.voxel_ml = float(np.prod(own * lengths / self.shape)) / 1000
        self._coarse_going, self._coarse_returning = _coarse_axis(own, target), _coarse_axis(target, own)

    def to_model(self, read: Callable[[slice], np.ndarray], outside: float, threads: int) -> np.ndarray:
        """`read` is called once, for all the box's slices, and cuts them to the box."""
        cropped = read(self.box[0])
        weights = []
        for axis, (positions, count) in enumerate(zip(self._positions, self.shape, strict=True)):
            regular = (positions[-1] + 1) / count * (np.arange(count) + 0.5) - 0.5
            inside = regular.clip(0, positions[-1])
            indices = regular + (np.interp(inside, positions, range(len(positions))) - inside).round(9)
            kind: Weights = nearest_weights if axis == self._coarse_going else spline_weights
            weights.append(kind(indices, len(positions))[:, :: -1 if self.flipped[axis] else 1].copy())
        image = np.empty(self.shape, np.float32)
        back = np.argsort(self.order)
        resample_in_slabs(cropped.__getitem__, [weights[axis] for axis in back], image.transpose(back), threads)
        return np.clip(image, *self._bounds(cropped.transpose(self.order), weights), out=image)

    def to_scan(self, scores: np.ndarray, stride: Sequence[int]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Outside the box the weights are zero, which leaves background."""
        weights = {}
        for axis, (positions, count) in enumerate(zip(self._positions, self.shape, strict=True)):
            indices = count / stride[axis] / (positions[-1] + 1) * (positions + 0.5) - 0.5
            kind: Weights = nearest_weights if axis == self._coarse_returning else linear_weights
            own, length = self.order[axis], scores.shape[1 + axis]
            weights[own] = np.zeros((self.grid.shape[own], length), np.float32)
            weights[own][self.box[own]] = kind(indices, length)[:: -1 if self.flipped[axis] else 1]
        return scores.transpose(0, *(1 + np.argsort(self.order))), [weights[own] for own in range(3)]

    def _cropped_positions(self, axis: int, ignore_gaps: bool) -> np.ndarray:
        """Where the box's voxels lie along one of the model's axes, rising from zero."""
        positions = self.grid.positions(self.order[axis])[self.box[self.order[axis]]]
        if ignore_gaps:
            return np.arange(len(positions), dtype=float)
        return positions[-1] - positions[::-1] if self.flipped[axis] else positions - positions[0]

    def _bounds(self, source: np.ndarray, weights: Sequence[np.ndarray]) -> list[np.ndarray]:
        """nnU-Net cuts a spline's overshoot to the range of whatever it resizes: each thick slice, or the volume."""
        axis = self._coarse_going
        if axis is None:
            return [source.min(), source.max()]
        plane = tuple({0, 1, 2} - {axis})
        return [np.expand_dims(weights[axis] @ bound, plane) for bound in (source.min(plane), source.max(plane))]


def _coarse_axis(old: np.ndarray, new: np.ndarray) -> int | None:
    for spacing in (old, new):
        if spacing.max() / spacing.min() > ANISOTROPY:
            (coarsest,) = np.isclose(spacing, spacing.max(), rtol=1e-6).nonzero()
            return int(coarsest[0]) if len(coarsest) == 1 else None
    return None


def nearest_weights(positions: np.ndarray, length: int) -> np.ndarray:
    return linear_weights(np.floor(positions + 0.5), length)


def spline_weights(positions: np.ndarray, length: int) -> np.ndarray:
    """The matrix of cubic spline interpolation, with the edge values repeated outwards."""
    whole = np.floor(positions).astype(int)[:, None]
    knots, offsets = np.arange(-1, 3), np.arange(1 - SPLINE_REACH, SPLINE_REACH + 1)
    distance = np.abs(positions[:, None] - whole - knots)
    basis = ((2 - distance) ** 3 - 4 * np.maximum(0, 1 - distance) ** 3) / 6
    taps = basis @ (math.sqrt(3) * SPLINE_POLE ** np.abs(knots[:, None] - offsets))
    taps[np.abs(taps) < 1e-9] = 0  # so that an axis that keeps its size costs no more than a copy
    return banded(taps, whole + offsets, length)
