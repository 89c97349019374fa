"""Write out the MONAI bundle, complete with a model's weights."""

import argparse
import shutil
from pathlib import Path

from sgunet_plugin.errors import needing_extra
from sgunet_plugin.files import atomic_folder

EXAMPLE = "bundle my_bundle --model mr"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="the folder to create")
    parser.add_argument("--model", default="ct", help="whose weights: ct (the default), mr, or a bundle's model.onnx")


def run(options: argparse.Namespace) -> None:
    with atomic_folder(options.folder) as partial, needing_extra("train"):
        from sgunet_plugin.inference.shipped import model_path
        from sgunet_plugin.monai_bundle.template import TEMPLATE
        from sgunet_plugin.monai_bundle.writing import write_bundle
        from sgunet_plugin.training.network_files import read_trained
        from sgunet_plugin.training.settings import Settings

        model = model_path(options.model)
        shutil.copytree(TEMPLATE / "configs", partial / "configs")
        write_bundle(read_trained(model), partial, Settings())
        shutil.copyfile(model, partial / "model.onnx")
    print(f"Wrote {options.folder}; its docs/README.md says how to train and run it")
