"""What MONAI does not tell a config: where it lives, what it holds, and whether an override is mistyped."""

import difflib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc import locate
from typing import Any

import torch
from monai.bundle import ConfigComponent, ConfigParser, ConfigWorkflow

from sgunet_plugin.errors import InputError, one_line
from sgunet_plugin.workflow.settings import default_config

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
    """A component's `_target_` and arguments as plain values, with the defaults, which a later release may change."""
    parser = running_workflow().parser
    given = {name: _plain(parser.get_parsed_content(f"{key}::{name}")) for name in parser[key] if name != "_requires_"}
    target: Any = ConfigComponent({"_target_": given.pop("_target_")}).resolve_module_name()
    target = locate(target) if isinstance(target, str) else target
    parameters = inspect.signature(target).parameters.values()
    defaults = {
        p.name: _plain(p.default) for p in parameters if isinstance(p.default, int | float | str | tuple | list)
    }
    kind = getattr(target, "func", target)
    return {"_target_": f"{kind.__module__}.{kind.__qualname__}"} | defaults | given


def _plain(value: Any) -> Any:
    if hasattr(value, "items"):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        return value
    return [_plain(item) for item in value]


def explain(error: BaseException) -> str | None:
    """One line for bad input, or for an override that a component does not take."""
    if isinstance(error.__cause__, TypeError) and "unexpected keyword argument" in str(error.__cause__):
        return f"error: {error.__cause__}; correct the override"
    return one_line(error)


def report_errors_in_one_line() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if message := explain(error):
            print(message, file=sys.stderr)
        elif kind is not KeyboardInterrupt:
            previous(kind, error, traceback)

    sys.excepthook = hook


def check_overrides() -> None:
    """MONAI accepts any setting. One that our configs do not define and nothing refers to would do nothing."""
    workflow = running_workflow()
    config = workflow.parser.get()
    defined = set(ALWAYS_KNOWN)
    for file in workflow.config_root_path.glob("*.json"):
        if file.stem in ("train", "evaluate", "multi_gpu_train", "inference"):
            defined.update(_keys(_settings_in(file, config)))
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


def _settings_in(file: Path, config: dict[str, Any]) -> dict[str, Any]:
    """If `config` uses this copy of one of our files: our settings in it, and the user's comments and entry points."""
    content = ConfigParser.load_config_file(file)
    if not all(re.split("::|#", key.lstrip("+"))[0] in config for key in content):
        return {}
    ours = default_config(file.stem)
    return {
        key: value
        for key, value in content.items()
        if key in ours or key.startswith("_") or re.search("[$@%]", str(value))
    }


def _keys(config: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Every id, down to components, whose constructors check their own arguments."""
    for key, value in config.items():
        yield prefix + key
        if key in ("train", "validate", "presets", "fast", "paper", "vnet") and isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}::")


def choose(name: str, choice: Any, options: Any) -> Any:
    if choice not in options:
        raise InputError(f"--{name} is {choice!r}; choose one of {', '.join(options)}")
    return options[choice]


def is_on(name: str, value: Any) -> bool:
    """The command line gives `false` as text, which Python would take as true."""
    return choose(name, str(value).lower(), {"true": True, "false": False, "1": True, "0": False})


def check_positive(whole: bool, **settings: Any) -> None:
    for name, value in settings.items():
        number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
        if value is not None and not (number and value > 0):
            raise InputError(f"--{name} is {value!r}; give a positive {'whole ' * whole}number")


def check_device(device: Any) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError):
        raise InputError(f"--device is {device}, which torch cannot use here; use --device cpu") from None


def check_given(**settings: Any) -> None:
    for name in (name for name, value in settings.items() if value is None):
        raise InputError(f"--{name} was not given; add it to the command")
