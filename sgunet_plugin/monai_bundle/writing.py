"""Writing a complete bundle around a trained network."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sgunet_plugin.files import atomic_output, write_text
from sgunet_plugin.inference.spec import METADATA_KEY
from sgunet_plugin.monai_bundle.config import as_text, with_settings
from sgunet_plugin.monai_bundle.template import TEMPLATE, default_config
from sgunet_plugin.training.checkpoints import save_atomically
from sgunet_plugin.training.network_files import FIRST_PASS_FILE, TrainedNetwork
from sgunet_plugin.training.settings import Settings


def write_bundle(trained: TrainedNetwork, folder: Path, settings: Settings) -> None:
    """The template's files, with the trained weights, what describes them, and the settings that repeat the run."""
    network_def = default_config("train")["network_def"] | {"trained": trained.definition}
    changes = {
        "train": with_settings(default_config("train") | {"network_def": network_def}, settings),
        "inference": {"network_def": network_def, "model": "$@bundle_root + '/models/model.pt'"},
        "evaluate": {"model": "@bundle_root"},
        "multi_gpu_train": {},
        "metadata": _metadata(trained) | {METADATA_KEY: trained.description()},
    }
    for name, change in changes.items():
        write_text(folder / "configs" / f"{name}.json", json.dumps(default_config(name) | change, indent=4) + "\n")
    for name in ("configs/logging.conf", "docs/README.md"):
        with atomic_output(folder / name) as partial:
            shutil.copyfile(TEMPLATE / name, partial)
    terms = f"The weights, in models/ and model.onnx, have these terms:\n\n{trained.spec.licence}\n\n"
    write_text(folder / "LICENSE", f"{terms}The other files have this licence:\n{(TEMPLATE / 'LICENSE').read_text()}")
    write_text(folder / "docs" / "data_license.txt", f"The terms of the training data:\n\n{trained.spec.licence}\n")
    if trained.first_pass:
        with atomic_output(folder / "models" / FIRST_PASS_FILE) as partial:
            partial.write_bytes(trained.first_pass)
    # A model file lacks batch counters and the second name of a shared weight, which MONAI's tools look for.
    save_atomically(dict(trained.build().state_dict()), folder / "models" / "model.pt")


def _metadata(trained: TrainedNetwork) -> dict[str, Any]:
    spec = trained.spec
    names = ["background", *spec.names.values()]
    shape = [f"{step}*n" for step in spec.tiling.divisor[-trained.spatial_dims :]]
    shared = {"spatial_shape": shape, "dtype": "float32", "is_patch_data": True}
    image = {"type": "image", "format": "magnitude", "modality": spec.modality, "value_range": [0, 1]}
    pred = {"type": "image", "format": "segmentation", "value_range": []}
    inputs = [channel.name for channel in spec.channels]
    # MONAI Label offers each of these as a label, under this number. Outputs that only supervised training are not.
    outputs = {"num_channels": trained.definition["out_channels"], "channel_def": {0: "background", **spec.names}}
    return as_text(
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
                "outputs": {"pred": pred | shared | outputs},
            },
        }
    )
