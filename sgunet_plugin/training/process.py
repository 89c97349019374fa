"""Readying a process to train, alone or as one of several."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from ignite.distributed import get_rank
from monai.utils import set_determinism

from sgunet_plugin.errors import InputError
from sgunet_plugin.startup import keep_freed_memory
from sgunet_plugin.threads import default_threads


def checked_device(name: object) -> torch.device:
    """None is this process's GPU, if there is one."""
    own_gpu = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        return torch.empty(0, device=str(name or (own_gpu if torch.cuda.is_available() else "cpu"))).device
    except (RuntimeError, AssertionError, TypeError):
        raise InputError(f"--device is {name}, which torch cannot use here; use --device cpu") from None


@contextmanager
def training_process(device: torch.device, seed: int) -> Iterator[None]:
    """Under torchrun, this joins the other processes."""
    joins = "RANK" in os.environ and not dist.is_initialized()
    keep_freed_memory()
    set_determinism(seed)
    if device.type == "cpu":
        torch.set_num_threads(default_threads())
    else:
        torch.cuda.set_device(device.index or 0)
        # Upsampling's gradient does not repeat exactly on a GPU, whichever kernels cuDNN uses.
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
    if joins:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    if get_rank():
        logging.getLogger("sgunet_plugin").setLevel(logging.WARNING)
    try:
        yield
    finally:
        if joins:
            dist.destroy_process_group()
