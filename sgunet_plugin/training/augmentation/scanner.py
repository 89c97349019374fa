"""What scanners, reconstructions and exports do to any image."""

import numpy as np
import torch

from sgunet_plugin.imaging.resampling import linear_weights
from sgunet_plugin.inference.intensity import FAT_HU
from sgunet_plugin.training.augmentation.change import Change, Patches, Share, along_axes, blur_in_plane


class Resolution(Change, frozen=True):
    """Coarser voxels: thick slices along one axis, up to `thickest_mm`, or up to twice the size within the plane."""

    thickest_mm: float | None = None
    axis_shares: tuple[Share, Share, Share] = (0.7, 0.2, 0.1)

    def apply(self, patches: Patches) -> None:
        factors = np.array([self._factors(patches) for _ in range(len(patches.image))])
        weights = [
            torch.from_numpy(np.stack([_down_and_up(side, factor, patches.host) for factor in axis])[:, None])
            for side, axis in zip(patches.image.shape[2:], factors.T, strict=True)
        ]
        patches.image = along_axes(patches.image, [w.to(patches.image.device, non_blocking=True) for w in weights])

    def _factors(self, patches: Patches) -> np.ndarray:
        factors, random, spacing = np.ones(3), patches.host, patches.spec.spacing
        if random.random() < 0.4:
            factors[1:] = random.uniform(1, 2.2)
        else:
            axis = random.choice(3, p=np.divide(self.axis_shares, sum(self.axis_shares)))
            factors[axis] = max(1, random.uniform(0.4, 1) * (self.thickest_mm or 3 * min(spacing)) / spacing[axis])
        return factors


def _down_and_up(side: int, factor: float, random: np.random.Generator) -> np.ndarray:
    if factor == 1:
        return np.eye(side, dtype=np.float32)
    centres = np.arange(-random.random() * factor, side + factor, factor)
    # A slice averages evenly over its thickness.
    down = np.clip(factor / 2 + 0.5 - np.abs(np.arange(side) - centres.clip(0, side - 1)[:, None]), 0, 1)
    up = linear_weights((np.arange(side) - centres[0]) / factor, len(centres))
    return (up @ (down / down.sum(1, keepdims=True))).astype(np.float32)


class ToneCurve(Change, frozen=True):
    """Gamma, gain and offset; sometimes a narrower window too."""

    strength: float = 0.1

    def apply(self, patches: Patches) -> None:
        channels = patches.image.shape[1]
        gamma, gain, offset = (patches.normal(self.strength * share, channels) for share in (1, 0.7, 0.15))
        curved = patches.image.clamp(min=1e-4).log_().mul_(gamma.exp()).add_(gain).exp_().add_(offset)
        narrow = patches.chance(0.15)
        patches.image = curved.clamp_(narrow * patches.uniform(0, 0.1), 1 - narrow * patches.uniform(0, 0.3))


class Shading(Change, frozen=True):
    """The smooth change of brightness that an MR coil gives."""

    strength: float = 0.25

    def apply(self, patches: Patches) -> None:
        gain = patches.field((2, 3, 3)).mul_(patches.uniform(0, self.strength)).exp_()
        patches.image = (patches.image * gain).clamp_(0, 1)


class Noise(Change, frozen=True):
    """Noise of up to `strongest`, fine or grainy, and sometimes the edges of a sharp reconstruction kernel."""

    strongest: float = 0.08

    def apply(self, patches: Patches) -> None:
        image = patches.image.lerp(blur_in_plane(patches.image), -patches.chance(0.3) * patches.uniform(0, 1.5))
        noise = patches.noise()
        noise = noise.lerp(blur_in_plane(noise).mul_(2), patches.chance(0.4))
        # Air lies far below the window, where noise cannot lift it.
        noise *= (image * 20).clamp_(0, 1)
        patches.image = image.addcmul_(noise, self.strongest * patches.uniform() ** 1.5).clamp_(0, 1)


class Clipping(Change, frozen=True):
    """A CT that was saved in a soft-tissue window, where air and fat are one value, which is read as fat."""

    def apply(self, patches: Patches) -> None:
        fat, floor = patches.level(FAT_HU), patches.level(patches.uniform(-70, -20))
        ceiling = patches.level(patches.uniform(140, 220) + 1000 * patches.chance(0.5))
        # Voxels that hold both sides of the floor lie between them.
        above = (patches.image - floor).mul_(8).add_(0.6).clamp_(0, 1)
        patches.image = patches.image.minimum(ceiling).sub_(fat).mul_(above).add_(fat)
