"""Volumes as stacks of slices.

On a CPU, torch and ONNX Runtime have fast depthwise kernels only in 2D. So a volume travels as a
(batch * depth, channels, height, width) stack. In channels-last memory, these are views, unless they say otherwise.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def to_slices(volumes: Tensor) -> Tensor:
    return volumes.transpose(1, 2).flatten(0, 1)


def to_volumes(slices: Tensor, batch: int) -> Tensor:
    return slices.reshape(batch, -1, *slices.shape[1:]).transpose(1, 2)


def across_slices(operation: Callable[[Tensor], Tensor], slices: Tensor, batch: int) -> Tensor:
    """Apply a 2D `operation` to pictures whose rows are the slices, so that its first axis is depth."""
    _, channels, height, width = slices.shape
    pictures = slices.reshape(batch, -1, channels, height * width).transpose(1, 2)
    return operation(pictures).transpose(1, 2).reshape(-1, channels, height, width)


def with_neighbours(slices: Tensor, batch: int) -> Tensor:
    """Three times the channels: the slice before, each slice, and the one after. This one copies."""
    padded = F.pad(slices.reshape(batch, -1, *slices.shape[1:]).movedim(2, 4), (0, 0, 0, 0, 0, 0, 1, 1))
    return torch.cat([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], dim=4).flatten(0, 1).movedim(3, 1)


def fold_slices(slices: Tensor, count: int) -> Tensor:
    """Join the channels of every `count` slices. In a model file's layout this is a view; here it copies."""
    if count == 1 or torch.onnx.is_in_onnx_export():
        return slices if count == 1 else slices.reshape(-1, int(slices.shape[1]) * count, *slices.shape[2:])
    return slices.movedim(1, 3).unflatten(0, (-1, count)).movedim(1, 3).flatten(3).movedim(3, 1)


def unfold_slices(slices: Tensor, count: int) -> Tensor:
    if count == 1 or torch.onnx.is_in_onnx_export():
        return slices if count == 1 else slices.reshape(-1, int(slices.shape[1]) // count, *slices.shape[2:])
    return slices.movedim(1, 3).unflatten(3, (count, -1)).movedim(3, 1).flatten(0, 1).movedim(3, 1)


def channels_last(x: Tensor) -> Tensor:
    # Not `contiguous`, which leaves the layout of a single channel undecided.
    return x.to(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)
