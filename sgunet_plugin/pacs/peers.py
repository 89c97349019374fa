"""Whom the node talks to, and how it proves who it is."""

import re
import socket
import ssl
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from sgunet_plugin.errors import InputError

#: What DICOM allows in an application entity's title, less spaces at its ends.
TITLE = r"(?! )[ -\[\]-~]{1,16}(?<! )"
#: How long a peer may keep us waiting.
PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Peer:
    title: str
    host: str
    port: int = 0


def parse_peer(text: str, option: str, with_port: bool) -> Peer:
    """`AET@HOST` or `AET@HOST:PORT`. An IPv6 address goes in brackets."""
    found = re.fullmatch(rf"({TITLE})@([\w.-]+|\[[\w:.%]+\])" + r":([0-9]{1,5})" * with_port, text)
    if not found or (with_port and not 0 < int(found[3]) < 2**16):
        example = "ORTHANC@127.0.0.1" + ":4242" * with_port
        raise InputError(f"{option} must be like {example}, with a title of up to 16 characters, not {text!r}")
    return Peer(found[1], found[2].strip("[]"), int(found[3]) if with_port else 0)


def addresses(host: str) -> set[IPv4Address | IPv6Address]:
    try:
        found = {ip_address(info[4][0]) for info in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        raise InputError(f"there is no host called {host!r}; check the name, or give its address") from None
    return {getattr(address, "ipv4_mapped", None) or address for address in found}


def tls_context(purpose: ssl.Purpose, certificate: Path, key: Path, authority: Path) -> ssl.SSLContext:
    """Both sides must show a certificate that `authority` has signed."""
    try:
        context = ssl.create_default_context(purpose, cafile=authority)
        context.load_cert_chain(certificate, key, password="")  # a service cannot be asked for one
    except OSError as error:
        raise InputError(
            f"TLS cannot use {certificate}, {key} and {authority} ({error.strerror}); "
            "give PEM files, and the certificate's own key with no password"
        ) from None
    context.verify_mode = ssl.CERT_REQUIRED
    return context
