"""One scan that has been found but not yet read."""

import os
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sgunet_plugin.errors import InputError
from sgunet_plugin.findings import Finding
from sgunet_plugin.imaging.io import SUFFIXES, read_volume, volume_files, volume_stem, volume_suffix
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.channels import channel_files

if TYPE_CHECKING:
    from sgunet_plugin.imaging.dicom.series import Series
    from sgunet_plugin.inference.model import Model
    from sgunet_plugin.inference.result import Result

#: Gives the model for a scan's first channel.
ModelFor = Callable[[Volume], "Model"]
#: Formats that users may mistake for ones that we read. Any other file may be DICOM, which needs no suffix.
FOREIGN_SUFFIXES = {".gz", ".bz2", ".xz", ".tar", ".npy", ".npz", ".png", ".tif", ".mgz", ".mnc"}


@dataclass(frozen=True)
class Scan:
    """`name` is what a table calls it, and `origin` what a message blames.

    `images` are volume files or images in memory, one for each channel. A DICOM scan has a `series` instead.
    If that was chosen among others, `why` says so, and `findings` and `result` are what came of looking at them.
    """

    name: str
    origin: Path | str
    images: Sequence[Any] = ()
    series: "Series | None" = None
    why: str = ""
    findings: Sequence[Finding] = ()
    result: "Result | None" = field(default=None, repr=False, compare=False)

    @property
    def files(self) -> list[Path]:
        if self.series:
            return self.series.files
        return [file for image in self.images if isinstance(image, Path) for file in volume_files(image)]

    def read_first(self) -> Volume:
        """The first channel, which can be read before the model is known."""
        if self.series:
            from sgunet_plugin.imaging.dicom.read import read_series

            return ((self.result and self.result.scan) or read_series(self.series)).noting(*self.findings)
        return read_image(self.images[0])

    def earlier_result(self) -> "Result | None":
        return self.result and self.result.noting(*self.findings)

    def other_channels(self, channels: int) -> Sequence[Any]:
        """For `read_image`. A file given alone stands for its siblings too."""
        alone = len(self.images) == 1 and self.files
        return (channel_files(self.files[0], channels) if alone else self.images)[1:]


def as_scan(scan: Any, series: int | str | None = None, model_for: ModelFor | None = None) -> Scan:
    """Whatever the Python interface takes for a scan."""
    if isinstance(scan, str | os.PathLike):
        return find_scan(Path(scan), None if series is None else str(series), model_for)
    given = scan if isinstance(scan, list | tuple) else [scan]
    images = [Path(image) if isinstance(image, str | os.PathLike) else image for image in given]
    if not images:
        raise InputError("the list of images is empty; give one for each of the model's channels")
    if isinstance(images[0], Path):
        return Scan(volume_stem(images[0]), images[0], images)
    return Scan("image", "the image", images)


def find_scan(
    path: Path, series: str | None = None, model_for: ModelFor | None = None, drawn_on: Container[str] = ()
) -> Scan:
    """The one scan in a volume file, or in a DICOM file, folder or zip, where `series` chooses among several.

    With `model_for`, the best is the default. Without, as for a user's own mask, which fits any phase, there is none
    but a series whose UID the mask says it was `drawn_on`.
    """
    if path.suffix == ".img" and path.with_suffix(".hdr").is_file():
        path = path.with_suffix(".hdr")
    if volume_suffix(path) and not path.is_dir():
        return Scan(volume_stem(path), path, [path])
    if path.suffix.lower() in FOREIGN_SUFFIXES and not path.is_dir():
        raise InputError(f"{path}: unknown format; give DICOM, a zip of it, or one of {', '.join(SUFFIXES)}")
    from sgunet_plugin.imaging.dicom.series import choose_series, find_series
    from sgunet_plugin.inference.choice import PHASES, choose_scans
    from sgunet_plugin.inference.job import model_opener

    try:
        found = find_series(path)
    except InputError:
        if path.is_dir() and any(map(volume_suffix, path.iterdir())):
            raise InputError(f"{path}: it is a folder of scans; give one of them, or a folder as the output") from None
        raise
    if series is None:
        found = [one for one in found if one.slices[0].key.series_uid in drawn_on] or found
    if model_for or series in PHASES:
        chosen = choose_scans(found, series, model_for or model_opener(None))
    else:
        chosen = [Scan(dicom_name(path), path, series=one) for one in choose_series(found, series)]
    if len(chosen) > 1:
        raise InputError(f"{path}: its {len(chosen)} series need a mask each; give a folder as the output")
    return chosen[0]


def dicom_name(path: Path) -> str:
    """A DICOM export's name, less any suffix that is not part of a UID."""
    path = (path.parent if path.name.upper() == "DICOMDIR" else path).absolute()
    path = path.resolve() if path.name == ".." else path
    return path.stem if path.suffix[1:].isalpha() and not path.is_dir() else path.name


def read_image(image: Any) -> Volume:
    if isinstance(image, Volume):
        return image
    if isinstance(image, Path):
        return read_volume(image)
    if is_simpleitk(image):
        from sgunet_plugin.imaging.itk import from_simpleitk

        return from_simpleitk(image)
    if getattr(image, "affine", None) is None or not hasattr(image, "dataobj"):
        raise InputError(f"a {type(image).__name__} has no geometry; give a path, or a nibabel or SimpleITK image")
    from sgunet_plugin.imaging.nifti import from_nibabel

    return from_nibabel(image)


def is_simpleitk(image: Any) -> bool:
    return hasattr(image, "GetPixelID")
