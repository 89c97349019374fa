"""Segment a scan, or a folder of scans."""

import argparse
import gc
import os
import sys
from pathlib import Path

from sgunet_plugin.jobs.formats import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, help="a .nii, .nii.gz, .nrrd or .mha scan; a DICOM folder, zip or file")
    add("-o", "--output", type=Path, required=True, help="the mask, whose suffix picks the format (.dcm: DICOM SEG)")
    add("--model", help="ct, mr or a model.onnx file; default: by Modality for DICOM, else ct")
    add("--series", metavar="N|all", help="which of a DICOM study's usable series, as numbered when they are listed")
    add("--format", choices=FORMATS, help="rtstruct, to write that in a .dcm")
    add("--volumes", type=Path, metavar="X.csv", help="also write each organ's millilitres and mean intensity")
    add("--preview", type=Path, metavar="X.png", help="also draw three planes with the organs' outlines")
    add("--threads", type=int, help="default: the cores that this process may use, up to 8")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda needs onnxruntime-gpu")


def run(options: argparse.Namespace) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # else numpy starts an idle thread for every core
    from sgunet_plugin.jobs.outputs import Outputs
    from sgunet_plugin.jobs.scans import find_scan
    from sgunet_plugin.jobs.single import checked_threads, segment_scan

    os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = str(checked_threads(options.threads))
    outputs = Outputs(options.output, options.format, options.volumes, options.preview)
    outputs.check([options.input])
    scan = find_scan(options.input, options.series)
    for warning in segment_scan(scan, outputs, options.model, options.threads, options.device).warnings:
        print(f"warning: {scan.origin}: {warning}", file=sys.stderr)
    gc.freeze()  # spares the interpreter its last searches for garbage
