"""The `paper` and `fast` networks. Both take (batch, channels, [depth,] height, width) and return logits."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgunet_plugin.nn.convolutions import SliceConv, make_convolution
from sgunet_plugin.nn.slices import across_slices, channels_last, fold_slices, to_slices, to_volumes, unfold_slices
from sgunet_plugin.nn.ultralight import NARROWEST_SQUEEZE

Strides = Sequence[Sequence[int]]
#: A model file takes the first stage's slices in this many parts, which stay in cache and need a third less memory.
FIRST_STAGE_PARTS = 4


class _SliceNetwork(nn.Module):
    """What both networks share. `strides` has one entry per stage; its length per stage picks 2D or 3D."""

    def __init__(self, strides: Strides, widths: Sequence[int]) -> None:
        super().__init__()
        if not 2 <= len(strides) <= len(widths):
            raise ValueError(f"strides must list 2 to {len(widths)} stages, not {len(strides)}")
        self.strides = [tuple(stride) for stride in strides]
        self.spatial_dims = len(self.strides[0])
        if self.spatial_dims == 3 and self.strides[0][0] != 1:
            raise ValueError(f"the first stage must keep every slice, but its stride is {self.strides[0]}")
        #: Every side of the input must be a multiple of this.
        self.divisor = tuple(math.prod(axis) for axis in zip(*self.strides, strict=True))

    def forward(self, x: Tensor, coarse: bool = False) -> Tensor:
        """Logits on the input's grid or, with `coarse`, on the first stage's, where they are computed."""
        scores = self._scores(x)
        if not coarse:
            scores = _upsample(scores, self.strides[0], x.shape[0])
        return to_volumes(scores, x.shape[0]) if self.spatial_dims == 3 else scores

    def _scores(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class PaperSGUNet(_SliceNetwork):
    """The authors' released network, without the layers that it never calls."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        strides: Strides = ((1, 1), (2, 2), (2, 2), (2, 2), (2, 2)),
        widths: Sequence[int] = (64, 128, 256, 512, 1024),
        delta: float = 0.25,
        dropout: Sequence[float] = (0.1, 0.1, 0.2, 0.2, 0.3),
        convolution: str = "ultralight",
    ) -> None:
        super().__init__(strides, widths)
        widths = widths[: len(strides)]
        kernel = (3,) * self.spatial_dims
        self.encoder = nn.ModuleList(
            _Units([inputs, width, width], kernel, convolution, delta if stage else None)
            for stage, (inputs, width) in enumerate(zip([in_channels, *widths], widths, strict=False))
        )
        self.dropout = nn.ModuleList(nn.Dropout2d(rate) for rate in dropout[: len(strides)])
        self.decoder = nn.ModuleList(
            _Units([below + width, width, width], kernel, convolution, delta)
            for width, below in zip(widths, widths[1:], strict=False)
        )
        self.head = nn.Conv2d(widths[0], out_channels, 1)

    def _scores(self, x: Tensor) -> Tensor:
        batch = x.shape[0]
        x = channels_last(to_slices(x) if self.spatial_dims == 3 else x)
        skips = []
        for units, dropout, stride in zip(self.encoder, self.dropout, self.strides, strict=True):
            x = dropout(units(_pool(x, stride, batch), batch))
            skips.append(x)
        for stage in reversed(range(len(self.decoder))):
            x = torch.cat([_upsample(x, self.strides[stage + 1], batch), skips[stage]], dim=1)
            x = self.decoder[stage](x, batch)
        return self.head(x)


class FastSGUNet(_SliceNetwork):
    """Shaped for latency: a strided stem, residual stages, and a decoder that projects, upsamples and adds.

    With `fold_slices`, a stage that halves the slices joins their channels and later parts them again, where it would
    pool and interpolate. That keeps each slice's detail for thin organs, and costs no change of layout.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        strides: Strides = ((2, 2),) * 5,
        widths: Sequence[int] = (16, 64, 128, 192, 256),
        depths: Sequence[int] = (1, 2, 3, 3, 3),
        delta: float = 0.5,
        convolution: str = "ultralight",
        decoder_depths: Sequence[int] | None = None,
        fold_slices: bool = False,
    ) -> None:
        super().__init__(strides, widths)
        widths = widths[: len(strides)]
        self.folds = [stride[0] if fold_slices and len(stride) == 3 else 1 for stride in self.strides]
        self.poolings = [stride[-2:] if fold_slices else stride for stride in self.strides]
        self._parts = math.gcd(FIRST_STAGE_PARTS, self.divisor[0]) if fold_slices and self.spatial_dims == 3 else 1
        # The first stage is the largest, so it mixes slices only once, in the stem.
        kernels = [(3, 3)] + [(3,) * self.spatial_dims] * (len(widths) - 1)
        stage = partial(
            _Units, convolution=convolution, delta=delta, residual=True, narrowest_squeeze=NARROWEST_SQUEEZE
        )
        self.stem = _dense(in_channels * (3 if self.spatial_dims == 3 else 1), widths[0], self.strides[0][-2:], 1)
        self.encoder = nn.ModuleList(
            stage([inputs * fold] + [width] * depth, kernel)
            for inputs, fold, width, depth, kernel in zip(
                [widths[0], *widths], self.folds, widths, depths, kernels, strict=False
            )
        )
        self.project = nn.ModuleList(
            nn.Conv2d(below, width * fold, 1, bias=False)
            for width, below, fold in zip(widths, widths[1:], self.folds[1:], strict=False)
        )
        self.decoder = nn.ModuleList(
            stage([width] * (1 + depth), kernel)
            for width, depth, kernel in zip(
                widths[:-1], decoder_depths or [min(depth, 2) for depth in depths], kernels, strict=False
            )
        )
        self.head = nn.Conv2d(widths[0], out_channels, 1)

    def _scores(self, x: Tensor) -> Tensor:
        batch = x.shape[0]
        if self.spatial_dims == 3:  # not `with_neighbours`, whose change of layout costs time at full resolution
            padded = F.pad(x, (0, 0, 0, 0, 1, 1))
            x = torch.cat([to_slices(part) for part in (padded[:, :, :-2], x, padded[:, :, 2:])], dim=1)
        parts = self._parts if torch.onnx.is_in_onnx_export() else 1
        skips = [[self.encoder[0](self.stem(channels_last(part)), batch) for part in _split(x, parts)]]
        for stage in range(1, len(self.encoder)):
            x = _joined([_pool(part, self.poolings[stage], batch) for part in skips[-1]])
            skips.append([self.encoder[stage](fold_slices(x, self.folds[stage]), batch)])
        outputs = skips.pop()
        for stage, skip in reversed(list(enumerate(skips))):
            below = _split(unfold_slices(self.project[stage](outputs[0]), self.folds[stage + 1]), len(skip))
            outputs = [
                self.decoder[stage](_upsample(part, self.poolings[stage + 1], batch) + same, batch)
                for part, same in zip(below, skip, strict=True)
            ]
        return _joined([self.head(part) for part in outputs])


def _split(slices: Tensor, parts: int) -> Sequence[Tensor]:
    return slices.chunk(parts) if parts > 1 else [slices]


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if parts[1:] else parts[0]


class _Units(nn.ModuleList):
    """Units from each of `channels` to the next."""

    def __init__(
        self,
        channels: Sequence[int],
        kernel: Sequence[int],
        convolution: str,
        delta: float | None,
        residual: bool = False,
        narrowest_squeeze: int = 1,
    ) -> None:
        super().__init__(
            _Unit(
                make_convolution(convolution, m, n, kernel, delta if m >= narrowest_squeeze else None),
                n,
                residual and m == n,
            )
            for m, n in zip(channels, channels[1:], strict=False)
        )

    def forward(self, slices: Tensor, batch: int) -> Tensor:
        for unit in self:
            slices = unit(slices, batch)
        return slices


class _Unit(nn.Module):
    """A convolution, batch normalisation and ReLU, on a stack of slices."""

    def __init__(self, conv: SliceConv, out_channels: int, residual: bool) -> None:
        super().__init__()
        self.conv, self.norm, self.residual = conv, nn.BatchNorm2d(out_channels), residual

    def forward(self, slices: Tensor, batch: int) -> Tensor:
        out = self.norm(self.conv.on_slices(slices, batch))
        return F.relu(out + slices if self.residual else out, inplace=True)


def _dense(in_channels: int, out_channels: int, stride: Sequence[int], padding: int) -> nn.Sequential:
    rows, columns = stride
    kernel = (rows + 2 * padding, columns + 2 * padding)
    conv = nn.Conv2d(in_channels, out_channels, kernel, (rows, columns), padding, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def _pool(slices: Tensor, stride: Sequence[int], batch: int) -> Tensor:
    if max(stride[-2:]) > 1:
        slices = F.max_pool2d(slices, tuple(stride[-2:]))
    if len(stride) == 3 and stride[0] > 1:
        slices = across_slices(partial(F.max_pool2d, kernel_size=(stride[0], 1)), slices, batch)
    return slices


def _upsample(slices: Tensor, stride: Sequence[int], batch: int) -> Tensor:
    if len(stride) == 3 and stride[0] > 1:
        slices = across_slices(partial(_bilinear, factors=(stride[0], 1)), slices, batch)
    return _bilinear(slices, stride[-2:]) if max(stride[-2:]) > 1 else slices


def _bilinear(pictures: Tensor, factors: Sequence[int]) -> Tensor:
    if torch.onnx.is_in_onnx_export():
        # ONNX Runtime's fast upsampling runs only straight after a convolution, so give it one that does nothing.
        channels = int(pictures.shape[1])
        pictures = F.conv2d(pictures, torch.ones(channels, 1, 1, 1), groups=channels)
    return F.interpolate(pictures, scale_factor=[float(factor) for factor in factors], mode="bilinear")
