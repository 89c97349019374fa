"""A cohort with masks, `images/CASE` and `masks/CASE` in any format that we read, as a dataset to import."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from sgunet_plugin.cohort.entries import Entry, list_entries
from sgunet_plugin.cohort.masks import edits_among, on_disk, read_edited
from sgunet_plugin.cohort.receipts import PICTURE_FOLDER, Case, Receipts
from sgunet_plugin.cohort.sheets import sheet
from sgunet_plugin.datasets.importers.own_masks import as_content, as_organs, read_organs
from sgunet_plugin.datasets.importers.published import Content, Published
from sgunet_plugin.datasets.selection import DEFAULT_FOLDS, MAX_CLASSES
from sgunet_plugin.datasets.survey import content_digest
from sgunet_plugin.errors import InputError, blaming, one_line
from sgunet_plugin.guard import SET_ASIDE_FOLDER
from sgunet_plugin.imaging.io import list_volumes, volume_stem, volume_suffix
from sgunet_plugin.imaging.masks import open_mask
from sgunet_plugin.imaging.organs import ORGANS, canonical_name
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.intensity import sample_values
from sgunet_plugin.inference.modality import modality_of
from sgunet_plugin.inference.scans import find_scan
from sgunet_plugin.progress import map_cases

PATIENTS_FILE = "patients.csv"
#: How a cohort names the mask of one series in a study.
ONE_SERIES = re.compile(r"(.*)_series(-?[\d.]+)", re.DOTALL)


class Facts(NamedTuple):
    organs: list[str]
    modality: str | None
    patient_id: str
    #: Of its scan's files, its study and its voxels. Cases that share any are one patient.
    origins: list[str]


@dataclass(frozen=True)
class OwnCase:
    """`segmented` is a cohort's record of the mask, if one wrote it."""

    name: str
    masks: list[Path]
    entry: Entry | None
    series: str | None
    segmented: Case | None
    names: Mapping[int, str]
    organs: Collection[str]

    def read(self) -> tuple[Volume, Volume]:
        if self.entry is None:
            raise InputError("it has a mask, but no scan of that name in images; rename one, or remove the mask")
        mask, folder, edits = self.masks[0], self.masks[0].parent, {}
        if self.segmented:
            edits = edits_among(on_disk(self.segmented, folder), self.segmented)
        if len(self.masks) > 1 and not edits:
            raise InputError(f"it has several masks, {' and '.join(path.name for path in self.masks)}; keep one")
        is_dicom = not volume_suffix(mask) and not (mask.is_dir() and list_volumes(mask))
        drawn_on = open_mask(mask).series_uids if is_dicom else ()
        try:
            scan = find_scan(self.entry.origin, self.series, drawn_on=drawn_on).read_first()
        except InputError as error:
            raise InputError(re.sub(r"[^;]*--series.*", f" name its mask {self.name}_seriesN", str(error))) from None
        if self.segmented and edits:
            edited = read_edited(self.segmented, edits, scan, folder)
            return scan, as_organs(edited.layers or [edited.mask], self.organs)
        return scan, read_organs(mask, scan, self.names, self.organs)

    def check(self) -> Facts | str:
        """Or what is wrong with it."""
        try:
            scan, mask = self.read()
            origins = [str(self.entry and self.entry.origin), content_digest([sample_values(scan)])]
        except (InputError, OSError) as error:
            return str(one_line(error)).removeprefix("error: ")
        key = scan.header.slices[0].key if hasattr(scan.header, "slices") else None
        origins += [key.study_uid] if key and key.study_uid else []
        return Facts(list(mask.names.values()), modality_of(scan), key.patient if key else "", origins)

    def content(self, labels: Mapping[int, str], notes: list[str]) -> Content:
        scan, mask = self.read()
        return as_content([scan], mask, labels, notes)


def find(source: Path, names: Mapping[int, str], organs: Iterable[str], threads: int) -> Published:
    """Every case is read, so that all the faults are named at once."""
    for part in (part for part in ("images", "masks") if not (source / part).is_dir()):
        raise InputError(f"{source}: it has no {part} folder; put the scans in images, and their masks in masks")
    entries, organs = list_entries(source / "images", 1), list(map(canonical_name, organs))
    if organs and names:  # so the other labels need none
        names = {label: f"label_{label}" for label in range(1, MAX_CLASSES + 1)} | dict(names)
    cases = _pair(entries, source / "masks", names, organs)
    checked = dict(zip(cases, map_cases(OwnCase.check, cases.values(), threads, "Checking"), strict=True))
    facts = {name: one for name, one in checked.items() if isinstance(one, Facts)}
    modality, _ = (Counter(f.modality for f in facts.values() if f.modality).most_common(1) or [("image", 0)])[0]
    for name in (name for name, one in facts.items() if one.modality not in (None, modality)):
        checked[name] = f"it is {facts[name].modality}, and most are {modality}; import each modality on its own"
    if faults := [f"case {name}: {fault}" for name, fault in checked.items() if isinstance(fault, str)]:
        raise ExceptionGroup("cases at fault", list(map(InputError, faults)))
    labels, patients = _labels(facts.values(), organs), _patients(facts, source / PATIENTS_FILE)
    paired = {case.entry.name for case in cases.values() if case.entry}
    return Published(
        channels=[modality],
        labels=list(labels.values()),
        licence=None,
        cases={name: partial(case.content, labels) for name, case in cases.items()},
        patients=sorted(set(patients.values())),
        test_share=0,
        folds=DEFAULT_FOLDS,
        left_out={entry.name: "left out, having no mask" for entry in entries if entry.name not in paired},
        same_patient={name: first for name, first in patients.items() if name != first},
        not_labelled={name: [x for x in labels.values() if x not in one.organs] for name, one in facts.items()},
    )


def _pair(entries: list[Entry], folder: Path, names: Mapping[int, str], organs: Collection[str]) -> dict[str, OwnCase]:
    """Scans are named as in a cohort, or without nnU-Net's `_0000`."""
    scans = {entry.name.removesuffix("_0000"): entry for entry in entries} | {entry.name: entry for entry in entries}
    masks, receipts = defaultdict(list), Receipts(folder)
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in {PICTURE_FOLDER, SET_ASIDE_FOLDER} - scans.keys():
            continue
        if path.is_dir() or path.name in scans:
            masks[path.name].append(path)
        elif volume_suffix(path) or path.suffix.lower() == ".dcm":
            masks[volume_stem(path) if volume_suffix(path) else path.stem].append(path)
    if not masks:
        raise InputError(f"{folder}: it holds no label map, .dcm file or folder of organs; put the masks there")
    cases = {}
    for name, paths in masks.items():
        study, series = match.groups() if name not in scans and (match := ONE_SERIES.fullmatch(name)) else (name, None)
        segmented = receipts.read(study).cases.get(name)
        cases[name] = OwnCase(name, paths, scans.get(study), series, segmented, names, organs)
    return cases


def _labels(facts: Iterable[Facts], organs: list[str]) -> dict[int, str]:
    """In the order that was asked for, or else with the shipped models' organs first."""
    found = dict.fromkeys(name for one in facts for name in one.organs)
    for name in (name for name in organs if name not in found):
        raise InputError(f"--organs names {name!r}, which no mask has; correct the name")
    if not 0 < len(found) <= MAX_CLASSES:
        raise InputError(f"the masks name {len(found)} structures; choose 1 to {MAX_CLASSES} with --organs")
    return dict(enumerate(dict.fromkeys(name for name in (*organs, *ORGANS, *found) if name in found), 1))


def _patients(facts: Mapping[str, Facts], table: Path) -> dict[str, str]:
    """For each case, the first of its patient's. A PatientID that every case has is an anonymiser's."""
    listed = _listed_patients(table, facts) if table.exists() else {}
    telling = len({one.patient_id for one in facts.values()} - {""}) > 1
    groups, first = DisjointSet(facts), dict[str, str]()
    for name, one in facts.items():
        patient = listed.get(name) or (one.patient_id if telling else "")
        for shared in (*one.origins, *[f"patient {patient}"] * bool(patient)):
            groups.merge(name, first.setdefault(shared, name))
    return {name: min(group) for group in groups.subsets() for name in group}


def _listed_patients(table: Path, cases: Collection[str]) -> dict[str, str]:
    listed: dict[str, str] = {}
    with blaming(table), sheet(table, "case", "patient") as rows:
        for name, patient in ((row.get("case", ""), row.get("patient", "")) for row in rows if any(row.values())):
            if name not in cases:
                raise csv.Error(f"{name!r} is no mask's name")
            if listed.setdefault(name, patient.casefold()) != patient.casefold():
                raise csv.Error(f"case {name} has two patients")
    return listed
