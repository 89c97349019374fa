"""Each organ's surface as STL: a file for each in a folder, or all in one `.stl`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from sgunet_plugin.errors import InputError
from sgunet_plugin.files import check_output, check_writable
from sgunet_plugin.findings import Finding
from sgunet_plugin.guard import guarded_output
from sgunet_plugin.imaging.layers import structures_in
from sgunet_plugin.imaging.placing import name_of
from sgunet_plugin.imaging.surfaces import surface, write_stl
from sgunet_plugin.reports.outputs import file_stems, format_of

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result


def check_stl_output(output: Path, inputs: Iterable[Path]) -> None:
    if output.suffix.lower() == ".stl":
        check_output(output, inputs)
    elif output.is_file() or format_of(output):
        raise InputError(f"{output}: the format is stl, so give a folder, or end the name in .stl")
    else:
        check_writable(output)


def write_surfaces(result: "Result", output: Path) -> "Result":
    """An organ with no voxels has no surface. Returns the result with any finding that writing added."""
    structures = list(structures_in(result.layers or [result.mask]))
    if not structures:
        raise InputError(f"{output}: the mask is empty, so there is no surface to write; check the mask and --organs")
    files = {output: structures}
    if output.suffix.lower() != ".stl":
        stems = file_stems({one.label: name_of(one.label, result.mask.names) for one in structures})
        files = {output / f"{stems[one.label]}.stl": [one] for one in structures}
    noted: list[Finding] = []
    for file, parts in files.items():
        with guarded_output(file, noted.append) as path:
            write_stl((surface(part, result.mask.grid) for part in parts), path)
    return result.noting(*noted)
