"""A run's settings, and which differences keep it from resuming."""

import json
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any

#: What a run may change when it resumes. The data is compared by its content instead.
FREE_SETTINGS = {
    *("_meta_", "bundle_root", "data_root", "dataset_dir", "extra_dataset_dir", "output_dir"),
    *("device", "workers", "run", "training"),
}


def default_config(name: str) -> dict[str, Any]:
    return json.loads((files("sgunet_bundle") / "configs" / f"{name}.json").read_bytes())


def record(config: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting as text, by its id, and the ids that are not at this release's default."""
    values, usual = dict(_flattened(config)), dict(_flattened(default_config("train")))
    return {"values": values, "chosen": _differing(usual, values)}


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The options that the user has changed, and the ids whose default a release has."""
    chosen = {*then["chosen"], *now["chosen"]}
    changed = _differing(then["values"], now["values"])
    had = {key: then["values"].get(key, "none") if key in then["chosen"] else "the default" for key in changed}
    options = [f"--{key} (it had {had[key]})" for key in changed if key in chosen]
    return options, [key for key in changed if key not in chosen]


def _differing(one: dict[str, str], other: dict[str, str]) -> list[str]:
    return [key for key in one | other if one.get(key) != other.get(key)]


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        yield key, json.dumps(value, default=str).replace("::", "#")  # MONAI respells references as it parses
        return
    for name, item in value.items():
        if key or name not in FREE_SETTINGS:
            yield from _flattened(item, f"{key}#{name}" if key else name)
