"""The files that one scan's job writes. Each format's library loads only when it is asked for."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.files import check_output
from sgunet_plugin.findings import Finding
from sgunet_plugin.guard import guarded_output
from sgunet_plugin.imaging.dicom.regular import seg_findings
from sgunet_plugin.imaging.io import volume_suffix, write_volume
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.reports.formats import FORMATS

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result


def format_of(path: Path) -> str | None:
    """The format that a mask's name stands for."""
    suffix = volume_suffix(path) or path.suffix.lower()
    return next((name for name, own in FORMATS.items() if own == suffix), None)


def load_writer(format: str | None) -> None:
    """Do ahead of time the slow part of a first SEG, which does not depend on the mask."""
    if format == "seg":
        from sgunet_plugin.imaging.dicom.seg import load_tables

        load_tables()


@dataclass(frozen=True)
class Outputs:
    """`format` is needed only where the mask's suffix leaves it open: `.dcm` is a SEG unless it is `rtstruct`."""

    mask: Path | None = None
    format: str | None = None
    volumes: Path | None = None
    preview: Path | None = None

    @property
    def mask_format(self) -> str | None:
        return (self.format or format_of(self.mask)) if self.mask else None

    @property
    def need_voxels(self) -> bool:
        return bool(self.volumes or self.preview)

    def check(self, inputs: Iterable[Path] = ()) -> None:
        """Refuse what could not be written, or would replace one of `inputs`."""
        if self.format not in (None, *FORMATS):
            raise InputError(f"the format must be one of {', '.join(FORMATS)}, not {self.format!r}")
        for path in filter(None, (self.mask, self.volumes, self.preview)):
            check_output(path, inputs)
        if self.mask and not format_of(self.mask):
            suffixes = ", ".join(dict.fromkeys(FORMATS.values()))
            raise InputError(f"{self.mask}: unknown format; the name must end in one of {suffixes}")
        if self.mask and self.format and FORMATS[self.format] != FORMATS[format_of(self.mask) or ""]:
            raise InputError(f"{self.mask}: the format is {self.format}, so end the name in {FORMATS[self.format]}")
        for file, kind, suffix in (self.volumes, "table of volumes", ".csv"), (self.preview, "preview", ".png"):
            if file and file.suffix.lower() != suffix:
                raise InputError(f"{file}: the {kind} is a {suffix[1:].upper()} file; end its name in {suffix}")

    def check_scan(self, scan: Volume) -> None:
        """Refuse a scan that the mask's format could not refer to."""
        if self.mask_format in ("seg", "rtstruct"):
            from sgunet_plugin.imaging.dicom.derived import check_references

            check_references(scan, rtstruct=self.mask_format == "rtstruct")

    def write(self, name: str, result: "Result") -> "Result":
        """`name` is the table's for the scan. Returns the result with any finding that writing added."""
        noted: list[Finding] = []
        if self.mask:
            with guarded_output(self.mask, noted.append) as path:
                result = self._write_mask(result, path)
        if self.volumes:
            from sgunet_plugin.reports.table import write_volumes

            with guarded_output(self.volumes, noted.append) as path:
                write_volumes({name: result}, path)
        if self.preview:
            from sgunet_plugin.reports.preview import write_preview

            with guarded_output(self.preview, noted.append) as path:
                write_preview(result, path)
        return result.noting(*noted)

    def _write_mask(self, result: "Result", path: Path) -> "Result":
        if self.mask_format == "seg":
            from sgunet_plugin.imaging.dicom.seg import write_seg

            result = result.noting(*seg_findings(result.mask.grid))
            write_seg(result, path)
        elif self.mask_format == "rtstruct":
            from sgunet_plugin.imaging.dicom.rtstruct import write_rtstruct

            write_rtstruct(result, path)
        else:
            with blaming(self.mask):
                label_map = result.label_map()
            write_volume(label_map, path)
            result = result.noting(*label_map.findings)
        return result
