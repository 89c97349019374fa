"""Bringing a prediction and its reference onto one grid."""

import numpy as np
from nibabel.affines import apply_affine, from_matvec

from sgunet_plugin.errors import InputError
from sgunet_plugin.findings import Code
from sgunet_plugin.imaging.masks import MaskFile
from sgunet_plugin.imaging.volume import Grid, Volume, check_size


def on_one_grid(prediction: MaskFile, reference: MaskFile, scan: Volume | None) -> list[list[Volume]]:
    """Each one's layers. Resampling would change the scores, so it happens only onto a scan that the user gave."""
    masks = prediction, reference
    if scan or not (prediction.is_cropped or reference.is_cropped):
        return [mask.layers(scan) for mask in masks]
    if whole := [mask for mask in masks if not mask.is_cropped]:
        base = whole[0].layers()[0]
    else:
        with_voxels = [mask for mask in masks if mask.has_voxels] or [reference]
        grid = _covering([mask.layers()[0].grid for mask in with_voxels][::-1])
        base = Volume(np.empty(0), grid)
    both = [mask.layers(base) for mask in masks]
    if any(finding.code in (Code.MASK_RESAMPLED, Code.MASK_CUT) for layers in both for finding in layers[0].findings):
        raise InputError(f"{prediction.path} and {reference.path}: the grids differ; score them on one with --scan")
    return both


def _covering(grids: list[Grid]) -> Grid:
    """The first grid, grown to hold all of them and a margin, since a mask has no surface at its grid's edge."""
    to_first = np.linalg.inv(grids[0].affine)
    corners = np.array(list(np.ndindex(2, 2, 2)))
    indices = np.concatenate(
        [apply_affine(to_first @ grid.affine, corners * np.subtract(grid.shape, 1)) for grid in grids]
    )
    low, high = indices.min(axis=0).round() - 1, indices.max(axis=0).round() + 1
    return Grid(
        check_size([int(size) for size in (high - low + 1)[::-1]]), grids[0].affine @ from_matvec(np.eye(3), low)
    )
