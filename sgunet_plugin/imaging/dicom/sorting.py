"""Sorting slices into series, and a series into the 3D stacks that it holds."""

import hashlib
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.dicom.headers import DISTINCTIONS, Slice, is_screenshot
from sgunet_plugin.imaging.dicom.pixels import decode
from sgunet_plugin.imaging.dicom.stacks import (
    ROUNDING_MM,
    SAME_POSITION_MM,
    WIDE_GAP,
    Stack,
    by_position,
    depths,
    group_by,
    is_3d,
    is_even,
    mean_gap,
    normal_of,
    parallel,
    same_size,
)

#: These distinctions, like the time, also change within one scan: at a table move, or between interleaved packages.
WITHIN_A_SCAN = {"acquisition", "stack", "trigger", "index"}
#: A longer pause between slices may start another phase.
PAUSE_SECONDS = 2
#: Table moves overlap by no more than this, and by no more than this share of either.
MAX_OVERLAP_MM, MAX_OVERLAP_SHARE = 20, 0.25
MIN_JOINED_SLICES = 3
MIN_EVEN_SHARE = 0.7
MAX_COMPARED_PIXELS = 2**24


def group_series(slices: Stack) -> list[Stack]:
    """By their keys. Slices with a series or frame of reference each are joined, if they make only even stacks."""
    series: list[Stack] = []
    lone: list[Stack] = []
    for members in group_by(slices, lambda image: image.key):
        is_lone = len({tuple(image.position) for image in members}) == 1 and not is_screenshot(members[0].key)
        (lone if is_lone else series).append(members)
    for alike in group_by(lone, lambda m: (m[0].key._replace(series_uid="", frame_of_reference=""), m[0].description)):
        joined = [image for members in alike for image in members]
        stacks = split_stacks(joined) if len(alike) >= MIN_JOINED_SLICES else []
        is_scan = stacks and all(len(stack) >= MIN_JOINED_SLICES and _is_regular(stack) for stack in stacks)
        series += [joined] if is_scan else alike
    return series


def split_stacks(slices: Stack) -> list[Stack]:
    """One series' slices by plane, size, phase and echo, each stack sorted along its normal."""
    planes: list[Stack] = []
    for image in _without_copies(slices):
        # Looking back a fixed way keeps this linear for a series of rotating views.
        plane = next((p for p in planes[-32:] if parallel(p[0], image) and same_size(p[0], image)), None)
        if plane is None:
            planes.append([image])
        else:
            plane.append(image)
    return [stack for plane in planes for stack in _split(_in_order(plane))]


def _without_copies(slices: Stack) -> Stack:
    """A file copied twice is one slice, and so is one sent again under a new UID, which only its pixels can show."""

    def place(image: Slice) -> tuple:
        return *image.position, *image.orientation, *image.rescale, image.time, *image.distinctions.values()

    slices = [image for image, *_ in group_by(slices, lambda s: (s.sop_uid or s, s.number, place(s)))]
    places = group_by(slices, place)
    # With one place, it is a time series whatever its pixels are.
    suspects = [image for alike in places if len(alike) > 1 and len(places) > 1 for image in alike]
    digests = {}
    for in_file in group_by(suspects, lambda image: image.source):
        frames = {image.frame or 0: image for image in in_file}
        with suppress(InputError):  # reading the scan will say what is wrong with the file
            if math.prod(in_file[0].shape) <= MAX_COMPARED_PIXELS:
                for frame, pixels in decode(in_file[0], set(frames)):
                    digests[frames[frame]] = hashlib.sha256(pixels.tobytes()).digest()
    return [image for alike in places for image, *_ in group_by(alike, lambda image: digests.get(image, image))]


def _in_order(slices: Stack) -> Stack:
    normal = normal_of(slices[0])
    return sorted(slices, key=lambda image: (image.position @ normal, image.number))


def _split(stack: Stack) -> list[Stack]:
    """Tags are trusted only as far as the geometry agrees: many scanners number acquisitions within one scan."""
    if not is_3d(stack):
        return [stack]
    repeats = _repeats(stack)
    partitions = [(parts, within) for parts, within in _partitions(stack) if 1 < len(parts) < len(stack)]
    for parts, may_be_one_scan in partitions:
        if may_be_one_scan and (joined := _table_moves(parts)):
            return _split(joined)
        is_repeated = len(parts) * max(map(_repeats, parts)) <= repeats
        if is_repeated or (all(_overlaps(parts)) and _are_scans(parts, stack, may_be_one_scan)):
            return [piece for part in parts for piece in _split(part)]
    if turns := _by_turn(stack):
        return turns
    # Last, since this would also part the table moves within each phase.
    for parts, may_be_one_scan in partitions:
        if any(_overlaps(parts)) and _are_scans(parts, stack, may_be_one_scan):
            return [piece for part in parts for piece in _split(part)]
    return [stack]


def _partitions(stack: Stack) -> Iterator[tuple[list[Stack], bool]]:
    """Ways to divide a stack, most telling first, and whether the parts may yet be one scan."""
    for keyword, name in DISTINCTIONS.items():
        if name != "index":
            yield group_by(stack, lambda image: image.distinctions[keyword]), name in WITHIN_A_SCAN  # noqa: B023
    indices = {image: re.findall(r"\d+", image.distinctions["DimensionIndexValues"]) for image in stack}
    for dimension in range(min(map(len, indices.values()))):
        yield group_by(stack, lambda image: indices[image][dimension]), True  # noqa: B023
    times = sorted({image.time for image in stack})
    restarts = [later for earlier, later in pairwise(times) if later - earlier > PAUSE_SECONDS]
    turns = dict(zip(stack, np.searchsorted(restarts, [image.time for image in stack], "right"), strict=True))
    yield group_by(stack, turns.get), True
    yield group_by(stack, lambda image: image.time), True
    for clock in (lambda image: image.time), (lambda image: image.number):
        if len(set(map(clock, stack))) == len(stack):
            yield _sweeps(sorted(stack, key=clock)), True


def _sweeps(slices: Stack) -> list[Stack]:
    """Slices in the order of their making, cut wherever the table stops or turns back. Noise gives no parts."""
    steps = np.diff(depths(slices))
    directions = np.sign(steps) * (abs(steps) > SAME_POSITION_MM)
    starts = [0]
    for index, direction in enumerate(directions):
        if not direction or direction != directions[starts[-1]]:
            starts.append(index + 1)
    sweeps = [slices[start:end] for start, end in pairwise([*starts, len(slices)])]
    if min(map(len, sweeps)) < MIN_JOINED_SLICES:
        return []
    sweeps = list(map(_in_order, sweeps))
    return sweeps if all(map(_is_mostly_even, sweeps)) else []


def _table_moves(parts: list[Stack]) -> Stack | None:
    """One stack, if the parts follow each other and some overlap a little. The lower part keeps what they share."""
    if not all(map(_is_regular, parts)):
        return None
    normal = normal_of(parts[0][0])
    parts = sorted(parts, key=lambda part: part[0].position @ normal)
    joined = list(parts[0])
    for lower, upper in pairwise(parts):
        beyond = depths([lower[-1], *upper])[1:]
        if -beyond[0] > min(MAX_OVERLAP_MM, MAX_OVERLAP_SHARE * min(depths(lower)[-1], depths(upper)[-1])):
            return None
        shared = beyond < (mean_gap(upper) / 2 if beyond[0] <= SAME_POSITION_MM else 0)
        joined += upper[np.count_nonzero(shared) :]
    return joined if len(joined) < sum(map(len, parts)) else None


def _overlaps(parts: list[Stack]) -> list[bool]:
    """For each part but the highest, whether it reaches the start of the highest, and of the next."""
    normal = normal_of(parts[0][0])
    spans = sorted((part[0].position @ normal, part[-1].position @ normal) for part in parts)
    return [end >= start for (_, end), (following, _) in pairwise(spans) for start in (following, spans[-1][0])]


def _are_scans(parts: list[Stack], stack: Stack, may_be_one_scan: bool) -> bool:
    """Whether parts that pass through the same stretch of the body are scans of their own."""
    if not all(is_3d(part) and _is_mostly_even(part) for part in parts):
        return False
    if not may_be_one_scan or _repeats(stack) > 1:
        return True
    # MR often takes every second slice in a breath-hold of its own. Such a package leaves gaps; a phase does not.
    if thickness := stack[0].thickness:
        return all(np.median(np.diff(depths(part))) < WIDE_GAP * thickness for part in parts)
    numbers = [image.number for image in stack]
    return len(set(numbers)) == 1 or numbers not in (sorted(set(numbers)), sorted(set(numbers), reverse=True))


def _by_turn(stack: Stack) -> list[Stack] | None:
    """The first slice at each position, the second and so on, if times or numbers show that to be no accident."""
    places, repeats = by_position(stack), _repeats(stack)
    for by_time in True, False:
        ticks = [{image.time if by_time else image.number: image for image in place} for place in places]
        if repeats > 1 and all(len(place) == repeats for place in ticks):
            table = np.array([sorted(place) for place in ticks])
            one_after_another = (table.max(0)[:-1] < table.min(0)[1:]).all()
            in_step = (np.diff(table) == np.diff(table[0])).all() and not np.diff(table, 2, axis=0).any()
            if by_time or one_after_another or in_step:
                return [[place[tick] for place, tick in zip(ticks, turn, strict=True)] for turn in table.T]
    return None


def _repeats(stack: Stack) -> int:
    return max(map(len, by_position(stack)))


def _is_regular(stack: Stack) -> bool:
    return is_3d(stack) and is_even(depths(stack))


def _is_mostly_even(stack: Stack) -> bool:
    """A phase that has lost a slice is still a phase."""
    gaps = np.diff(depths(stack))
    gaps = gaps[gaps > SAME_POSITION_MM]
    return bool(np.mean(abs(gaps - np.median(gaps)) <= 2 * ROUNDING_MM) >= MIN_EVEN_SHARE)
