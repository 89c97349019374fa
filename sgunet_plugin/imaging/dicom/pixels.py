"""Decoding one file's frames, and saying why that failed."""

import math
import re
from collections.abc import Iterator
from io import BytesIO
from typing import Any, BinaryIO

import numpy as np
from pydicom import dcmread, uid
from pydicom.pixels import get_decoder, iter_pixels

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.dicom import jpeg
from sgunet_plugin.imaging.dicom.elements import DAMAGED, unreadable
from sgunet_plugin.imaging.dicom.headers import Slice

READABLE = {*jpeg.CODECS, uid.RLELossless, *uid.UncompressedTransferSyntaxes}


def decode(image: Slice, frames: set[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield these frames of the file that `image` is in, one at a time."""
    syntax, missing, cause = image.pixels.syntax, set(frames), DAMAGED
    if syntax not in READABLE:
        known = syntax.type == "Transfer Syntax"
        cause = f"is {syntax.name}, which cannot be read" if known else "has an invalid or private TransferSyntaxUID"
        raise InputError(f"{image.source.name} {cause}; export it again, uncompressed")
    try:
        with image.source.open() as file:
            is_streamed = not image.source.member or (image.frame is not None and not syntax.is_encapsulated)
            stream = file if is_streamed else BytesIO(file.read())
            for frame, pixels in enumerate(_frames(image, stream)):
                if frame in missing and pixels.shape == image.shape:
                    missing.remove(frame)
                    yield frame, pixels
            while image.source.member and file.read(2**20):  # at its end, a zip's member is compared with its CRC
                pass
    except Exception as error:  # each codec fails in its own way
        missing, cause = frames, unreadable(error) or _cause(error, syntax)
    if missing:
        raise InputError(f"{image.source.name} {cause}")


def _frames(image: Slice, file: BinaryIO) -> Iterator[np.ndarray]:
    syntax, offset, lead, options = image.pixels
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        return iter_pixels(dcmread(file), raw=True)
    # The header is not parsed a second time, so make sure that the pixels have not moved.
    file.seek(offset - 12)
    if lead not in file.read(12):
        raise EOFError
    decoder = jpeg.decoder(syntax) if syntax in jpeg.CODECS else get_decoder(syntax)
    # Left to choose, pydicom tries GDCM first if it is installed, which can crash on damaged data.
    plugin = "pydicom" if syntax == uid.RLELossless else ""
    options = options | {"rows": image.shape[0], "columns": image.shape[1]}
    if image.frame is not None and not syntax.is_encapsulated:
        # Given the file, pydicom goes back to the first frame after each, which inflates a zip's member all over again.
        size = math.prod(image.shape) * options.get("bits_allocated", 0) // 8
        one: dict[str, Any] = options | {"number_of_frames": 1}
        return (decoder.as_array(file.read(size), raw=True, **one)[0] for _ in range(options["number_of_frames"]))
    return (pixels for pixels, _ in decoder.iter_array(file, raw=True, decoding_plugin=plugin, **options))


def _cause(error: Exception, syntax: uid.UID) -> str:
    """Only an element's name, or a codec's own words, are repeated: pydicom's messages may quote the header."""
    if element := re.search(r"\(0028,\w{4}\) '([A-Za-z ]+)'", str(error)):
        return f"has a missing or invalid {element[1].replace(' ', '')}; export it again, or correct its header"
    if codec := re.search(r"imagecodecs: (.*)", str(error)):
        return (
            f"is truncated or corrupt, or is {syntax.name} of a kind that cannot be decoded ({codec[1]}); "
            "copy it again, or export it uncompressed"
        )
    return DAMAGED
