"""3Dircadb: for each patient, one DICOM series for the scan and one for each structure, zipped or not."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from sgunet_plugin.datasets.importers import published
from sgunet_plugin.datasets.importers.published import NUMBER, Content, Published, by_patient
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.dicom.sources import Source
from sgunet_plugin.imaging.dicom.stacks import group_by

HELD_OUT = range(16, 21)
LIVER, TUMOUR = 1, 2
#: The structures' folders, in the order that they are painted.
STRUCTURES = {r"liver|liver[ck]yste?": LIVER, r"livertumors?\d*|tumor": TUMOUR}


def find(source: Path) -> Published:
    patients = by_patient(published.list_files(source), rf"/3Dircadb1\.{NUMBER}/")
    published.check_found(source, patients, patients, "3Dircadb1.N folder", "")
    cases = {f"ircadb_{n:02d}": partial(_read, files) for n, files in patients.items()}
    return Published(
        channels=["CT"],
        labels=["liver", "tumour"],
        licence="CC BY-NC-ND",
        cases=cases,
        patients=list(cases),
        test_share=0.25,
        folds=5,
        held_out_first=[f"ircadb_{n:02d}" for n in HELD_OUT],
    )


def _read(files: list[Source], notes: list[str]) -> Content:
    scan = published.read_dicom(_part(files, "PATIENT_DICOM"), notes)
    place = {name: index for index, name in enumerate(published.slice_names(scan))}
    masks = _part(files, "MASKS_DICOM")
    structures = {own[0].name.parent.name.lower(): own for own in group_by(masks, lambda file: file.name.parent)}
    if "liver" not in structures:
        raise InputError(f"{masks[0].name.parents[1]}: it has no liver folder; download it again")
    labels = np.zeros(scan.grid.shape, np.uint8)
    for pattern, label in STRUCTURES.items():
        for name in filter(re.compile(pattern).fullmatch, structures):
            mask = published.read_dicom(structures[name], [])
            names = published.slice_names(mask)
            if mask.grid.shape != scan.grid.shape or sorted(names) != sorted(place):
                raise InputError(f"{structures[name][0].name.parent}: its slices are not the scan's; download it again")
            for file, plane in zip(names, mask.voxels, strict=True):
                painted = labels[place[file]]
                # A bare `tumor` names no organ, so it counts only within the liver.
                painted[(plane > 0) & (painted > 0) if name == "tumor" else plane > 0] = label
    return [scan], labels


def _part(files: list[Source], name: str) -> list[Source]:
    """The files in the folder of this name, or else in its zip."""
    zips = (file.path for file in files if file.path.name == f"{name}.zip")
    found = [file for file in files if name in file.name.parts] or [f for z in zips for f in published.list_files(z)]
    if not found:
        raise InputError(f"{files[0].name.parent}: it has no {name} or {name}.zip; give the unpacked download")
    return found
