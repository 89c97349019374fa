"""Showing how a run is going: a bar, a line for each epoch, and a plot."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from ignite.distributed import get_rank
from ignite.engine import Events
from matplotlib.figure import Figure
from tqdm import tqdm

from sgunet_plugin.files import atomic_output
from sgunet_plugin.training.loop import ShapeGuidedTrainer

logger = logging.getLogger(__name__)

#: A label whose mean Dice is lower than this was not learned.
LEARNED_DICE = 0.3


class ProgressLog:
    """A handler that adds each epoch's mean losses to the history, and every `interval` epochs `validate`'s scores."""

    def __init__(self, validate: Callable[[], dict[str, float]], interval: int) -> None:
        self.validate, self.interval = validate, interval
        self._terms: dict[str, list[float]] = defaultdict(list)

    def attach(self, trainer: ShapeGuidedTrainer) -> None:
        if get_rank() == 0:
            trainer.add_event_handler(Events.STARTED, self._start)
            trainer.add_event_handler(Events.ITERATION_COMPLETED, self._step)
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self._epoch)
            trainer.add_event_handler(Events.COMPLETED, lambda: self._bar.close())

    def _start(self, trainer: ShapeGuidedTrainer) -> None:
        if trainer.state.epoch:
            logger.info("Resuming after epoch %d", trainer.state.epoch)
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        self._bar = tqdm(total=1, initial=trainer.progress, bar_format=layout, leave=False, disable=None)

    def _step(self, trainer: ShapeGuidedTrainer) -> None:
        for name, value in trainer.state.output["terms"].items():
            self._terms[name].append(value)
        self._bar.n = trainer.progress
        self._bar.set_description_str(_time_left(trainer))

    def _epoch(self, trainer: ShapeGuidedTrainer) -> None:
        losses = {name: fmean(values) for name, values in self._terms.items()}
        self._terms.clear()
        dice = self.validate() if trainer.progress >= 1 or trainer.state.epoch % self.interval == 0 else {}
        trainer.history.append({"step": trainer.state.iteration, "losses": losses, "dice": dice})
        figures = "  ".join(f"{name} {value:.3f}" for name, value in (losses | dice).items())
        with tqdm.external_write_mode():
            logger.info(
                "Epoch %d  %.0f%%  %s  %s", trainer.state.epoch, 100 * trainer.progress, _time_left(trainer), figures
            )


def _time_left(trainer: ShapeGuidedTrainer) -> str:
    return f"{timedelta(seconds=round(trainer.seconds * (1 / trainer.progress - 1)))} left"


def log_outcome(names: Sequence[str], mean_dice: Mapping[str, float], model: Path) -> None:
    """A run's last lines."""
    width = max(map(len, names))
    rows = [f"{name:{width}}  {f'{mean_dice[name]:.3f}' if name in mean_dice else 'not scored'}" for name in names]
    if mean_dice:
        logger.info("Mean Dice on the validation cases:\n  %s", "\n  ".join(rows))
    else:
        logger.info("No validation case holds a label, so the model was not scored")
    usage = f"Segment with: sgunet segment SCAN -o MASK --model {shlex.quote(str(model))}"
    if failed := [name for name, dice in mean_dice.items() if dice < LEARNED_DICE]:
        remedy = "Train for longer, add cases, or give a finer --spacing for a small organ"
        logger.warning("Not learned: %s. %s.\n%s", ", ".join(failed), remedy, usage)
    else:
        logger.info("Done. %s", usage)


def plot_history(history: Sequence[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    titles = {"losses": "Training losses", "dice": "Dice on validation patches"}
    for axes, (kind, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        names = dict.fromkeys(name for epoch in history for name in epoch[kind])
        for name in names:
            steps, values = zip(*((e["step"], e[kind][name]) for e in history if name in e[kind]), strict=True)
            axes.plot(steps, values, ".-", label=name)
        axes.set(title=title if names else "No validation cases", xlabel="Step")
        axes.grid(alpha=0.3)
        if names:
            axes.legend()
    with atomic_output(path) as partial:
        figure.savefig(partial, dpi=110)
