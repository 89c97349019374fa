"""The one way from scans to a `Result`. Its users differ only in what computes the logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.blas import one_blas_thread
from sgunet_plugin.inference.doubts import findings_about
from sgunet_plugin.inference.first_pass import FirstPass, Glance, pose_findings
from sgunet_plugin.inference.placement import Focus, Placement
from sgunet_plugin.inference.postprocessing import label_voxels, postprocess
from sgunet_plugin.inference.preprocessing import check_geometry, preprocess, windows_of
from sgunet_plugin.inference.quality import expected_dice, gather_evidence
from sgunet_plugin.inference.result import ModelIdentity, Result
from sgunet_plugin.inference.spec import ModelSpec
from sgunet_plugin.inference.tiling import Network, predict_margins

#: The header is overruled only if the main network is surer without it, by this much over all its labels.
SURER_BY = 0.02
NOWHERE = Focus((slice(0, 2),) * 3)


@dataclass(frozen=True)
class Prepared:
    """The way back from a network's image. `scan` is the first channel, with the findings of all."""

    placement: Placement
    scan: Volume
    glance: Glance | None = None


@dataclass(frozen=True)
class Segmenter:
    """`logits` takes a (1, channels, *space) tile. `dataclasses.replace` gives one with another spec's piece rules."""

    spec: ModelSpec
    logits: Network
    threads: int = 1
    identity: ModelIdentity | None = None
    first_pass: FirstPass | None = None

    def run(self, scans: Sequence[Volume], keep_scan: bool = True) -> Result:
        """Segment one image for each channel.

        Without `keep_scan`, their voxels are freed before the network runs, unless the caller holds them.
        """
        image, prepared = self.prepare(scans, keep_scan)
        del scans
        margins = self.predict(image)
        del image
        return self.finish(margins, prepared)

    def prepare(self, scans: Sequence[Volume], keep_scan: bool = True) -> tuple[np.ndarray, Prepared]:
        """The (channels, *space) image for `predict`, and what `finish` needs."""
        with one_blas_thread():
            glance, focus = self._look(scans)
            image, placement = preprocess(scans, self.spec, self.threads, focus)
        if focus is NOWHERE:
            image[:] = 0
        first = scans[0].noting(*(finding for scan in scans[1:] for finding in scan.findings))
        first = first.noting(*pose_findings(focus)) if focus else first
        return image, Prepared(placement, first if keep_scan else first.without_voxels(), glance)

    def predict(self, image: np.ndarray) -> np.ndarray:
        """Each label's logit minus the background's, on the network's coarse grid."""
        return predict_margins(image, self.spec, self.logits)

    def finish(self, margins: np.ndarray, prepared: Prepared) -> Result:
        """It changes `margins` and keeps them, so give it a copy to finish one prediction in several ways."""
        spec, scan, quality = self.spec, prepared.scan, {}
        with one_blas_thread():
            scores, dropped = postprocess(margins, prepared.placement, spec)
            if any(label.quality for label in spec.labels):
                evidence = gather_evidence(scores, spec.labels, prepared.glance)
                expected = {x.value: expected_dice(x, evidence[x.value]) for x in spec.labels if x.value in evidence}
                quality = {value: dice for value, dice in expected.items() if dice is not None}
            findings = findings_about(scores, prepared.placement, spec, quality)
            mask = scan.with_labels(label_voxels(scores, spec, self.threads), spec.names).noting(*findings)
        return Result(mask, scan if scan.voxels.size else None, self.identity, scores, quality, dropped)

    def _look(self, scans: Sequence[Volume]) -> tuple[Glance | None, Focus | None]:
        if self.first_pass is None:
            return None, None
        check_geometry(scans, self.spec)
        glance = self.first_pass.look(scans, windows_of(scans, self.first_pass.spec), self.threads)
        if glance is None:
            return None, NOWHERE
        stated, *seen = glance.focuses(scans[0].grid, self.spec)
        if seen and self._sureness(scans, seen[0]) > self._sureness(scans, stated) + SURER_BY:
            return glance, seen[0]
        return glance, stated

    def _sureness(self, scans: Sequence[Volume], focus: Focus) -> float:
        image, placement = preprocess(scans, self.spec, self.threads, focus)
        scores, _ = postprocess(self.predict(image), placement, self.spec)
        found = gather_evidence(scores, self.spec.labels, None).values()
        return sum(1 - evidence.doubt for evidence in found) / len(self.spec.labels)
