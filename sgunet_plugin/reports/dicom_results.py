"""The DICOM objects that stand for a result in an archive, for `sgunet convert`, the node and the Deploy app."""

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sgunet_plugin.findings import Finding
from sgunet_plugin.guard import guarded_output
from sgunet_plugin.imaging.dicom import derived
from sgunet_plugin.imaging.dicom.elements import quiet_pydicom, text
from sgunet_plugin.imaging.dicom.rtstruct import write_rtstruct
from sgunet_plugin.imaging.dicom.seg import write_seg
from sgunet_plugin.reports.capture import write_capture
from sgunet_plugin.reports.formats import RESULTS

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result


def result_files(folder: Path, name: str, formats: Iterable[str]) -> dict[str, Path]:
    return {format: folder / f"{name}{RESULTS[format]}.dcm" for format in formats}


def write_results(result: "Result", files: Mapping[str, Path]) -> "Result":
    """`files` go by format. Returns the result with any finding that writing added."""
    derived.check_references(result.mask, rtstruct="rtstruct" in files)
    seed = uid_seed(result)
    noted: list[Finding] = []
    for format, file in files.items():
        with guarded_output(file, noted.append) as path:
            if format in ("seg", "rtstruct"):
                noted += (write_seg if format == "seg" else write_rtstruct)(result, path, uid_seed=seed)
            elif format == "sc":
                write_capture(result, path, seed)
            else:
                from sgunet_plugin.reports.structured import write_report  # highdicom is slow to load

                write_report(result, path, seed)
    return result.noting(*noted)


@quiet_pydicom()
def uid_seed(result: "Result") -> str:
    """The same work gets the same UIDs, so an archive keeps one copy. A new mask, finding or patient changes them."""
    voxels = [zlib.crc32(np.ascontiguousarray(layer.voxels).data) for layer in derived.layers_of(result)]
    patient = [text(result.mask.header.dataset, keyword) for keyword in derived.REQUIRED]
    return ascii([voxels, dict(result.mask.names), result.edited, [one.sentence for one in result.findings], patient])
