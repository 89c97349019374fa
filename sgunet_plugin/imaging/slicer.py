"""3D Slicer's `.seg.nrrd`, which may be cropped to its segments, and has a layer for each depth of overlap."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.io import MAX_LABEL, as_labels
from sgunet_plugin.imaging.itk import read_notes, read_with_grid
from sgunet_plugin.imaging.layers import Structure, layered
from sgunet_plugin.imaging.resampling import bounding_box
from sgunet_plugin.imaging.volume import Volume


def read_slicer(path: Path) -> list[Volume]:
    """A segment keeps its label value, unless one in another layer has taken it."""
    image, grid = read_with_grid(path, segments=True)
    fields = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    stored = np.moveaxis(sitk.GetArrayFromImage(image).reshape(*grid.shape, -1), -1, 0)
    layers = [as_labels(Volume(voxels, grid)) for voxels in stored]
    names: dict[int, str] = {}
    places = {}
    segments = list(takewhile(lambda key: f"{key}_ID" in fields, (f"Segment{index}" for index in count())))
    for index, key in enumerate(segments):
        # Before version 4.11, each segment had a layer to itself.
        layer, value = fields.get(f"{key}_Layer", str(index)), fields.get(f"{key}_LabelValue", "1")
        if not (layer.isdecimal() and value.isdecimal() and int(layer) < len(layers) and 0 < int(value) <= MAX_LABEL):
            raise InputError(f"its segment {index} has no valid layer and label value; save it again in 3D Slicer")
        label = int(value) if int(value) not in names else max(names) + 1
        names[label], places[label] = fields.get(f"{key}_Name") or f"label_{label}", (int(layer), int(value))

    def structures() -> Iterator[Structure]:
        for label, (layer, value) in places.items():
            inside = layers[layer].voxels == value
            yield Structure(label, box := bounding_box(inside), inside[box])

    if len(layers) > 1:
        layers = layered(structures(), grid, names)
    return [replace(layer, names=names, notes=read_notes(image)) for layer in layers]
