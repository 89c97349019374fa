"""From scans to the array that a network sees. Training calls this too, so the two cannot drift apart."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.volume import Grid, Volume, by
from sgunet_plugin.inference.intensity import checked_window, clipped, clipped_floor
from sgunet_plugin.inference.placement import Focus, Placement, match_axes
from sgunet_plugin.inference.spec import ModelSpec

#: No scanner's field of view is wider. A model trained on something larger takes twice what it has seen.
WIDEST_SCAN_MM = 1000
#: A scan this many times narrower than any in training has its spacing in the wrong unit.
NARROWEST_RATIO = 6
#: Slices this many times narrower than any in training show too little of the body, and organs in them are missed.
THINNEST_SLAB_RATIO = 5
THICKEST_SLICE_MM = 20
MAX_MODEL_VOXELS = 400_000_000


class Preprocessing(Protocol):
    """All that differs between our models and those exported from nnU-Net."""

    #: Then the network can skip what is zero, and zero is no fit padding for a body that goes on.
    zero_is_air: bool
    #: Then the last label to beat the background wins, not the best.
    labels_overlap: bool

    def to_model(
        self, scans: Sequence[Volume], threads: int, focus: Focus | None
    ) -> tuple[list[np.ndarray], Placement]:
        """One image for each channel. Only a model with a first pass is given a `focus`."""


class WindowPreprocessing:
    """Each channel's window becomes 0–1."""

    zero_is_air, labels_overlap = True, False

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    def to_model(
        self, scans: Sequence[Volume], threads: int, focus: Focus | None
    ) -> tuple[list[np.ndarray], Placement]:
        spec, grid = self.spec, scans[0].grid
        native = grid.scaled(focus.pose if focus else (1, 1, 1)).spacing[match_axes(grid, spec.orientation)[0][0]]
        slices = float(np.clip(native, spec.thinnest_slice_mm or spec.spacing[0], spec.spacing[0]))
        placement = Placement(grid, spec.orientation, (slices, *spec.spacing[1:]), focus)
        parts = [scan.part(focus.box) for scan in scans] if focus else scans
        pairs = zip(parts, windows_of(scans, self.spec), strict=True)
        return [windowed(part, window, placement, threads) for part, window in pairs], placement


class Window(NamedTuple):
    """The values that become 0 and 1, and the lowest of a CT that was clipped above fat."""

    limits: tuple[float, float]
    floor: float | None


def windows_of(scans: Sequence[Volume], spec: ModelSpec) -> list[Window]:
    pairs = zip(scans, spec.channels, strict=True)
    return [Window(checked_window(scan, own, spec.modality), clipped_floor(scan, own)) for scan, own in pairs]


def windowed(scan: Volume, window: Window, placement: Placement, threads: int) -> np.ndarray:
    low, high = window.limits
    image = placement.to_model(partial(clipped, scan, window=window.limits, floor=window.floor), low, threads)
    image -= low
    image /= high - low
    return image


def preprocessing_of(spec: ModelSpec) -> Preprocessing:
    if spec.nnunet is None:
        return WindowPreprocessing(spec)
    from sgunet_plugin.inference.nnunet_preprocessing import NnunetPreprocessing

    return NnunetPreprocessing(spec, spec.nnunet, MAX_MODEL_VOXELS)


def scan_width(grid: Grid) -> float:
    """The greater of the left-right and front-back sizes, in mm."""
    return float(grid.extent[match_axes(grid, "RAS")[0][:2]].max())


def check_geometry(scans: Sequence[Volume], spec: ModelSpec) -> None:
    if len(scans) != len(spec.channels):
        names = ", ".join(channel.name for channel in spec.channels)
        raise InputError(f"the model takes {len(spec.channels)} images ({names}), not {len(scans)}")
    grid = scans[0].grid
    if not all(grid.matches(scan.grid) for scan in scans[1:]):
        raise InputError("its channels are on different grids; register and resample them to the first")
    narrowest, widest = spec.width_mm
    plausible_width = narrowest / NARROWEST_RATIO <= scan_width(grid) <= max(WIDEST_SCAN_MM, 2 * widest)
    if not plausible_width or grid.spacing.max() > max(THICKEST_SLICE_MM, 3 * max(spec.spacing)):
        raise InputError(
            f"a spacing of {by(grid.spacing[::-1])} mm makes it {by(grid.extent[::-1].round(1))} mm, but the model "
            f"knows scans {narrowest:.0f}–{widest:.0f} mm wide; correct the header's spacing or its unit"
        )
    across, least = (
        grid.extent[match_axes(grid, spec.orientation)[0][1:]].min(),
        spec.thinnest_slab_mm or spec.narrowest_mm / THINNEST_SLAB_RATIO,
    )
    if across < least:
        raise InputError(
            f"it is only {across:.0f} mm across, and the model needs {least:.0f} mm; give more of the body"
        )
    if math.prod(grid.extent) / math.prod(spec.spacing) > MAX_MODEL_VOXELS:
        raise InputError(f"at the model's spacing it is over the limit of {MAX_MODEL_VOXELS:,} voxels; crop it")


def preprocess(
    scans: Sequence[Volume], spec: ModelSpec, threads: int = 1, focus: Focus | None = None
) -> tuple[np.ndarray, Placement]:
    """A (channels, *space) image, and the way back to the scan's grid."""
    check_geometry(scans, spec)
    images, placement = preprocessing_of(spec).to_model(scans, threads, focus)
    return (np.stack(images) if len(images) > 1 else images[0][None]), placement
