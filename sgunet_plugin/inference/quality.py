"""The Dice that a model expects of itself, from how sure it is and how far its two passes agree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sgunet_plugin.imaging.resampling import bounding_box, resample
from sgunet_plugin.inference.first_pass import Glance
from sgunet_plugin.inference.scores import Scores, lead_of
from sgunet_plugin.inference.spec import Label

#: Voxels whose odds are lower than this add nothing worth counting.
FAINTEST_MARGIN = -3.0


class Evidence(NamedTuple):
    """`doubt` is one minus the Dice that the probabilities imply, and `disagreement` that between the two passes."""

    doubt: float
    disagreement: float


def gather_evidence(scores: Scores, labels: Sequence[Label], glance: Glance | None) -> dict[int, Evidence]:
    """For each label that was found, by its value."""
    places = [matrix.T @ np.arange(len(matrix)) / matrix.sum(axis=0).clip(1e-6) for matrix in scores.weights]
    from_glance = glance.weights(places) if glance else []
    evidence, faintest = {}, scores.margins.max(axis=0, initial=0) + FAINTEST_MARGIN
    for index, label in enumerate(labels):
        box = bounding_box(scores.margins[index] > faintest)
        lead = lead_of(index, scores.margins[(slice(None), *box)])
        if not (found := lead > 0).any():
            continue
        disagreement = 0.0
        if glance and label.name in glance.names:
            first = resample(
                lead_of(glance.names.index(label.name), glance.margins),
                [w[side] for w, side in zip(from_glance, box, strict=True)],
            )
            disagreement = 1 - _soft_dice(_probability(first), found)
        evidence[label.value] = Evidence(1 - _soft_dice(_probability(lead), found), disagreement)
    return evidence


def expected_dice(label: Label, evidence: Evidence) -> float | None:
    if label.quality is None:
        return None
    weights = label.quality
    return float(np.clip(1 - weights.error - np.dot((weights.doubt, weights.disagreement), evidence), 0, 1))


def _probability(margin: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(margin / 2)


def _soft_dice(probability: np.ndarray, mask: np.ndarray) -> float:
    return float(2 * probability.sum(where=mask) / (probability.sum() + np.count_nonzero(mask)))
