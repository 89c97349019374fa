"""What MONAI does not tell a config: where it lives, what it holds, and whether an override is mistyped."""

import difflib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow

from sgunet_plugin.errors import InputError, one_line

#: Entry points and metadata, which nothing refers to.
ALWAYS_KNOWN = {"_meta_", "initialize", "run", "finalize", "imports"}


def running_workflow() -> ConfigWorkflow:
    """MONAI passes expressions nothing about their workflow, but it is always among their callers."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), ConfigWorkflow):
            return caller
        frame = frame.f_back
    raise InputError("this config needs a workflow; use `python -m monai.bundle run`, or set bundle_root")


def bundle_root() -> str:
    return str(running_workflow().config_root_path.resolve().parent)


def resolved(key: str) -> dict[str, Any]:
    """A component's `_target_` and arguments, as plain values."""
    parser = running_workflow().parser
    return {name: _plain(parser.get_parsed_content(f"{key}::{name}")) for name in parser[key] if name != "_requires_"}


def _plain(value: Any) -> Any:
    if hasattr(value, "items"):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        return value
    return [_plain(item) for item in value]


def report_errors_in_one_line() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if message := one_line(error):
            print(message, file=sys.stderr)
        else:
            previous(kind, error, traceback)

    sys.excepthook = hook


def check_overrides() -> None:
    """MONAI accepts any override. One that no config file defines and nothing refers to would do nothing."""
    workflow = running_workflow()
    config = workflow.parser.get()
    defined = set(ALWAYS_KNOWN)
    for file in workflow.config_root_path.glob("*.json"):
        if file.stem in ("train", "evaluate", "multi_gpu_train", "inference") and _is_in_use(file, config):
            defined.update(_keys(ConfigParser.load_config_file(file)))
    used = {key.replace("#", "::") for key in re.findall(r"[@%]((?:\w+(?:::|#)?)+)", repr(config))}
    for key in _keys(config):
        parent = key.rpartition("::")[0]
        if (
            key not in defined
            and (not parent or parent in defined)
            and not any(f"{k}::".startswith(f"{key}::") for k in used)
        ):
            close = difflib.get_close_matches(key, defined, n=1)
            advice = f"did you mean --{close[0]}?" if close else "see the bundle's docs/README.md for those there are"
            raise InputError(f"--{key} is not a setting of this config; {advice}")


def _is_in_use(file: Path, config: dict[str, Any]) -> bool:
    return all(re.split("::|#", key.lstrip("+"))[0] in config for key in ConfigParser.load_config_file(file))


def _keys(config: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Every id, down to components, whose constructors check their own arguments."""
    for key, value in config.items():
        yield prefix + key
        if key in ("train", "validate", "presets", "fast", "paper") and isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}::")


def choose(name: str, choice: Any, options: Any) -> Any:
    if choice not in options:
        raise InputError(f"--{name} is {choice!r}; choose one of {', '.join(options)}")
    return options[choice]
