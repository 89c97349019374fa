"""The model card's figures: Dice on unseen patients, as they are and altered, and what is found where no organ is.

DATA holds the datasets that the card names, and as_published.tar.xz.
"""

import argparse
import json
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image
from variations import ABSENCES, VARIATIONS, Pair

from sgunet_plugin.datasets.selection import select
from sgunet_plugin.datasets.survey import read_case, survey
from sgunet_plugin.errors import InputError, exit_with_one_line
from sgunet_plugin.evaluation.metrics import score_case
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.dicom.read import read_series
from sgunet_plugin.imaging.dicom.series import find_series
from sgunet_plugin.imaging.io import read_mask, read_volume, volume_stem
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.model import Model
from sgunet_plugin.training.validation import check_unseen, dice_of

CONFIGS = Path(__file__).parents[1] / "bundle" / "configs"
DATASETS = {
    "CT": ["btcv_ct", "nih_pancreas", "lits_liver"],
    "MR": ["chaos_mr_t2", "chaos_mr_t1", "chaos_mr_t1_opposed"],
}
PARTS = ("datasets", "variations", "absences", "poses", "outside", "no_abdomen", "phases")
#: What a header's affine is multiplied by, along R, A and S.
POSES = {
    "prone called supine": (-1, -1, 1),
    "feet first called head first": (-1, 1, -1),
    "slices reversed": (1, 1, -1),
    "mirrored": (-1, 1, 1),
    "a child, 0.6 of the size": (0.6, 0.6, 0.6),
    "a child, 0.5 of the size": (0.5, 0.5, 0.5),
}
PARTS_OF_SCANS = ("20 slices", "chest")
SLIVER_ML = 2
TOTALSEGMENTATOR_LABELS = {"spleen": 1, "right_kidney": 2, "left_kidney": 3, "gallbladder": 4, "liver": 5}
TOTALSEGMENTATOR_LABELS |= {"stomach": 6, "pancreas": 7, "right_adrenal": 8, "left_adrenal": 9}


def row(*cells: object) -> None:
    print("| " + " | ".join(f"{c:.3f}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def dice(mask: Volume, truth: Volume, labels: Iterable[int]) -> list[float]:
    """NaN for an organ that the reference lacks, or of which it has only a sliver at the scan's edge."""
    pairs = [(mask.voxels == value, truth.voxels == value) for value in labels]
    sliver = SLIVER_ML / truth.grid.voxel_ml
    counts = [b.sum() >= (sliver if b[[0, -1]].any() else 1) for _, b in pairs]
    return [dice_of(a, b) if count else np.nan for (a, b), count in zip(pairs, counts, strict=True)]


def validation_pairs(model: Model, dataset: Path, fold: str) -> Iterator[Pair]:
    names = list(model.spec.names.values())
    selection = select([dataset], fold, {name: [name] for name in names}, taught=names)
    check_unseen(model, survey(replace(selection, train=selection.train[:1])).validation)
    return ((scans[0], truth) for scans, truth in map(read_case, selection.validation))


def report_dataset(model: Model, dataset: str, pairs: Iterable[Pair]) -> None:
    results = [
        (result.findings, dice(result.mask, truth, model.spec.names))
        for scan, truth in pairs
        for result in [model.run(scan)]
    ]
    scores = np.ma.masked_invalid([scores for _, scores in results])
    header(f"{dataset}, {len(scores)} scans", "Mean Dice", "Worst")
    for name, organ in zip(model.spec.names.values(), scores.T, strict=True):
        if organ.count():
            row(name, organ.mean(), organ.min())
    row("Mean", scores.mean(axis=0).mean(), "")
    print("Findings:", *(finding.sentence for findings, _ in results for finding in findings), sep="\n")


def report_variations(model: Model, dataset: str, pairs: list[Pair]) -> None:
    header(dataset, *model.spec.names.values())
    masks, labels = [model.run([scan]).mask for scan, _ in pairs], list(model.spec.names)
    plain = np.array([dice(mask, truth, labels) for mask, (_, truth) in zip(masks, pairs, strict=True)])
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
    report_warnings(model, judged, np.nanmedian(plain, axis=0))


def report_warnings(
    model: Model, judged: Sequence[tuple[Sequence[Finding], Sequence[float]]], usual: np.ndarray
) -> None:
    """How many organs got a finding, by how far their Dice was under that organ's usual one."""
    organs = [
        (typical - score, any(name in finding.organs for finding in findings))
        for findings, scores in judged
        for name, score, typical in zip(model.spec.names.values(), scores, usual, strict=True)
    ]
    header("Under the usual Dice by", "Organs", "With a finding")
    for low, high in pairwise((-1, 0.05, 0.15, 1.1)):
        warned = [flag for loss, flag in organs if low <= loss < high]
        row(f"{max(low, 0)} to {min(high, 1)}", len(warned), sum(warned))


def report_poses(model: Model, dataset: str, pairs: list[Pair]) -> None:
    header(dataset, "Mean Dice", "Scans with its finding")
    for name, pose in POSES.items():
        results = [model.run(replace(scan, grid=scan.grid.scaled(pose), header=None)) for scan, _ in pairs]
        scores = [dice(result.mask, truth, model.spec.names) for result, (_, truth) in zip(results, pairs, strict=True)]
        code = Code.SMALL_BODY if min(pose) > 0 else Code.MIRRORED if name == "mirrored" else Code.WRONG_ORIENTATION
        told = sum(code in [finding.code for finding in result.findings] for result in results)
        row(name, np.nanmean(scores, axis=0).mean(), f"{told} of {len(pairs)}")


def report_phases(model: Model, folder: Path) -> None:
    """Scans that are named alike up to their last underscore are one study's phases."""
    studies = defaultdict(list)
    for path in sorted(folder.glob("*_*.nii.gz")):
        studies[path.name.rpartition("_")[0]].append(path)
    header("Study", "Uncut livers, ml", "Spread", "Uncut spleens, ml", "Spread")
    for study, paths in (item for item in studies.items() if len(item[1]) > 1):
        organs, cells = [organ for path in paths for organ in model.run(path).organs], []
        for name in ("liver", "spleen"):
            volumes = [organ.volume_ml for organ in organs if organ.organ == name and organ.status == "found"]
            cells += [
                ", ".join(f"{v:.0f}" for v in volumes),
                f"{np.ptp(volumes) / np.mean(volumes):.1%}" if volumes[1:] else "",
            ]
        row(study, *cells)


def report_no_abdomen(model: Model, data: Path) -> None:
    modality = model.spec.modality.lower()
    trained_on = json.loads((CONFIGS / f"abdomen_{modality}.json").read_bytes())["background_names"]
    header("No abdomen, and not trained on", "Found, ml")
    for path in sorted([*data.glob(f"no_abdomen/{modality}_*"), *data.glob(f"no_abdomen_{modality}/*")]):
        if f"{path.parent.name}/{volume_stem(path)}" not in trained_on:
            try:
                found = ", ".join(f"{o.organ} {o.volume_ml:.1f}" for o in model.run(path).organs if o.volume_ml)
            except InputError as error:
                found = f"refused: {error}"
            row(volume_stem(path), found)


def report_outside(model: Model, data: Path) -> None:
    header("Outside scan", *model.spec.names.values())
    with tempfile.TemporaryDirectory() as folder:
        if model.spec.modality == "CT":
            with tarfile.open(data / "as_published.tar.xz") as archive:
                archive.extractall(folder, filter="data")
            scans = list(outside_scans(Path(folder, "as_published")))
        else:
            scan, truth = (data / "outside_mr" / f"example_{name}.nii.gz" for name in ("mr_sm", "seg_mr"))
            scans = [("example_mr_sm", read_volume(scan), read_mask(truth), TOTALSEGMENTATOR_LABELS)]
    for name, scan, truth, labels in scans:
        pairs = {value: labels[organ] for value, organ in model.spec.names.items() if organ in labels}
        scores = score_case(model.run([scan]).mask, truth, pairs)
        row(name, *(d if (d := scores.get(v, {}).get("dice")) is not None else "" for v in model.spec.names))


def outside_scans(published: Path) -> Iterator[tuple[str, Volume, Volume, dict[str, int]]]:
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
        {"liver": 1},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--model", default="ct")
    parser.add_argument("--fold", default="0")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    model, data, parts = Model(options.model), options.data, options.parts
    modality = model.spec.modality
    for dataset in DATASETS[modality] if "datasets" in parts else ():
        report_dataset(model, dataset, validation_pairs(model, data / dataset, options.fold))
    altered = DATASETS[modality][: 1 if modality == "CT" else 2]  # those that label every organ
    for dataset in altered if {"variations", "absences", "poses"} & {*parts} else ():
        pairs = list(validation_pairs(model, data / dataset, options.fold))
        if "variations" in parts:
            report_variations(model, dataset, pairs)
        if "poses" in parts:
            report_poses(model, dataset, pairs)
        if "absences" in parts:
            header(dataset, "Millilitres of what is not there, by patient")
            for name, (vary, absent) in ABSENCES[modality].items():
                masks = [model.run([vary(*pair)[0]]).mask for pair in pairs]
                row(name, ", ".join(f"{np.isin(m.voxels, absent).sum() * m.grid.voxel_ml:.1f}" for m in masks))
    if "outside" in parts:
        report_outside(model, data)
    if "no_abdomen" in parts:
        report_no_abdomen(model, data)
    if "phases" in parts and modality == "CT":
        report_phases(model, data / "unlabelled_ct")


if __name__ == "__main__":
    with exit_with_one_line():
        main()
