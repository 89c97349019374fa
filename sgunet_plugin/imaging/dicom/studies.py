"""Sorting a folder's files by study, from as few headers as will do, so that a cohort is listed in moments."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from natsort import natsort_key

from sgunet_plugin.imaging.dicom.elements import Unusable, quiet_pydicom, read_header
from sgunet_plugin.imaging.dicom.headers import read_slices
from sgunet_plugin.imaging.dicom.series import survey
from sgunet_plugin.imaging.dicom.sources import Source
from sgunet_plugin.imaging.dicom.stacks import group_by

Study = tuple[str, str]


class _Image(NamedTuple):
    study: Study
    multiframe: bool


def split_by_study(files: Sequence[Path]) -> dict[Study, list[Path]]:
    """One folder's files. One that states no study stays with each that may have lost it, which then refuses it."""
    files = sorted(files, key=lambda file: natsort_key(file.name))
    probes = {_probe(file) for file in {files[0], files[len(files) // 2], files[-1]}}
    if len(probes) == 1 and (image := probes.pop()) and not image.multiframe:
        return {image.study: files}
    images = {file: _probe(file) for file in files}
    studies = defaultdict(list)
    for file, image in images.items():
        studies[image.study if image else ("", "")].append(file)
    strays = studies.pop(("", ""), [])
    sliced = {image.study for image in images.values() if image and not image.multiframe}
    whole = {image.study for image in images.values() if image and image.multiframe}
    if owners := [study for study in sliced if len(studies[study]) > 1]:
        # A slice that is alone in its study may be another's, with a damaged UID.
        strays += [studies.pop(study)[0] for study in sliced - whole - set(owners)]
        return {study: own + strays if study in owners else own for study, own in studies.items()}
    faulty = [file for file in strays if survey(file, [Source(file)]).unusable]
    if faulty and not studies:
        return {("", str(files[0].parent)): faulty}
    return studies | {("", str(file)): [file] for file in faulty}


def split_copies(files: Sequence[Path]) -> list[list[Path]]:
    """One study's files. Folders that start with the same slice are copies, or patients given the same UIDs."""
    folders = group_by(files, lambda file: file.parent)
    starts = [_slice_identity(min(own)) for own in folders] if len(folders) > 1 else []
    if all(count == 1 for start, count in Counter(starts).items() if start):
        return [list(files)]
    depth = len(Path(os.path.commonpath([own[0] for own in folders])).parts)
    branches = group_by(files, lambda file: file.parent.parts[depth : depth + 1])
    return [copy for branch in branches for copy in split_copies(branch)]


@quiet_pydicom()
def _probe(file: Path) -> _Image | None:
    with suppress(Exception):  # reading the study will say what is wrong with the file
        if (header := read_header(Source(file))) and header.pixels:
            dataset = header.dataset
            study = str(dataset.get("PatientID") or ""), str(dataset.get("StudyInstanceUID") or file.parent)
            return _Image(study, "PerFrameFunctionalGroupsSequence" in dataset)
    return None


def _slice_identity(file: Path) -> tuple | None:
    with suppress(Unusable):
        for image in read_slices(Source(file)):
            return image.key, image.number, image.time, *image.position, *image.distinctions.values()
    return None
