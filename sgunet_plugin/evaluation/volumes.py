"""Each organ's volume and mean intensity, and the table that holds them for many scans."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

import numpy as np

from sgunet_plugin.evaluation.geometry import label_boxes, on_grid, slice_voxel_ml
from sgunet_plugin.files import atomic_output
from sgunet_plugin.imaging.resampling import Box
from sgunet_plugin.imaging.volume import Volume

COLUMNS = ("case", "label", "organ", "volume_ml", "mean_intensity", "cut_off", "warnings")
FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class OrganMeasurement:
    """`cut_off` says that the organ touches the scan's edge, so that its volume is a lower bound."""

    label: int
    organ: str
    volume_ml: float = 0.0
    mean_intensity: float | None = None
    cut_off: bool = False


def measure_organs(scan: Volume, mask: Volume) -> list[OrganMeasurement]:
    """One measurement for each organ in `mask.names`, present or not. The mean leaves out NaN voxels."""
    labels = on_grid(mask, scan.grid).voxels
    boxes = label_boxes(labels)
    return [
        _measure(scan, labels, label, name, boxes[label]) if label in boxes else OrganMeasurement(label, name)
        for label, name in sorted(mask.names.items())
        if label
    ]


def write_volumes(
    cases: Mapping[str, Iterable[OrganMeasurement]],
    path: Path,
    warnings: Mapping[str, Sequence[str]] | None = None,
    sources: Mapping[str, str] | None = None,
) -> None:
    """A CSV file with one row for each case and organ. `sources` adds a column that says where each case came from."""
    with (
        atomic_output(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow([*COLUMNS, "source"] if sources else COLUMNS)
        for case, organs in cases.items():
            for row in organs:
                mean = None if row.mean_intensity is None else float(f"{row.mean_intensity:.6g}")
                cells = [_text(case), row.label, _text(row.organ), round(row.volume_ml, 3), mean, row.cut_off]
                cells.append(_text(". ".join(warnings[case] if warnings else ())))
                writer.writerow([*cells, _text(sources[case])] if sources else cells)


def _measure(scan: Volume, labels: np.ndarray, label: int, name: str, box: Box) -> OrganMeasurement:
    slices = []
    for label_plane, plane in zip(labels[box], scan.voxels[box], strict=True):
        stored = plane[label_plane == label]
        finite = stored[np.isfinite(stored)] if stored.dtype.kind == "f" else stored
        slices.append((stored.size, finite.size, finite.sum(dtype=float)))
    volume_ml, finite_ml, total = (slice_voxel_ml(scan.grid)[box[0]] @ np.array(slices)).tolist()
    mean = float(total / finite_ml * scan.slope + scan.intercept) if finite_ml else None
    cut_off = any(span.start == 0 or span.stop == size for span, size in zip(box, labels.shape, strict=True))
    return OrganMeasurement(label, name, volume_ml, mean, cut_off)


def _text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{text}" if normalize("NFKC", text).lstrip().startswith(FORMULA_STARTS) else text
