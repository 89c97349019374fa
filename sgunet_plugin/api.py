"""The Python function."""

import inspect
import logging
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sgunet_plugin.inference.job import model_opener, segment_scan
from sgunet_plugin.inference.scans import as_scan, is_simpleitk
from sgunet_plugin.reports.outputs import Outputs

if TYPE_CHECKING:
    from sgunet_plugin.inference.model import Model


class MaskWarning(UserWarning):
    """A mask was made, but needs a look."""


def segment(
    scan: Any,
    model: "str | Path | Model | None" = None,
    output: str | Path | None = None,
    *,
    threads: int | None = None,
    device: str | None = None,
    series: int | str | None = None,
    format: str | None = None,
    volumes: str | Path | None = None,
    preview: str | Path | None = None,
    organs: str | Iterable[str] | None = None,
    names: str | None = None,
    split: bool = False,
    probabilities: str | Path | None = None,
    identifiers: bool = False,
) -> Any:
    """Segment a path, a nibabel or SimpleITK image, or a list of those with one for each of the model's channels.

    A path may be a DICOM file, folder or zip. With no model, a scan gets `ct` or `mr` by its Modality or its values.
    The keywords are the options of `sgunet segment`.

    Returns the mask on the scan's grid, as a SimpleITK image if given one and otherwise as a nibabel image, and also
    writes it to `output` if that is set. Raises `InputError` for a scan that cannot be segmented reliably.
    """
    mask, table, picture, maps = (None if p is None else Path(p) for p in (output, volumes, preview, probabilities))
    chosen = None if organs is None else organs.split(",") if isinstance(organs, str) else list(organs)
    outputs = Outputs(mask, format, table, picture, chosen, names, split, maps, identifiers)
    outputs.check()
    found = as_scan(scan, series, model_opener(model, threads, device))
    if found.why:
        logging.getLogger("sgunet").info("%s: %s", found.origin, found.why)
    result = segment_scan(found, outputs, model, threads, device)
    simpleitk = bool(found.images) and is_simpleitk(found.images[0])
    result = replace(result, mask=result.label_map(nifti=not simpleitk))
    caller = inspect.currentframe().f_back  # type: ignore[union-attr]
    place = (caller.f_code.co_filename, caller.f_lineno) if caller else (__file__, 0)
    for finding in result.findings:
        # Unlike `warn`, this also shows the second of a loop's warnings that read alike.
        warnings.warn_explicit(f"{found.origin}: {finding.sentence}", MaskWarning, *place)
    return result.to_simpleitk() if simpleitk else result.to_nibabel()
