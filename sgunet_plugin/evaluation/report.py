"""Many cases' scores as one JSON document, or as a table to read."""

from collections.abc import Mapping
from typing import Any

from sgunet_plugin.evaluation.metrics import METRICS, Scores, mean_scores

_COLUMNS = {
    "dice": ("Dice", ".4f"),
    "jaccard": ("Jaccard", ".4f"),
    "assd_mm": ("ASSD mm", ".3f"),
    "mssd_mm": ("MSSD mm", ".2f"),
    "rmsd_mm": ("RMSD mm", ".3f"),
    "ravd_percent": ("RAVD %", ".3f"),
}


def build_report(cases: Mapping[str, Mapping[int, Scores]]) -> dict[str, Any]:
    """`{"cases": {CASE: {LABEL: scores}}, "mean": {LABEL: scores}}`, with labels as text and None for undefined."""
    labels = sorted({label for organs in cases.values() for label in organs})
    return {
        "cases": {
            case: {str(label): dict(organs[label]) for label in sorted(organs)} for case, organs in cases.items()
        },
        "mean": {str(label): mean_scores(organs.get(label, {}) for organs in cases.values()) for label in labels},
    }


def format_table(report: Mapping[str, Any], names: Mapping[int, str]) -> str:
    """A row for each case and organ and then, given several cases, each organ's mean."""
    cases = report["cases"]
    rows = [["Case", "Label", *(_COLUMNS[metric][0] for metric in METRICS), ""]]
    for case, organs in cases.items():
        rows += [_row(case, label, names, scores, _case_note(scores)) for label, scores in organs.items()]
        if not organs:
            rows.append([_printable(case), *"-" * (1 + len(METRICS)), "both masks are empty"])
    if len(cases) > 1:
        rows.append([""] * len(rows[0]))
        rows += [_row("mean", label, names, mean, _mean_note(cases, label)) for label, mean in report["mean"].items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    alignments = "<<" + ">" * len(METRICS) + "<"
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True)).rstrip()
        for row in rows
    )


def _row(case: str, label: str, names: Mapping[int, str], scores: Scores, note: str) -> list[str]:
    numbers = ["-" if scores[metric] is None else format(scores[metric], _COLUMNS[metric][1]) for metric in METRICS]
    return [_printable(case), _printable(f"{label} {names.get(int(label), '')}"), *numbers, note]


def _printable(text: str) -> str:
    """Names come from files, and must not break a row or steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text).strip()


def _case_note(scores: Scores) -> str:
    if scores["dice"] is None:
        return "in neither mask"
    if scores["ravd_percent"] is None:
        return "not in the reference"
    return "missed" if scores["dice"] == 0 else ""


def _mean_note(cases: Mapping[str, Mapping[str, Scores]], label: str) -> str:
    dice = [organs[label]["dice"] for organs in cases.values() if label in organs]
    note = f"{len(dice) - dice.count(None)} of {len(cases)} cases"
    return f"{note}, {dice.count(0)} with no overlap" if 0 in dice else note
