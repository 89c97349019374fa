"""Starting and ending quickly. These change the whole process, so they are for commands, not for the Python API."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def own_process() -> Iterator[None]:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # else numpy starts an idle thread for every core
    yield
    gc.freeze()  # spares the interpreter its last searches for garbage


def import_without(module: str, *optional: str) -> None:
    """Keep a library from loading optional ones that we do not use, which would more than double its import time."""
    hidden = [name for name in optional if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import_module(module)
    finally:
        for name in hidden:
            del sys.modules[name]
