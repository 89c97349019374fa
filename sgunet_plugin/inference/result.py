"""Everything that is known about one scan's organs. Every writer takes the whole of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from sgunet_plugin.findings import Finding, codes
from sgunet_plugin.imaging.dicom.regular import as_label_map
from sgunet_plugin.imaging.layers import flattened, only, overlap_findings
from sgunet_plugin.imaging.organs import labels_of, name_in
from sgunet_plugin.imaging.volume import FINDINGS_NOTE, MODEL_NOTE, Volume
from sgunet_plugin.reports.formats import check_name_scheme

if TYPE_CHECKING:
    import nibabel
    import SimpleITK

    from sgunet_plugin.inference.scores import Scores
    from sgunet_plugin.reports.measurements import OrganMeasurement


@dataclass(frozen=True)
class ModelIdentity:
    """`name` is `ct`, `mr` or a file's name, and `digest` the SHA-256 of that file."""

    name: str
    digest: str
    modality: str

    def __str__(self) -> str:
        return f"{self.name} {self.digest[:12]}"


@dataclass(frozen=True, eq=False)
class Result:
    """`mask` is on the grid of `scan`, the first channel. A job keeps `scan` and `scores` only for its outputs.

    `quality` is the Dice that the model expects of itself, by label. `dropped` are the labels of which postprocessing
    dropped something and kept nothing. `edited` says that the mask is a user's own. `whole` is the result that
    `chosen` took this one from.
    """

    mask: Volume = field(repr=False)
    scan: Volume | None = field(default=None, repr=False)
    #: Where a user's structures overlap, `mask` shows only the smallest. Each is whole in one of these.
    layers: Sequence[Volume] = field(default=(), repr=False, kw_only=True)
    model: ModelIdentity | None = None
    scores: "Scores | None" = field(default=None, repr=False)
    quality: Mapping[int, float] = field(default_factory=dict)
    dropped: frozenset[int] = frozenset()
    edited: bool = False
    whole: "Result | None" = field(default=None, repr=False)

    @property
    def modality(self) -> str | None:
        """The model's, or else the scan's own."""
        from sgunet_plugin.inference.modality import modality_of

        return self.model.modality if self.model else modality_of(self.scan) if self.scan else None

    @property
    def findings(self) -> Sequence[Finding]:
        """The reader's, the model's and the writer's. They are stored on the mask, so no copy of it lacks them."""
        return self.mask.findings

    def noting(self, *findings: Finding) -> "Result":
        return replace(self, mask=self.mask.noting(*findings))

    def chosen(self, organs: Iterable[str] | None = None, names: str | None = None) -> "Result":
        """Only these organs, under their own numbers, and with `totalsegmentator`'s or `tg263`'s names for them."""
        if organs is None and names is None:
            return self
        check_name_scheme(names)
        organs = organs.split(",") if isinstance(organs, str) else organs
        old = self.mask.names
        new = {label: name_in(names, old[label]) for label in (old if organs is None else labels_of(organs, old))}
        layers = [only(layer, new) for layer in self.layers or [self.mask]]
        renamed, findings = {old[label]: name for label, name in new.items()}, []
        for finding in self.findings:
            if (own := tuple(renamed[name] for name in finding.organs if name in renamed)) or not finding.organs:
                findings.append(replace(finding, organs=own))
        layers = [replace(layer, findings=findings) for layer in layers]
        return replace(self, mask=flattened(layers), layers=layers if self.layers else (), whole=self.whole or self)

    @cached_property
    def organs(self) -> list["OrganMeasurement"]:
        """The table's rows."""
        from sgunet_plugin.reports.measurements import measure_result

        if self.whole:  # the organs that were left out still tell where the scan reaches
            names = self.mask.names
            return [replace(organ, organ=names[organ.label]) for organ in self.whole.organs if organ.label in names]
        if self.scan is None:
            raise ValueError("the scan was not kept, so its organs cannot be measured")
        return measure_result(self)

    def to_nibabel(self, probabilities_of: str | None = None) -> "nibabel.Nifti1Image":
        """The mask, or one organ's probabilities."""
        from sgunet_plugin.imaging.nifti import to_nibabel

        return to_nibabel(self.label_map(probabilities_of))

    def to_simpleitk(self, probabilities_of: str | None = None) -> "SimpleITK.Image":
        """The mask, or one organ's probabilities."""
        from sgunet_plugin.imaging.itk import to_simpleitk

        return to_simpleitk(self.label_map(probabilities_of, nifti=False))

    def probabilities(self, organ: str) -> Volume:
        """From 0 to 1, on the scan's grid. They are low in the pieces that postprocessing dropped."""
        index = list((self.whole or self).mask.names).index(labels_of([organ], self.mask.names)[0])
        if self.scores is None:
            raise ValueError("the network's scores were not kept")
        return replace(self.mask, voxels=self.scores.probabilities(index), names={})

    def label_map(self, probabilities_of: str | None = None, nifti: bool = True) -> Volume:
        """The mask, or one organ's probabilities, as NIfTI, or else NRRD and MHA, hold it."""
        mask = self.mask.noting(*overlap_findings(self.layers, self.mask))
        image = as_label_map(mask if probabilities_of is None else self.probabilities(probabilities_of), nifti)
        notes = {FINDINGS_NOTE: codes(image.findings), MODEL_NOTE: str(self.model or mask.notes.get(MODEL_NOTE, ""))}
        return replace(
            image, notes={key: text.encode("unicode_escape").decode() for key, text in notes.items() if text}
        )
