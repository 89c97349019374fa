"""Between a config's ids and a run's settings."""

import difflib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow

from sgunet_plugin.errors import InputError, exit_with_one_line
from sgunet_plugin.monai_bundle.template import default_config
from sgunet_plugin.training.settings import Settings, parse_settings

#: The settings whose id is not their name.
IDS = {
    "epochs": "train::trainer::max_epochs",
    "patch": "train::patch",
    "augmentations": "train::augmentations",
    "network_options": "network_def",
    "shape_options": "shape_guidance_def",
}
TRACKING_IDS = ("tracking_uri", "experiment_name", "run_name")
#: What MONAI itself adds to a config, or looks for in it.
MONAI_IDS = {"initialize", "finalize", "save_execute_config", *TRACKING_IDS}


def _caller(class_name: str) -> Any:
    """MONAI tells a config neither where it lies nor what was overridden, but its parser is among our callers."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if any(base.__name__ == class_name for base in type(caller).__mro__):
            return caller
        frame = frame.f_back
    return None


def running_workflow() -> ConfigWorkflow:
    if (workflow := _caller("ConfigWorkflow")) is None:
        raise InputError("this config needs a workflow; use `python -m monai.bundle run`, or set bundle_root")
    return workflow


def bundle_root() -> str:
    if (operator := _caller("MonaiBundleInferenceOperator")) is None:
        return str(running_workflow().config_root_path.resolve().parent)
    if not operator.bundle_path.is_dir():
        raise InputError(f"{operator.bundle_path}: TorchScript holds only the network; give the bundle's folder")
    return str(operator.bundle_path)


@contextmanager
def entry_point() -> Iterator[ConfigParser]:
    """Bad input ends MONAI's command with one line, and reaches a Python caller as an exception."""
    main = getattr(sys.modules["__main__"].__spec__, "parent", None)
    with exit_with_one_line() if main == "monai.bundle" else nullcontext():
        try:
            yield running_workflow().parser
        except RuntimeError as error:
            if isinstance(error.__cause__, TypeError) and "unexpected keyword argument" in str(error.__cause__):
                raise InputError(f"{error.__cause__}; correct the override") from None
            raise


def read_settings(parser: ConfigParser, **replaced: Any) -> Settings:
    values = {name: setting(parser, name) for name in Settings.__struct_fields__ if name not in replaced}
    return parse_settings(values | replaced)


def setting(parser: ConfigParser, name: str) -> Any:
    key = IDS.get(name, name)
    if key not in parser:
        return None
    if name == "loss":  # as declared, so that it can be saved and compared
        return parser[key] if isinstance(parser[key], Mapping | None) else {"expression": parser[key]}
    if name == "network_options":
        given = [option for option in parser[key] if option not in ("_target_", "trained")]
        return {option: _plain(parser.get_parsed_content(f"{key}::{option}")) for option in given}
    return _plain(parser.get_parsed_content(key))


def _plain(value: Any) -> Any:
    """MONAI wraps a config's lists and mappings in types of its own."""
    if hasattr(value, "items"):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        return value
    return [_plain(item) for item in value]


def with_settings(config: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """The config that repeats a run."""
    parser = ConfigParser(config)
    for name, value in settings.chosen().items():
        key = name if name == "epochs" else IDS.get(name, name)
        if name == "loss":
            parser[key] = value.get("expression", value)
        else:
            parser[key] = parser[key] | value if name == "network_options" else as_text(value)
    return parser.get()


def as_text(value: Any) -> Any:
    """MONAI runs a string that starts with `$`, and follows one with `@` or `%`. Users' names must stay text."""
    if isinstance(value, dict):
        return {key: as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_text(item) for item in value]
    return f" {value}" if isinstance(value, str) and value.startswith(("$", "@", "%")) else value


def check_overrides(*names: str) -> None:
    """MONAI accepts any setting. One that our configs of these names lack, and nothing refers to, would do nothing."""
    with entry_point() as parser:
        config = parser.get()
        defined = MONAI_IDS.union(*(_ids(default_config(name)) for name in names))
        used = {key.replace("#", "::") for key in re.findall(r"[@%]((?:\w+(?:::|#)?)+)", repr(config))}
        for key in _ids(config):
            if key in defined or key.startswith("_") or any(f"{one}::".startswith(f"{key}::") for one in used):
                continue
            close = difflib.get_close_matches(key, defined, n=1, cutoff=0.75)
            if close or not re.search("[$@%]", str(parser[key])):  # else an entry point of the user's own
                advice = (
                    f"did you mean --{close[0]}?" if close else "see the bundle's docs/README.md for those there are"
                )
                raise InputError(f"--{key} is not a setting of this config; {advice}")


def _ids(config: Mapping[str, Any]) -> Iterator[str]:
    """Down to components and settings, which check their own parts."""
    for key, value in config.items():
        yield key
        if key in ("train", "validate") and isinstance(value, dict):
            yield from (f"{key}::{part}" for part in value)
