"""The files that one scan's job writes. Each format's library loads only when it is asked for."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.files import check_output, check_writable
from sgunet_plugin.findings import Finding
from sgunet_plugin.guard import guarded_output
from sgunet_plugin.imaging.io import volume_suffix, write_volume
from sgunet_plugin.imaging.organs import labels_of, name_in
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.reports.formats import FORMATS, check_name_scheme

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result


def format_of(path: Path) -> str | None:
    """The format that a mask's name stands for."""
    suffix = volume_suffix(path) or path.suffix.lower()
    return next((name for name, own in FORMATS.items() if own == suffix), None)


def file_stems(names: Mapping[int, str]) -> dict[int, str]:
    """A label's name may hold anything, so only its harmless characters reach a path. Namesakes get their label too."""
    stems = {label: re.sub(r"[^\w^]+", "_", name)[:60] or f"label_{label}" for label, name in names.items()}
    counts = Counter(stem.casefold() for stem in stems.values())
    return {label: stem if counts[stem.casefold()] == 1 else f"{stem}-{label}" for label, stem in stems.items()}


@dataclass(frozen=True)
class Outputs:
    """`format` is needed only where the mask's suffix leaves it open: `.dcm` is a SEG unless it is `rtstruct`.

    The other fields are the options of `sgunet segment`. With `split`, `mask` is a folder.
    """

    mask: Path | None = None
    format: str | None = None
    volumes: Path | None = None
    preview: Path | None = None
    organs: Sequence[str] | None = None
    names: str | None = None
    split: bool = False
    probabilities: Path | None = None
    identifiers: bool = False

    @property
    def mask_format(self) -> str | None:
        return (self.format or ("nii.gz" if self.split else format_of(self.mask))) if self.mask else None

    @property
    def need_voxels(self) -> bool:
        return bool(self.volumes or self.preview)

    def check(self, inputs: Iterable[Path] = ()) -> None:
        """Refuse what could not be written, or would replace one of `inputs`."""
        if self.format not in (None, *FORMATS):
            raise InputError(f"the format must be one of {', '.join(FORMATS)}, not {self.format!r}")
        check_name_scheme(self.names)
        if self.organs is not None and not self.organs:
            raise InputError("the list of organs is empty; name some, or leave it out")
        files = [path for path in (self.volumes, self.preview, self.probabilities) if path]
        for path in files if self.split or not self.mask else [self.mask, *files]:
            check_output(path, inputs)
        if self.split:
            self._check_folder()
        elif self.mask and not format_of(self.mask):
            suffixes = ", ".join(dict.fromkeys(FORMATS.values()))
            raise InputError(f"{self.mask}: unknown format; the name must end in one of {suffixes}")
        elif self.mask and self.format and FORMATS[self.format] != FORMATS[format_of(self.mask) or ""]:
            raise InputError(f"{self.mask}: the format is {self.format}, so end the name in {FORMATS[self.format]}")
        if self.probabilities and format_of(self.probabilities) not in ("nii.gz", "nii"):
            raise InputError(f"{self.probabilities}: the probabilities are a NIfTI file; end its name in .nii.gz")
        for file, kind, suffix in (self.volumes, "table of volumes", ".csv"), (self.preview, "preview", ".png"):
            if file and file.suffix.lower() != suffix:
                raise InputError(f"{file}: the {kind} is a {suffix[1:].upper()} file; end its name in {suffix}")

    def _check_folder(self) -> None:
        if not self.mask or self.mask.is_file() or format_of(self.mask):
            raise InputError("--split writes a file for each organ; give a folder as the output")
        if self.mask_format in ("seg", "rtstruct"):
            raise InputError(f"--split writes label maps, not {self.format}; leave out one of the two")
        check_writable(self.mask)

    def check_labels(self, names: Mapping[int, str], inputs: Iterable[Path] = ()) -> None:
        """Refuse organs that a model with these labels lacks, and masks that would replace another file."""
        labels = labels_of(self.organs, names) if self.organs else names
        masks = self.organ_files({label: name_in(self.names, names[label]) for label in labels}).values()
        for path in masks:
            check_output(path, inputs)
        files = [path.resolve() for path in (*masks, self.mask, self.probabilities) if path]
        if len({str(path).casefold() for path in files}) < len(files):
            raise InputError("two outputs would have the same file name; rename one, or leave out --split")

    def organ_files(self, names: Mapping[int, str]) -> dict[int, Path]:
        if not self.split or not self.mask:
            return {}
        return {
            label: self.mask / (stem + FORMATS[self.mask_format or ""]) for label, stem in file_stems(names).items()
        }

    def check_scan(self, scan: Volume) -> None:
        """Refuse a scan that the mask's format could not refer to."""
        if self.mask_format in ("seg", "rtstruct"):
            from sgunet_plugin.imaging.dicom.derived import check_references

            check_references(scan, rtstruct=self.mask_format == "rtstruct")

    def write(self, name: str, result: "Result") -> "Result":
        """`name` is the table's for the scan. Returns the result with any finding that writing added."""
        noted: list[Finding] = []
        result = result.chosen(self.organs, self.names)
        if self.split:
            result = self._write_split(result, noted)
        elif self.mask:
            with guarded_output(self.mask, noted.append) as path:
                result = self._write_mask(result, path)
        if self.probabilities:
            from sgunet_plugin.reports.probabilities import write_probabilities

            with guarded_output(self.probabilities, noted.append) as path:
                write_probabilities(result, path)
        if self.volumes:
            from sgunet_plugin.reports.record import record_of
            from sgunet_plugin.reports.table import write_volumes

            with guarded_output(self.volumes, noted.append) as path:
                write_volumes({name: record_of(result, self.identifiers)}, path)
        if self.preview:
            from sgunet_plugin.reports.preview import write_preview

            with guarded_output(self.preview, noted.append) as path:
                write_preview(result, path)
        return result.noting(*noted)

    def _write_mask(self, result: "Result", path: Path) -> "Result":
        if self.mask_format == "seg":
            from sgunet_plugin.imaging.dicom.seg import write_seg

            result = result.noting(*write_seg(result, path))
        elif self.mask_format == "rtstruct":
            from sgunet_plugin.imaging.dicom.rtstruct import write_rtstruct

            write_rtstruct(result, path)
        else:
            label_map = self._label_map(result)
            write_volume(label_map, path)
            result = result.noting(*label_map.findings)
        return result

    def _write_split(self, result: "Result", noted: list[Finding]) -> "Result":
        """As TotalSegmentator does: ones and zeros, and an empty file for an organ that was not found."""
        masks = [self._label_map(replace(result, mask=layer, layers=())) for layer in result.layers or [result.mask]]
        for label, file in self.organ_files(result.mask.names).items():
            mask = next((mask for mask in masks[1:] if label in mask.voxels), masks[0])
            with guarded_output(file, noted.append) as path:
                write_volume(
                    mask.with_labels((mask.voxels == label).view("uint8"), {1: result.mask.names[label]}), path
                )
        return result.noting(*masks[0].findings)

    def _label_map(self, result: "Result") -> Volume:
        with blaming(self.mask):
            return result.label_map(nifti=self.mask_format in ("nii.gz", "nii"))
