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

    That shows in the organs that were not edited, which keep their volumes exactly, or in a number that no organ had.
    """
    now = {label: region.run_ml.sum() for label, region in label_regions(mask.voxels, mask.grid).items()}
    same = {label: [old for old, ml in before.items() if math.isclose(ml, now[label], rel_tol=1e-6)] for label in now}
    moves = [olds[0] - label for label, olds in same.items() if olds and label not in olds]
    fills_a_gap = len(now) == len(before) and not now.keys() <= mask.names.keys()
    if not (moves or fills_a_gap) or min(moves, default=0) < 0 or max(now) != len(now):
        return None
    if len(now) != len(before):
        raise InputError("an editor has renumbered its labels and dropped their names; save it with its own numbers")
    return sorted(before)
