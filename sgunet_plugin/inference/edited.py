"""A `Result` from a scan and a user's own mask."""

import math
import re
from collections.abc import Iterable, Mapping

import numpy as np

from sgunet_plugin.errors import InputError
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.dicom.regular import on_regular_grid
from sgunet_plugin.imaging.geometry import on_grid
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.imaging.resampling import bounding_box
from sgunet_plugin.imaging.volume import SAME_GRID_VOXELS, Grid, Volume
from sgunet_plugin.inference.result import ModelIdentity, Result
from sgunet_plugin.reports.measurements import OrganMeasurement
from sgunet_plugin.reports.regions import label_regions

#: What editors call a label whose name they do not know.
PLACEHOLDER = re.compile(r"(?i)(segment|label)?[ _]?\d*")
#: A mask with more of its labelled voxels than this beyond the scan is another scan's.
MAX_SHARE_OUTSIDE = 0.5
MAX_UNNAMED_LABELS = 200
RESAMPLED = Finding(
    Code.MASK_RESAMPLED,
    "the mask is not on the scan's voxels, so it was resampled onto them; check that it belongs to this scan",
)
RENUMBERED = Finding(
    Code.MASK_RENUMBERED, "an editor has renumbered the mask's labels; they were measured under their former numbers"
)


def edited_result(
    scan: Volume,
    mask: Volume,
    names: Mapping[int, str] | None = None,
    model: ModelIdentity | None = None,
    earlier: Iterable[OrganMeasurement] = (),
) -> Result:
    """`mask` may have any voxel order or grid. `names` stand in for any that it has lost.

    `earlier` are its organs before it was edited, which show whether an editor has renumbered them.
    """
    if not mask.names and np.count_nonzero(np.bincount(mask.voxels[::2, ::4, ::4].ravel())) > MAX_UNNAMED_LABELS:
        raise InputError(f"it holds over {MAX_UNNAMED_LABELS} values, as a scan does; give a label map")
    labels, findings = _on_scan(mask, scan.grid)
    own = {label: name for label, name in mask.names.items() if label and not PLACEHOLDER.fullmatch(name)}
    before = {organ.label: organ.volume_ml for organ in earlier if organ.volume_ml}
    if before and not own and (numbers := _former_numbers(labels, scan.grid, before)):
        labels, findings = np.array([0, *numbers], np.min_scalar_type(numbers[-1]))[labels], [*findings, RENUMBERED]
    taken = set(map(canonical_name, own.values()))
    lost = {label: name for label, name in (names or {}).items() if canonical_name(name) not in taken}
    placed = scan.with_labels(labels, dict(sorted((lost | own).items())))
    return Result(placed.noting(*mask.findings, *findings), scan, model, edited=True)


def _former_numbers(labels: np.ndarray, grid: Grid, before: Mapping[int, float]) -> list[int] | None:
    """3D Slicer exports its segments as 1, 2, 3 and so on, so each organ after a missing one takes a lower number.

    That shows in the organs that were not edited, which keep their volumes exactly.
    """
    now = {label: region.run_ml.sum() for label, region in label_regions(labels, grid).items()}
    same = {label: [old for old, ml in before.items() if math.isclose(ml, now[label], rel_tol=1e-6)] for label in now}
    moves = [olds[0] - label for label, olds in same.items() if olds and label not in olds]
    if not moves or min(moves) < 0 or max(now) != len(now):
        return None
    if len(now) != len(before):
        raise InputError("an editor has renumbered its labels and dropped their names; save it with its own numbers")
    return sorted(before)


def _on_scan(mask: Volume, grid: Grid) -> tuple[np.ndarray, list[Finding]]:
    """Each of the scan's voxels takes the label at its centre."""
    try:
        return on_grid(mask, grid).voxels, []
    except InputError:
        mask = on_regular_grid(mask)
    from scipy import ndimage  # slow to import, and few masks need it

    labels = np.zeros(grid.shape, mask.voxels.dtype)
    if not mask.voxels.any():
        return labels, []
    to_scan = np.linalg.inv(grid.affine) @ mask.grid.affine
    ends = np.array([(side.start - 0.5, side.stop - 0.5) for side in bounding_box(mask.voxels)])
    corners = np.array([ends[range(3), corner] for corner in np.ndindex(2, 2, 2)]) @ to_scan[:3, :3].T + to_scan[:3, 3]
    low, high = corners.min(axis=0), corners.max(axis=0)
    box = [slice(*grid.positions(axis).searchsorted([low[axis] - 1, high[axis] + 1])) for axis in range(3)]
    to_mask = np.linalg.inv(to_scan)
    for plane, position in zip(labels[tuple(box)], grid.positions(0)[box[0]], strict=True):
        offset = (to_mask @ [position, box[1].start, box[2].start, 1])[:3]
        if plane.size:
            plane[:] = ndimage.affine_transform(
                mask.voxels, to_mask[:3, :3], offset, (1, *plane.shape), order=0, mode="grid-constant"
            )[0]
    kept = np.count_nonzero(labels) * grid.voxel_ml / (np.count_nonzero(mask.voxels) * mask.grid.voxel_ml)
    if kept < 1 - MAX_SHARE_OUTSIDE:
        raise InputError(f"{1 - kept:.0%} of the mask lies outside the scan; give the scan that it was drawn on")
    # An editor that saves only the labelled box moves no voxel.
    is_crop = np.allclose(to_scan, to_scan.round(), atol=SAME_GRID_VOXELS / 10) and np.isclose(kept, 1, atol=1e-3)
    return labels, [] if is_crop else [RESAMPLED]
