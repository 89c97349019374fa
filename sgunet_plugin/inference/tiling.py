"""Running a network over an image of any size in bounded memory, blending tiles as nnU-Net does."""

import itertools
import math
from collections.abc import Callable
from threading import Lock
from typing import NamedTuple

import numpy as np

from sgunet_plugin.errors import InputError
from sgunet_plugin.inference.spec import ModelSpec
from sgunet_plugin.threads import for_each

Network = Callable[[np.ndarray], np.ndarray]
GAUSSIAN_SIGMA = 1 / 8  # of a tile's side


class _Window(NamedTuple):
    """One tile along one axis."""

    source: slice
    padding: tuple[int, int]
    target: slice
    crop: slice
    weights: np.ndarray


def predict_margins(image: np.ndarray, spec: ModelSpec, network: Network, threads: int = 1) -> np.ndarray:
    """Each label's logit minus the background's, as (labels, *space), `spec.tiling.stride` times coarser."""
    tiling = spec.tiling
    axes = list(map(_windows, image.shape[1:], tiling.size, tiling.step, tiling.divisor, tiling.stride))
    margins = np.zeros((len(spec.labels), *(windows[-1].target.stop for windows in axes)), np.float32)
    lock = Lock()

    def add(tile: tuple[_Window, ...]) -> None:
        sources, paddings, targets, crops, weights = zip(*tile, strict=True)
        block = image[(slice(None), *sources)]
        if spec.nnunet is None and any(paddings[0]):
            # The body goes on beyond a thin slab. Air there would look like its end, where organs are not.
            block = np.pad(block, [(0, 0), paddings[0], (0, 0), (0, 0)], "edge")
            paddings = ((0, 0), *paddings[1:])
        logits = network(np.pad(block, [(0, 0), *paddings])[None])[0]
        if len(logits) != len(margins) + 1 or not np.isfinite(logits.sum()):
            raise InputError("the model's scores are not finite or do not fit its labels; export it again")
        part = logits[(slice(1, None), *crops)] - logits[(slice(1), *crops)]
        for axis, axis_weights in enumerate(weights):
            if len(axes[axis]) > 1:
                part *= axis_weights.reshape(-1, *[1] * (2 - axis))
        with lock:
            margins[(slice(None), *targets)] += part

    for_each(add, itertools.product(*axes), threads)
    return margins


def _windows(length: int, size: int, step: float, divisor: int, stride: int) -> list[_Window]:
    scores = math.ceil(length / stride)
    size = min(size, math.ceil(length / divisor) * divisor)
    if length <= size:
        before = (size - length) // 2 // stride
        padding = (before * stride, size - length - before * stride)
        return [_Window(slice(0, length), padding, slice(0, scores), slice(before, before + scores), np.ones(1))]
    side = size // stride
    count = math.ceil((scores - side) * stride / step) + 1
    starts = np.linspace(0, scores - side, count).round().astype(int).tolist()
    gaussian = np.exp(-0.5 * ((np.arange(side) - side // 2) / (side * GAUSSIAN_SIGMA)) ** 2).astype(np.float32)
    total = np.zeros(scores, np.float32)
    for start in starts:
        total[start : start + side] += gaussian
    return [
        _Window(
            source=slice(start * stride, start * stride + size),
            padding=(0, max(0, start * stride + size - length)),
            target=slice(start, start + side),
            crop=slice(None),
            weights=gaussian / total[start : start + side],
        )
        for start in starts
    ]
