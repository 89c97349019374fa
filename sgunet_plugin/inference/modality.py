"""Whether a scan is CT or MR, by its header or else by its values."""

import numpy as np

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.intensity import ADD_INTERCEPT, lacks_its_intercept, looks_like_hounsfield, sample_values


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
    return values.min() >= 0 and values.max() > 255 and not lacks_its_intercept(values)
