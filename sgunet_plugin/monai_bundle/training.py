"""What `train.json` and `evaluate.json` name."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from monai.inferers import Inferer
from torch import nn

from sgunet_plugin.datasets.survey import survey
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.inference.model import Model
from sgunet_plugin.monai_bundle.config import entry_point, read_settings
from sgunet_plugin.monai_bundle.writing import write_bundle
from sgunet_plugin.nn.registry import build_network
from sgunet_plugin.training.network_files import read_trained
from sgunet_plugin.training.run import train
from sgunet_plugin.training.setup import select_cases
from sgunet_plugin.training.validation import evaluate


def network(trained: dict[str, Any] | None = None, **options: Any) -> nn.Module:
    """The network that the bundle's weights fit. A run plans its own, with the same `options`."""
    return build_network({**(trained or read_trained("ct").definition), **options})


@dataclass
class Trainer:
    """Stands where MONAI expects a trainer. The real one needs the data first, so `run_training` makes it."""

    max_epochs: int | None
    inferer: Inferer
    train_handlers: Sequence[Any]


def run_training() -> None:
    with entry_point() as parser:
        settings, trainer = read_settings(parser), parser.get_parsed_content("train::trainer")
        publish = partial(write_bundle, folder=Path(str(settings.output_dir)).expanduser(), settings=settings)
        train(settings, publish, parser.get_parsed_content("loss"), trainer.inferer, trainer.train_handlers)


def run_evaluation(model: str) -> None:
    with entry_point() as parser:
        settings = msgspec.structs.replace(
            read_settings(parser),
            auxiliary_labels={},
            background=(),
            unlabelled=(),
            extra_dataset_dir=(),
            source_weights={},
        )
        settings.require("dataset_dir", "output_dir")
        selection = select_cases(settings, taught=[name for names in settings.labels.values() for name in names])
        own = {canonical_name(name) for name in Model(model).spec.names.values()}
        shared = {name: [name] for name in selection.labels.values() if canonical_name(name) in own}
        if shared and not settings.labels:  # so that an organ includes the tumours that the model has no output for
            selection = select_cases(msgspec.structs.replace(settings, labels=shared))
        evaluate(model, selection, survey(selection), Path(str(settings.output_dir)))
