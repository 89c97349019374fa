"""Whether a scan is CT or MR, by its header or else by its values."""

import numpy as np

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.intensity import ADD_INTERCEPT, lacks_its_intercept, looks_like_hounsfield, sample_values

#: Interpolation leaves some MRs slightly below zero.
MAX_UNDERSHOOT = 0.1
MIN_LEVELS, MAX_SATURATED = 64, 0.001
#: This ratio was at most 1.2 in 40 MRs, and at least 2.1 in 19 unclipped CTs.
CT_PEAK = 1.6


def modality_of(scan: Volume) -> str | None:
    """DICOM's Modality, or else `CT` or `MR` if the values are typical of one."""
    if scan.modality:
        return scan.modality
    try:
        values = sample_values(scan)
    except InputError:
        return None
    return "CT" if looks_like_hounsfield(values) else "MR" if _looks_like_mr(values) else None


def default_model(scan: Volume) -> str:
    """`ct` or `mr`. Any other scan is refused."""
    modality = modality_of(scan)
    if modality in ("CT", "MR"):
        return modality.lower()
    if modality:
        kind = modality if modality.isalpha() else "unknown"
        raise InputError(f"its modality is {kind}, not CT or MR; give a model for it with --model")
    values = sample_values(scan)
    found = f"its values, {values.min():g} to {values.max():g}, are not the Hounsfield units of a body"
    if lacks_its_intercept(values):
        raise InputError(f"{found}; {ADD_INTERCEPT}")
    raise InputError(f"{found}, nor like an MR's; give the original CT, not a rescaled one, or for MR use --model mr")


def _looks_like_mr(values: np.ndarray) -> bool:
    """A signal that rises from about zero and tails off, unlike a label map or a CT that was shifted or rescaled."""
    is_signal = -values.min() <= MAX_UNDERSHOOT * values.max()
    is_varied = np.count_nonzero(np.diff(np.sort(values))) >= MIN_LEVELS
    is_windowed = np.mean(values == values.max()) > MAX_SATURATED
    if not is_signal or not is_varied or is_windowed or lacks_its_intercept(values):
        return False
    return not _has_one_tissue(values) and not _has_one_tissue(values[values > values.min()])


def _has_one_tissue(values: np.ndarray) -> bool:
    """On CT, fat and soft tissue are nearly equally far from air."""
    air, top = np.percentile(values, [2, 98])
    edges = air + (np.median(values[values >= (air + top) / 2]) - air) * np.array([0.3, 0.85, 1.15])
    _, darker, tissue, brighter = np.bincount(np.searchsorted(edges, values), minlength=4)
    return bool(tissue > CT_PEAK * (darker + brighter))
