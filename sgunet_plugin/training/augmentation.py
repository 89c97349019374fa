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

    def white_noise(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(int(self.R.randint(2**31))))

    def smooth_field(self, shape: Sequence[int], cells: Sequence[int]) -> Tensor:
        """Standard normal values at `cells` points along each axis, interpolated to `shape`."""
        weights = [linear_weights(np.linspace(0, n - 1, side), n) for side, n in zip(shape, cells, strict=True)]
        return torch.from_numpy(resample(self.R.standard_normal(tuple(cells)).astype(np.float32), weights))


class RandPatchd(RandomChange):
    """Cuts a rotated, scaled, tilted and warped patch from a cached case.

    A share `foreground` is aimed at a label. A share `slab` has only a few of the case's slices, padded as a thin scan
    is. A share `beyond` stretches the slices above or below every label, as if the scan went on there.
    """

    def __init__(
        self,
        size: Sequence[int],
        spacing: Sequence[float],
        foreground: float = 0.65,
        degrees: float = 10,
        scale: float = 0.2,
        tilt_degrees: float = 5,
        warp: float = 0.02,
        slab: float = 0.0,
        beyond: float = 0.0,
    ) -> None:
        super().__init__()
        self.size, self.spacing, self.foreground = np.array(size), np.array(spacing), foreground
        self.degrees, self.scale, self.tilt_degrees, self.warp = degrees, scale, tilt_degrees, warp
        self.slab, self.beyond = slab, beyond

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        shape = np.array(sample["label"].shape[1:])
        centre = self._centre(shape, sample["landmarks"])
        scales = np.exp(self.scale * (self.R.uniform(-0.8, 0.8) + self.R.uniform(-0.4, 0.4, 3)))
        offsets = (np.arange(self.size[0]) - (self.size[0] - 1) / 2) * scales[0]
        slices, offsets = self._slices(centre[0], offsets, shape[0], sample["landmarks"])
        points = self._points(offsets, scales[1:]) + torch.tensor(centre[:0:-1].copy(), dtype=torch.float32)
        corners = points[[0, -1]].flatten(0, 2).T.contiguous()
        low = np.clip(corners.amin(1).floor().long().numpy(), 0, shape[:0:-1] - 1)
        high = np.clip(corners.amax(1).ceil().long().numpy() + 1, low + 1, shape[:0:-1])
        grid = torch.addcmul(_floats((1 - 2 * low) / (high - low) - 1), points, _floats(2 / (high - low)))
        region = (slice(None), slices, slice(low[1], high[1]), slice(low[0], high[0]))

        def cut(array: np.ndarray, mode: str) -> Tensor:
            block = torch.from_numpy(np.asarray(array[region])).transpose(0, 1).float()
            return F.grid_sample(block, grid, mode, align_corners=False).transpose(0, 1)

        image, label = cut(sample["image"], "bilinear"), cut(sample["label"], "nearest").to(torch.uint8)
        return {"image": image, "label": label, "extra": sample.get("extra", False)}

    def _centre(self, shape: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
        centre = self.R.uniform(0, shape) - 0.5
        if len(landmarks) and self.R.rand() < self.foreground:
            centre = landmarks[self.R.randint(len(landmarks))] + self.R.uniform(-0.35, 0.35, 3) * self.size
            # Toward the labels' middle, where a patch holds more of them and less air.
            centre[1:] += self.R.uniform(0, 0.55) * (landmarks[:, 1:].mean(axis=0) - centre[1:])
        slack = np.maximum(shape - self.size, 0) / 2 + self.R.uniform(0, OVERHANG, 3) * self.size
        return np.clip(centre, (shape - 1) / 2 - slack, (shape - 1) / 2 + slack)

    def _slices(
        self, centre: float, offsets: np.ndarray, count: int, landmarks: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Whole slices, not blends of two, so that image and label stay true to each other; and their offsets."""
        choice = self.R.rand()
        if choice < self.beyond and len(landmarks):
            first, last = (landmarks[:, 0].max() + 2, count) if self.R.rand() < 0.7 else (0, landmarks[:, 0].min() - 2)
            there_and_back = np.abs((offsets / max(1, last - first) * self.R.uniform(0.5, 1)) % 2 - 1)
            return (first + there_and_back * (last - first)).astype(int).clip(0, count - 1), offsets
        if choice > 1 - self.slab:
            half = self.R.uniform(0.04, 0.42) * len(offsets)
            offsets = offsets.clip(-half, half)
        slices = np.rint(centre + offsets).astype(int).clip(0, count - 1)
        return slices, slices - centre

    def _points(self, offsets: np.ndarray, scales: np.ndarray) -> Tensor:
        """For each voxel of the patch, its (column, row) in the case, from the centre."""
        angle = math.radians(self.degrees) * self.R.standard_normal()
        rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        pixel, (height, width) = self.spacing[:0:-1], self.size[1:].tolist()
        matrix = rotation * pixel * scales / pixel[:, None] * [width / 2, height / 2]
        theta = torch.tensor(np.c_[matrix, np.zeros(2)][None], dtype=torch.float32)
        plane = F.affine_grid(theta, [1, 1, height, width], align_corners=False)
        warp, twist = (
            self.warp * min(height, width) * self.smooth_field((height, width, 2), (n, n, 2)) for n in (5, 4)
        )
        slope = np.tan(np.radians(self.tilt_degrees) * self.R.standard_normal(2)) * self.spacing[0] / pixel
        # The warp changes from slice to slice, so that organs change their shape along the body too.
        per_slice = _floats(slope) + twist * (2 / max(self.size[0], 8))
        return torch.addcmul(plane + warp, _floats(offsets)[:, None, None, None], per_slice)


def _floats(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


class RandResolutiond(RandomChange):
    """Coarser voxels: thick slices along one axis, up to `thickest_mm`, or up to twice the size within the plane."""

    def __init__(
        self,
        prob: float,
        spacing: Sequence[float],
        thickest_mm: float | None = None,
        axis_shares: Sequence[float] = (0.7, 0.2, 0.1),
    ) -> None:
        super().__init__(prob)
        self.spacing, self.axis_shares = np.array(spacing), axis_shares
        self.thickest_mm = thickest_mm or 3 * min(spacing)

    def change(self, image: Tensor, label: Tensor) -> Tensor:
        factors = np.ones(3)
        if self.R.rand() < 0.4:
            factors[1:] = self.R.uniform(1, 2.2)
        else:
            axis = self.R.choice(3, p=self.axis_shares)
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
        noise = self.white_noise(image.shape)
        if self.R.rand() < 0.4:
            noise = blur_in_plane(noise).mul_(2)
        # Air lies far below the window, where noise cannot lift it.
        noise *= (image * 20).clamp_(0, 1)
        return torch.add(image, noise, alpha=self.strongest * self.R.rand() ** 1.5).clamp_(0, 1)


def blur_in_plane(image: Tensor) -> Tensor:
    padded = F.pad(image, (1, 1, 1, 1), "replicate")
    rows = (padded[..., :-2, :] + padded[..., 2:, :]).add_(padded[..., 1:-1, :], alpha=2)
    return (rows[..., :-2] + rows[..., 2:]).add_(rows[..., 1:-1], alpha=2).div_(16)


def squared_radius(shape: Sequence[int], centre: np.ndarray, radii: np.ndarray) -> Tensor:
    """0 at an ellipsoid's centre, and 1 on its surface."""
    z, y, x = (((torch.arange(n) - c) / r) ** 2 for n, c, r in zip(shape, centre, radii, strict=True))
    return z[:, None, None] + y[:, None] + x


def outside(mask: Tensor) -> Tensor:
    """1 away from `mask`, falling to 0 at its edge."""
    return 1 - blur_in_plane(mask.float()).mul_(3).clamp_(max=1)
