"""Bringing one entry of a cohort up to date."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from isal.isal_zlib import crc32
from msgspec.structs import replace as changed

from sgunet_plugin.cohort.entries import Entry
from sgunet_plugin.cohort.masks import edits_among, is_as_measured, on_disk, read_edited
from sgunet_plugin.cohort.pictures import draw_pictures
from sgunet_plugin.cohort.placing import emptied, make_way, move_in, remove_unchanged, retire, sealed_files
from sgunet_plugin.cohort.receipts import PICTURE_FOLDER, Case, Files, stamp_of
from sgunet_plugin.cohort.request import Request
from sgunet_plugin.errors import InputError, blaming, failure_line
from sgunet_plugin.files import FULL, check_output
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.guard import SET_ASIDE_FOLDER, digest, holds_work
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.job import run_job
from sgunet_plugin.inference.result import Result
from sgunet_plugin.inference.scans import Scan
from sgunet_plugin.reports.record import Record, identifiers_in, record_of

SET_ASIDE = Finding(
    Code.SET_ASIDE,
    f"a file that was edited, unknown or another scan's was in the way, and is now in {SET_ASIDE_FOLDER}",
)


class OtherCohortError(InputError):
    """It stops the run."""


@dataclass
class Outcome:
    """`counts` are of the scans that were `segmented`, `edited` or `already_done`."""

    counts: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def update(entry: Entry, request: Request) -> Outcome:
    """Do what is missing, outdated or edited, or failed before."""
    with request.receipts.lock(entry.name):
        return _Update(entry, request).run()


class _Update:
    def __init__(self, entry: Entry, request: Request) -> None:
        self.entry, self.request, self.output = entry, request, request.receipts.output
        self.stamp, self.outcome = stamp_of(entry.paths), Outcome()
        self.receipt = request.receipts.read(entry.name)
        self.scratch = request.receipts.folder / f"{entry.name}.work"

    def run(self) -> Outcome:
        receipt, wanted = self.receipt, self.request.key(self.entry, self.stamp)
        listed = [case for case in receipt.cases.values() if case.listed and case.cohort == self.request.cohort]
        if receipt.request == wanted and not receipt.failures and listed and all(map(self._is_current, listed)):
            self.outcome.counts.update("edited" if case.edits else "already_done" for case in listed)
        else:
            receipt.cohort, receipt.request, receipt.failures = self.request.cohort, "", {}
            self._settle(self._try_scans())
            receipt.request = wanted
            self.request.receipts.write(self.entry.name, receipt)
        for case in receipt.cases.values():
            if case.listed and case.cohort == self.request.cohort:
                self.outcome.warnings += [f"{case.name}: {finding.sentence}" for finding in case.record.findings]
            elif not case.listed and case.name not in receipt.failures:
                lost = edits_among(on_disk(case, self.output), case)
                self.outcome.warnings += [f"{self.output / name}: it is edited, but not in the table" for name in lost]
        return self.outcome

    def _try_scans(self) -> set[str]:
        """Returns the names of those that were found."""
        found = set()
        with self._noting_failure():
            for scan in self.entry.scans(self.request.series, self.request.model_for):
                with self._noting_failure(None if isinstance(scan, InputError) else scan):
                    if isinstance(scan, InputError):
                        raise scan
                    found.add(scan.name)
                    self.outcome.counts[self._update_scan(scan)] += 1
        return found

    def _settle(self, found: set[str]) -> None:
        """Decide about the earlier cases that this run did not come to. A failure takes no true row from the table."""
        cases = self.receipt.cases
        for name, case in list(cases.items()):
            if case.is_from_first_release and name not in found and self.outcome.counts:
                self.outcome.warnings += retire(cases.pop(name), self.output)
            elif name not in found and case.cohort == self.request.cohort:
                is_true = case.listed and case.stamp.content == self.stamp.content and is_as_measured(case, self.output)
                cases[name] = changed(case, listed=is_true and not found and bool(self.receipt.failures))
        if not self.request.outputs.identifiers:
            cases |= {name: changed(case, record=replace(case.record, identifiers={})) for name, case in cases.items()}

    def _update_scan(self, scan: Scan) -> str:
        former = self.receipt.cases.get(scan.name)
        if former and self._is_current(former):
            self.receipt.cases[scan.name] = changed(former, listed=True)
            return "edited" if former.edits else "already_done"
        if former and former.is_from_first_release and scan.name != self.entry.name:  # it numbered series otherwise
            self.outcome.warnings += retire(self.receipt.cases.pop(scan.name), self.output)
            former = None
        voxels = self._read(scan, former)
        scan_id = _checksum(voxels)
        if former and not former.is_from_first_release:
            is_same = former.scan_id == scan_id
            if not is_same:
                self._check_cohort(former)
            is_true = is_same and is_as_measured(former, self.output)
            self.receipt.cases[scan.name] = changed(former, listed=is_true, cohort=self.request.cohort)
            # Only the first channel has a checksum.
            if is_true and self._is_complete(former) and self.request.channels == 1:
                record = replace(former.record, source=self._source(scan), identifiers=self._identifiers(scan))
                self.receipt.cases[scan.name] = changed(self.receipt.cases[scan.name], record=record, stamp=self.stamp)
                return "edited" if former.edits else "already_done"
        with emptied(self.scratch):
            if (
                former
                and former.scan_id in ("", scan_id)
                and (edits := edits_among(on_disk(former, self.output), former))
            ):
                result = self.request.chosen(read_edited(former, edits, voxels, self.output))
                self._commit(changed(self._describe(scan, scan_id, result, former), edits=edits), former, {})
                return "edited"
            self._segment(scan, voxels, scan_id, former)
            return "segmented"

    def _read(self, scan: Scan, former: Case | None) -> Volume:
        """If that fails, the earlier rows stay only if the files are the same."""
        if former and (former.stamp.content != self.stamp.content or not is_as_measured(former, self.output)):
            self.receipt.cases[scan.name] = changed(former, listed=False)
        try:
            return scan.read_first()
        except (InputError, OSError):
            if former and former.stamp.content != self.stamp.content:
                self._check_cohort(former)
            raise

    def _check_cohort(self, former: Case) -> None:
        if former.cohort not in ("", self.request.cohort) and (files := on_disk(former, self.output)):
            raise OtherCohortError(
                f"{self.output / next(iter(files))}: it is the mask of another scan of that name, "
                f"from {former.cohort}; give each cohort an output folder of its own"
            )

    def _segment(self, scan: Scan, voxels: Volume, scan_id: str, former: Case | None) -> None:
        with blaming(scan.origin):
            model = self.request.model_for(voxels)
        outputs = self.request.outputs_for(scan.name, model, self.scratch)
        read = replace(scan, images=[voxels, *scan.other_channels(self.request.channels)], series=None)
        result = replace(run_job(read, outputs, lambda _: model, keep_scan=True), scores=None)
        masks = sealed_files(self.scratch)
        for name in masks:
            check_output(self.output / name, scan.files)
        files = outputs.organ_files(result.mask.names)
        split = {path.relative_to(self.scratch).as_posix(): label for label, path in files.items()}
        blank = Case(name=scan.name, record=Record(), labels=dict(result.mask.names), masks=masks, split=split)
        case = self._describe(scan, scan_id, result, changed(blank, model=result.model))
        if former and (former.mask_id, former.labels) == (case.mask_id, case.labels) and not former.split:
            case = changed(
                case, twins={name: own for name, own in (former.twins | former.masks).items() if name not in masks}
            )
        if former and former.is_from_first_release:
            self.outcome.warnings += retire(former, self.output)
        if lines := make_way(case, former, self.output):
            self.outcome.warnings += lines
            case = changed(case, record=replace(case.record, findings=[*case.record.findings, SET_ASIDE]))
        replaced = {name: digest(self.output / name) for name in masks if holds_work(self.output / name)}
        self._commit(changed(case, replaced=replaced), former, masks)
        if replaced:  # now that they are gone, one that a person puts back is an edit
            self.receipt.cases[case.name] = case

    def _describe(self, scan: Scan, scan_id: str, result: Result, case: Case) -> Case:
        record = replace(record_of(result), source=self._source(scan), identifiers=self._identifiers(scan))
        slices = draw_pictures(result, self.scratch)
        return changed(
            case,
            record=record,
            cohort=self.request.cohort,
            stamp=self.stamp,
            recipe=self.request.recipe,
            scan_id=scan_id,
            mask_id=f"m{_checksum(result.mask, scan_id)}",
            pictures=sealed_files(self.scratch, PICTURE_FOLDER),
            slices=slices,
            listed=True,
        )

    def _commit(self, case: Case, former: Case | None, masks: Files) -> None:
        """Masks are put in place last, after their receipt, so that none is ever mistaken for a person's."""
        move_in(case.pictures, self.scratch, self.output)
        self.receipt.cases[case.name] = case
        self.request.receipts.write(self.entry.name, self.receipt)
        move_in(masks, self.scratch, self.output)
        remove_unchanged(former.pictures if former else {}, self.output)

    def _is_current(self, case: Case) -> bool:
        is_unmoved = (case.cohort, case.stamp) == (self.request.cohort, self.stamp)
        has_identifiers = bool(case.record.identifiers) >= self.request.outputs.identifiers
        return is_unmoved and has_identifiers and self._is_complete(case) and is_as_measured(case, self.output)

    def _is_complete(self, case: Case) -> bool:
        files = [self.output / name for name in case.pictures]
        if not case.edits and (probabilities := self.request.probabilities_of(case.name)):
            files.append(probabilities)
        return case.recipe == self.request.recipe and all(map(Path.is_file, files))

    def _source(self, scan: Scan | None) -> str:
        entry, root = self.entry, self.request.root
        source = entry.name if entry.origin == root else str(entry.origin.relative_to(root))
        return f"{source}: {scan.series.description}" if scan and scan.series else source

    def _identifiers(self, scan: Scan | None) -> dict[str, str]:
        if not self.request.outputs.identifiers:
            return {}
        if scan and scan.series:
            from sgunet_plugin.imaging.dicom.elements import Unusable, quiet_pydicom, read_header

            with quiet_pydicom(), suppress(Unusable):
                return identifiers_in(getattr(read_header(scan.series.slices[0].source), "dataset", {}))
        return identifiers_in({})

    @contextmanager
    def _noting_failure(self, scan: Scan | None = None) -> Iterator[None]:
        """Only a full disk or another cohort, which every other scan would meet too, stops the run."""
        try:
            yield
        except Exception as error:
            if isinstance(error, OtherCohortError) or (isinstance(error, OSError) and error.errno in FULL):
                raise
            name, failures = scan.name if scan else self.entry.name, self.receipt.failures
            cause = failure_line(error).removeprefix(f"{self.entry.origin}: ")
            which = f"{name}: " if name != self.entry.name else ""
            self.outcome.failures.append(f"{self.entry.origin}: {which}{cause}")
            name += f" ({len(failures) + 1})" if name in failures else ""  # a zip may hold many studies
            failures[name] = Record(failure=cause, source=self._source(scan), identifiers=self._identifiers(scan))


def _checksum(volume: Volume, start: str = "") -> str:
    """Of what it shows and where, whichever file or folder it came from."""
    placement = np.append(volume.grid.affine, [volume.slope, volume.intercept]).round(3) + 0
    total = crc32(os.fsencode(start) + placement.tobytes())
    for plane in volume.voxels:
        total = crc32(np.ascontiguousarray(plane).view(np.uint8).data, total)
    return f"{total:08x}"
