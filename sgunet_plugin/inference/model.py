"""A model file, ready to segment."""

import hashlib
from pathlib import Path
from typing import Any

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.inference.result import ModelIdentity, Result
from sgunet_plugin.inference.scans import as_scan, read_image
from sgunet_plugin.inference.segmenter import Segmenter
from sgunet_plugin.inference.session import Session
from sgunet_plugin.inference.shipped import SHIPPED, model_path
from sgunet_plugin.inference.spec import METADATA_KEY, decode_spec
from sgunet_plugin.threads import checked_threads


class Model:
    """`ct`, `mr` or a model file, for any number of scans, from any thread. Unpickling opens the file again."""

    def __init__(self, model: str | Path, threads: int | None = None, device: str = "cpu") -> None:
        self.path, self.threads, self.device = model_path(model), checked_threads(threads), device
        self._arguments = (model if model in SHIPPED else self.path.absolute(), threads, device)
        with blaming(self.path):
            content = self.path.read_bytes()
            session = Session(content, self.threads, device)
            self.metadata, self.logits = session.metadata, session.logits
            if METADATA_KEY not in self.metadata:
                raise InputError("it is not an SGU-Net model file; make one with `sgunet export`")
            self.spec = decode_spec(self.metadata[METADATA_KEY])
        name = self.path.stem if self.path in SHIPPED.values() else self.path.name
        self.identity = ModelIdentity(name, hashlib.sha256(content).hexdigest(), self.spec.modality)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, self._arguments

    @property
    def segmenter(self) -> Segmenter:
        return Segmenter(self.spec, self.logits, self.threads, self.identity)

    def run(self, scan: Any, *, series: int | str | None = None) -> Result:
        """Segment a path, a nibabel or SimpleITK image, a `Volume`, or a list of those with one for each channel."""
        found = as_scan(scan, series)
        channels = [found.read_first(), *map(read_image, found.other_channels(len(self.spec.channels)))]
        with blaming(found.origin):
            return self.segmenter.run(channels)
