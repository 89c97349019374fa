"""Time DICOM to SEG beside SimpleITK's read and write, and show that reading stays linear in the number of files."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from dicom_series import write_ct_series
from harness import SGUNET, SLICES, make_ct, take_turns

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.imaging.dicom.read import read_series
from sgunet_plugin.imaging.dicom.series import find_series

#: Followed by a folder and a mask's path.
SERIES_FLOOR = [
    sys.executable,
    "-c",
    """
import sys, SimpleITK as sitk
scan = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(sys.argv[1]))
mask = sitk.Image(scan.GetSize(), sitk.sitkUInt8)
mask.CopyInformation(scan)
sitk.WriteImage(mask, sys.argv[2], True)
""",
]
#: Small slices, so that the cost of each file is not hidden by that of its pixels.
SMALL_SIDE = 64


def time_whole_runs(folder: Path, source: Path | None, model: str, slices: int, repeats: int) -> None:
    series = folder / "series"
    write_ct_series(make_ct(source, slices), series)
    ours = [*SGUNET, "segment", series, "--model", model, "-o"]
    commands = {
        "SimpleITK: read, write a mask": [*SERIES_FLOOR, series, folder / "floor.nii.gz"],
        "DICOM to SEG": [*ours, folder / "seg.dcm"],
        "DICOM to RTSTRUCT": [*ours, folder / "rtstruct.dcm", "--format", "rtstruct"],
        "DICOM to NIfTI": [*ours, folder / "mask.nii.gz"],
    }
    results = list(take_turns(commands, repeats).values())
    print(f"| 512×512×{slices} | Seconds | Peak MB |\n|---|---|---|")
    for name, result in zip(commands, results, strict=True):
        print(f"| {name} | {result.seconds:.2f} | {result.peak_mb:.0f} |")
    print(f"\nThe target for SEG, twice SimpleITK plus one second, is {2 * results[0].seconds + 1:.2f} s.\n")


def time_reading(folder: Path, counts: list[int]) -> None:
    print(f"| Files of {SMALL_SIDE}×{SMALL_SIDE} | Seconds to find and read | ms per file |\n|---|---|---|")
    for count in counts:
        grid = phantom_grid((count, SMALL_SIDE, SMALL_SIDE), (0.5, 5, 5))
        write_ct_series(make_phantom(grid=grid)[0], folder / str(count))
        start = time.perf_counter()
        read_series(find_series(folder / str(count))[0])
        seconds = time.perf_counter() - start
        print(f"| {count} | {seconds:.2f} | {1000 * seconds / count:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="a real CT to resample to 512×512; default: a phantom")
    parser.add_argument("--model", default="ct")
    parser.add_argument("--slices", type=int, default=SLICES)
    parser.add_argument("--files", type=int, nargs="*", default=[300, 1000, 3000])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        time_whole_runs(Path(folder), options.source, options.model, options.slices, options.repeats)
        time_reading(Path(folder), options.files)


if __name__ == "__main__":
    main()
