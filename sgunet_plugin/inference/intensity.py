"""Which values a model can read, and the window that maps them to 0–1."""

from functools import partial

import numpy as np

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.spec import Channel

SAMPLES_PER_AXIS = 24
#: Below this lies padding, not air.
LOWEST_AIR_HU = -1500
#: Any CT of a body has soft tissue, and air or fat, even after clipping to a soft-tissue window.
AIR_HU, AIR_OR_FAT_HU, MIN_SHARE = -800, -25, 0.01
LOWEST_FAT_HU, FAT_HU, FAT_SPREAD_HU = -200, -105, 45
#: Air and lung lie in this range. In a true CT, few other voxels are darker than fat.
AIR_RANGE_HU, MAX_STRAY_SHARE = (-1200, -700), 0.2
#: Most of any body is fat and soft tissue, however much bone or contrast it has.
HIGHEST_TYPICAL_HU = 250
#: Soft tissue lands here if the rescale intercept of -1024 was left out. Real bone is never so common.
SHIFTED_TISSUE_HU, MAX_SHIFTED_SHARE = (850, 1200), 0.05
SHIFTED_GAP = (400, 800)
SOFT_TISSUE_HU = (-25, 300)
ADD_INTERCEPT = "if it is a CT stored without its intercept, subtract 1024"


def sample_values(scan: Volume) -> np.ndarray:
    """Finite values on a lattice that is the same for every voxel order. A blank scan is refused."""
    indices = []
    for length in scan.grid.shape:
        half = np.arange(0, (length + 1) // 2, max(1, length // (2 * SAMPLES_PER_AXIS)))
        indices.append(sorted({*half, *(length - 1 - half)}))  # np.union1d would stop to import numpy.ma
    values = scan.values(np.ix_(*indices)).ravel()
    values = values[np.isfinite(values)]
    if not len(values) or values.min() == values.max():
        raise InputError("it is blank: every voxel has the same value or none; export the scan again")
    return values


def looks_like_hounsfield(values: np.ndarray) -> bool:
    if _has_misplaced_air(values) or _is_standardised(values):
        return False
    values = values[values > LOWEST_AIR_HU]
    share = partial(_share, values)
    tissue, shifted = share(*SOFT_TISSUE_HU), share(*SHIFTED_TISSUE_HU)
    if min(tissue, share(LOWEST_AIR_HU, AIR_OR_FAT_HU)) < MIN_SHARE:
        return False
    # Without the intercept, noisy air can pass for both fat and soft tissue, but real air is missing.
    if share(LOWEST_AIR_HU, AIR_HU) < MIN_SHARE and shifted > MAX_SHIFTED_SHARE:
        return False
    body = values[values > max(values.min(), LOWEST_FAT_HU)]
    return 2 * int(np.count_nonzero(body <= HIGHEST_TYPICAL_HU)) > len(body)


def _has_misplaced_air(values: np.ndarray) -> bool:
    """A scale moves air's peak, noise and all. Clipping or padding leaves only a pile of one value."""
    values = values.round()
    levels, counts = np.unique(values, return_counts=True)
    noisy = np.where(np.isin(values, [levels[0], levels[counts.argmax()]]), np.nan, values)
    stray = max(_share(noisy, -np.inf, AIR_RANGE_HU[0]), _share(noisy, AIR_RANGE_HU[1], LOWEST_FAT_HU))
    return stray > max(MAX_STRAY_SHARE, _share(values, *AIR_RANGE_HU))


def _is_standardised(values: np.ndarray) -> bool:
    """Z-scores average 0. So may a true CT that was cropped to the body or clipped, which its darkest voxels show."""
    floor, darkest = np.percentile(values, [0, 10])
    if abs(values.mean()) > 0.1 * values.std() or floor < AIR_HU:
        return False
    if darkest - floor > FAT_SPREAD_HU and _share(values, floor, floor) < MIN_SHARE / 10:
        return bool(darkest < FAT_HU - FAT_SPREAD_HU)
    if abs(floor - round(floor)) > 0.001:
        return True
    # Only a window, or z-scores that were rounded, start at a whole number. In doubt, it is a window.
    is_window = round(floor) % 5 == 0 or floor > -60 or _share(values, values.max(), np.inf) > MIN_SHARE / 10
    return not is_window and bool(abs(values.std() - 100) < 4)


def _share(values: np.ndarray, low: float, high: float) -> float:
    return np.count_nonzero((values >= low) & (values <= high)) / max(1, len(values))


def lacks_its_intercept(values: np.ndarray) -> bool:
    """Air near 0, fat and soft tissue near 1000, and little between: a CT's stored values, and no MR's."""
    low, high = SHIFTED_TISSUE_HU
    counts = np.histogram(values, [-np.inf, *SHIFTED_GAP, low, high, np.inf])[0] / len(values)
    air, gap, _, tissue, bone = counts
    return air > MIN_SHARE and tissue > max(MAX_SHIFTED_SHARE, 3 * bone, 8 * gap)


def checked_window(scan: Volume, channel: Channel, modality: str) -> tuple[float, float]:
    """The scan's values that become 0 and 1, unless it is a scan that this channel's model would misread."""
    values = sample_values(scan)
    found = f"{values.min():g} to {values.max():g}"
    if scan.modality and modality in ("CT", "MR") and scan.modality != modality:
        raise InputError(f"it is {scan.modality}, but the model is for {modality}; leave out --model, or give another")
    if channel.rule == "hounsfield" and not looks_like_hounsfield(values):
        if np.mean((values > LOWEST_AIR_HU) & (values < AIR_HU)) > 1 - 2 * MIN_SHARE:
            raise InputError("nearly all of it is air; give a scan of the body, or crop this one to it")
        original = "give the original CT, not a rescaled one" + ("" if scan.modality else ", or for MR use --model mr")
        remedy = ADD_INTERCEPT if lacks_its_intercept(values) else original
        raise InputError(f"its values, {found}, are not the Hounsfield units of a body; {remedy}")
    if channel.rule != "percentile":
        return channel.window
    # The lowest value is padding or masked background, whose amount says nothing about the tissue.
    signal = values[values > values.min()]
    may_be_ct = modality == "MR" and scan.modality != "MR"
    if may_be_ct and looks_like_hounsfield(values) and np.percentile(signal, 2) < AIR_OR_FAT_HU * 2:
        raise InputError(f"its values, {found}, look like a CT's, but the model is for MR; leave out --model")
    if may_be_ct and lacks_its_intercept(values):
        raise InputError(f"its values, {found}, look like a CT's, but the model is for MR; {ADD_INTERCEPT}")
    low, high = np.percentile(signal, channel.window)
    return float(low if low < high else values.min()), float(high)


def clipped_floor(scan: Volume, channel: Channel) -> float | None:
    """The lowest value of a CT that was clipped above fat, where air and fat would pass for tissue."""
    if channel.rule != "hounsfield":
        return None
    values = sample_values(scan)
    piled_up = np.mean(values == values.min()) >= MIN_SHARE
    return float(values.min()) if piled_up and values.min() > max(FAT_HU, channel.window[0]) else None


def clipped(scan: Volume, slab: slice, window: tuple[float, float], floor: float | None = None) -> np.ndarray:
    """Clipping before resampling turns padding and NaN into air, and keeps them from smearing."""
    values = scan.values(slab)
    if floor is not None:
        values[values <= floor] = FAT_HU
    if scan.voxels.dtype.kind == "f":
        np.copyto(values, window[0], where=np.isnan(values))
    return values.clip(*np.array(window, np.float32), out=values)
