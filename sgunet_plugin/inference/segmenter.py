"""The one way from scans to a `Result`. Its users differ only in what computes the logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.blas import one_blas_thread
from sgunet_plugin.inference.placement import Placement
from sgunet_plugin.inference.postprocessing import postprocess
from sgunet_plugin.inference.preprocessing import preprocess
from sgunet_plugin.inference.result import ModelIdentity, Result
from sgunet_plugin.inference.spec import ModelSpec
from sgunet_plugin.inference.tiling import Network, predict_margins


@dataclass(frozen=True)
class Prepared:
    """The way back from a network's image. `scan` is the first channel, with the findings of all."""

    placement: Placement
    scan: Volume


@dataclass(frozen=True)
class Segmenter:
    """`logits` takes a (1, channels, *space) tile. `dataclasses.replace` gives one with another spec's piece rules."""

    spec: ModelSpec
    logits: Network
    threads: int = 1
    identity: ModelIdentity | None = None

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
            image, placement = preprocess(scans, self.spec, self.threads)
        first = scans[0].noting(*(finding for scan in scans[1:] for finding in scan.findings))
        return image, Prepared(placement, first if keep_scan else first.without_voxels())

    def predict(self, image: np.ndarray) -> np.ndarray:
        """Each label's logit minus the background's, on the network's coarse grid."""
        return predict_margins(image, self.spec, self.logits)

    def finish(self, margins: np.ndarray, prepared: Prepared) -> Result:
        """It changes `margins` and keeps them, so give it a copy to finish one prediction in several ways."""
        with one_blas_thread():
            labels, scores, findings = postprocess(margins, prepared.placement, self.spec, self.threads)
        scan = prepared.scan
        mask = scan.with_labels(labels, self.spec.names).noting(*findings)
        return Result(mask, scan if scan.voxels.size else None, self.identity, scores)
