"""A pydicom plugin that decodes JPEG and JPEG-LS with libjpeg-turbo and CharLS, through imagecodecs.

Of pydicom's own choices for lossless JPEG, GDCM ends the whole process on a damaged frame and libjpeg is under the GPL.
"""

import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

PLUGIN = "sgunet"
SYNTAXES = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes)
END_OF_IMAGE = b"\xff\xd9"
MAX_PADDING_BYTES = 8


def is_available(syntax: str) -> bool:
    return syntax in SYNTAXES


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    import imagecodecs

    if END_OF_IMAGE not in frame.rstrip(b"\0")[-MAX_PADDING_BYTES:]:  # libjpeg-turbo would invent the rest
        raise ValueError("the frame is truncated")
    is_ls = runner.transfer_syntax in uid.JPEGLSTransferSyntaxes
    decode = imagecodecs.jpegls_decode if is_ls else imagecodecs.jpeg8_decode
    # Given an array to fill, a codec refuses a frame of any other size before it allocates for it.
    shape, dtype = (runner.rows, runner.columns), np.dtype(f"u{runner.bits_allocated // 8}")
    try:
        return decode(frame, out=np.zeros(shape, dtype)).tobytes()
    except ValueError:  # up to 8 bits decode to bytes, however many are allocated
        return decode(frame, out=np.zeros(shape, np.uint8)).astype(dtype).tobytes()


for _syntax in SYNTAXES:
    get_decoder(_syntax).add_plugin(PLUGIN, (__name__, "decode_frame"))
