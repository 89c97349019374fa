"""Turn a trained network into the model file that `sgunet segment` runs."""

import argparse
import warnings
from pathlib import Path

from sgunet_plugin.errors import InputError, needing_extra
from sgunet_plugin.files import check_output

EXAMPLE = "export OUT -o model.onnx"
BUNDLE_FILES = ("checkpoint.pt", "models/model.pt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        type=Path,
        help="a bundle run's folder, checkpoint.pt or models/model.pt, or an nnU-Net results folder",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="the model file to write, such as model.onnx")
    parser.add_argument(
        "--folds", nargs="+", metavar="FOLD", help="nnU-Net's folds to ensemble; default: all there are"
    )


def run(options: argparse.Namespace) -> None:
    source, output = options.source, options.output
    if not source.exists():
        raise InputError(f"{source}: no such file or folder; check the path")
    if output.suffix.lower() != ".onnx":
        raise InputError(f"{output}: a model file's name must end in .onnx")
    check_output(output, [source])
    from_bundle = source.suffix in (".pt", ".onnx") or any((source / name).exists() for name in BUNDLE_FILES)
    if options.folds and from_bundle:
        raise InputError(f"{source}: it is not an nnU-Net results folder; leave out --folds")
    with needing_extra("train"), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # from libraries that nnU-Net imports
        if from_bundle:
            from sgunet_plugin.training.network_files import read_trained

            read_trained(source).export(output)
            used = [source]
        else:
            from nnunet_trainers.export import export_nnunet

            used = export_nnunet(source, output, options.folds)
    print(f"Wrote {output} from {', '.join(map(str, used))}")
