"""Convert a mask between label maps, DICOM SEG and RTSTRUCT, or into STL surfaces or a report for a PACS."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sgunet_plugin.cli.measure import parse_names
from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.reports.formats import FORMATS, NAME_SCHEMES, RESULTS, parse_results
from sgunet_plugin.startup import import_without

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result

EXAMPLE = "convert corrected.nii.gz --scan study.zip -o organs.dcm --format rtstruct"
#: Checks the output against the input files, before any work. Returns what writes it and adds any findings.
Writer = Callable[[argparse.Namespace, list[Path]], Callable[["Result"], "Result"]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mask", type=Path, help="a NIfTI, NRRD or MetaImage label map, a .seg.nrrd, a DICOM SEG or an RTSTRUCT")
    add("--scan", type=Path, help="the scan that it was drawn on; DICOM, to write a SEG or an RTSTRUCT")
    add("-o", "--output", required=True, type=Path, help="its suffix picks the format (.dcm: SEG); or a folder for STL")
    add("--format", choices=WRITERS, help="rtstruct, sr (a report) or sc (a picture) in a .dcm; stl in a folder")
    add("--results", metavar="seg,sr,sc", help="write some of seg, sr, sc and rtstruct into the output folder")
    add("--series", metavar="N", help="a DICOM SeriesNumber; default: the series that the mask refers to")
    add("--labels", metavar="1:liver,…", help="names for the mask's labels; or ct or mr, for that model's")
    add("--organs", metavar="liver,…", help="keep only these")
    add("--names", choices=NAME_SCHEMES, help="call the organs as that tool or standard does")
    add("--split", action="store_true", help="write a label map for each organ into the output folder")


def run(options: argparse.Namespace) -> None:
    import_without("nibabel", "pydicom")
    from sgunet_plugin.imaging.masks import open_mask, with_stored_findings
    from sgunet_plugin.inference.edited import edited_result
    from sgunet_plugin.inference.scans import find_scan

    names = parse_names(options.labels) if options.labels else {}
    options.format = options.format or {".stl": "stl", ".dcm": "seg"}.get(options.output.suffix.lower())
    mask = open_mask(options.mask)
    found = find_scan(options.scan, options.series, drawn_on=mask.series_uids) if options.scan else None
    writer = _dicom_writer if options.results else WRITERS.get(options.format, _mask_writer)
    write = writer(options, [mask.path, *(found.files if found else ())])
    scan = found.read_first() if found else None
    layers = [with_stored_findings(replace(layer, names={**layer.names, **names})) for layer in mask.layers(scan)]
    with blaming(mask.path):
        result = replace(edited_result(scan or layers[0], layers), scan=scan)
        result = result.chosen(options.organs or None, options.names)
    for finding in write(result).findings:
        print(f"warning: {mask.path}: {finding.sentence}", file=sys.stderr)
    if not result.mask.names:
        print(f"note: {mask.path}: its labels have no names; give some with --labels", file=sys.stderr)


def _mask_writer(options: argparse.Namespace, inputs: list[Path]) -> Callable[["Result"], "Result"]:
    from sgunet_plugin.imaging.layers import all_named
    from sgunet_plugin.reports.outputs import Outputs

    outputs = Outputs(options.output, options.format, split=options.split)
    outputs.check(inputs)

    def write(result: "Result") -> "Result":
        result = replace(result, mask=all_named(result.mask)) if options.split else result
        outputs.check_labels(result.mask.names, inputs)
        return outputs.write("", result)

    return write


def _dicom_writer(options: argparse.Namespace, inputs: list[Path]) -> Callable[["Result"], "Result"]:
    from sgunet_plugin.files import check_output
    from sgunet_plugin.reports.dicom_results import result_files, write_results

    if options.split:
        raise InputError("--split writes label maps, not DICOM; leave out one of the two")
    if options.results:
        if options.format or options.output.is_file():
            raise InputError("--results writes a file for each; give a folder as the output, and no --format")
        files = result_files(options.output, "segmentation", parse_results(options.results))
    elif options.output.suffix.lower() == ".dcm":
        files = {options.format: options.output}
    else:
        raise InputError(f"{options.output}: the format is {options.format}, so end the name in .dcm")
    for file in files.values():
        check_output(file, inputs)
    if not options.scan:
        raise InputError("a SEG, an RTSTRUCT or a report refers to its scan's DICOM images; give those with --scan")
    return blaming(options.scan)(lambda result: write_results(result, files))


def _stl_writer(options: argparse.Namespace, inputs: list[Path]) -> Callable[["Result"], "Result"]:
    from sgunet_plugin.reports.stl import check_stl_output, write_surfaces

    check_stl_output(options.output, inputs)
    return lambda result: write_surfaces(result, options.output)


#: By `--format`. A new kind of output needs only a line here.
WRITERS: dict[str, Writer] = {
    **dict.fromkeys(FORMATS, _mask_writer),
    **dict.fromkeys(RESULTS, _dicom_writer),
    "stl": _stl_writer,
}
