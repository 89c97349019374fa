"""The folder of one training run: claiming it, checkpointing into it and resuming from it."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from ignite.distributed import get_rank
from ignite.engine import Events
from torch import nn

from sgunet_plugin.datasets.survey import CaseFacts
from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.files import PARTIAL_PREFIX, check_writable
from sgunet_plugin.inference.spec import FORMAT_VERSION, ModelSpec, encode_spec
from sgunet_plugin.training.checkpoints import load_safely, save_atomically
from sgunet_plugin.training.network_files import TrainedNetwork, check_version
from sgunet_plugin.training.planning import Plan
from sgunet_plugin.workflow.config import resolved, running_workflow
from sgunet_plugin.workflow.trainer import ShapeGuidedTrainer

#: What a run may change when it resumes. The data is compared by its content instead.
FREE_SETTINGS = {"_meta_", "bundle_root", "dataset_dir", "output_dir", "device", "workers", "run", "training"}
OUTPUTS = ("configs", "models", "docs", "LICENSE", "progress.png", "validation.json")


class RunFolder:
    """Refuses a folder that holds a finished run, a running one, or somebody else's files of our names."""

    def __init__(self, output_dir: Any) -> None:
        if output_dir is None:
            raise InputError("no output folder was given; add --output_dir OUT")
        self.path = Path(str(output_dir)).expanduser()
        self.checkpoint, self.model, self.cache = (self.path / n for n in ("checkpoint.pt", "model.onnx", ".cache"))
        if get_rank() == 0:
            self._claim()

    def _claim(self) -> None:
        check_writable(self.path)
        if self.model.exists():  # written last
            raise InputError(f"{self.path}: it holds a finished run; choose another --output_dir, or delete it")
        if not self.checkpoint.exists():
            for name in (name for name in OUTPUTS if (self.path / name).exists()):
                raise InputError(f"{self.path}: training would replace its {name}; choose another --output_dir")
        self._lock = FileLock(self.cache / "lock")
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"{self.path}: another run is training into it; choose another --output_dir") from None
        for leftover in list(self.path.rglob(f"{PARTIAL_PREFIX}*")):
            shutil.rmtree(leftover)

    def release(self) -> None:
        self._lock.release()
        shutil.rmtree(self.cache)


class Checkpointer:
    """A handler that saves all that training needs after every epoch, and resumes from it if it is there."""

    def __init__(
        self,
        folder: RunFolder,
        plan: Plan,
        facts: Sequence[CaseFacts],
        network: nn.Module,
        history: list[Any],
        seed: int,
    ) -> None:
        self.folder, self.plan, self.network, self.history, self.seed = folder, plan, network, history, seed
        self.definition = resolved("network_def")
        self.config = {key: value for key, value in running_workflow().parser.get().items() if key not in FREE_SETTINGS}
        self.settings = {key: json.dumps(value, sort_keys=True, default=str) for key, value in self.config.items()}
        self.facts = facts
        digests = [case.scan_digest + case.mask_digest for case in facts]
        self.data = hashlib.sha256("".join([*digests, encode_spec(plan.spec)]).encode()).hexdigest()

    def trained(self) -> TrainedNetwork:
        weights = {name: tensor.cpu() for name, tensor in self.network.state_dict().items()}
        return TrainedNetwork(self.plan.spec, self.definition, self.plan.spatial_dims, weights)

    def attach(self, trainer: ShapeGuidedTrainer) -> None:
        if self.folder.checkpoint.exists():
            self._resume(trainer)
        trainer.add_event_handler(Events.EPOCH_STARTED, self._seed_epoch)
        if get_rank() == 0:
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    def keep_spec(self, spec: ModelSpec) -> None:
        """Store the postprocessing that was chosen after training, so that exporting the checkpoint includes it."""
        state = load_safely(self.folder.checkpoint)
        state["trained"]["spec"] = encode_spec(spec)
        save_atomically(state, self.folder.checkpoint)

    def _seed_epoch(self, trainer: ShapeGuidedTrainer) -> None:
        """So that no random state needs saving."""
        torch.manual_seed(hash((self.seed, trainer.state.epoch, get_rank())) % 2**32)

    def _save(self, trainer: ShapeGuidedTrainer) -> None:
        trained = self.trained()
        if not all(tensor.isfinite().all() for tensor in trained.weights.values()):
            raise InputError("the weights are NaN or infinite; the last good checkpoint is kept. Lower --learning_rate")
        state = {
            "format_version": FORMAT_VERSION,
            "trained": trained.description() | {"weights": trained.weights},
            "settings": self.settings,
            "data": self.data,
            "optimizer": trainer.optimizer.state_dict(),
            "shape_guidance": trainer.shape_guidance and trainer.shape_guidance.state_dict(),
            "position": [trainer.state.epoch, trainer.state.iteration, trainer.seconds, trainer.progress],
            "history": self.history,
        }
        save_atomically(state, self.folder.checkpoint)

    def _resume(self, trainer: ShapeGuidedTrainer) -> None:
        state = load_safely(self.folder.checkpoint)
        with blaming(self.folder.checkpoint):
            if not isinstance(state, dict) or "settings" not in state:
                raise InputError("it is not a checkpoint of this bundle; choose another --output_dir")
            check_version(state)
            changed = [f"--{key}" for key, value in state["settings"].items() if self.settings.get(key) != value]
            if changed or state["data"] != self.data:
                raise InputError(
                    f"it is from a run with other {', '.join(changed) or 'data'}; "
                    "repeat that run's command to resume it, or choose another --output_dir"
                )
        self.network.load_state_dict(state["trained"]["weights"])
        trainer.optimizer.load_state_dict(state["optimizer"])
        if trainer.shape_guidance:
            trainer.shape_guidance.load_state_dict(state["shape_guidance"])
        trainer.state.epoch, trainer.state.iteration, trainer.seconds, trainer.progress = state["position"]
        self.history[:] = state["history"]
