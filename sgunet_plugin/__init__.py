"""SGU-Net for MONAI and nnU-Net. Importing this is instant: each name loads what it needs on first use."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from sgunet_plugin.errors import InputError

if TYPE_CHECKING:
    from sgunet_plugin.api import segment
    from sgunet_plugin.inference.model import Model
    from sgunet_plugin.inference.result import Result

__version__ = "0.1.0"
__all__ = ["InputError", "Model", "Result", "segment"]
_HOMES = {"Model": "inference.model", "Result": "inference.result", "segment": "api"}

# ONNX Runtime reports usage to its makers unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
