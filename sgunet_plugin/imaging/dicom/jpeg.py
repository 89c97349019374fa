"""pydicom decoders of our own for the JPEG family: libjpeg-turbo, CharLS and OpenJPEG, through imagecodecs.

Of pydicom's own choices for lossless JPEG, GDCM ends the whole process on a damaged frame and libjpeg is under the GPL.
"""

import struct
from functools import cache

import numpy as np
from pydicom import uid
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

CODECS = (
    dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg8_decode")
    | dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode")
    | dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode")
)
END_OF_IMAGE = b"\xff\xd9"
JPEG_2000_START = b"\xff\x4f\xff\x51"
MAX_PADDING_BYTES = 8


@cache
def decoder(syntax: uid.UID) -> Decoder:
    """Not `get_decoder`'s, which the whole process shares."""
    import imagecodecs  # noqa: F401  (inside a plugin, a failed import would be taken for a damaged frame)

    own = Decoder(syntax)
    own.add_plugin("imagecodecs", (__name__, "decode_frame"))
    return own


def is_available(syntax: str) -> bool:
    return syntax in CODECS


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytearray:
    """Not `bytes`: pydicom corrects signs in place."""
    import imagecodecs

    shape = (runner.rows, runner.columns)
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:  # OpenJPEG allocates whatever the frame claims
        right, bottom, left, top = struct.unpack_from(">4I", frame, frame.index(JPEG_2000_START) + 8)
        _check_shape((bottom - top, right - left), shape)
    elif END_OF_IMAGE not in frame.rstrip(b"\0")[-MAX_PADDING_BYTES:]:  # libjpeg-turbo would invent the rest
        raise ValueError("the frame ends early")
    # Given a buffer to fill, a codec refuses a larger frame before it allocates for it.
    pixels = getattr(imagecodecs, CODECS[runner.transfer_syntax])(frame, out=bytearray(int(runner.frame_length())))
    _check_shape(pixels.shape, shape)
    values = pixels.astype(runner.pixel_dtype, copy=False)
    unused = runner.bits_allocated - runner.bits_stored
    # pydicom takes the sign from the top bit of the frame's precision, which may be more than the bits stored.
    if unused and values.dtype.kind == "i" and pixels.dtype.kind == "u" and pixels.max() < 2**runner.bits_stored:
        values = values << unused >> unused
    return bytearray(np.ascontiguousarray(values).data)


def _check_shape(found: tuple[int, ...], stated: tuple[int, int]) -> None:
    if found != stated:
        raise ValueError(f"the frame's size is {found}, and the header's {stated}")
