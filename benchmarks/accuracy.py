"""Dice of an abdominal model on a validation fold, with simulated variations, on outside scans, and where no organ is.

DATA holds btcv_ct, chaos_mr_t1, chaos_mr_t2, no_abdomen and as_published.tar.xz. The shipped models trained on
every fold, so `variations` needs a model that left one out.
"""

import argparse
import json
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image
from variations import ABSENCES, VARIATIONS, Pair

from sgunet_plugin.datasets.selection import select
from sgunet_plugin.datasets.survey import read_case, survey
from sgunet_plugin.errors import InputError, exit_with_one_line
from sgunet_plugin.evaluation.metrics import score_case
from sgunet_plugin.findings import Finding
from sgunet_plugin.imaging.dicom.read import read_series
from sgunet_plugin.imaging.dicom.series import find_series
from sgunet_plugin.imaging.io import read_mask, read_volume
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.model import Model
from sgunet_plugin.training.validation import check_unseen

CONFIGS = Path(__file__).parents[1] / "bundle" / "configs"
DATASETS = {"CT": ["btcv_ct"], "MR": ["chaos_mr_t2", "chaos_mr_t1"]}
PARTS_OF_SCANS = ("20 slices", "chest")
SLIVER_ML = 2
TOTALSEGMENTATOR_LABELS = {1: 5, 2: 2, 3: 3, 4: 1, 5: 7}


def row(*cells: object) -> None:
    print("| " + " | ".join(f"{c:.3f}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def dice(mask: Volume, truth: Volume, labels: Iterable[int]) -> list[float]:
    """NaN for an organ of which the scan has less than a sliver."""
    pairs = [(mask.voxels == value, truth.voxels == value) for value in labels]
    sliver = SLIVER_ML / truth.grid.voxel_ml
    return [2 * (a & b).sum() / (a.sum() + b.sum()) if b.sum() >= sliver else np.nan for a, b in pairs]


def report_variations(model: Model, dataset: str, pairs: list[Pair]) -> None:
    header(dataset, *model.spec.names.values())
    masks, labels = [model.run([scan]).mask for scan, _ in pairs], list(model.spec.names)
    plain = np.array([dice(mask, truth, labels) for mask, (_, truth) in zip(masks, pairs, strict=True)])
    row("as it is", *(f"{organ.mean():.3f} ({organ.min():.2f}–{organ.max():.2f})" for organ in plain.T))
    judged = [(mask.findings, scores) for mask, scores in zip(masks, plain, strict=True)]
    for name, vary in VARIATIONS[model.spec.modality].items():
        changes = []
        for (scan, truth), mask, before in zip(pairs, masks, plain, strict=True):
            varied, varied_truth = vary(scan, truth)
            if name in PARTS_OF_SCANS:  # an organ's tip scores less than the whole, whatever else is in view
                before = dice(vary(mask, truth)[0], varied_truth, labels)
            found = model.run([varied]).mask
            after = dice(found, varied_truth, labels)
            judged.append((found.findings, after))
            changes.append(np.subtract(after, before))
        means = np.ma.masked_invalid(changes).mean(axis=0)
        row(name, *("" if mean is np.ma.masked else f"{mean:+.3f}" for mean in means))
    report_warnings(model, judged)


def report_warnings(model: Model, judged: Sequence[tuple[Sequence[Finding], Sequence[float]]]) -> None:
    """How many of the organs that can get a warning did, by their Dice."""
    organs = [
        (score, any(label.name in finding.organs for finding in findings))
        for findings, scores in judged
        for label, score in zip(model.spec.labels, scores, strict=True)
        if label.min_sure
    ]
    header("Dice", "Organs", "Warned of")
    for low, high in pairwise((0, 0.8, 0.9, np.inf)):
        warned = [flag for score, flag in organs if low <= score < high]
        row(f"From {low}", len(warned), sum(warned))


def outside_scans(published: Path) -> Iterator[tuple[str, Volume, Volume, dict[int, int]]]:
    folder = published / "totalsegmentator"
    small = read_volume(folder / "example_ct_sm.nii.gz")
    yield "example_ct_sm", small, read_mask(folder / "example_seg.nii.gz"), TOTALSEGMENTATOR_LABELS
    series = read_series(find_series(folder / "example_ct_dicom")[0])
    yield "example_ct_dicom", series, read_mask(folder / "example_seg_dicom.nii.gz"), TOTALSEGMENTATOR_LABELS
    folder = published / "CHAOS" / "Train_Sets" / "CT" / "3"
    scan = read_series(find_series(folder / "DICOM_anon")[0])
    # The masks are in the order of the files, which run from head to foot.
    liver = np.stack([np.asarray(Image.open(path)) > 0 for path in sorted((folder / "Ground").glob("*.png"))])
    yield (
        "CHAOS CT 3",
        scan,
        Volume(liver[:: -1 if scan.grid.affine[2, 0] > 0 else 1].astype(np.uint8), scan.grid),
        {1: 1},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--model", default="ct")
    parser.add_argument("--fold", default=0)
    parser.add_argument("--parts", nargs="+", default=["variations", "absences", "outside", "no_abdomen"])
    options = parser.parse_args()
    model = Model(options.model)
    modality, names = model.spec.modality, list(model.spec.names.values())

    for dataset in DATASETS[modality] if {"variations", "absences"} & {*options.parts} else ():
        selection = select([options.data / dataset], options.fold, {name: [name] for name in names})
        cases = map(read_case, selection.validation)
        pairs: list[Pair] = [(scans[0], truth) for scans, truth in cases]
        if "variations" in options.parts:
            check_unseen(model, survey(selection).validation)
            report_variations(model, dataset, pairs)
        if "absences" in options.parts:
            header(dataset, "Millilitres of what is not there, by patient")
            for name, (vary, absent) in ABSENCES[modality].items():
                masks = [model.run([vary(*pair)[0]]).mask for pair in pairs]
                row(name, ", ".join(f"{np.isin(m.voxels, absent).sum() * m.grid.voxel_ml:.1f}" for m in masks))

    if modality == "CT" and "outside" in options.parts:
        header("Outside scan", *names)
        with tempfile.TemporaryDirectory() as folder, tarfile.open(options.data / "as_published.tar.xz") as archive:
            archive.extractall(folder, filter="data")
            for name, scan, truth, labels in outside_scans(Path(folder, "as_published")):
                scores = score_case(model.run([scan]).mask, truth, labels)
                row(name, *(d if (d := scores.get(v, {}).get("dice")) is not None else "" for v in model.spec.names))

    if "no_abdomen" in options.parts:
        header("No abdomen", "Trained on", "Organs found, ml")
        trained_on = json.loads((CONFIGS / f"abdomen_{modality.lower()}.json").read_bytes())["background_names"]
        for path in sorted((options.data / "no_abdomen").glob(f"{modality.lower()}_*")):
            scan = read_volume(path)
            try:
                found = f"{np.count_nonzero(model.run([scan]).mask.voxels) * scan.grid.voxel_ml:.0f}"
            except InputError as error:
                found = f"refused: {error}"
            row(path.name, "yes" if path.name.removesuffix(".nii.gz") in trained_on else "no", found)


if __name__ == "__main__":
    with exit_with_one_line():
        main()
