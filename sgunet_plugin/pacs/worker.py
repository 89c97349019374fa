"""The process that segments. A study that crashes it, or uses up its memory, stops nothing else."""

import gc
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Thread
from typing import Any

from sgunet_plugin.errors import InputError, failure_line
from sgunet_plugin.pacs.task import Settings, Task

STUDY_SECONDS = 1800
CRASHED = "segmenting it crashed twice, or took over half an hour; check that the node has enough memory"


class Worker:
    """One thread at a time may use it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._start()

    def run(self, task: Task) -> list[str]:
        """Returns lines for the log. A first crash may be no fault of the study's."""
        for attempt in task, task, replace(task, failure=CRASHED):
            if not self._process.is_alive():
                self._start()
            with suppress(EOFError, OSError):
                self._pipe.send(attempt)
                return self._answer()
            self._process.kill()
            self._process.join()
        raise InputError("the process that segments keeps ending; check that the node has enough memory")

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(theirs, self._settings), daemon=True)
        self._process.start()
        theirs.close()
        try:
            self._answer()
        except (EOFError, OSError):
            raise InputError("the process that segments ends as it starts; check that there is enough memory") from None

    def _answer(self) -> Any:
        if not self._pipe.poll(STUDY_SECONDS):
            raise TimeoutError
        answer = self._pipe.recv()
        if isinstance(answer, InputError):
            raise answer
        return answer


def _work(pipe: Any, settings: Settings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore")  # a library's may quote a header
    Thread(target=_end_with_parent, daemon=True).start()
    from sgunet_plugin.pacs.results import load, make_results

    with suppress(EOFError, OSError):
        pipe.send(_outcome(partial(load, settings)))
        gc.freeze()
        while True:
            pipe.send(_outcome(partial(make_results, pipe.recv(), settings)))
            gc.collect()


def _outcome(work: Callable[[], object]) -> object:
    try:
        return work()
    except Exception as error:  # its traceback could quote a header
        return InputError(failure_line(error))


def _end_with_parent() -> None:
    """Even one that was killed, lest we write into the spool of its successor."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
