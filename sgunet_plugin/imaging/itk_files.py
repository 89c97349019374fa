"""What ITK leaves unchecked in NRRD and MetaImage files: their orientation, their units, and that they are whole."""

import re
from pathlib import Path
from typing import BinaryIO

from isal import isal_zlib

from sgunet_plugin.errors import InputError

CHUNK_BYTES = 1 << 20
GZIP_OR_ZLIB = 32 + 15
NRRD_END, META_END = re.compile(rb"\n\r?\n"), re.compile(rb"(?i)ElementDataFile *=.*\n?")
META_FIELDS = ("NDims", "DimSize", "ElementType", "ElementDataFile")
#: The spaces that ITK turns into LPS. It takes any other to be LPS already.
PATIENT_SPACES = {"ras", "las", "lps", "rightanteriorsuperior", "leftanteriorsuperior", "leftposteriorsuperior"}
MILLIMETRES = {"": 1, "mm": 1, "millimeter": 1, "cm": 10, "centimeter": 10, "m": 1000, "meter": 1000}
MILLIMETRES |= dict.fromkeys(["um", "µm", "micron", "micrometer"], 0.001)  # type: ignore[arg-type]


class TextHeader:
    """`fields` go by their names in lower case, without spaces. Damage raises `EOFError`."""

    def __init__(self, path: Path) -> None:
        self.path, self.is_nrrd = path, path.suffix.lower() in (".nrrd", ".nhdr")
        with path.open("rb") as file:
            start = file.read(CHUNK_BYTES)
        end = (NRRD_END if self.is_nrrd else META_END).search(start)
        if not start:
            raise EOFError("the file is empty")
        self.length = end.end() if end else len(start)
        field = r"(?m)^([\w ]+):(?!=)(.*)" if self.is_nrrd else r"(?m)^([\w \t]+)=(.*)"
        lines = re.findall(field, start[: self.length].decode(errors="surrogateescape"))
        self.fields = {"".join(name.lower().split()): value.strip() for name, value in lines}
        if not self.is_nrrd and (missing := [name for name in META_FIELDS if name.lower() not in self.fields]):
            raise EOFError(f"its header has no {missing[0]}")  # ITK would print lines of its own
        self.voxel_file = self._voxel_file()

    def _voxel_file(self) -> Path:
        name = self.fields.get("datafile" if self.is_nrrd else "elementdatafile", "LOCAL")
        if name.upper() == "LOCAL":
            return self.path
        if name.startswith("LIST") or re.search(r"%\d*d", name):
            raise InputError("its voxels are spread over many files; save it as one .nrrd or .mha")
        # A header from elsewhere must not make us read any file on this machine.
        if Path(name).anchor or ".." in Path(name).parts:
            raise InputError("it names a file of voxels outside its folder; save it as one .nrrd or .mha")
        if not (self.path.parent / name).is_file():
            raise InputError(f"its voxels, {name}, are missing; put that file beside it")
        return self.path.parent / name

    def check_orientation(self) -> None:
        if self.fields.keys().isdisjoint({"spacedirections", "transformmatrix", "orientation", "rotation"}):
            raise InputError("its header gives no axis directions, so left and right are unknown; convert it again")
        # NRRD has no name for the LPS space with a fourth axis in which ITK writes.
        space = self.fields.get("space", "LPS" if self.fields.get("spacedimension") == "4" else "unnamed")
        if self.is_nrrd and re.sub(r"[^a-z]|time$", "", space.lower()) not in PATIENT_SPACES:
            raise InputError(
                f"its space is {space}, not the patient's, so left and right are unknown; "
                "convert it again, in left-posterior-superior or right-anterior-superior space"
            )

    def millimetres(self) -> list[float]:
        """The length of the header's unit along x, y and z."""
        units = re.findall(r'"([^"]*)"', self.fields.get("spaceunits", ""))[:3] or [""] * 3
        try:
            return [MILLIMETRES[unit.lower().removesuffix("s").replace("metre", "meter")] for unit in units]
        except KeyError as error:
            raise InputError(f"its space units are {error}, which is no known length; save it in mm") from None

    def check_voxels(self, expected_bytes: int) -> None:
        """ITK returns garbage for a damaged stream, since it ignores the checksum."""
        encoding = self.fields.get("encoding", "raw").lower()
        compressed = encoding.startswith("gz") or self.fields.get("compresseddata", "").startswith(("T", "t", "1"))
        is_text = self.fields.get("binarydata", "").startswith(("F", "f", "0"))
        skips = any(self.fields.get(name, "0") != "0" for name in ("lineskip", "byteskip", "headersize"))
        if is_text or (skips if compressed else encoding != "raw"):
            return
        with self.voxel_file.open("rb") as file:
            start = file.seek(self.length if self.voxel_file == self.path else 0)
            found = _inflated_bytes(file, expected_bytes) if compressed else self.voxel_file.stat().st_size - start
        if found < expected_bytes:
            raise EOFError(f"{found:,} of {expected_bytes:,} bytes of voxels")


def _inflated_bytes(file: BinaryIO, limit: int) -> int:
    stream, found = isal_zlib.decompressobj(GZIP_OR_ZLIB), 0
    while not stream.eof:
        chunk = stream.unconsumed_tail or file.read(CHUNK_BYTES)
        try:
            count = len(stream.decompress(chunk, CHUNK_BYTES))
        except isal_zlib.error as error:  # type: ignore[misc]
            raise EOFError(error) from None
        if not (chunk or count or stream.eof):
            raise EOFError("its compressed voxels end early")
        found += count
        if found > limit:
            raise EOFError("it holds more voxels than its header says")
    return found
