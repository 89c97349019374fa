"""Every organ's probabilities in one NIfTI file."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sgunet_plugin.imaging.nifti import write_nifti
from sgunet_plugin.imaging.volume import Volume

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result

LEVELS = 255


def write_probabilities(result: "Result", path: Path) -> None:
    """The fourth axis has the organs in their labels' order. Scaled bytes make it a quarter of the size."""
    organs = [name for _, name in sorted(result.mask.names.items())]

    def frame(organ: str) -> Volume:
        image = result.label_map(organ)
        np.multiply(image.voxels, LEVELS, out=image.voxels)
        voxels = np.rint(image.voxels, out=image.voxels).astype(np.uint8)
        notes = {**image.notes, "sgunet_organs": json.dumps(organs)}
        return replace(image, voxels=voxels, slope=1 / LEVELS, notes=notes)

    write_nifti(frame(organs[0]), path, map(frame, organs[1:]), len(organs))
