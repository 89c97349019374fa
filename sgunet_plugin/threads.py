"""How many cores we may use, and spreading array work over them."""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from sgunet_plugin.errors import InputError

#: The networks are too small to gain from more.
MOST_USEFUL_THREADS = 8
LIMIT_VARIABLES = ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK", "NSLOTS", "NCPUS", "LSB_DJOB_NUMPROC")
#: cgroups v2 and v1. loky reads these too, but takes some 30 ms to import.
QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])

Item = TypeVar("Item")
Done = TypeVar("Done")


def default_threads(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The tightest of the CPU affinity, a container's quota and a scheduler's allowance."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits += [int(text) for name in LIMIT_VARIABLES if (text := os.environ.get(name, "")).isdigit()]
    for names in QUOTA_FILES:
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            limits.append(math.ceil(int(quota) / int(period)))
    return min(MOST_USEFUL_THREADS, *(limit for limit in limits if limit > 0))


def checked_threads(threads: int | None) -> int:
    if threads is not None and threads < 1:
        raise InputError(f"threads must be at least 1, not {threads}")
    return threads or default_threads()


def for_each(work: Callable[[Item], Done], items: Iterable[Item], threads: int) -> list[Done]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))
