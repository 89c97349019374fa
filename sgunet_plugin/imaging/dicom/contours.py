"""Between binary slices and closed polygons that hold exactly their pixels' centres."""

from collections import defaultdict
from typing import cast

import contourpy
import numpy as np

#: Just over a half, so that pixels that share only a corner are separate pieces.
LEVEL = 0.51
#: A point stays this share of a pixel from any centre, so that readers agree on which centres are inside.
CLEARANCE = 0.08
BLUR_PASSES, SMOOTHING_ROUNDS, AREA_ROUNDS = 8, 6, 5
#: Holds back a point whose line runs almost along the curve, and so has no one place on it.
DAMPING = 0.05


def outlines(inside: np.ndarray) -> dict[int, list[np.ndarray]]:
    """By slice, one smooth polygon of (row, column) points for each piece, with the area of the piece's pixels."""
    # The slices, one below the other, are traced and smoothed as a single picture.
    framed = np.pad(inside, [(0, 0), (1, 1), (1, 1)])
    picture, height = framed.reshape(-1, framed.shape[2]), framed.shape[1]
    filled = contourpy.contour_generator(z=picture, fill_type="OuterOffset").filled(LEVEL, 2)
    pieces, offsets = cast(tuple[list[np.ndarray], list[np.ndarray]], filled)
    traced = [
        ring[:-1] for points, starts in zip(pieces, offsets, strict=True) for ring in np.split(points, starts[1:-1])
    ]
    rings = iter(_smoothed(traced) if traced else [])
    polygons = defaultdict(list)
    for starts in offsets:
        outer, *holes = (next(rings) for _ in starts[1:])
        index = int(outer[0, 0] // height)
        polygons[index].append(_corners(_join(outer, holes)) - (index * height + 1, 1))
    return polygons


def _smoothed(rings: list[np.ndarray]) -> list[np.ndarray]:
    """Each (x, y) point lies between a centre inside and one outside, and slides only along the line between them.

    So no ring comes to cross another, or to hold other pixels. Points are complex numbers here, and end as (y, x).
    """
    sizes = np.array([len(ring) for ring in rings])
    starts, traced = sizes.cumsum() - sizes, np.concatenate(rings)
    first, size = starts.repeat(sizes), sizes.repeat(sizes)
    before, after = (first + (np.arange(len(traced)) - first + step) % size for step in (-1, 1))
    centres, outward = traced.round() @ [1, 1j], np.sign((traced - traced.round()).round(2)) @ [1, 1j]

    def blurred(points: np.ndarray) -> np.ndarray:
        for _ in range(BLUR_PASSES):
            points = (points[before] + 2 * points + points[after]) / 4
        return points

    def areas(points: np.ndarray) -> np.ndarray:
        return np.add.reduceat(_cross(points, points[after] - points), starts) / 2

    # Through the middles of the pixels' edges, a ring's cut corners add up to half a pixel.
    reach = np.full(len(traced), 0.5)
    wanted = areas(centres + reach * outward)
    wanted += np.sign(wanted) / 2
    for _ in range(SMOOTHING_ROUNDS):
        points = centres + reach * outward
        curve = blurred(points)
        curve += blurred(points - curve)  # gives back what blurring takes from a bend
        along = np.exp(1j * np.angle(curve[after] - curve[before]))
        slope = _cross(outward, along)
        reach = (reach + _cross(curve - points, along) * slope / (slope**2 + DAMPING)).clip(CLEARANCE, 1 - CLEARANCE)
        for _ in range(AREA_ROUNDS):
            points = centres + reach * outward
            gain = _cross(outward, points[after] - points[before]) / 2
            lacking = (wanted - areas(points)).repeat(sizes)
            gain *= np.where(gain * lacking > 0, reach < 1 - CLEARANCE, reach > CLEARANCE)
            reach += lacking * gain / np.add.reduceat(gain**2, starts).clip(DAMPING).repeat(sizes)
            reach = reach.clip(CLEARANCE, 1 - CLEARANCE)
    points = centres + reach * outward
    return np.split(np.column_stack([points.imag, points.real]), starts[1:])


def _cross(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return one.real * other.imag - one.imag * other.real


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


def enclosed(shape: tuple[int, ...], polygon: np.ndarray) -> np.ndarray:
    """The pixels whose centres a polygon of (row, column) points goes around an odd number of times."""
    # Each edge is taken downwards, so that the two sides of a keyhole's slit cross a row at the very same place.
    ends = np.stack([polygon, np.roll(polygon, 1, axis=0)])
    top, bottom = np.where((ends[0, :, 0] > ends[1, :, 0])[:, None], ends[::-1], ends)
    first, stop = (np.ceil(end[:, 0].clip(0, shape[0])).astype(int) for end in (top, bottom))
    counts = stop - first
    rows = np.arange(counts.sum()) - (counts.cumsum() - counts - first).repeat(counts)
    top, run = top.repeat(counts, axis=0), (bottom - top).repeat(counts, axis=0)
    columns = top[:, 1] + (rows - top[:, 0]) / run[:, 0] * run[:, 1]
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (rows, np.ceil(columns.clip(0, shape[1])).astype(int)), True)
    return np.logical_xor.accumulate(crossings[:, :-1], axis=1)
