"""Fitting into the SDK's surroundings: its native libraries, and where it keeps models."""

import ctypes
import warnings
from importlib import import_module
from pathlib import Path

from sgunet_plugin.errors import InputError, needing_extra
from sgunet_plugin.inference.shipped import SHIPPED

#: A packaged app's model variable names this folder even if no model was packaged.
PACKAGED_MODELS = Path("/opt/holoscan/models")


def load_sdk() -> None:
    """Holoscan links to the CUDA runtime even with no GPU. The extra's wheel has it, off the loader's path."""
    with needing_extra("deploy"):
        cuda = Path(import_module("nvidia.cu13").__path__[0])
        ctypes.CDLL(str(cuda / "lib" / "libcudart.so.13"), ctypes.RTLD_GLOBAL)
        warnings.filterwarnings("ignore", "Current stack size")  # its advice is for deep graphs; ours has two operators
        import_module("monai.deploy.core")


def find_model(given: str) -> str | Path | None:
    """None stands for the shipped model of the scan's modality."""
    path = Path(given)
    if not given or (path == PACKAGED_MODELS and not any(path.glob("*"))):
        return None
    if given in SHIPPED or not path.is_dir() or (path / "model.onnx").is_file():
        return given
    files = sorted(path.rglob("*.onnx"))  # the packager gives each model a folder of its own
    if len(files) != 1:
        raise InputError(f"{path}: it holds {len(files)} .onnx files; give the model file itself")
    return files[0]
