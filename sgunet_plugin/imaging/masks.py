"""Reading any mask, with its names: a label map, 3D Slicer's segments, a DICOM SEG or an RTSTRUCT."""

from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.io import read_mask, volume_suffix
from sgunet_plugin.imaging.layers import flattened, overlap_findings
from sgunet_plugin.imaging.placing import placed
from sgunet_plugin.imaging.volume import FINDINGS_NOTE, Volume

if TYPE_CHECKING:
    from sgunet_plugin.imaging.dicom.drawing import Drawing

MAX_UNNAMED_LABELS = 200
#: The findings that say nothing about a mask once it has been read from its file.
ABOUT_THE_FILE = {Code.IRREGULAR_SEG, Code.REGRIDDED, Code.SET_ASIDE}


@dataclass(frozen=True)
class MaskFile:
    """A mask that has been read, but not yet put on a scan. `is_cropped` says that its grid may be part of a scan's."""

    path: Path
    content: "list[Volume] | Drawing"
    is_cropped: bool = False

    @property
    def series_uids(self) -> Container[str]:
        """The DICOM series that it says it was drawn on."""
        return getattr(self.content, "series_uids", ())

    @property
    def has_voxels(self) -> bool:
        """An RTSTRUCT has none until it is put on a scan."""
        return isinstance(self.content, list) or self.content.frame is not None

    def layers(self, scan: Volume | None = None) -> list[Volume]:
        """Every structure whole, as `imaging.layers` describes, on the scan's grid or else on the mask's own."""
        with blaming(self.path):
            layers = self.content if isinstance(self.content, list) else self.content.layers(scan)
            layers = [placed(layer, scan) for layer in layers] if scan else layers
        findings = [finding for layer in layers for finding in layer.findings]
        return [layer.noting(*findings) for layer in layers]


def read_any_mask(path: Path, scan: Volume | None = None) -> Volume:
    """One label map on the scan's grid. Its findings say if it was resampled or cut, or if structures overlapped."""
    layers = open_mask(path).layers(scan)
    mask = flattened(layers)
    return mask.noting(*overlap_findings(layers, mask))


def lone_file(path: Path) -> Path:
    """A folder stands for the one DICOM file in it, which is how archives export a SEG or an RTSTRUCT."""
    files = [file for file in path.iterdir() if not file.name.startswith(".")] if path.is_dir() else []
    return files[0] if len(files) == 1 and files[0].is_file() and not volume_suffix(files[0]) else path


def open_mask(path: Path) -> MaskFile:
    with blaming(path := lone_file(path)):
        if not path.exists():
            raise InputError("no such file; check the path")
        if path.is_dir():
            raise InputError("it is a folder; give the one file that holds the mask")
        if not (suffix := volume_suffix(path)):
            from sgunet_plugin.imaging.dicom.read_masks import read_drawing

            return MaskFile(path, read_drawing(path), is_cropped=True)
        if suffix == ".nrrd" and _has_segments(path):
            from sgunet_plugin.imaging.slicer import read_slicer

            return MaskFile(path, read_slicer(path), path.name.lower().endswith(".seg.nrrd"))
        return MaskFile(path, [read_mask(path)])


def check_is_mask(mask: Volume) -> None:
    if not mask.names and np.count_nonzero(np.bincount(mask.voxels[::2, ::4, ::4].ravel())) > MAX_UNNAMED_LABELS:
        raise InputError(f"it holds over {MAX_UNNAMED_LABELS} values, as a scan does; give a label map")


def with_stored_findings(mask: Volume) -> Volume:
    """One of our files keeps its findings' codes. A mask that only changes its format must not lose them."""
    stored = set(mask.notes.get(FINDINGS_NOTE, "").split()) - ABOUT_THE_FILE - {f.code for f in mask.findings}
    findings = [Finding(code, f"the mask was written with the finding {code}") for code in Code if code in stored]
    return replace(mask, findings=(*mask.findings, *findings))


def _has_segments(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\nSegment0_ID:=" in file.read(2**20)
