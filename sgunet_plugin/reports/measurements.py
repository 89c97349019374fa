"""Each organ's status, size and intensity."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import TYPE_CHECKING

import numpy as np

from sgunet_plugin.imaging.geometry import label_boxes, on_grid, slice_voxel_ml
from sgunet_plugin.imaging.resampling import Box
from sgunet_plugin.imaging.volume import Volume

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result


class Status(StrEnum):
    FOUND = auto()
    CUT_OFF = auto()
    UNCERTAIN = auto()
    ABSENT = auto()
    OUTSIDE = auto()
    EDITED = auto()
    FAILED = auto()


@dataclass(frozen=True)
class OrganMeasurement:
    """The table's columns for one organ. What could not be measured is None, as is the volume of an organ `outside`.

    `cut_off` says that the organ touches the scan's edge, so that its volume is a lower bound.
    """

    label: int
    organ: str
    volume_ml: float | None = 0.0
    mean_intensity: float | None = None
    cut_off: bool = False
    status: Status = Status.FOUND
    quality: float | None = None
    median_intensity: float | None = None
    sd_intensity: float | None = None
    core_intensity: float | None = None
    length_mm: float | None = None
    diameter_mm: float | None = None


def measure_result(result: "Result") -> list[OrganMeasurement]:
    """`measure_organs`, with what only the model or the mask's origin can tell."""
    assert result.scan
    organs = []
    for organ in measure_organs(result.scan, result.mask):
        if result.edited and organ.status != Status.OUTSIDE:
            organ = replace(organ, status=Status.EDITED)
        elif organ.label in result.dropped and not organ.volume_ml:
            organ = replace(organ, status=Status.UNCERTAIN, volume_ml=None)
        organs.append(replace(organ, quality=result.quality.get(organ.label)))
    return organs


def measure_organs(scan: Volume, mask: Volume) -> list[OrganMeasurement]:
    """One measurement for each label that is named or present. The mean leaves out NaN voxels."""
    labels = on_grid(mask, scan.grid).voxels
    boxes = label_boxes(labels)
    names = {label: mask.names.get(label, f"label_{label}") for label in sorted({*mask.names, *boxes} - {0})}
    return [
        _measure(scan, labels, label, name, boxes[label])
        if label in boxes
        else OrganMeasurement(label, name, status=Status.ABSENT)
        for label, name in names.items()
    ]


def _measure(scan: Volume, labels: np.ndarray, label: int, name: str, box: Box) -> OrganMeasurement:
    slices = []
    for label_plane, plane in zip(labels[box], scan.voxels[box], strict=True):
        stored = plane[label_plane == label]
        finite = stored[np.isfinite(stored)] if stored.dtype.kind == "f" else stored
        slices.append((stored.size, finite.size, finite.sum(dtype=float)))
    volume_ml, finite_ml, total = (slice_voxel_ml(scan.grid)[box[0]] @ np.array(slices)).tolist()
    mean = float(total / finite_ml * scan.slope + scan.intercept) if finite_ml else None
    cut_off = any(span.start == 0 or span.stop == size for span, size in zip(box, labels.shape, strict=True))
    return OrganMeasurement(label, name, volume_ml, mean, cut_off, Status.CUT_OFF if cut_off else Status.FOUND)
