"""Structures that may overlap, held as label maps on one grid. All have the same names, and a label is in just one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sgunet_plugin.errors import InputError
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.geometry import label_boxes
from sgunet_plugin.imaging.placing import name_of
from sgunet_plugin.imaging.resampling import Box
from sgunet_plugin.imaging.volume import Grid, Volume

MAX_LAYERS = 64


class Structure(NamedTuple):
    """`inside` is cropped to `box`."""

    label: int
    box: Box
    inside: np.ndarray


def structures_in(layers: Iterable[Volume]) -> Iterator[Structure]:
    for layer in layers:
        for label, box in label_boxes(layer.voxels).items():
            yield Structure(label, box, layer.voxels[box] == label)


def layered(structures: Iterable[Structure], grid: Grid, names: Mapping[int, str]) -> list[Volume]:
    """Each structure goes into the first layer that has room for all of it."""
    layers = [np.zeros(grid.shape, np.min_scalar_type(max(names, default=0)))]
    for label, box, inside in structures:
        layer = next((layer for layer in layers if not layer[box][inside].any()), None)
        if layer is None:
            if len(layers) == MAX_LAYERS:
                raise InputError(f"over {MAX_LAYERS} of its structures overlap, the limit; export fewer of them")
            layers.append(layer := np.zeros(grid.shape, layers[0].dtype))
        layer[box][inside] = label
    return [Volume(layer, grid, names=names) for layer in layers]


def all_named(mask: Volume) -> Volume:
    labels = sorted({*mask.names, *label_boxes(mask.voxels)} - {0})
    return replace(mask, names={label: name_of(label, mask.names) for label in labels})


def only(mask: Volume, names: Mapping[int, str]) -> Volume:
    """Under these names, without the labels that they leave out."""
    if len(names) == len(mask.names):
        return replace(mask, names=names)
    voxels = np.zeros(mask.voxels.shape, mask.voxels.dtype)
    for kept, plane in zip(voxels, mask.voxels, strict=True):
        for label in names:
            kept[plane == label] = label
    return replace(mask, voxels=voxels, names=names)


def flattened(layers: Sequence[Volume]) -> Volume:
    """One label map, in which a shared voxel goes to the smallest structure: a tumour shows in its organ."""
    if len(layers) == 1:
        return layers[0]
    voxels = np.zeros(layers[0].grid.shape, layers[0].voxels.dtype)
    for label, box, inside in sorted(structures_in(layers), key=lambda one: -np.count_nonzero(one.inside)):
        voxels[box][inside] = label
    return replace(layers[0], voxels=voxels).noting(*(finding for layer in layers for finding in layer.findings))


def overlap_findings(layers: Sequence[Volume], flat: Volume) -> list[Finding]:
    """What each structure lost in `flattened`."""
    findings = []
    for label, box, inside in structures_in(layers if len(layers) > 1 else []):
        if lost := np.count_nonzero(flat.voxels[box][inside] != label) / np.count_nonzero(inside):
            name = name_of(label, flat.names)
            sentence = (
                f"a label map has one label for each voxel, so {name!r} loses {100 * lost:.3g} % to smaller "
                "structures; --split, SEG and RTSTRUCT keep it whole"
            )
            findings.append(Finding(Code.OVERLAP, sentence, (name,)))
    return findings
