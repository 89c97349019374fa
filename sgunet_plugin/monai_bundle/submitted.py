"""Fine-tuning a bundle on the scans and masks that MONAI Label lists in its config."""

import hashlib
import json
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock

from sgunet_plugin.datasets.importers.own_masks import as_content, read_organs
from sgunet_plugin.datasets.importers.published import Content, Published
from sgunet_plugin.datasets.importers.write import write_dataset
from sgunet_plugin.datasets.raw import Split, read_json
from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.files import atomic_folder, atomic_output, write_text
from sgunet_plugin.guard import digest
from sgunet_plugin.imaging.io import read_volume
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.channels import channel_files
from sgunet_plugin.inference.scans import find_scan
from sgunet_plugin.inference.spec import ModelSpec
from sgunet_plugin.threads import default_threads
from sgunet_plugin.training.network_files import TrainedNetwork

logger = logging.getLogger(__name__)

#: What fine-tuning changes in a bundle. MONAI Label watches the last.
UPDATED = ("LICENSE", "model.onnx", "configs/metadata.json", "models/model.pt")
#: A few corrected masks should adjust a model, and not make it forget its other patients.
GENTLE = {"learning_rate": 0.001, "frozen_norms": 1}


class Submitted(msgspec.Struct, frozen=True):
    image: str
    label: str


def parse_submitted(listed: Any) -> list[Submitted]:
    try:
        return msgspec.convert(listed or [], list[Submitted])
    except msgspec.ValidationError as error:
        raise InputError(f"a dataset's data must list each case's image and label files ({error})") from None


def run_name(cases: Sequence[Submitted], weights: Path) -> str:
    """The same for every process of a run, and for a run that resumes it."""
    files = [(path, Path(path).stat().st_mtime_ns) for case in cases for path in (case.image, case.label)]
    return hashlib.sha256(repr((files, digest(weights))).encode()).hexdigest()[:8]


def keeping_outputs(model: TrainedNetwork) -> dict[str, Any]:
    """Settings that leave a model its labels and their rules. MONAI Label loads the weights into the old network."""
    names, auxiliary = list(model.spec.names.values()), _auxiliary(model)
    return {
        "labels": {name: [name] for name in names} if auxiliary else None,
        "auxiliary_labels": {name: [name] for name in auxiliary},
        "piece_rules": {label.name: msgspec.to_builtins(label) for label in model.spec.labels},
    }


def write_submitted(train: list[Submitted], validation: list[Submitted], model: TrainedNetwork, folder: Path) -> None:
    """As a dataset with one fold. Of several processes, the first to come writes it."""
    spec, auxiliary = model.spec, _auxiliary(model)
    cases = {f"{n}_{Path(case.image).name.partition('.')[0]}": case for n, case in enumerate([*train, *validation], 1)}
    labels = spec.names | dict(enumerate(auxiliary, max(spec.names) + 1))
    not_labelled: dict[str, list[str]] = {}

    def content(name: str, notes: list[str]) -> Content:
        scans, mask = _read(cases[name], spec)
        not_labelled[name] = [x for x in labels.values() if canonical_name(x) not in mask.names.values()]
        return as_content(scans, mask, labels, notes)

    channels, readers = [channel.name for channel in spec.channels], {name: partial(content, name) for name in cases}
    dataset = Published(channels, list(labels.values()), None, readers, list(cases), 0, 1, values=list(labels))
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with atomic_folder(folder) as scratch:
                _, notes = write_dataset(
                    replace(dataset, not_labelled=not_labelled), scratch, 0, False, default_threads()
                )
                split = Split(list(cases)[: len(train)], list(cases)[len(train) :])
                write_text(scratch / "splits_final.json", json.dumps([msgspec.to_builtins(split)]))
            for note in notes:
                logger.warning("note: %s", note)


def update_bundle(bundle: Path, run: Path) -> None:
    """Give the bundle the run's model. The run's folder keeps the one that it had."""
    shutil.copyfile(bundle / "model.onnx", run / "before.onnx")
    for name in UPDATED:
        with atomic_output(bundle / name) as scratch:
            shutil.copyfile(run / name, scratch)
    logger.info("%s now has the new model; the earlier one is %s", bundle, run / "before.onnx")


def _auxiliary(model: TrainedNetwork) -> list[str]:
    return [f"auxiliary_{n}" for n in range(1, model.definition["out_channels"] - model.spec.outputs)]


def _read(case: Submitted, spec: ModelSpec) -> tuple[list[Volume], Volume]:
    first, *others = channel_files(Path(case.image), len(spec.channels))
    scans = [find_scan(first).read_first(), *map(read_volume, others)]
    names, organs = _segment_names(Path(case.label)) or spec.names, list(map(canonical_name, spec.names.values()))
    for name in (name for name in names.values() if canonical_name(name) not in organs):
        logger.warning("note: %s: the model has no %r, so it will not learn that segment", case.label, name)
    mask = read_organs(Path(case.label), scans[0], names, organs)
    if not mask.names:
        raise InputError(f"{case.label}: it has none of the model's labels; name its segments {', '.join(organs)}")
    return scans, mask


def _segment_names(label: Path) -> Mapping[int, str]:
    """3D Slicer numbers a label map's segments from 1, and sends their names apart, for MONAI Label's own records."""
    records = label.absolute().parent.parent.parent / "datastore_v2.json"  # the label is in labels/final
    if not records.is_file():
        return {}
    with blaming(records):
        for name, image in read_json(records, dict).get("objects", {}).items():
            stored = image.get("labels", {}).get(label.parent.name, {})
            if label.name == name + stored.get("ext", ""):
                return dict(enumerate((segment["name"] for segment in stored["info"].get("label_info", ())), 1))
    return {}
