"""From a spooled study to its results, or to the report of why it has none. This runs in the worker's process."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from pydicom import Dataset, dcmread

from sgunet_plugin.errors import InputError, failure_line
from sgunet_plugin.files import FULL
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.dicom.elements import quiet_pydicom
from sgunet_plugin.imaging.dicom.series import USUAL_MODALITIES, Series, listing, numbered, survey, usable_series
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.choice import PHASES, choose_scans
from sgunet_plugin.inference.dicom_job import segment_into
from sgunet_plugin.inference.modality import default_model
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.shipped import SHIPPED
from sgunet_plugin.pacs.task import Settings, Task
from sgunet_plugin.reports.dicom_results import result_files
from sgunet_plugin.reports.structured import write_failure

PARTIAL = Finding(
    Code.SERIES_PARTIAL,
    "other images of this series came earlier, or found no room, and are not in this result; send it all again",
)
_opened = cache(Model)


def load(settings: Settings) -> None:
    """Everything that does not depend on a study, so that a wrong option stops the node as it starts."""
    if settings.series not in (None, "all", *PHASES) and not re.fullmatch(r"\d+(\.\d+)?", str(settings.series)):
        raise InputError(f"--series must be a number, all, or one of {', '.join(PHASES)}")
    for name in [settings.model] if settings.model else SHIPPED:
        _opened(name, settings.threads, settings.device)


def make_results(task: Task, settings: Settings) -> list[str]:
    """Returns lines for the log. Only a fault of the machine's, such as a full disk, is raised."""
    task.results.mkdir(exist_ok=True)
    for leftover in task.results.glob("*.dcm"):
        leftover.unlink()
    lines: list[str] = []
    failures = [task.failure] if task.failure else _segment(task, settings, lines)
    if failures:
        # The spool's paths mean nothing to a reader, and would make the report differ between nodes.
        reason = ". ".join(failures).replace(f"{task.images}: ", "").replace(f"{task.images}{os.sep}", "image ")
        write_failure(_any_header(task.images), reason, task.results / "failure.dcm")
        lines.append(f"failed: {reason}")
    return lines


def _segment(task: Task, settings: Settings, lines: list[str]) -> list[str]:
    def model_for(first: Volume) -> Model:
        return _opened(settings.model or default_model(first), settings.threads, settings.device)

    failures: list[str] = []
    with _noting_failure(failures):
        found = survey(task.images)
        if _is_an_afterthought(task, found.series):
            lines.append("these add no CT or MR scan to the study")
            return []
        scans = choose_scans(usable_series(task.images, found), settings.series, model_for, take_ties=True)
        numbers = {series: number for number, series in numbered(found.series).items()}
        while scans:  # each may hold a scan's voxels
            scan = scans.pop(0)
            series = scan.series
            assert series
            if _is_partial(series, task):
                scan = replace(scan, findings=[*scan.findings, PARTIAL])
            lines.append(scan.why or f"chose {listing({series: numbers[series]})}")
            with _noting_failure(failures):
                files = result_files(task.results, f"series{len(lines)}", settings.results)
                lines += [f"warning: {finding.sentence}" for finding in segment_into(scan, files, model_for).findings]
    return failures


@contextmanager
def _noting_failure(failures: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno in FULL:
            raise
        failures.append(failure_line(error))


def _is_an_afterthought(task: Task, found: list[Series]) -> bool:
    """Such as a dose screenshot or a PET that follows a finished study. It is no failure of the study's."""
    earlier = {name.partition("/")[0] for name in task.seen}
    is_new = earlier and earlier.isdisjoint(folder.name for folder in task.images.iterdir())
    return bool(is_new) and not any(series.modality in USUAL_MODALITIES for series in found)


def _is_partial(series: Series, task: Task) -> bool:
    own = f"{series.slices[0].source.path.parent.name}/"
    return any(name.startswith(own) and not (task.images / name).exists() for name in task.seen)


@quiet_pydicom()
def _any_header(images: Path) -> Dataset:
    """The node read each of them as it came."""
    return dcmread(min(images.glob("*/*.dcm")), stop_before_pixels=True)
