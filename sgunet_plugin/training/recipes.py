"""How each preset trains. The bundle and the nnU-Net trainers both follow these."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from sgunet_plugin.nn.losses import BinaryMaskLoss
from sgunet_plugin.training.augmentation.cutting import Cutting
from sgunet_plugin.training.optimizers import Muon
from sgunet_plugin.training.planning import Budget
from sgunet_plugin.training.shape_baselines import AutoencoderGuidance, GanGuidance
from sgunet_plugin.training.shape_guidance import ShapeGuidance

OPTIMIZERS: dict[str, Any] = {"muon": Muon, "adam": torch.optim.Adam}
USUAL_RATES = {"muon": 0.01, "adam": 0.001}
SHAPE_LOSSES = {"saae": ShapeGuidance, "autoencoder": AutoencoderGuidance, "gan": GanGuidance}
#: A warm-up starts from this share of the learning rate.
FIRST_RATE = 0.02


@dataclass(frozen=True)
class Recipe:
    """`warm_up`, `decay`, `ramp` and `frozen_norms` are shares of the run. A `decay` of 0 leaves the rate constant."""

    network: str
    budget: Budget
    delta: float
    batch_size: int
    optimizer: str
    learning_rate: float
    warm_up: float
    decay: float
    decay_power: float
    max_gradient_norm: float
    bfloat16: bool
    #: For how much of the run's end normalisation uses its stored statistics, as it will in segmenting.
    frozen_norms: float
    alpha: float
    dice: float
    theta1: float
    ramp: Sequence[float]
    saae_interval: int
    cutting: Cutting
    varies_intensity: bool
    theta2: float = 0.01
    shape_loss: str = "saae"
    network_options: Mapping[str, Any] = field(default_factory=dict)
    #: Whether the network also learns how the body lies, as a first pass does.
    pose: bool = False

    def rate(self, progress: float) -> float:
        """The learning rate, at a share of the run."""
        rising = FIRST_RATE + progress / self.warm_up if self.warm_up else 1
        falling = ((1 - progress) / self.decay) ** self.decay_power if self.decay else 1
        return self.learning_rate * min(rising, 1, falling)

    def make_optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        return OPTIMIZERS[self.optimizer](parameters, lr=self.learning_rate)

    def make_guidance(self, organs: int, size: Sequence[int], **options: Any) -> ShapeGuidance:
        """`options` are `ShapeGuidance`'s. The SAAE has the segmenter's kind of optimiser, at its usual rate."""
        own: dict[str, Any] = {
            "theta1": self.theta1,
            "theta2": self.theta2,
            "ramp": self.ramp,
            "interval": self.saae_interval,
            "optimizer": OPTIMIZERS[self.optimizer],
            "learning_rate": USUAL_RATES[self.optimizer],
            "reconstruction_loss": BinaryMaskLoss(self.alpha, self.dice),
        }
        return SHAPE_LOSSES[self.shape_loss](organs, size, **own | options)


FAST = Recipe(
    network="fast",
    budget=Budget(spatial_dims=3, stem_stride=2, scan_voxels=6e6, plane_side=256, patch_voxels=80_000),
    delta=0.5,
    batch_size=3,
    optimizer="muon",
    learning_rate=0.01,
    warm_up=0.03,
    decay=0.7,
    decay_power=1,
    max_gradient_norm=2,
    bfloat16=True,
    frozen_norms=0,
    alpha=0,
    dice=1,
    theta1=1,
    ramp=(0.1, 0.4),
    saae_interval=3,
    cutting=Cutting(),
    varies_intensity=True,
)
PAPER = Recipe(
    network="paper",
    budget=Budget(2, stem_stride=1, scan_voxels=1e9, plane_side=256, patch_voxels=65_536, window=(-200, 250)),
    delta=0.25,
    batch_size=4,
    optimizer="adam",
    learning_rate=0.001,
    warm_up=0,
    decay=1,
    decay_power=0.9,
    max_gradient_norm=math.inf,
    bfloat16=False,
    frozen_norms=0,
    alpha=0.5,
    dice=0,
    theta1=5,
    ramp=(0, 0),
    saae_interval=1,
    cutting=Cutting(tilt_degrees=0, warp=0),
    varies_intensity=False,
)
RECIPES = {
    "fast": FAST,
    "paper": PAPER,
    "vnet": replace(
        PAPER, network="vnet", batch_size=2, budget=replace(PAPER.budget, scan_voxels=8e6, patch_size=(64, 128, 128))
    ),
    "first_pass": replace(
        FAST,
        budget=replace(FAST.budget, spacing=(8, 4, 4), patch_size=(32, 80, 96)),
        batch_size=4,
        cutting=Cutting(foreground=0.6, slab=0.2, strip=0.05, beyond=0.04, reversed=0.7, children=0.2),
        network_options={"widths": (16, 32, 64, 96, 128), "depths": (0, 2, 2, 2, 2), "decoder_depths": (1, 1, 1, 1)},
        pose=True,
    ),
}
