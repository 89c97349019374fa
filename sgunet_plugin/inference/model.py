"""A model file, ready to segment."""

from pathlib import Path
from typing import Any

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.inference.first_pass import FirstPass
from sgunet_plugin.inference.model_file import checked_digest, first_pass_in
from sgunet_plugin.inference.result import ModelIdentity, Result
from sgunet_plugin.inference.scans import as_scan, read_image
from sgunet_plugin.inference.segmenter import Segmenter
from sgunet_plugin.inference.session import Session
from sgunet_plugin.inference.shipped import SHIPPED, model_path
from sgunet_plugin.inference.spec import METADATA_KEY, ModelSpec, decode_spec
from sgunet_plugin.threads import checked_threads


class Model:
    """`ct`, `mr` or a model file, for any number of scans, from any thread. Unpickling opens the file again."""

    def __init__(self, model: str | Path, threads: int | None = None, device: str = "cpu") -> None:
        self.path, self.threads, self.device = model_path(model), checked_threads(threads), device
        self._arguments = (model if model in SHIPPED else self.path.absolute(), threads, device)
        with blaming(self.path):
            content = self.path.read_bytes()
            digest = checked_digest(content)
            self.spec, session = _opened(content, self.threads, device)
            self.metadata, self.logits = session.metadata, session.logits
            self.first_pass = None
            if embedded := first_pass_in(self.metadata):
                self.first_pass = open_first_pass(embedded, self.spec, self.threads, device)
        name = self.path.stem if self.path in SHIPPED.values() else self.path.name
        self.identity = ModelIdentity(name, digest, self.spec.modality)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, self._arguments

    @property
    def segmenter(self) -> Segmenter:
        return Segmenter(self.spec, self.logits, self.threads, self.identity, self.first_pass)

    def run(self, scan: Any, *, series: int | str | None = None) -> Result:
        """Segment a path, a nibabel or SimpleITK image, a `Volume`, or a list of those with one for each channel."""
        found = as_scan(scan, series, lambda _: self)
        if result := found.earlier_result():
            return result
        channels = [found.read_first(), *map(read_image, found.other_channels(len(self.spec.channels)))]
        with blaming(found.origin):
            return self.segmenter.run(channels)


def open_first_pass(content: bytes, main: ModelSpec, threads: int, device: str = "cpu") -> FirstPass:
    spec, session = _opened(content, threads, device)
    if not spec.pose or all(label.open_ended for label in spec.labels) or main.nnunet:
        raise InputError("its first pass is not one; train it with --preset first_pass")
    if (spec.modality, len(spec.channels)) != (main.modality, len(main.channels)):
        raise InputError(f"its first pass is for {spec.modality}, or for other channels; train it on the same data")
    return FirstPass(spec, session.logits)


def _opened(content: bytes, threads: int, device: str) -> tuple[ModelSpec, Session]:
    session = Session(content, threads, device)
    if METADATA_KEY not in session.metadata:
        raise InputError("it is not an SGU-Net model file; make one with `sgunet export`")
    return decode_spec(session.metadata[METADATA_KEY]), session
