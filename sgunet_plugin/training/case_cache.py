"""Preprocessed cases on disk. Patches are cut from memory maps, so a dataset need not fit in memory."""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from sgunet_plugin.datasets.selection import Case
from sgunet_plugin.datasets.survey import read_case
from sgunet_plugin.errors import blaming
from sgunet_plugin.files import atomic_output
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.intensity import looks_like_hounsfield, sample_values
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.placement import Placement
from sgunet_plugin.inference.preprocessing import preprocess
from sgunet_plugin.inference.spec import Channel, ModelSpec, encode_spec
from sgunet_plugin.progress import map_cases
from sgunet_plugin.threads import default_threads

LANDMARKS_PER_LABEL = 200
#: An extra CT gets this window in a model that has none in Hounsfield units.
EXTRA_CT_WINDOW = (-125, 275)


class CachedCase(NamedTuple):
    """As the model sees it. `landmarks` are voxels to aim patches at; `known` flags the outputs that are labelled."""

    image: np.ndarray
    label: np.ndarray
    landmarks: np.ndarray
    known: np.ndarray


class CaseCache:
    """`outputs` name the network's, after the background. A `teacher` labels those that a case's mask does not."""

    def __init__(self, spec: ModelSpec, outputs: Sequence[str], folder: Path, teacher: Model | None = None) -> None:
        self.spec, self.outputs, self.folder, self.teacher = spec, outputs, folder, teacher
        self._files: dict[tuple[str, ...], list[Path]] = {}

    def can_label(self, case: Case) -> bool:
        return bool(case.known or self.teacher)

    def fill(self, cases: Sequence[Case], taught: bool = True) -> None:
        """Validation must not be `taught`."""
        usable = [case for case in cases if self.can_label(case)]
        map_cases(partial(self._store, taught=taught), usable, default_threads(), "Preprocessing")

    def load(self, case: Case) -> CachedCase:
        return CachedCase(*(np.load(path, mmap_mode="r") for path in self._files[_key(case)]))

    def _store(self, case: Case, taught: bool) -> None:
        lessons = self._lessons(case) if taught else {}
        stats = [
            (stat.st_size, stat.st_mtime_ns) for path in (*case.images, case.mask) if path for stat in [path.stat()]
        ]
        identity = repr((case, encode_spec(self.spec), stats, self.teacher and lessons and self.teacher.identity))
        digest = hashlib.sha256(identity.encode()).hexdigest()[:24]
        paths = self._files[_key(case)] = [self.folder / f"{digest}.{name}.npy" for name in CachedCase._fields]
        if not paths[-1].exists():
            with blaming(f"case {case.name}"):
                arrays = self._preprocessed(case, lessons)
            for path, array in zip(paths, arrays, strict=True):
                with atomic_output(path) as scratch:
                    np.save(scratch, array)

    def _lessons(self, case: Case) -> dict[int, int]:
        """The teacher's label values that this case lacks, and the output of each."""
        if self.teacher is None or case.extra:
            return {}
        wanted = {canonical_name(name): n for n, name in enumerate(self.outputs, 1) if n not in case.known}
        names = {value: canonical_name(name) for value, name in self.teacher.spec.names.items()}
        return {value: wanted[name] for value, name in names.items() if name in wanted}

    def _preprocessed(self, case: Case, lessons: dict[int, int]) -> CachedCase:
        scans, mask = read_case(case)
        image, placement = preprocess(scans, self._extra_spec(case, scans) if case.extra else self.spec)
        classes = mask.voxels
        if self.teacher and lessons:
            table = np.zeros(max(self.teacher.spec.names) + 1, np.uint8)
            table[list(lessons)] = list(lessons.values())
            for plane, guessed in zip(classes, self.teacher.segmenter.run(scans).mask.voxels, strict=True):
                np.copyto(plane, table[guessed], where=plane == 0)
        known = sorted({*case.known, *lessons.values()})
        label = _resample_labels(classes, known if case.mask or lessons else [], placement)
        landmarks = _landmarks(label, range(1, len(self.spec.labels) + 1), case.known)
        flags = np.isin(range(1, len(self.outputs) + 1), known)
        return CachedCase(image.astype(np.float16), label[None], landmarks, flags)

    def _extra_spec(self, case: Case, scans: Sequence[Volume]) -> ModelSpec:
        """If the model takes slices of several thicknesses, each extra case has one of them."""
        spacing, random = self.spec.spacing, np.random.default_rng(list(case.name.encode(errors="replace")))
        thinnest = random.uniform(self.spec.thinnest_slice_mm or spacing[0], spacing[0])
        channels = tuple(
            Channel(name=own.name, rule="hounsfield", window=EXTRA_CT_WINDOW)
            if own.rule == "percentile" and looks_like_hounsfield(sample_values(scan))
            else own
            for own, scan in zip(self.spec.channels, scans, strict=True)
        )
        return msgspec.structs.replace(self.spec, modality="other", channels=channels, thinnest_slice_mm=thinnest)


def _key(case: Case) -> tuple[str, ...]:
    return case.name, *map(str, case.images)


def _landmarks(label: np.ndarray, outputs: range, from_mask: frozenset[int]) -> np.ndarray:
    """As many voxels of each label, however small, but at least half of them from a mask that has any."""
    random = np.random.default_rng(0)
    found = {output: voxels for output in outputs if len(voxels := np.flatnonzero(label == output))}
    own = len(found.keys() & from_mask)
    repeats = {output: max(1, (len(found) - own) // own) if output in from_mask else 1 for output in found}
    chosen = [random.choice(voxels, LANDMARKS_PER_LABEL * repeats[output]) for output, voxels in found.items()]
    return np.transpose(np.unravel_index(np.concatenate([np.empty(0, int), *chosen]), label.shape))


def _resample_labels(classes: np.ndarray, outputs: Sequence[int], placement: Placement) -> np.ndarray:
    """Each voxel takes the class that covers most of it, which leaves no staircase as nearest neighbours would."""
    label = np.zeros(placement.shape, np.uint8)
    best, total = np.zeros((2, *placement.shape), np.float32)
    for output in outputs:
        share = placement.to_model(partial(_is_class, classes, output), 0, threads=1)
        label[share > best] = output
        np.maximum(best, share, out=best)
        total += share
    label[best <= 1 - total] = 0
    return label


def _is_class(classes: np.ndarray, output: int, slab: slice) -> np.ndarray:
    return (classes[slab] == output).astype(np.float32)
