"""The alternating step of equations 5 and 6, as one object that any torch training loop can use."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from sgunet_plugin.errors import InputError
from sgunet_plugin.nn.autoencoder import ShapeAutoencoder
from sgunet_plugin.nn.losses import BinaryMaskLoss, organ_masks, shape_loss
from sgunet_plugin.training.optimizers import Muon

#: The default `longest_side`, by spatial dimensions.
LONGEST_SIDE = {2: 96, 3: 32}


class ShapeGuidance(nn.Module):
    """Owns the SAAE and its optimiser. Add `loss(…)` to the segmenter's loss, step the segmenter, then call `step()`.

    `size` is the spatial size of the logits. They are a softmax over the background and at least `organs` labels or,
    with `regions`, one sigmoid per organ. θ1 rises linearly between the two fractions of the run in `ramp`.
    The SAAE learns on every `interval`-th step, from shapes averaged down to `longest_side`, and its first layer has
    `width` channels. `state_dict()` includes its optimiser.
    """

    def __init__(
        self,
        organs: int,
        size: Sequence[int],
        *,
        theta1: float = 1.0,
        theta2: float = 0.01,
        ramp: Sequence[float] = (0.1, 0.4),
        regions: bool = False,
        reconstruction_loss: nn.Module | None = None,
        optimizer: Callable[..., torch.optim.Optimizer] = Muon,
        learning_rate: float = 1e-2,
        interval: int = 2,
        longest_side: int | None = None,
        width: int = 32,
    ) -> None:
        super().__init__()
        if min(theta1, theta2) < 0:
            raise InputError(f"theta1 and theta2 must not be negative, but are {theta1} and {theta2}")
        self.organs, self.regions, self.interval = organs, regions, interval
        self.theta1, self.theta2, self.ramp = theta1, theta2, ramp
        self.pooling = [math.ceil(side / (longest_side or LONGEST_SIDE[len(size)])) for side in size]
        self.autoencoder = ShapeAutoencoder(organs, len(size), width, width // 2)
        self.reconstruction_loss = reconstruction_loss or BinaryMaskLoss(alpha=0, dice=1)
        self.learning_rate = learning_rate
        self.optimizer = optimizer(self.autoencoder.parameters(), lr=learning_rate)
        self.autoencoder.requires_grad_(False)
        self.steps = 0
        #: The latest value of each loss term, unweighted, for logs.
        self.terms: dict[str, Tensor] = {}
        self._pending: tuple[Tensor, Tensor, float] | None = None
        self._synchronised = False

    def weight(self, progress: float) -> float:
        start, end = self.ramp
        return self.theta1 * (
            1.0 if progress >= end else 0.0 if progress <= start else (progress - start) / (end - start)
        )

    def loss(self, logits: Tensor, target: Tensor, progress: float = 1.0, valid: Tensor | None = None) -> Tensor:
        """θ1 times the shape loss, with the SAAE fixed. `progress` runs from 0 to 1 over the whole training.

        `target` is a (batch, 1, *space) label map, or one mask per region. Voxels outside `valid` do not count.
        """
        target = self._checked(logits, target, valid)
        self._synchronise()
        weight = self.weight(progress)
        with (
            torch.autocast(logits.device.type, enabled=False),
            torch.set_grad_enabled(torch.is_grad_enabled() and weight > 0),
        ):
            logits = logits.float()
            probabilities = logits.sigmoid() if self.regions else logits.softmax(1)[:, 1 : self.organs + 1]
            predicted, true = self._reduce(probabilities, valid), self._reduce(self._masks(target), valid)
            value = self._shape_loss(predicted, true)
        self._pending = (predicted.detach(), true, progress)
        self.terms["shape"] = value.detach()
        return weight * value

    def step(self) -> None:
        """Train the SAAE, with the segmenter fixed, on the shapes that `loss` last saw."""
        if self._pending is None:
            raise RuntimeError("call loss() before each step()")
        (predicted, true, progress), self._pending = self._pending, None
        self.steps += 1
        if (self.steps - 1) % self.interval:
            return
        self.autoencoder.requires_grad_(True)
        with torch.autocast(true.device.type, enabled=False):
            self._own_loss(predicted, true).backward()
        self.autoencoder.requires_grad_(False)
        self._update(progress)

    @torch.no_grad()
    def reconstruct(self, target: Tensor) -> Tensor:
        """The SAAE's reconstruction of true masks, as probabilities on their own grid."""
        masks = self._masks(target)
        reduced = self.autoencoder(self._reduce(masks, None))[0].sigmoid()
        mode = "bilinear" if masks.ndim == 4 else "trilinear"
        full = F.interpolate(reduced, scale_factor=[float(factor) for factor in self.pooling], mode=mode)
        return full[tuple(slice(side) for side in masks.shape)]

    def get_extra_state(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "steps": self.steps}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        # SGUNetTrainerPaper's checkpoints of format 1 have Muon's averages, which mean nothing to its Adam.
        if len(state["optimizer"]["param_groups"]) == len(self.optimizer.param_groups):
            self.optimizer.load_state_dict(state["optimizer"])
        self.steps = state["steps"]

    def _checked(self, logits: Tensor, target: Tensor, valid: Tensor | None) -> Tensor:
        """`target` with a channel axis. Torch would broadcast a wrong shape, and take a stray value for background."""
        if not isinstance(logits, Tensor) or logits.ndim != 2 + len(self.pooling):
            raise InputError(f"logits must be one tensor with {len(self.pooling)} spatial axes; give the finest output")
        if logits.shape[1] != self.organs if self.regions else logits.shape[1] <= self.organs:
            raise InputError(
                f"logits have {logits.shape[1]} channels for {self.organs} organs; a softmax needs one more for the "
                "background, and one sigmoid for each needs regions=True"
            )
        target = target[:, None] if target.ndim < logits.ndim else target
        expected = (len(logits), self.organs if self.regions else 1, *logits.shape[2:])
        if target.shape != expected:
            raise InputError(f"target has the shape {tuple(target.shape)}, but these logits need {expected}")
        highest = 1 if self.regions else logits.shape[1] - 1
        target = target.byte() if target.dtype == torch.bool else target
        stray = target != (target.round() if target.is_floating_point() else target).clamp(0, highest)
        if (stray if valid is None else stray * valid).any():
            raise InputError(f"target must hold whole numbers from 0 to {highest}; leave other voxels out with valid=")
        return target

    def _shape_loss(self, predicted: Tensor, true: Tensor) -> Tensor:
        return shape_loss(self.autoencoder.encode(predicted), self.autoencoder.encode(true))

    def _own_loss(self, predicted: Tensor, true: Tensor) -> Tensor:
        (from_predicted, latent), (from_true, true_latent) = self.autoencoder(predicted), self.autoencoder(true)
        reconstruction = self.reconstruction_loss(from_true, true) + self.reconstruction_loss(from_predicted, predicted)
        self.terms["reconstruction"] = reconstruction.detach()
        return reconstruction - self.theta2 * shape_loss(latent, true_latent)

    def _masks(self, target: Tensor) -> Tensor:
        return target.float() if self.regions else organ_masks(target, self.organs)

    def _reduce(self, shapes: Tensor, valid: Tensor | None) -> Tensor:
        if valid is not None:
            shapes = shapes * valid
        if shapes.ndim == 5 and self.pooling[0] == 1:  # the 2D kernel is several times faster
            return F.avg_pool2d(shapes.flatten(1, 2), self.pooling[1:], ceil_mode=True).unflatten(1, shapes.shape[1:3])
        return (F.avg_pool2d if shapes.ndim == 4 else F.avg_pool3d)(shapes, self.pooling, ceil_mode=True)

    def _update(self, progress: float) -> None:
        gradients = [parameter.grad for parameter in self.autoencoder.parameters() if parameter.grad is not None]
        if dist.is_initialized():
            for gradient in gradients:
                dist.all_reduce(gradient.div_(dist.get_world_size()))
        # A mixed-precision overflow that the segmenter's scaler skips must not poison the SAAE either.
        if nn.utils.clip_grad_norm_(self.autoencoder.parameters(), 1.0).isfinite():
            for group in self.optimizer.param_groups:
                group["lr"] = self.learning_rate * max(0.1, 1 - progress)
            self.optimizer.step()
        self.optimizer.zero_grad()

    def _synchronise(self) -> None:
        """Start every rank from the same weights; averaged gradients keep them so."""
        if dist.is_initialized() and not self._synchronised:
            for parameter in self.autoencoder.parameters():
                dist.broadcast(parameter.data, 0)
            self._synchronised = True
