"""What has been done for each entry, kept in the output folder so that any later run or shard can tell."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from filelock import BaseFileLock, FileLock

from sgunet_plugin.files import write_text
from sgunet_plugin.inference.result import ModelIdentity
from sgunet_plugin.reports.record import Record

STATE_FOLDER, PICTURE_FOLDER = ".sgunet", "review"
#: Digests, by a file's path from the output folder.
Files = dict[str, str]


class Stamp(msgspec.Struct, frozen=True):
    """Stands for an entry's files without reading them.

    `status` has their change times, which show a same-sized replacement, but also a mere change of permissions.
    """

    content: str = ""
    status: str = ""


class Case(msgspec.Struct, frozen=True, kw_only=True):
    """A scan that has a mask. One that is not `listed`, such as a series no longer chosen, is left out of the table.

    `cohort` is the input that it came from, `scan_id` a checksum of its voxels, and `mask_id` of its mask's too.
    `masks` are as we wrote them, over those in `replaced`; `edits` are a person's versions, as they were measured.
    `twins` hold the same mask in the formats of earlier runs.
    `split` has the label that each file holds, if each holds one.
    """

    name: str
    record: Record
    labels: dict[int, str]
    masks: Files
    cohort: str = ""
    stamp: Stamp = Stamp()
    recipe: str = ""
    scan_id: str = ""
    mask_id: str = ""
    model: ModelIdentity | None = None
    split: dict[str, int] = {}
    replaced: Files = {}
    twins: Files = {}
    edits: Files = {}
    pictures: Files = {}
    slices: dict[str, Any] = {}
    listed: bool = True

    @property
    def is_from_first_release(self) -> bool:
        """0.1.0 did not record which scan a mask was made from."""
        return not self.scan_id


class Receipt(msgspec.Struct, kw_only=True):
    """`request` stands for the files and options with which every chosen series was tried. It is empty until then."""

    cohort: str = ""
    request: str = ""
    cases: dict[str, Case] = {}
    failures: dict[str, Record] = {}


class Receipts:
    def __init__(self, output: Path) -> None:
        self.output, self.folder = output, output / STATE_FOLDER

    def names(self) -> list[str]:
        return [path.stem for path in self.folder.glob("*.json")]

    def lock(self, name: str) -> BaseFileLock:
        """Another run waits for it. The system frees it if its holder is killed."""
        return FileLock(self.folder / f"{name}.lock")

    def read(self, name: str) -> Receipt:
        stored = read_state(self.folder / f"{name}.json")
        try:
            if "fingerprint" in stored:
                return Receipt(cases={case["name"]: _from_first_release(case) for case in stored["cases"]})
            return msgspec.convert(stored, Receipt, str_keys=True)
        except (KeyError, TypeError, msgspec.ValidationError):
            return Receipt()

    def write(self, name: str, receipt: Receipt) -> None:
        write_state(self.folder / f"{name}.json", receipt)


def _from_first_release(case: dict[str, Any]) -> Case:
    labels = {organ["label"]: organ["organ"] for organ in case["organs"]}
    masks = {case["mask"]: case["mask_digest"]}
    return Case(name=case["name"], record=Record(source=case["source"]), labels=labels, masks=masks)


def read_state(path: Path) -> Any:
    """Losing it costs only time: every file that it would have vouched for is set aside."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


def write_state(path: Path, state: object) -> None:
    # Unlike msgspec, json can write a file name that is not valid UTF-8.
    write_text(path, json.dumps(msgspec.to_builtins(state)))


def stamp_of(paths: Iterable[str]) -> Stamp:
    content, changes = hashlib.sha256(), hashlib.sha256()
    for path in map(Path, paths):
        content.update(os.fsencode(f"\0{path.name}\0"))
        try:
            status = path.stat()
        except OSError:
            continue
        content.update(f"{status.st_size} {status.st_mtime_ns}".encode())
        changes.update(f"{status.st_ctime_ns} ".encode())
    return Stamp(content.hexdigest(), changes.hexdigest())
