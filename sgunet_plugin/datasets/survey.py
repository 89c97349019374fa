"""Reading every case once before training: to check it, and to learn what planning needs."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sgunet_plugin.datasets.inner_labels import join_organs
from sgunet_plugin.datasets.selection import Case, Selection
from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.imaging.io import read_mask, read_volume
from sgunet_plugin.imaging.volume import Grid, Volume, by
from sgunet_plugin.inference.intensity import looks_like_hounsfield, sample_values
from sgunet_plugin.progress import map_cases
from sgunet_plugin.threads import default_threads

FOREGROUND_SAMPLES = 2000
DIGEST_LENGTH = 16
#: The last bits of a value depend on how a copy was scaled.
ROUNDING_BITS = 12


@dataclass(frozen=True)
class CaseFacts:
    name: str
    grid: Grid
    scan_digest: str
    #: The same for a copy in another voxel order or number type.
    content_digest: str
    mask_digest: str
    classes: frozenset[int]
    # One entry for each channel:
    hounsfield: list[bool]
    value_range: list[tuple[float, float]]
    foreground: list[np.ndarray]

    def is_among(self, digests: Collection[str]) -> bool:
        """Files of format 1 list the scans' own digests, and later ones those of their content."""
        return self.scan_digest in digests or self.content_digest in digests


def read_case(case: Case) -> tuple[list[Volume], Volume]:
    """A case's images, and its mask as network outputs."""
    scans = [read_volume(path) for path in case.images]
    grid = scans[0].grid
    mask = read_mask(case.mask) if case.mask else Volume(np.zeros(grid.shape, np.uint8), grid)
    for what, other in [("mask", mask.grid), *((f"channel {i}", scan.grid) for i, scan in enumerate(scans))]:
        if other.shape != grid.shape:
            raise InputError(f"its {what} has {by(other.shape[::-1])} voxels, but its image {by(grid.shape[::-1])}")
        if not grid.matches(other):
            raise InputError(f"its {what} lies {grid.distance_to(other):.2g} mm from its image; put both on one grid")
    if case.inner:
        mask = replace(mask, voxels=mask.voxels.astype(np.uint16))
    for inner in case.inner:
        join_organs(mask, inner)
    classes = np.zeros(grid.shape, np.uint8)
    table = np.full(max(int(mask.voxels.max()), *case.classes) + 1, -1, np.int16)
    table[list(case.classes)] = list(case.classes.values())
    for index, plane in enumerate(mask.voxels):
        classes[index] = mapped = table[plane]
        if mapped.min() < 0:
            raise InputError(f"its mask holds label {plane[mapped < 0][0]}, which dataset.json does not list")
    return scans, Volume(classes, grid)


@dataclass(frozen=True)
class Survey:
    train: list[CaseFacts]
    validation: list[CaseFacts]
    others: list[CaseFacts]


def survey(selection: Selection) -> Survey:
    """Raises for the first case at fault."""
    facts = Survey(*map(_read_all, (selection.train, selection.validation, selection.others)))
    if not any(case.classes for case in facts.train):
        raise InputError("no training case's mask holds any of the labels; check the masks and --labels")
    trained_on = {case.content_digest: case.name for case in (*facts.train, *facts.others)}
    for case in facts.validation:
        if twin := trained_on.get(case.content_digest):
            raise InputError(f"case {case.name}: it is for validation, but is the same scan as {twin}; remove one")
    return facts


def _read_all(cases: Sequence[Case]) -> list[CaseFacts]:
    return map_cases(_facts, cases, default_threads(), "Checking cases")


def _facts(case: Case) -> CaseFacts:
    with blaming(f"case {case.name}"):
        scans, mask = read_case(case)
        samples = [sample_values(scan) for scan in scans]
    inside = np.flatnonzero(mask.voxels)
    chosen = np.unravel_index(inside[:: max(1, len(inside) // FOREGROUND_SAMPLES)], mask.grid.shape)
    return CaseFacts(
        name=case.name,
        grid=mask.grid,
        scan_digest=_digest(*(scan.voxels for scan in scans)),
        content_digest=content_digest(samples),
        mask_digest=_digest(mask.voxels),
        classes=frozenset(np.flatnonzero(np.bincount(mask.voxels.ravel()[inside])).tolist()),
        hounsfield=[looks_like_hounsfield(values) for values in samples],
        value_range=[(float(values.min()), float(values.max())) for values in samples],
        foreground=[scan.values(chosen) for scan in scans],
    )


def content_digest(samples: Sequence[np.ndarray]) -> str:
    """Of each channel's `sample_values`."""
    return _digest(*(_rounded(np.sort(values)) for values in samples))


def _rounded(values: np.ndarray) -> np.ndarray:
    return ((values + 0).view(np.uint32) + (1 << ROUNDING_BITS - 1)) >> ROUNDING_BITS


def _digest(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:DIGEST_LENGTH]
