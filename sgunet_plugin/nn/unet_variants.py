"""The three backbones of the paper's Table X that MONAI lacks, from its blocks and one shared skeleton."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from monai.networks.blocks import ChannelSELayer, Convolution, ResidualUnit, SimpleASPP
from monai.networks.layers import Conv, Norm, Pool
from monai.networks.nets.attentionunet import AttentionBlock
from torch import Tensor, nn

BATCH_RELU: dict[str, Any] = {"norm": "batch", "act": "relu"}


def doubling(first: int, stages: int = 5) -> list[int]:
    return [first << stage for stage in range(stages)]


class _UNet(nn.Module):
    """Encoder stages from the finest down. Each `merge` takes the stage below and a skip, from the finest down too."""

    def __init__(self, encoder: Iterable[nn.Module], merges: Iterable[nn.Module], head: nn.Module) -> None:
        super().__init__()
        self.encoder, self.merges, self.head = nn.ModuleList(encoder), nn.ModuleList(merges), head

    def forward(self, x: Tensor) -> Tensor:
        skips = [x := stage(x) for stage in self.encoder]
        for stage in reversed(range(len(self.merges))):
            x = self.merges[stage](x, skips[stage])
        return self.head(x)


class _Merge(nn.Module):
    def __init__(self, up: nn.Module, block: nn.Module, gate: nn.Module | None = None) -> None:
        super().__init__()
        self.up, self.block, self.gate = up, block, gate

    def forward(self, below: Tensor, skip: Tensor) -> Tensor:
        up = self.up(below)
        return self.block(torch.cat([up if self.gate is None else self.gate(skip, up), skip], dim=1))


def r2unet(dims: int, in_channels: int, out_channels: int, width: int = 64) -> nn.Module:
    """Alom et al., 2018: a U-Net of recurrent residual blocks."""
    widths = doubling(width)
    lower = [nn.Sequential(Pool["max", dims](2), _RecurrentResidual(dims, m, n)) for m, n in pairwise(widths)]
    merges = [
        _Merge(
            nn.Sequential(nn.Upsample(scale_factor=2.0), Convolution(dims, below, n, **BATCH_RELU)),
            _RecurrentResidual(dims, 2 * n, n),
        )
        for n, below in pairwise(widths)
    ]
    top = _RecurrentResidual(dims, in_channels, width)
    return _UNet([top, *lower], merges, Conv["conv", dims](width, out_channels, 1))


def resunet_plus_plus(dims: int, in_channels: int, out_channels: int, width: int = 32) -> nn.Module:
    """Jha et al., 2019: squeeze-and-excitation going down, attention going up, and atrous pyramids at both ends."""
    widths = doubling(width, 4)
    lower = [nn.Sequential(ChannelSELayer(dims, m), _residual(dims, m, n, 2)) for m, n in pairwise(widths)]
    lower[-1].append(_pyramid(dims, widths[-1], 2 * widths[-1]))
    merges = [
        _Merge(nn.Upsample(scale_factor=2.0), _residual(dims, 5 * n, 2 * n), AttentionBlock(dims, 4 * n, n, 4 * n))
        for n in widths[:-1]
    ]
    head = nn.Sequential(_pyramid(dims, 2 * width, width), Conv["conv", dims](width, out_channels, 1))
    return _UNet([_residual(dims, in_channels, width), *lower], merges, head)


def non_local_unet(dims: int, in_channels: int, out_channels: int, width: int = 64) -> nn.Module:
    """Wang et al., 2020: a residual U-Net in which every position of the lowest stage attends to every other."""
    widths = doubling(width, 4)
    lower: list[nn.Module] = [_residual(dims, m, n, 2) for m, n in pairwise(widths)]
    lower[-1] = nn.Sequential(lower[-1], _GlobalAggregation(widths[-1]))
    merges = [_Merge(Conv["convtrans", dims](m, n, 2, 2), _residual(dims, 2 * n, n)) for n, m in pairwise(widths)]
    return _UNet([_residual(dims, in_channels, width), *lower], merges, Conv["conv", dims](width, out_channels, 1))


def _residual(dims: int, in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    return ResidualUnit(dims, in_channels, out_channels, stride, **BATCH_RELU)


def _pyramid(dims: int, in_channels: int, out_channels: int) -> nn.Module:
    return SimpleASPP(dims, in_channels, out_channels // 4, dilations=(1, 6, 12, 18))


class _RecurrentResidual(nn.Module):
    """Two convolutions, each applied three times. Every pass has its own statistics, since they differ."""

    def __init__(self, dims: int, in_channels: int, width: int) -> None:
        super().__init__()
        self.project = Conv["conv", dims](in_channels, width, 1)
        self.convs = nn.ModuleList(Conv["conv", dims](width, width, 3, padding=1, bias=False) for _ in range(2))
        self.norms = nn.ModuleList(Norm["batch", dims](width) for _ in range(6))

    def forward(self, x: Tensor) -> Tensor:
        out = x = self.project(x)
        for step, norm in enumerate(self.norms):
            if step % 3 == 0:
                given = out
            out = F.relu(norm(self.convs[step // 3](given + out if step % 3 else given)))
        return x + out


class _GlobalAggregation(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.queries_keys_values, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.queries_keys_values(x.flatten(2).transpose(1, 2)[:, None]).chunk(3, dim=3)
        gathered = F.scaled_dot_product_attention(queries, keys, values)[:, 0]
        return x + self.mix(gathered).transpose(1, 2).reshape(x.shape)
