"""What the benchmarks share: a clinical-size CT, the floor, and timing whole processes."""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.imaging.io import read_volume
from sgunet_plugin.imaging.volume import Grid, Volume
from sgunet_plugin.inference.placement import match_axes

SIDE, SLICES = 512, 220
SPACING = (1.5, 0.75, 0.75)
NOISE_HU = 15
PEAK_UNIT = 1 if sys.platform == "darwin" else 1024
SCRIPTS = Path(sysconfig.get_path("scripts"))
SGUNET = [sys.executable, "-m", "sgunet_plugin"]
#: Followed by a scan and a mask's path: read the one and write the other, compressed, with SimpleITK.
FLOOR = [
    sys.executable,
    "-c",
    """
import sys, SimpleITK as sitk
scan = sitk.ReadImage(sys.argv[1])
mask = sitk.Image(scan.GetSize(), sitk.sitkUInt8)
mask.CopyInformation(scan)
sitk.WriteImage(mask, sys.argv[2], True)
""",
]
# A child starts with its parent's peak memory, so a small process stands between the benchmark and the command.
_TIMER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[2:], check=True)
seconds = time.perf_counter() - start
print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=open(sys.argv[1], "w"))
"""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mb: float
    process_seconds: float


def make_ct(source: Path | None = None, slices: int = SLICES) -> Volume:
    """512×512×`slices`, with noise: `source` resampled, or a phantom. Beyond 220 slices, the body repeats."""
    grid = phantom_grid((min(slices, SLICES), SIDE, SIDE), SPACING)
    clean = _resampled(read_volume(source), grid) if source else make_phantom(grid=grid, noise_hu=0)[0].voxels
    random = np.random.default_rng(0)
    voxels = np.empty((slices, SIDE, SIDE), np.int16)
    for index in range(slices):
        voxels[index] = clean[index % len(clean)] + NOISE_HU * random.standard_normal((SIDE, SIDE), np.float32)
    return Volume(voxels, replace(grid, shape=voxels.shape))


def _resampled(scan: Volume, grid: Grid) -> np.ndarray:
    from scipy.ndimage import affine_transform

    order, flipped = match_axes(scan.grid, "SPL")
    values = np.flip(scan.values().transpose(order), np.flatnonzero(flipped))
    scale = grid.spacing / scan.grid.spacing[order]
    offset = (np.array(values.shape) - 1 - scale * (np.array(grid.shape) - 1)) / 2
    return affine_transform(values, np.diag(scale), offset, grid.shape, order=1, cval=-1000)


def measure(command: Sequence[object]) -> Measurement:
    """One run's peak resident memory, and its wall time, unless it prints `seconds=` for a part of itself."""
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
    with tempfile.NamedTemporaryFile("r") as report:
        timed = [sys.executable, "-S", "-c", _TIMER, report.name, *map(str, command)]
        result = subprocess.run(timed, capture_output=True, text=True, env=environment)
        if result.returncode:
            raise SystemExit(result.stderr)
        seconds, peak = map(float, report.read().split())
    part = re.search("^seconds=(.*)", result.stdout, re.MULTILINE)
    return Measurement(float(part[1]) if part else seconds, peak * PEAK_UNIT / 1e6, seconds)


def median(runs: Sequence[Measurement]) -> Measurement:
    """The median time, and the highest peak."""
    middle = sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
    return replace(middle, peak_mb=max(run.peak_mb for run in runs))
