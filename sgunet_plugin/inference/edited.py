"""A `Result` from a scan and a user's own mask."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from sgunet_plugin.errors import InputError
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.layers import flattened
from sgunet_plugin.imaging.masks import check_is_mask
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.imaging.placing import placed
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.result import ModelIdentity, Result
from sgunet_plugin.reports.measurements import OrganMeasurement
from sgunet_plugin.reports.regions import label_regions

#: What editors call a label whose name they do not know.
PLACEHOLDER = re.compile(r"(?i)(segment|label)?[ _]?\d*")
RENUMBERED = Finding(
    Code.MASK_RENUMBERED, "an editor has renumbered the mask's labels; they were measured under their former numbers"
)


def edited_result(
    scan: Volume,
    mask: Volume | Sequence[Volume],
    names: Mapping[int, str] | None = None,
    model: ModelIdentity | None = None,
    earlier: Iterable[OrganMeasurement] = (),
) -> Result:
    """`mask`, or its layers, may have any voxel order or grid. `names` stand in for any that it has lost.

    `earlier` are its organs before it was edited, which show whether an editor has renumbered them.
    """
    given = [mask] if isinstance(mask, Volume) else mask
    check_is_mask(given[0])
    own = {label: name for label, name in given[0].names.items() if label and not PLACEHOLDER.fullmatch(name)}
    if len(given) > 1:  # one that others hide is known only by its name
        own = {label: own.get(label, f"label_{label}") for label in given[0].names}
    taken = set(map(canonical_name, own.values()))
    lost = {label: name for label, name in (names or {}).items() if canonical_name(name) not in taken}
    layers = [placed(replace(layer, names=dict(sorted((lost | own).items()))), scan) for layer in given]
    flat = flattened(layers)
    before = {organ.label: organ.volume_ml for organ in earlier if organ.volume_ml}
    if before and not own and (numbers := _former_numbers(flat, before)):
        flat = replace(flat, voxels=np.array([0, *numbers], np.min_scalar_type(numbers[-1]))[flat.voxels]).noting(
            RENUMBERED
        )
    return Result(flat, scan, model, edited=True, layers=layers if len(layers) > 1 else ())


def _former_numbers(mask: Volume, before: Mapping[int, float]) -> list[int] | None:
    """3D Slicer exports its segments as 1, 2, 3 and so on, so each organ after a missing one takes a lower number.

    That shows in the organs that were not edited, which keep their volumes exactly, in several that have about the
    volume of a later organ, or in a number that no organ had.
    """
    now = {label: region.run_ml.sum() for label, region in label_regions(mask.voxels, mask.grid).items()}
    if max(now, default=0) != len(now):
        return None

    def alike(label: int, tolerance: float) -> list[int]:
        return sorted(old for old, ml in before.items() if math.isclose(ml, now[label], rel_tol=tolerance))

    same = {label: label if label in olds else olds[0] for label in sorted(now) if (olds := alike(label, 1e-6))}
    # Organs that changed places, as two kidneys may, did so on purpose.
    kept = {new: old for new, old in same.items() if all((new < n) == (old < o) for n, o in same.items())}
    like_later = [new for new in now.keys() - same if new not in alike(new, 0.5) and max([0, *alike(new, 0.2)]) > new]
    fills_a_gap = len(now) == len(before) and not now.keys() <= mask.names.keys()
    if not (any(old > new for new, old in kept.items()) or len(like_later) > 1 or fills_a_gap):
        return None
    numbers: list[int] = []
    unused = max([*before, *mask.names]) + 1
    for new, old in [*kept.items(), (len(now) + 1, unused)]:
        edited = new - 1 - len(numbers)
        between = sorted(label for label in before if max(numbers, default=0) < label < old)
        if edited == len(between):
            numbers += between
        elif old == unused and not between:  # added segments come last
            numbers += range(unused, unused + edited)
        elif edited:
            raise InputError("an editor has renumbered its labels and dropped their names, which a .seg.nrrd keeps")
        numbers.append(old)
    return None if numbers[:-1] == sorted(now) else numbers[:-1]
