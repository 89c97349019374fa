"""Each label's voxels as runs along the rows, which are some fifty times fewer than the voxels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sgunet_plugin.imaging.geometry import slice_voxel_ml
from sgunet_plugin.imaging.resampling import Box
from sgunet_plugin.imaging.volume import Grid


@dataclass(frozen=True, eq=False)
class Region:
    """`ends` is (2, runs, 3): the index of each run's first voxel, and of its last."""

    ends: np.ndarray
    grid: Grid

    @cached_property
    def box(self) -> Box:
        return tuple(slice(int(index.min()), int(index.max()) + 1) for index in self.ends.T)

    @cached_property
    def run_ml(self) -> np.ndarray:
        first, last = self.ends
        return (last[:, 2] - first[:, 2] + 1) * slice_voxel_ml(self.grid)[first[:, 0]]

    @cached_property
    def points(self) -> np.ndarray:
        """`ends` in RAS millimetres. The region's furthest voxel in any direction is among them."""
        places = self.ends.astype(float)
        places[..., 0] = self.grid.positions(0)[self.ends[..., 0]]
        return places @ self.grid.affine[:3, :3].T + self.grid.affine[:3, 3]

    @cached_property
    def on_edge(self) -> np.ndarray:
        """Which of `ends` lie on a face of the scan."""
        at_face = [(index == 0) | (index == size - 1) for index, size in zip(self.ends.T, self.grid.shape, strict=True)]
        return np.logical_or.reduce(at_face).T


def label_regions(labels: np.ndarray, grid: Grid) -> dict[int, Region]:
    """The region of each label that is present."""
    padded = np.zeros((labels.shape[1], labels.shape[2] + 2), labels.dtype)
    flat, found = padded.ravel(), []
    for index, plane in enumerate(labels):
        if plane.max():
            padded[:, 1:-1] = plane
            changes = np.flatnonzero(flat[1:] != flat[:-1])
            runs = np.flatnonzero(flat[changes + 1])
            rows, first = np.divmod(changes[runs], padded.shape[1])
            last = first + changes[runs + 1] - changes[runs] - 1
            found.append(np.array([flat[changes[runs] + 1], np.full(len(runs), index), rows, first, last], np.int32))
    if not found:
        return {}
    table = np.concatenate(found, axis=1).T
    table = table[table[:, 0].argsort(kind="stable")]
    groups = np.split(table, np.flatnonzero(np.diff(table[:, 0])) + 1)
    return {int(own[0, 0]): Region(np.stack([own[:, 1:4], own[:, [1, 2, 4]]]), grid) for own in groups}


def lattice(box: Box, grid: Grid, step_mm: float) -> tuple[Box, np.ndarray]:
    """Voxels of the box about `step_mm` apart, and their spacing."""
    strides = np.maximum(1, (step_mm / grid.spacing).round()).astype(int)
    sides = zip(box, strides, strict=True)
    sparse = tuple(slice(side.start + (side.stop - side.start - 1) % n // 2, side.stop, n) for side, n in sides)
    return sparse, strides * grid.spacing


def eroded(inside: np.ndarray, spacing: np.ndarray, depth_mm: float) -> np.ndarray:
    """The voxels whose six neighbours, and all others within `depth_mm`, are inside. It saves importing SciPy."""
    reach = np.maximum(1, depth_mm // spacing).astype(int)
    shifted = np.lib.stride_tricks.sliding_window_view(np.pad(inside, np.column_stack([reach, reach])), inside.shape)
    offsets = np.moveaxis(np.indices(2 * reach + 1), 0, -1) - reach
    near = (np.linalg.norm(offsets * spacing, axis=-1) <= depth_mm) | (abs(offsets).sum(axis=-1) == 1)
    core = inside.copy()
    for offset in np.argwhere(near):
        core &= shifted[tuple(offset)]
    return core
