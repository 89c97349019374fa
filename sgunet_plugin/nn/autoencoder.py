"""The shape adversarial autoencoder (SAAE). It sees masks or probabilities, never the image."""

import torch.nn.functional as F
from torch import Tensor, nn

#: The latent has one position for this many voxels along each axis.
REDUCTION = 4
#: Organs are rare, so reconstructions start near "nothing here" (a probability of 2 %).
INITIAL_LOGIT = -4.0


class ShapeAutoencoder(nn.Module):
    """Strided convolutions to a bottleneck and back, with no skips, and no statistics for ranks to disagree on."""

    def __init__(self, organs: int, spatial_dims: int, width: int = 32, latent_channels: int = 16) -> None:
        super().__init__()
        conv, transposed = (nn.Conv2d, nn.ConvTranspose2d) if spatial_dims == 2 else (nn.Conv3d, nn.ConvTranspose3d)
        self.encoder = nn.Sequential(
            *(conv(organs, width, 2, 2), nn.LeakyReLU(0.1)),
            *(conv(width, 2 * width, 2, 2), nn.LeakyReLU(0.1)),
            conv(2 * width, latent_channels, 3, padding=1),
        )
        head = transposed(width, organs, 2, 2)
        self.decoder = nn.Sequential(
            *(conv(latent_channels, 2 * width, 3, padding=1), nn.LeakyReLU(0.1)),
            *(transposed(2 * width, width, 2, 2), nn.LeakyReLU(0.1)),
            head,
        )
        for layer in self.modules():
            if isinstance(layer, conv):
                nn.init.kaiming_normal_(layer.weight)
        assert head.bias is not None
        nn.init.constant_(head.bias, INITIAL_LOGIT)

    def features(self, shapes: Tensor) -> Tensor:
        padding = [amount for side in reversed(shapes.shape[2:]) for amount in (0, -side % REDUCTION)]
        return self.encoder(F.pad(shapes, padding) if any(padding) else shapes)

    def encode(self, shapes: Tensor) -> Tensor:
        """A unit vector per position: the adversary could otherwise win just by inflating the latent."""
        return F.normalize(self.features(shapes), dim=1)

    def forward(self, shapes: Tensor) -> tuple[Tensor, Tensor]:
        """The reconstruction's logits, and the latent."""
        latent = self.encode(shapes)
        logits = self.decoder(latent * latent.shape[1] ** 0.5)
        return logits[(..., *(slice(side) for side in shapes.shape[2:]))], latent
