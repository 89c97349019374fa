"""Putting a case's new files in the output folder, without losing any that were there."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sgunet_plugin.cohort.masks import edits_among, on_disk
from sgunet_plugin.cohort.receipts import Case, Files
from sgunet_plugin.guard import digest, is_sealed, seal, set_aside

FIRST_RELEASE = "0.1.0"


@contextmanager
def emptied(scratch: Path) -> Iterator[None]:
    shutil.rmtree(scratch, ignore_errors=True)  # a killed run's
    scratch.mkdir()
    try:
        yield
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def sealed_files(scratch: Path, folder: str = "") -> Files:
    paths = sorted(filter(Path.is_file, (scratch / folder).rglob("*")))
    return {path.relative_to(scratch).as_posix(): seal(path) for path in paths}


def move_in(files: Files, scratch: Path, output: Path) -> None:
    for name in files:
        (output / name).parent.mkdir(exist_ok=True)
        (scratch / name).replace(output / name)


def remove_unchanged(files: Files, output: Path) -> None:
    for name, content in files.items():
        if (output / name).is_file() and digest(output / name) == content:
            (output / name).unlink()


def make_way(case: Case, former: Case | None, output: Path) -> list[str]:
    """Only our own mask of the same scan may be replaced. Returns a line for each other file, which is set aside."""
    files = on_disk(case, output) | (on_disk(former, output) if former else {})
    if former and former.scan_id == case.scan_id:
        files = {name: own for name, own in edits_among(files, former).items() if not is_sealed(output / name)}
    in_the_way = [output / name for name, content in files.items() if content != case.masks.get(name)]
    return [f"{path}: the earlier file is now {set_aside(path, output)}" for path in in_the_way]


def retire(case: Case, output: Path) -> list[str]:
    """Set aside what 0.1.0 made, which could not be made again, since its models are no longer shipped."""
    files, lines = on_disk(case, output), []
    for name in files:
        place = set_aside(output / name, output, FIRST_RELEASE)
        edited = f"{output / name}: it is edited, but may be another series' mask, so it is now {place}"
        lines.append(
            edited if name in edits_among(files, case) else f"{FIRST_RELEASE}'s masks are now in {place.parent}"
        )
    return lines
