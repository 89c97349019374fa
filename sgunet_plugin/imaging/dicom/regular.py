"""Evening out slice gaps and gantry tilt, for formats that hold only a regular grid."""

from dataclasses import replace

import numpy as np

from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.volume import Grid, Volume, check_size

#: One very narrow gap must not multiply the size of the mask without bound.
MAX_GROWTH = 8


def as_label_map(mask: Volume, nifti: bool = True) -> Volume:
    """The mask as NIfTI, or else NRRD and MHA, can hold it, with a finding if that is not on the scan's grid."""
    if (even := on_regular_grid(mask)) is not mask:
        sentence = (
            f"its {len(mask.voxels)} slices have uneven gaps, so the mask is on a regular grid of {len(even.voxels)} "
            f"slices, {even.grid.spacing[0]:.3g} mm apart; a DICOM SEG (.dcm) keeps the scan's own"
        )
        mask = even.noting(Finding(Code.REGRIDDED, sentence))
    # ITK ignores the shear in a NIfTI. A scan that was one has the same fault, so its mask must stay like it.
    if nifti and _is_tilted(mask.grid) and not hasattr(mask.header, "get_sform"):
        sentence = (
            "its slices are tilted, so the mask is on a larger, unsheared grid, where no voxel is off by more than "
            "half a pixel; an .nrrd keeps the tilt"
        )
        mask = _unsheared(mask).noting(Finding(Code.REGRIDDED, sentence))
    return mask


def seg_findings(grid: Grid) -> list[Finding]:
    """A SEG's frames lie on the scan's own slices, where a PACS viewer looks for them."""
    sentence = (
        "its slices are tilted or have uneven gaps; the SEG follows them exactly, but dcmqi, which 3D Slicer uses, "
        "would misread or refuse it, so write .nii.gz for those"
    )
    return [Finding(Code.IRREGULAR_SEG, sentence)] if grid.slice_positions is not None or _is_tilted(grid) else []


def _drift(grid: Grid) -> np.ndarray:
    """By how many rows and columns each slice lies to the side of the one before."""
    return np.linalg.lstsq(grid.affine[:3, 1:3], grid.affine[:3, 0], rcond=None)[0]


def _is_tilted(grid: Grid) -> bool:
    return bool(abs(_drift(grid)).max() * (grid.shape[0] - 1) > 0.5)


def without_tilt(volume: Volume, fill: float) -> Volume:
    """A scan or mask on a grid with no shear. `fill` is the stored value for the corners that this adds."""
    return _unsheared(volume, fill) if _is_tilted(volume.grid) else volume


def _unsheared(mask: Volume, fill: float = 0) -> Volume:
    """Each slice stays in its plane and moves by whole pixels, so that every organ keeps its volume."""
    count, rows, columns = mask.grid.shape
    drift = _drift(mask.grid)
    shifts = np.outer(range(count), drift).round().astype(int)
    first, growth = shifts.min(0), np.ptp(shifts, axis=0).tolist()
    voxels = np.full(check_size((columns + growth[1], rows + growth[0], count)), fill, mask.voxels.dtype)
    for target, plane, (row, column) in zip(voxels, mask.voxels, shifts - first, strict=True):
        target[row : row + rows, column : column + columns] = plane
    to_sheared = np.eye(4)
    to_sheared[1:3, 0], to_sheared[1:3, 3] = -drift, first
    return replace(mask, voxels=voxels, grid=Grid(voxels.shape, mask.grid.affine @ to_sheared), header=None)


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
