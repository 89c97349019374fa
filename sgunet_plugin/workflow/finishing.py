"""Turning a run's folder into a complete bundle, with its model file, plot and scores."""

import json
import logging
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ignite.distributed import get_rank, get_world_size

from sgunet_plugin.datasets.selection import Case
from sgunet_plugin.errors import InputError
from sgunet_plugin.files import atomic_output
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.spec import METADATA_KEY
from sgunet_plugin.training.checkpoints import save_atomically
from sgunet_plugin.training.network_files import TrainedNetwork
from sgunet_plugin.workflow.checkpointing import Run
from sgunet_plugin.workflow.progress import plot_history
from sgunet_plugin.workflow.validation import choose_rules, report_scores, with_rules

logger = logging.getLogger(__name__)

BUNDLE_FILES = (
    *(f"configs/{name}.json" for name in ("metadata", "train", "inference", "evaluate", "multi_gpu_train")),
    *("configs/logging.conf", "docs/README.md", "LICENSE"),
)


class Finisher:
    """Made before training, so that what it would refuse is refused then. `piece_rules=None` chooses by validation."""

    def __init__(
        self,
        run: Run,
        validation: Sequence[Case],
        bundle_root: str,
        piece_rules: Mapping[str, Any] | None = None,
    ) -> None:
        self.run, self.validation, self.piece_rules = run, validation, piece_rules
        self.template = Path(bundle_root)
        with_rules(run.plan.spec, piece_rules or {})
        for name in (name for name in BUNDLE_FILES if not (self.template / name).is_file()):
            raise InputError(f"{self.template}: it lacks {name}; set --bundle_root to a whole bundle")
        if get_rank() == 0:
            run.trained().export(run.folder.cache / "model.onnx", run.network)

    def finish(self) -> None:
        if get_rank():
            return
        folder, network, trained = self.run.folder, self.run.network, self.run.trained()
        draft = folder.cache / "model.onnx"
        rules = self.piece_rules
        if rules is None:
            trained.export(draft, network)
            rules = choose_rules(Model(draft), self.validation)
        trained = replace(trained, spec=with_rules(trained.spec, rules))
        trained.export(draft, network)
        if self.validation:
            report_scores(Model(draft), self.validation, list(trained.spec.names.values()), folder.path)
        plot_history(self.run.history, folder.path / "progress.png")
        write_bundle(trained, self.template, folder.path, self._settings())
        self.run.keep_spec(trained.spec)
        draft.replace(folder.model)  # last, since it marks the run as finished
        folder.release()
        logger.info("Done. Segment with: sgunet segment SCAN -o MASK --model %s", shlex.quote(str(folder.model)))

    def _settings(self) -> dict[str, Any]:
        """The run's config, less what would tie the bundle to torchrun."""
        launch = ("imports", "initialize", "finalize", "train") if get_world_size() > 1 else ()
        return {key: value for key, value in self.run.config.items() if key not in launch}


def write_bundle(trained: TrainedNetwork, template: Path, folder: Path, settings: Mapping[str, Any]) -> None:
    """The template's files, with the trained weights and what describes them."""
    changes = {
        "configs/train.json": dict(settings),
        "configs/inference.json": {
            "network_def": trained.definition,
            "own_model": "$@bundle_root + '/models/model.pt'",
            "model": "@own_model",
            # Another model's weights may fit this network's shapes, but not its strides.
            "network": "$steps.load_network("
            "@network_def if @model == @own_model else @trained.build(), @trained, @device)",
        },
        "configs/evaluate.json": {"model": "@bundle_root"},
        "configs/metadata.json": _metadata(trained) | {METADATA_KEY: trained.description()},
    }
    for name in BUNDLE_FILES:
        with atomic_output(folder / name) as partial:
            shutil.copyfile(template / name, partial)
            if name in changes:
                content = json.loads(partial.read_bytes()) | changes[name]
                partial.write_text(json.dumps(content, indent=4, default=str) + "\n")
    save_atomically(trained.weights, folder / "models" / "model.pt")


def _as_text(value: Any) -> Any:
    """MONAI runs a string that starts with `$`, and follows one with `@` or `%`. Label names must stay text."""
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    return f" {value}" if isinstance(value, str) and value.startswith(("$", "@", "%")) else value


def _metadata(trained: TrainedNetwork) -> dict[str, Any]:
    spec = trained.spec
    names = ["background", *spec.names.values()]
    auxiliary = ["auxiliary"] * (trained.definition.get("out_channels", len(names)) - len(names))
    shape = [f"{step}*n" for step in spec.tiling.divisor[-trained.spatial_dims :]]
    shared = {"spatial_shape": shape, "dtype": "float32", "is_patch_data": True}
    image = {"type": "image", "format": "magnitude", "modality": spec.modality, "value_range": [0, 1]}
    pred = {"type": "image", "format": "segmentation", "value_range": []}
    inputs, outputs = [channel.name for channel in spec.channels], names + auxiliary
    return _as_text(
        {
            "monai_version": version("monai"),
            "pytorch_version": version("torch").partition("+")[0],
            "numpy_version": version("numpy"),
            "task": f"Segmentation of {', '.join(names[1:])} in {spec.modality} images",
            "data_source": spec.licence,
            "network_data_format": {
                "inputs": {
                    "image": image | shared | {"num_channels": len(inputs), "channel_def": dict(enumerate(inputs))}
                },
                "outputs": {
                    "pred": pred | shared | {"num_channels": len(outputs), "channel_def": dict(enumerate(outputs))}
                },
            },
        }
    )
