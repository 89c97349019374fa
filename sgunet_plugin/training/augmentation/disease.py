"""Disease that public datasets have little of. Labels stay."""

from typing import Annotated

import torch
from msgspec import Meta

from sgunet_plugin.inference.intensity import FAT_HU
from sgunet_plugin.training.augmentation.change import Change, Patches, blur_in_plane, outside, positions, total


class Lesions(Change, frozen=True):
    """Tumours and cysts, few or many, inside one of `organs`, at one of `levels`. They stay part of the organ."""

    organs: Annotated[tuple[str, ...], Meta(min_length=1)]
    levels: tuple[float, float]

    def apply(self, patches: Patches) -> None:
        organ = patches.organs([self.organs[patches.host.integers(len(self.organs))]])
        lesions = patches.blobs(12, 70).sub_(patches.uniform(0.1, 1.1)).mul_(patches.uniform(4, 12)).clamp_(0, 1)
        lesions *= blur_in_plane(organ.float()).mul_(2).sub_(1).clamp_(min=0)
        texture = (patches.image - blur_in_plane(patches.image)).add_(patches.uniform(*self.levels))
        texture += patches.blobs(6, 20).mul_(patches.uniform(0, 0.06))
        patches.image = patches.image.lerp(texture, lesions).clamp_(0, 1)


class FattyOrgan(Change, frozen=True):
    """Marbles an organ in a CT with fat, as age does a pancreas."""

    organ: str

    def apply(self, patches: Patches) -> None:
        lobules = patches.field(
            [max(2, int(side / patches.host.uniform(1.3, 2.5))) for side in patches.image.shape[2:]]
        )
        share = lobules.mul_(patches.uniform(0.1, 0.35)).add_(patches.uniform(0.1, 0.55)).clamp_(0, 1)
        share *= blur_in_plane(patches.organs([self.organ]).float())
        patches.image = patches.image.addcmul(patches.level(FAT_HU) - blur_in_plane(patches.image), share).clamp_(0, 1)


class Mass(Change, frozen=True):
    """A large, even mass outside the organs, such as a cyst or a tumour, which is none of them."""

    levels: tuple[float, float]

    def apply(self, patches: Patches) -> None:
        radius, depth = patches.uniform(18, 65), 1 + 0.15 * patches.field((3, 5, 5))
        for axis in range(3):
            place = positions(patches, axis)
            depth -= torch.square((place - patches.uniform() * place.amax()) / (radius * patches.uniform(0.7, 1.3)))
        mass, organs = depth.mul_(10).clamp_(0, 1), patches.label > 0
        # Where it would cover organs it is left out, since it would push them aside in life.
        mass *= outside(organs) * (total(mass * organs) < 0.15 * total(mass))
        texture = (patches.image - blur_in_plane(patches.image)).mul_(patches.uniform(0, 0.5))
        patches.image = patches.image.lerp(texture.add_(patches.uniform(*self.levels)), mass).clamp_(0, 1)
