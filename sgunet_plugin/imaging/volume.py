"""A scan or mask in memory, and the grid that places it in the patient."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sgunet_plugin.errors import InputError
from sgunet_plugin.findings import Finding

MAX_VOXELS = 1_500_000_000
#: Grids are the same if no voxel moves by more than this share of the finest spacing.
SAME_GRID_VOXELS = 0.05
#: Axes that span less than this share of a right-angled box are too close to parallel to be real.
MIN_AXIS_INDEPENDENCE = 0.2
#: The keys of a mask's notes.
MODEL_NOTE, FINDINGS_NOTE = "sgunet_model", "sgunet_findings"

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
#: Multiplying an affine by this, on the right, turns (column, row, slice) indices into ours, and back.
REVERSE_AXES = np.eye(4)[[2, 1, 0, 3]]


@dataclass(frozen=True, eq=False)
class Grid:
    """`affine` takes an array index (slice, row, column) to RAS millimetres.

    With uneven gaps, slice i lies at the fractional index `slice_positions[i]`, which rises from 0 to slices - 1.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    slice_positions: np.ndarray | None = None

    def __post_init__(self) -> None:
        if not np.isfinite(self.affine).all() or self.spacing.min() <= 0:
            raise InputError(f"the voxel spacing is {by(self.spacing[::-1])} mm; correct the header")
        if self.voxel_ml * 1000 < MIN_AXIS_INDEPENDENCE * self.spacing.prod():
            raise InputError("the header's axes are nearly parallel; correct its orientation")

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def extent(self) -> np.ndarray:
        return self.spacing * self.shape

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    def positions(self, axis: int) -> np.ndarray:
        """Where each voxel centre lies along `axis`, as a fractional index of the regular grid."""
        if axis == 0 and self.slice_positions is not None:
            return self.slice_positions
        return np.arange(self.shape[axis], dtype=float)

    def part(self, index: Sequence[slice]) -> "Grid":
        """The grid of `voxels[index]`."""
        kept = [self.positions(axis)[side] for axis, side in enumerate(index)]
        change = np.diag([*(np.ptp(places) / max(1, len(places) - 1) or 1 for places in kept), 1])
        change[:3, 3] = [places[0] for places in kept]
        uneven = None if self.slice_positions is None else (kept[0] - kept[0][0]) / change[0, 0]
        return Grid(tuple(map(len, kept)), self.affine @ change, uneven)

    def scaled(self, factors: Sequence[float] | np.ndarray) -> "Grid":
        """With the patient stretched or mirrored along R, A and S."""
        return replace(self, affine=np.diag([*factors, 1]) @ self.affine)

    def distance_to(self, other: "Grid") -> float:
        """How far apart, in mm, the two grids put the same index, at worst."""
        corners = np.array([[*(np.array(corner) * self.shape), 1] for corner in np.ndindex(2, 2, 2)])
        return float(np.linalg.norm(corners @ (self.affine - other.affine).T, axis=1).max())

    def matches(self, other: "Grid") -> bool:
        return (
            self.shape == other.shape
            and self.distance_to(other) <= SAME_GRID_VOXELS * self.spacing.min()
            and np.allclose(self.positions(0), other.positions(0), atol=SAME_GRID_VOXELS)
        )


@dataclass(frozen=True, eq=False)
class Volume:
    """Voxels as they were stored; the true value is `voxels * slope + intercept`.

    `header` is whatever its reader's format needs to write a mask on exactly this grid.
    `modality` is DICOM's, where known. `names` are a mask's label names by value.
    `findings` are what a reader noticed about a scan, and on a mask also what came after.
    `notes` are lines of ASCII that a file's header should carry, or did, by key.
    """

    voxels: np.ndarray
    grid: Grid
    slope: float = 1.0
    intercept: float = 0.0
    header: Any = None
    modality: str | None = None
    names: Mapping[int, str] = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    notes: Mapping[str, str] = field(default_factory=dict)

    def values(self, region: Any = ...) -> np.ndarray:
        """True values, as a new float32 array."""
        values = self.voxels[region].astype(np.float32)
        if (self.slope, self.intercept) != (1, 0):
            values *= self.slope
            values += self.intercept
        return values

    def part(self, index: Sequence[slice]) -> "Volume":
        return replace(self, voxels=self.voxels[tuple(index)], grid=self.grid.part(index), header=None)

    def without_voxels(self) -> "Volume":
        return replace(self, voxels=np.empty((0, 0, 0), self.voxels.dtype))

    def with_labels(self, labels: np.ndarray, names: Mapping[int, str]) -> "Volume":
        """A mask on this scan's grid."""
        return replace(self, voxels=labels, slope=1.0, intercept=0.0, names=names)

    def noting(self, *findings: Finding) -> "Volume":
        return replace(self, findings=tuple(dict.fromkeys([*self.findings, *findings])))


def check_size(size: Sequence[int]) -> tuple[int, ...]:
    """The array shape for a header's (column, row, slice, …) size. Call it before allocating anything."""
    if len(size) > 3 and math.prod(size[3:]) != 1:
        raise InputError(f"it is {by(size)}, a time series or several channels; save one 3D volume from it")
    if len(size) < 3 or min(size[:3]) < 2:
        raise InputError(f"it is {by(size)} voxels, a single slice at most; give the whole 3D scan")
    if math.prod(size) > MAX_VOXELS:
        raise InputError(f"its header claims {by(size)} voxels, over the limit of {MAX_VOXELS:,}; crop or split it")
    return tuple(size[2::-1])


def by(numbers: Any) -> str:
    """`512×512×220`, for messages."""
    return "×".join(f"{number:g}" for number in numbers)
