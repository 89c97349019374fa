"""Saving torch state so that a crash cannot damage it, and loading it so that it cannot run code."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

from sgunet_plugin.errors import InputError
from sgunet_plugin.files import atomic_output


def save_atomically(state: Any, path: Path) -> None:
    buffer = io.BytesIO()  # torch would report a full disk as an internal error
    torch.save(state, buffer)
    with atomic_output(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def load_safely(path: Path) -> Any:
    content = path.read_bytes()
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError):
        raise InputError(f"{path}: it is damaged, or holds more than weights; use a checkpoint of ours") from None
