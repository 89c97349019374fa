"""MONAI's trainer with the alternating step, on a schedule measured in steps or in minutes."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from monai.engines.utils import IterationEvents
from torch import Tensor, nn

from sgunet_plugin.errors import InputError
from sgunet_plugin.nn.slices import to_slices, to_volumes
from sgunet_plugin.training.machine import trains_in_bfloat16
from sgunet_plugin.training.shape_guidance import ShapeGuidance

DEFAULT_EPOCHS = 200
UNLIMITED_EPOCHS = 10**9
#: Measuring the shape loss's share of the gradient costs about a step, so it is done once in this many.
SHARE_INTERVAL = 150


def epoch_limit(epochs: Any, minutes: Any) -> int:
    if epochs is not None and minutes is not None:
        raise InputError("both --epochs and --minutes were given; choose one")
    return UNLIMITED_EPOCHS if minutes else epochs or DEFAULT_EPOCHS


class ShapeGuidedTrainer(SupervisedTrainer):
    """`network` is a `VolumeNetwork`. `schedule` takes progress, from 0 to 1, to a factor on the learning rate."""

    def __init__(
        self,
        shape_guidance: ShapeGuidance | None,
        schedule: Callable[[float], float],
        spatial_dims: int,
        minutes: float | None = None,
        bfloat16: bool = False,
        max_gradient_norm: float = float("inf"),
        train_handlers: Sequence[Any] = (),
        **options: Any,
    ) -> None:
        self.shape_guidance, self.schedule, self.spatial_dims = shape_guidance, schedule, spatial_dims
        self.minutes, self.max_gradient_norm = minutes, max_gradient_norm
        self.base_rates = [group["lr"] for group in options["optimizer"].param_groups]
        self.bfloat16 = bfloat16 and trains_in_bfloat16(options["network"], torch.device(options["device"]))
        #: Spent training, over all resumptions.
        self.seconds = 0.0
        self.progress = 0.0
        self._last_tick = time.monotonic()
        super().__init__(decollate=False, **options)
        self._register_handlers(train_handlers)  # only now, since a handler that resumes needs the optimiser
        self.add_event_handler(Events.STARTED, lambda: setattr(self, "_last_tick", time.monotonic()))
        self.add_event_handler(Events.EPOCH_COMPLETED, self._stop_if_done)

    def run(self) -> None:  # type: ignore[override]
        if self.progress < 1:  # ignite would start a finished run again
            super().run()

    def _iteration(self, engine: Any, batchdata: dict[str, Tensor]) -> dict[str, Any]:
        images, labels = self.prepare_batch(batchdata, self.state.device, self.non_blocking)
        for group, rate in zip(self.optimizer.param_groups, self.base_rates, strict=True):
            group["lr"] = rate * self.schedule(self.progress)
        self.network.train()
        with torch.autocast(self.state.device.type, torch.bfloat16, self.bfloat16):
            logits, labels = at_one_offset(self.inferer(images, self.network), labels)
        logits = logits.to(torch.float32, memory_format=torch.contiguous_format)
        if self.spatial_dims == 2:
            logits, labels = to_slices(logits), to_slices(labels)
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        loss = segmentation = self.loss_function(logits, labels)
        terms = {"segmentation": segmentation}
        if self.shape_guidance:
            shape = self.shape_guidance.loss(logits, labels, self.progress)
            loss = loss + shape
            if self.state.iteration % SHARE_INTERVAL == 0 and shape.requires_grad and not dist.is_initialized():
                terms["shape_share"] = gradient_share(shape, segmentation, self.network)
        self.fire_event(IterationEvents.LOSS_COMPLETED)
        self.optimizer.zero_grad()
        loss.backward()
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        # Ranks share their gradients, so all of them stop together.
        norm = nn.utils.clip_grad_norm_(self.network.parameters(), self.max_gradient_norm, foreach=True)
        if not (norm + loss).isfinite():
            raise InputError(
                f"the loss is NaN or infinite at step {self.state.iteration}; the last good checkpoint is kept. "
                "Lower --learning_rate, and train into a new --output_dir"
            )
        self.optimizer.step()
        if self.shape_guidance:
            self.shape_guidance.step()
            terms |= self.shape_guidance.terms
        self._advance()
        self.state.output = {"loss": loss.item(), "terms": {name: term.item() for name, term in terms.items()}}
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    def _advance(self) -> None:
        now = time.monotonic()
        self.seconds, self._last_tick = self.seconds + now - self._last_tick, now
        if self.minutes is None:
            self.progress = self.state.iteration / (self.state.max_epochs * self.state.epoch_length)
            return
        progress = torch.tensor(min(1.0, self.seconds / 60 / self.minutes), device=self.state.device)
        if dist.is_initialized():
            dist.broadcast(progress, 0)
        self.progress = progress.item()
        if self.progress >= 1:
            self.terminate_epoch()

    def _stop_if_done(self) -> None:
        if self.progress >= 1 and self.minutes is not None:
            self.terminate()


def gradient_share(term: Tensor, rest: Tensor, network: nn.Module) -> Tensor:
    """The length of `term`'s gradient on the network's weights, over the sum of that and `rest`'s."""
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    own, other = (
        nn.utils.get_total_norm(torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True))
        for loss in (term, rest)
    )
    return own / (own + other)


def at_one_offset(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Where logits are half as fine as labels, both at one random corner of every 2×2 block of labels.

    On average that is the loss of the upsampled logits, at a quarter of the cost.
    """
    if logits.shape[2:] == labels.shape[2:]:
        return logits, labels
    if (2 * logits.shape[3], 2 * logits.shape[4]) != labels.shape[3:]:
        return F.interpolate(logits, labels.shape[2:], mode="trilinear"), labels
    row, column = torch.randint(2, (2,)).tolist()
    taps = logits.new_tensor([[0.25, 0.75, 0], [0, 0.75, 0.25]])
    kernel = torch.outer(taps[row], taps[column]).repeat(logits.shape[1], 1, 1, 1)
    shifted = F.conv2d(to_slices(logits), kernel, padding=1, groups=logits.shape[1])
    return to_volumes(shifted, len(logits)), labels[..., row::2, column::2].contiguous()
