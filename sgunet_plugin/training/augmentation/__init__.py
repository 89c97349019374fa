"""Random patches, and random changes to whole batches of them on the training device.

A batch is treated as a stack of slices, since torch's 2D kernels are many times faster on a CPU than its 3D ones.
"""

from sgunet_plugin.training.augmentation.anatomy import ClosedKidneys, Removal
from sgunet_plugin.training.augmentation.contrast import ContrastPhase, OralContrast, OrganSignal, PaintedContrast
from sgunet_plugin.training.augmentation.disease import FattyOrgan, Lesions, Mass
from sgunet_plugin.training.augmentation.scanner import Clipping, Noise, Resolution, Shading, ToneCurve

#: What a config may list, each by its `kind`.
AnyChange = (
    ClosedKidneys
    | Removal
    | ContrastPhase
    | OralContrast
    | OrganSignal
    | PaintedContrast
    | FattyOrgan
    | Lesions
    | Mass
    | Clipping
    | Noise
    | Resolution
    | Shading
    | ToneCurve
)


def usual_changes(modality: str) -> tuple[AnyChange, ...]:
    """Those that suit any anatomy."""
    if modality == "CT":
        return Resolution(prob=0.3), ToneCurve(prob=0.6, strength=0.1), Noise(prob=0.35)
    return Resolution(prob=0.3), Shading(prob=0.5), ToneCurve(prob=0.6, strength=0.25), Noise(prob=0.35)
