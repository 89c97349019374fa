"""Time cohorts of growing size beside a single run, to show the cost of a scan and that memory stays flat."""

import argparse
import os
import tempfile
from pathlib import Path

from harness import SGUNET, SLICES, make_ct, measure, take_turns

from sgunet_plugin.imaging.io import write_volume


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="a real CT to resample to 512×512; default: a phantom")
    parser.add_argument("--model", default="ct")
    parser.add_argument("--slices", type=int, default=SLICES)
    parser.add_argument("--scans", type=int, nargs="+", default=[10, 50])
    parser.add_argument("--repeats", type=int, default=5, help="of the single run")
    options = parser.parse_args()
    segment = [*SGUNET, "segment", "--model", options.model]
    with tempfile.TemporaryDirectory() as folder:
        scan = Path(folder, "scan.nii.gz")
        write_volume(make_ct(options.source, options.slices), scan)
        single = take_turns({"one": [*segment, scan, "-o", Path(folder, "mask.nii.gz")]}, options.repeats)["one"]
        print("| Run | Seconds | Seconds per scan | ÷ a single run | Peak MB |\n|---|---|---|---|---|")
        print(f"| One scan | {single.seconds:.2f} | {single.seconds:.2f} | 1.00 | {single.peak_mb:.0f} |", flush=True)
        for count in options.scans:
            scans = Path(folder, f"{count} scans")
            scans.mkdir()
            for index in range(count):
                os.link(scan, scans / f"{index}.nii.gz")
            for name in f"{count} scans, with table and page", f"{count} scans, already done":
                run = measure([*segment, scans, "-o", Path(folder, f"{count} masks")])
                each = run.seconds / count
                cells = f"{run.seconds:.2f} | {each:.2f} | {each / single.seconds:.2f} | {run.peak_mb:.0f}"
                print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
