"""Write a scan as a DICOM CT series, to time `sgunet segment` on.

python benchmarks/dicom_series.py FOLDER [--scan SCAN.nii.gz] [--slices 220] [--size 512]
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.imaging.io import read_volume
from sgunet_plugin.imaging.volume import Volume

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from dicom_files import write_series

PHANTOM_EXTENT_MM = (220, 360, 360)


def write_ct_series(scan: Volume, folder: Path) -> list[Path]:
    if scan.voxels.dtype not in (np.int16, np.uint16):
        scan = replace(scan, voxels=scan.values().round().astype(np.int16), slope=1.0, intercept=0.0)
    return write_series(scan, folder, Modality="CT")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scan", type=Path, help="the volume to convert; without it, a phantom is made")
    parser.add_argument("--slices", type=int, default=220, help="of the phantom")
    parser.add_argument("--size", type=int, default=512, help="the phantom's rows and columns")
    options = parser.parse_args()
    shape = (options.slices, options.size, options.size)
    grid = phantom_grid(shape, tuple(np.divide(PHANTOM_EXTENT_MM, shape)))
    write_ct_series(read_volume(options.scan) if options.scan else make_phantom(grid=grid)[0], options.folder)


if __name__ == "__main__":
    main()
