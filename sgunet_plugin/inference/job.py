"""One scan's whole job: read, segment, write. The command, the Python function, cohorts and Deploy all run this."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.modality import default_model
from sgunet_plugin.inference.result import Result
from sgunet_plugin.inference.scans import ModelFor, Scan, read_image
from sgunet_plugin.inference.shipped import model_path
from sgunet_plugin.reports.outputs import Outputs
from sgunet_plugin.threads import checked_threads

if TYPE_CHECKING:
    from sgunet_plugin.inference.model import Model


def segment_scan(
    scan: Scan,
    outputs: Outputs,
    model: "str | Path | Model | None",
    threads: int | None = None,
    device: str | None = None,
) -> Result:
    """Check the outputs, then run the job while another thread opens the model."""
    if not isinstance(model, str | Path | None):
        if device not in (None, model.device):
            raise InputError(f"the Model was opened on {model.device}; open it as Model(..., device={device!r})")
        outputs.check([*scan.files, model.path])
        return run_job(scan, outputs, lambda _: model)
    # Only the voxels tell a file's modality, and most are CT.
    likely = model or ("mr" if scan.series and scan.series.modality == "MR" else "ct")
    path, threads = model_path(likely), checked_threads(threads)
    outputs.check([*scan.files, path])
    opened = partial(open_model, threads=threads, device=device or "cpu")

    def chosen(first: Volume) -> str | Path:
        with blaming(scan.origin):
            return model or default_model(first)

    if threads == 1:
        return run_job(scan, outputs, lambda first: opened(chosen(first)))
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(opened, likely)
        return run_job(
            scan, outputs, lambda first: opening.result() if (name := chosen(first)) == likely else opened(name)
        )


def run_job(scan: Scan, outputs: Outputs, get_model: ModelFor, keep_scan: bool = False) -> Result:
    """`get_model` is given the first channel, for `default_model` to choose by."""
    channels = [scan.read_first()]
    with blaming(scan.origin):
        outputs.check_scan(channels[0])
    model = get_model(channels[0])
    outputs.check_labels(model.spec.names, scan.files)
    if others := scan.other_channels(len(model.spec.channels)):
        outputs.check([other for other in others if isinstance(other, Path)])
        channels += map(read_image, others)
    with blaming(scan.origin):
        result = scan.earlier_result() or model.segmenter.run(_handed_over(channels), keep_scan or outputs.need_voxels)
    if not outputs.probabilities:
        result = replace(result, scores=None)
    return outputs.write(scan.name, result)


def _handed_over(channels: list[Volume]) -> list[Volume]:
    """Empty the caller's list, so that the scan, by far the largest thing in memory, can be freed."""
    return [channels.pop(0) for _ in range(len(channels))]


def model_opener(model: "str | Path | Model | None", threads: int | None = None, device: str | None = None) -> ModelFor:
    """Each model is opened when it is first needed, and once."""
    if not isinstance(model, str | Path | None):
        return lambda _: model
    if model:
        model_path(model)  # a missing model is no fault of a scan's
    opened = cache(partial(open_model, threads=checked_threads(threads), device=device or "cpu"))
    return lambda first: opened(model or default_model(first))


def open_model(model: str | Path, threads: int, device: str) -> "Model":
    from sgunet_plugin.inference.model import Model

    return Model(model, threads, device)
