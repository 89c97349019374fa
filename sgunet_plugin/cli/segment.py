"""Segment a scan, or a folder of scans."""

import argparse
import os
import sys
from dataclasses import fields
from pathlib import Path

from sgunet_plugin.errors import InputError
from sgunet_plugin.reports.formats import FORMATS, NAME_SCHEMES
from sgunet_plugin.startup import import_without, keep_freed_memory, no_garbage_collection

EXAMPLE = "segment scan.nii.gz -o organs.nii.gz"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, help="a NIfTI, NRRD or MetaImage scan; a DICOM folder, zip or file; a folder of those")
    add("-o", "--output", required=True, help="the mask, whose suffix picks the format (.dcm: SEG); a cohort's folder")
    add("--model", help="ct, mr, or a model.onnx or its folder; default: ct or mr, by Modality or else by values")
    add("--series", metavar="N|all|PHASE", help="a SeriesNumber, or unenhanced, arterial or portal; default: the best")
    add("--format", choices=FORMATS, help="rtstruct, to write that in a .dcm; or the format of a cohort's masks")
    add("--volumes", type=Path, metavar="X.csv", help="also write each organ's status, size and intensity")
    add("--preview", type=Path, metavar="X.png", help="also draw three planes with the organs' outlines")
    add("--identifiers", action="store_true", help="add PatientID, accession number, date and UIDs to the table")
    add("--organs", type=lambda text: text.split(","), metavar="liver,…", help="keep only these, under their numbers")
    add("--names", choices=NAME_SCHEMES, help="call the organs what TotalSegmentator or radiotherapy calls them")
    add("--split", action="store_true", help="write one ORGAN.nii.gz for each organ into the output folder")
    add("--probabilities", type=Path, metavar="X.nii.gz", help="also write each organ's probabilities, on a 4th axis")
    add("--shard", metavar="I/N", help="do part I of N of a cohort; the last part to finish writes the table")
    add("--threads", type=int, help="default: the cores that this process may use, up to 8")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda needs onnxruntime-gpu")


def run(options: argparse.Namespace) -> None:
    from sgunet_plugin.threads import checked_threads

    os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = str(checked_threads(options.threads))
    (_run_cohort if _is_cohort(options) else _run_one)(options)


def _is_cohort(options: argparse.Namespace) -> bool:
    """Anything but one volume file, if the output is a folder. One study's split masks go straight into that folder."""
    from sgunet_plugin.imaging.io import volume_suffix

    if not _is_folder(options.output) or (volume_suffix(options.input) and not options.input.is_dir()):
        return False
    if not options.split or options.shard or options.series == "all":
        return True
    from sgunet_plugin.cohort.entries import list_entries
    from sgunet_plugin.cohort.receipts import STATE_FOLDER

    first, *others = list_entries(options.input, 1)
    return bool(others) or first.kind == "volume" or Path(options.output, STATE_FOLDER).exists()


def _is_folder(output: str) -> bool:
    return Path(output).is_dir() or output.endswith(("/", os.sep)) or not Path(output).suffix[1:].isalpha()


@no_garbage_collection()
def _run_one(options: argparse.Namespace) -> None:
    from sgunet_plugin.imaging.io import volume_stem, volume_suffix

    if not volume_suffix(options.input):
        import_without("pydicom", "gdcm", "requests", "tqdm", "PIL")
    import_without("nibabel", "pydicom", "scipy")
    from sgunet_plugin.inference.job import model_opener, segment_scan
    from sgunet_plugin.inference.scans import find_scan
    from sgunet_plugin.reports.outputs import Outputs

    if options.shard:
        raise InputError("--shard divides a cohort; give a folder of scans, and a folder as the output")
    keep_freed_memory()
    mask = Path(options.output)
    if _is_folder(options.output) and not options.split:
        mask /= volume_stem(options.input) + FORMATS[options.format or "nii.gz"]
    outputs = Outputs(mask, **{field.name: getattr(options, field.name) for field in fields(Outputs)[1:]})
    outputs.check([options.input])
    scan = find_scan(options.input, options.series, model_opener(options.model, options.threads, options.device))
    if scan.why:
        print(f"{scan.origin}: {scan.why}", file=sys.stderr)
    for finding in segment_scan(scan, outputs, options.model, options.threads, options.device).findings:
        print(f"warning: {scan.origin}: {finding.sentence}", file=sys.stderr)


def _run_cohort(options: argparse.Namespace) -> None:
    import_without("nibabel", "pydicom")
    import_without("pydicom", "gdcm", "requests")
    from sgunet_plugin.cohort.report import PAGE
    from sgunet_plugin.cohort.run import segment_cohort

    if options.preview:
        raise InputError(f"a cohort's previews go in {Path(options.output, PAGE)}; leave out --preview")
    shared = {name: value for name, value in vars(options).items() if name not in ("command", "input", "preview")}
    summary = segment_cohort(options.input, **shared, progress=True)
    for kind, lines in ("warning", summary.warnings), ("error", summary.failures):
        for line in lines:
            print(f"{kind}: {line}", file=sys.stderr)
    edited = f"{summary.edited} edited, " if summary.edited else ""
    print(f"{summary.segmented} segmented, {summary.already_done} already done, {edited}{len(summary.failures)} failed")
    if summary.page:
        print(f"Volumes: {summary.table}\nReview: {summary.page}")
    elif options.shard:
        print("Other shards have scans left to do. The last to finish writes the table and the page.")
    if summary.failures:
        raise SystemExit(1)
