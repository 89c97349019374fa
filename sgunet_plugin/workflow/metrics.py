"""Dice on validation patches, for watching a run. The scores that count are taken on whole scans at the end."""

from typing import Any

import torch
import torch.nn.functional as F
from ignite.metrics import Metric
from ignite.metrics.metric import reinit__is_reduced, sync_all_reduce
from torch import Tensor

from sgunet_plugin.nn.losses import organ_masks
from sgunet_plugin.nn.slices import to_slices
from sgunet_plugin.training.shape_guidance import ShapeGuidance


class PatchDice(Metric):
    """The mean, over the labels present, of the Dice of all patches together."""

    def __init__(self, labels: int) -> None:
        self.labels = labels
        super().__init__(output_transform=lambda output: (output["pred"], output["label"]))

    @reinit__is_reduced
    def reset(self) -> None:
        self._counts = torch.zeros(3, self.labels)

    @reinit__is_reduced
    def update(self, output: Any) -> None:
        predicted, true = self.masks(*output)
        self._counts += torch.stack([x.flatten(2).sum((0, 2)) for x in (predicted * true, predicted, true)]).cpu()

    def masks(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = F.interpolate(to_slices(logits.float()), labels.shape[-2:], mode="bilinear")
        winners = logits.movedim(1, -1).max(-1).indices[:, None].byte()
        return organ_masks(winners, self.labels), organ_masks(to_slices(labels), self.labels)

    @sync_all_reduce("_counts")
    def compute(self) -> float:
        overlap, predicted, true = self._counts
        return (2 * overlap / (predicted + true))[true > 0].mean().item()


class ReconstructionDice(PatchDice):
    """The same score for the SAAE's reconstruction of the true masks, on the grid of the network's logits."""

    def __init__(self, shape_guidance: ShapeGuidance) -> None:
        self.shape_guidance = shape_guidance
        super().__init__(shape_guidance.organs)

    def masks(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        labels = F.interpolate(labels, logits.shape[2:], mode="nearest-exact")
        if len(self.shape_guidance.pooling) == 2:
            labels = to_slices(labels)
        return (self.shape_guidance.reconstruct(labels) > 0.5).float(), organ_masks(labels, self.labels)
