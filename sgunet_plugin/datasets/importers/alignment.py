"""Checking from the voxels that a mask with no geometry of its own lies on its scan."""

from itertools import product

import numpy as np

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.volume import Volume

AXES = ("slices", "rows", "columns")
FLIPS = list(product([1, -1], repeat=3))
SAMPLED_SLICES = 24
#: How far apart the voxels on either side of an outline are compared.
REACH_MM = 4
#: Most real masks score above this, and no flipped one came near it.
FITS = 0.35
#: No flipped real mask beat the true one by this much.
CLEARLY_BETTER = 0.1
UNCONFIRMED = "the scan's edges do not confirm the mask's place, so look at an overlay"


def aligned(labels: np.ndarray, scan: Volume, notes: list[str]) -> np.ndarray:
    """The labels as they are, unless the scan's edges show that they are flipped."""
    scores = outline_scores(labels, scan)
    best = int(np.argmax(scores))
    if scores[best] < scores[0] + CLEARLY_BETTER:
        notes += [UNCONFIRMED] * (scores[0] < FITS)
        return labels
    axes = " and ".join(axis for axis, step in zip(AXES, FLIPS[best], strict=True) if step < 0)
    if scores[best] < FITS:
        raise InputError(f"its mask may have its {axes} reversed, but the scan leaves doubt; correct or remove it")
    notes.append(f"reversed the mask's {axes}, since only then does it follow the scan's edges")
    return _flipped(labels, FLIPS[best])


def outline_scores(labels: np.ndarray, scan: Volume) -> list[float]:
    """For each of FLIPS, how much more often than by chance the scan steps one way across a label's outline: 0 to 1."""
    occupied = np.flatnonzero(labels.max(axis=(1, 2)))
    slices = occupied[:: len(occupied) // SAMPLED_SLICES + 1]
    planes = labels[slices]
    pairs = []
    for axis, direction in product((1, 2), (1, -1)):
        step = direction * round(np.clip(REACH_MM / scan.grid.spacing[axis], 1, planes.shape[axis]))
        inside = np.array(np.nonzero((planes > 0) & (np.roll(planes, -step, axis) == 0)))
        outside = inside.copy()
        outside[axis] = (inside[axis] + step) % planes.shape[axis]
        pairs.append((inside, outside))
    inside, outside = np.concatenate(pairs, axis=2)
    owners = planes[tuple(inside)]
    inside[0] = outside[0] = slices[inside[0]]
    chance = 3 * np.sqrt(np.bincount(owners))
    scores = []
    for flip in FLIPS:
        inner, outer = (_flipped(scan.voxels, flip)[tuple(points)] for points in (inside, outside))
        votes = np.bincount(owners, (inner > outer).astype(int) - (inner < outer))
        scores.append(float((abs(votes) - chance).clip(0).sum()) / max(1, len(owners)))
    return scores


def _flipped(voxels: np.ndarray, flip: tuple[int, ...]) -> np.ndarray:
    return voxels[tuple(slice(None, None, step) for step in flip)]
