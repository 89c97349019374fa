"""Synthetic abdominal CT, defined in patient space so that it can be sampled on any grid."""

import json
from pathlib import Path

import numpy as np

from sgunet_plugin.files import write_text
from sgunet_plugin.imaging.io import write_volume
from sgunet_plugin.imaging.volume import Grid, Volume

NAMES = {1: "liver", 2: "right_kidney", 3: "left_kidney", 4: "spleen"}
# Ellipsoids, painted in this order: label, centre and radii in RAS mm, and Hounsfield units.
_PARTS = (
    (0, (0, 0, 0), (140, 105, 900), -90),  # fat
    (0, (0, 0, 0), (126, 92, 900), 30),  # muscle and bowel
    (0, (0, -62, 0), (15, 15, 900), 600),  # spine
    (1, (52, 18, 24), (54, 50, 38), 100),
    (2, (58, -42, -34), (23, 21, 29), 180),
    (3, (-56, -44, -28), (23, 21, 29), 180),
    (4, (-76, 6, 30), (27, 36, 30), 125),
)


def phantom_grid(shape: tuple[int, ...] = (30, 60, 72), spacing: tuple[float, ...] = (5.5, 4.0, 4.4)) -> Grid:
    """An axial grid, in DICOM's usual voxel order, centred on the phantom."""
    affine = np.eye(4)
    affine[:3, :3] = np.array([[0, 0, -1], [0, -1, 0], [1, 0, 0]]) * spacing
    affine[:3, 3] = -affine[:3, :3] @ (np.array(shape) - 1) / 2
    return Grid(shape, affine)


def make_phantom(seed: int = 0, grid: Grid | None = None, noise_hu: float = 12) -> tuple[Volume, Volume]:
    """A scan and its true mask. The anatomy depends on the seed alone."""
    grid = grid or phantom_grid()
    random = np.random.default_rng(seed)
    index = np.ix_(*(grid.positions(axis).astype(np.float32) for axis in range(3)))
    ras = [sum(step * i for step, i in zip(row, index, strict=False)) + row[3] for row in grid.affine[:3].tolist()]
    scan = np.full(grid.shape, -1000, np.float32)
    mask = np.zeros(grid.shape, np.uint8)
    for label, centre, radii, hounsfield in _PARTS:
        moved = (centre + random.uniform(-7, 7, 3) * bool(label)).tolist()
        scaled = (radii * random.uniform(0.88, 1.12, 3) ** bool(label)).tolist()
        inside = sum(((x - c) / r) ** 2 for x, c, r in zip(ras, moved, scaled, strict=True)) <= 1
        scan[inside] = hounsfield + random.uniform(-8, 8)
        mask[inside] = label
    scan += noise_hu * random.standard_normal(grid.shape, np.float32)
    return Volume(scan.round().astype(np.int16), grid), Volume(mask, grid, names=NAMES)


def write_phantom_dataset(folder: Path, cases: int = 10, test_cases: int = 1, grid: Grid | None = None) -> None:
    """An nnU-Net raw dataset, with unseen cases in `imagesTs` and `labelsTs`."""
    for seed in range(cases + test_cases):
        scan, mask = make_phantom(seed, grid)
        part = "Tr" if seed < cases else "Ts"
        write_volume(scan, folder / f"images{part}" / f"phantom_{seed:02d}_0000.nii.gz")
        write_volume(mask, folder / f"labels{part}" / f"phantom_{seed:02d}.nii.gz")
    description = {
        "channel_names": {"0": "CT"},
        "labels": {"background": 0} | {name: value for value, name in NAMES.items()},
        "numTraining": cases,
        "file_ending": ".nii.gz",
    }
    write_text(folder / "dataset.json", json.dumps(description, indent=2))
