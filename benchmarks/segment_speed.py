"""Time `sgunet segment` as a whole process, beside the read-and-write floor and nnU-Net's predictor."""

import argparse
import sys
import tempfile
from pathlib import Path

from harness import FLOOR, SGUNET, SLICES, make_ct, take_turns

from sgunet_plugin.imaging.io import write_volume

PEERS = {"nnunet": "cpu", "openvino": "openvino"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="a real CT to resample to 512×512; default: a phantom")
    parser.add_argument("--model", default="ct")
    parser.add_argument("--slices", type=int, nargs="+", default=[SLICES])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["nnunet"], help="run only at 220 slices")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print("| Slices | Process | Seconds | Peak MB | Time ÷ ours |\n|---|---|---|---|---|")
    for slices in options.slices:
        with tempfile.TemporaryDirectory() as folder:
            scan, mask = Path(folder, "scan.nii.gz"), Path(folder, "mask.nii.gz")
            write_volume(make_ct(options.source, slices), scan)
            commands = {
                "sgunet segment": [*SGUNET, "segment", scan, "-o", mask, "--model", options.model],
                "floor": [*FLOOR, scan, mask],
            }
            for peer in options.peers if slices == SLICES else ():
                script = Path(__file__).parent / "peers" / "nnunet_predictor.py"
                commands[peer] = [sys.executable, script, scan, mask, PEERS[peer]]
            results = take_turns(commands, options.repeats)
        for name, result in results.items():
            ratio = result.seconds / results["sgunet segment"].seconds
            print(f"| {slices} | {name} | {result.seconds:.2f} | {result.peak_mb:.0f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
