"""Working through cases on several threads, with a progress bar."""

from collections.abc import Callable, Collection
from typing import TypeVar

from tqdm import tqdm
from tqdm.contrib.concurrent import thread_map

Case = TypeVar("Case")
Done = TypeVar("Done")


def map_cases(work: Callable[[Case], Done], cases: Collection[Case], threads: int, title: str) -> list[Done]:
    """The results in order. The first case to fail cancels those that have not started."""
    bar = {"desc": title, "leave": False, "unit": "case", "disable": None}
    return thread_map(work, cases, max_workers=threads, tqdm_class=tqdm, **bar)
