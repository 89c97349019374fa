"""Where a mask's labels lie, and how to view one mask in another's voxel order."""

from dataclasses import replace

import numpy as np
from nibabel import orientations

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.resampling import Box, span
from sgunet_plugin.imaging.volume import Grid, Volume, by


def label_boxes(labels: np.ndarray) -> dict[int, Box]:
    """The smallest box around each label that is present."""
    from scipy import ndimage  # slow to import, and measuring does without it

    # Projections are many times faster than find_objects, so they crop away the empty margins for it.
    footprint = labels.max(axis=0)
    if not footprint.any():
        return {}
    rows, columns = span(footprint.any(axis=1)), span(footprint.any(axis=0))
    crop = (span(labels.max(axis=(1, 2))), rows, columns)
    return {
        label: tuple(slice(outer.start + s.start, outer.start + s.stop) for outer, s in zip(crop, box, strict=True))
        for label, box in enumerate(ndimage.find_objects(labels[crop], int(footprint.max())), start=1)
        if box
    }


def slice_voxel_ml(grid: Grid) -> np.ndarray:
    """The volume of one voxel in each slice. A slice reaches halfway to each neighbour."""
    return np.gradient(grid.positions(0)) * grid.voxel_ml


def patient_points(mask: np.ndarray, box: Box, grid: Grid) -> np.ndarray:
    """The RAS millimetres of each voxel of a binary mask that was cropped to `box`."""
    indices = np.unravel_index(np.flatnonzero(mask), mask.shape)
    positions = [grid.positions(axis)[box[axis]][index] for axis, index in enumerate(indices)]
    return np.column_stack(positions) @ grid.affine[:3, :3].T + grid.affine[:3, 3]


def on_grid(volume: Volume, grid: Grid) -> Volume:
    """The volume in the voxel order of `grid`. Nothing is resampled: any other difference is refused."""
    order = orientations.io_orientation(np.linalg.inv(grid.affine) @ volume.grid.affine)
    voxels = orientations.apply_orientation(volume.voxels, order)
    positions = volume.grid.slice_positions
    if positions is not None and order[0, 1] < 0:
        positions = positions[-1] - positions[::-1]
    turned = Grid(voxels.shape, volume.grid.affine @ orientations.inv_ornt_aff(order, volume.grid.shape), positions)
    if not turned.matches(grid) or (positions is not None and order[0, 0] != 0):
        raise InputError(f"the grids differ: {_difference(turned, grid)}; resample one onto the other's grid")
    return replace(volume, voxels=voxels, grid=grid, header=None)


def _difference(one: Grid, other: Grid) -> str:
    if one.shape != other.shape:
        return f"{by(one.shape[::-1])} voxels against {by(other.shape[::-1])}"
    if Grid(one.shape, one.affine).matches(Grid(other.shape, other.affine)):
        return "their slices have different gaps"
    return f"their voxels lie up to {one.distance_to(other):.3g} mm apart"
