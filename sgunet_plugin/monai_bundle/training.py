"""What `train.json` and `evaluate.json` name."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from monai.bundle import ConfigParser
from monai.inferers import Inferer
from torch import nn

from sgunet_plugin.datasets.survey import survey
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.inference.model import Model
from sgunet_plugin.monai_bundle import submitted
from sgunet_plugin.monai_bundle.config import entry_point, read_settings, setting
from sgunet_plugin.monai_bundle.scripting import scriptable_network
from sgunet_plugin.monai_bundle.writing import write_bundle
from sgunet_plugin.training.network_files import read_trained
from sgunet_plugin.training.run import train
from sgunet_plugin.training.run_folder import RunFolder
from sgunet_plugin.training.settings import Settings
from sgunet_plugin.training.setup import select_cases
from sgunet_plugin.training.validation import evaluate


def network(trained: dict[str, Any] | None = None, **options: Any) -> nn.Module:
    """The network that the bundle's weights fit. A run plans its own, with the same `options`."""
    return scriptable_network({**(trained or read_trained("ct").definition), **options})


@dataclass
class Trainer:
    """Stands where MONAI expects a trainer. The real one needs the data first, so `run_training` makes it."""

    max_epochs: int | None
    inferer: Inferer
    train_handlers: Sequence[Any]


def run_training() -> None:
    with entry_point() as parser:
        listed = [submitted.parse_submitted(parser.get(f"{part}::dataset::data")) for part in ("train", "validate")]
        if any(listed):
            _fine_tune(parser, *listed)
        else:
            _train(parser, settings := read_settings(parser), saved=settings)


def _train(parser: ConfigParser, settings: Settings, saved: Settings) -> None:
    trainer = parser.get_parsed_content("train::trainer")
    publish = partial(write_bundle, folder=Path(str(settings.output_dir)).expanduser(), settings=saved)
    train(settings, publish, parser.get_parsed_content("loss"), trainer.inferer, trainer.train_handlers)


def _fine_tune(parser: ConfigParser, cases: list[submitted.Submitted], validation: list[submitted.Submitted]) -> None:
    """As MONAI Label asks: from the bundle's own weights and, with no `output_dir`, to replace them."""
    bundle, output = Path(parser.get_parsed_content("bundle_root")), setting(parser, "output_dir")
    # MONAI Label adds a handler to load the weights, which takes `network` for the network and not for its name.
    loaders = [one for one in parser["train::handlers"] if isinstance(one, dict) and "load_path" in one]
    parser["train::handlers"] = [one for one in parser["train::handlers"] if one not in loaders]
    weights = Path(loaders[0]["load_path"]) if loaders else bundle / "models" / "model.pt"
    if not cases or not weights.is_file():
        raise InputError("listed cases need train#dataset#data, and a bundle with weights, as `sgunet bundle` writes")
    model = read_trained(weights)
    folder = RunFolder(str(output or bundle / "runs" / submitted.run_name([*cases, *validation], weights)))
    chosen: dict[str, Any] = {name: value for name, value in submitted.GENTLE.items() if setting(parser, name) is None}
    chosen |= dict.fromkeys(["network", "train_on_all", "source_weights"])
    chosen |= {"minutes": None} if setting(parser, "epochs") else {}
    chosen |= {"pretrained": str(weights), "fold": 0 if validation else "all", "output_dir": folder.path}
    settings = read_settings(parser, **chosen, **submitted.keeping_outputs(model), dataset_dir=None)
    dataset, is_first = folder.cache.absolute() / "submitted", not int(os.environ.get("RANK", 0))
    if is_first:
        folder.claim()
    submitted.write_submitted(cases, validation, model, dataset)
    _train(parser, msgspec.structs.replace(settings, dataset_dir=(str(dataset),)), saved=settings)
    if is_first and not output:
        submitted.update_bundle(bundle, folder.path)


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
