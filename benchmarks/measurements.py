"""How right the table's measures are, and what they cost.

python benchmarks/measurements.py DATA [--model ct] [--parts errors,reach,phase,time] [--docs docs/table.md]

DATA holds `btcv_ct`, and `unlabelled_ct` with `sources.tsv`. The model must not have trained on BTCV's fold 0.
"""

import argparse
import csv
import json
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import SGUNET, measure, median

from sgunet_plugin import Model
from sgunet_plugin.imaging.io import read_mask, read_volume
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.imaging.volume import Grid, Volume
from sgunet_plugin.reports.anatomy import places_in_view
from sgunet_plugin.reports.measurements import measure_organs
from sgunet_plugin.reports.phase import contrast_phase
from sgunet_plugin.reports.regions import label_regions

MEASURES = {
    "volume_ml": "Volume, %",
    **{f"{kind}_intensity": f"{kind.title()}, HU" for kind in ("mean", "median", "sd", "core")},
    "length_mm": "Length, mm",
    "diameter_mm": "Diameter, mm",
}
#: The phases that agree with each description in `sources.tsv`. The first that it contains counts.
PHASES = {
    "unenhanced": {"unenhanced"},
    "late arterial to portal": {"arterial", "portal"},
    "portal venous or later": {"portal", "delayed"},
    "portal": {"portal"},
    "arterial": {"arterial"},
    "delayed": {"delayed"},
}
TIMED_SCANS = ("kits0_late", "crlm1", "radiogen1_cap")
SLABS_PER_SCAN = 50
#: `--docs` rewrites all that follows this.
MARKER = "<!-- Written by benchmarks/measurements.py -->"


def validation_cases(data: Path) -> Iterator[tuple[Volume, Volume]]:
    folder = data / "btcv_ct"
    names = {value: name for name, value in json.loads((folder / "dataset.json").read_text())["labels"].items()}
    for case in json.loads((folder / "splits_final.json").read_text())[0]["val"]:
        mask = replace(read_mask(folder / "labelsTr" / f"{case}.nii.gz"), names=names)
        yield read_volume(folder / "imagesTr" / f"{case}_0000.nii.gz"), mask


def errors(data: Path, model: Model) -> Iterator[str]:
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for scan, mask in validation_cases(data):
        truth = {canonical_name(organ.organ): organ for organ in measure_organs(scan, mask)}
        for organ in model.run(scan).organs:
            for key in MEASURES:
                ours, true = getattr(organ, key), getattr(truth[canonical_name(organ.organ)], key)
                if key == "volume_ml" and true:
                    found[organ.organ][key].append(100 * abs((ours or 0) / true - 1))
                elif key != "volume_ml" and None not in (ours, true):
                    found[organ.organ][key].append(abs(ours - true))
    yield (
        "These are the mean absolute error and, in brackets, the worst, against the same measure on the reference\n"
        "masks of BTCV's six validation patients. Those scans are reduced copies, clipped to -125 to 275 HU.\n"
    )
    yield f"| Organ | {' | '.join(MEASURES.values())} |\n{'|---' * (len(MEASURES) + 1)}|"
    for name, own in found.items():
        cells = (f"{np.mean(own[key]):.1f} ({max(own[key]):.1f})" if own[key] else "" for key in MEASURES)
        yield f"| `{name}` | {' | '.join(cells)} |"


def reach(data: Path, model: Model) -> Iterator[str]:
    """Cut the reference masks to random slabs, hide each organ in turn, and ask whether its place is in view."""
    random, counts = np.random.default_rng(0), Counter[tuple[str, bool]]()
    for _, mask in validation_cases(data):
        totals = np.bincount(mask.voxels.ravel())
        for _ in range(SLABS_PER_SCAN):
            start = random.integers(len(mask.voxels) - 10)
            labels = mask.voxels[start : random.integers(start + 10, len(mask.voxels) + 1)]
            affine = mask.grid.affine.copy()
            affine[:, 3] += start * affine[:, 0]
            grid = Grid(labels.shape, affine)
            regions = {mask.names[label]: region for label, region in label_regions(labels, grid).items()}
            for label in np.flatnonzero(totals)[1:]:
                name = mask.names[label]
                share = regions[name].run_ml.sum() / grid.voxel_ml / totals[label] if name in regions else 0
                in_view = places_in_view({other: regions[other] for other in regions if other != name}, grid)
                counts["none" if not share else "all" if share > 0.999 else "part", name in in_view] += 1
    absent = {part: f"{counts[part, True]:,} of the {counts[part, True] + counts[part, False]:,}" for part, _ in counts}
    yield (
        "We cut those reference masks to random slabs, and hid each organ in turn. It was called `absent` in\n"
        f"{absent['all']} cases where it lay wholly in the slab, and in {absent['none']} where none of it did."
    )


def phase(data: Path, model: Model) -> Iterator[str]:
    counts = Counter[str]()
    with (data / "sources.tsv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["set"] == "unlabelled_ct"]
    for row in rows:
        if right := next((phases for words, phases in PHASES.items() if words in row["what"]), None):
            result = model.run(data / "unlabelled_ct" / f"{row['name']}.nii.gz")
            ours = contrast_phase(result)
            counts[verdict := "right" if ours in right else "unknown" if ours == "unknown" else "wrong"] += 1
            hu = {organ.organ: round(organ.median_intensity) for organ in result.organs if organ.median_intensity}
            print(
                f"{verdict:8}{ours:11}{row['name']:18}{row['what']}", hu if verdict != "right" else "", file=sys.stderr
            )
    yield (
        f"Of {counts.total()} CTs from other hospitals whose phase is known, {counts['right']} got that phase, "
        f"{counts['unknown']} `unknown` and {counts['wrong']} another.\n"
        "Where a scan lies between two phases, either counts."
    )


def time(data: Path, model: Model, runs: int = 11) -> Iterator[str]:
    yield f"Measuring adds this to `sgunet segment`, in the median of {runs} runs on {model.threads} cores.\n"
    yield "| Slices | Seconds | With `--volumes` | Added |\n|---|---|---|---|"
    with tempfile.TemporaryDirectory() as folder:
        for name in TIMED_SCANS:
            scan = data / "unlabelled_ct" / f"{name}.nii.gz"
            command = [*SGUNET, "segment", scan, "-o", f"{folder}/mask.nii.gz", "--model", model.path]
            pairs = [(measure(command), measure([*command, "--volumes", f"{folder}/table.csv"])) for _ in range(runs)]
            plain, measured = map(median, zip(*pairs, strict=True))
            seconds = f"{plain.seconds:.2f} | {measured.seconds:.2f} | {measured.seconds / plain.seconds - 1:.0%}"
            yield f"| {read_volume(scan).grid.shape[0]} | {seconds} |"


def main() -> None:
    parts = {part.__name__: part for part in (errors, reach, phase, time)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="ct")
    parser.add_argument("--parts", default=",".join(parts))
    parser.add_argument("--docs", type=Path, help="the page whose figures to replace")
    options = parser.parse_args()
    model = Model(options.model)
    text = "\n\n".join("\n".join(parts[name](options.data, model)) for name in options.parts.split(","))
    print(text)
    if options.docs:
        start = options.docs.read_text("utf-8").partition(MARKER)[0]
        options.docs.write_text(f"{start}{MARKER}\n{text}\n", "utf-8")


if __name__ == "__main__":
    main()
