"""Working through cases on several threads, with a progress bar."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

Case = TypeVar("Case")
Result = TypeVar("Result")


def map_cases(work: Callable[[Case], Result], cases: Collection[Case], threads: int, title: str) -> list[Result]:
    """The results in order. The first case to fail cancels those that have not started."""
    with ThreadPoolExecutor(threads) as pool:
        try:
            return list(tqdm(pool.map(work, cases), title, len(cases), leave=False, unit="case", disable=None))
        finally:
            pool.shutdown(cancel_futures=True)
