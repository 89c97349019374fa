"""What identifies a run, and saving and resuming it."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Any

from ignite.distributed import get_rank
from ignite.engine import Events
from torch import nn

from sgunet_plugin.datasets.selection import Selection
from sgunet_plugin.datasets.survey import CaseFacts, training_digests
from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.inference.spec import FORMAT_VERSION, ModelSpec, check_version, decode_spec, encode_spec
from sgunet_plugin.training.checkpoints import load_safely, save_atomically
from sgunet_plugin.training.network_files import TrainedNetwork, load_weights
from sgunet_plugin.training.planning import Plan
from sgunet_plugin.workflow.config import resolved, running_workflow
from sgunet_plugin.workflow.run_folder import RunFolder
from sgunet_plugin.workflow.settings import FREE_SETTINGS, differences, record
from sgunet_plugin.workflow.trainer import ShapeGuidedTrainer

logger = logging.getLogger(__name__)


class Run:
    """One training: its folder, data, settings, network and history so far."""

    def __init__(
        self,
        folder: RunFolder,
        plan: Plan,
        facts: Sequence[CaseFacts],
        selection: Selection,
        network: nn.Module,
        pretrained: TrainedNetwork | None,
    ) -> None:
        self.folder, self.plan, self.network = folder, plan, network
        inherited = pretrained.trained_on if pretrained else ()
        self.trained_on = sorted({*inherited, *training_digests(selection, facts)})
        for case in (case for case in facts[len(selection.train) :] if case.scan_digest in inherited):
            logger.warning("The pretrained model trained on case %s, so its validation score will flatter", case.name)
        self.history: list[dict[str, Any]] = []
        self.definition = resolved("network_def")
        self.config = {key: value for key, value in running_workflow().parser.get().items() if key not in FREE_SETTINGS}
        self.settings = record(self.config)
        digests = [case.scan_digest + case.mask_digest for case in facts]
        self.data = hashlib.sha256("".join([*digests, *self.trained_on]).encode()).hexdigest()

    def trained(self) -> TrainedNetwork:
        weights = {name: tensor.cpu() for name, tensor in self.network.state_dict().items()}
        return TrainedNetwork(self.plan.spec, self.definition, self.plan.spatial_dims, weights, self.trained_on)

    def keep_spec(self, spec: ModelSpec) -> None:
        """Store the postprocessing that was chosen after training, so that exporting the checkpoint includes it."""
        state = load_safely(self.folder.checkpoint)
        state["trained"]["spec"] = encode_spec(spec)
        save_atomically(state, self.folder.checkpoint)


class Checkpointer:
    """A handler that saves all that training needs after every epoch, and resumes from it if it is there."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def attach(self, trainer: ShapeGuidedTrainer) -> None:
        if self.run.folder.checkpoint.exists():
            self._resume(trainer)
        if get_rank() == 0:
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    def _save(self, trainer: ShapeGuidedTrainer) -> None:
        trained = self.run.trained()
        if not all(tensor.isfinite().all() for tensor in trained.weights.values()):
            raise InputError("the weights are NaN or infinite; the last good checkpoint is kept. Lower --learning_rate")
        state = {
            "format_version": FORMAT_VERSION,
            "trained": trained.description() | {"weights": trained.weights},
            "settings": self.run.settings,
            "data": self.run.data,
            "optimizer": trainer.optimizer.state_dict(),
            "shape_guidance": trainer.shape_guidance and trainer.shape_guidance.state_dict(),
            "position": [trainer.state.epoch, trainer.state.iteration, trainer.seconds, trainer.progress],
            "history": self.run.history,
        }
        save_atomically(state, self.run.folder.checkpoint)

    def _resume(self, trainer: ShapeGuidedTrainer) -> None:
        state = load_safely(self.run.folder.checkpoint)
        with blaming(self.run.folder.checkpoint):
            if not isinstance(state, dict) or "settings" not in state:
                raise InputError("it is not a checkpoint of this bundle; choose another --output_dir")
            check_version(state.get("format_version"))
            chosen, defaults = differences(state["settings"], self.run.settings)
            if chosen or state["data"] != self.run.data or not self._same_plan(state["trained"]["spec"]):
                raise InputError(
                    f"it is from a run with other {', '.join(chosen[:3]) or 'data'}; "
                    "repeat that run's command to resume it, or choose another --output_dir"
                )
            load_weights(self.run.network, state["trained"]["weights"])
        if defaults:
            logger.warning("The run goes on with this release's defaults for %s", ", ".join(defaults))
        trainer.optimizer.load_state_dict(state["optimizer"])
        if trainer.shape_guidance:
            trainer.shape_guidance.load_state_dict(state["shape_guidance"])
        trainer.state.epoch, trainer.state.iteration, trainer.seconds, trainer.progress = state["position"]
        self.run.history[:] = state["history"]

    def _same_plan(self, stored: str) -> bool:
        """Headers are not in the data's digest. Piece rules are left out, since finishing a run chooses them."""
        then, now = decode_spec(stored), self.run.plan.spec
        return all(
            getattr(then, name) == getattr(now, name) for name in ("channels", "names", "orientation", "spacing")
        )
