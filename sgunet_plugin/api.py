"""The Python function."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.io import volume_stem
from sgunet_plugin.imaging.nifti import to_nibabel
from sgunet_plugin.jobs.outputs import Outputs, regular
from sgunet_plugin.jobs.scans import Scan, find_scan, is_simpleitk
from sgunet_plugin.jobs.single import segment_scan

if TYPE_CHECKING:
    from sgunet_plugin.inference.model import Model


class MaskWarning(UserWarning):
    """A mask was made, but needs a look."""


# Python would show only the first of a loop's warnings that read alike. The user's own filters come first.
warnings.simplefilter("always", MaskWarning, append=True)


def segment(
    scan: Any,
    model: "str | Path | Model | None" = None,
    output: str | Path | None = None,
    *,
    threads: int | None = None,
    device: str = "cpu",
    series: int | None = None,
    format: str | None = None,
    volumes: str | Path | None = None,
    preview: str | Path | None = None,
) -> Any:
    """Segment a path, a nibabel or SimpleITK image, or a list of those with one for each of the model's channels.

    A path may be a DICOM file, folder or zip, whose Modality chooses the model if none is given. Other scans get `ct`.
    The keywords are the options of `sgunet segment`.

    Returns the mask on the scan's grid, as a SimpleITK image if given one and otherwise as a nibabel image, and also
    writes it to `output` if that is set. Raises `InputError` for a scan that cannot be segmented reliably.
    """
    mask_path, table, picture = (None if path is None else Path(path) for path in (output, volumes, preview))
    found = _as_scan(scan, series)
    result = segment_scan(found, Outputs(mask_path, format, table, picture), model, threads, device)
    mask, regridded = regular(result.mask)
    for warning in dict.fromkeys(result.warnings + regridded):
        warnings.warn(f"{found.origin}: {warning}", MaskWarning, stacklevel=2)
    if found.images and is_simpleitk(found.images[0]):
        from sgunet_plugin.imaging.itk import to_simpleitk

        return to_simpleitk(mask)
    return to_nibabel(mask)


def _as_scan(scan: Any, series: int | None) -> Scan:
    if isinstance(scan, str | os.PathLike):
        return find_scan(Path(scan), None if series is None else str(series))
    given = scan if isinstance(scan, list | tuple) else [scan]
    images = [Path(image) if isinstance(image, str | os.PathLike) else image for image in given]
    if not images:
        raise InputError("the list of images is empty; give one for each of the model's channels")
    if isinstance(images[0], Path):
        return Scan(volume_stem(images[0]), images[0], images)
    return Scan("image", "the image", images)
