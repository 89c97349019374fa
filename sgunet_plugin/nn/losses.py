"""The paper's losses. Masks and probabilities are (batch, organs, *space), without the background."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

#: Signed distances stop growing this many voxels from a boundary, where they are scaled to ±1.
DISTANCE_REACH = 8
#: Added to both sides of the Dice ratio, in voxels, so that an absent organ has a finite, gentle gradient.
DICE_SMOOTHING = 10.0
#: A logit whose probability is zero. Unlike minus infinity, it can be multiplied by zero.
IMPOSSIBLE = -1e4


def without_unknown(logits: Tensor, known: Tensor) -> Tensor:
    """Gives the background what softmax logits give to organs that are not `known`, a (batch, organs) mask.

    A label map that leaves such an organ out then agrees with any prediction of it, in every loss.
    """
    unknown = F.pad(~known, (1, 0), value=True).view(*logits.shape[:2], *[1] * (logits.ndim - 2))
    background = logits.masked_fill(~unknown, IMPOSSIBLE).logsumexp(1, keepdim=True)
    return torch.cat([background, logits[:, 1:].masked_fill(unknown[:, 1:], IMPOSSIBLE)], dim=1)


def organ_masks(labels: Tensor, organs: int) -> Tensor:
    """One-hot masks of labels 1 to `organs`, from a (batch, 1, *space) label map."""
    values = torch.arange(1, organs + 1, device=labels.device, dtype=labels.dtype)
    return (labels == values.view(-1, *[1] * (labels.ndim - 2))).float()


@torch.no_grad()
def signed_distances(masks: Tensor) -> Tensor:
    """Euclidean distance to each organ's boundary: -1 deep inside, 1 far outside, 0 where a sample lacks the organ."""
    inside = masks > 0.5
    present = inside.flatten(2).any(2).view(*masks.shape[:2], *[1] * (masks.ndim - 2))
    return (_distance_to(inside) - _distance_to(~inside)) * present / DISTANCE_REACH


def _distance_to(targets: Tensor) -> Tensor:
    """Exact up to the reach, because squared distances add up axis by axis. Runs on any device."""
    squared = torch.where(targets, 0.0, float(DISTANCE_REACH**2))
    for axis in range(2, targets.ndim):
        source, length = squared.clone(), targets.shape[axis]
        for shift in range(1, min(DISTANCE_REACH, length)):
            for to, start in ((0, shift), (shift, 0)):
                part = squared.narrow(axis, to, length - shift)
                torch.minimum(part, source.narrow(axis, start, length - shift) + shift**2, out=part)
    return squared.sqrt()


def boundary_loss(probabilities: Tensor, masks: Tensor) -> Tensor:
    """Kervadec et al.'s loss, taken from the masks as they are after augmentation."""
    return (probabilities * signed_distances(masks)).mean()


def dice_loss(probabilities: Tensor, masks: Tensor) -> Tensor:
    """One minus the mean over organs of the soft Dice of the whole batch."""
    overlap, predicted, true = (x.flatten(2).sum(2).sum(0) for x in (probabilities * masks, probabilities, masks))
    return 1 - ((2 * overlap + DICE_SMOOTHING) / (predicted + true + DICE_SMOOTHING)).mean()


class _MaskLoss(nn.Module):
    """Cross-entropy + `alpha` × boundary + `dice` × Dice. The defaults are the paper's."""

    def __init__(self, alpha: float = 0.5, dice: float = 0.0) -> None:
        super().__init__()
        self.alpha, self.dice = alpha, dice

    def _total(self, cross_entropy: Tensor, probabilities: Tensor, masks: Tensor) -> Tensor:
        total = cross_entropy
        if self.alpha:
            total = total + self.alpha * boundary_loss(probabilities, masks)
        if self.dice:
            total = total + self.dice * dice_loss(probabilities, masks)
        return total


class SegmentationLoss(_MaskLoss):
    """Equation 7, for softmax logits and a (batch, 1, *space) label map. Voxels outside `valid` do not count."""

    def forward(self, logits: Tensor, labels: Tensor, valid: Tensor | None = None) -> Tensor:
        log_probabilities = logits.float().log_softmax(1)
        probabilities, masks = log_probabilities.exp()[:, 1:], organ_masks(labels, logits.shape[1] - 1)
        if valid is None:
            return self._total(F.nll_loss(log_probabilities, labels[:, 0].long()), probabilities, masks)
        surprise = -log_probabilities.gather(1, labels.long() * valid)
        return self._total(_mean_over(valid, surprise), probabilities * valid, masks * valid)


class BinaryMaskLoss(_MaskLoss):
    """The same loss with one sigmoid per organ: for reconstructions (equation 8), and for overlapping regions."""

    def forward(self, logits: Tensor, masks: Tensor, valid: Tensor | None = None) -> Tensor:
        logits, masks = logits.float(), masks.float()
        if valid is None:
            return self._total(F.binary_cross_entropy_with_logits(logits, masks), logits.sigmoid(), masks)
        surprise = F.binary_cross_entropy_with_logits(logits, masks, reduction="none").mean(1, keepdim=True)
        return self._total(_mean_over(valid, surprise), logits.sigmoid() * valid, masks * valid)


def _mean_over(valid: Tensor, values: Tensor) -> Tensor:
    return (values * valid).sum() / valid.sum().clamp(min=1)


def pose_loss(outputs: Tensor, pose: Tensor, inside: Tensor) -> Tensor:
    """For a first pass: each voxel `inside` an organ tells which axes are reversed, and the body's size."""
    pose = pose[..., None, None, None].expand_as(outputs)
    axes = F.binary_cross_entropy_with_logits(outputs[:, :3], pose[:, :3], reduction="none").mean(1, keepdim=True)
    return _mean_over(inside, axes + F.smooth_l1_loss(outputs[:, 3:], pose[:, 3:], reduction="none", beta=0.1))


def shape_loss(latent: Tensor, other: Tensor) -> Tensor:
    """Equation 9 as a mean over positions. Latents have unit length, so it lies in [0, 4] whatever their size."""
    return (latent - other).square().sum(1).mean()
