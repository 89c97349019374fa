"""Each organ's status, size and intensity."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import TYPE_CHECKING

import numpy as np

from sgunet_plugin.findings import Code
from sgunet_plugin.imaging.geometry import on_grid
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.reports.anatomy import PLACES, places_in_view
from sgunet_plugin.reports.diameter import largest_diameter
from sgunet_plugin.reports.intensities import core_intensity, summary
from sgunet_plugin.reports.lengths import ALONG_BODY, length_along, long_axis
from sgunet_plugin.reports.regions import Region, label_regions

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result

KIDNEYS = ("left_kidney", "right_kidney")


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
    measured = (organ for layer in result.layers or [result.mask] for organ in measure_organs(result.scan, layer))
    by_label = {organ.label: organ for organ in sorted(measured, key=lambda organ: (organ.label, organ.volume_ml or 0))}
    for organ in by_label.values():
        if result.edited and organ.status != Status.OUTSIDE:
            organ = replace(organ, status=Status.EDITED)
        elif organ.label in result.dropped and not organ.volume_ml:
            organ = replace(organ, status=Status.UNCERTAIN, volume_ml=None)
        organs.append(replace(organ, quality=result.quality.get(organ.label)))
    return organs


def measure_organs(scan: Volume, mask: Volume) -> list[OrganMeasurement]:
    """One measurement for each label that is named or present."""
    mask = on_grid(mask, scan.grid)
    labels = mask.voxels
    regions = label_regions(labels, scan.grid)
    names = {label: mask.names.get(label, f"label_{label}") for label in sorted({*mask.names, *regions} - {0})}
    outside = _outside({label: canonical_name(name) for label, name in names.items()}, regions, mask)
    organs = []
    for label, name in names.items():
        if label in regions:
            organs.append(_measure(scan, labels, label, name, regions[label]))
        elif label in outside:
            organs.append(OrganMeasurement(label, name, None, status=Status.OUTSIDE))
        else:
            organs.append(OrganMeasurement(label, name, status=Status.ABSENT))
    return organs


def _outside(names: Mapping[int, str], regions: Mapping[int, Region], mask: Volume) -> set[int]:
    """A label with no known place, such as a tumour, is outside only if the scan shows none of the mask's organs."""
    if not (missing := names.keys() - regions.keys()):
        return set()
    found = {names[label]: region for label, region in regions.items()}
    in_view = places_in_view(found, mask.grid)
    if any(finding.code == Code.WRONG_ORIENTATION for finding in mask.findings):
        in_view &= places_in_view(found, mask.grid, upside_down=True)
    if not regions and PLACES.keys() & names.values():
        return missing
    return {label for label in missing if names[label] in PLACES.keys() - in_view}


def _measure(scan: Volume, labels: np.ndarray, label: int, name: str, region: Region) -> OrganMeasurement:
    organ, cut_off = canonical_name(name), bool(region.on_edge.any())
    mean, median, sd = summary(scan, labels, label, region.box) or (None, None, None)
    direction = long_axis(region) if organ in KIDNEYS else ALONG_BODY if organ in ("liver", "spleen") else None
    return OrganMeasurement(
        *(label, name, float(region.run_ml.sum()), mean, cut_off, Status.CUT_OFF if cut_off else Status.FOUND),
        median_intensity=median,
        sd_intensity=sd,
        core_intensity=core_intensity(scan, labels, label, region.box),
        length_mm=None if direction is None else length_along(region, direction),
        diameter_mm=largest_diameter(labels, label, region.box, scan.grid) if organ == "aorta" else None,
    )
