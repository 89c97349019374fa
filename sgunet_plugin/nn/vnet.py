"""The paper's 3D Ultralight V-Net, and the V-Net that it is compared with."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sgunet_plugin.nn.slices import channels_last
from sgunet_plugin.nn.ultralight import NARROWEST_SQUEEZE, make_squeeze

#: Convolutions in each stage, as in Milletari et al.'s V-Net.
DEPTHS = (1, 2, 3, 3, 3)


class VNet(nn.Module):
    """Five residual stages, with strided and transposed convolutions between them. Sides are multiples of 16."""

    def __init__(self, in_channels: int, out_channels: int, width: int = 16, delta: float | None = 0.25) -> None:
        """`delta=None` gives the original's dense 5×5×5 convolutions."""
        super().__init__()
        widths = [width << stage for stage in range(len(DEPTHS))]
        wider = widths[1:]
        self.stem = _activated(nn.Conv3d(in_channels, width, 3, padding=1, bias=False))
        self.encoder = nn.ModuleList(_Stage(n, depth, delta) for n, depth in zip(widths, DEPTHS, strict=True))
        self.down = nn.ModuleList(_activated(nn.Conv3d(n // 2, n, 2, 2, bias=False)) for n in wider)
        self.up = nn.ModuleList(
            _activated(nn.ConvTranspose3d(min(2 * n, widths[-1]), n // 2, 2, 2, bias=False)) for n in wider
        )
        self.decoder = nn.ModuleList(_Stage(n, depth, delta) for n, depth in zip(wider, DEPTHS, strict=False))
        self.head = nn.Conv3d(wider[0], out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.encoder[0](self.stem(x)), []
        for stage, down in enumerate(self.down, 1):
            skips.append(x)
            x = self.encoder[stage](down(x))
        for stage in reversed(range(len(skips))):
            x = self.decoder[stage](torch.cat([self.up[stage](x), skips[stage]], dim=1))
        return self.head(x)


class _Stage(nn.Sequential):
    def __init__(self, width: int, depth: int, delta: float | None) -> None:
        def conv() -> nn.Module:
            return nn.Conv3d(width, width, 5, padding=2, bias=False) if delta is None else _PlanarConv(width, delta)

        super().__init__(*(nn.Sequential(conv(), nn.BatchNorm3d(width), nn.ReLU(inplace=True)) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class _PlanarConv(nn.Module):
    """A squeeze, depthwise 3×3×1 and 3×1×3 kernels, and a pointwise mix; all as 2D convolutions, which are faster."""

    def __init__(self, channels: int, delta: float) -> None:
        super().__init__()
        self.squeeze, width = make_squeeze(channels, delta if channels >= NARROWEST_SQUEEZE else None)
        self.axial, self.coronal = (nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False) for _ in range(2))
        self.pointwise = nn.Conv2d(width, channels, 1, bias=False)

    def forward(self, volumes: Tensor) -> Tensor:
        volumes = _by_plane(volumes, 2, [self.squeeze, self.axial])
        return _by_plane(volumes, 3, [self.coronal, self.pointwise])


def _by_plane(volumes: Tensor, axis: int, layers: Sequence[nn.Module]) -> Tensor:
    """Apply 2D layers to every plane across `axis`."""
    planes = channels_last(volumes.movedim(axis, 1).flatten(0, 1))
    for layer in layers:
        planes = layer(planes)
    return planes.reshape(volumes.shape[0], -1, *planes.shape[1:]).movedim(1, axis)


def _activated(conv: nn.Conv3d | nn.ConvTranspose3d) -> nn.Sequential:
    return nn.Sequential(conv, nn.BatchNorm3d(conv.out_channels), nn.ReLU(inplace=True))
