"""Savings that change the whole process, so they are for commands and training, not for `sgunet_plugin.segment`."""

import ctypes
import gc
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -3, -4, -8
#: Of address space, which costs nothing until it is used.
HUGE_HEAP_BYTES = 400 << 20


@contextmanager
def own_process() -> Iterator[None]:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # else numpy starts an idle thread for every core
    yield
    gc.freeze()  # spares the interpreter its last searches for garbage


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """For work that leaves little garbage, where searching the libraries' tables for some is time lost."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """glibc hands large buffers back to the kernel, so the next stage or step would pay to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_ARENA_MAX, 1)  # so that one thread can reuse what another freed
        libc.valloc.restype = ctypes.c_void_p
        heap = ctypes.c_void_p(libc.valloc(HUGE_HEAP_BYTES))
        libc.madvise(heap, HUGE_HEAP_BYTES, mmap.MADV_HUGEPAGE)  # far fewer faults, for ONNX Runtime's buffers too
        libc.free(heap)


def keep_no_more_memory() -> None:
    """Kept memory fragments, to over twice what is in use. From now on, large buffers that do not fit are not kept."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, -1)
        mallopt(M_MMAP_THRESHOLD, 2**20)
        mallopt(M_MMAP_MAX, 2**16)


def import_without(module: str, *optional: str) -> None:
    """Keep a library from loading optional ones that we do not use, which would more than double its import time."""
    hidden = [name for name in optional if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import_module(module)
    finally:
        for name in hidden:
            del sys.modules[name]
