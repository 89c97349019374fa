"""Trainers for the `fast` and `paper` networks, which take only their strides from nnU-Net's plans."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn

from nnunet_trainers.trainer import SGUNetTrainer
from sgunet_plugin.nn.losses import BinaryMaskLoss, SegmentationLoss
from sgunet_plugin.nn.networks import FastSGUNet, PaperSGUNet, Strides
from sgunet_plugin.training.recipes import FAST, PAPER

STAGES = 5


class _PresetTrainer(SGUNetTrainer):
    """One output, and a learning rate that changes with every step."""

    @classmethod
    def build_preset(cls, in_channels: int, out_channels: int, planned: Strides) -> nn.Module:
        raise NotImplementedError

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = False,
    ) -> nn.Module:
        network: Any = cls.build_preset(
            num_input_channels, num_output_channels, configuration_manager.pool_op_kernel_sizes
        )
        # By this name, `-pretrained_weights` leaves the head out, so that the labels may differ.
        network.head = nn.Sequential(OrderedDict(seg_layers=network.head))
        return network

    def initialize(self) -> None:
        self.enable_deep_supervision = False
        super().initialize()

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, "_Schedule"]:
        optimizer = self.recipe.make_optimizer(self.network.parameters())
        return optimizer, _Schedule(self, optimizer)

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        """There is none to switch."""

    def train_step(self, batch: dict) -> dict:
        self.lr_scheduler.step()
        return super().train_step(batch)


class _Schedule:
    """In place of nnU-Net's scheduler. It keeps no count of its own, so a resumed run needs nothing restored."""

    def __init__(self, trainer: SGUNetTrainer, optimizer: torch.optim.Optimizer) -> None:
        self.trainer, self.optimizer = trainer, optimizer

    def step(self, epoch: int | None = None) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.trainer.recipe.rate(self.trainer.progress)


class SGUNetTrainerFast(_PresetTrainer):
    """The `fast` network with its own optimiser, and nnU-Net's loss."""

    delta = FAST.delta

    @classmethod
    def build_preset(cls, in_channels: int, out_channels: int, planned: Strides) -> nn.Module:
        if len(planned) > 2:  # the stem takes the plans' first halving, but keeps every slice
            stem = [1] * (len(planned[1]) - 2) + list(planned[1][-2:])
            planned = [stem, *planned[2:]]
        return FastSGUNet(in_channels, out_channels, planned[:STAGES], delta=cls.delta)


class SGUNetTrainerPaper(_PresetTrainer):
    """The paper's network, losses and optimiser."""

    preset = PAPER
    theta1, theta2, learning_rate = PAPER.theta1, PAPER.theta2, PAPER.learning_rate
    alpha = PAPER.alpha

    @classmethod
    def build_preset(cls, in_channels: int, out_channels: int, planned: Strides) -> nn.Module:
        return PaperSGUNet(in_channels, out_channels, planned[:STAGES], delta=cls.delta)

    def _build_loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        loss = (BinaryMaskLoss if self.label_manager.has_regions else SegmentationLoss)(self.alpha)
        return lambda logits, target: loss(logits, *self.split_ignored(target))
