"""The postprocessing that nnU-Net chose for a model, from the JSON that it writes beside its pickle."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from nnunet_trainers.recipe import USE_NNUNET
from sgunet_plugin.datasets.raw import read_json
from sgunet_plugin.errors import InputError, blaming

KEEP_LARGEST = "remove_all_but_largest_component_from_segmentation"


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    labels_or_regions: int | tuple[int, ...]


class _Chosen(msgspec.Struct):
    postprocessing_fns: list[str]
    postprocessing_kwargs: list[_Arguments]


def chosen_postprocessing(results: Path, folds: Sequence[Path]) -> tuple[tuple[int, ...], ...]:
    """The groups of labels that keep only their largest piece: as chosen on these folds, or else on the most."""
    exported = {fold.name.removeprefix("fold_") for fold in folds}
    found = {path: set(path.name.split("_")[3:]) for path in sorted(results.glob("crossval_results_folds_*"))}
    found |= {fold / "validation": {fold.name.removeprefix("fold_")} for fold in folds}
    chosen = [path for path in found if any(path.glob("postprocessing.*"))]
    if not chosen:
        return ()
    path = max(chosen, key=lambda path: (found[path] == exported, len(found[path]))) / "postprocessing.json"
    with blaming(path):
        if not path.is_file():
            raise InputError("it is missing, and its pickle is not safe to open; run nnUNetv2_find_best_configuration")
        steps = read_json(path, _Chosen)
        if steps.postprocessing_fns != [KEEP_LARGEST] * len(steps.postprocessing_kwargs):
            raise InputError(f"it has steps that are not nnU-Net's own; remove it and its pickle, or {USE_NNUNET}")
    groups = (step.labels_or_regions for step in steps.postprocessing_kwargs)
    return tuple((group,) if isinstance(group, int) else group for group in groups)
