"""A handler that saves what one process of a training ended with."""

import os
from pathlib import Path

import torch
from ignite.engine import Events


class RankDump:
    def __init__(self, folder):
        self.path = Path(folder, f"rank{os.environ['RANK']}")

    def attach(self, trainer):
        trainer.add_event_handler(Events.COMPLETED, self.save)

    def save(self, trainer):
        weights = [p.data for module in (trainer.network, trainer.shape_guidance) for p in module.parameters()]
        torch.save([*weights, trainer.state.batch["image"]], self.path)
