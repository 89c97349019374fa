"""Answering C-ECHO and C-STORE."""

import logging
import re
import socket
import ssl
from collections.abc import Sequence
from io import BytesIO
from typing import Any

from pydicom import dcmread, uid
from pynetdicom import AE, AllStoragePresentationContexts, build_context, evt
from pynetdicom.transport import ThreadedAssociationServer

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.dicom.derived import PRODUCT
from sgunet_plugin.imaging.dicom.elements import is_other_object, numbers, quiet_pydicom, text
from sgunet_plugin.pacs.peers import PATIENCE_SECONDS, Peer, addresses
from sgunet_plugin.pacs.spool import Spool, digest

log = logging.getLogger("sgunet")

SUCCESS, OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0, 0xA700, 0xC000
#: Rejected for good, by the user, because the caller's title is not recognised.
UNKNOWN_CALLER = (1, 1, 3)
VERIFICATION = "1.2.840.10008.1.1"
CLASSES = {VERIFICATION, *(context.abstract_syntax for context in AllStoragePresentationContexts)}
#: In order of preference, so that no sender is led to compress with loss.
SYNTAXES = [
    *(uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.RLELossless),
    *(uid.JPEGLSLossless, uid.JPEGLosslessSV1, uid.JPEGLossless, uid.JPEG2000Lossless),
    *(uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.JPEG2000, uid.HTJ2K, uid.JPEGLSNearLossless),
    *(uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit),
]
MAX_SENDERS, MAX_PDU_BYTES = 32, 2**20


class Receiver(ThreadedAssociationServer):
    """pynetdicom's own server would shake hands for TLS where it accepts, so one silent caller would stop it."""

    daemon_threads, request_queue_size = True, MAX_SENDERS
    spool: Spool
    tls: ssl.SSLContext | None
    #: The addresses that each title may call from. With none, anyone may call.
    allowed: Sequence[tuple[str, set]]

    def admits(self, host: str, title: str | None = None) -> bool:
        caller = addresses(host)
        if not self.allowed or any(caller & hosts and title in (None, own) for own, hosts in self.allowed):
            return True
        log.warning("turned away a caller from %s, whose %s is not in --allow", host, "title" if title else "address")
        return False

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self.admits(client_address[0])

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(PATIENCE_SECONDS)
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().finish_request(self.tls.wrap_socket(request, server_side=True) if self.tls else request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.warning("a caller from %s could not connect%s", client_address[0], "; check its TLS" if self.tls else "")

    def negotiate(self, event: evt.Event) -> None:
        """Only the classes that are asked for are offered, since pynetdicom copies all of ours for each caller."""
        caller: Any = event.assoc.requestor
        if not self.admits(caller.address, caller.primitive.calling_ae_title):
            event.assoc.acse.send_reject(*UNKNOWN_CALLER)
            event.assoc.kill()
            return
        asked = {context.abstract_syntax for context in caller.requested_contexts} & CLASSES
        event.assoc.acceptor.supported_contexts = [build_context(name, list(SYNTAXES)) for name in asked]

    def store(self, event: evt.Event) -> int:
        try:
            content = event.encoded_dataset()
            names = _names(content)
        except Exception:  # pydicom fails in many ways on damaged bytes
            log.warning("turned away an object that is corrupt, or has no valid StudyInstanceUID")
            return CANNOT_UNDERSTAND
        try:
            if names:
                self.spool.add(*names, content)
        except OSError as error:
            log.warning("turned away an image: %s", error.strerror)
            return OUT_OF_RESOURCES
        return SUCCESS


def listen(own: Peer, spool: Spool, allowed: Sequence[Peer], tls: ssl.SSLContext | None) -> Receiver:
    if not allowed and not all(address.is_loopback for address in addresses(own.host)):
        raise InputError(f"other machines can reach {own.host}; name each sender with --allow AET@HOST")
    callers = [(peer.title, addresses(peer.host)) for peer in allowed]
    entity = AE(own.title)
    entity.maximum_associations, entity.maximum_pdu_size, entity.require_called_aet = MAX_SENDERS, MAX_PDU_BYTES, True
    entity.add_supported_context(VERIFICATION)
    try:
        server: Any = entity.make_server((own.host, own.port), server_class=Receiver)
    except OSError as error:
        raise InputError(
            f"cannot listen on {own.host}:{own.port} ({error.strerror}); change --host or --port"
        ) from None
    server.spool, server.tls, server.allowed = spool, tls, callers
    server.bind(evt.EVT_REQUESTED, server.negotiate)
    server.bind(evt.EVT_C_STORE, server.store)
    return server


@quiet_pydicom()
def _names(content: bytes) -> tuple[str, str, str] | None:
    """The study's, the series' and the image's in the spool. There are none for a result of ours, or for no image."""
    dataset = dcmread(BytesIO(content), stop_before_pixels=True)
    if is_other_object(uid.UID(text(dataset, "SOPClassUID"))) or text(dataset, "Manufacturer") == PRODUCT:
        return None
    if not re.fullmatch(r"[0-9.]{1,64}", study := text(dataset, "StudyInstanceUID")):
        raise ValueError("no archive could file a result")
    # Anonymisers may give several slices one UID, and none may replace another.
    image = text(dataset, "SOPInstanceUID"), *(numbers(dataset, k) for k in ("InstanceNumber", "ImagePositionPatient"))
    return digest(text(dataset, "PatientID"), study), digest(text(dataset, "SeriesInstanceUID")), digest(*image)
