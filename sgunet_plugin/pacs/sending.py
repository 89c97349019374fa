"""Storing results in the archive."""

import socket
import ssl
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydicom import dcmread, uid
from pynetdicom import AE, evt
from pynetdicom.status import code_to_category

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.dicom.elements import quiet_pydicom
from sgunet_plugin.pacs.peers import PATIENCE_SECONDS, Peer

CONNECT_SECONDS = 10
DUPLICATE = 0x0111


@quiet_pydicom()
def send(files: Sequence[Path], title: str, archive: Peer, tls: ssl.SSLContext | None) -> None:
    """Each file is deleted once the archive has it. One that it refuses does not hold back the others."""
    datasets = {file: dcmread(file) for file in files}
    entity = AE(title)
    entity.connection_timeout, entity.dimse_timeout = CONNECT_SECONDS, PATIENCE_SECONDS
    for sop_class in dict.fromkeys(dataset.SOPClassUID for dataset in datasets.values()):
        entity.add_requested_context(sop_class, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
    association = entity.associate(
        archive.host,
        archive.port,
        ae_title=archive.title,
        tls_args=(tls, archive.host) if tls else None,
        evt_handlers=[(evt.EVT_CONN_OPEN, tune_caller)],
    )
    if association.is_rejected:
        raise InputError(f"the archive rejects the call; check that it is {archive.title}, and that it knows {title}")
    if not association.is_established and not association.rejected_contexts:
        raise InputError("the archive does not answer" + (", or TLS fails" if tls else ""))
    accepted = {context.abstract_syntax for context in association.accepted_contexts}
    refusals = []
    try:
        for file, dataset in datasets.items():
            kind = dataset.SOPClassUID
            if kind not in accepted:
                refusals.append(f"does not take {kind.name}; enable that there, or leave it out of --results")
            elif not association.is_established or (status := association.send_c_store(dataset).get("Status")) is None:
                raise InputError("the archive has stopped answering")
            elif status == DUPLICATE or code_to_category(status) in ("Success", "Warning"):
                file.unlink()
            else:
                refusals.append(f"refuses {kind.name} with status {status:04X}; see its log")
    finally:
        with suppress(OSError):
            association.release()
    if refusals:
        raise InputError(f"the archive {refusals[0]}")


def tune_caller(event: Any) -> None:
    """pynetdicom would wait for ever on an archive that stops in the middle of a message."""
    # Its idle thread, which polls for requests, can take our answer on a busy machine. We serve no requests here.
    receive = event.assoc.dimse.get_msg
    event.assoc.dimse.get_msg = lambda block=False: receive(block) if block else (None, None)
    connection = event.assoc.dul.socket.socket
    connection.settimeout(PATIENCE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
