"""MONAI's trainer with the alternating step, on a schedule measured in steps or in minutes."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ignite.distributed import get_rank
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from monai.engines.utils import IterationEvents
from torch import Tensor, nn

from sgunet_plugin.errors import InputError
from sgunet_plugin.inference.spec import POSE_OUTPUTS
from sgunet_plugin.nn.losses import pose_loss, without_unknown
from sgunet_plugin.nn.slices import to_slices, to_volumes
from sgunet_plugin.training.batches import Batch, Batches, Draw
from sgunet_plugin.training.machine import trains_in_bfloat16
from sgunet_plugin.training.settings import Settings
from sgunet_plugin.training.shape_guidance import ShapeGuidance

DEFAULT_EPOCHS = 200
UNLIMITED_EPOCHS = 10**9
GPU_WORKERS = 4
#: Measuring the shape loss's share of the gradient costs about a step, so it is done once in this many.
SHARE_INTERVAL = 150
#: Normalisation's stored statistics average over a twentieth of the steps so far, within this range of steps.
NORM_MEMORY = (10, 100)


class ShapeGuidedTrainer(SupervisedTrainer):
    """`network` is a `VolumeNetwork`, or one wrapped for several processes."""

    def __init__(
        self,
        settings: Settings,
        batches: Batches,
        network: nn.Module,
        shape_guidance: ShapeGuidance | None,
        device: torch.device,
        handlers: Sequence[Any],
        **options: Any,
    ) -> None:
        self.recipe, self.minutes, self.batches = settings.recipe, settings.minutes, batches
        self.shape_guidance = shape_guidance
        self.bfloat16 = self.recipe.bfloat16 and trains_in_bfloat16(network, device)
        self._norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d)]
        #: Spent training, over all resumptions.
        self.seconds = 0.0
        self.progress = 0.0
        self.history: list[dict[str, Any]] = []
        self._last_tick = time.monotonic()
        on_gpu = device.type == "cuda"
        workers = GPU_WORKERS * on_gpu if settings.workers is None else settings.workers
        loader = torch.utils.data.DataLoader(
            batches, None, num_workers=workers, collate_fn=_as_it_is, pin_memory=on_gpu, generator=torch.Generator()
        )
        super().__init__(
            device=device,
            max_epochs=UNLIMITED_EPOCHS if settings.minutes else settings.epochs or DEFAULT_EPOCHS,
            train_data_loader=loader,
            network=network,
            optimizer=self.recipe.make_optimizer(network.parameters()),
            decollate=False,
            **options,
        )
        self._register_handlers(handlers)  # only now, since a handler that resumes needs the optimiser
        self.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._stop_if_done)

    def run(self) -> None:  # type: ignore[override]
        if self.progress < 1:  # ignite would start a finished run again
            super().run()

    def scores(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Logits for the organs that the labels show, those labels on the logits' grid, and any outputs for pose."""
        # One process validates alone, so it must not call the wrapper that waits for the others.
        network = self.network if self.network.training else getattr(self.network, "module", self.network)
        with torch.autocast(self.state.device.type, torch.bfloat16, self.bfloat16):
            outputs, labels = at_one_offset(self.inferer(batch.image, network), batch.label)
        outputs = outputs.to(torch.float32, memory_format=torch.contiguous_format)
        logits, pose = outputs.tensor_split([-POSE_OUTPUTS], dim=1) if self.recipe.pose else (outputs, outputs[:, :0])
        if not batch.known.all():
            logits = without_unknown(logits, torch.from_numpy(batch.known).to(logits.device, non_blocking=True))
        if self.batches.plan.spatial_dims == 2:
            logits, labels = to_slices(logits), to_slices(labels)
        return logits, labels, pose

    def _start_epoch(self) -> None:
        """Each epoch's randomness comes from its number, so that no random state needs saving."""
        self.batches.epoch = self.state.epoch
        torch.manual_seed(hash((*self.batches.seed, self.state.epoch, get_rank())) % 2**32)
        self._last_tick = time.monotonic()

    def _iteration(self, engine: Any, draw: Draw) -> dict[str, Any]:  # type: ignore[override]
        self._follow_schedule()
        batch = self.batches.augmented(draw, self.state.device)
        self.state.batch = {"image": batch.image, "label": batch.label}
        logits, labels, pose = self.scores(batch)
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        loss = segmentation = self.loss_function(logits, labels)
        terms = {"segmentation": segmentation}
        if self.recipe.pose:
            terms["pose"] = pose_loss(pose, torch.from_numpy(batch.pose).to(pose), labels > 0)
            loss = loss + terms["pose"]
        if self.shape_guidance:
            shape = self.shape_guidance.loss(logits, labels, self.progress)
            loss = loss + shape
            if self.state.iteration % SHARE_INTERVAL == 0 and shape.requires_grad and not dist.is_initialized():
                terms["shape_share"] = gradient_share(shape, segmentation, self.network)
        self.fire_event(IterationEvents.LOSS_COMPLETED)
        self._descend(loss)
        if self.shape_guidance:
            self.shape_guidance.step()
            terms |= self.shape_guidance.terms
        self._advance()
        total, *values = torch.stack([loss, *terms.values()]).tolist()
        self.state.output = {"loss": total, "terms": dict(zip(terms, values, strict=True))}
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    def _follow_schedule(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.rate(self.progress)
        self.network.train()
        for norm in self._norms:
            norm.training = self.progress < 1 - self.recipe.frozen_norms
            norm.momentum = 1 / min(max(self.state.iteration / 20, NORM_MEMORY[0]), NORM_MEMORY[1])

    def _descend(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        # Ranks share their gradients, so all of them stop together.
        norm = nn.utils.clip_grad_norm_(self.network.parameters(), self.recipe.max_gradient_norm, foreach=True)
        if not (norm + loss).isfinite():
            raise InputError(
                f"the loss is NaN or infinite at step {self.state.iteration}; the last good checkpoint is kept. "
                "Lower --learning_rate, and train into a new --output_dir"
            )
        self.optimizer.step()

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


def _as_it_is(draw: Any) -> Any:
    return draw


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
