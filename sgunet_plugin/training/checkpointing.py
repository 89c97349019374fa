"""What identifies a run, and saving and resuming it."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ignite.distributed import get_rank
from ignite.engine import Events
from torch import nn

from sgunet_plugin.datasets.survey import Survey
from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.inference.spec import FORMAT_VERSION, check_version
from sgunet_plugin.training.checkpoints import load_safely, save_atomically
from sgunet_plugin.training.loop import ShapeGuidedTrainer
from sgunet_plugin.training.network_files import TrainedNetwork, load_weights
from sgunet_plugin.training.settings import Settings, parse_settings

#: Format 1 lists a config's ids. These hold what are now settings with parts.
FORMAT_1_GROUPS = {
    "network_def": "network_options",
    "shape_guidance_def": "shape_options",
    "train#patch": "patch",
    "piece_rules": "piece_rules",
    "labels": "labels",
}


class Checkpointer:
    """A handler that saves all that training needs after every epoch, and resumes from it if it is there."""

    def __init__(
        self, path: Path, settings: Settings, facts: Survey, network: nn.Module, trained: Callable[[], TrainedNetwork]
    ) -> None:
        self.path, self.settings, self.facts, self.network, self.trained = path, settings, facts, network, trained

    def attach(self, trainer: ShapeGuidedTrainer) -> None:
        if self.path.exists():
            self._resume(trainer)
        if get_rank() == 0:
            trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: self.save(trainer, self.trained()))

    def save(self, trainer: ShapeGuidedTrainer, trained: TrainedNetwork) -> None:
        if not all(tensor.isfinite().all() for tensor in trained.weights.values()):
            raise InputError("the weights are NaN or infinite; the last good checkpoint is kept. Lower --learning_rate")
        state = {
            "format_version": FORMAT_VERSION,
            "trained": trained.description() | {"weights": trained.weights},
            "first_pass": trained.first_pass,
            "settings": json.dumps(self.settings.chosen()),
            "data": _data_digest(self.facts),
            "optimizer": trainer.optimizer.state_dict(),
            "shape_guidance": trainer.shape_guidance and trainer.shape_guidance.state_dict(),
            "position": [trainer.state.epoch, trainer.state.iteration, trainer.seconds, trainer.progress],
            "history": trainer.history,
        }
        save_atomically(state, self.path)

    def _resume(self, trainer: ShapeGuidedTrainer) -> None:
        state = load_safely(self.path)
        with blaming(self.path):
            if not isinstance(state, dict) or "settings" not in state:
                raise InputError("it is not a checkpoint of this bundle; choose another --output_dir")
            check_version(state.get("format_version"))
            if changed := self._changes(state):
                raise InputError(
                    f"it is from a run with other {', '.join(changed[:3])}; "
                    "repeat that run's command to resume it, or choose another --output_dir"
                )
            load_weights(self.network, state["trained"]["weights"])
        trainer.optimizer.load_state_dict(state["optimizer"])
        if trainer.shape_guidance:
            trainer.shape_guidance.load_state_dict(state["shape_guidance"])
        trainer.state.epoch, trainer.state.iteration, trainer.seconds, trainer.progress = state["position"]
        trainer.history = state["history"]

    def _changes(self, state: Mapping[str, Any]) -> list[str]:
        if state["format_version"] == 1:
            earlier = _from_format_1(state["settings"], self.settings)
            digests = [case.scan_digest + case.mask_digest for case in (*self.facts.train, *self.facts.validation)]
            data = _sha256("".join([*digests, *state["trained"]["trained_on"]]))
        else:
            earlier, data = parse_settings(json.loads(state["settings"])), _data_digest(self.facts)
        had = earlier.chosen()
        changed = [f"--{name} (it had {had.get(name, 'the default')})" for name in self.settings.differences(earlier)]
        return changed + ["data"] * (data != state["data"])


def _data_digest(facts: Survey) -> str:
    """Of the voxels and where they lie, whatever the files are now called."""
    parts = facts.train, facts.validation, facts.others
    return _sha256(repr([[(c.scan_digest, c.mask_digest, c.grid.affine.round(3).tolist()) for c in p] for p in parts]))


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _from_format_1(stored: Mapping[str, Any], now: Settings) -> Settings:
    """Its components were named by Python paths that are gone, so those of the present run stand in for them."""
    values: dict[str, Any] = {name: value for name, value in now.chosen().items() if name in ("augmentations", "loss")}
    for key in stored["chosen"]:
        value = json.loads(stored["values"].get(key, "null"))
        group = next((group for group in FORMAT_1_GROUPS if key.startswith(f"{group}#")), None)
        if group:
            *parents, name = key.replace(group, FORMAT_1_GROUPS[group], 1).split("#")
            place = values
            for parent in parents:
                place = place.setdefault(parent, {})
            place[name] = value
        elif key in Settings.__struct_fields__ and value is not None:
            with suppress(InputError):  # an expression
                values |= parse_settings({key: value}).chosen()
    return parse_settings(values)
