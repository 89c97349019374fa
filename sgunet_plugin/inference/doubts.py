"""What a user should know about the organs that a model found."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.inference.placement import Placement
from sgunet_plugin.inference.postprocessing import SURE_MARGIN
from sgunet_plugin.inference.scores import Scores
from sgunet_plugin.inference.spec import Label, ModelSpec

TIP_ML = 5


def findings_about(
    scores: Scores, placement: Placement, spec: ModelSpec, quality: Mapping[int, float]
) -> list[Finding]:
    advice = f"check that this is an unaltered {spec.modality} scan"
    if not any(margin.max() > 0 for margin in scores.margins):
        return [Finding(Code.NOTHING_FOUND, f"the model found no organ; if the scan shows one, {advice}")]
    findings = []
    voxel_ml = placement.voxel_ml * math.prod(spec.tiling.stride)
    if unsure := tuple(unsure_labels(scores.margins, spec.labels, voxel_ml, quality)):
        sentence = f"the model is unsure of the {', '.join(unsure)}, which may well be wrong; look at the mask"
        findings.append(Finding(Code.LOW_QUALITY, f"{sentence}, and {advice}", unsure))
    if cut := tuple(_cut_short(scores, spec, voxel_ml) if placement.focus else ()):
        sentence = f"the {', '.join(cut)} may go on beyond the region in which the model looked; look at the mask"
        findings.append(Finding(Code.LOW_QUALITY, sentence, cut))
    return findings


def unsure_labels(
    margins: np.ndarray, labels: Sequence[Label], voxel_ml: float, quality: Mapping[int, float]
) -> Iterator[str]:
    """A tip at the scan's edge is nearly all outline, where no network is sure, so it is not judged."""
    for margin, label in zip(margins, labels, strict=True):
        is_low = label.quality is not None and quality.get(label.value, 1) < label.quality.lowest
        found = np.count_nonzero(margin > 0) if label.min_sure or is_low else 0
        is_unsure = found * voxel_ml > label.min_ml and np.count_nonzero(margin > SURE_MARGIN) < label.min_sure * found
        if is_unsure or (is_low and found * voxel_ml > min(label.min_ml, TIP_ML)):
            yield label.name


def _cut_short(scores: Scores, spec: ModelSpec, voxel_ml: float) -> Iterator[str]:
    """The labels of which a millilitre lies on a face of the first pass's box, where the scan goes on."""
    cells = np.zeros(len(spec.labels))
    for axis, matrix in enumerate(scores.weights):
        for end in (end for end in np.flatnonzero(matrix.any(axis=1))[[0, -1]] if 0 < end < len(matrix) - 1):
            face = scores.margins.take(matrix[end].argmax(), 1 + axis)
            cells += np.bincount(face.argmax(axis=0)[face.max(axis=0) > 0], minlength=len(cells))
    return (x.name for x, count in zip(spec.labels, cells, strict=True) if count * voxel_ml > 1 and not x.open_ended)
