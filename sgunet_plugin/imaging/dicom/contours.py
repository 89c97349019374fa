"""Outlines of a binary slice, as closed polygons that hold exactly its pixels' centres."""

from typing import cast

import contourpy
import numpy as np

from sgunet_plugin.imaging.resampling import span

#: Just inside the pixels' edges, so that a reader that rounds a point to a pixel gets one of the organ's.
LEVEL = 0.51


def outlines(inside: np.ndarray) -> list[np.ndarray]:
    """One polygon of (row, column) points for each piece of a slice that is not empty."""
    rows, columns = span(inside.any(axis=1)), span(inside.any(axis=0))
    box = np.pad(inside[rows, columns], 1)
    filled = contourpy.contour_generator(z=box, fill_type="OuterOffset").filled(LEVEL, 2)
    pieces, offsets = cast(tuple[list[np.ndarray], list[np.ndarray]], filled)
    polygons = []
    for points, starts in zip(pieces, offsets, strict=True):
        outer, *holes = (ring[:-1, ::-1].round(2) for ring in np.split(points, starts[1:-1]))
        polygons.append(_corners(_join(outer, holes)) + (rows.start - 1, columns.start - 1))
    return polygons


def _join(outer: np.ndarray, holes: list[np.ndarray]) -> np.ndarray:
    """Link each hole to the outline above it by a slit of no width: DICOM's keyhole technique.

    Readers differ on whether a contour inside another is a hole, but all fill a keyhole alike.
    """
    for hole in sorted(holes, key=lambda ring: ring[:, 0].min()):
        top = hole[:, 0].argmin()
        row, column = hole[top]
        above = np.where((outer[:, 1] == column) & (outer[:, 0] < row), outer[:, 0], -np.inf).argmax()
        outer = np.concatenate([outer[: above + 1], hole[top:], hole[: top + 1], outer[above:]])
    return outer


def _corners(polygon: np.ndarray) -> np.ndarray:
    """Without the points that lie along a straight run."""
    arriving = polygon - np.roll(polygon, 1, axis=0)
    return polygon[abs(arriving - np.roll(arriving, -1, axis=0)).max(axis=1) > 1e-6]
