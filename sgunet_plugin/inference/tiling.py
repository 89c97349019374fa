"""Running a network over an image of any size in bounded memory, blending tiles as nnU-Net does."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.resampling import span
from sgunet_plugin.inference.preprocessing import preprocessing_of
from sgunet_plugin.inference.spec import ModelSpec, Tiling

Network = Callable[[np.ndarray], np.ndarray]
GAUSSIAN_SIGMA = 1 / 8  # of a tile's side
#: The margin of every label in the air around the body, where the network is not run.
AIR_MARGIN = -8.0
#: Voxels of air kept on each side of the body, so that the network sees its outline.
AIR_BORDER = 2
#: Scores' worth of its own edge that is added to each side of a slice under half as wide as any in training.
NARROW_BORDER = 20


class _Window(NamedTuple):
    """One tile along one axis."""

    source: slice
    padding: tuple[int, int]
    target: slice
    crop: slice
    weights: np.ndarray


def predict_margins(image: np.ndarray, spec: ModelSpec, network: Network) -> np.ndarray:
    """Each label's logit minus the background's, as (labels, *space), `spec.tiling.stride` times coarser."""
    stride = spec.tiling.stride
    narrow = np.multiply(image.shape[2:], spec.spacing[1:]) < spec.narrowest_mm / 2
    if not narrow.any():
        return _margins(image, spec, network)
    # The body goes on beyond a coronal or sagittal slab, as it does beyond an axial one.
    borders = (NARROW_BORDER * narrow).tolist()
    image = np.pad(
        image, [(0, 0), (0, 0), *((n * step,) * 2 for n, step in zip(borders, stride[1:], strict=True))], "edge"
    )
    rows, columns = (slice(n, -n or None) for n in borders)
    return _margins(image, spec, network)[..., rows, columns]


def _margins(image: np.ndarray, spec: ModelSpec, network: Network) -> np.ndarray:
    stride = spec.tiling.stride
    shape = [math.ceil(length / step) for length, step in zip(image.shape[1:], stride, strict=True)]
    margins = np.full((spec.outputs, *shape), AIR_MARGIN, np.float32)
    zero_is_air = preprocessing_of(spec).zero_is_air
    body = _body(image, stride[1:]) if zero_is_air else [slice(0, length) for length in image.shape[2:]]
    coarse = [
        slice(side.start // step, math.ceil(side.stop / step)) for side, step in zip(body, stride[1:], strict=True)
    ]
    _blend_tiles(image[..., body[0], body[1]], spec.tiling, network, margins[..., coarse[0], coarse[1]], zero_is_air)
    return margins


def _body(image: np.ndarray, stride: Sequence[int]) -> list[slice]:
    """The rows and columns outside which every slice is air, starting on a multiple of `stride`."""
    plane = image.max(axis=(0, 1)) > 0
    spans = span(plane.any(axis=1)), span(plane.any(axis=0))
    return [
        slice(max(0, side.start - AIR_BORDER) // step * step, min(length, side.stop + AIR_BORDER))
        for side, step, length in zip(spans, stride, plane.shape, strict=True)
    ]


def _blend_tiles(image: np.ndarray, tiling: Tiling, network: Network, margins: np.ndarray, zero_is_air: bool) -> None:
    axes = list(map(_windows, image.shape[1:], tiling.size, tiling.step, tiling.divisor, tiling.stride))
    margins[:] = 0
    for tile in itertools.product(*axes):
        sources, paddings, targets, crops, weights = zip(*tile, strict=True)
        block = image[(slice(None), *sources)]
        if zero_is_air and any(paddings[0]):
            # The body goes on beyond a thin slab. Air there would look like its end, where organs are not.
            block = np.pad(block, [(0, 0), paddings[0], (0, 0), (0, 0)], "edge")
            paddings = ((0, 0), *paddings[1:])
        block = np.pad(block, [(0, 0), *paddings])
        logits = network(block[None])[0]
        expected = (len(margins) + 1, *np.floor_divide(block.shape[1:], tiling.stride))
        if logits.shape != expected or not np.isfinite(logits.sum()):
            raise InputError("the model's scores are not finite or do not fit its metadata; export it again")
        part = logits[(slice(1, None), *crops)]
        part -= logits[(slice(1), *crops)]
        for axis, axis_weights in enumerate(weights):
            if len(axes[axis]) > 1:
                part *= axis_weights.reshape(-1, *[1] * (2 - axis))
        margins[(slice(None), *targets)] += part
        del logits, part  # they lie in ONNX Runtime's arena, where the next tile would have to grow around them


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
