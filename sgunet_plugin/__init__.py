"""SGU-Net for MONAI and nnU-Net. Importing this is instant: `segment` loads what it needs on first use."""

import os
from typing import TYPE_CHECKING, Any

from sgunet_plugin.errors import InputError

if TYPE_CHECKING:
    from sgunet_plugin.api import segment

__version__ = "0.1.0"
__all__ = ["InputError", "segment"]

# ONNX Runtime reports usage to its makers unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def __getattr__(name: str) -> Any:
    if name == "segment":
        from sgunet_plugin.api import segment

        return segment
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
