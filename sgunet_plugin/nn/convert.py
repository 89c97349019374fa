"""Swapping ultralight convolutions into any torch network."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sgunet_plugin.nn.slices import channels_last
from sgunet_plugin.nn.ultralight import NARROWEST_SQUEEZE, UltralightConv, squeezed_width

#: A depthwise step has one filter per input channel. With fewer than this, it could not tell edges apart.
FEWEST_CHANNELS = 8
#: Each factor keeps its input for the gradient, where a dense convolution keeps one. Above this many values they are
#: computed again instead, so that a patch that was planned to fill the memory still fits.
RECOMPUTED_ABOVE = 2**23
_CONVERTIBLE = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class Conversion:
    """What `to_ultralight` did: the names of the convolutions that it replaced, and why it left each of the others."""

    replaced: list[str]
    left: dict[str, str]
    parameters_before: int
    parameters_after: int

    def __str__(self) -> str:
        reasons = ", ".join(f"{count} {reason}" for reason, count in Counter(self.left.values()).items())
        return (
            f"{self.parameters_before:,} parameters before the swap, {self.parameters_after:,} after; "
            f"{len(self.replaced)} convolutions replaced, {len(self.left)} left" + (f" ({reasons})" if reasons else "")
        )


def to_ultralight(network: nn.Module, delta: float = 0.25) -> Conversion:
    """Replace a network's 2D and 3D convolutions in place, with new weights. Do it before making the optimiser.

    Transposed convolutions become linear upsampling and an ultralight convolution. As in the paper's first block,
    inputs with few channels are not thinned by `delta`.
    """
    if not 0 < delta <= 1:
        raise ValueError(f"delta must be in (0, 1], not {delta}")
    before = count_parameters(network)
    owners = Counter(id(parameter) for module in network.modules() for parameter in module.parameters(recurse=False))
    replacements: dict[nn.Module, nn.Module] = {}
    replaced, left = [], {}
    for name, conv in network.named_modules():
        if not isinstance(conv, nn.modules.conv._ConvNd):
            continue
        reason = _reason_to_leave(conv, owners) if name else "with no parent module"
        if reason is None:
            replacement = _replacement(conv, delta if conv.in_channels >= NARROWEST_SQUEEZE else None)
            if count_parameters(replacement) < count_parameters(conv):
                replacements[conv] = replacement.to(conv.weight.device, conv.weight.dtype).train(conv.training)
                replaced.append(name)
                continue
        left[name] = reason or "already as small"
    # Every reference is followed, so that a shared convolution stays shared.
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if module in replacements:
            network.set_submodule(name, replacements[module])
    return Conversion(replaced, left, before, count_parameters(network))


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters() if not nn.parameter.is_lazy(parameter))


def _reason_to_leave(conv: Any, owners: Counter[int]) -> str | None:
    if max(conv.kernel_size) == 1:
        return "pointwise"
    if len(conv.kernel_size) == 1:
        return "one-dimensional"
    if type(conv) not in _CONVERTIBLE or conv._forward_hooks or conv._forward_pre_hooks:
        return "customised"  # a subclass, parametrisation or hook, whose behaviour would be lost
    if conv.groups > 1:
        return "grouped"
    if conv.in_channels < FEWEST_CHANNELS:
        return "with too few input channels"
    if not conv.weight.requires_grad:
        return "frozen"
    return "with tied weights" if any(owners[id(parameter)] > 1 for parameter in conv.parameters()) else None


def _replacement(conv: Any, delta: float | None) -> "DropIn":
    layers = _for_transposed(conv, delta) if conv.transposed else _for_plain(conv, delta)
    replacement = DropIn(layers, conv.in_channels, conv.out_channels)
    # Torch's default shrinks the signal at every factor, which would starve a network that has no normalisation.
    for layer in replacement.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return replacement


def _for_plain(conv: Any, delta: float | None) -> list[nn.Module]:
    layers: list[nn.Module] = []
    padding = conv.padding
    if isinstance(padding, str) or conv.padding_mode != "zeros":
        layers.append(_Pad(conv._reversed_padding_repeated_twice, conv.padding_mode))
        padding = (0,) * len(conv.kernel_size)
    geometry = {"stride": conv.stride, "dilation": conv.dilation, "padding": padding}
    shape = (conv.in_channels, conv.out_channels, conv.kernel_size)
    return [*layers, UltralightConv(*shape, delta=delta, bias=conv.bias is not None, **geometry)]


def _for_transposed(conv: Any, delta: float | None) -> list[nn.Module]:
    layers: list[nn.Module] = []
    is_2d, width = len(conv.kernel_size) == 2, conv.in_channels
    if delta is not None:  # squeezing commutes with upsampling, and is far cheaper before it
        width = squeezed_width(width, delta)
        layers.append((nn.Conv2d if is_2d else nn.Conv3d)(conv.in_channels, width, 1, bias=False))
    layers.append(nn.Upsample(scale_factor=tuple(map(float, conv.stride)), mode="bilinear" if is_2d else "trilinear"))
    axes = zip(conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.output_padding, strict=True)
    surplus = [d * (k - 1) + 1 + extra - 2 * p - s for k, s, p, d, extra in axes]
    if any(surplus):
        layers.append(_Pad([side for n in reversed(surplus) for side in (n // 2, n - n // 2)], "zeros"))
    kernel = [3 if max(k, s) > 1 else 1 for k, s in zip(conv.kernel_size, conv.stride, strict=True)]
    return [*layers, UltralightConv(width, conv.out_channels, kernel, delta=None, bias=conv.bias is not None)]


class DropIn(nn.Module):
    """Stands where a convolution stood. It works channels-last, which is faster, but returns its input's layout."""

    def __init__(self, layers: list[nn.Module], in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.layers, self.in_channels, self.out_channels = nn.Sequential(*layers), in_channels, out_channels

    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.numel() > RECOMPUTED_ABOVE:
            return checkpoint(self._convolve, x, use_reentrant=False, preserve_rng_state=False)
        return self._convolve(x)

    def _convolve(self, x: Tensor) -> Tensor:
        out = self.layers(channels_last(x))
        return out.contiguous() if x.is_contiguous() else out


class _Pad(nn.Module):
    def __init__(self, amounts: list[int], mode: str) -> None:
        super().__init__()
        self.amounts, self.mode = amounts, "constant" if mode == "zeros" else mode

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, self.amounts, self.mode)
