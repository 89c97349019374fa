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
LIVER, RIGHT_KIDNEY, LEFT_KIDNEY, SPLEEN, PANCREAS = ORGANS = range(1, 6)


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


def _slices(scan: Volume, truth: Volume, kept: slice | np.ndarray) -> Pair:
    grid = replace(scan.grid, shape=truth.voxels[kept].shape)
    return Volume(scan.values(kept), grid), Volume(truth.voxels[kept], grid)


def _heights(truth: Volume, *labels: int) -> np.ndarray:
    """The slices that hold any of `labels`. In these datasets they run from foot to head."""
    assert truth.grid.affine[2, 0] > 0
    return np.flatnonzero(np.isin(truth.voxels, labels).any(axis=(1, 2)))


def slab(scan: Volume, truth: Volume) -> Pair:
    """Twenty slices, from a little below the top of the lower kidney, where every organ has more than a sliver."""
    start = max(0, min(_heights(truth, kidney)[-1] for kidney in (LEFT_KIDNEY, RIGHT_KIDNEY)) - 11)
    return _slices(scan, truth, slice(start, start + 20))


def _beyond(truth: Volume, millimetres: float, above: bool) -> np.ndarray:
    """The slices beyond every organ, there and back until they span `millimetres`."""
    heights, count = _heights(truth, *ORGANS), round(millimetres / truth.grid.spacing[0])
    own = np.arange(heights[-1] + 1, len(truth.voxels)) if above else np.arange(heights[0])[::-1]
    return np.pad(own, (0, count), "reflect")[:count] if len(own) else own


def chest(scan: Volume, truth: Volume) -> Pair:
    """The top 60 mm of the organs, under 200 mm of the heart and lungs above them."""
    top = _heights(truth, *ORGANS)[-1]
    domes = np.arange(top - round(60 / scan.grid.spacing[0]), top + 1)
    return _slices(scan, truth, np.r_[domes, _beyond(truth, 200, above=True)])


def upper_chest(scan: Volume, truth: Volume) -> Pair:
    """Heart and lungs alone, clear of the organs' blurred edge."""
    above = _beyond(truth, 150, above=True)
    return _slices(scan, truth, np.maximum(above, min(above.min() + 2, above.max())))


def head_or_neck(grid: Grid, neck: bool = False) -> Volume:
    """An ellipsoid of brain in a skull, or a cylinder of muscle around a spine, a windpipe and vessels."""
    centred = (np.indices(grid.shape).T - np.array(grid.shape) / 2) * grid.spacing
    radius = np.linalg.norm(centred / ((1e9, 65, 60) if neck else (85, 95, 75)), axis=-1).T
    values = np.select([radius < 0.88, radius < 0.96, radius < 1.02], [55, -90, 0] if neck else [35, 1000, 0], -1000)
    parts = [((12, 0), 16, 600), ((-30, 0), 11, -1000), ((-12, 30), 8, 180), ((-12, -30), 8, 180)]
    for centre, size, level in parts if neck else ():
        inside = np.linalg.norm(centred[..., 1:] - centre, axis=-1) < size
        values[inside.T] = level
    return Volume(values + np.random.default_rng(0).normal(0, 6, grid.shape), grid)


def head_to_toe(scan: Volume, truth: Volume) -> Pair:
    """The slices below and above the organs drawn out to 800 and 300 mm; then a neck and a head."""
    heights = _heights(truth, *ORGANS)
    kept = np.r_[_beyond(truth, 800, False)[::-1], heights[0] : heights[-1] + 1, _beyond(truth, 300, True)]
    scan, truth = _slices(scan, truth, kept)
    neck, head = (replace(scan.grid, shape=(round(n / scan.grid.spacing[0]), *scan.grid.shape[1:])) for n in (80, 170))
    values = np.concatenate([scan.voxels, head_or_neck(neck, neck=True).values(), head_or_neck(head).values()])
    grid = replace(scan.grid, shape=values.shape)
    labels = np.pad(truth.voxels, [(0, len(values) - len(kept)), (0, 0), (0, 0)])
    return Volume(values.clip(scan.voxels.min()), grid), Volume(labels, grid)


def thin_slices(scan: Volume, truth: Volume) -> Pair:
    """About 0.5 mm apart, around the organs, with the noise that so thin a slice has."""
    heights = _heights(truth, *ORGANS)
    scan, truth = _slices(scan, truth, slice(max(0, heights[0] - 4), heights[-1] + 5))
    count = round(scan.grid.spacing[0] / 0.5)
    values = ndimage.uniform_filter1d(scan.voxels.repeat(count, 0), count, 0)
    grid = Grid(values.shape, scan.grid.affine / [count, 1, 1, 1])
    return noisy(Volume(values, grid), Volume(truth.voxels.repeat(count, 0), grid))


def without(label: int) -> Callable[[Volume, Volume], Pair]:
    """An organ painted over with fat: the median of what lies around the kidneys."""

    def vary(scan: Volume, truth: Volume) -> Pair:
        def around(mask: np.ndarray, voxels: int) -> np.ndarray:
            return ndimage.binary_dilation(mask, np.ones((1, 3, 3)), voxels) & (mask | (truth.voxels == 0))

        values, kidneys = scan.values(), np.isin(truth.voxels, (LEFT_KIDNEY, RIGHT_KIDNEY))
        fat = -90 if values.min() < -100 else np.median(values[around(kidneys, 5) & ~around(kidneys, 2)])
        bed = around(truth.voxels == label, 3)
        values[bed] = fat * (1 + 0.08 * _noise(scan)[bed])
        return _with_values(scan, values), Volume(np.where(bed, 0, truth.voxels), truth.grid)

    return vary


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
    "noise": noisy,
    "sharp kernel": sharp_kernel,
    "20 slices": slab,
    "arms and table": arms_and_table,
}
VARIATIONS = {
    "CT": SHARED
    | {
        "10 mm slices": _thick(0, 10),
        "0.5 mm slices": thin_slices,
        "chest": chest,
        "head to toe": head_to_toe,
        "unenhanced": _phase({LIVER: 55, RIGHT_KIDNEY: 32, LEFT_KIDNEY: 32, SPLEEN: 45, PANCREAS: 40}),
        "arterial": _phase({LIVER: 70, SPLEEN: 120, PANCREAS: 110, RIGHT_KIDNEY: 130, LEFT_KIDNEY: 130}),
        "liver tumours": tumours,
    },
    "MR": SHARED | {"coronal 6 mm": _thick(1, 6), "coil shading": shaded},
}
#: Scans, and the labels that they must not get.
REMOVALS = {
    "right kidney removed": (without(RIGHT_KIDNEY), [RIGHT_KIDNEY]),
    "left kidney removed": (without(LEFT_KIDNEY), [LEFT_KIDNEY]),
    "spleen removed": (without(SPLEEN), [SPLEEN]),
}
ABSENCES = {"CT": REMOVALS | {"heart and lungs": (upper_chest, list(ORGANS))}, "MR": REMOVALS}
