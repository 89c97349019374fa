"""Segment a scan."""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="a .nii, .nii.gz, .nrrd or .mha scan")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the mask; its suffix picks the format")
    parser.add_argument("--model", default="ct", help="ct (the default), mr, or a model.onnx file")
    parser.add_argument("--threads", type=int, help="default: the cores that this process may use, up to 8")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda needs onnxruntime-gpu")


def run(options: argparse.Namespace) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # else numpy starts an idle thread for every core
    from sgunet_plugin.inference.api import segment

    segment(options.input, options.model, options.output, threads=options.threads, device=options.device)
