"""Overlap and surface distances between two masks, as the CHAOS challenge defines them."""

from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean

import numpy as np
from scipy.spatial import KDTree

from sgunet_plugin.imaging.geometry import label_boxes, on_grid, patient_points, slice_voxel_ml
from sgunet_plugin.imaging.resampling import Box
from sgunet_plugin.imaging.volume import Grid, Volume
from sgunet_plugin.threads import default_threads, for_each

DISTANCES = ("assd_mm", "mssd_mm", "rmsd_mm")
METRICS = ("dice", "jaccard", *DISTANCES, "ravd_percent")

Scores = dict[str, float | None]


def score_case(
    prediction: Volume, reference: Volume, pairs: Mapping[int, int], by_slice: bool = False
) -> dict[int, Scores]:
    """Score each predicted label against the reference label that `pairs` gives for it.

    An organ in neither mask scores None throughout. One in only one mask scores a Dice of 0, and the scan's
    diagonal as its distances, so that failing outright cannot improve a mean. `by_slice` averages 2D scores
    over axial slices instead.
    """
    grid = reference.grid
    predicted, true = on_grid(prediction, grid).voxels, reference.voxels
    predicted_boxes, true_boxes = for_each(label_boxes, (predicted, true), default_threads())

    def score_organ(label: int) -> Scores:
        true_label = pairs[label]
        boxes = [box for box in (predicted_boxes.get(label), true_boxes.get(true_label)) if box]
        if not boxes:
            return mean_scores([])
        box = _enclosing(boxes, grid)
        parts = _axial_slices(box, grid) if by_slice else [box]
        scores = mean_scores(_score(predicted[part] == label, true[part] == true_label, part, grid) for part in parts)
        if scores["assd_mm"] is None:
            scores |= dict.fromkeys(DISTANCES, float(np.linalg.norm(grid.extent)))
        return scores

    return dict(zip(pairs, for_each(score_organ, pairs, default_threads()), strict=True))


def mean_scores(many: Iterable[Scores]) -> Scores:
    """Each metric's mean over the scores that define it."""
    rows = list(many)
    defined = {metric: [value for row in rows if (value := row.get(metric)) is not None] for metric in METRICS}
    return {metric: fmean(values) if values else None for metric, values in defined.items()}


def _enclosing(boxes: list[Box], grid: Grid) -> Box:
    """One box around all, with a voxel of background on each side where the scan has one."""
    return tuple(
        slice(max(min(s.start for s in spans) - 1, 0), min(max(s.stop for s in spans) + 1, size))
        for size, *spans in zip(grid.shape, *boxes, strict=True)
    )


def _axial_slices(box: Box, grid: Grid) -> Iterator[Box]:
    axis = int(np.argmax(abs(grid.affine[2, :3]) / grid.spacing))
    for index in range(box[axis].start, box[axis].stop):
        yield (*box[:axis], slice(index, index + 1), *box[axis + 1 :])


def _score(predicted: np.ndarray, true: np.ndarray, box: Box, grid: Grid) -> Scores:
    """Those metrics that are defined for two binary masks, both cropped to `box`."""
    voxel_ml = slice_voxel_ml(grid)[box[0]]
    predicted_ml, true_ml, shared_ml = (
        float(voxel_ml @ [np.count_nonzero(plane) for plane in mask]) for mask in (predicted, true, predicted & true)
    )
    if not predicted_ml and not true_ml:
        return {}
    scores: Scores = {
        "dice": 2 * shared_ml / (predicted_ml + true_ml),
        "jaccard": shared_ml / (predicted_ml + true_ml - shared_ml),
        "ravd_percent": 100 * abs(predicted_ml / true_ml - 1) if true_ml else None,
    }
    if np.array_equal(predicted, true):  # even if they fill the scan, and so have no surface
        return scores | dict.fromkeys(DISTANCES, 0.0)
    one, other = _surface(predicted), _surface(true)
    if one.any() and other.any():
        # Voxels on both surfaces are at distance zero: they count, but need no search.
        distances = np.concatenate([_nearest(one & ~other, other, box, grid), _nearest(other & ~one, one, box, grid)])
        count = np.count_nonzero(one) + np.count_nonzero(other)
        scores["assd_mm"] = float(distances.sum() / count)
        scores["mssd_mm"] = float(distances.max(initial=0))
        scores["rmsd_mm"] = float(np.sqrt(distances @ distances / count))
    return scores


def _surface(mask: np.ndarray) -> np.ndarray:
    """Voxels that share a face with background. What lies beyond the array's edge is unknown, not background."""
    interior = mask.copy()
    for axis in range(mask.ndim):
        inner, neighbours = np.moveaxis(interior, axis, 0), np.moveaxis(mask, axis, 0)
        inner[1:] &= neighbours[:-1]
        inner[:-1] &= neighbours[1:]
    return np.logical_xor(mask, interior, out=interior)


def _nearest(sources: np.ndarray, targets: np.ndarray, box: Box, grid: Grid) -> np.ndarray:
    """The millimetres from each source voxel to the nearest target voxel."""
    tree = KDTree(patient_points(targets, box, grid), leafsize=32, balanced_tree=False, compact_nodes=False)
    return tree.query(patient_points(sources, box, grid))[0]
