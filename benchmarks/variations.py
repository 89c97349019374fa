"""Ways in which users' scans differ from the training set, simulated on a whole scan and its true mask.

They share no code with training's augmentation, so that a model cannot pass just by knowing its quirks.
Masks use the shipped models' labels. Arrays are (slice, row, column), with axial slices.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import ndimage

from sgunet_plugin.imaging.volume import Grid, Volume

Pair = tuple[Volume, Volume]
LIVER, RIGHT_KIDNEY, LEFT_KIDNEY, SPLEEN, PANCREAS = range(1, 6)


def _with_values(scan: Volume, values: np.ndarray) -> Volume:
    return Volume(values.astype(np.float32), scan.grid)


def _noise(scan: Volume, millimetres: float = 0) -> np.ndarray:
    noise = np.random.default_rng(0).standard_normal(scan.grid.shape, np.float32)
    noise = ndimage.gaussian_filter(noise, millimetres / scan.grid.spacing)
    return noise / noise.std()


def _typical(scan: Volume, truth: Volume) -> float:
    """100 HU for CT; for MR, the organs' median signal."""
    return 100.0 if scan.values().min() < -100 else float(np.median(scan.values(truth.voxels > 0)))


def noisy(scan: Volume, truth: Volume) -> Pair:
    values = scan.values()
    added = 0.3 * _typical(scan, truth) * _noise(scan) * (values > values.min())
    return _with_values(scan, np.maximum(values + added, values.min())), truth


def sharp_kernel(scan: Volume, truth: Volume) -> Pair:
    values = scan.values()
    sharpened = values + 1.5 * (values - ndimage.gaussian_filter(values, (0, 1, 1)))
    return _with_values(scan, np.maximum(sharpened, values.min())), truth


def _phase(levels: dict[int, float]) -> Callable[[Volume, Volume], Pair]:
    def vary(scan: Volume, truth: Volume) -> Pair:
        values = scan.values()
        smooth = ndimage.gaussian_filter(values, (0, 1, 1))
        bone = ndimage.binary_dilation((smooth > 250) & (truth.voxels == 0))
        change = np.where(bone, 0, -0.8 * np.maximum(smooth - 45, 0))
        for label, level in levels.items():
            if (organ := truth.voxels == label).any():
                change[organ] = np.minimum(level - smooth[organ], 30) * 0.9
        return _with_values(scan, values + ndimage.gaussian_filter(change, (0, 0.6, 0.6))), truth

    return vary


def tumours(scan: Volume, truth: Volume) -> Pair:
    """A third of the liver turns into nodules that enhance half as much."""
    nodules = (_noise(scan, 7) > 0.45) & (truth.voxels == LIVER)
    drop = 0.55 * np.median(scan.values(truth.voxels == LIVER))
    return _with_values(scan, scan.values() - drop * ndimage.gaussian_filter(nodules.astype(np.float32), 0.7)), truth


def _thick(axis: int, millimetres: float) -> Callable[[Volume, Volume], Pair]:
    def vary(scan: Volume, truth: Volume) -> Pair:
        count = max(1, round(millimetres / scan.grid.spacing[axis]))
        kept = tuple(slice(count // 2, None, count) if a == axis else slice(None) for a in range(3))
        values = ndimage.uniform_filter1d(scan.values(), count, axis)[kept]
        grid = Grid(values.shape, scan.grid.affine * [count if a == axis else 1 for a in range(4)])
        return Volume(values, grid), Volume(truth.voxels[kept], grid)

    return vary


def slab(scan: Volume, truth: Volume) -> Pair:
    """Twenty slices around the top of the left kidney, where there is some of every organ."""
    heights = np.flatnonzero((truth.voxels == LEFT_KIDNEY).any(axis=(1, 2)))
    top = heights[-1] if scan.grid.affine[2, 0] > 0 else heights[0]
    kept = slice(max(0, top - 11), max(0, top - 11) + 20)
    grid = replace(scan.grid, shape=truth.voxels[kept].shape)
    return Volume(scan.values(kept), grid), Volume(truth.voxels[kept], grid)


def arms_and_table(scan: Volume, truth: Volume) -> Pair:
    """A wider field of view, with a limb on each side and a table behind."""
    values, margin = scan.values(), round(90 / scan.grid.spacing[2])
    widths = [(0, 0), (margin // 3, margin // 3), (margin, margin)]
    padded = np.pad(values, widths, constant_values=values.min())
    rows, columns = np.indices(padded.shape[1:]) * scan.grid.spacing[1:, None, None]
    typical = _typical(scan, truth)
    for centre in (48, columns.max() - 48):
        radius = np.hypot(rows - rows.max() / 2, columns - centre)
        for limit, level in ((45, -0.9 if values.min() < 0 else 0.6), (37, 0.5), (10, 6 if values.min() < 0 else 0.2)):
            padded[:, radius < limit] = level * typical
    if values.min() < 0:
        padded[:, [2, 3, -4, -3]] = 300
    grid = replace(scan.grid, shape=padded.shape)
    return Volume(padded, grid), Volume(np.pad(truth.voxels, widths), grid)


def shaded(scan: Volume, truth: Volume) -> Pair:
    ramp = np.linspace(0.6, 1.4, scan.grid.shape[1])[:, None] * np.linspace(1.2, 0.8, scan.grid.shape[2])
    return _with_values(scan, scan.values() * ramp), truth


SHARED = {
    "as it is": lambda scan, truth: (scan, truth),
    "noise": noisy,
    "sharp kernel": sharp_kernel,
    "20 slices": slab,
    "arms and table": arms_and_table,
}
VARIATIONS = {
    "CT": SHARED
    | {
        "10 mm slices": _thick(0, 10),
        "unenhanced": _phase({LIVER: 55, RIGHT_KIDNEY: 32, LEFT_KIDNEY: 32, SPLEEN: 45, PANCREAS: 40}),
        "arterial": _phase({LIVER: 70, SPLEEN: 120, PANCREAS: 110, RIGHT_KIDNEY: 130, LEFT_KIDNEY: 130}),
        "liver tumours": tumours,
    },
    "MR": SHARED | {"coronal 6 mm": _thick(1, 6), "coil shading": shaded},
}
