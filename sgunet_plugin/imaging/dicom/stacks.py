"""The geometry of a stack of slices, and placing it in the patient."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise
from typing import TypeVar

import numpy as np

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.dicom.headers import Slice
from sgunet_plugin.imaging.volume import LPS_TO_RAS, Grid, check_size

SAME_POSITION_MM = 0.01
SAME_COSINE = 5e-3
SAME_SPACING_SHARE = 1e-3
#: Headers round positions to as little as 0.1 mm; a slice that is this near its place on a regular grid is on it.
ROUNDING_MM = 0.101
#: A gap this many times its neighbours' has room for another slice.
WIDE_GAP = 1.5
#: Among narrower gaps, one of over this many millimetres could hide much of an organ.
MAX_GAP_MM = 25

Stack = list[Slice]
T = TypeVar("T")


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def parallel(one: Slice, other: Slice) -> bool:
    return abs(one.orientation - other.orientation).max() < SAME_COSINE


def normal_of(image: Slice) -> np.ndarray:
    normal = np.cross(image.orientation[:3], image.orientation[3:])
    return normal / np.linalg.norm(normal)


def depths(stack: Stack) -> np.ndarray:
    """Millimetres from the first slice, along the normal."""
    return (np.array([image.position for image in stack]) - stack[0].position) @ normal_of(stack[0])


def usual_gap(slices: Stack) -> float:
    return float(np.median(np.diff(depths(slices))))


def mean_gap(stack: Stack) -> float:
    return depths(stack)[-1] / (len(stack) - 1)


def is_3d(stack: Stack) -> bool:
    return depths(stack)[-1] > SAME_POSITION_MM


def misfit(stack: Stack, strays: Iterable[Slice]) -> Slice | None:
    """A stray that is no separate picture: it is in the stack's series and plane, or where a slice of it is due."""
    positions = np.array([image.position for image in stack])
    step = np.median(np.linalg.norm(np.diff(positions, axis=0), axis=1))
    for stray in strays:
        is_due = abs(np.linalg.norm(positions - stray.position, axis=1).min() - step) <= min(ROUNDING_MM, step / 4)
        if is_due or (stray.key == stack[0].key and parallel(stray, stack[0])):
            return stray
    return None


def same_size(one: Slice, other: Slice) -> bool:
    return one.shape == other.shape and abs(one.spacing / other.spacing - 1).max() < SAME_SPACING_SHARE


def by_position(stack: Stack) -> list[Stack]:
    starts = np.flatnonzero(np.diff(depths(stack)) > SAME_POSITION_MM) + 1
    return [stack[start:end] for start, end in pairwise([0, *starts, len(stack)])]


def is_even(depth: np.ndarray) -> bool:
    return abs(depth - np.linspace(0, depth[-1], len(depth))).max() <= ROUNDING_MM


def grid_of(stack: Stack) -> Grid:
    """Every slice at its stated position: tilt shears the affine, and uneven gaps become `slice_positions`."""
    first, last, depth = stack[0], stack[-1], depths(stack)
    for place in by_position(stack):
        if len(place) > 1:
            names = f"{place[0].source.name} and {place[1].source.name}"
            names = f"two frames of {place[0].source.name}" if place[0].source == place[1].source else names
            raise InputError(f"{names} lie at one position, and no tag tells their scans apart; keep one scan's files")
    shape = check_size((first.shape[1], first.shape[0], len(stack)))
    step = (last.position - first.position) / (len(stack) - 1)
    indices = depth / depth[-1] * (len(stack) - 1)
    strays = np.linalg.norm([image.position for image in stack] - (first.position + np.outer(indices, step)), axis=1)
    if strays.max() > max(first.spacing.min() / 2, 2 * ROUNDING_MM):
        stray = stack[strays.argmax()].source.name
        raise InputError(f"{stray} lies {strays.max():.1f} mm to the side of the other slices; export one scan alone")
    affine = np.eye(4)
    down_column, along_row = (axis / np.linalg.norm(axis) for axis in (first.orientation[3:], first.orientation[:3]))
    affine[:3] = np.transpose([step, down_column * first.spacing[0], along_row * first.spacing[1], first.position])
    return Grid(shape, LPS_TO_RAS @ affine, None if is_even(depth) else indices)


def check_gaps(stack: Stack) -> str | None:
    """Refuse a hole that could hide an organ. Return a warning if slices seem to be missing from narrower ones."""
    gaps = np.diff(depths(stack))
    sides = np.pad(gaps, 1, mode="reflect")
    wide = np.flatnonzero(gaps > WIDE_GAP * np.minimum(sides[:-2], sides[2:]))
    if not wide.size:
        return None
    index = wide[gaps[wide].argmax()]
    if gaps[index] > MAX_GAP_MM:
        gap = f"{gaps[index]:.3g} mm between {stack[index].source.name} and {stack[index + 1].source.name.name}"
        raise InputError(
            f"slices are missing: there are {gap}, over the limit of {MAX_GAP_MM}; export the whole series"
        )
    # This goes into outputs, where a file's name could identify the patient.
    gap = f"{gaps[index]:.3g} mm between slices {index + 1} and {index + 2} of {len(stack)}"
    return f"slices may be missing: there are {gap}; each slice is segmented at its stated position"
