"""Segment a DICOM study into a SEG, a report and a preview, as a MONAI Deploy application."""

import argparse
import os
import sys
from pathlib import Path

from sgunet_plugin.deploy.runtime import find_model, load_sdk
from sgunet_plugin.errors import exit_with_one_line
from sgunet_plugin.reports.formats import USUAL_RESULTS, parse_results
from sgunet_plugin.startup import import_without, keep_freed_memory, no_garbage_collection, own_process

LOG_LEVELS = ("DEBUG", "INFO", "WARN", "ERROR", "CRITICAL")


def main() -> None:
    # The SDK's parser would refuse --series and `-m ct`, and would create the output before the input is checked.
    parser = argparse.ArgumentParser(prog="python -m sgunet_plugin.deploy", description=__doc__)
    add, variable = parser.add_argument, os.environ.get
    add("-i", "--input", help="a DICOM folder, zip or file; default: HOLOSCAN_INPUT_PATH, else input")
    add("-o", "--output", help="a folder for the results; default: HOLOSCAN_OUTPUT_PATH, else output")
    add("-m", "--model", help="ct, mr, a model file or its folder; default: HOLOSCAN_MODEL_PATH, else by Modality")
    series = variable("SGUNET_SERIES") or None
    add("--series", metavar="N|all|PHASE", default=series, help="default: SGUNET_SERIES, else the best")
    results = variable("SGUNET_RESULTS") or USUAL_RESULTS
    add("--results", default=results, help="some of seg, sr, sc and rtstruct; default: SGUNET_RESULTS, else seg,sr,sc")
    level = variable("HOLOSCAN_LOG_LEVEL", "ERROR")
    add("-l", "--log-level", type=str.upper, choices=LOG_LEVELS, default=level, help="how much the SDK logs")
    options = parser.parse_args()
    os.environ["HOLOSCAN_LOG_LEVEL"] = options.log_level
    with exit_with_one_line(), own_process(), no_garbage_collection():
        formats = parse_results(options.results)
        keep_freed_memory()
        import_without("pydicom", "gdcm", "requests")
        load_sdk()
        from monai.deploy.core import RuntimeEnv

        from sgunet_plugin.deploy.app import SegmentationApp

        paths = RuntimeEnv({"model": ("HOLOSCAN_MODEL_PATH", "")})
        source, output = Path(options.input or paths.input), Path(options.output or paths.output)
        app = SegmentationApp(source, output, find_model(options.model or paths.model), options.series, formats)
        app.run()
    for line in app.selector.choices:
        print(line, file=sys.stderr)
    for line in app.segmenter.warnings:
        print(f"warning: {line}", file=sys.stderr)
    for path in app.segmenter.written:
        print(path)
    sys.exit("\n".join(f"error: {line}" for line in app.segmenter.failures) or None)


if __name__ == "__main__":
    main()
