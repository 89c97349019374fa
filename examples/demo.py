"""Train through the bundle, then segment, score and draw a scan that the model has not seen. `make demo` runs this."""

import argparse
import shlex
import subprocess
import sys
from datetime import datetime
from pathlib import Path

from sgunet_plugin.datasets.phantoms import write_phantom_dataset
from sgunet_plugin.datasets.selection import select
from sgunet_plugin.errors import exit_with_one_line

TRAIN_CONFIG = Path(__file__).parents[1] / "bundle" / "configs" / "train.json"


def run(module: str, *arguments: object) -> None:
    words = ["-m", module, *map(str, arguments)]
    print(f"\n$ python {shlex.join(words)}", flush=True)
    if status := subprocess.run([sys.executable, *words]).returncode:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="an nnU-Net raw dataset; default: generated phantoms")
    parser.add_argument("--scan", type=Path, help="default: a validation case. Without --data, the shipped model runs")
    parser.add_argument("--minutes", type=float, help="of training; default: 1 on phantoms, 10 on your data")
    parser.add_argument("--output", type=Path, default=Path("demo", f"{datetime.now():%Y%m%d-%H%M%S}"))
    options = parser.parse_args()
    folder, data, scan = options.output, options.data, options.scan
    model, truth = [], None
    if data or not scan:
        minutes = options.minutes or (10 if data else 1)
        if not data:
            write_phantom_dataset(data := folder / "phantoms", test_cases=0)
        settings = ["--dataset_dir", data, "--output_dir", folder / "run", "--minutes", minutes]
        run("monai.bundle", "run", "training", "--config_file", TRAIN_CONFIG, *settings)
        model = ["--model", folder / "run" / "model.onnx"]
    if not scan:
        unseen = select([data]).validation[0]
        scan, truth = unseen.images[0], unseen.mask
    mask, picture = folder / "mask.nii.gz", folder / "preview.png"
    run("sgunet_plugin", "segment", scan, "-o", mask, "--preview", picture, *model)
    if truth:
        run("sgunet_plugin", "evaluate", mask, truth)
    print(f"\nThe mask is {mask}, and its picture {picture}")


if __name__ == "__main__":
    with exit_with_one_line():
        main()
