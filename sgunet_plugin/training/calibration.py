"""Fitting the Dice that a model expects of itself to the Dice that it had on validation scans."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from sgunet_plugin.inference.quality import Evidence
from sgunet_plugin.inference.spec import Quality

#: A label gets no expected Dice from fewer validation cases than this.
FEWEST_CASES = 4
#: Errors beyond this count linearly, so that one failure does not set an organ's usual level.
SMALL_ERROR = 0.01
#: How strongly an organ's own offset is held at zero, in cases.
SHRINKAGE = 0.5
#: An expected Dice is low if it is under the organ's usual one by this much, plus this share of its usual error.
LOW_BY, LOW_BY_SHARE = 0.04, 0.4


class Observation(NamedTuple):
    case: str
    organ: str
    evidence: Evidence
    dice: float


def calibrate(observations: Sequence[Observation]) -> dict[str, Quality]:
    """The organs share their weights, since each has few cases, and each has its own offset."""
    organs = [organ for organ, count in Counter(one.organ for one in observations).items() if count >= FEWEST_CASES]
    rows = [one for one in observations if one.organ in organs]
    if not rows:
        return {}
    which, errors = np.array([organs.index(one.organ) for one in rows]), 1 - np.array([one.dice for one in rows])
    weights, offsets = fit_errors(np.array([one.evidence for one in rows]), which, errors)
    usual = [float(np.median(errors[which == index])) for index in range(len(organs))]
    return {
        organ: Quality(*np.round([offset, *weights, 1 - error * (1 + LOW_BY_SHARE) - LOW_BY], 4).tolist())
        for organ, offset, error in zip(organs, offsets, usual, strict=True)
    }


def fit_errors(evidence: np.ndarray, organs: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A weight for each column of `evidence`, none negative, and an offset for each organ's index."""
    kinds, count = evidence.shape[1], organs.max() + 1

    def misfit(values: np.ndarray) -> np.ndarray:
        offsets = values[kinds:]
        return np.append(evidence @ values[:kinds] + offsets[organs] - errors, SHRINKAGE * offsets)

    bounds = np.append(np.zeros(kinds), np.full(count, -1)), np.inf
    start = np.append(np.full(kinds, 0.1), np.zeros(count))
    fitted = least_squares(misfit, start, bounds=bounds, loss="soft_l1", f_scale=SMALL_ERROR).x
    return fitted[:kinds], fitted[kinds:]
