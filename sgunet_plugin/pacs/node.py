"""The node's three jobs, each in a thread: receiving images, making results, and delivering them."""

import logging
import shutil
import ssl
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pynetdicom import _config

from sgunet_plugin.errors import failure_line
from sgunet_plugin.pacs.peers import Peer, tls_context
from sgunet_plugin.pacs.receiving import listen, log
from sgunet_plugin.pacs.sending import send
from sgunet_plugin.pacs.spool import Spool, Study
from sgunet_plugin.pacs.task import Settings, Task
from sgunet_plugin.pacs.worker import Worker

#: Work begins after this share of the quiet time, so that its results are ready when that ends.
HEAD_START = 0.3
MAX_DELAY_SECONDS = 300


@dataclass(frozen=True)
class Node:
    """`quiet` and `keep` are seconds. `tls` is a certificate, its key and the authority, or nothing."""

    own: Peer
    archive: Peer
    allowed: Sequence[Peer]
    tls: Sequence[Path]
    spool: Spool
    settings: Settings
    quiet: float
    keep: float

    def serve(self) -> None:
        """For ever. It takes over the process's logging, and no way of stopping it loses an image."""
        _log_only_our_own_words()
        purposes = ssl.Purpose.CLIENT_AUTH, ssl.Purpose.SERVER_AUTH
        as_server, as_client = (tls_context(purpose, *self.tls) if self.tls else None for purpose in purposes)
        with listen(self.own, self.spool, self.allowed, as_server) as receiver:
            worker = Worker(self.settings)
            address = f"{self.own.title}@{self.own.host}:{receiver.server_address[1]}"
            log.info("listening as %s; unfinished studies: %d", address, len(self.spool))
            self._start(self._due_for_work, lambda study: self._make(study, worker))
            self._start(self._due_for_delivery, lambda study: self._deliver(study, as_client))
            receiver.serve_forever()

    def _start(self, due: Callable[[Study], float | None], step: Callable[[Study], None]) -> None:
        def repeat() -> None:
            while True:
                with self.spool.next_study(due) as study:
                    try:
                        step(study)
                        study.failures = 0
                    except Exception as error:
                        delay = min(2**study.failures, MAX_DELAY_SECONDS)
                        study.failures, study.not_before = study.failures + 1, time.monotonic() + delay
                        log.warning("%s: %s. Trying again in %d s", study, failure_line(error), delay)

        threading.Thread(target=repeat, daemon=True).start()

    def _due_for_work(self, study: Study) -> float | None:
        return None if study.made_for == study.arrived else study.arrived + HEAD_START * self.quiet

    def _due_for_delivery(self, study: Study) -> float | None:
        return study.arrived + self.quiet if study.made_for == study.arrived else None

    def _make(self, study: Study, worker: Worker) -> None:
        arrived, count, results = study.arrived, len(study.sizes), self.spool.scratch()
        try:
            lines = worker.run(Task(self.spool.folder(study), results, self.spool.seen(study)))
        except Exception:
            shutil.rmtree(results, ignore_errors=True)
            raise
        self.spool.set_results(study, results)
        study.made_for, study.delivered, study.unsaid = arrived, False, [f"received {count} images", *lines]

    def _deliver(self, study: Study, tls: ssl.SSLContext | None) -> None:
        """A delivered study is due once more, to be deleted."""
        if study.delivered:
            return self.spool.forget(study)
        while study.unsaid:
            log.info("%s: %s", study, study.unsaid.pop(0))
        if files := sorted(study.results.glob("*.dcm") if study.results else ()):
            send(files, self.own.title, self.archive, tls)
            log.info("%s: delivered", study)
        self.spool.set_results(study, None)
        study.delivered = True
        if study.made_for == study.arrived:
            study.not_before = time.monotonic() + self.keep


def _log_only_our_own_words() -> None:
    """The libraries' logs, warnings and exceptions all quote what was received."""
    _config.LOG_HANDLER_LEVEL = "none"
    warnings.simplefilter("ignore")
    threading.excepthook = lambda failure: log.warning("a connection ended with %s", failure.exc_type.__name__)
    handler = logging.StreamHandler()
    handler.addFilter(logging.Filter(log.name))
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", handlers=[handler], force=True)
    log.setLevel(logging.INFO)
