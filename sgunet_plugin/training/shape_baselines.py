"""The two shape losses that the paper compares the SAAE with. Each stands wherever `ShapeGuidance` does."""

import torch.nn.functional as F
from torch import Tensor

from sgunet_plugin.training.shape_guidance import ShapeGuidance

#: A discriminator's loss does not fall as the masks improve, so at the shape loss's weight it would take over.
GAN_WEIGHT = 0.03


class AutoencoderGuidance(ShapeGuidance):
    """A plain autoencoder, which learns only to reconstruct true masks, and is no adversary."""

    def _own_loss(self, predicted: Tensor, true: Tensor) -> Tensor:
        reconstruction = self.reconstruction_loss(self.autoencoder(true)[0], true)
        self.terms["reconstruction"] = reconstruction.detach()
        return reconstruction


class GanGuidance(ShapeGuidance):
    """A discriminator with the SAAE's encoder, which judges each position's shape true or predicted."""

    def _shape_loss(self, predicted: Tensor, true: Tensor) -> Tensor:
        return GAN_WEIGHT * F.softplus(-self._realism(predicted)).mean()

    def _own_loss(self, predicted: Tensor, true: Tensor) -> Tensor:
        loss = F.softplus(self._realism(predicted)).mean() + F.softplus(-self._realism(true)).mean()
        self.terms["discriminator"] = loss.detach()
        return loss

    def _realism(self, shapes: Tensor) -> Tensor:
        return self.autoencoder.features(shapes).mean(1)
