"""The one interface that model files have, whatever the network inside."""

import torch
from torch import Tensor, nn

from sgunet_plugin.nn.networks import FastSGUNet
from sgunet_plugin.nn.slices import to_slices, to_volumes


def score_stride(network: nn.Module) -> tuple[int, ...]:
    """How much coarser than its input, along depth, height and width, `VolumeNetwork` leaves a network's logits."""
    return (1, *network.strides[0][-2:]) if isinstance(network, FastSGUNet) else (1, 1, 1)


class VolumeNetwork(nn.Module):
    """Takes (batch, channels, depth, height, width), even if `network` is 2D, and leaves out its last upsampling.

    With `labels`, any further outputs were only there to supervise training, and count as background. The last `kept`
    are the exception: they are returned after the labels, as differences from the background.
    """

    def __init__(self, network: nn.Module, spatial_dims: int, labels: int | None = None, kept: int = 0) -> None:
        super().__init__()
        self.network, self.spatial_dims, self.labels, self.kept = network, spatial_dims, labels, kept

    def forward(self, volumes: Tensor) -> Tensor:
        x = to_slices(volumes) if self.spatial_dims == 2 else volumes
        logits = self.network(x, coarse=True) if isinstance(self.network, FastSGUNet) else self.network(x)
        if self.spatial_dims == 2:
            logits = to_volumes(logits, volumes.shape[0])
        if self.labels is None or logits.shape[1] == self.labels + 1:
            return logits
        classes = logits.shape[1] - self.kept
        background = logits[:, :1]
        if classes > self.labels + 1:
            background = torch.maximum(background, logits[:, self.labels + 1 : classes].amax(1, keepdim=True))
        kept = [logits[:, classes:] + background] if self.kept else []
        return torch.cat([background, logits[:, 1 : self.labels + 1], *kept], dim=1)
