"""Score predicted masks against reference masks: Dice, surface distances and volume difference."""

import argparse
import json
import sys
from pathlib import Path

from sgunet_plugin.startup import import_without

EXAMPLE = "evaluate prediction.nii.gz reference.nii.gz --json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prediction", type=Path, metavar="PREDICTION", help="a label map, SEG or RTSTRUCT, or a folder")
    parser.add_argument("reference", type=Path, metavar="REFERENCE", help="the true mask, or a folder of them")
    parser.add_argument(
        "--labels",
        metavar="PRED:REF,...",
        help="label numbers to compare, as in 1:5,4:1 (default: by name if both sides have names, else by number)",
    )
    parser.add_argument("--scan", type=Path, help="score on this scan's voxels; needed for two RTSTRUCTs")
    parser.add_argument("--series", metavar="N", help="its SeriesNumber; default: the one that the reference refers to")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--by-slice", action="store_true", help="average 2D scores over the axial slices")


def run(options: argparse.Namespace) -> None:
    import_without("nibabel", "pydicom")
    from sgunet_plugin.evaluation.cases import evaluate_cases
    from sgunet_plugin.evaluation.pairing import parse_pairs
    from sgunet_plugin.evaluation.report import build_report, format_table

    pairs = None if options.labels is None else parse_pairs(options.labels)
    evaluation = evaluate_cases(
        options.prediction, options.reference, pairs, options.by_slice, options.scan, options.series
    )
    for note in evaluation.notes:
        print(f"note: {note}", file=sys.stderr)
    report = build_report(evaluation.cases)
    print(json.dumps(report, indent=2, allow_nan=False) if options.json else format_table(report, evaluation.names))
