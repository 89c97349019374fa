"""A small network's look at a whole scan: where its organs are, which way the body lies, and how large it is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cc3d
import numpy as np

from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.resampling import Box, bounding_box, linear_weights
from sgunet_plugin.imaging.volume import Grid, Volume
from sgunet_plugin.inference.placement import Focus, Placement, axis_directions, match_axes
from sgunet_plugin.inference.postprocessing import SURE_MARGIN
from sgunet_plugin.inference.preprocessing import Window, windowed
from sgunet_plugin.inference.spec import ModelSpec
from sgunet_plugin.inference.tiling import Network, predict_margins

#: The main network runs wherever an organ's odds are above about 1 to 4, and has the last word there.
FAINT_MARGIN = -1.5
#: A scan shows no organ unless the first pass is sure of this much. A brain or a large tumour gives up to 1 ml.
SEEN_ML = 3
#: It takes this much of an adult's organs to tell how the body lies, and how large it is.
TELLING_ML = 100
#: Apart from the main group of organs, another counts if it has this share of its evidence.
GROUP_SHARE = 0.1
#: Kept around the organs, in an adult's millimetres: toward the right, front and head, and away from them.
BORDER_MM = np.array([[14, 14], [14, 14], [20, 20]])
#: Toward the head and the feet, if the model has labels that go on along the body.
OPEN_ENDED_BORDER_MM = (60, 30)
#: In a scan that shows less of the organs' height, a tip may lie far from the rest, so whole slices are kept.
SHORTEST_BOXED_MM = 120
#: The scan is read at steps of up to this share of the first pass's spacing.
THINNED_SHARE = 0.65
#: Sizes, as shares of a usual adult's. Only a child is rescaled.
SMALLEST_ADULT, LARGEST_CHILD, SMALLEST_CHILD = 0.86, 0.78, 0.35
_LIES = {
    "L": (Code.MIRRORED, "mirrored: either it has situs inversus, or the header swaps left and right"),
    "S": (Code.WRONG_ORIENTATION, "upside down, as if its slices were in reverse order"),
    "LP": (Code.WRONG_ORIENTATION, "turned over, as if it lay prone and the header said supine"),
    "LS": (Code.WRONG_ORIENTATION, "turned round, as if it lay feet first and the header said head first"),
}


@dataclass(frozen=True, eq=False)
class Glance:
    """What the first pass saw. `margins` lie along the scan's axes, and `cells` give each voxel's place among them.

    `reversal` is the log-odds that the body is reversed from right to left, from front to back and from head to foot.
    """

    names: list[str]
    margins: np.ndarray
    cells: Sequence[np.ndarray]
    organs: Box
    reversal: np.ndarray
    size: float

    def focuses(self, grid: Grid, spec: ModelSpec) -> list[Focus]:
        """At an adult's size, the scan as its header has it and, if it seems to lie otherwise, as it seems."""
        size = max(self.size, SMALLEST_CHILD) if self.size < LARGEST_CHILD else 1.0
        poses = dict.fromkeys([(1 / size,) * 3, tuple(np.where(self.reversal > 0, -1, 1) / size)])
        return [Focus(self._box(grid, np.array(pose), spec), pose) for pose in poses]

    def weights(self, places: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For each axis, the matrix that takes margins to these fractional indices of the scan."""
        return [
            linear_weights(np.interp(wanted, np.arange(len(cells)), cells), length)
            for wanted, cells, length in zip(places, self.cells, self.margins.shape[1:], strict=True)
        ]

    def _box(self, grid: Grid, pose: np.ndarray, spec: ModelSpec) -> Box:
        grid = grid.scaled(pose)
        borders = BORDER_MM.copy()
        if any(label.open_ended for label in spec.labels):
            borders[2] = OPEN_ENDED_BORDER_MM
        axes, backward = match_axes(grid, "RAS")
        tile_mm = dict(
            zip(match_axes(grid, spec.orientation)[0], np.multiply(spec.tiling.divisor, spec.spacing), strict=True)
        )
        box, is_short = [slice(0, length) for length in grid.shape], False
        for ras in (2, 1, 0):
            axis = axes[ras]
            side, places = self.organs[axis], grid.positions(axis) * grid.spacing[axis]
            after, before = borders[ras, :: -1 if backward[ras] else 1]
            low, high = places[side.start] - before, places[side.stop - 1] + after
            if ras == 2:
                is_short = high - low - before - after < SHORTEST_BOXED_MM
            elif is_short:
                break
            else:  # the network takes whole multiples, so fill them with the body and not with padding
                length = math.ceil(max(high - low, spec.narrowest_mm * 0.6) / tile_mm[axis]) * tile_mm[axis]
                half = (length - grid.spacing[axis]) / 2
                middle = np.clip((low + high) / 2, *sorted((half, places[-1] - half)))
                low, high = middle - half, middle + half
            box[axis] = slice(int(np.searchsorted(places, low)), int(np.searchsorted(places, high, "right")))
        return tuple(box)


@dataclass(frozen=True)
class FirstPass:
    spec: ModelSpec
    logits: Network

    def look(self, scans: Sequence[Volume], windows: Sequence[Window], threads: int) -> Glance | None:
        """None if the scan shows none of the organs."""
        glance = self._look(scans, windows, threads, 1.0)
        if glance and glance.size < SMALLEST_ADULT:  # the network overrates a small body, and sees it better enlarged
            return self._look(scans, windows, threads, max(glance.size, SMALLEST_CHILD)) or glance
        return glance

    def _look(self, scans: Sequence[Volume], windows: Sequence[Window], threads: int, size: float) -> Glance | None:
        spec, grid = self.spec, scans[0].grid.scaled((1 / size,) * 3)
        index = _thinning(grid, spec)
        placement = Placement(grid.part(index), spec.orientation, spec.spacing)
        images = [windowed(scan.part(index), w, placement, threads) for scan, w in zip(scans, windows, strict=True)]
        scores, weights = placement.to_scan(predict_margins(np.stack(images), spec, self.logits), spec.tiling.stride)
        open_ended = np.array([label.open_ended for label in spec.labels])
        margins = scores[: len(open_ended)]
        best = margins[~open_ended].max(axis=0) - margins[open_ended].max(axis=0, initial=0)
        sure_ml = np.count_nonzero(best > SURE_MARGIN) * placement.voxel_ml * math.prod(spec.tiling.stride)
        if sure_ml < SEEN_ML:
            return None
        groups = cc3d.connected_components(np.ascontiguousarray(best > FAINT_MARGIN))
        evidence = np.bincount(groups.ravel(), best.clip(0, 4).ravel())
        inside = (evidence >= GROUP_SHARE * evidence.max())[groups]
        cells = [
            np.interp(np.arange(length), np.arange(length)[part], matrix @ np.arange(matrix.shape[1]))
            for length, part, matrix in zip(grid.shape, index, weights, strict=True)
        ]
        # A smaller organ may lie apart from the rest, but on their slices.
        along = match_axes(grid, "RAS")[0][2]
        beside = inside.any(axis=tuple({0, 1, 2} - {along}), keepdims=True) & (best > 0)
        organs = tuple(map(_voxels_of, bounding_box(inside | beside), cells))
        *reversal, log_size = np.average(scores[len(spec.labels) :, inside], 1, best[inside].clip(0, 4))
        pose = np.abs(axis_directions(spec.orientation)) @ reversal, size * math.exp(log_size)
        if sure_ml < TELLING_ML * math.exp(log_size) ** 3:
            pose = np.zeros(3), 1.0
        return Glance(list(spec.names.values()), margins, cells, organs, *pose)


def pose_findings(focus: Focus) -> list[Finding]:
    findings = []
    if reversed_axes := "".join(name for name, scale in zip("LPS", focus.pose, strict=True) if scale < 0):
        code, how = _LIES.get(reversed_axes, (Code.WRONG_ORIENTATION, "not the way that the header says"))
        findings.append(
            Finding(
                code,
                f"the body's orientation is {how}. The organs are labelled by their anatomy, so the right kidney is "
                "the one below the liver; check the header's orientation",
            )
        )
    if (size := 1 / abs(focus.pose[0])) < 1:
        sentence = f"the body is about {size:.0%} of an adult's size, and the model learned from adults"
        findings.append(Finding(Code.SMALL_BODY, f"{sentence}; look at the mask, and check the header's spacing"))
    return findings


def _thinning(grid: Grid, spec: ModelSpec) -> Box:
    """Every so many voxels, counted from the same side of the body whatever the voxel order."""
    index = [slice(None)] * 3
    for axis, backward, wanted in zip(*match_axes(grid, spec.orientation), spec.spacing, strict=True):
        last = grid.shape[axis] - 1
        step = max(1, min(int(THINNED_SHARE * wanted / grid.spacing[axis] + 0.02), last // 4))
        spare = last % step
        index[axis] = slice(spare - spare // 2 if backward else spare // 2, None, step)
    return tuple(index)


def _voxels_of(cells: slice, places: np.ndarray) -> slice:
    distance = np.maximum(cells.start - places, places - cells.stop + 1)
    found = np.flatnonzero(distance <= max(0.5, distance.min()))
    return slice(found[0], found[-1] + 1)
