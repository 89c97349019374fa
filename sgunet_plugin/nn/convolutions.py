"""The convolutions that the paper compares, each on a stack of slices and written to be as fast there as it can be."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from sgunet_plugin.nn.slices import across_slices, with_neighbours
from sgunet_plugin.nn.ultralight import UltralightConv


class VanillaConv(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, spatial_dims: int) -> None:
        super().__init__()
        self.is_3d = spatial_dims == 3
        self.dense = nn.Conv2d(in_channels * (3 if self.is_3d else 1), out_channels, 3, padding=1, bias=False)

    def on_slices(self, slices: Tensor, batch: int) -> Tensor:
        return self.dense(with_neighbours(slices, batch) if self.is_3d else slices)


class AsymmetricConv(nn.Module):
    """A dense 1-D kernel along each axis in turn."""

    def __init__(self, in_channels: int, out_channels: int, spatial_dims: int) -> None:
        super().__init__()
        self.columns = nn.Conv2d(in_channels, out_channels, (1, 3), padding=(0, 1), bias=False)
        down_the_rows = partial(nn.Conv2d, out_channels, out_channels, (3, 1), padding=(1, 0), bias=False)
        self.rows = down_the_rows()
        self.depth = down_the_rows() if spatial_dims == 3 else None

    def on_slices(self, slices: Tensor, batch: int) -> Tensor:
        slices = self.rows(self.columns(slices))
        return across_slices(self.depth, slices, batch) if self.depth else slices


class SeparableConv(nn.Module):
    """A whole depthwise kernel, then a pointwise mix."""

    def __init__(self, in_channels: int, out_channels: int, spatial_dims: int) -> None:
        super().__init__()
        self.is_3d = spatial_dims == 3
        planes = in_channels * (3 if self.is_3d else 1)
        self.depthwise = nn.Conv2d(planes, planes, 3, padding=1, groups=planes, bias=False)
        self.pointwise = nn.Conv2d(in_channels, out_channels, 1, bias=False)

    def on_slices(self, slices: Tensor, batch: int) -> Tensor:
        if not self.is_3d:
            return self.pointwise(self.depthwise(slices))
        below, level, above = self.depthwise(with_neighbours(slices, batch)).split(self.pointwise.in_channels, dim=1)
        return self.pointwise(below + level + above)


SliceConv = UltralightConv | VanillaConv | AsymmetricConv | SeparableConv
_OTHERS: dict[str, Callable[[int, int, int], SliceConv]] = {
    "vanilla": VanillaConv,
    "asymmetric": AsymmetricConv,
    "separable": SeparableConv,
}
CONVOLUTIONS = ("ultralight", *_OTHERS)


def make_convolution(
    kind: str, in_channels: int, out_channels: int, kernel_size: Sequence[int], delta: float | None
) -> SliceConv:
    """Only the ultralight convolution is thinned by `delta`, or takes a kernel other than 3 a side."""
    if kind not in CONVOLUTIONS:
        raise ValueError(f"convolution must be one of {', '.join(CONVOLUTIONS)}, not {kind!r}")
    if kind == "ultralight":
        return UltralightConv(in_channels, out_channels, kernel_size, delta=delta)
    return _OTHERS[kind](in_channels, out_channels, len(kernel_size))
