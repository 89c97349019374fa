"""From a network's scores to a mask on the scan's own grid."""

import math
from collections.abc import Sequence
from itertools import starmap

import cc3d
import numpy as np

from sgunet_plugin.imaging.resampling import Box, bounding_box, resample, slabs, span
from sgunet_plugin.inference.placement import Placement
from sgunet_plugin.inference.preprocessing import preprocessing_of
from sgunet_plugin.inference.scores import Scores
from sgunet_plugin.inference.spec import Label, ModelSpec
from sgunet_plugin.threads import for_each

DROPPED_MARGIN = -4.0
#: Pieces that the scan's edge cuts may join outside it, so they need only this fraction of a label's `min_share`.
CUT_PIECE_ALLOWANCE = 0.2
#: Only voxels that beat the background by this much, odds of 7 to 1, count toward a label's `min_ml` and `min_sure`.
SURE_MARGIN = 2.0


def postprocess(margins: np.ndarray, placement: Placement, spec: ModelSpec) -> tuple[Scores, frozenset[int]]:
    """The scores after each label's rule, and the labels of which it left nothing. It changes `margins`."""
    margins, weights = placement.to_scan(margins[: len(spec.labels)], spec.tiling.stride)
    for margin, label in zip(margins, spec.labels, strict=True):
        if label.bias:
            margin += label.bias
    dropped = drop_pieces(margins, spec.labels, placement.voxel_ml * math.prod(spec.tiling.stride))
    return Scores(margins, weights, preprocessing_of(spec).labels_overlap), dropped


def label_voxels(scores: Scores, spec: ModelSpec, threads: int) -> np.ndarray:
    mask = paint(scores.margins, scores.weights, list(spec.names), threads, scores.overlap)
    for values in spec.nnunet.keep_largest if spec.nnunet else ():
        _keep_largest(mask, values)
    return mask


def _keep_largest(mask: np.ndarray, values: Sequence[int]) -> None:
    """As nnU-Net does it: by voxels on the scan's own grid, and with nothing to take a dropped piece's place."""
    inside = np.isin(mask, values, kind="sort")
    box = bounding_box(inside)
    if inside[box].size:
        pieces = cc3d.connected_components(np.ascontiguousarray(inside[box]))
        sizes = np.bincount(pieces[inside[box]])
        mask[box][inside[box] & (sizes < sizes.max())[pieces]] = 0


def drop_pieces(margins: np.ndarray, labels: Sequence[Label], voxel_ml: float) -> frozenset[int]:
    """Lower the margins of the pieces that each label's rule rejects, so that the runner-up takes them.

    Returns the values of the labels that lost all that they had.
    """
    ruled = [index for index, label in enumerate(labels) if label.min_share or label.min_ml]
    boxes = {index: bounding_box(margins[index] > 0) for index in ruled}
    best, emptied = margins.max(axis=0) if ruled else margins[0], set()
    judged = {index: np.zeros(0, bool) for index, box in boxes.items() if box[0].stop}
    # A runner-up can gain a stray piece of its own, hence the repeats.
    for _ in ruled:
        dropped = False
        for index, box in ((index, boxes[index]) for index in judged):
            own = margins[index][box]
            winning = (own > 0) & (own >= best[box])
            if np.array_equal(winning, judged[index]):
                continue
            rejected = _rejected(own, winning, _edges(box, margins.shape[1:]), labels[index], voxel_ml)
            judged[index] = winning
            if rejected.any():
                own[rejected], dropped = DROPPED_MARGIN, True
                best[box][rejected] = margins[(slice(None), *box)][:, rejected].max(axis=0)
                emptied |= {labels[index].value} if np.array_equal(rejected, winning) else set()
        if not dropped:
            break
    return frozenset(emptied)


def _edges(box: Box, shape: Sequence[int]) -> list[tuple[int, int]]:
    """The (axis, index) of each face of `box` that lies on the scan's edge."""
    starts = [(axis, 0) for axis, side in enumerate(box) if side.start == 0]
    return starts + [(axis, -1) for axis, side in enumerate(box) if side.stop == shape[axis]]


def _rejected(
    margin: np.ndarray, winning: np.ndarray, edges: Sequence[tuple[int, int]], label: Label, voxel_ml: float
) -> np.ndarray:
    pieces = cc3d.connected_components(np.ascontiguousarray(winning))
    # Summed margins, not voxels, so that a large piece that barely wins does not displace a small, certain one.
    evidence = np.bincount(pieces[winning], margin[winning], minlength=1)
    main = evidence.argmax()
    cut = np.zeros(len(evidence), bool)
    for axis, index in edges:
        cut[pieces.take(index, axis)] = True
    keep = evidence >= evidence[main] * label.min_share * np.where(cut & cut[main], CUT_PIECE_ALLOWANCE, 1)
    sure_ml = np.count_nonzero((pieces == main) & (margin > SURE_MARGIN)) * voxel_ml
    if sure_ml < label.min_ml and not (cut[main] and sure_ml):
        keep[:] = False
    keep[0] = True
    return ~keep[pieces]


def paint(
    margins: np.ndarray, weights: Sequence[np.ndarray], values: Sequence[int], threads: int = 1, last_wins: bool = False
) -> np.ndarray:
    """Resample the margins and take the best (or last) positive one, but only around where each label can win."""
    mask = np.zeros([len(matrix) for matrix in weights], np.min_scalar_type(max(values)))
    reaches = [
        [span(matrix[:, side].any(axis=1)) for matrix, side in zip(weights, bounding_box(margin > 0), strict=True)]
        for margin in margins
    ]

    def fill(slab: slice) -> None:
        boxes = {
            index: (slice(max(slices.start, slab.start), min(slices.stop, slab.stop)), *plane)
            for index, (slices, *plane) in enumerate(reaches)
        }
        boxes = {index: box for index, box in boxes.items() if all(side.start < side.stop for side in box)}
        if not boxes:
            return
        ends = np.array([[(side.start, side.stop) for side in box] for box in boxes.values()])
        corner = ends.min(axis=(0, 2))
        best = np.zeros(ends.max(axis=(0, 2)) - corner, np.float32)
        for (index, box), own_ends in zip(boxes.items(), ends - corner[:, None], strict=True):
            source = tuple(span(matrix[side].any(axis=0)) for matrix, side in zip(weights, box, strict=True))
            fine = resample(margins[index][source], [w[to, of] for w, to, of in zip(weights, box, source, strict=True)])
            so_far = best[tuple(starmap(slice, own_ends))]
            np.copyto(mask[box], values[index], where=fine > so_far, casting="unsafe")
            if not last_wins:
                np.maximum(so_far, fine, out=so_far)

    for_each(fill, slabs(len(mask), mask[0].size), threads)
    return mask
