"""nnU-Net's own training, with ultralight convolutions and the shape loss."""

import io
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from batchgenerators.utilities.file_and_folder_operations import load_pickle
from nnunetv2.training.data_augmentation.compute_initial_patch_size import get_patch_size
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn

from nnunet_trainers.geometry import REORIENT, Geometry, survey
from nnunet_trainers.lean import train_by_sample
from sgunet_plugin.datasets.raw import unknown_labels
from sgunet_plugin.errors import InputError, blaming, exit_with_one_line
from sgunet_plugin.nn.convert import count_parameters, to_ultralight
from sgunet_plugin.nn.losses import without_unknown
from sgunet_plugin.startup import keep_freed_memory, keep_no_more_memory
from sgunet_plugin.training.checkpoints import load_safely, save_atomically
from sgunet_plugin.training.recipes import FAST, PAPER, Recipe
from sgunet_plugin.training.shape_guidance import ShapeGuidance

#: nnU-Net turns slices by up to 180°, which puts the left kidney where the right one was.
MAX_ROTATION = math.radians(30)
NNUNET_SCALING = (0.85, 1.25)
TERMS = ("segmentation_loss", "shape_loss", "reconstruction_loss")
#: The variables that shorten a run, and the attribute that each sets.
SCHEDULE = {"SGUNET_EPOCHS": "num_epochs", "SGUNET_STEPS_PER_EPOCH": "num_iterations_per_epoch"}


class SGUNetTrainer(nnUNetTrainer):
    """A subclass may set any of these."""

    preset = FAST
    delta = PAPER.delta
    theta1, theta2, learning_rate = FAST.theta1, FAST.theta2, FAST.learning_rate
    alpha = FAST.alpha
    #: Bring back nnU-Net's mirroring and rotations. Only for data with no left and right to tell apart.
    mirror = False

    def __init__(
        self,
        plans: dict,
        configuration: str,
        fold: int,
        dataset_json: dict,
        device: torch.device = torch.device("cuda"),  # noqa: B008  nnU-Net relies on this default under DDP
    ) -> None:
        super().__init__(plans, configuration, fold, dataset_json, device)
        self.num_epochs: int = _count_from("SGUNET_EPOCHS", self.num_epochs)
        self.num_iterations_per_epoch: int = _count_from("SGUNET_STEPS_PER_EPOCH", self.num_iterations_per_epoch)
        self._fit_validation()
        self.given_schedule = [variable for variable in SCHEDULE if os.environ.get(variable)]
        self.not_labelled: dict[str, frozenset[int]] = {}
        if "not_labelled" in dataset_json:
            with exit_with_one_line(), blaming("dataset.json"):
                self.not_labelled = unknown_labels(dataset_json["not_labelled"], _plain_labels(self.label_manager))
        self._cases: Sequence[str] = ()
        self.initial_lr = self.learning_rate
        self.save_every = 1  # these checkpoints are small
        self.step_in_epoch = 0
        self.geometry: Geometry | None = None
        self.logger.local_logger.my_fantastic_logging.update({term: [] for term in TERMS})

    def _fit_validation(self) -> None:
        self.num_val_iterations_per_epoch: int = min(
            self.num_val_iterations_per_epoch, math.ceil(self.num_iterations_per_epoch / 5)
        )

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        network = nnUNetTrainer.build_network_architecture(
            plans_manager, configuration_manager, num_input_channels, num_output_channels, enable_deep_supervision
        )
        network.conversion = to_ultralight(network, cls.delta)
        return network

    def initialize(self) -> None:
        if self.device.type == "cpu":
            keep_freed_memory()
        super().initialize()
        self.guidance = self.build_guidance().to(self.device)
        self.segmentation_loss = self.loss
        self.loss: Any = self._guided_loss
        network = self.network.module if self.is_ddp else self.network
        self.saves_memory = self.device.type == "cpu" and hasattr(network, "conversion")
        if self.saves_memory:
            train_by_sample(network)
        self.print_to_log_file("Network:", getattr(network, "conversion", f"{count_parameters(network):,} parameters"))
        self.print_to_log_file(f"Shape autoencoder, for training only: {count_parameters(self.guidance):,} parameters")

    @property
    def recipe(self) -> Recipe:
        """The bundle's preset, with what a subclass has set."""
        own = {name: getattr(self, name) for name in ("theta1", "theta2", "alpha")}
        return replace(self.preset, learning_rate=self.initial_lr, **own)

    def build_guidance(self) -> ShapeGuidance:
        regions = self.label_manager.has_regions
        organs = self.label_manager.num_segmentation_heads - (not regions)
        size = self.configuration_manager.patch_size
        return self.recipe.make_guidance(organs, size, regions=regions)

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple:
        stock = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        if self.mirror:
            return stock
        (_, angle), in_plane, _, _ = stock
        angle, patch = min(angle, MAX_ROTATION), self.configuration_manager.patch_size
        uncut = get_patch_size(patch[1:] if in_plane else patch, angle, angle, angle, NNUNET_SCALING)
        self.inference_allowed_mirroring_axes = None
        return (-angle, angle), in_plane, np.array([patch[0], *uncut]) if in_plane else uncut, None

    @property
    def progress(self) -> float:
        return (self.current_epoch + self.step_in_epoch / self.num_iterations_per_epoch) / self.num_epochs

    def on_train_start(self) -> None:
        train, validation = self.do_split()
        self.geometry, everything = self._survey(train), self._survey({*train, *validation})
        if len(everything.orientations) > 1 and not self.mirror and not self.current_epoch:
            raise SystemExit(
                f"error: the scans have mixed voxel orders ({everything.describe()}), which would confuse left and "
                f"right; {REORIENT}"
            )
        super().on_train_start()
        self.print_to_log_file("Voxel orders of the training scans:", self.geometry.describe())

    def _survey(self, cases: Iterable[str]) -> Geometry:
        properties = (load_pickle(f"{self.preprocessed_dataset_folder}/{case}.pkl") for case in cases)
        return survey(properties, self.plans_manager.transpose_forward)

    def on_train_epoch_start(self) -> None:
        self.step_in_epoch = 0
        super().on_train_epoch_start()

    def train_step(self, batch: dict) -> dict:
        self._cases = batch.get("keys", ())
        result = super().train_step(batch)
        if not np.isfinite(result["loss"]):
            message = (
                f"the loss is {result['loss']} in epoch {self.current_epoch}, step {self.step_in_epoch}; "
                "look for NaN in the scans or lower the learning rate, then resume with --c"
            )
            self.print_to_log_file("Stopping:", message, also_print_to_console=False)
            raise FloatingPointError(message)
        self.guidance.step()
        self.step_in_epoch += 1
        terms = {f"{name}_loss": value for name, value in self.guidance.terms.items()}
        terms["segmentation_loss"] = self._segmentation_term
        # Just after resuming, the autoencoder may not have had its turn yet.
        return result | {term: float(terms.get(term, math.nan)) for term in TERMS}

    def on_train_epoch_end(self, train_outputs: list[dict]) -> None:
        super().on_train_epoch_end(train_outputs)
        means = {term: float(np.nanmean([output[term] for output in train_outputs])) for term in TERMS}
        for term, mean in means.items():
            self.logger.log(term, mean, self.current_epoch)
        terms = ", ".join(f"{term} {mean:.4f}" for term, mean in means.items())
        self.print_to_log_file(f"{terms}, shape_weight {self.guidance.weight(self.progress):.3f}")

    def validation_step(self, batch: dict) -> dict:
        self._cases = batch.get("keys", ())
        return super().validation_step(batch)

    def _only_labelled(self, logits: Tensor) -> Tensor:
        unknown = [self.not_labelled.get(case, ()) for case in self._cases]
        known = [[label not in own for label in range(1, logits.shape[1])] for own in unknown]
        return without_unknown(logits.float(), torch.tensor(known, device=logits.device)) if any(unknown) else logits

    def _guided_loss(self, output: Any, target: Any) -> Tensor:
        if self.saves_memory:
            keep_no_more_memory()  # than the first forward pass took
        output = [*map(self._only_labelled, output)] if self.enable_deep_supervision else self._only_labelled(output)
        loss = self.segmentation_loss(output, target)
        if not self.network.training:  # so that val_loss stays comparable with other trainers'
            return loss
        self._segmentation_term = loss.detach()
        if self.enable_deep_supervision:
            output, target = output[0], target[0]
        target, valid = self.split_ignored(target)
        return loss + self.guidance.loss(output, target, self.progress, valid)

    def split_ignored(self, target: Tensor) -> tuple[Tensor, Tensor | None]:
        """The labels or region masks, and where they count."""
        if not self.label_manager.has_ignore_label:
            return target, None
        if self.label_manager.has_regions:
            return target[:, :-1], target[:, -1:] == 0
        return target, target != self.label_manager.ignore_label

    def save_checkpoint(self, filename: str) -> None:
        buffer = io.BytesIO()
        super().save_checkpoint(buffer)
        if not buffer.tell():  # another rank, or checkpoints are off
            return
        buffer.seek(0)
        checkpoint = _without_numpy(torch.load(buffer, "cpu", weights_only=False))  # our own bytes
        checkpoint |= {"shape_guidance": self.guidance.state_dict(), "geometry": msgspec.to_builtins(self.geometry)}
        checkpoint["schedule"] = {variable: getattr(self, SCHEDULE[variable]) for variable in self.given_schedule}
        save_atomically(checkpoint, Path(filename))

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        with exit_with_one_line():  # first, because nnU-Net would unpickle anything
            checkpoint = load_safely(Path(filename_or_checkpoint))
        for variable, value in checkpoint.get("schedule", {}).items():  # before the scheduler is made
            if variable not in self.given_schedule:
                self.given_schedule.append(variable)
                setattr(self, SCHEDULE[variable], value)
        self._fit_validation()
        super().load_checkpoint(filename_or_checkpoint)
        self.guidance.load_state_dict(checkpoint["shape_guidance"])


def _plain_labels(manager: LabelManager) -> dict[str, int]:
    if manager.has_regions:
        raise InputError("not_labelled does not work with regions; give each label one value")
    return manager.label_dict


def _count_from(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal() or int(text) < 1:
        raise SystemExit(f"error: {variable} is {text!r}; set it to a whole number of at least 1, or unset it")
    return int(text)


def _without_numpy(value: Any) -> Any:
    """nnU-Net logs numpy's numbers, which `weights_only=True` refuses."""
    if type(value) is dict:
        return {key: _without_numpy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_without_numpy, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
