"""What has been done for each entry, kept in the output folder so that any later run or shard can tell."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from sgunet_plugin.files import write_text
from sgunet_plugin.findings import Finding
from sgunet_plugin.reports.measurements import OrganMeasurement

STATE_FOLDER, SET_ASIDE_FOLDER = ".sgunet", "set_aside"


class Case(msgspec.Struct, frozen=True, kw_only=True):
    """A segmented scan. `mask` is a file name, and `modality` the model's."""

    name: str
    source: str
    modality: str
    mask: str
    mask_digest: str
    organs: list[OrganMeasurement]
    findings: list[Finding] = []


class Receipt(msgspec.Struct, kw_only=True):
    """`fingerprint` stands for the files, model and format. It is `finished` once every chosen series was tried."""

    fingerprint: str
    series: str | None = None
    finished: bool = False
    cases: list[Case] = []
    failures: list[str] = []


class Receipts:
    def __init__(self, output: Path) -> None:
        self.output, self.folder = output, output / STATE_FOLDER

    def read(self, name: str) -> Receipt:
        try:
            return msgspec.convert(json.loads((self.folder / f"{name}.json").read_bytes()), Receipt)
        except (OSError, ValueError, msgspec.ValidationError):
            return Receipt(fingerprint="")

    def write(self, name: str, receipt: Receipt) -> None:
        # Unlike msgspec, json can write a file name that is not valid UTF-8.
        write_text(self.folder / f"{name}.json", json.dumps(msgspec.to_builtins(receipt)))

    def preview(self, name: str) -> Path:
        return self.folder / f"{Path(name).name}.jpg"

    def mask(self, case: Case) -> Path:
        return self.output / Path(case.mask).name

    def is_intact(self, case: Case) -> bool:
        """Whether its files are still the ones that were written."""
        mask = self.mask(case)
        return self.preview(case.name).is_file() and mask.is_file() and digest(mask) == case.mask_digest

    def set_aside(self, file: Path) -> Path:
        """Move it out of the way. Its new folder is named for its content, so it replaces nothing but a copy."""
        folder = self.output / SET_ASIDE_FOLDER / digest(file)[:8]
        folder.mkdir(parents=True, exist_ok=True)
        return file.replace(folder / file.name).relative_to(self.output)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(settings: str, paths: Iterable[str]) -> str:
    """No scan is read for this. The change time, which no program can set back, shows a same-sized replacement."""
    total = hashlib.sha256(settings.encode())
    for path in map(Path, paths):
        try:
            status = path.stat()
            state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        except OSError:
            state = "missing"
        total.update(os.fsencode(f"\0{path.name}\0{state}"))
    return total.hexdigest()
