"""Scoring a model file on whole validation scans, on their own grids, and choosing its postprocessing."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
from tqdm import tqdm

from sgunet_plugin.datasets.selection import Case, Selection
from sgunet_plugin.datasets.survey import CaseFacts, Survey, read_case
from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.evaluation.metrics import score_case
from sgunet_plugin.evaluation.report import build_report, format_table
from sgunet_plugin.files import check_output, write_text
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.quality import gather_evidence
from sgunet_plugin.inference.spec import Label, ModelSpec
from sgunet_plugin.training.calibration import Observation
from sgunet_plugin.training.network_files import origin_of

logger = logging.getLogger(__name__)

SCORES_FILE = "validation.json"
#: From keeping every piece to keeping only the largest. A stricter rule must beat the milder ones by `MIN_GAIN`.
CANDIDATE_SHARES = (0.0, 0.25, 1.0)
MIN_GAIN = 0.001


def with_rules(spec: ModelSpec, rules: Mapping[str, Mapping[str, Any]]) -> ModelSpec:
    """Set the postprocessing of labels by name."""
    known = set(map(canonical_name, spec.names.values()))
    for name in (name for name in rules if canonical_name(name) not in known):
        raise InputError(f"--piece_rules names {name!r}, which is not a label; use {', '.join(spec.names.values())}")
    merged: dict[str, dict[str, Any]] = {name: {} for name in known}
    for name, rule in rules.items():
        merged[canonical_name(name)] |= rule
    try:
        labels = [msgspec.convert(msgspec.to_builtins(x) | merged[canonical_name(x.name)], Label) for x in spec.labels]
    except msgspec.ValidationError as error:
        raise InputError(f"--piece_rules: {error}") from None
    return msgspec.structs.replace(spec, labels=tuple(labels))


def choose_rules(model: Model, cases: Sequence[Case]) -> dict[str, dict[str, float]]:
    """For each label, the mildest rule that gives the best mean Dice."""
    names = model.spec.names
    specs = {s: with_rules(model.spec, {name: {"min_share": s} for name in names.values()}) for s in CANDIDATE_SHARES}
    dice: dict[tuple[str, float], list[float]] = {(name, share): [] for name in names.values() for share in specs}
    for case in tqdm(cases, "Choosing postprocessing", leave=False, disable=None):
        scans, truth = read_case(case)
        image, prepared = model.segmenter.prepare(scans)
        margins = model.segmenter.predict(image)
        for share, spec in specs.items():
            mask = replace(model.segmenter, spec=spec).finish(margins.copy(), prepared).mask.voxels
            for output, (value, name) in enumerate(names.items(), 1):
                if output in case.known:
                    dice[name, share].append(dice_of(mask == value, truth.voxels == output))
    chosen = dict.fromkeys(names.values(), CANDIDATE_SHARES[0])
    for (name, share), scores in dice.items():
        if scores and fmean(scores) > fmean(dice[name, chosen[name]]) + MIN_GAIN:
            chosen[name] = share
    return {name: {"min_share": share} for name, share in chosen.items() if dice[name, share]}


def dice_of(predicted: np.ndarray, true: np.ndarray) -> float:
    total = np.count_nonzero(predicted) + np.count_nonzero(true)
    return 2 * np.count_nonzero(predicted & true) / total if total else 1.0


def report_scores(
    model: Model, cases: Sequence[Case], outputs: Sequence[str], folder: Path
) -> tuple[dict[str, float], list[Observation]]:
    """Write what `sgunet evaluate --json` would print for the model's masks. `outputs` name the cases' classes.

    Returns each scored label's mean Dice, and what calibrating needs.
    """
    classes = {canonical_name(name): output for output, name in enumerate(outputs, 1)}
    names = {value: name for value, name in model.spec.names.items() if canonical_name(name) in classes}
    if not names:
        raise InputError(f"the model has none of the labels {', '.join(outputs)}; rename them with --labels NEW=OLD")
    pairs = {value: classes[canonical_name(name)] for value, name in names.items()}
    scores, observations, segmenter = {}, [], model.segmenter
    for case in tqdm(cases, "Scoring", leave=False, disable=None):
        with blaming(f"case {case.name}"):
            scans, truth = read_case(case)
            known = {value: output for value, output in pairs.items() if output in case.known}
            image, prepared = segmenter.prepare(scans)
            result = segmenter.finish(segmenter.predict(image), prepared)
        scores[case.name] = score_case(result.mask, truth, known)
        assert result.scores
        for value, evidence in gather_evidence(result.scores, model.spec.labels, prepared.glance).items():
            if (dice := scores[case.name].get(value, {}).get("dice")) is not None:
                observations.append(Observation(case.name, names[value], evidence, dice))
    report = build_report(scores)
    report["labels"] = {str(value): name for value, name in names.items()}
    write_text(folder / SCORES_FILE, json.dumps(report, indent=1))
    logger.info("Scores on the original grids:\n%s", format_table(report, names))
    means = {name: report["mean"].get(str(value), {}).get("dice") for value, name in names.items()}
    return {name: dice for name, dice in means.items() if dice is not None}, observations


def evaluate(model: str, selection: Selection, facts: Survey, folder: Path) -> None:
    """Score the fold's validation cases or, with `--fold all`, every case, unless the model trained on one."""
    loaded = Model(model)
    check_output(folder / SCORES_FILE)
    if (folder / "model.onnx").exists():
        raise InputError(f"{folder}: it holds a run, whose scores this would replace; choose another --output_dir")
    cases = selection.validation or selection.train
    check_unseen(loaded, facts.validation or facts.train)
    report_scores(loaded, cases, list(selection.labels.values()), folder)


def check_unseen(model: Model, cases: Sequence[CaseFacts]) -> None:
    seen = origin_of(model).get("trained_on", ())
    for case in (case for case in cases if case.is_among(seen)):
        raise InputError(f"case {case.name}: the model trained on it, so its score would mislead; score other cases")
