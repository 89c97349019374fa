"""A case's masks on disk: whether a person has edited them, and what they now hold."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from sgunet_plugin.cohort.receipts import Case, Files
from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.findings import Code
from sgunet_plugin.guard import digest, holds_work
from sgunet_plugin.imaging.io import SLICER_SUFFIX
from sgunet_plugin.imaging.masks import open_mask
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.edited import edited_result
from sgunet_plugin.inference.result import Result
from sgunet_plugin.reports.measurements import OrganMeasurement

#: These are as true of a scan after its mask has been edited.
ABOUT_THE_BODY = (Code.WRONG_ORIENTATION, Code.MIRRORED, Code.SMALL_BODY)


def on_disk(case: Case, output: Path) -> Files:
    """Its masks, any edited twin, and the segmentation that 3D Slicer saves beside a file that it has opened."""
    names = [*case.masks, *case.twins, case.name + SLICER_SUFFIX]
    files = {name: digest(output / name) for name in names if holds_work(output / name)}
    return {name: own for name, own in files.items() if own != case.twins.get(name)}


def edits_among(files: Files, case: Case) -> Files:
    return {name: own for name, own in files.items() if own not in (case.masks.get(name), case.replaced.get(name))}


def is_as_measured(case: Case, output: Path) -> bool:
    files = on_disk(case, output)
    if case.edits and not case.split:
        return edits_among(files, case) == case.edits
    return files == case.masks | case.edits


def read_edited(case: Case, edits: Files, scan: Volume, output: Path) -> Result:
    """The mask as the person left it. Where an edited organ of a split mask overlaps another, the edited one wins."""
    scan = scan.noting(*(finding for finding in case.record.findings if finding.code in ABOUT_THE_BODY))
    if case.split and edits.keys() <= case.split.keys():
        labels = np.zeros(scan.grid.shape, np.min_scalar_type(max(case.labels)))
        for name in sorted(case.split, key=edits.__contains__):
            if not holds_work(output / name):
                raise InputError(f"{output / name} is missing; put it back, or remove its folder to segment again")
            labels[_read(output / name, scan, case).mask.voxels > 0] = case.split[name]
        return edited_result(scan, scan.with_labels(labels, case.labels), model=case.model)
    if len(edits) > 1:
        raise InputError(f"{' and '.join(str(output / name) for name in edits)} are each edited; move all but one away")
    return _read(output / next(iter(edits)), scan, case, case.record.organs)


def _read(path: Path, scan: Volume, case: Case, earlier: Iterable[OrganMeasurement] = ()) -> Result:
    try:
        with blaming(path):
            return edited_result(scan, open_mask(path).layers(scan), case.labels, case.model, earlier)
    except InputError as error:
        cause = str(error).rpartition("; ")[0] or error
        raise InputError(f"its edited mask {cause}; save it again, or move it away to segment again") from None
