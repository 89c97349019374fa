"""What a run was asked for, and its models."""

import os
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from sgunet_plugin import __version__
from sgunet_plugin.cohort.entries import Entry
from sgunet_plugin.cohort.receipts import Receipts, Stamp
from sgunet_plugin.errors import InputError
from sgunet_plugin.guard import digest
from sgunet_plugin.imaging.organs import canonical_name, labels_of
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.modality import default_model
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.result import Result
from sgunet_plugin.inference.shipped import SHIPPED, model_path
from sgunet_plugin.reports.formats import FORMATS
from sgunet_plugin.reports.outputs import Outputs


class Request:
    """`outputs` has the options for every scan, and a folder for `probabilities`.

    `recipe` stands for all that shapes a mask.
    """

    def __init__(
        self,
        root: Path,
        output: Path,
        model: str | Path | None,
        outputs: Outputs,
        series: str | None,
        threads: int,
        device: str,
    ) -> None:
        self.root, self.cohort, self.receipts = root, os.path.realpath(root), Receipts(output)
        self.outputs, self.series, self._model = outputs, series, model
        # A model keeps the memory that it has worked in, so only the last one stays open.
        self._open = lru_cache(1)(partial(Model, threads=threads, device=device))
        models = [model] if model else list(SHIPPED)
        organs = sorted(map(canonical_name, outputs.organs or ()))
        options = [outputs.format, organs, outputs.names, outputs.split, bool(outputs.probabilities)]
        self.recipe = repr([__version__, *(digest(model_path(one)) for one in models), *options])
        # Opening a model now stops the run at once if it or the device is unusable. `ct` has all of `mr`'s organs.
        spec = self._open(model or "ct").spec
        self.channels = len(spec.channels)
        labels_of(outputs.organs or (), spec.names)

    def key(self, entry: Entry, stamp: Stamp) -> str:
        """The same for every shard, whatever happens to the files' permissions meanwhile."""
        series = None if entry.kind == "volume" else self.series
        return repr([self.recipe, series, self.outputs.identifiers, stamp.content])

    def model_for(self, scan: Volume) -> Model:
        return self._open(self._model or default_model(scan))

    def mask_name(self, name: str) -> str:
        return name if self.outputs.split else name + FORMATS[self.outputs.format or "nii.gz"]

    def probabilities_of(self, name: str) -> Path | None:
        return self.outputs.probabilities / f"{name}.nii.gz" if self.outputs.probabilities else None

    def outputs_for(self, name: str, model: Model, folder: Path) -> Outputs:
        organs = self._organs_among(list(model.spec.names.values()))
        if organs == []:
            raise InputError(f"its model, {model.identity.name}, has none of those organs; add one to --organs")
        mask = folder / self.mask_name(name)
        return replace(self.outputs, mask=mask, organs=organs, probabilities=self.probabilities_of(name))

    def chosen(self, edited: Result) -> Result:
        return edited.chosen(self._organs_among(list(edited.mask.names.values())) or None, self.outputs.names)

    def _organs_among(self, names: list[str]) -> list[str] | None:
        """A cohort's MR scans get those of the chosen organs that their model has."""
        wanted = set(map(canonical_name, self.outputs.organs or ()))
        return [name for name in names if canonical_name(name) in wanted] if wanted else None
