"""A case's pictures for the page: three planes, and a strip of slices with a strip of outlines to lay over it."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import orientations
from PIL import Image

from sgunet_plugin.cohort.receipts import PICTURE_FOLDER
from sgunet_plugin.imaging.organs import colour
from sgunet_plugin.imaging.resampling import span
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.result import Result
from sgunet_plugin.reports.preview import SIDES, draw_preview, grey_levels, outline_of, window_of

JPEG_QUALITY = 70
SLICE_PIXELS = 320
MOST_SLICES, LEAST_STEP_MM, MARGIN_MM = 64, 4.5, 20
#: Slices are axial, unless the scan's own are this much thicker along another axis.
THICKER = 1.5
#: Axes as radiologists view them: from the head down, from the front back, and from the patient's right.
VIEWED = orientations.axcodes2ornt("IPL")


def draw_pictures(result: Result, folder: Path) -> dict[str, Any]:
    """Write them below `folder`, under a name that tells nothing about the case. Returns what the page must know."""
    assert result.scan
    stem = f"{PICTURE_FOLDER}/{os.urandom(8).hex()}"
    (folder / PICTURE_FOLDER).mkdir()
    draw_preview(result.scan, result.mask).save(folder / f"{stem}-planes.jpg", quality=JPEG_QUALITY, subsampling=0)
    stored, labels, sides = _sample(result.scan, result.mask)
    scale = np.float32(result.scan.slope), np.float32(result.scan.intercept)
    window = window_of(result.modality, stored[::4, ::4, ::4] * scale[0] + scale[1])
    grey = np.concatenate([grey_levels(plane * scale[0] + scale[1], window) for plane in stored])
    Image.fromarray(grey).save(folder / f"{stem}-slices.jpg", quality=JPEG_QUALITY)
    # A palette has 255 colours beside the transparent one.
    outlines = Image.fromarray(
        np.concatenate([plane.clip(0, 255) * outline_of(plane, 1) for plane in labels]).astype("u1")
    )
    outlines.putpalette([part for label in range(256) for part in colour(result.mask.names.get(label, ""), label)])
    outlines.save(folder / f"{stem}-outlines.png", transparency=0, compress_level=1)
    start = max(range(len(labels)), key=lambda index: np.count_nonzero(labels[index]))
    return {"stem": stem, "count": len(labels), "start": start, "sides": sides}


def _sample(scan: Volume, mask: Volume) -> tuple[np.ndarray, np.ndarray, str]:
    """The scan's own slices through the organs, with square pixels, and the side at left, right, top and bottom."""
    order = orientations.ornt_transform(orientations.io_orientation(scan.grid.affine), VIEWED)
    spacing = scan.grid.spacing[order[:, 0].argsort()]
    through = int((spacing * [THICKER, 1, 1]).argmax())
    down, across = (axis for axis in range(3) if axis != through)
    voxels, labels = (np.moveaxis(orientations.apply_orientation(v.voxels, order), through, 0) for v in (scan, mask))
    filled = labels.max(axis=(1, 2)) > 0
    organs, margin = span(filled if filled.any() else ~filled), math.ceil(MARGIN_MM / spacing[through])
    near = range(max(organs.start - margin, 0), min(organs.stop + margin, len(labels)))
    chosen = near[:: math.ceil(max(LEAST_STEP_MM / spacing[through], len(near) / MOST_SLICES))]
    extent = spacing[[down, across]] * labels.shape[1:]
    pixels = (extent / extent.max() * SLICE_PIXELS).round().clip(1).astype(int)
    rows, columns = ((2 * np.arange(n) + 1) * size // (2 * n) for n, size in zip(pixels, labels.shape[1:], strict=True))
    stored, drawn = (np.stack([array[index][rows].take(columns, 1) for index in chosen]) for array in (voxels, labels))
    return stored, drawn, SIDES[2 - across] + SIDES[2 - down]
