"""The values inside an organ. NaN voxels are left out."""

import numpy as np

from sgunet_plugin.imaging.geometry import slice_voxel_ml
from sgunet_plugin.imaging.resampling import Box
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.reports.regions import eroded, lattice

#: The core is sampled on voxels about this far apart that lie at least this deep.
CORE_STEP_MM, CORE_DEPTH_MM = 3, 5
MIN_CORE_ML = 1
#: A window twice as wide as the densest half of the samples is moved to its own mean this many times.
MEAN_SHIFTS = 4


def summary(scan: Volume, labels: np.ndarray, label: int, box: Box) -> tuple[float, float, float] | None:
    """Mean, median and standard deviation. A thicker slice counts for more."""
    planes = [plane[own == label] for own, plane in zip(labels[box], scan.voxels[box], strict=True)]
    planes = [plane[np.isfinite(plane)] for plane in planes] if scan.voxels.dtype.kind == "f" else planes
    counts, weights = np.array([len(plane) for plane in planes]), slice_voxel_ml(scan.grid)[box[0]]
    if not counts.any():
        return None
    values = np.concatenate(planes, dtype=np.float32)
    if scan.grid.slice_positions is None:
        half = len(values) // 2
        values.partition(half)
        median = (float(values[half]) + float(values[: len(values) - half].max())) / 2
    else:
        order = values.argsort()
        below = weights.repeat(counts)[order].cumsum()
        median = float(values[order[below.searchsorted(below[-1] / 2)]])
    del values
    sums = [(off.sum(), np.einsum("i,i", off, off)) for plane in planes for off in [plane.astype(float) - median]]
    shift, square = (weights @ np.array(sums) / (weights @ counts)).tolist()
    sd = max(square - shift**2, 0) ** 0.5 * abs(scan.slope)
    return float((median + shift) * scan.slope + scan.intercept), float(median * scan.slope + scan.intercept), float(sd)


def core_intensity(scan: Volume, labels: np.ndarray, label: int, box: Box) -> float | None:
    """The mean of the commonest tissue deep in the organ, which leaves out its vessels and lesions."""
    sparse, spacing = lattice(box, scan.grid, CORE_STEP_MM)
    core = np.flatnonzero(eroded(eroded(labels[sparse] == label, spacing, CORE_DEPTH_MM), spacing, 0))
    values = np.ascontiguousarray(scan.values(sparse))
    # Averaging each sample with its six neighbours keeps noise from hiding a lesion.
    steps = np.array(values.strides) // values.itemsize
    samples = np.mean([values.ravel()[core + step] for step in (0, *steps, *-steps)], axis=0)
    samples = np.sort(samples[np.isfinite(samples)])
    if len(samples) * spacing.prod() / 1000 < MIN_CORE_ML:
        return None
    half = len(samples) // 2
    widths = samples[half:] - samples[: len(samples) - half]
    centre, reach = samples[widths.argmin() + half // 2], widths.min()
    for _ in range(MEAN_SHIFTS):
        centre = samples[abs(samples - centre) <= reach].mean(dtype=float)
    return float(centre)
