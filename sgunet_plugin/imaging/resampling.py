"""Resampling along the axes of a grid, as one matrix product per axis.

A matrix holds flips, uneven gaps and anti-aliasing alike, and any block of the result can be made on its own.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sgunet_plugin.threads import for_each

#: The matrices are banded, so multiplying this many rows at a time skips nearly all their zeros.
BAND_ROWS = 32
#: Slabs this large stay in the processor's cache.
SLAB_VOXELS = 2_000_000

Box = tuple[slice, ...]


def linear_weights(positions: np.ndarray, length: int, smooth: bool = False) -> np.ndarray:
    """The matrix that samples `length` values at fractional indices. With `smooth`, reducing also averages."""
    positions = np.clip(positions, 0, length - 1)
    width = np.maximum(1, np.abs(np.gradient(positions))) if smooth and len(positions) > 1 else np.ones(len(positions))
    reach = int(np.ceil(width.max()))
    columns = np.floor(positions).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
    taps = np.maximum(0, 1 - np.abs(columns - positions[:, None]) / width[:, None])
    return banded(taps, columns, length)


def banded(taps: np.ndarray, columns: np.ndarray, length: int) -> np.ndarray:
    """The matrix whose rows hold `taps`, summing to one, in `columns`. Those beyond an end fall on it."""
    weights = np.zeros((len(taps), length), np.float32)
    places = np.arange(len(taps))[:, None], np.clip(columns, 0, length - 1)
    np.add.at(weights, places, taps / taps.sum(1, keepdims=True))
    return weights


def span(flags: np.ndarray | np.bool_) -> slice:
    """From the first true value to the last."""
    found = np.flatnonzero(flags)
    return slice(found[0], found[-1] + 1) if len(found) else slice(0, 0)


def bounding_box(mask: np.ndarray) -> Box:
    slices = span(mask.any(axis=(1, 2)))
    plane = np.asarray(mask[slices].any(axis=0))
    return slices, span(plane.any(axis=1)), span(plane.any(axis=0))


def slabs(slices: int, voxels_per_slice: float) -> Iterator[slice]:
    step = max(1, int(SLAB_VOXELS / voxels_per_slice))
    return (slice(start, min(start + step, slices)) for start in range(0, slices, step))


def resample(block: np.ndarray, weights: Sequence[np.ndarray]) -> np.ndarray:
    """Apply one (new length, old length) matrix per axis, the most reducing first."""
    for axis in sorted(range(3), key=lambda axis: weights[axis].shape[0] / weights[axis].shape[1]):
        block = _along(block, weights[axis], axis)
    return block


def resample_in_slabs(
    read: Callable[[slice], np.ndarray], weights: Sequence[np.ndarray], out: np.ndarray, threads: int
) -> None:
    """Fill `out` from a volume that `read` converts a few slices at a time, so that it never exists as floats."""

    def fill(slab: slice) -> None:
        source = span(weights[0][slab].any(axis=0))
        out[slab] = resample(read(source), [weights[0][slab, source], *weights[1:]])

    source_voxels = np.prod([matrix.shape[1] for matrix in weights], dtype=float)
    for_each(fill, slabs(len(out), max(source_voxels, out.size) / len(out)), threads)


def _along(block: np.ndarray, weights: np.ndarray, axis: int) -> np.ndarray:
    shape = [*block.shape[:axis], len(weights), *block.shape[axis + 1 :]]
    out = np.empty(shape, np.float32)
    before = int(np.prod(block.shape[:axis]))
    source, target = block.reshape(before, block.shape[axis], -1), out.reshape(before, len(weights), -1)
    for start in range(0, len(weights), BAND_ROWS):
        rows = slice(start, start + BAND_ROWS)
        columns = span(weights[rows].any(axis=0))
        if axis == 2:
            np.matmul(source[:, columns, 0], weights[rows, columns].T, out=target[:, rows, 0])
        else:
            np.matmul(weights[rows, columns], source[:, columns], out=target[:, rows])
    return out
