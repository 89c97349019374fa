"""Changes to which organs a patch holds, and so to its labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sgunet_plugin.training.augmentation.change import (
    Change,
    Patches,
    blur_in_plane,
    mean_in,
    output_of,
    outside,
    positions,
)

SINUS_MM = 20


class Removal(Change, frozen=True):
    """Takes out one of the groups in `organs`, as surgery does, or the left lobe of the organ `liver`.

    Fat, and often bowel, fills the bed.
    """

    organs: tuple[tuple[str, ...], ...] = ()
    liver: str | None = None

    def apply(self, patches: Patches) -> None:
        groups = [patches.organs(names) for names in self.organs]
        groups += [_left_lobe(patches, patches.organs([self.liver]))] if self.liver else []
        stacked = torch.cat(groups, 1)
        luck = stacked.flatten(2).any(2) * patches.uniform(count=len(groups)).flatten(1)
        organ = stacked[torch.arange(len(luck), device=luck.device), luck.argmax(1), None]
        image, label = patches.image, patches.label * ~organ
        near = F.avg_pool2d(F.max_pool2d(organ[:, 0].float(), 2, ceil_mode=True), 7, 1, 3)
        near = F.interpolate(near, organ.shape[3:], mode="bilinear")[:, None]
        # An uneven rim goes too, or the bed would have the organ's shape.
        rim = (patches.uniform(0.1, 0.3) + 0.08 * patches.field((4, 10, 10))).clamp_(min=0.02)
        bed = ((near > rim) | (outside(organ) < 1)) & (label == 0)
        around = (near > 0) & ~bed & (label == 0)
        # Fat is the darkest or the brightest thing around, by sequence, and is always unlike the organ.
        darker, own = image < mean_in(around, image), mean_in(organ, image)
        dark, bright = mean_in(around & darker, image), mean_in(around & ~darker, image)
        fat = torch.where((dark - own).abs() > (bright - own).abs(), dark, bright)
        patches.image, patches.label = image.lerp(_filling(patches, fat), blur_in_plane(bed.float())), label


def _left_lobe(patches: Patches, liver: Tensor) -> Tensor:
    leftward = positions(patches, 2) + 10 * patches.field((3, 4, 2))
    offset = leftward - mean_in(liver, leftward)
    return liver & (offset > mean_in(liver, offset.square()).sqrt() * patches.uniform(0.55, 1.4))


def _filling(patches: Patches, fat: Tensor) -> Tensor:
    """Fat with the scan's grain, and in it some of the unlabelled tissue from further forward and down."""
    shifts = (patches.host.uniform((0, 0.15, -0.25), (0.4, 0.45, 0.25)) * patches.image.shape[2:]).astype(int).tolist()
    image, label = (tensor.roll(shifts, (2, 3, 4)) for tensor in (patches.image, patches.label))
    filling = (image - blur_in_plane(image)).clamp_(-0.05, 0.05).mul_(patches.uniform(0, 1.5)).add_(fat)
    # Or the network learns that any even patch with a grain of its own is the organ.
    filling.addcmul_(patches.noise(), patches.uniform(-0.05, 0.1) * fat.clamp(min=0.4))
    moved = patches.field((3, 6, 6)).add_(0.5).mul_(5).clamp_(0, 1).mul_(patches.chance(0.5))
    return filling.lerp_(image, moved * outside(label > 0) * (image > 0)).clamp_(0, 1)


class ClosedKidneys(Change, frozen=True):
    """Closes each of `organs` over its sinus, which BTCV leaves out of a kidney and CHAOS does not."""

    organs: tuple[str, ...]

    def apply(self, patches: Patches) -> None:
        size = [round(SINUS_MM / step) | 1 for step in patches.spec.spacing[1:]]
        for name in self.organs:
            closed = ~_grown(~_grown(patches.organs([name]), size), size)
            patches.label = patches.label.masked_fill(closed & (patches.label == 0), output_of(name, patches.spec))


def _grown(mask: Tensor, size: list[int]) -> Tensor:
    """Shifts, since pooling with a large kernel is slow on a CPU."""
    for axis, side in zip((3, 4), size, strict=True):
        source, mask, length = mask, mask.clone(), mask.shape[axis]
        for shift in range(1, min(side // 2 + 1, length)):
            for to, start in (0, shift), (shift, 0):
                mask.narrow(axis, to, length - shift).bitwise_or_(source.narrow(axis, start, length - shift))
    return mask
