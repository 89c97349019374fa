"""Dice on fixed validation patches, for watching a run. The scores that count are taken on whole scans at the end."""

import torch
from monai.metrics import compute_dice
from torch import Tensor

from sgunet_plugin.nn.losses import organ_masks
from sgunet_plugin.training.batches import Batches
from sgunet_plugin.training.loop import ShapeGuidedTrainer
from sgunet_plugin.training.shape_baselines import GanGuidance


@torch.no_grad()
def score_patches(trainer: ShapeGuidedTrainer, batches: Batches) -> dict[str, float]:
    """For the network, and for the shape autoencoder's reconstruction of the true masks."""
    trainer.network.eval()
    organs, guidance = len(batches.plan.spec.labels), trainer.shape_guidance
    true, found = [], {"dice": [], "saae_dice": []}  # type: ignore[var-annotated]
    for step in range(len(batches)):
        logits, labels, _ = trainer.scores(batches.augmented(batches[step], trainer.state.device))
        true.append(organ_masks(labels, organs).bool())
        found["dice"].append(organ_masks(logits.max(1, keepdim=True).indices, organs).bool())
        if guidance and not isinstance(guidance, GanGuidance):
            found["saae_dice"].append(guidance.reconstruct(labels) > 0.5)
    return {
        name: compute_dice(_as_one(masks), _as_one(true)).nanmean().item() for name, masks in found.items() if masks
    }


def _as_one(masks: list[Tensor]) -> Tensor:
    """All the patches as one sample, so that an organ's sliver in one of them counts for little."""
    return torch.cat(masks).transpose(0, 1).flatten(1)[None]
