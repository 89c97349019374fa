"""Time `sgunet segment` on real scans at their own size, beside the floor and, with --nnunet, nnU-Net's predictor.

A scan is a NIfTI file, or a folder that holds one DICOM series, which is written as a SEG.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from accuracy import header, row
from harness import FLOOR, SGUNET, measure, median

from sgunet_plugin.imaging.volume import by
from sgunet_plugin.inference.scans import find_scan

PEERS = Path(__file__).parent / "peers"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path, nargs="+", metavar="SCAN")
    parser.add_argument("--model")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--nnunet", action="store_true", help="run it once on each NIfTI, which can take minutes")
    options = parser.parse_args()
    header("Scan", "Voxels", "Slices, mm", "Seconds", "Peak MB", "Floor, s", "÷ floor", "nnU-Net, s", "Times faster")
    with tempfile.TemporaryDirectory() as folder:
        mask, seg, empty = (Path(folder, name) for name in ("mask.nii.gz", "seg.dcm", "empty.nii.gz"))
        for scan in options.scans:
            ours = [*SGUNET, "segment", scan, "-o", seg if scan.is_dir() else mask]
            ours += ["--model", options.model] if options.model else []
            floor = [*([sys.executable, PEERS / "simpleitk_series.py"] if scan.is_dir() else FLOOR), scan, empty]
            turns = []
            for _ in range(1 + options.repeats):  # the first warms the caches
                turns.append([measure(ours), measure(floor)])
                for output in (mask, seg):
                    output.unlink(missing_ok=True)
            own, least = map(median, zip(*turns[1:], strict=True))
            peer = ["", ""]
            if options.nnunet and not scan.is_dir():
                seconds = measure([sys.executable, PEERS / "nnunet_predictor.py", scan, empty]).seconds
                peer = [f"{seconds:.0f}", f"{seconds / own.seconds:.0f}"]
            grid = find_scan(scan).read_first().grid
            sizes = by(grid.shape[::-1]), f"{grid.spacing[0]:.2g}"
            times = f"{own.seconds:.2f}", f"{own.peak_mb:.0f}", f"{least.seconds:.2f}"
            row(scan.name.partition(".")[0], *sizes, *times, f"{own.seconds / least.seconds:.2f}", *peer)


if __name__ == "__main__":
    main()
