"""Time every interface beside its peer, on a small input and on ten times that, and draw the result.

Run it again to resume. To time a row afresh, delete its files in WORK/*/results.
"""

import argparse
import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from harness import FLOOR, SCRIPTS, SGUNET, Measurement, measure, median
from interface_inputs import Inputs
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from sgunet_plugin.files import write_text

HERE = Path(__file__).parent
PYTHON = sys.executable
DEPLOY_PYTHON = os.environ.get("SGUNET_DEPLOY_PYTHON", HERE.parent / ".venv-deploy" / "bin" / "python")
SCALES = (1, 10)
#: A command that takes less is warmed up and repeated.
QUICK_SECONDS, REPEATS = 4, 5
MARKER = "<!-- benchmarks/interfaces.py -->"

Command = Callable[[Inputs], list[object]]
Results = dict[str, dict[str, list[Measurement]]]


def rows(out: Path, device: str, openvino: bool) -> dict[str, dict[str, Command]]:
    """For each job, what does it. The peer comes last."""
    mask = out / "mask.nii.gz"
    api = "import sys, sgunet_plugin; sgunet_plugin.segment(sys.argv[1], output=sys.argv[2], device=sys.argv[3])"
    bundle = [PYTHON, "-m", "monai.bundle", "run", "--config_file", HERE.parent / "bundle/configs/inference.json"]

    def peer(name: str, python: object = PYTHON) -> list[object]:
        return [python, HERE / "peers" / f"{name}.py"]

    def step(name: str) -> Command:
        return lambda x: [PYTHON, HERE / "training_step.py", name, x.planned, device, *x.patch]

    def predict(trainer: str) -> Command:
        options = ["-d", 1, "-c", "3d_fullres", "-f", "all", "-tr", trainer, "-device", device, "--disable_tta"]
        return lambda x: [SCRIPTS / "nnUNetv2_predict", "-i", x.scan.parent, "-o", out, *options, "-npp", 0, "-nps", 0]

    def from_dicom(name: str, *options: str) -> Command:
        return lambda x: [*SGUNET, "segment", x.study, "-o", out / name, *options, "--device", device]

    def predictor(runtime: str) -> Command:
        return lambda x: [*peer("nnunet_predictor"), x.scan, mask, runtime]

    trainers = ("SGUNetTrainerFast", "SGUNetTrainer", "nnUNetTrainer")
    return {
        "A scan": {
            "`sgunet segment`": lambda x: [*SGUNET, "segment", x.scan, "-o", mask, "--device", device],
            "`sgunet_plugin.segment`": lambda x: [PYTHON, "-c", api, x.scan, mask, device],
            "The floor": lambda x: [*FLOOR, x.scan, mask],
            **({"nnU-Net's network on OpenVINO": predictor("openvino")} if openvino else {}),
            "nnU-Net's predictor": predictor(device),
        },
        "DICOM": {
            "To SEG": from_dicom("seg.dcm"),
            "To RTSTRUCT": from_dicom("rtstruct.dcm", "--format", "rtstruct"),
            "To NIfTI": from_dicom(mask.name),
            "SimpleITK, no network": lambda x: [*peer("simpleitk_series"), x.study, mask],
        },
        "A cohort": {
            "`sgunet segment`": lambda x: [*SGUNET, "segment", x.cohort, "-o", out, "--device", device],
            "The same, already done": lambda x: [*SGUNET, "segment", x.cohort, "-o", x.finished],
            "nnU-Net's predictor": lambda x: [*peer("nnunet_predictor"), x.cohort, out, device],
        },
        "MONAI inference": {
            "The bundle": lambda x: [*bundle, "--dataset_dir", x.scan, "--output_dir", out, "--device", device],
            "SegResNet": lambda x: [*peer("monai_inference"), x.scan, out, device],
        },
        "Deploy": {
            "The app": lambda x: [DEPLOY_PYTHON, "-m", "sgunet_plugin.deploy", "-i", x.study, "-o", out],
            "The SDK's operators, no network": lambda x: [*peer("deploy_operators", DEPLOY_PYTHON), x.study, out],
        },
        "Evaluation": {
            "`sgunet evaluate`": lambda x: [*SGUNET, "evaluate", *x.masks],
            "MONAI's metrics": lambda x: [*peer("monai_metrics"), *x.masks],
        },
        "Import": {
            "`sgunet import`": lambda x: [*SGUNET, "import", "chaos-ct", x.download, out / "set", "--test-cases", 0],
            "SimpleITK, no checks": lambda x: [*peer("simpleitk_import"), x.download, out / "set"],
        },
        "A bundle step": {"`fast`": step("fast"), "DynUNet": step("dynunet")},
        "An nnU-Net step": {f"`{trainer}`": step(trainer) for trainer in trainers},
        "`nnUNetv2_predict`": {f"`{trainer}`": predict(trainer) for trainer in trainers},  # needs the row above
    }


def timed(command: Command, inputs: Inputs, out: Path, record: Path) -> Measurement:
    def once() -> Measurement:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir(parents=True)
        return measure(command(inputs))

    if not record.exists():
        result = once()
        if result.process_seconds < QUICK_SECONDS:
            result = median([once() for _ in range(REPEATS)])
        write_text(record, json.dumps(asdict(result)))
        print(record.stem, result, file=sys.stderr, flush=True)
    return Measurement(**json.loads(record.read_text()))


def table(results: Results) -> str:
    lines = ["| Job | With | Small: s | MB | Large: s | MB | Growth in time | Times faster than the last, large |"]
    lines.append("|---" * 8 + "|")
    for job, ways in results.items():
        *_, peer = ways.values()
        for index, (way, (small, large)) in enumerate(ways.items()):
            cells = [f"{run.seconds:.3g} | {run.peak_mb:,.0f}" for run in (small, large)]
            cells += [f"{large.seconds / small.seconds:.1f}×", f"{peer[1].seconds / large.seconds:.1f}"]
            lines.append(f"| {'' if index else job} | {way} | {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(results: Results, path: Path) -> None:
    bars = [(job, way, runs) for job, ways in results.items() for way, runs in ways.items()]
    colours = ["0.6" if way in ("The floor", [*results[job]][-1]) else "C0" for job, way, _ in bars]
    figure = Figure(figsize=(10, 1 + 0.27 * len(bars)), layout="constrained")
    for axes, (field, title) in zip(
        figure.subplots(1, 2, sharey=True), {"seconds": "Seconds", "peak_mb": "Peak MB"}.items(), strict=True
    ):
        small, large = ([getattr(runs[size], field) for *_, runs in bars] for size in (0, 1))
        axes.hlines(range(len(bars)), small, large, colours)
        axes.scatter(small, range(len(bars)), facecolors="white", edgecolors=colours, zorder=2)
        axes.scatter(large, range(len(bars)), c=colours)
        axes.set(xscale="log", xlabel=title, ylim=(len(bars), -1))
        axes.set_yticks(range(len(bars)), [f"{job}: {way}".replace("`", "") for job, way, _ in bars])
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_locator=NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(axis="x", alpha=0.3)
    figure.suptitle("From the small input (hollow) to the large. Ours in blue, peers in grey")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for the inputs and results")
    parser.add_argument("--source", type=Path, help="a real CT to resample to 512×512; default: a phantom")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", default="", metavar="PATTERN", help="to find in 'JOB: WITH', such as 'scan|step'")
    parser.add_argument("--slices", type=int, default=40, help="of the small scan")
    parser.add_argument("--scans", type=int, default=2, help="in the small cohort")
    parser.add_argument("--openvino", action="store_true", help="add that peer, after pip install openvino")
    parser.add_argument("--docs", type=Path, help="the folder in which to update benchmarks.md and interfaces.png")
    options = parser.parse_args()
    work, results = options.work.absolute() / f"{options.slices}_slices_{options.scans}_scans", {}
    inputs = [Inputs(work, options.source, scale, options.slices, options.scans) for scale in SCALES]
    os.environ |= {f"nnUNet_{name}": str(work / name) for name in ("raw", "preprocessed", "results")}
    for job, ways in rows(work / "out", options.device, options.openvino).items():
        for way, command in ways.items():
            if not re.search(options.only, f"{job}: {way}"):
                continue
            name = re.sub(r"\W+", "_", f"{options.device} {job} {way}")
            results.setdefault(job, {})[way] = [
                timed(command, one, work / "out", work / "results" / f"{name}_{one.scale}.json") for one in inputs
            ]
    print(table(results))
    draw(results, (options.docs or work) / "interfaces.png")
    if options.docs:
        before, _, after = (options.docs / "benchmarks.md").read_text().split(MARKER)
        write_text(options.docs / "benchmarks.md", MARKER.join([before, f"\n\n{table(results)}\n\n", after]))


if __name__ == "__main__":
    main()
