"""Giving an organ back the tumours and vessels that a dataset cuts out of it."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.imaging.resampling import bounding_box
from sgunet_plugin.imaging.volume import Volume

_LESION = re.compile(
    r"(tumou?r|cancer|carcinoma|hcc|neoplasm|metastas[ie]|lesion|nodule|mass|cyst|abscess|stone|necrosis|ha?emangioma)"
    r"(e?s)?(?![a-z])"
)
_VESSEL = re.compile(r"(vessel|vein|artery|arterie|duct)s?(?![a-z])")
_WITHOUT = re.compile(r"(^|_)(without|w_o|wo|no|non|minus|except|excl|excluding)(_|$)")
_WITH = re.compile(r"_(with|plus|incl|including)_")
_ADJECTIVES = {"hepatic": "liver", "renal": "kidney", "pancreatic": "pancreas", "splenic": "spleen"}
#: How much of its outline a piece must share with an organ: a lesion may bulge out of its own, and nothing else may.
BULGING, ENCLOSED = 0.25, 0.9


class Inner(NamedTuple):
    """A mask's value, whose pieces join the one of `organs` that forms `share` of their outline. 0 means all do."""

    value: int
    organs: tuple[int, ...]
    share: float


def inner_labels(labels: Mapping[str, int], chosen: Collection[int]) -> Iterator[Inner]:
    """Of the labels that are not `chosen`, those that may lie in one that is."""
    names = {value: canonical_name(name) for name, value in labels.items()}
    kinds = {value: _kind(name) for value, name in names.items()}
    organs = [value for value, name in names.items() if not kinds[value] and not _WITHOUT.search(name)]
    for value in (value for value in names if kinds[value] and value not in chosen):
        place = _words(_LESION.sub("", names[value]))
        own = [organ for organ in organs if kinds[value] is _LESION and place <= _words(names[organ])]
        if not set(own or organs).isdisjoint(chosen):
            yield Inner(value, tuple(own or organs), 0 if len(own) == 1 else BULGING if own else ENCLOSED)


def may_lie_in_an_organ(name: str) -> bool:
    return _kind(canonical_name(name)) is not None


def _kind(name: str) -> re.Pattern | None:
    is_organ = _WITHOUT.search(name) or _WITH.search(name)
    return None if is_organ else next((kind for kind in (_LESION, _VESSEL) if kind.search(name)), None)


def _words(name: str) -> set[str]:
    return {_ADJECTIVES.get(word, word) for word in re.findall("[a-z]+", name)}


def join_organs(mask: Volume, inner: Inner) -> None:
    """Changes the mask. A vessel runs on outside its organ, so what must be enclosed is judged by axial slice."""
    if not inner.share:
        mask.voxels[mask.voxels == inner.value] = inner.organs[0]
        return
    box = mask.voxels[_widened(bounding_box(mask.voxels == inner.value))]
    axial = int(np.argmax(abs(mask.grid.affine[2, :3]) / mask.grid.spacing))
    for part in np.moveaxis(box, axial, 0) if inner.share == ENCLOSED else [box]:
        pieces, _ = ndimage.label(part == inner.value)
        for number, found in enumerate(ndimage.find_objects(pieces) if pieces.size else (), 1):
            near, piece = part[_widened(found)], pieces[_widened(found)] == number
            outline = near[ndimage.binary_dilation(piece) & ~piece]
            contact, organ = max((np.count_nonzero(outline == organ), organ) for organ in inner.organs)
            if contact and contact >= inner.share * len(outline):
                near[piece] = organ


def _widened(box: tuple[slice, ...]) -> tuple[slice, ...]:
    return tuple(slice(max(0, side.start - 1), side.stop + 1) for side in box)
