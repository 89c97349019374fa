"""The Python function."""

import os
from pathlib import Path
from typing import Any

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.files import check_output
from sgunet_plugin.imaging.io import checked_suffix, read_volume, write_volume
from sgunet_plugin.imaging.nifti import from_nibabel, to_nibabel
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.channels import channel_files
from sgunet_plugin.inference.model import Model


def segment(
    scan: Any,
    model: str | Path | Model = "ct",
    output: str | Path | None = None,
    *,
    threads: int | None = None,
    device: str = "cpu",
) -> Any:
    """Segment a path, a nibabel or SimpleITK image, or a list of those with one for each of the model's channels.

    Returns the mask on the scan's grid, as a SimpleITK image if given one and otherwise as a nibabel image, and also
    writes it to `output` if that is set. Raises `InputError` for a scan that cannot be segmented reliably.
    """
    loaded = model if isinstance(model, Model) else Model(model, threads, device)
    if isinstance(scan, str | os.PathLike):
        scan = channel_files(Path(scan), len(loaded.spec.channels))
    sources = [
        Path(s) if isinstance(s, str | os.PathLike) else s for s in (scan if isinstance(scan, list | tuple) else [scan])
    ]
    paths = [source for source in sources if isinstance(source, Path)]
    if output is not None:
        checked_suffix(Path(output))
        check_output(Path(output), [*paths, loaded.path])
    volumes = [_to_volume(source) for source in sources]
    with blaming(paths[0] if paths else "the image"):
        mask = loaded.segment(volumes)
    if output is not None:
        write_volume(mask, Path(output))
    if hasattr(sources[0], "GetPixelID"):
        from sgunet_plugin.imaging.itk import to_simpleitk

        return to_simpleitk(mask)
    return to_nibabel(mask)


def _to_volume(source: Any) -> Volume:
    if isinstance(source, Path):
        return read_volume(source)
    if hasattr(source, "GetPixelID"):
        from sgunet_plugin.imaging.itk import from_simpleitk

        return from_simpleitk(source)
    if getattr(source, "affine", None) is None or not hasattr(source, "dataobj"):
        raise InputError(f"a {type(source).__name__} has no geometry; give a path, or a nibabel or SimpleITK image")
    return from_nibabel(source)
