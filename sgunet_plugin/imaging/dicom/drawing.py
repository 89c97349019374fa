"""What SEG and RTSTRUCT both hold, flat shapes in the patient, and the grid on which they become voxels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from nibabel.affines import apply_affine, from_matvec

from sgunet_plugin.errors import InputError
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.dicom.painting import Painter, Shape, pixel_steps
from sgunet_plugin.imaging.dicom.read import DicomHeader
from sgunet_plugin.imaging.dicom.stacks import ROUNDING_MM, SAME_COSINE
from sgunet_plugin.imaging.layers import layered
from sgunet_plugin.imaging.placing import ITS_OWN_SCAN, MAX_SHARE_OUTSIDE
from sgunet_plugin.imaging.volume import Grid, Volume, check_size

#: Planes make a regular grid if each gap is this near a whole number of steps.
SAME_STEP_SHARE = 0.1
OTHER_SERIES = Finding(Code.OTHER_SERIES, "the mask was drawn on another series, in which the organs may lie elsewhere")


@dataclass(frozen=True, eq=False)
class Drawing:
    """Each label's shapes, all in planes across `normal`.

    A SEG has one whole `frame`, and may state its frames' `spacing` and `thickness`.
    Contours `may_skip` slices, unless we wrote them.
    """

    names: Mapping[int, str]
    shapes: Mapping[int, list[Shape]]
    normal: np.ndarray
    series_uids: frozenset[str]
    frames_of_reference: frozenset[str]
    frame: Shape | None = None
    spacing: float = 0
    thickness: float = 0
    may_skip: bool = False
    findings: Sequence[Finding] = ()
    notes: Mapping[str, str] = field(default_factory=dict)

    def layers(self, scan: Volume | None) -> list[Volume]:
        """On the scan's grid if the shapes lie along it, or else on a grid of their own."""
        key = scan.header.slices[0].key if scan and isinstance(scan.header, DicomHeader) else None
        is_its_own = bool(key and key.series_uid in self.series_uids)
        findings = list(self.findings)
        if key and not is_its_own:
            if key.frame_of_reference and self.frames_of_reference - {key.frame_of_reference}:
                raise InputError(f"its frame of reference is not the scan's, so their positions differ; {ITS_OWN_SCAN}")
            findings += [OTHER_SERIES] if key.series_uid and self.series_uids else []
        axis = self._axis_in(scan.grid) if scan else None
        grid = scan.grid if scan and axis is not None else self._own_grid(scan)
        # Contours say nothing of their spacing, but on their own series each is one slice's.
        painter = Painter(grid, axis or 0, self._every, 0 if is_its_own and not self.frame else self._step)
        painted = (painter.paint(label, self.names[label], own, self.may_skip) for label, own in self.shapes.items())
        layers = layered(filter(None, painted), grid, self.names)
        outside = painter.shapes_outside / max(len(self._every), 1)
        if outside == 1 or (outside > MAX_SHARE_OUTSIDE and not is_its_own):
            raise InputError(f"{outside:.0%} of the mask lies outside the scan; {ITS_OWN_SCAN}")
        return [replace(layer, notes=self.notes).noting(*findings, *painter.findings) for layer in layers]

    @cached_property
    def _every(self) -> list[Shape]:
        return [shape for shapes in self.shapes.values() for shape in shapes]

    @cached_property
    def _depths(self) -> np.ndarray:
        """Of each plane that holds a shape, in order."""
        depths = np.sort([shape.points.mean(axis=0) @ self.normal for shape in self._every])
        return depths[np.diff(depths, prepend=-np.inf) > ROUNDING_MM]

    @cached_property
    def _step(self) -> float:
        """How many millimetres of the body one plane stands for, or 0 if nothing tells."""
        gaps = np.sort(np.diff(self._depths))
        if len(gaps) > 1:  # a thickness may be a third of the spacing, or twice it
            return float(min(self.spacing or np.inf, gaps[(len(gaps) - 1) // 2]))
        return float(min([self.spacing or self.thickness, *gaps]))

    def _axis_in(self, grid: Grid) -> int | None:
        """The axis along which the grid's planes are parallel to the shapes."""
        if not self._every:
            return 0
        across = np.flatnonzero(abs(self.normal @ grid.affine[:3, :3]) / grid.spacing > SAME_COSINE)
        return int(across[0]) if len(across) == 1 and (across[0] == 0 or grid.slice_positions is None) else None

    def _own_grid(self, scan: Volume | None) -> Grid:
        if self.frame and self.frame.pixels is not None:
            corners = self.frame.points
            steps = pixel_steps(corners, self.frame.pixels.shape)
        elif scan:
            corners = self._every[0].points
            steps = np.linalg.svd([self.normal])[2][1:] * scan.grid.spacing.min() / 2
        else:
            raise InputError("an RTSTRUCT has no voxels of its own; give its scan with --scan")
        gaps = np.diff(self._depths)
        counts = (gaps / (self._step or 1)).round()
        if not self._step or (abs(gaps - counts * self._step) > SAME_STEP_SHARE * self._step + ROUNDING_MM).any():
            raise InputError(f"its slices have uneven or unknown gaps; {ITS_OWN_SCAN}, with --scan")
        step = gaps.sum() / counts.sum() if counts.any() else self._step
        affine = from_matvec(np.column_stack([self.normal * step, *steps]), corners[0] + steps.sum(axis=0) / 2)
        indices = apply_affine(np.linalg.inv(affine), np.concatenate([corners, *(one.points for one in self._every)]))
        # A frame's corners lie right between two voxels, and belong to the inner one.
        low, high = (indices.min(axis=0) + 0.25).round(), (indices.max(axis=0) - 0.25).round()
        shape = check_size([max(int(size), 2) for size in (high - low + 1)[::-1]])
        return Grid(shape, affine @ from_matvec(np.eye(3), low))
