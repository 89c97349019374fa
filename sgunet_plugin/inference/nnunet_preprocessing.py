"""nnU-Net's preprocessing without nnU-Net: crop to what is not zero, normalise, resample."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.resampling import Box, bounding_box, slabs
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.intensity import checked_window
from sgunet_plugin.inference.nnunet_placement import NnunetPlacement
from sgunet_plugin.inference.placement import Placement
from sgunet_plugin.inference.spec import ModelSpec, NnunetRecipe, Normalisation

SMALLEST_SPREAD = 1e-8


class NnunetPreprocessing:
    zero_is_air = False

    def __init__(self, spec: ModelSpec, recipe: NnunetRecipe, most_voxels: int) -> None:
        self.spec, self.recipe, self.most_voxels = spec, recipe, most_voxels
        self.labels_overlap = recipe.regions

    def to_model(self, scans: Sequence[Volume], threads: int, focus: object) -> tuple[list[np.ndarray], Placement]:
        spec, rules = self.spec, self.recipe.normalisations
        windows = [checked_window(scan, own, spec.modality) for scan, own in zip(scans, spec.channels, strict=True)]
        nonzero = _nonzero(scans)
        box = bounding_box(nonzero)
        placement = NnunetPlacement(scans[0].grid, box, spec.orientation, spec.spacing, self.recipe.keep_slices)
        if math.prod(placement.shape) > self.most_voxels:
            raise InputError(f"at the model's spacing it is over the limit of {self.most_voxels:,} voxels; crop it")
        body = None
        if any(rule.scheme == "masked_zscore" for rule in rules):
            from scipy.ndimage import binary_fill_holes  # slow to import, and few models need it

            body = binary_fill_holes(nonzero[box])
        del nonzero
        return [
            placement.to_model(partial(_normalised, scan, rule, window, body, box[1:]), 0, threads)
            for scan, rule, window in zip(scans, rules, windows, strict=True)
        ], placement


def _nonzero(scans: Sequence[Volume]) -> np.ndarray:
    nonzero = np.zeros(scans[0].grid.shape, bool)
    for slab in slabs(len(nonzero), nonzero[0].size):
        for scan in scans:
            nonzero[slab] |= np.abs(scan.values(slab)) > 0  # NaN counts as zero, as in nnU-Net's default reader
    return nonzero


def _normalised(
    scan: Volume, rule: Normalisation, window: tuple[float, float], body: np.ndarray | None, plane: Box, slices: slice
) -> np.ndarray:
    values = scan.values((slices, *plane))
    if rule.scheme == "ct":
        np.fmin(np.fmax(values, window[0], out=values), window[1], out=values)  # NaN becomes air
    else:
        np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    inside = body if rule.scheme == "masked_zscore" and body is not None else True
    centre, spread = rule.mean, rule.std
    if rule.scheme == "rescale":
        centre, spread = values.min(), np.ptp(values)
    elif rule.scheme in ("zscore", "masked_zscore"):
        # Values outside the body are zero, so they change only the count.
        count = values.size if inside is True else np.count_nonzero(inside)
        centre = float(values.sum(dtype=np.float64) / count)
        spread = math.sqrt(max(0, np.einsum("ijk,ijk->", values, values, dtype=np.float64) / count - centre**2))
    np.subtract(values, centre, out=values, where=inside)
    values /= max(spread, SMALLEST_SPREAD)
    return values
