"""Spacing, intensity rule, patch size and strides, all from the data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sgunet_plugin.datasets.selection import Selection, is_ct
from sgunet_plugin.datasets.survey import CaseFacts, Survey
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.volume import by
from sgunet_plugin.inference.placement import match_axes
from sgunet_plugin.inference.preprocessing import scan_width
from sgunet_plugin.inference.spec import Channel, Label, ModelSpec, Tiling

SOFT_TISSUE_WINDOW = (-200, 275)
PERCENTILES = (0.5, 99.5)
#: Slices lie across an axis other than head-to-foot only if its spacing is this many times coarser.
THICK_SLICE_RATIO = 1.5
STAGES = 5
#: A stage does not halve a side of the patch that is already shorter than this.
SHORTEST_HALVED_SIDES = (3.6, 5.6, 5.6)
SHORTEST_PATCH_SIDE = 8
#: Planes narrower than this are cheap, and their structures small, so the stem keeps their resolution.
NARROWEST_STRIDED_PLANE = 96
LARGEST_TILE_SIDE = 384
WIDEST_CROP_MM = 150
TILE_STEP = 0.75
#: A case this many times wider or narrower than the median has its spacing in another unit.
ODD_WIDTH_RATIO = 6


@dataclass(frozen=True)
class Budget:
    """What a preset is willing to spend. Voxels of a patch are counted after the stem.

    A `backbone` halves every axis at every stage. Its tiles are no larger than its patches, which bounds its memory.
    """

    spatial_dims: int
    stem_stride: int
    scan_voxels: float
    plane_side: int
    patch_voxels: int
    window: Sequence[float] = SOFT_TISSUE_WINDOW
    backbone: bool = False
    patch_size: Sequence[int] | None = None
    spacing: Sequence[float] | None = None


@dataclass(frozen=True)
class Plan:
    spec: ModelSpec
    patch_size: tuple[int, ...]  # depth, height and width; a 2D network's depth is 1
    strides: list[list[int]]

    @property
    def spatial_dims(self) -> int:
        return len(self.strides[0])


def make_plan(
    selection: Selection,
    surveyed: Survey,
    budget: Budget,
    spacing: Sequence[float] | None = None,
    patch_size: Sequence[int] | None = None,
    inherited: tuple[ModelSpec, list[list[int]]] | None = None,
    licence: str | None = None,
    tile_step: float = TILE_STEP,
) -> Plan:
    """Only training cases shape the plan. `inherited` is a pretrained model's view of a scan, which is kept."""
    train, facts = surveyed.train, [*surveyed.train, *surveyed.validation]
    widths = _checked_widths(facts)
    channels = tuple(_channel(name, index, facts, train, budget) for index, name in enumerate(selection.channels))
    orientation = inherited[0].orientation if inherited else _orientation(train)
    extent, native = (_median(train, orientation, quantity) for quantity in ("extent", "spacing"))
    if inherited and [c.rule for c in inherited[0].channels] == [c.rule for c in channels]:
        channels = tuple(
            Channel(name=c.name, rule=c.rule, window=old.window)
            for c, old in zip(channels, inherited[0].channels, strict=True)
        )
    chosen = np.array(
        spacing or (inherited[0].spacing if inherited else budget.spacing or _spacing(extent, native, budget))
    )
    shape = extent / chosen
    stem = budget.stem_stride if shape[1:].min() >= NARROWEST_STRIDED_PLANE else 1
    given_patch = patch_size or budget.patch_size
    wanted = np.array(given_patch or _patch(shape, chosen, budget.patch_voxels * stem**2, budget))
    strides = inherited[1] if inherited else _strides(wanted, chosen, stem, budget)
    divisor = np.array([1, *np.prod(strides, axis=0)][-3:])
    patch = np.maximum(1, np.round(wanted / divisor)).astype(int) * divisor
    patch[0] = patch[0] if len(strides[0]) == 3 else 1
    spec = ModelSpec(
        modality=selection.modality,
        channels=channels,
        labels=tuple(Label(value=value, name=name) for value, name in selection.labels.items()),
        orientation=orientation,
        spacing=tuple(chosen.tolist()),
        width_mm=(round(min(widths), 2), round(max(widths), 2)),
        narrowest_mm=round(min(float(_along(case, orientation, "extent")[1:].min()) for case in facts), 2),
        tiling=_tiling(patch, divisor, 0 if budget.backbone else LARGEST_TILE_SIDE, tile_step),
        **_licence(licence or selection.licence, inherited),
    )
    return Plan(spec, tuple(patch.tolist()), strides)


def _licence(stated: str | None, inherited: tuple[ModelSpec, Any] | None) -> Mapping[str, Any]:
    parts = [stated]
    if inherited and inherited[0].licence != stated:
        parts.append(f"Fine-tuned from a model under these terms: {inherited[0].licence}")
    return {"licence": " ".join(filter(None, parts))} if any(parts) else {}


def _checked_widths(facts: Sequence[CaseFacts]) -> list[float]:
    widths = [scan_width(case.grid) for case in facts]
    typical = float(np.median(widths))
    for case, width in zip(facts, widths, strict=True):
        if not 1 / ODD_WIDTH_RATIO < width / typical < ODD_WIDTH_RATIO:
            raise InputError(
                f"case {case.name}: a spacing of {by(case.grid.spacing[::-1])} mm makes it {width:.0f} mm wide, "
                f"where most are {typical:.0f} mm; correct its header"
            )
    return widths


def _channel(name: str, index: int, facts: Sequence[CaseFacts], train: Sequence[CaseFacts], budget: Budget) -> Channel:
    if not is_ct(name):
        return Channel(name=name, rule="percentile", window=PERCENTILES)
    odd = [case for case in facts if not case.hounsfield[index]]
    if usual := [case.value_range[index] for case in facts if case.hounsfield[index]]:
        # Only a small crop may lack both air and fat, and even then its values lie among the others'.
        for case in odd:
            low, high = case.value_range[index]
            if scan_width(case.grid) > WIDEST_CROP_MM or low > max(SOFT_TISSUE_WINDOW[1], np.median(usual)):
                raise InputError(
                    f"case {case.name}: its values, {low:g} to {high:g}, are not Hounsfield units like others'"
                )
    low, high = np.nanpercentile(np.concatenate([case.foreground[index] for case in train]), PERCENTILES)
    # Stay inside what a tenth of the scans hold: if all were clipped, the model never sees what lies beyond.
    lows, highs = np.transpose([case.value_range[index] for case in train])
    least, most = np.quantile(lows, 0.1, method="higher"), np.quantile(highs, 0.9, method="lower")
    if odd:  # small crops, or rescaled values: leave as much room around the labels' values as they take
        window = max(least, 2 * low - high), min(most, 2 * high - low)
    else:
        window = max(least, min(low, budget.window[0])), min(most, max(high, budget.window[1]))
    low, high = window if window[0] < window[1] else (least, most)
    return Channel(
        name=name, rule="fixed" if odd else "hounsfield", window=(round(float(low), 4), round(float(high), 4))
    )


def _median(facts: Sequence[CaseFacts], orientation: str, quantity: str) -> np.ndarray:
    return np.median([_along(case, orientation, quantity) for case in facts], axis=0)


def _along(case: CaseFacts, orientation: str, quantity: str) -> np.ndarray:
    return getattr(case.grid, quantity)[match_axes(case.grid, orientation)[0]]


def _orientation(facts: Sequence[CaseFacts]) -> str:
    spacing = _median(facts, "SPL", "spacing") / (1, THICK_SLICE_RATIO, THICK_SLICE_RATIO)
    return ("SPL", "PSL", "LSP")[int(spacing.argmax())]


def _spacing(extent: np.ndarray, native: np.ndarray, budget: Budget) -> list[float]:
    """The median spacing, with its finest axes coarsened until a typical scan fits the budget."""
    spacing, finest = native.copy(), native.min()
    while np.prod(extent / spacing) > budget.scan_voxels or (extent / spacing)[1:].max() > 1.01 * budget.plane_side:
        finest *= 1.01
        spacing = np.maximum(native, finest)
    return [float(f"{step:.3g}") for step in spacing]


def _patch(shape: np.ndarray, spacing: np.ndarray, voxels: int, budget: Budget) -> list[float]:
    """A typical scan, less its longest side in mm until it fits the budget."""
    patch = np.maximum(shape, SHORTEST_PATCH_SIDE)
    patch[0] = patch[0] if budget.spatial_dims == 3 else 1
    while patch.prod() > voxels:
        # Slices cost four times what rows do behind a strided stem, so they give way sooner.
        lengths = patch * spacing * (budget.stem_stride**0.8 * (budget.spatial_dims == 3), 1, 1)
        patch[np.where(patch > SHORTEST_PATCH_SIDE, lengths, 0).argmax()] *= 0.99
    return patch.tolist()


def _strides(patch: np.ndarray, spacing: np.ndarray, stem: int, budget: Budget) -> list[list[int]]:
    """Each stage halves the axes that are long enough and not already much coarser than the rest."""
    if budget.backbone:
        return [[2 if stage else 1] * budget.spatial_dims for stage in range(STAGES)]
    total = np.array([1, stem, stem])
    strides = [total.tolist()]
    while len(strides) < STAGES:
        long_enough = patch / total >= SHORTEST_HALVED_SIDES
        if not long_enough[1:].any():
            break
        stride = np.where(long_enough & (spacing * total < 2 * (spacing * total)[long_enough].min()), 2, 1)
        strides.append(stride.tolist())
        total = total * stride
    if len(strides) < 2:
        raise InputError(f"a patch of {by(patch.round())} voxels is too small; give a larger --patch_size")
    return [stride[-budget.spatial_dims :] for stride in strides]


def _tiling(patch: np.ndarray, divisor: np.ndarray, plane_side: int, slice_step: float) -> Tiling:
    """Whole planes up to `plane_side`, and as many slices as a patch has."""
    plane = [max(side, math.ceil(plane_side / step) * step) for side, step in zip(patch[1:], divisor[1:], strict=True)]
    depth, height, width = (int(side) for side in (patch[0], *plane))
    return Tiling(
        size=(depth, height, width),
        step=(max(1, depth * slice_step), height * TILE_STEP, width * TILE_STEP),
        divisor=tuple(divisor.tolist()),
    )
