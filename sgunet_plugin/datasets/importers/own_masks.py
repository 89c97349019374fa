"""A user's scan and its mask, in any format, as a case of a dataset."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sgunet_plugin.datasets.importers.published import Content
from sgunet_plugin.datasets.inner_labels import inner_labels, join_organs, may_lie_in_an_organ
from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.findings import Code
from sgunet_plugin.imaging.io import list_volumes, volume_stem
from sgunet_plugin.imaging.layers import Structure, flattened, layered, only, structures_in
from sgunet_plugin.imaging.masks import check_is_mask, open_mask
from sgunet_plugin.imaging.organs import TISSUE, canonical_name, coding
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.edited import PLACEHOLDER

#: Neighbours that were drawn one at a time share a few voxels. Past this share, one holds the other.
MOST_OVERLAP = 0.05
NOTES = {
    Code.MASK_RESAMPLED: "the mask was resampled onto its scan's voxels",
    Code.MASK_CUT: "the mask reaches beyond its scan, and was cut",
    Code.SLICE_GAP: "slices seem to be missing",
}


def read_organs(path: Path, scan: Volume, names: Mapping[int, str], organs: Collection[str] = ()) -> Volume:
    """A mask file, or a folder with one for each organ, on the scan's grid. `names` serve a label map that has none."""
    files = list_volumes(path) if path.is_dir() else []
    if len(files) > 1:
        return _from_organ_files(files, scan, organs)
    layers = _layers(files[0] if files else path, scan)
    if not all(map(PLACEHOLDER.fullmatch, layers[0].names.values())):
        names = layers[0].names
    elif files and (not names or _is_one_organ(files[0], layers)):
        return _from_organ_files(files, scan, organs)
    with blaming(path):
        return as_organs([replace(layer, names=names) for layer in layers], organs)


def as_organs(layers: Sequence[Volume], organs: Collection[str] = ()) -> Volume:
    """One label map of these `organs`, or of all, by their usual names. One that has no voxel is known to be absent."""
    check_is_mask(layers[0])
    names, structures = {n: canonical_name(name) for n, name in layers[0].names.items()}, list(structures_in(layers))
    kept = {label: name for label, name in names.items() if label and _is_needed(name, organs)}
    for label in (one.label for one in structures if one.label in kept or one.label not in names):
        if PLACEHOLDER.fullmatch(names.get(label, "")):
            raise InputError(f"its label {label} has no name; name it, or import with --labels 1:liver,2:spleen")
    kept = {label: name for label, name in kept.items() if not PLACEHOLDER.fullmatch(name)}
    return _flat([one for one in structures if one.label in kept], kept, layers[0], organs)


def _is_one_organ(file: Path, layers: Sequence[Volume]) -> bool:
    """Such as `spleen.nii.gz`, whose 1 is not the 1 of other cases' label maps."""
    return coding(volume_stem(file)).category != TISSUE and len(list(structures_in(layers))) <= 1


def _is_needed(name: str, organs: Collection[str]) -> bool:
    return name != "background" and (not organs or name in organs or may_lie_in_an_organ(name))


def _layers(path: Path, scan: Volume) -> list[Volume]:
    mask = open_mask(path)
    layers = mask.layers(scan)
    if isinstance(mask.content, list) and any(f.code == Code.MASK_RESAMPLED for f in layers[0].findings):
        own = mask.content[0].grid
        if own.shape == scan.grid.shape:  # drawn on these voxels, so one of the two headers is wrong
            raise InputError(
                f"{path}: it has its scan's size, but lies {own.distance_to(scan.grid):.3g} mm from it; "
                "give it the scan's geometry"
            )
    return layers


def _from_organ_files(files: Sequence[Path], scan: Volume, organs: Collection[str]) -> Volume:
    """Only each organ's box is kept, since TotalSegmentator writes over a hundred files."""
    structures, names = [], {}
    for label, file in enumerate(files, 1):
        if _is_needed(name := canonical_name(volume_stem(file)), organs):
            layers = _layers(file, scan)
            if len(found := list(structures_in(layers))) > 1:
                raise InputError(f"{file}: it holds several labels; a case's folder takes one file for each organ")
            structures += [one._replace(label=label) for one in found]
            names[label], scan = name, scan.noting(*layers[0].findings)
    return _flat(structures, names, scan, organs)


def _flat(structures: Sequence[Structure], names: Mapping[int, str], like: Volume, organs: Collection[str]) -> Volume:
    """A tumour or a vessel may take an organ's voxels, and gives them back if it is left out. Nothing else may."""
    mask = like.with_labels(flattened(layered(structures, like.grid, names)).voxels, names)
    chosen = {label: name for label, name in names.items() if not organs or name in organs}
    for label, box, inside in (one for one in structures if one.label in chosen):
        shares = np.bincount(mask.voxels[box][inside]) / np.count_nonzero(inside)
        for other in map(int, np.flatnonzero(shares > MOST_OVERLAP)):
            if names[other] != names[label] and not may_lie_in_an_organ(names[other]):
                raise InputError(
                    f"{names[other]!r} covers {shares[other]:.0%} of {names[label]!r}, and a voxel can have only one "
                    "label; remove one, or choose with --organs"
                )
    for inner in inner_labels({name: label for label, name in names.items()}, chosen):
        join_organs(mask, inner)
    return only(mask, chosen)


def as_content(scans: list[Volume], mask: Volume, labels: Mapping[int, str], notes: list[str]) -> Content:
    """With the mask renumbered to the dataset's `labels`."""
    values = {canonical_name(name): value for value, name in labels.items()}
    table = np.zeros(max(mask.names, default=0) + 1, np.min_scalar_type(max(labels)))
    table[list(mask.names)] = [values[name] for name in mask.names.values()]
    notes += dict.fromkeys(NOTES[finding.code] for finding in mask.findings if finding.code in NOTES)
    return scans, table[mask.voxels]
