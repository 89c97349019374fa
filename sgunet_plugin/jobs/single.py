"""One scan's whole job: read, segment, write. The command, the Python function, cohorts and Deploy all run this."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from sgunet_plugin.errors import blaming
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.shipped import model_path
from sgunet_plugin.jobs.outputs import Outputs
from sgunet_plugin.jobs.scans import Scan, read_image
from sgunet_plugin.threads import checked_threads

if TYPE_CHECKING:
    from sgunet_plugin.inference.model import Model


@dataclass(frozen=True)
class Result:
    """`scan` is the first channel, if it was kept. Each warning is one line for the user."""

    mask: Volume
    scan: Volume | None
    warnings: list[str]


def segment_scan(
    scan: Scan, outputs: Outputs, model: "str | Path | Model | None", threads: int | None = None, device: str = "cpu"
) -> Result:
    """Check the outputs, then run the job while another thread opens the model and loads the writer."""
    threads = checked_threads(threads)
    model = model or scan.default_model
    if not isinstance(model, str | Path):
        outputs.check([*scan.files, model.path])
        return run_job(scan, outputs, lambda: model)
    path = model_path(model)
    outputs.check([*scan.files, path])
    opened = cache(lambda: open_model(path, threads, device))
    if threads == 1:
        return run_job(scan, outputs, opened)
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(opened)
        pool.submit(outputs.load_writer)
        return run_job(scan, outputs, opening.result)


def run_job(scan: Scan, outputs: Outputs, get_model: Callable[[], "Model"], keep_scan: bool = False) -> Result:
    """The model is not asked for until the first channel has been read."""
    channels = [scan.read_first()]
    with blaming(scan.origin):
        outputs.check_scan(channels[0])
    model = get_model()
    if others := scan.other_channels(len(model.spec.channels)):
        outputs.check([other for other in others if isinstance(other, Path)])
        channels += map(read_image, others)
    gap_warning = channels[0].header.warning if scan.series else None
    kept = channels[0] if keep_scan or outputs.need_voxels else None
    with blaming(scan.origin):
        prepared = model.prepare(channels)
        del channels  # the scan is by far the largest thing in memory
        mask = model.finish(prepared)
    warnings = [*filter(None, [gap_warning]), *mask.warnings, *outputs.write_mask(mask)]
    if kept:
        outputs.write_summaries(scan.name, kept, mask, warnings)
    return Result(mask, kept, warnings)


def open_model(model: str | Path, threads: int, device: str) -> "Model":
    from sgunet_plugin.inference.model import Model

    return Model(model, threads, device)
