"""What SEG and RTSTRUCT both hold, flat shapes in the patient, and turning those into voxels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine, from_matvec

from sgunet_plugin.errors import InputError
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.dicom.contours import enclosed
from sgunet_plugin.imaging.dicom.read import DicomHeader
from sgunet_plugin.imaging.dicom.stacks import ROUNDING_MM, SAME_COSINE, WIDE_GAP
from sgunet_plugin.imaging.layers import Structure, layered
from sgunet_plugin.imaging.placing import ITS_OWN_SCAN, MAX_SHARE_OUTSIDE, RESAMPLED, beyond, is_aligned, is_outside
from sgunet_plugin.imaging.volume import Grid, Volume, check_size

#: A contour is a hole if those around it cover this share of it. One that sticks out further adds to them.
HOLE_SHARE = 0.9
#: A structure with this many breaks from slice to slice was probably not drawn on every slice.
MANY_BREAKS = 3
OTHER_SERIES = Finding(Code.OTHER_SERIES, "the mask was drawn on another series, in which the organs may lie elsewhere")


class Shape(NamedTuple):
    """A contour's vertices in RAS millimetres, or a frame's `pixels` with the four outer corners of those.

    The corners begin at the first pixel's, then follow its row, and then its column.
    """

    points: np.ndarray
    pixels: np.ndarray | None = None
    always_toggles: bool = False


@dataclass(frozen=True, eq=False)
class Drawing:
    """Each label's shapes, all in planes across `normal`.

    A SEG has a `frame`, with the corners of one whole frame, and may state its frames' `spacing` and `thickness`.
    """

    names: Mapping[int, str]
    shapes: Mapping[int, list[Shape]]
    normal: np.ndarray
    frame: Shape | None = None
    spacing: float = 0
    thickness: float = 0
    series_uids: frozenset[str] = frozenset()
    frames_of_reference: frozenset[str] = frozenset()
    findings: Sequence[Finding] = ()
    notes: Mapping[str, str] = field(default_factory=dict)

    def layers(self, scan: Volume | None) -> list[Volume]:
        """On the scan's grid if the shapes lie along it, or else on a grid of their own."""
        key = scan.header.slices[0].key if scan and isinstance(scan.header, DicomHeader) else None
        is_its_own = bool(key and key.series_uid in self.series_uids)
        findings = list(self.findings)
        if key and not is_its_own:
            if (
                key.frame_of_reference
                and self.frames_of_reference
                and key.frame_of_reference not in self.frames_of_reference
            ):
                raise InputError(f"its frame of reference is not the scan's, so their positions differ; {ITS_OWN_SCAN}")
            findings += [OTHER_SERIES] if key.series_uid and self.series_uids else []
        grid = scan.grid if scan and self.axis_in(scan.grid) is not None else self._own_grid(scan)
        painter = _Painter(self, grid, is_its_own)
        layers = layered(painter.structures(), grid, self.names)
        outside = painter.shapes_outside / max(sum(map(len, self.shapes.values())), 1)
        if outside == 1 or (outside > MAX_SHARE_OUTSIDE and not is_its_own):
            raise InputError(f"{outside:.0%} of the mask lies outside the scan; {ITS_OWN_SCAN}")
        return [replace(layer, notes=self.notes).noting(*findings, *painter.findings) for layer in layers]

    def axis_in(self, grid: Grid) -> int | None:
        """The axis along which the grid's planes are parallel to the shapes."""
        across = np.flatnonzero(abs(self.normal @ grid.affine[:3, :3]) / grid.spacing > SAME_COSINE)
        if not any(self.shapes.values()):
            return 0
        return int(across[0]) if len(across) == 1 and (across[0] == 0 or grid.slice_positions is None) else None

    def depth(self, shape: Shape) -> float:
        return float(shape.points.mean(axis=0) @ self.normal)

    def depths(self) -> np.ndarray:
        """Of each plane that holds a shape, in order."""
        depths = np.sort([self.depth(shape) for shapes in self.shapes.values() for shape in shapes])
        return depths[np.diff(depths, prepend=-np.inf) > ROUNDING_MM]

    def step(self) -> float:
        """How many millimetres of the body one plane stands for, or 0 if nothing tells."""
        gaps = np.diff(self.depths())
        usual = float(np.sort(gaps)[(len(gaps) - 1) // 2]) if len(gaps) > 1 else 0
        step = self.spacing or usual or self.thickness
        return min(step, usual) if usual else min([step, *gaps])

    def _own_grid(self, scan: Volume | None) -> Grid:
        depths, step = self.depths(), self.step()
        if self.frame and self.frame.pixels is not None:
            corners, size = self.frame.points, self.frame.pixels.shape
            axes = [(corners[2] - corners[0]) / size[0], (corners[1] - corners[0]) / size[1]]
        elif scan:
            corners = next(shape.points for shapes in self.shapes.values() for shape in shapes)
            axes = list(np.linalg.svd([self.normal])[2][1:] * scan.grid.spacing.min() / 2)
        else:
            raise InputError("an RTSTRUCT has no voxels of its own; give its scan with --scan")
        places = (depths - depths[:1]) / (step or 1)
        counts = np.diff(places).round()
        if not step or (abs(np.diff(places) - counts) > 0.1 + ROUNDING_MM / step).any():
            raise InputError(f"its slices have uneven or unknown gaps; {ITS_OWN_SCAN}, with --scan")
        step = np.ptp(depths) / counts.sum() if counts.sum() else step
        affine = from_matvec(np.column_stack([self.normal * step, *axes]), corners[0] + np.sum(axes, axis=0) / 2)
        points = np.concatenate([corners, *(shape.points for shapes in self.shapes.values() for shape in shapes)])
        indices = apply_affine(np.linalg.inv(affine), points)
        low, high = (indices.min(axis=0) + 0.25).round(), (indices.max(axis=0) - 0.25).round()
        shape = check_size([max(int(size), 2) for size in (high - low + 1)[::-1]])
        return Grid(shape, affine @ from_matvec(np.eye(3), low))


class _Painter:
    """Works in the grid's indices, with the axis across the shapes put first."""

    def __init__(self, drawing: Drawing, grid: Grid, is_its_own: bool) -> None:
        self.drawing, self.findings, self.shapes_outside = drawing, [], 0
        axis = drawing.axis_in(grid) or 0
        self.order = [axis, *(other for other in range(3) if other != axis)]
        shape = tuple(grid.shape[axis] for axis in self.order)
        self.grid = Grid(shape, grid.affine[:, [*self.order, 3]], grid.slice_positions)
        self.to_indices, self.positions = np.linalg.inv(self.grid.affine), self.grid.positions(0)
        self.gap_mm = abs(drawing.normal @ self.grid.affine[:3, 0]) or 1
        self.is_exact = is_its_own and bool(drawing.frame)
        # Contours say nothing of their spacing, but on their own series each is one slice's.
        self.step = 0 if is_its_own and not drawing.frame else drawing.step() / self.gap_mm
        planes = np.array([self._place(shape) for shapes in drawing.shapes.values() for shape in shapes])
        planes = np.unique(planes[(planes > -0.5) & (planes < shape[0] - 0.5)])
        offsets = abs(planes - self.positions[self._nearest(planes)])
        usual_gap = np.median(np.diff(self.positions)) if shape[0] > 1 else 1
        on_slices = (offsets < max(0.05, ROUNDING_MM / self.gap_mm)).all()
        self.one_to_one = on_slices and self.step < WIDE_GAP * usual_gap
        if not self.one_to_one:
            self.step = drawing.step() / self.gap_mm or usual_gap
            self.findings.append(RESAMPLED)

    def structures(self) -> Iterator[Structure]:
        back = np.argsort(self.order)
        for label, shapes in self.drawing.shapes.items():
            planes = self._planes(label, shapes)
            if not planes:
                continue
            pieces = [(index, box) for index, (box, _) in planes.items()]
            low = np.min([(index, box[0].start, box[1].start) for index, box in pieces], axis=0)
            high = np.max([(index + 1, box[0].stop, box[1].stop) for index, box in pieces], axis=0)
            inside = np.zeros(high - low, bool)
            for index, (box, pixels) in planes.items():
                inside[index - low[0]][_box(np.array([box[0].start, box[1].start]) - low[1:], pixels.shape)] = pixels
            yield Structure(label, _box(low[back], (high - low)[back]), inside.transpose(back))

    def _planes(self, label: int, shapes: list[Shape]) -> dict[int, tuple[tuple[slice, ...], np.ndarray]]:
        """The label's pixels in each slice, and their box."""
        shapes = sorted(shapes, key=self._place)
        places = np.array([self._place(shape) for shape in shapes])
        starts = np.flatnonzero(np.diff(places, prepend=-np.inf) * self.gap_mm > ROUNDING_MM)
        places, name = places[starts], self.drawing.names[label]
        points = [apply_affine(self.to_indices, shape.points) for shape in shapes]
        outside = [is_outside(some, self.grid, margin=1) for some in points]
        past_the_ends = [not -0.5 < some[0, 0] < self.grid.shape[0] - 0.5 for some in points]
        self.shapes_outside += sum(
            past or is_outside(p.mean(0)[None], self.grid)[0] for past, p in zip(past_the_ends, points, strict=True)
        )
        if any(past_the_ends) or any(some.any() for some in outside):
            self.findings += beyond([label], self.drawing.names)
        planes: dict[int, tuple[tuple[slice, ...], np.ndarray]] = {}
        for first, stop, slices in zip(starts, [*starts[1:], len(shapes)], self._slices(places), strict=False):
            if slices:
                drawn = self._draw(
                    [
                        shape._replace(points=p[:, 1:])
                        for shape, p in zip(shapes[first:stop], points[first:stop], strict=True)
                    ]
                )
                planes |= dict.fromkeys(slices, drawn)
        if not self.is_exact and np.count_nonzero(np.diff(list(planes)) > 1) >= MANY_BREAKS:
            sentence = (
                f"{name!r} is drawn on only {len(planes)} of the {max(planes) - min(planes) + 1} slices that it spans; "
                "if the others were skipped, interpolate them in the program that drew it"
            )
            self.findings.append(Finding(Code.SLICES_SKIPPED, sentence, (name,)))
        return planes

    def _place(self, shape: Shape) -> float:
        return float(apply_affine(self.to_indices, shape.points.mean(axis=0))[0])

    def _nearest(self, places: np.ndarray) -> np.ndarray:
        return np.searchsorted((self.positions[1:] + self.positions[:-1]) / 2, places)

    def _slices(self, places: np.ndarray) -> list[range]:
        """Under each plane. It reaches halfway to its neighbour, unless there is room for another between them."""
        if self.one_to_one:
            within = (places > -0.5) & (places < self.grid.shape[0] - 0.5)
            return [range(index, index + kept) for index, kept in zip(self._nearest(places), within, strict=True)]
        gaps = np.diff(places, prepend=-np.inf, append=np.inf)
        reach = np.where(gaps < WIDE_GAP * self.step, gaps, self.step) / 2
        # A slice that lies right between two planes goes to the later one, whatever the rounding.
        ends = (self.positions.searchsorted(end - 1e-3) for end in (places - reach[:-1], places + reach[1:]))
        return list(map(range, *ends))

    def _draw(self, shapes: list[Shape]) -> tuple[tuple[slice, ...], np.ndarray]:
        """One plane's shapes, in (row, column) points. Larger ones go first, so that a hole finds what it is in."""
        points = np.concatenate([shape.points for shape in shapes])
        low, high = (np.ceil(end.clip(0, self.grid.shape[1:])).astype(int) for end in (points.min(0), points.max(0)))
        canvas, seen = np.zeros(high - low, bool), set()
        for shape in sorted(shapes, key=lambda shape: -np.ptp(shape.points, axis=0).prod()):
            if shape.pixels is not None:
                canvas |= self._sampled(shape.pixels, shape.points - low, canvas.shape)
                continue
            vertices = np.unique(shape.points.round(3), axis=0).tobytes() if len(shapes) > 1 else b""
            inside = enclosed(canvas.shape, shape.points - low)
            if shape.always_toggles:
                canvas ^= inside
            elif vertices not in seen:  # a contour that is there twice is no hole in itself
                canvas[inside] = np.count_nonzero(canvas[inside]) < HOLE_SHARE * np.count_nonzero(inside)
            seen.add(vertices)
        return _box(low, canvas.shape), canvas

    def _sampled(self, pixels: np.ndarray, corners: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        from scipy import ndimage

        steps = np.column_stack([corners[2] - corners[0], corners[1] - corners[0]]) / pixels.shape
        to_frame = np.linalg.inv(from_matvec(steps, corners[0] + steps.sum(axis=1) / 2))
        if not is_aligned(to_frame):
            self.findings.append(RESAMPLED)
        return ndimage.affine_transform(pixels, to_frame, output_shape=shape, order=0, mode="grid-constant")


def _box(start: np.ndarray, shape: Sequence[int] | np.ndarray) -> tuple[slice, ...]:
    return tuple(slice(int(first), int(first + size)) for first, size in zip(start, shape, strict=True))
