"""Dealing patients into a test set and cross-validation folds, the same way on every machine."""

import hashlib

from sgunet_plugin.datasets.importers.published import Published
from sgunet_plugin.datasets.raw import Split
from sgunet_plugin.errors import InputError


def split_patients(dataset: Published, test_cases: int | None) -> tuple[list[str], list[Split]]:
    """The training cases, and their folds. Digests shuffle them, since LiTS is numbered hospital by hospital."""
    patients = sorted(
        dataset.patients, key=lambda name: (name not in dataset.held_out_first, hashlib.sha256(name.encode()).digest())
    )
    held_out = round(len(patients) * dataset.test_share) if test_cases is None else test_cases
    patients = [name for name in patients if name not in dataset.same_patient]
    rest = patients[held_out:]
    training = dataset.cases_of(rest)
    if held_out < 0 or not training:
        raise InputError(f"cannot hold out {held_out} of {len(patients)} patients and train; change --test-cases")
    folds = [{*dataset.cases_of(rest[fold :: dataset.folds])} for fold in range(min(dataset.folds, len(rest)))]
    return training, [Split([n for n in training if n not in val], [n for n in training if n in val]) for val in folds]
