"""Changes to which organs a patch holds, and so to its labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import Transform
from scipy.ndimage import grey_closing
from torch import Tensor

from sgunet_plugin.training.augmentation import RandomChange, Sample, blur_in_plane, outside, squared_radius

SINUS_MM = 20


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
        bed = ((near > rim.clamp_(min=0.02)) | (outside(organ) < 1)) & (label == 0)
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
            filling.lerp_(image, moved * outside(label > 0) * (image > 0))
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
        radius = squared_radius(shape, centre, radii).sqrt_() + uniform(0, 0.05) * self.smooth_field(shape, (3, 4, 4))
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
