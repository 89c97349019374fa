"""Preprocessed cases on disk. Patches are cut from memory maps, so a dataset need not fit in memory."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
from monai.transforms import Transform

from sgunet_plugin.datasets.selection import Case
from sgunet_plugin.datasets.survey import read_case
from sgunet_plugin.errors import blaming
from sgunet_plugin.files import atomic_output
from sgunet_plugin.inference.placement import Placement
from sgunet_plugin.inference.preprocessing import preprocess
from sgunet_plugin.inference.spec import ModelSpec, encode_spec
from sgunet_plugin.progress import map_cases
from sgunet_plugin.threads import default_threads

ARRAYS = ("image", "label", "landmarks")
LANDMARKS_PER_LABEL = 200


class LoadCachedCased(Transform):
    """Gives a case's `image` and `label` as the model sees them, and `landmarks`: as many voxels of each label.

    `classes` is for cases that do not bring their own, such as MONAI Label's.
    """

    def __init__(self, spec: ModelSpec, folder: str | Path) -> None:
        self.spec, self.folder = spec, Path(folder)
        self.classes = {0: 0} | {label.value: output for output, label in enumerate(spec.labels, 1)}
        self._spec_text = encode_spec(spec)

    def __call__(self, case: Mapping[str, Any]) -> dict[str, Any]:
        arrays = {name: np.load(path, mmap_mode="r") for name, path in self._cached(case).items()}
        return arrays | {"extra": case.get("extra", False)}

    def fill(self, cases: Sequence[Mapping[str, Any]]) -> None:
        map_cases(self._cached, cases, default_threads(), "Preprocessing")

    def _cached(self, given: Mapping[str, Any]) -> dict[str, Path]:
        images = given["image"] if isinstance(given["image"], list) else [given["image"]]
        case = cast(Case, {"name": Path(images[0]).name, "classes": self.classes, **given, "image": images})
        stats = [Path(path).stat() for path in [*images, case["label"]] if path]
        identity = repr((case, self._spec_text, [(stat.st_size, stat.st_mtime_ns) for stat in stats]))
        key = hashlib.sha256(identity.encode()).hexdigest()[:24]
        paths = {name: self.folder / f"{key}.{name}.npy" for name in ARRAYS}
        if not paths[ARRAYS[-1]].exists():
            for path, array in zip(paths.values(), self._preprocessed(case), strict=True):
                with atomic_output(path) as scratch:
                    np.save(scratch, array)
        return paths

    def _preprocessed(self, case: Case) -> tuple[np.ndarray, ...]:
        with blaming(f"case {case['name']}"):
            scans, mask = read_case(case)
            spec = msgspec.structs.replace(self.spec, modality="other") if case.get("extra") else self.spec
            image, placement = preprocess(scans, spec)
        label = _resample_labels(mask.voxels, placement)
        random = np.random.default_rng(0)
        found = [np.flatnonzero(label == output) for output in range(1, len(self.spec.labels) + 1)]
        chosen = [random.choice(voxels, LANDMARKS_PER_LABEL) for voxels in found if len(voxels)]
        landmarks = np.transpose(np.unravel_index(np.array(chosen, int).ravel(), label.shape))
        return image.astype(np.float16), label[None], landmarks


def _resample_labels(classes: np.ndarray, placement: Placement) -> np.ndarray:
    """Each voxel takes the class that covers most of it, which leaves no staircase as nearest neighbours would."""
    label, best = np.zeros(placement.shape, np.uint8), np.zeros(placement.shape, np.float32)
    for output in range(int(classes.max()) + 1):
        share = placement.to_model(partial(_is_class, classes, output), output == 0, threads=1)
        label[share > best] = output
        np.maximum(best, share, out=best)
    return label


def _is_class(classes: np.ndarray, output: int, slab: slice) -> np.ndarray:
    return (classes[slab] == output).astype(np.float32)
