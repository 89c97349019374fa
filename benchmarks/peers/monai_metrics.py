"""MONAI's Dice, ASSD and MSSD for each organ: `monai_metrics.py PREDICTION REFERENCE`."""

import sys
from collections.abc import Iterable, Sequence

import nibabel
import numpy as np
import torch
from monai.metrics import compute_average_surface_distance, compute_dice, compute_hausdorff_distance


def score(masks: Sequence[np.ndarray], labels: Iterable[int], spacing: Sequence[float]) -> list[list[float]]:
    pairs = ([torch.from_numpy(mask == value)[None, None] for mask in masks] for value in labels)
    return [
        [
            compute_dice(*pair).item(),
            compute_average_surface_distance(*pair, True, symmetric=True, spacing=spacing).item(),
            compute_hausdorff_distance(*pair, True, spacing=spacing).item(),
        ]
        for pair in pairs
    ]


if __name__ == "__main__":
    images = [nibabel.load(path) for path in sys.argv[1:]]
    masks = [np.asarray(image.dataobj).T for image in images]
    print(score(masks, range(1, masks[1].max() + 1), [float(mm) for mm in images[0].header.get_zooms()[::-1]]))
