"""Tables and a chart from the finished runs of `ablations.py`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from network_latency import milliseconds
from scipy import stats

from sgunet_plugin.inference.model import Model
from sgunet_plugin.nn.convert import count_parameters
from sgunet_plugin.training.checkpoints import load_safely
from sgunet_plugin.training.network_files import read_trained

Runs = Mapping[str, Sequence[Path]]
#: Each metric's name in tables, and its scale there.
METRICS = {"dice": ("Dice points", 100), "assd_mm": ("ASSD, mm", 1)}
POWER = 0.8


def by_patient(folders: Sequence[Path], metric: str) -> np.ndarray:
    """Each validation patient's mean over organs."""
    cases = [case for f in folders for case in json.loads((f / "validation.json").read_bytes())["cases"].values()]
    scores = np.array([[organ[metric] for organ in case.values()] for case in cases], float)
    return METRICS[metric][1] * np.nanmean(scores, axis=1)


def paired(differences: np.ndarray) -> tuple[float, float, float]:
    """The mean, half its 95 % t interval, and the smallest true difference that this would usually detect."""
    error, t = stats.sem(differences), stats.t(len(differences) - 1)
    return differences.mean(), t.ppf(0.975) * error, (t.ppf(0.975) + t.ppf(POWER)) * error


def report(runs: Runs, questions: Sequence[tuple[str, str]], chart: Path) -> None:
    print("| Fold 0 | Dice | Median Dice | ASSD, mm | Parameters | ms a slice | Share of the gradient |")
    print("|---" * 7 + "|")
    for arm, (folder, *_) in runs.items():
        shares = [epoch["losses"].get("shape_share") for epoch in load_safely(folder / "checkpoint.pt")["history"]]
        late = [share for share in shares[len(shares) // 2 :] if share is not None]
        dice, distance = (by_patient([folder], metric) for metric in METRICS)
        cells = [f"{figure:.1f}" for figure in (dice.mean(), np.median(dice), distance.mean())]
        cells += [f"{count_parameters(read_trained(folder).build()):,}", f"{milliseconds(Model(folder, 1)):.1f}"]
        cells += [f"{np.median(late):.0%}" if late else ""]
        print(f"| {arm} | {' | '.join(cells)} |")
    print("\n| All folds | Metric | First | Second | Difference | Detectable | Median difference | Wilcoxon p |")
    print("|---" * 8 + "|")
    for first, second in questions:
        for metric, (name, _) in METRICS.items():
            one, other = (by_patient(runs[arm], metric) for arm in (first, second))
            mean, half, smallest = paired(one - other)
            figures = f"{one.mean():.2f} | {other.mean():.2f} | {mean:+.2f} ± {half:.2f} | {smallest:.2f}"
            ranks = f"{np.median(one - other):+.2f} | {stats.wilcoxon(one, other).pvalue:.3f}"
            print(f"| {first}, {second} | {name} | {figures} | {ranks} |")
    draw(runs, chart)


def draw(runs: Runs, path: Path) -> None:
    """Each arm less the first, for the patients that both were scored on."""
    baseline, *arms = runs
    figure = Figure(figsize=(9, 1 + 0.3 * len(arms)), layout="constrained")
    for axes, metric in zip(figure.subplots(1, 2, sharey=True), METRICS, strict=True):
        for row, arm in enumerate(arms):
            differences = by_patient(runs[arm], metric) - by_patient(runs[baseline][: len(runs[arm])], metric)
            mean, half, _ = paired(differences)
            axes.plot(differences, [row] * len(differences), ".", color="0.7")
            axes.errorbar(mean, row, xerr=half, fmt="o", color="C0")
        axes.axvline(0, color="0.3", linewidth=0.8)
        axes.set_xscale("symlog", linthresh=1)  # a missed organ would flatten all else
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel=f"{METRICS[metric][0]}, less the {baseline}'s", ylim=(len(arms), -1))
        axes.set_yticks(range(len(arms)), arms)
    figure.suptitle("Each patient, and their mean with its 95 % interval")
    figure.savefig(path, dpi=100)
