"""Other contrast agents, phases and sequences than a dataset has. Labels, which must be whole organs, stay."""

import torch
from torch import Tensor

from sgunet_plugin.training.augmentation.change import Change, Patches, blur_in_plane, mean_in, output_of, outside
from sgunet_plugin.training.case_cache import EXTRA_CT_WINDOW

LABELS = 256
UNENHANCED_HU = (25, 55)
#: Unlabelled voxels between these turn from enhanced tissue into bone, which contrast does not change.
BONE_HU = (170.0, 260.0)
#: A CT's tissues, whose levels a painted contrast chooses anew: air, fat, muscle at both its ends, gut and bone.
TISSUE_HU = (-125, -90, 20, 60, 120, 230)
FLUID_HU = (-12, 28)


class ContrastPhase(Change, frozen=True):
    """Scales CT's enhancement: away for an unenhanced scan, or differently in each organ for another phase.

    In the other phases, `arteries` enhance most, and `veins` and the organs that they feed least.
    """

    arteries: tuple[str, ...] = ()
    veins: tuple[str, ...] = ()

    def apply(self, patches: Patches) -> None:
        unenhanced, arterial = patches.chance(0.5), patches.chance(0.5)
        kept = patches.uniform(0.4, 1.5, LABELS)
        for names, low, high in (self.arteries, 1.3, 2.5), (self.veins, 0.1, 0.7):
            for output in (output_of(name, patches.spec) for name in names):
                kept[:, output, None] = kept[:, output, None].lerp(patches.uniform(low, high), arterial)
        kept = kept.lerp(patches.uniform(0, 0.25) + patches.uniform(0, 0.1, LABELS), unenhanced)
        offsets = patches.normal(patches.level(8) - patches.level(0), LABELS) * (1 - unenhanced / 2)
        offsets[:, 0] = 0
        kept_map, offset_map = (blur_in_plane(patches.by_label(table)) for table in (kept, offsets))
        # An arterial spleen is mottled.
        kept_map.addcmul_(patches.blobs(8, 14), patches.uniform(0, 0.2) * (1 - unenhanced))
        soft, bone = map(patches.level, BONE_HU)
        smooth = blur_in_plane(patches.image)  # the noise stays
        enhancement = (smooth - patches.level(patches.uniform(*UNENHANCED_HU))).clamp_(min=0)
        enhancement *= 1 - ((smooth - soft) / (bone - soft)).clamp_(0, 1) * (patches.label == 0)
        patches.image = (patches.image + offset_map).addcmul_(enhancement, kept_map - 1).clamp_(0, 1)


class OralContrast(Change, frozen=True):
    """Brightens stretches of unlabelled soft tissue, as oral contrast does the bowel, and the inside of `organs`."""

    organs: tuple[str, ...] = ()

    def apply(self, patches: Patches) -> None:
        stretches = patches.blobs(40, 80).sub_(patches.uniform(-0.2, 0.6)).mul_(5).clamp_(0, 1)
        stretches *= patches.blobs(4, 12).mul_(patches.uniform(0, 0.45)).add_(1)
        low, high = patches.level(-5), patches.level(75)
        tissue = blur_in_plane(patches.image).sub_(low).div_(high - low).clamp_(0, 1) * outside(patches.label > 0)
        if self.organs:
            lumen = outside(outside(~patches.organs(self.organs)) < 1)
            tissue += lumen * (patches.image > patches.level(-40)) * patches.chance(0.5)
        patches.image = patches.image.addcmul(tissue, stretches * patches.uniform(0.12, 0.6)).clamp_(0, 1)


class OrganSignal(Change, frozen=True):
    """Brightens or darkens each organ on its own, as a contrast agent or another MR sequence does.

    The organs in `alike` change together, and most often get brighter.
    """

    alike: tuple[str, ...] = ()
    strength: float = 0.3

    def apply(self, patches: Patches) -> None:
        gains = patches.normal(self.strength, LABELS)
        gains[:, 0] = 0
        _share(gains, self.alike, patches, self.strength * (0.8 + patches.normal(1.2)))
        gain = blur_in_plane(patches.by_label(gains.exp()))
        # Bright voxels change least, or fat at an organ's edge would draw its outline.
        patches.image = patches.image * gain / (1 + (gain - 1) * patches.image)


class PaintedContrast(Change, frozen=True):
    """Turns a CT into an MR of no particular sequence, by giving each tissue and each label a random signal.

    It is for the cases of `extra` datasets. The organs in `alike` get the same signal.
    """

    alike: tuple[str, ...] = ()

    def apply(self, patches: Patches) -> None:
        hounsfield = patches.image * (EXTRA_CT_WINDOW[1] - EXTRA_CT_WINDOW[0]) + EXTRA_CT_WINDOW[0]
        smooth, labelled = blur_in_plane(hounsfield), patches.label > 0
        tissues = self._tissues(smooth, patches)
        signals = patches.uniform(0.08, 0.95, LABELS)
        _share(signals, self.alike, patches, patches.uniform(0.1, 0.95))
        # Vessels, cortex and contents keep their pattern inside an organ, brighter or darker than it.
        inner = smooth - patches.by_label(_label_means(smooth, patches))
        organs = patches.by_label(signals).addcmul_(inner.clamp_(-90, 90), patches.normal(0.0022))
        # Fat and gas stay what they are, even where a label covers them.
        share = blur_in_plane(labelled.float()) * ((smooth + 60) / 60).clamp_(0, 1)
        image = tissues.lerp_(organs, share)
        # Voxels that hold both fat and water are dark in an opposed-phase image.
        fat = blur_in_plane((hounsfield < -25).float())
        image *= 1 - 4 * fat * (1 - fat) * patches.chance(0.25) * patches.uniform(0.5, 1)
        brightest = mean_in(image > mean_in(image > 0.05, image), image) * patches.uniform(1.05, 1.9)
        patches.image = image.div_(brightest.clamp(min=0.1)).clamp_(0, 1)

    def _tissues(self, hounsfield: Tensor, patches: Patches) -> Tensor:
        suppressed = patches.chance(0.45)
        levels = [
            patches.uniform(0, 0.03),
            patches.uniform(0.55, 1).lerp(patches.uniform(0.03, 0.25), suppressed),
            muscle := patches.uniform(0.08, 0.45),
            muscle,
            patches.uniform(0.1, 0.8) + 0.15 * patches.blobs(20, 60),
            patches.uniform(0.03, 0.5),
        ]
        image = levels[0].expand_as(hounsfield)
        for low, high, level in zip(TISSUE_HU, TISSUE_HU[1:], levels[1:], strict=False):
            image = image.lerp(level, ((hounsfield - low) / (high - low)).clamp_(0, 1))
        # The edge between fat and muscle passes through fluid's values too, but is thin.
        fluid = blur_in_plane(((hounsfield > FLUID_HU[0]) & (hounsfield < FLUID_HU[1])).float())
        return image.lerp(
            patches.uniform(0.05, 1).expand_as(image), blur_in_plane(fluid).sub_(0.5).mul_(4).clamp_(0, 1)
        )


def _share(table: Tensor, names: tuple[str, ...], patches: Patches, value: Tensor) -> None:
    for name in names:
        table[:, output_of(name, patches.spec), None] = value


def _label_means(values: Tensor, patches: Patches) -> Tensor:
    index, values = patches.label.flatten(1)[:, ::7].long(), values.flatten(1)[:, ::7]
    return torch.zeros_like(values[:, :1]).repeat(1, LABELS).scatter_reduce_(1, index, values, "mean")
