"""How abdominal scans look in practice and not in public datasets. Labels, which must be whole organs, stay."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sgunet_plugin.training.augmentation import RandomChange, blur_in_plane, outside, squared_radius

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
        field = self.smooth_field(shape, _cells(self.spacing * shape, self.R.uniform(12, 45)))
        lesions = field.sub_(self.R.uniform(0.1, 1.1)).mul_(self.R.uniform(4, 12)).clamp_(0, 1)
        lesions = lesions * blur_in_plane(organ.float()).mul_(2).sub_(1).clamp_(min=0)
        texture = image - blur_in_plane(image)
        return image.lerp(texture.add_(self.R.uniform(*self.levels)), lesions).clamp_(0, 1)


class RandFattyd(RandomChange):
    """Marbles the output `organ` with fat, as age does a pancreas."""

    def __init__(self, prob: float, organ: int, fat: float) -> None:
        super().__init__(prob)
        self.organ, self.fat = organ, fat

    def change(self, image: Tensor, label: Tensor) -> Tensor:
        shape = image.shape[1:]
        lobules = self.smooth_field(shape, [max(2, int(side / self.R.uniform(1.3, 2.5))) for side in shape])
        share = lobules.mul_(self.R.uniform(0.1, 0.35)).add_(self.R.uniform(0.1, 0.55)).clamp_(0, 1)
        return image + (self.fat - blur_in_plane(image)) * share * blur_in_plane((label == self.organ).float())


class RandOrganSignald(RandomChange):
    """Brightens or darkens each organ on its own, as a contrast agent or another MR sequence does."""

    def __init__(self, prob: float, kidneys: Sequence[int], strength: float = 0.3) -> None:
        super().__init__(prob)
        self.kidneys, self.strength = list(kidneys), strength

    def change(self, image: Tensor, label: Tensor) -> Tensor:
        gains = np.exp(self.strength * self.R.standard_normal(256)).astype(np.float32)
        gains[0], gains[self.kidneys] = 1, np.exp(self.strength * self.R.normal(0.8, 1.2))
        gain = blur_in_plane(torch.from_numpy(gains)[label.int()])
        # Bright voxels change least, or fat at an organ's edge would draw its outline.
        return image * gain / (1 + (gain - 1) * image)


class RandBoweld(RandomChange):
    """Brightens stretches of unlabelled soft tissue, as oral contrast does the bowel that lies against an organ."""

    def __init__(self, prob: float, spacing: Sequence[float], tissue: tuple[float, float], most: float) -> None:
        super().__init__(prob)
        self.spacing, self.tissue, self.most = np.array(spacing), tissue, most

    def change(self, image: Tensor, label: Tensor) -> Tensor:
        shape, (low, high) = image.shape[1:], self.tissue
        coarse, fine = (
            self.smooth_field(shape, _cells(self.spacing * shape, millimetres))
            for millimetres in (self.R.uniform(40, 80), self.R.uniform(4, 12))
        )
        stretches = coarse.sub_(self.R.uniform(-0.2, 0.6)).mul_(5).clamp_(0, 1)
        stretches *= fine.mul_(self.R.uniform(0, 0.45)).add_(1)
        tissue = blur_in_plane(image).sub_(low).div_(high - low).clamp_(0, 1) * outside(label > 0)
        return image.addcmul(tissue, stretches, value=self.most * self.R.uniform(0.2, 1)).clamp_(0, 1)


class RandMassd(RandomChange):
    """A large, even mass outside the organs, such as a cyst, a full stomach or a tumour, which is none of them."""

    def __init__(self, prob: float, spacing: Sequence[float], levels: tuple[float, float]) -> None:
        super().__init__(prob)
        self.spacing, self.levels = spacing, levels

    def change(self, image: Tensor, label: Tensor) -> Tensor:
        shape = image.shape[1:]
        radii = self.R.uniform(18, 65) * self.R.uniform(0.7, 1.3, 3) / self.spacing
        centre = np.array([self.R.uniform(0, side) for side in shape])
        depth = 1 - squared_radius(shape, centre, radii) + 0.15 * self.smooth_field(shape, (3, 5, 5))
        mass = depth.mul_(10).clamp_(0, 1)
        # Where it would cover organs it is left out, since it would push them aside in life.
        if (mass * (label > 0)).sum() > 0.15 * mass.sum():
            return image
        mass = mass * outside(label > 0)
        texture = (image - blur_in_plane(image)).mul_(0.5 * self.R.rand())
        return image.lerp(texture.add_(self.R.uniform(*self.levels)), mass).clamp_(0, 1)


def _cells(extent: np.ndarray, millimetres: float) -> list[int]:
    """How many points along each axis give a smooth field features of this size."""
    return (np.ceil(extent / millimetres).astype(int) + 1).tolist()
