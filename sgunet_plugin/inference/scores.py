"""A network's scores after postprocessing, from which probabilities are made on demand."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgunet_plugin.imaging.resampling import bounding_box, resample, slabs, span

#: Below this a probability is under 0.001, and is not worked out.
NEGLIGIBLE_MARGIN = -7.0


@dataclass(frozen=True, eq=False)
class Scores:
    """Coarse (labels, *space) margins over the background, and the matrix for each axis that takes them to the scan.

    Labels that `overlap` each compete with the background alone.
    """

    margins: np.ndarray
    weights: Sequence[np.ndarray]
    overlap: bool = False

    def probabilities(self, index: int) -> np.ndarray:
        """Of one label, at each of the scan's voxels."""
        out = np.zeros([len(matrix) for matrix in self.weights], np.float32)
        near = bounding_box(self.margins[index] > NEGLIGIBLE_MARGIN)
        box = tuple(span(matrix[:, side].any(axis=1)) for matrix, side in zip(self.weights, near, strict=True))
        slices, *plane = (matrix[side] for matrix, side in zip(self.weights, box, strict=True))
        part = out[box]
        for slab in slabs(len(part), part[0].size * len(self.margins)) if part.size else ():
            source = tuple(span(matrix.any(axis=0)) for matrix in (slices[slab], *plane))
            weights = [matrix[:, side] for matrix, side in zip((slices[slab], *plane), source, strict=True)]
            if weights[0].size:
                margins = self.margins[(slice(None), *source)]
                others = margins[:0] if self.overlap else np.delete(margins, index, axis=0)
                rivals = [margins[index], *(margin for margin in others if margin.max() > NEGLIGIBLE_MARGIN)]
                fine = np.stack([resample(margin, weights) for margin in rivals])
                top = fine.max(axis=0, initial=0)
                odds = np.exp(fine - top)
                part[slab] = odds[0] / (odds.sum(axis=0) + np.exp(-top))
        for axis, matrix in enumerate(self.weights):  # what preprocessing cropped away is background
            out.swapaxes(0, axis)[~matrix.any(axis=1)] = 0
        return out


def lead_of(index: int, margins: np.ndarray) -> np.ndarray:
    """How far one label is ahead of the background and of every other."""
    before, after = (rivals.max(axis=0, initial=0) for rivals in (margins[:index], margins[index + 1 :]))
    return margins[index] - np.maximum(before, after)
