"""A network's scores after postprocessing, from which probabilities are made on demand."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgunet_plugin.imaging.resampling import resample, slabs, span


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
        slices, rows, columns = self.weights
        rivals, own = (self.margins[index : index + 1], 0) if self.overlap else (self.margins, index)
        out = np.zeros([len(matrix) for matrix in self.weights], np.float32)
        for slab in slabs(len(out), out[0].size * len(rivals)):
            source = span(slices[slab].any(axis=0))
            if source.stop:
                fine = np.stack([resample(margin[source], [slices[slab, source], rows, columns]) for margin in rivals])
                top = fine.max(axis=0, initial=0)
                odds = np.exp(fine - top)
                out[slab] = odds[own] / (odds.sum(axis=0) + np.exp(-top))
        for axis, matrix in enumerate(self.weights):  # what preprocessing cropped away is background
            out.swapaxes(0, axis)[~matrix.any(axis=1)] = 0
        return out
