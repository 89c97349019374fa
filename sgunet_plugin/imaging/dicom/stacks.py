"""Sorting the slices of a series into 3D stacks, and placing a stack in the patient."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise
from typing import TypeVar

import numpy as np

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.dicom.headers import DISTINCTIONS, Slice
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


def split_stacks(slices: Stack) -> list[Stack]:
    """One series' slices by plane, size, phase and echo, each stack sorted along its normal."""
    # A file copied twice is one slice.
    copies = group_by(slices, lambda s: (s.sop_uid or s, s.number, *s.position, *s.distinctions.values()))
    planes: list[Stack] = []
    for image, *_ in copies:
        # Looking back a fixed way keeps this linear for a series of rotating views.
        plane = next((p for p in planes[-32:] if _parallel(p[0], image) and _same_size(p[0], image)), None)
        if plane is None:
            planes.append([image])
        else:
            plane.append(image)
    for plane in planes:
        normal = normal_of(plane[0])
        plane.sort(key=lambda image: (image.position @ normal, image.number))
    return [stack for plane in planes for stack in _split_repeats(plane)]


def _parallel(one: Slice, other: Slice) -> bool:
    return abs(one.orientation - other.orientation).max() < SAME_COSINE


def normal_of(image: Slice) -> np.ndarray:
    normal = np.cross(image.orientation[:3], image.orientation[3:])
    return normal / np.linalg.norm(normal)


def depths(stack: Stack) -> np.ndarray:
    """Millimetres from the first slice, along the normal."""
    return (np.array([image.position for image in stack]) - stack[0].position) @ normal_of(stack[0])


def is_3d(stack: Stack) -> bool:
    return depths(stack)[-1] > SAME_POSITION_MM


def misfit(stack: Stack, strays: Iterable[Slice]) -> Slice | None:
    """A stray that is no separate picture: it is in the stack's series and plane, or where a slice of it is due."""
    positions = np.array([image.position for image in stack])
    step = np.median(np.linalg.norm(np.diff(positions, axis=0), axis=1))
    for stray in strays:
        is_due = abs(np.linalg.norm(positions - stray.position, axis=1).min() - step) <= min(ROUNDING_MM, step / 4)
        if is_due or (stray.key == stack[0].key and _parallel(stray, stack[0])):
            return stray
    return None


def _same_size(one: Slice, other: Slice) -> bool:
    return one.shape == other.shape and abs(one.spacing / other.spacing - 1).max() < SAME_SPACING_SHARE


def _by_position(stack: Stack) -> list[Stack]:
    starts = np.flatnonzero(np.diff(depths(stack)) > SAME_POSITION_MM) + 1
    return [stack[start:end] for start, end in pairwise([0, *starts, len(stack)])]


def _repeats(stack: Stack) -> int:
    return max(map(len, _by_position(stack)))


def _split_repeats(stack: Stack) -> list[Stack]:
    """Tags are trusted only as far as the geometry agrees: many scanners number acquisitions within one scan."""
    repeats = _repeats(stack)
    if not is_3d(stack) or (repeats == 1 and _is_even(depths(stack))):
        return [stack]
    for keyword in DISTINCTIONS:
        parts = group_by(stack, lambda image: image.distinctions[keyword])  # noqa: B023
        if 1 < len(parts) < len(stack) and (len(parts) * max(map(_repeats, parts)) <= repeats or _interleave(parts)):
            return [piece for part in parts for piece in _split_repeats(part)]
    places = [sorted(place, key=lambda image: image.number) for place in _by_position(stack)]
    if repeats > 1 and all(len({image.number for image in place}) == repeats for place in places):
        return [[place[turn] for place in places] for turn in range(repeats)]
    return [stack]


def _interleave(parts: list[Stack]) -> bool:
    """Whether the parts are evenly spaced scans of their own, which pass through the same stretch of the body."""
    normal = normal_of(parts[0][0])
    overlap = max(part[0].position @ normal for part in parts) < min(part[-1].position @ normal for part in parts)
    return overlap and all(_is_even(depths(part)) for part in parts)


def _is_even(depth: np.ndarray) -> bool:
    return abs(depth - np.linspace(0, depth[-1], len(depth))).max() <= ROUNDING_MM


def grid_of(stack: Stack) -> Grid:
    """Every slice at its stated position: tilt shears the affine, and uneven gaps become `slice_positions`."""
    first, last, depth = stack[0], stack[-1], depths(stack)
    for place in _by_position(stack):
        if len(place) > 1:
            names = f"{place[0].source.name} and {place[1].source.name}"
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
    return Grid(shape, LPS_TO_RAS @ affine, None if _is_even(depth) else indices)


def check_gaps(stack: Stack) -> str | None:
    """Refuse a hole that could hide an organ. Return a warning if slices seem to be missing from narrower ones."""
    gaps = np.diff(depths(stack))
    sides = np.pad(gaps, 1, mode="reflect")
    wide = np.flatnonzero(gaps > WIDE_GAP * np.minimum(sides[:-2], sides[2:]))
    if not wide.size:
        return None
    index = wide[gaps[wide].argmax()]
    gap = f"{gaps[index]:.3g} mm between {stack[index].source.name} and {stack[index + 1].source.name.name}"
    if gaps[index] > MAX_GAP_MM:
        raise InputError(
            f"slices are missing: there are {gap}, over the limit of {MAX_GAP_MM}; export the whole series"
        )
    return f"slices may be missing: there are {gap}; each slice is segmented at its stated position"
