"""Parsing one file's elements with pydicom: within limits, in silence, and whatever an anonymiser has left."""

import logging
import math
import re
import threading
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from typing import Any, BinaryIO, NamedTuple, cast

from pydicom import Dataset, uid
from pydicom.datadict import dictionary_VR
from pydicom.filereader import read_dataset, read_partial, read_preamble
from pydicom.tag import Tag
from pydicom.valuerep import STR_VR

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.dicom.sources import Source

META_BYTES = 2**13
#: Also what a deflated file may expand to.
MAX_HEADER_BYTES = 2**26
PIXEL_KEYWORDS = {0x7FE00008: "FloatPixelData", 0x7FE00009: "DoubleFloatPixelData", 0x7FE00010: "PixelData"}
#: The elements that decoding needs, and what pydicom's decoders call them.
PIXEL_OPTIONS = {
    "SamplesPerPixel": "samples_per_pixel",
    "PhotometricInterpretation": "photometric_interpretation",
    "BitsAllocated": "bits_allocated",
    "BitsStored": "bits_stored",
    "PixelRepresentation": "pixel_representation",
}
#: For a file with no meta header, by whether its value representations are implicit.
BARE_SYNTAXES: dict[bool | None, uid.UID] = {True: uid.ImplicitVRLittleEndian, False: uid.ExplicitVRLittleEndian}
#: One value that reads the same in every character set, and so needs none of pydicom's slow conversion.
PLAIN_TEXT = re.compile(rb"[\w .:+-]*\0?")
DAMAGED = "is truncated or corrupt; copy or export it again, or remove it"
LOGGERS = [logging.getLogger(name) for name in ("pydicom", "pydicom.pixels.utils", "pydicom.pixels.decoders.base")]
_IGNORE_PYDICOM = ("ignore", None, Warning, re.compile(r"pydicom\."), 0)
_changing_filters = threading.Lock()
_tag = cache(Tag)


class Unusable(InputError):
    """A file that gives no slice. It is `harmless` if it cannot be a lost slice of a scan."""

    def __init__(self, cause: str, series_uid: str = "", harmless: bool = False, dicom: bool = True) -> None:
        super().__init__(cause)
        self.series_uid, self.harmless, self.dicom = series_uid, harmless, dicom


class PixelData(NamedTuple):
    """Where a file's pixels start, and how to decode them. `lead` is the bytes before them: their tag and length."""

    syntax: uid.UID
    offset: int
    lead: bytes
    options: dict[str, Any]

    @property
    def kind(self) -> tuple:
        return self.options.get("bits_allocated"), self.options.get("pixel_representation")


class Header(NamedTuple):
    """The elements before the pixel data."""

    dataset: Dataset
    pixels: PixelData | None


@contextmanager
def quiet_pydicom() -> Iterator[None]:
    """pydicom's complaints about off-standard values quote them, and they may identify the patient.

    It converts a value on first use, so wrap every use of a scan's elements. Each call removes only what it added:
    with `warnings.catch_warnings`, threads would restore each other's filters.
    """
    thread, rules = threading.get_ident(), cast(list, warnings.filters)

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    with _changing_filters:
        rules.insert(0, _IGNORE_PYDICOM)
        for logger in LOGGERS:  # new lists, since another thread may be going through the old
            logger.filters = [*logger.filters, from_elsewhere]
    try:
        yield
    finally:
        with _changing_filters:
            if _IGNORE_PYDICOM in rules:
                rules.remove(_IGNORE_PYDICOM)
            for logger in LOGGERS:
                logger.filters = [other for other in logger.filters if other is not from_elsewhere]


class _Limited:
    """pydicom reads as many bytes as an element claims to have."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.seek, self.tell, self.left = file, file.seek, file.tell, MAX_HEADER_BYTES

    def read(self, size: int = MAX_HEADER_BYTES) -> bytes:
        data = self.file.read(size if size < self.left else self.left)
        self.left -= len(data)
        if not self.left:
            raise Unusable(f"has a header of over {MAX_HEADER_BYTES // 2**20} MiB, the limit; remove it")
        return data


def read_header(source: Source) -> Header | None:
    """None if the file says that it is no image."""
    found: list[tuple[str, str | None, int]] = []

    def at_end(tag: int, vr: str | None, length: int) -> bool:
        number = int(tag)
        if number in PIXEL_KEYWORDS:
            found.append((PIXEL_KEYWORDS[number], vr, file.tell()))
        return bool(found) or number == 0  # a run of zeros would parse as countless elements

    with source.open() as file:
        head = file.read(META_BYTES)
        if head[128:132] != b"DICM" and head[:2] not in (b"\x02\x00", b"\x08\x00"):
            raise Unusable(DAMAGED if head else "is empty; copy or export it again, or remove it", dicom=False)
        meta, start = _file_meta(head)
        if is_other_object(uid.UID(text(meta, "MediaStorageSOPClassUID"))):
            return None
        if not any(head[start : start + 8]):
            raise Unusable(DAMAGED)
        # Some anonymisers replace the dots.
        syntax = uid.UID(re.sub(r"[\W_]", ".", text(meta, "TransferSyntaxUID")))
        if syntax == uid.DeflatedExplicitVRLittleEndian:
            inflater, deflated = zlib.decompressobj(-zlib.MAX_WBITS), head[start:] + file.read(MAX_HEADER_BYTES)
            if len(inflater.decompress(deflated, MAX_HEADER_BYTES)) == MAX_HEADER_BYTES:
                raise Unusable(f"inflates past {MAX_HEADER_BYTES // 2**20} MiB, the limit; export it uncompressed")
        file.seek(0)
        parsed = read_partial(cast(BinaryIO, _Limited(file)), at_end, force=True)
        lead = file.read(8)  # pydicom has stepped back to the element that it stopped at
    parsed.buffer = None  # a header can then be copied and pickled
    if not found:
        return Header(parsed, None)
    keyword, vr, offset = found[-1]
    options = {name: value for tag, name in PIXEL_OPTIONS.items() if (value := parsed.get(tag)) is not None}
    options |= {"pixel_keyword": keyword, "pixel_vr": vr, "number_of_frames": 1}
    if frames := parsed.get("PerFrameFunctionalGroupsSequence"):
        options["number_of_frames"] = len(frames)
    return Header(parsed, PixelData(syntax or BARE_SYNTAXES[parsed.original_encoding[0]], offset, lead, options))


def _file_meta(head: bytes) -> tuple[Dataset, int]:
    """The file meta elements, and where they end."""
    stream = BytesIO(head)
    read_preamble(stream, force=True)
    meta = read_dataset(stream, False, True, stop_when=lambda tag, vr, length: tag >> 16 != 2)
    return meta, stream.tell()


def is_other_object(sop_class: uid.UID) -> bool:
    return sop_class.type == "SOP Class" and "Image Storage" not in sop_class.name


def unreadable(error: Exception) -> str | None:
    """The cause, if it lies with the machine and not with the file's bytes."""
    if isinstance(error, MemoryError | ImportError):
        raise error
    if isinstance(error, OSError) and error.errno:
        return f"cannot be read ({error.strerror}); check its permissions, or copy it again"
    return None


def text(dataset: Dataset, keyword: str) -> str:
    tag = _tag(keyword)  # by keyword, each absent element would cost an exception
    if (element := dataset.get_item(tag)) is None:
        return ""
    if isinstance(stored := element.value, bytes) and _is_text(keyword) and PLAIN_TEXT.fullmatch(stored):
        return stored.decode().rstrip("\0").strip()
    value = dataset[tag].value
    return "" if value is None else str(value).strip()


@cache
def _is_text(keyword: str) -> bool:
    return dictionary_VR(keyword) in STR_VR


def numbers(dataset: Dataset, keyword: str) -> list[float]:
    """An element's numbers, with decimal points or commas. One that is no number makes it a single NaN."""
    element = dataset.get_item(_tag(keyword))
    value = None if element is None else element.value
    parts: Any
    if isinstance(value, bytes) and dictionary_VR(_tag(keyword)) in ("DS", "IS"):
        parts = value.replace(b",", b".").replace(b"\0", b" ").replace(b"\\", b" ").split()
    else:
        value = None if element is None else dataset[element.tag].value
        parts = [] if value in (None, "") else [value] if isinstance(value, int | float | str) else value
    try:
        return [float(part) for part in parts]
    except (TypeError, ValueError):
        return [math.nan]
