"""SGU-Net as nnU-Net trainers, and the export of what they train."""

from nnunet_trainers.presets import SGUNetTrainerFast, SGUNetTrainerPaper
from nnunet_trainers.trainer import SGUNetTrainer

__all__ = ["SGUNetTrainer", "SGUNetTrainerFast", "SGUNetTrainerPaper"]
