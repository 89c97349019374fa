"""A node, an archive and a sender, all on loopback, for tests and benchmarks."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager

from pydicom import uid
from pynetdicom import AE, evt

from sgunet_plugin.pacs.sending import tune_caller

RESULT_CLASSES = [
    *(uid.SegmentationStorage, uid.EnhancedSRStorage, uid.SecondaryCaptureImageStorage),
    *(uid.RTStructureSetStorage, uid.BasicTextSRStorage),
]


def wait_for(condition, seconds=120, explain=str):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.02)
    return found


class Archive:
    """It keeps what it is sent, and when that came. While it is not `open`, it answers "out of resources"."""

    def __init__(self, tls=None):
        self.received, self.times, self.open = [], [], True
        entity = AE("ARCHIVE")
        for sop_class in RESULT_CLASSES:
            entity.add_supported_context(sop_class)
        handlers = [(evt.EVT_C_STORE, self._store)]
        self._server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers, ssl_context=tls)
        self.address = f"ARCHIVE@127.0.0.1:{self._server.server_address[1]}"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._server.ae.shutdown()

    def of(self, image):
        return [result for result in list(self.received) if result.StudyInstanceUID == image.StudyInstanceUID]

    def _store(self, event):
        if not self.open:
            return 0xA700
        dataset = event.dataset
        dataset.file_meta = event.file_meta
        self.times.append(time.monotonic())
        self.received.append(dataset)
        return 0


class Node:
    def __init__(self, process, folder):
        self.process, self.spool, self._log = process, folder / "spool", folder / "node.log"
        self.port = int(self.wait_for_log(r"listening as SGUNET@127.0.0.1:(\d+)")[1])

    @property
    def log(self):
        return self._log.read_text()

    @property
    def images(self):
        return list(self.spool.glob("studies/*/*/*"))

    def wait_for(self, condition, seconds=120):
        found = wait_for(lambda: condition() or self.process.poll() is not None, seconds, lambda: self.log)
        assert self.process.poll() is None, self.log
        return found

    def wait_for_log(self, pattern):
        return self.wait_for(lambda: re.search(pattern, self.log))

    def wait_until_done(self, seconds=120):
        self.wait_for(lambda: not any(any((self.spool / own).iterdir()) for own in ("studies", "scratch")), seconds)


@contextmanager
def running_node(folder, archive, *options, port=0):
    """The real command. It ends with `kill -9`."""
    command = ["serve", "--spool", folder / "spool", "--send-to", archive, "--port", port, *options]
    with (
        (folder / "node.log").open("w") as log,
        subprocess.Popen([sys.executable, "-m", "sgunet_plugin", *map(str, command)], stdout=log, stderr=log) as node,
    ):
        try:
            yield Node(node, folder)
        finally:
            node.kill()


@contextmanager
def calling(node, kinds, title="SCANNER", tls=None):
    """An association. `kinds` are pairs of a SOP class and a transfer syntax."""
    entity = AE(title)
    for kind in kinds:
        entity.add_requested_context(*kind)
    tls_args = tls and (tls, "127.0.0.1")
    handlers = [(evt.EVT_CONN_OPEN, tune_caller)]
    association = entity.associate("127.0.0.1", node.port, ae_title="SGUNET", tls_args=tls_args, evt_handlers=handlers)
    try:
        yield association
    finally:
        association.release()


def send(node, images, **options):
    """The status of each."""
    with calling(
        node, {(one.SOPClassUID, one.file_meta.TransferSyntaxUID) for one in images}, **options
    ) as association:
        return [association.send_c_store(image).get("Status") for image in images]
