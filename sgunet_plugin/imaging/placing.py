"""Putting a mask on a scan's voxels, by where each lies in the patient."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from nibabel.affines import apply_affine

from sgunet_plugin.errors import InputError
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.dicom.regular import on_regular_grid
from sgunet_plugin.imaging.geometry import on_grid
from sgunet_plugin.imaging.resampling import bounding_box
from sgunet_plugin.imaging.volume import SAME_GRID_VOXELS, Grid, Volume

#: A mask with more of its labelled voxels than this beyond the scan is another scan's.
MAX_SHARE_OUTSIDE = 0.5
ITS_OWN_SCAN = "give the scan that it was drawn on"
RESAMPLED = Finding(
    Code.MASK_RESAMPLED,
    "the mask is not on the scan's voxels, so it was resampled onto them; check that it belongs to this scan",
)


def placed(mask: Volume, scan: Volume) -> Volume:
    """The mask with the scan's grid and header, and the findings of both. Each voxel takes the label at its centre."""
    if mask.voxels.shape != mask.grid.shape:
        raise ValueError("the mask's voxels do not have the shape of its grid")
    findings: list[Finding] = []
    try:
        labels = on_grid(mask, scan.grid).voxels
    except InputError:
        labels, findings = _resampled(on_regular_grid(mask), scan.grid)
    return replace(scan.with_labels(labels, mask.names), notes=mask.notes).noting(*mask.findings, *findings)


def beyond(labels: Iterable[int], names: Mapping[int, str]) -> list[Finding]:
    sentence = "{!r} reaches beyond the scan, and only the part within it is kept"
    organs = (name_of(label, names) for label in sorted(labels))
    return [Finding(Code.MASK_CUT, sentence.format(name), (name,)) for name in organs]


def name_of(label: int, names: Mapping[int, str]) -> str:
    return names.get(label, f"label_{label}")


def is_outside(indices: np.ndarray, grid: Grid, margin: float = 0.5) -> np.ndarray:
    """For each row of fractional indices."""
    return np.asarray(((indices < -margin) | (indices > np.subtract(grid.shape, 1 - margin))).any(axis=1))


def is_aligned(matrix: np.ndarray) -> bool:
    """Whether a map between indices takes voxels to voxels, as when an editor saves only the labelled box."""
    is_whole = np.allclose(matrix, matrix.round(), atol=SAME_GRID_VOXELS / 10)
    return bool(is_whole and (abs(matrix[:, :-1].round()).sum(axis=0) == 1).all())


def _resampled(mask: Volume, grid: Grid) -> tuple[np.ndarray, list[Finding]]:
    from scipy import ndimage  # slow to import, and few masks need it

    labels = np.zeros(grid.shape, mask.voxels.dtype)
    if not mask.voxels.any():
        return labels, []
    to_scan = np.linalg.inv(grid.affine) @ mask.grid.affine
    ends = np.array([(side.start - 0.5, side.stop - 0.5) for side in bounding_box(mask.voxels)])
    corners = apply_affine(to_scan, [ends[range(3), corner] for corner in np.ndindex(2, 2, 2)])
    findings = _lost(mask, to_scan, grid) if is_outside(corners, grid).any() else []
    low, high = corners.min(axis=0), corners.max(axis=0)
    box = [slice(*grid.positions(axis).searchsorted([low[axis] - 1, high[axis] + 1])) for axis in range(3)]
    to_mask = np.linalg.inv(to_scan)
    for plane, position in zip(labels[tuple(box)], grid.positions(0)[box[0]], strict=True):
        offset = (to_mask @ [position, box[1].start, box[2].start, 1])[:3]
        if plane.size:
            plane[:] = ndimage.affine_transform(
                mask.voxels, to_mask[:3, :3], offset, (1, *plane.shape), order=0, mode="grid-constant"
            )[0]
    return labels, findings if is_aligned(to_scan) and grid.slice_positions is None else [RESAMPLED, *findings]


def _lost(mask: Volume, to_scan: np.ndarray, grid: Grid) -> list[Finding]:
    labels, count = set(), 0
    for index, plane in enumerate(mask.voxels):
        pixels = np.argwhere(plane)
        lost = pixels[is_outside(apply_affine(to_scan, np.insert(pixels, 0, index, axis=1)), grid)]
        labels |= set(np.unique(plane[*lost.T]).tolist())
        count += len(lost)
    if (share := count / np.count_nonzero(mask.voxels)) > MAX_SHARE_OUTSIDE:
        raise InputError(f"{share:.0%} of the mask lies outside the scan; {ITS_OWN_SCAN}")
    return beyond(labels, mask.names)
