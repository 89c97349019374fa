"""The ultralight convolution, in 2D and 3D."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgunet_plugin.nn.slices import across_slices, to_slices, to_volumes

#: Squeezing fewer channels than this saves no time, since vector units work on sixteen at once.
NARROWEST_SQUEEZE = 64


def squeezed_width(channels: int, delta: float) -> int:
    return max(1, round(delta * channels))


def make_squeeze(channels: int, delta: float | None) -> tuple[nn.Module, int]:
    """The 1×1 convolution to `delta` times the channels, and how many that is."""
    if delta is None:
        return nn.Identity(), channels
    width = squeezed_width(channels, delta)
    return nn.Conv2d(channels, width, 1, bias=False), width


class UltralightConv(nn.Module):
    """A 1×1 squeeze to `delta` times the input channels, a depthwise 1-D kernel per axis, and a pointwise mix.

    The length of `kernel_size` says whether it is 2D or 3D. `delta=None` leaves out the squeeze.
    `padding` defaults to keeping the size. Normalisation and activation are the caller's.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sequence[int] = (3, 3),
        *,
        delta: float | None = 0.25,
        stride: Sequence[int] | None = None,
        dilation: Sequence[int] | None = None,
        padding: Sequence[int] | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__()
        if len(kernel_size) not in (2, 3):
            raise ValueError(f"kernel_size must have two or three axes, not {tuple(kernel_size)}")
        if delta is not None and not 0 < delta <= 1:
            raise ValueError(f"delta must be in (0, 1], not {delta}")
        ones = (1,) * len(kernel_size)
        self.kernel_size = tuple(kernel_size)
        self.stride = tuple(stride or ones)
        self.dilation = tuple(dilation or ones)
        self.padding = tuple(padding or (d * (k // 2) for d, k in zip(self.dilation, kernel_size, strict=True)))
        self.squeeze, self.width = make_squeeze(in_channels, delta)
        self.taps = nn.ParameterList(_initial_taps(self.width, length) for length in kernel_size)
        self.pointwise = nn.Conv2d(self.width, out_channels, 1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if len(self.kernel_size) == 2:
            return self.on_slices(x, x.shape[0])
        return to_volumes(self.on_slices(to_slices(x), x.shape[0]), x.shape[0])

    def on_slices(self, slices: Tensor, batch: int) -> Tensor:
        """The same convolution on `batch` volumes that are already a stack of slices."""
        # k×1 then 1×k equals one pass of their outer product, which reads memory half as often.
        kernel = self.taps[-2][:, None, :, None] * self.taps[-1][:, None, None, :]
        slices = _depthwise(self.squeeze(slices), kernel, self.stride[-2:], self.padding[-2:], self.dilation[-2:])
        if len(self.kernel_size) == 3 and (self.kernel_size[0], self.stride[0], self.padding[0]) != (1, 1, 0):
            slices = across_slices(self._depth_filter, slices, batch)
            if self.width == 1:  # reshaping forgets a single channel's layout, and every later layer would follow
                slices = slices.clone(memory_format=torch.channels_last)
        return self.pointwise(slices)

    def _depth_filter(self, pictures: Tensor) -> Tensor:
        kernel = self.taps[0][:, None, :, None]
        return _depthwise(pictures, kernel, (self.stride[0], 1), (self.padding[0], 0), (self.dilation[0], 1))


def _depthwise(
    x: Tensor, kernel: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    channels = int(kernel.shape[0])
    if max(dilation) > 1 and x.is_cpu and torch.is_autocast_enabled("cpu"):
        # With dilation, oneDNN's bfloat16 kernel gives wrong weight gradients, or crashes.
        with torch.autocast("cpu", enabled=False):
            return F.conv2d(x.float(), kernel, None, stride, padding, dilation, channels)
    return F.conv2d(x, kernel, None, stride, padding, dilation, channels)


def _initial_taps(channels: int, length: int) -> nn.Parameter:
    """Near the identity, because a product of zero-mean factors learns slowly. One tap has nothing to learn."""
    if length == 1:
        return nn.Parameter(torch.ones(channels, 1), requires_grad=False)
    taps = torch.randn(channels, length) * 0.7 / length**0.5
    taps[:, length // 2] += 0.7
    return nn.Parameter(taps)
