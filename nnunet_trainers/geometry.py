"""How the training scans lay. nnU-Net neither reorients them nor says how they were stored, but an export must know."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from nibabel.orientations import aff2axcodes

from sgunet_plugin.imaging.volume import LPS_TO_RAS, REVERSE_AXES, Grid
from sgunet_plugin.inference.preprocessing import scan_width
from sgunet_plugin.inference.spec import Record

UNKNOWN = "unknown"
REORIENT = (
    'add "overwrite_image_reader_writer": "SimpleITKIOWithReorient" to dataset.json, plan again with --clean, '
    "and train again"
)


class Geometry(Record, frozen=True):
    """How many scans had each voxel order, as the network saw them, and the range of their widths in mm."""

    orientations: dict[str, int]
    width_mm: tuple[float, float]

    def describe(self) -> str:
        return ", ".join(f"{count} {orientation}" for orientation, count in sorted(self.orientations.items()))


def survey(cases: Iterable[dict[str, Any]], transpose: Sequence[int]) -> Geometry:
    """`cases` are the properties that nnU-Net's preprocessing keeps, and `transpose` is its plans' order of axes."""
    orientations: Counter[str] = Counter()
    widths = []
    for properties in cases:
        affine = _affine(properties)
        if affine is None:
            orientations[UNKNOWN] += 1
            continue
        grid = Grid(tuple(properties["shape_before_cropping"]), (affine @ REVERSE_AXES)[:, [*transpose, 3]])
        orientations["".join(aff2axcodes(grid.affine))] += 1
        widths.append(scan_width(grid))
    return Geometry(dict(orientations), (min(widths, default=0), max(widths, default=0)))


def _affine(properties: dict[str, Any]) -> np.ndarray | None:
    """From (column, row, slice) to RAS, after any reorienting by the reader. Pictures and TIFF stacks have none."""
    if nibabel := properties.get("nibabel_stuff"):
        return nibabel.get("reoriented_affine", nibabel["original_affine"])
    itk = properties.get("sitk_stuff")
    if not itk or len(itk["spacing"]) != 3:
        return None
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(itk["direction"], (3, 3)) * itk["spacing"]
    return LPS_TO_RAS @ affine
