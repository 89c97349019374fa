"""Turning flat shapes into the voxels of a grid whose planes are parallel to them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.dicom.contours import enclosed
from sgunet_plugin.imaging.dicom.stacks import ROUNDING_MM, WIDE_GAP
from sgunet_plugin.imaging.layers import Structure
from sgunet_plugin.imaging.placing import RESAMPLED, beyond, is_aligned, is_outside
from sgunet_plugin.imaging.volume import SAME_GRID_VOXELS, Grid

#: A contour is a hole if those around it cover this share of it. One that sticks out further adds to them.
HOLE_SHARE = 0.9
#: A structure with this many breaks from slice to slice was probably not drawn on every slice.
MANY_BREAKS = 3
#: Contours that are further apart than this are of separate pieces.
MAX_FILLED_MM = 20


class Shape(NamedTuple):
    """A contour's vertices in RAS millimetres, or a frame's `pixels` with the four outer corners of those.

    The corners begin at the first pixel's, then follow its row, and then its column.
    """

    points: np.ndarray
    pixels: np.ndarray | None = None
    always_toggles: bool = False


class _Plane(NamedTuple):
    """A structure's pixels in one slice, from the (row, column) `start`."""

    start: np.ndarray
    pixels: np.ndarray

    @property
    def stop(self) -> np.ndarray:
        return self.start + self.pixels.shape


class Painter:
    """Works in the grid's indices, with the axis across the shapes put first.

    A plane stands for `step_mm` of the body, or with 0 for one slice. Afterwards, `shapes_outside` missed the grid.
    """

    def __init__(self, grid: Grid, axis: int, shapes: Sequence[Shape], step_mm: float) -> None:
        self.findings: list[Finding] = []
        self.shapes_outside = 0
        self._order = [axis, *(other for other in range(3) if other != axis)]
        self._grid = Grid(
            tuple(grid.shape[axis] for axis in self._order), grid.affine[:, [*self._order, 3]], grid.slice_positions
        )
        self._to_indices, self._positions = np.linalg.inv(self._grid.affine), self._grid.positions(0)
        self._gap_mm = 1 / np.linalg.norm(self._to_indices[0, :3])
        usual_gap = np.median(np.diff(self._positions)) if len(self._positions) > 1 else 1
        self._step = step_mm / self._gap_mm or usual_gap
        places = np.array([apply_affine(self._to_indices, shape.points.mean(axis=0))[0] for shape in shapes])
        places = places[self._is_within(places)]
        offset = abs(places - self._positions[self._nearest(places)]).max(initial=0)
        is_on_slices = offset < max(SAME_GRID_VOXELS, ROUNDING_MM / self._gap_mm)
        self._one_to_one = is_on_slices and self._step < WIDE_GAP * usual_gap
        self.findings += [] if self._one_to_one else [RESAMPLED]

    def paint(self, label: int, name: str, shapes: Sequence[Shape], may_skip: bool) -> Structure | None:
        """`may_skip` says that its author may have drawn only some of its slices."""
        shapes = [shape._replace(points=apply_affine(self._to_indices, shape.points)) for shape in shapes]
        shapes.sort(key=lambda shape: shape.points[:, 0].mean())
        centres = np.array([shape.points.mean(axis=0) for shape in shapes]).reshape(-1, 3)
        self.shapes_outside += (missed := int(is_outside(centres, self._grid).sum()))
        if missed or any(is_outside(shape.points, self._grid, margin=1).any() for shape in shapes):
            self.findings += beyond([label], {label: name})
        starts = np.flatnonzero(np.diff(centres[:, 0], prepend=-np.inf) * self._gap_mm > ROUNDING_MM)
        planes: dict[int, _Plane] = {}
        for own, slices in zip(pairwise([*starts, len(shapes)]), self._slices(centres[starts, 0]), strict=True):
            planes |= dict.fromkeys(slices, self._draw(shapes[slice(*own)])) if slices else {}
        if may_skip:
            planes |= self._skipped(name, planes)
        return self._stacked(label, planes) if planes else None

    def _is_within(self, places: np.ndarray) -> np.ndarray:
        return (places > -0.5) & (places < len(self._positions) - 0.5)

    def _nearest(self, places: np.ndarray) -> np.ndarray:
        return np.searchsorted((self._positions[1:] + self._positions[:-1]) / 2, places)

    def _slices(self, places: np.ndarray) -> list[range]:
        """Under each plane. It reaches halfway to its neighbour, unless there is room for another between them."""
        if self._one_to_one:
            nearest = self._nearest(places)
            return list(map(range, nearest, nearest + self._is_within(places)))
        gaps = np.diff(places, prepend=-np.inf, append=np.inf)
        reach = np.where(gaps < WIDE_GAP * self._step, gaps, self._step) / 2
        # A slice that lies right between two planes goes to the later one, whatever the rounding.
        ends = (self._positions.searchsorted(end - 1e-3) for end in (places - reach[:-1], places + reach[1:]))
        return list(map(range, *ends))

    def _skipped(self, name: str, planes: dict[int, _Plane]) -> dict[int, _Plane]:
        """Copies of the nearest plane, if most of a structure's planes are followed by a break."""
        breaks = [(one, other) for one, other in pairwise(planes) if other - one > 1]
        is_sparse = len(breaks) > max(1, (len(planes) - 1) / 2)
        filled = {
            index: planes[one if index - one <= other - index else other]
            for one, other in breaks
            if is_sparse and (other - one) * self._gap_mm <= MAX_FILLED_MM and _are_in_line(planes[one], planes[other])
            for index in range(one + 1, other)
        }
        if filled or len(breaks) >= MANY_BREAKS:
            span = max(planes) - min(planes) + 1
            outcome = f"{len(filled)} more got a copy of the nearest" if filled else "the others are left empty"
            sentence = f"{name!r} is drawn on {len(planes)} of the {span} slices that it spans, and {outcome}"
            self.findings.append(Finding(Code.SLICES_SKIPPED, sentence, (name,)))
        return filled

    def _draw(self, shapes: Sequence[Shape]) -> _Plane:
        """Larger shapes go first, so that a hole finds what it is in."""
        every = np.concatenate([shape.points[:, 1:] for shape in shapes]).clip(0, self._grid.shape[1:])
        start, stop = np.ceil([every.min(axis=0), every.max(axis=0)]).astype(int)
        canvas, seen = np.zeros(stop - start, bool), set()
        for shape in sorted(shapes, key=lambda shape: -np.ptp(shape.points[:, 1:], axis=0).prod()):
            points = shape.points[:, 1:] - start
            if shape.pixels is not None:
                canvas |= self._sampled(shape.pixels, points, canvas.shape)
            elif shape.always_toggles:
                canvas ^= enclosed(canvas.shape, points)
            elif (vertices := np.unique(points @ [1, 1j]).tobytes()) not in seen:  # a repeat is no hole in itself
                inside = enclosed(canvas.shape, points)
                canvas[inside] = np.count_nonzero(canvas[inside]) < HOLE_SHARE * np.count_nonzero(inside)
                seen.add(vertices)
        return _Plane(start, canvas)

    def _sampled(self, pixels: np.ndarray, corners: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        steps = pixel_steps(corners, pixels.shape)
        to_frame = np.linalg.inv(from_matvec(steps.T, corners[0] + steps.sum(axis=0) / 2))
        self.findings += [] if is_aligned(to_frame) else [RESAMPLED]
        return ndimage.affine_transform(pixels, to_frame, output_shape=shape, order=0, mode="grid-constant")

    def _stacked(self, label: int, planes: dict[int, _Plane]) -> Structure:
        low = np.min([(index, *plane.start) for index, plane in planes.items()], axis=0)
        high = np.max([(index + 1, *plane.stop) for index, plane in planes.items()], axis=0)
        inside, back = np.zeros(high - low, bool), np.argsort(self._order)
        for index, plane in planes.items():
            inside[index - low[0], *map(slice, plane.start - low[1:], plane.stop - low[1:])] = plane.pixels
        return Structure(label, tuple(map(slice, low[back], high[back])), inside.transpose(back))


def pixel_steps(corners: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """From a frame's row to the next, and from its column to the next."""
    return (corners[[2, 1]] - corners[0]) / np.reshape(shape, (2, 1))


def _are_in_line(one: _Plane, other: _Plane) -> bool:
    return bool((np.maximum(one.start, other.start) < np.minimum(one.stop, other.stop)).all())
