"""Measure the organs in your own mask of a scan."""

import argparse
import re
import sys
from dataclasses import replace
from pathlib import Path

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.startup import import_without

EXAMPLE = "measure scan.nii.gz corrected.nii.gz -o volumes.csv"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("scan", type=Path, help="a NIfTI, NRRD or MetaImage scan, or a DICOM folder, zip or file")
    add("mask", type=Path, help="its mask: a label map on any grid, a DICOM SEG or an RTSTRUCT")
    add("-o", "--output", required=True, type=Path, metavar="X.csv", help="the table")
    add("--preview", type=Path, metavar="X.png", help="also draw three planes with the organs' outlines")
    add("--labels", metavar="1:liver,…", help="names for the mask's labels; or ct or mr, for that model's")
    add("--series", metavar="N", help="a DICOM SeriesNumber; N.1, N.2 where one series holds several scans")
    add("--identifiers", action="store_true", help="add PatientID, accession number, date and UIDs to the table")


def run(options: argparse.Namespace) -> None:
    import_without("nibabel", "pydicom")
    from sgunet_plugin.imaging.masks import open_mask
    from sgunet_plugin.inference.edited import edited_result
    from sgunet_plugin.inference.scans import find_scan
    from sgunet_plugin.reports.outputs import Outputs

    names = parse_names(options.labels) if options.labels else {}
    outputs = Outputs(volumes=options.output, preview=options.preview, identifiers=options.identifiers)
    mask = open_mask(options.mask)
    found = find_scan(options.scan, options.series, drawn_on=mask.series_uids)
    outputs.check([*found.files, mask.path])
    scan = found.read_first()
    with blaming(options.mask):
        result = edited_result(scan, [replace(one, names={**one.names, **names}) for one in mask.layers(scan)])
    for finding in outputs.write(found.name, result).findings:
        print(f"warning: {found.origin}: {finding.sentence}", file=sys.stderr)
    if not result.mask.names:
        print(f"note: {options.mask}: its labels have no names; give --labels for lengths and phase", file=sys.stderr)


def parse_names(text: str) -> dict[int, str]:
    if text in ("ct", "mr"):
        from sgunet_plugin.inference.model import Model

        return Model(text).spec.names
    names: dict[int, str] = {}
    for item in text.split(","):
        match = re.fullmatch(r"\s*0*([1-9][0-9]{0,3})\s*:\s*(\S.*?)\s*", item)
        if not match:
            raise InputError(f"--labels: {item!r} is not NUMBER:NAME; give a list such as 1:liver,4:spleen")
        if names.setdefault(int(match[1]), match[2]) != match[2]:
            raise InputError(f"--labels: label {match[1]} has two names; give it one")
    return names
