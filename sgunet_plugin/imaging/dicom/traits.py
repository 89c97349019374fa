"""What a series' headers say about its worth for segmenting, before any image is looked at."""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from sgunet_plugin.imaging.dicom.elements import quiet_pydicom, read_header, text
from sgunet_plugin.imaging.dicom.series import Series
from sgunet_plugin.imaging.dicom.stacks import mean_gap, normal_of

#: Treatment machines call their cone-beam scans CT, so only their names tell.
CONE_BEAM = re.compile(r"cbct|cone.?beam|on.?board imager|patient verification|truebeam|halcyon|\bxvi\b|dynact", re.I)
NAMING = ("SeriesDescription", "ImageType", "Manufacturer", "ManufacturerModelName")
DIFFUSION = re.compile(r"(?<![a-z])(diffusion|dwi|adc|tracew)(?![a-z])", re.I)
#: The lung and bone kernels of GE, Siemens, Philips and Canon.
SHARP_KERNEL = re.compile(r"lung|bone|edge|sharp|\b([BI][6-9]\d|Br[6-9]\d|Bl\d\d|Y[A-F]\b|FC[358]\d)", re.I)
#: Reconstructions of one pass through the body start within this many seconds of each other.
SAME_PASS_SECONDS = 2


class Traits(NamedTuple):
    """The lesser is the better. `doubt` says why the series is only a last resort, if it is."""

    doubt: str
    is_not_axial: bool
    is_sharp: bool
    slice_mm: float


def traits_of(series: Series) -> Traits:
    first = series.slices[0]
    kind = first.distinctions["ImageType"]
    doubts = {
        "cone-beam CT": series.modality == "CT" and CONE_BEAM.search(_names(series)),
        "diffusion MR": series.modality == "MR" and DIFFUSION.search(f"{kind} {first.description}"),
        "derived from other images": "DERIVED" in kind,
    }
    return Traits(
        next(filter(doubts.get, doubts), ""),
        bool(abs(normal_of(first)).argmax() != 2),
        bool(SHARP_KERNEL.search(first.distinctions["ConvolutionKernel"])),
        round(float(max(first.thickness, mean_gap(series.slices))), 1),
    )


def bounds(series: Series) -> np.ndarray:
    """The low and the high corner of the box around it, in DICOM's millimetres."""
    first = series.slices[0]
    sides = first.orientation.reshape(2, 3)[::-1] * (first.spacing * first.shape)[:, None]
    ends = np.array([first.position, series.slices[-1].position])
    return np.array([ends.min(0) + sides.clip(max=0).sum(0), ends.max(0) + sides.clip(min=0).sum(0)])


def same_frame(one: Series, other: Series) -> bool:
    """Whether their positions can be compared."""
    return one.slices[0].key.frame_of_reference == other.slices[0].key.frame_of_reference != ""


def same_pass(one: Series, other: Series) -> bool:
    """Whether both were reconstructed from the same raw data, if their times can be trusted."""
    starts = [min(image.time for image in series.slices) for series in (one, other)]
    return same_frame(one, other) and min(starts) > 0 and max(starts) - min(starts) <= SAME_PASS_SECONDS


@quiet_pydicom()
def _names(series: Series) -> str:
    with suppress(Exception):  # reading the series will say what is wrong with the file
        if header := read_header(series.slices[0].source):
            return " ".join(text(header.dataset, keyword) for keyword in NAMING)
    return ""
