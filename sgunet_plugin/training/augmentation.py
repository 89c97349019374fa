"""Random patches and random changes to them, as MONAI transforms on (channels, depth, height, width) in 0–1.

They treat a patch as a batch of slices, since torch's 2D kernels are many times faster on a CPU than its 3D ones.
Nothing is mirrored: that would teach left as right.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import RandomizableTransform
from torch import Tensor

from sgunet_plugin.imaging.resampling import linear_weights, resample

Sample = dict[str, Any]
#: The share of a patch that may hang over the scan's edge, so that the network sees padding as tiles have it.
OVERHANG = 0.15


class RandomChange(RandomizableTransform):
    """Replaces a sample's image with `change(image, label)`, with probability `prob`."""

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        self.randomize(None)
        if not self._do_transform:
            return dict(sample)
        return {**sample, "image": self.change(sample["image"], sample["label"])}

    def change(self, image: Tensor, label: Tensor) -> Tensor:
        raise NotImplementedError

    def smooth_field(self, shape: Sequence[int], cells: Sequence[int]) -> Tensor:
        """Standard normal values at `cells` points along each axis, interpolated to `shape`."""
        weights = [linear_weights(np.linspace(0, n - 1, side), n) for side, n in zip(shape, cells, strict=True)]
        return torch.from_numpy(resample(self.R.standard_normal(tuple(cells)).astype(np.float32), weights))


class RandPatchd(RandomChange):
    """Cuts a rotated, scaled, tilted and warped patch from a cached case. A share `foreground` is aimed at a label."""

    def __init__(
        self,
        size: Sequence[int],
        spacing: Sequence[float],
        foreground: float = 0.65,
        degrees: float = 10,
        scale: float = 0.2,
        tilt_degrees: float = 5,
        warp: float = 0.02,
    ) -> None:
        super().__init__()
        self.size, self.spacing, self.foreground = np.array(size), np.array(spacing), foreground
        self.degrees, self.scale, self.tilt_degrees, self.warp = degrees, scale, tilt_degrees, warp

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        shape = np.array(sample["label"].shape[1:])
        centre = self._centre(shape, sample["landmarks"])
        scales = np.exp(self.scale * (self.R.uniform(-0.8, 0.8) + self.R.uniform(-0.4, 0.4, 3)))
        offsets = (np.arange(self.size[0]) - (self.size[0] - 1) / 2) * scales[0]
        # Whole slices, not blends of two, so that the image and its label stay true to each other.
        slices = np.rint(centre[0] + offsets).astype(int)
        points = self._points(offsets, scales[1:]) + torch.tensor(centre[:0:-1].copy(), dtype=torch.float32)
        corners = points[[0, -1]].flatten(0, 2).T.contiguous()
        low = np.clip(corners.amin(1).floor().long().numpy(), 0, shape[:0:-1] - 1)
        high = np.clip(corners.amax(1).ceil().long().numpy() + 1, low + 1, shape[:0:-1])
        grid = torch.addcmul(_pair((1 - 2 * low) / (high - low) - 1), points, _pair(2 / (high - low)))
        region = (slice(None), slices.clip(0, shape[0] - 1), slice(low[1], high[1]), slice(low[0], high[0]))

        def cut(array: np.ndarray, mode: str) -> Tensor:
            block = torch.from_numpy(np.asarray(array[region])).transpose(0, 1).float()
            return F.grid_sample(block, grid, mode, align_corners=False).transpose(0, 1)

        return {"image": cut(sample["image"], "bilinear"), "label": cut(sample["label"], "nearest").to(torch.uint8)}

    def _centre(self, shape: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
        centre = self.R.uniform(0, shape) - 0.5
        if len(landmarks) and self.R.rand() < self.foreground:
            centre = landmarks[self.R.randint(len(landmarks))] + self.R.uniform(-0.35, 0.35, 3) * self.size
        slack = np.maximum(shape - self.size, 0) / 2 + self.R.uniform(0, OVERHANG, 3) * self.size
        return np.clip(centre, (shape - 1) / 2 - slack, (shape - 1) / 2 + slack)

    def _points(self, offsets: np.ndarray, scales: np.ndarray) -> Tensor:
        """For each voxel of the patch, its (column, row) in the case, from the centre."""
        angle = math.radians(self.degrees) * self.R.standard_normal()
        rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        pixel, (height, width) = self.spacing[:0:-1], self.size[1:].tolist()
        matrix = rotation * pixel * scales / pixel[:, None] * [width / 2, height / 2]
        theta = torch.tensor(np.c_[matrix, np.zeros(2)][None], dtype=torch.float32)
        plane = F.affine_grid(theta, [1, 1, height, width], align_corners=False)
        plane += self.warp * min(height, width) * self.smooth_field((height, width, 2), (5, 5, 2))
        slope = np.tan(np.radians(self.tilt_degrees) * self.R.standard_normal(2)) * self.spacing[0] / pixel
        return plane + torch.tensor(offsets[:, None] * slope, dtype=torch.float32)[:, None, None]


def _pair(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


class RandResolutiond(RandomChange):
    """Coarser voxels: thick slices along one axis, up to `thickest_mm`, or up to twice the size within the plane."""

    def __init__(self, prob: float, spacing: Sequence[float], thickest_mm: float | None = None) -> None:
        super().__init__(prob)
        self.spacing = np.array(spacing)
        self.thickest_mm = thickest_mm or 3 * min(spacing)

    def change(self, image: Tensor, label: Tensor) -> Tensor:
        factors = np.ones(3)
        if self.R.rand() < 0.4:
            factors[1:] = self.R.uniform(1, 2.2)
        else:
            axis = self.R.choice(3, p=(0.7, 0.2, 0.1))
            factors[axis] = max(1, self.R.uniform(0.4, 1) * self.thickest_mm / self.spacing[axis])
        weights = [self._down_and_up(side, factor) for side, factor in zip(image.shape[1:], factors, strict=True)]
        return torch.stack([torch.from_numpy(resample(channel.numpy(), weights)) for channel in image])

    def _down_and_up(self, side: int, factor: float) -> np.ndarray:
        if factor == 1:
            return np.eye(side, dtype=np.float32)
        centres = np.arange(-self.R.rand() * factor, side + factor, factor)
        # A slice averages evenly over its thickness.
        down = np.clip(factor / 2 + 0.5 - np.abs(np.arange(side) - centres.clip(0, side - 1)[:, None]), 0, 1)
        up = linear_weights((np.arange(side) - centres[0]) / factor, len(centres))
        return (up @ (down / down.sum(1, keepdims=True))).astype(np.float32)


class RandToneCurved(RandomChange):
    """Gamma, gain and offset; sometimes a narrower window too."""

    def __init__(self, prob: float, strength: float) -> None:
        super().__init__(prob)
        self.strength = strength

    def change(self, image: Tensor, label: Tensor) -> Tensor:
        channels = []
        for channel in image:
            gamma, gain, offset = self.strength * self.R.standard_normal(3) * (1, 0.7, 0.15)
            curved = channel.clamp(min=1e-4).log_().mul_(math.exp(gamma)).exp_().mul_(math.exp(gain)).add_(offset)
            narrow = self.R.rand() < 0.15
            channels.append(curved.clamp_(narrow * self.R.uniform(0, 0.1), 1 - narrow * self.R.uniform(0, 0.3)))
        return torch.stack(channels)


class RandShadingd(RandomChange):
    """The smooth change of brightness that an MR coil gives."""

    def __init__(self, prob: float, strength: float = 0.25) -> None:
        super().__init__(prob)
        self.strength = strength

    def change(self, image: Tensor, label: Tensor) -> Tensor:
        field = self.smooth_field(image.shape[1:], (2, 3, 3)).mul_(self.strength * self.R.rand()).exp_()
        return (image * field).clamp_(0, 1)


class RandNoised(RandomChange):
    """Noise of up to `strongest`, fine or grainy, and sometimes the edges of a sharp reconstruction kernel."""

    def __init__(self, prob: float, strongest: float = 0.08) -> None:
        super().__init__(prob)
        self.strongest = strongest

    def change(self, image: Tensor, label: Tensor) -> Tensor:
        if self.R.rand() < 0.3:
            image = image.lerp(blur_in_plane(image), -self.R.uniform(0, 1.5))
        noise = torch.randn(image.shape, generator=torch.Generator().manual_seed(int(self.R.randint(2**31))))
        if self.R.rand() < 0.4:
            noise = blur_in_plane(noise).mul_(2)
        # Air lies far below the window, where noise cannot lift it.
        noise *= (image * 20).clamp_(0, 1)
        return torch.add(image, noise, alpha=self.strongest * self.R.rand() ** 1.5).clamp_(0, 1)


def blur_in_plane(image: Tensor) -> Tensor:
    padded = F.pad(image, (1, 1, 1, 1), "replicate")
    rows = (padded[..., :-2, :] + padded[..., 2:, :]).add_(padded[..., 1:-1, :], alpha=2)
    return (rows[..., :-2] + rows[..., 2:]).add_(rows[..., 1:-1], alpha=2).div_(16)
