"""What abdominal scans show in practice and public datasets lack. These assume that labels are whole organs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgunet_plugin.training.augmentation import RandomChange, Sample, blur_in_plane

UNENHANCED_HU = (25, 55)
#: Unlabelled voxels between these turn from enhanced tissue into bone, which contrast does not change.
BONE_HU = (170, 260)


class RandContrastPhased(RandomChange):
    """Scales CT's enhancement: away for an unenhanced scan, or differently in each organ for another phase."""

    def __init__(self, prob: float, window: Sequence[float]) -> None:
        super().__init__(prob)
        self.low, self.range = window[0], window[1] - window[0]

    def change(self, image: Tensor, label: Tensor) -> Tensor:
        unenhanced = self.R.rand() < 0.55
        kept = self.R.uniform(0, 0.25) + self.R.uniform(0, 0.12, 256) if unenhanced else self.R.uniform(0.3, 1.5, 256)
        offsets = self.R.normal(0, 9, 256) / self.range
        offsets[0] = 0
        index = label.int()
        kept_map, offset_map = (blur_in_plane(torch.tensor(t, dtype=torch.float32)[index]) for t in (kept, offsets))
        base, soft, bone = ((hu - self.low) / self.range for hu in (self.R.uniform(*UNENHANCED_HU), *BONE_HU))
        smooth = blur_in_plane(image)  # the noise stays
        enhancement = (smooth - base).clamp_(min=0)
        enhancement *= 1 - ((smooth - soft) / (bone - soft)).clamp_(0, 1) * (label == 0)
        if not unenhanced:  # an arterial spleen is mottled
            kept_map += (
                0.2 * self.R.rand() * self.smooth_field(image.shape[1:], [max(2, n // 5) for n in image.shape[1:]])
            )
        return (image + offset_map).addcmul_(enhancement, kept_map - 1).clamp_(0, 1)


class RandLesionsd(RandomChange):
    """Tumours and cysts, few or many, inside one of the outputs in `organs`. They stay part of the organ."""

    def __init__(
        self, prob: float, organs: Sequence[int], spacing: Sequence[float], levels: tuple[float, float]
    ) -> None:
        super().__init__(prob)
        self.organs, self.spacing, self.levels = organs, np.array(spacing), levels

    def change(self, image: Tensor, label: Tensor) -> Tensor:
        organ = label == int(self.R.choice(self.organs))
        if not organ.any():
            return image
        shape = image.shape[1:]
        cells = np.ceil(self.spacing * shape / self.R.uniform(12, 45)).astype(int) + 1
        field = self.smooth_field(shape, cells.tolist())
        lesions = field.sub_(self.R.uniform(0.1, 1.1)).mul_(self.R.uniform(4, 12)).clamp_(0, 1)
        lesions = lesions * blur_in_plane(organ.float()).mul_(2).sub_(1).clamp_(min=0)
        texture = image - blur_in_plane(image)
        return image.lerp(texture.add_(self.R.uniform(*self.levels)), lesions).clamp_(0, 1)


class RandMassd(RandomChange):
    """A large, even mass outside the organs, such as a cyst, a full stomach or a tumour, which is none of them."""

    def __init__(self, prob: float, spacing: Sequence[float], levels: tuple[float, float]) -> None:
        super().__init__(prob)
        self.spacing, self.levels = spacing, levels

    def change(self, image: Tensor, label: Tensor) -> Tensor:
        shape = image.shape[1:]
        radii = self.R.uniform(18, 65) * self.R.uniform(0.7, 1.3, 3) / self.spacing
        z, y, x = (((torch.arange(n) - self.R.uniform(0, n)) / r) ** 2 for n, r in zip(shape, radii, strict=True))
        depth = 1 - (z[:, None, None] + y[:, None] + x) + 0.15 * self.smooth_field(shape, (3, 5, 5))
        mass = depth.mul_(10).clamp_(0, 1)
        # Where it would cover organs it is left out, since it would push them aside in life.
        if (mass * (label > 0)).sum() > 0.15 * mass.sum():
            return image
        mass = mass * (1 - blur_in_plane((label > 0).float()).mul_(3).clamp_(max=1))
        texture = (image - blur_in_plane(image)).mul_(0.5 * self.R.rand())
        return image.lerp(texture.add_(self.R.uniform(*self.levels)), mass).clamp_(0, 1)


class RandHeadd(RandomChange):
    """Replaces a CT patch with part of a made-up head, since an even brain otherwise passes for a liver."""

    def __init__(self, prob: float, spacing: Sequence[float], window: Sequence[float]) -> None:
        super().__init__(prob)
        self.spacing, self.window = spacing, window

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        changed = super().__call__(sample)
        return changed | {"label": torch.zeros_like(sample["label"])} if self._do_transform else changed

    def change(self, image: Tensor, label: Tensor) -> Tensor:
        shape, uniform = image.shape[1:], self.R.uniform
        radii = np.array([uniform(55, 95), uniform(75, 105), uniform(62, 85)]) / self.spacing
        centre = np.array(shape) / 2 + uniform(-0.75, 0.75, 3) * radii
        z, y, x = (((torch.arange(n) - c) / r) ** 2 for n, c, r in zip(shape, centre, radii, strict=True))
        radius = (z[:, None, None] + y[:, None] + x).sqrt_() + uniform(0, 0.05) * self.smooth_field(shape, (3, 4, 4))
        brain = uniform(22, 48) + uniform(0, 7) * self.smooth_field(shape, (9, 20, 20))
        fluid = self.smooth_field(shape, (6, 14, 14)) > uniform(0.4, 2.5) + 1.5 * radius
        skull = 1 + uniform(0.04, 0.13)
        scalp = skull + uniform(0.02, 0.1)
        hounsfield = torch.where(fluid, 6, brain)
        for inner, level in ((1, 1000), (skull, uniform(-80, 50)), (scalp, -1000)):
            hounsfield[radius > inner] = level
        low, high = self.window
        hounsfield += uniform(0, 8) * torch.from_numpy(self.R.standard_normal(shape).astype(np.float32))
        return blur_in_plane(((hounsfield[None] - low) / (high - low)).clamp_(0, 1))
