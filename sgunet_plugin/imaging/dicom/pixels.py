"""Decoding one file's frames, and saying why that failed."""

import re
from collections.abc import Iterator
from io import BytesIO
from typing import BinaryIO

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
            # Reading a zip's member to its end checks its CRC.
            stream = BytesIO(file.read()) if image.frame is None and image.source.member else file
            for frame, pixels in enumerate(_frames(image, stream)):
                if frame in missing and pixels.shape == image.shape:
                    missing.remove(frame)
                    yield frame, pixels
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
    rows, columns = image.shape
    decoded = decoder.iter_array(file, raw=True, decoding_plugin=plugin, rows=rows, columns=columns, **options)
    return (pixels for pixels, _ in decoded)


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
