"""What a model file holds besides its network and its spec: a first pass, and a checksum."""

import base64
import binascii
import hashlib
import zlib
from collections.abc import Mapping

from sgunet_plugin.errors import InputError

FIRST_PASS_KEY = "sgunet_first_pass"
#: How protobuf encodes one more entry of ONNX metadata, up to its value of eight characters.
CHECKSUM_ENTRY = b"\x72\x18\x0a\x0csgunet_crc32\x12\x08"
CHECKSUM_LENGTH = 8


def sealed(content: bytes) -> bytes:
    """With its checksum as a last entry of metadata. Weights that are damaged would otherwise still run."""
    return content + CHECKSUM_ENTRY + b"%08x" % zlib.crc32(content)


def checked_digest(content: bytes) -> str:
    """The SHA-256 of a file that has no checksum, as those of format 1 have none, or the right one."""
    end = len(content) - len(CHECKSUM_ENTRY) - CHECKSUM_LENGTH
    if content.startswith(CHECKSUM_ENTRY, end) and content[-CHECKSUM_LENGTH:] != b"%08x" % zlib.crc32(
        memoryview(content)[:end]
    ):
        raise InputError("it is damaged, or was changed after export: its checksum is wrong; copy or export it again")
    return hashlib.sha256(content).hexdigest()


def with_first_pass(content: bytes | None) -> dict[str, str]:
    return {FIRST_PASS_KEY: base64.b64encode(content).decode()} if content else {}


def first_pass_in(metadata: Mapping[str, str]) -> bytes | None:
    """The first pass's own model file."""
    try:
        return base64.b64decode(metadata.get(FIRST_PASS_KEY, "")) or None
    except (binascii.Error, ValueError):
        raise InputError("its first pass is damaged; copy or export it again") from None
