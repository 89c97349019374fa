"""Training nnU-Net's ultralight network on a CPU in less memory than the dense one takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sgunet_plugin.nn.slices import channels_last


def train_by_sample(network: Any) -> None:
    """Instance normalisation keeps a batch's samples apart, so they can run in turn, to the same gradients."""
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in network.modules()):
        return
    network.forward = partial(_by_sample, network, network.forward)
    for layer in network.modules():
        if isinstance(layer, nn.InstanceNorm2d | nn.InstanceNorm3d) and not layer.track_running_stats:
            layer.forward = partial(_normalise, layer, layer.forward)  # type: ignore[method-assign]
        elif type(layer) in (nn.Conv2d, nn.Conv3d) and layer.groups == 1 and layer.padding_mode == "zeros":
            layer.forward = partial(_convolve, layer, layer.forward)


def _by_sample(network: nn.Module, forward: Callable[[Tensor], Any], batch: Tensor) -> Any:
    """The first half keeps nothing, and runs again once the backward pass has freed what the second half kept."""
    if not network.training:
        return forward(batch)
    outputs = [
        checkpoint(forward, sample, use_reentrant=False) if index < len(batch) // 2 else forward(sample)
        for index, sample in enumerate(batch.split(1))
    ]
    return _joined(outputs) if isinstance(outputs[0], Tensor) else [*map(_joined, zip(*outputs, strict=True))]


def _joined(samples: Any) -> Tensor:
    return torch.cat(samples).contiguous()


def _normalise(layer: Any, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """On one sample it is batch normalisation, which needs no copy out of the layout that our convolutions use."""
    if not layer.training or len(x) > 1:
        return forward(x)
    return F.batch_norm(channels_last(x), None, None, layer.weight, layer.bias, training=True, eps=layer.eps)


def _convolve(layer: Any, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """On one sample, torch's own choice of kernel would leave that layout."""
    if not layer.training or len(x) > 1:
        return forward(x)
    if {*layer.kernel_size, *layer.stride} == {1} and not any(layer.padding):
        return F.linear(x.movedim(1, -1), layer.weight.flatten(1), layer.bias).movedim(-1, 1)
    return layer._conv_forward(channels_last(x), channels_last(layer.weight), layer.bias)
