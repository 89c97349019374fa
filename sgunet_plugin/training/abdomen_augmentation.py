"""What abdominal scans show in practice and public datasets lack. These assume that labels are whole organs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import Transform
from scipy.ndimage import grey_closing
from torch import Tensor

from sgunet_plugin.training.augmentation import RandomChange, Sample, blur_in_plane

UNENHANCED_HU = (25, 55)
#: Unlabelled voxels between these turn from enhanced tissue into bone, which contrast does not change.
BONE_HU = (170, 260)
SINUS_MM = 20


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
        tissue = blur_in_plane(image).sub_(low).div_(high - low).clamp_(0, 1) * _outside(label > 0)
        return image.addcmul(tissue, stretches, value=self.most * self.R.uniform(0.2, 1)).clamp_(0, 1)


class RandRemovald(RandomChange):
    """Takes out one of the groups of outputs in `organs`, as surgery does. Fat, and often bowel, fills the bed.

    Of the output `liver`, only some of the left lobe goes.
    """

    def __init__(self, prob: float, organs: Sequence[Sequence[int]], liver: int | None = None) -> None:
        super().__init__(prob)
        self.organs, self.liver = organs, liver

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        self.randomize(None)
        image, label = sample["image"], sample["label"]
        if not self._do_transform:
            return dict(sample)
        groups = [torch.isin(label, torch.tensor(group, dtype=label.dtype)) for group in self.organs]
        if self.liver and (liver := label == self.liver).any():
            groups.append(self._left_lobe(liver))
        if not (present := [group for group in groups if group.any()]):
            return dict(sample)
        organ = present[self.R.randint(len(present))]
        label = label * ~organ
        near = F.avg_pool2d(F.max_pool2d(organ.float(), 2), 7, 1, 3)
        near = F.interpolate(near, organ.shape[2:], mode="bilinear")
        # An uneven rim goes too, or the bed would have the organ's shape.
        rim = self.R.uniform(0.1, 0.3) + 0.08 * self.smooth_field(organ.shape[1:], (4, 10, 10))
        bed = ((near > rim.clamp_(min=0.02)) | (_outside(organ) < 1)) & (label == 0)
        around = image[(near > 0) & ~bed & (label == 0)]
        if not len(around):
            return dict(sample)
        # Fat is the darkest or the brightest thing around, by sequence, and is always unlike the organ.
        share = self.R.uniform(0.1, 0.4)
        levels = around[:: len(around) // 2000 + 1].quantile(torch.tensor([share, 1 - share]))
        fat = levels[(levels - image[organ].mean()).abs().argmax()]
        return {**sample, "image": image.lerp(self._filling(sample, fat), blur_in_plane(bed.float())), "label": label}

    def _left_lobe(self, liver: Tensor) -> Tensor:
        leftward = torch.arange(liver.shape[3]) + 6 * self.smooth_field(liver.shape[1:], (3, 4, 2))
        return liver & (leftward > leftward[liver[0]][::16].quantile(self.R.uniform(0.7, 0.92)))

    def _filling(self, sample: Mapping[str, Any], fat: Tensor) -> Tensor:
        """Fat with the scan's grain, and in it some of the unlabelled tissue from further forward and down."""
        shifts = (int(self.R.uniform(0, 0.4) * sample["image"].shape[1]), *self.R.randint((20, -30), (55, 30)).tolist())
        image, label = (sample[key].roll(shifts, (1, 2, 3)) for key in ("image", "label"))
        filling = (image - blur_in_plane(image)).clamp_(-0.05, 0.05).mul_(1.5 * self.R.rand()).add_(fat)
        # Or the network learns that any even patch with a grain of its own is the organ.
        filling += self.R.uniform(-0.05, 0.1) * fat.clamp(min=0.4) * self.white_noise(image.shape)
        if self.R.rand() < 0.5:
            moved = self.smooth_field(image.shape[1:], (3, 6, 6)).add_(0.5).mul_(5).clamp_(0, 1)
            filling.lerp_(image, moved * _outside(label > 0) * (image > 0))
        return filling.clamp_(0, 1)


class CloseKidneysd(Transform):
    """Closes each kidney over its sinus in extra cases, since BTCV leaves the sinus out and CHAOS does not."""

    def __init__(self, kidneys: Sequence[int], spacing: Sequence[float]) -> None:
        self.kidneys, self.size = kidneys, [1, 1, *(round(SINUS_MM / step) | 1 for step in spacing[1:])]

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        if not sample["extra"]:
            return dict(sample)
        label = sample["label"].numpy()
        closed = grey_closing(label * np.isin(label, self.kidneys), self.size)
        return {**sample, "label": torch.from_numpy(np.where(label > 0, label, closed))}


def _cells(extent: np.ndarray, millimetres: float) -> list[int]:
    """How many points along each axis give a smooth field features of this size."""
    return (np.ceil(extent / millimetres).astype(int) + 1).tolist()


def _squared_radius(shape: Sequence[int], centre: np.ndarray, radii: np.ndarray) -> Tensor:
    """0 at an ellipsoid's centre, and 1 on its surface."""
    z, y, x = (((torch.arange(n) - c) / r) ** 2 for n, c, r in zip(shape, centre, radii, strict=True))
    return z[:, None, None] + y[:, None] + x


def _outside(mask: Tensor) -> Tensor:
    """1 away from `mask`, falling to 0 at its edge."""
    return 1 - blur_in_plane(mask.float()).mul_(3).clamp_(max=1)


class RandMassd(RandomChange):
    """A large, even mass outside the organs, such as a cyst, a full stomach or a tumour, which is none of them."""

    def __init__(self, prob: float, spacing: Sequence[float], levels: tuple[float, float]) -> None:
        super().__init__(prob)
        self.spacing, self.levels = spacing, levels

    def change(self, image: Tensor, label: Tensor) -> Tensor:
        shape = image.shape[1:]
        radii = self.R.uniform(18, 65) * self.R.uniform(0.7, 1.3, 3) / self.spacing
        centre = np.array([self.R.uniform(0, side) for side in shape])
        depth = 1 - _squared_radius(shape, centre, radii) + 0.15 * self.smooth_field(shape, (3, 5, 5))
        mass = depth.mul_(10).clamp_(0, 1)
        # Where it would cover organs it is left out, since it would push them aside in life.
        if (mass * (label > 0)).sum() > 0.15 * mass.sum():
            return image
        mass = mass * _outside(label > 0)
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
        radius = _squared_radius(shape, centre, radii).sqrt_() + uniform(0, 0.05) * self.smooth_field(shape, (3, 4, 4))
        brain = uniform(22, 48) + uniform(0, 7) * self.smooth_field(shape, (9, 20, 20))
        fluid = self.smooth_field(shape, (6, 14, 14)) > uniform(0.4, 2.5) + 1.5 * radius
        skull = 1 + uniform(0.04, 0.13)
        scalp = skull + uniform(0.02, 0.1)
        hounsfield = torch.where(fluid, 6, brain)
        for inner, level in ((1, 1000), (skull, uniform(-80, 50)), (scalp, -1000)):
            hounsfield[radius > inner] = level
        low, high = self.window
        hounsfield += uniform(0, 8) * self.white_noise(shape)
        return blur_in_plane(((hounsfield[None] - low) / (high - low)).clamp_(0, 1))
