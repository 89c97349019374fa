"""Finding the scans in a PACS export, and choosing among them."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.imaging.dicom.elements import Unusable, quiet_pydicom
from sgunet_plugin.imaging.dicom.headers import DISTINCTIONS, IS_PROJECTION, Slice, is_screenshot, read_slices
from sgunet_plugin.imaging.dicom.sorting import group_series, split_stacks
from sgunet_plugin.imaging.dicom.sources import Source, list_sources
from sgunet_plugin.imaging.dicom.stacks import Stack, group_by, is_3d, mean_gap, misfit, normal_of

DICOM_SUFFIXES = {".dcm", ".dicom", ".ima"}
SCOUT = re.compile("locali[sz]er|scout|topogram|surview|survey", re.IGNORECASE)
MAX_SCOUT_SLICES = 20
PROJECTION_WORDS = re.compile(r"(?<![a-z])(mips?|minip|vrt)(?![a-z])", re.IGNORECASE)
#: A scanner's own slices of a body are seldom thicker than the first. Overlapping ones past the second are slabs.
USUAL_THICKNESS_MM, MAX_THICKNESS_MM = 5, 10
#: Other modalities, such as the PET beside a CT, are passed over unless they are asked for or alone.
USUAL_MODALITIES = {"CT", "MR", ""}
#: Descriptions are free text and may name the patient, so a listing repeats only these words from them.
PROTOCOL_WORDS = re.compile(
    r"(?<![^\W_])(abd|abdomen|chest|thorax|pelvis|head|neck|liver|lung|bone|soft|native|plain|non|pre|post|contrast"
    r"|art|arterial|portal|venous|delayed|late|t1w?|t2w?|dwi|adc|spir|dixon|fs|fat|water|in|out|opp|phase|mip|mpr)"
    r"(?![^\W_])"
)


@dataclass(frozen=True, eq=False)
class Series:
    """One 3D scan. `study` is a digest that is the same for all scans of a study.

    `damage` names a file that belongs, or may belong, to the scan and cannot be read. Reading the scan refuses it,
    so that one bad file does not stop a whole cohort from being listed. `place` counts from 1 the scans of a DICOM
    series that holds several.
    """

    origin: Path
    study: str
    description: str
    slices: Stack = field(repr=False)
    damage: str | None = None
    place: int = 0

    @property
    def modality(self) -> str:
        return self.slices[0].key.modality

    @property
    def number(self) -> int:
        """DICOM's SeriesNumber, or 0 if it has none."""
        return _whole_number(self.slices[0].key.number)

    @property
    def files(self) -> list[Path]:
        """The files on disk that the scan is read from."""
        return sorted({image.source.path for image in self.slices})


@dataclass(frozen=True)
class Survey:
    """The scans under a path, and one line for each other folder whose images are damaged or make no scan.

    `lost` are those of the lines that are more than a study's extra pictures: damage, or a study with no scan.
    """

    series: list[Series]
    unusable: list[str]
    lost: list[str]


def find_series(path: Path) -> list[Series]:
    """The scans in a folder, zip, DICOMDIR or multi-frame file: at least one, by study and series number."""
    return usable_series(path, survey(path))


def usable_series(path: Path, found: Survey) -> list[Series]:
    if not found.series:
        causes = found.unusable or ["it holds no DICOM slices; give the folder or zip of a CT or MR series"]
        raise InputError(f"{path}: {causes[0].replace(f'{path} ', 'it ', 1) if path.is_file() else causes[0]}")
    return found.series


def numbered(series: Sequence[Series]) -> dict[str, Series]:
    """By what `--series` calls them: the SeriesNumber, or `N.1`, `N.2` and so on where several scans have one."""
    return {
        f"{one.number}.{place}" if len(alike) > 1 else str(one.number): one
        for alike in group_by(series, lambda one: one.number)
        for place, one in enumerate(alike, 1)
    }


def choose_series(series: Sequence[Series], choice: str | None) -> list[Series]:
    """The only series, or those that `choice` names: a number as in `numbered`, or `all`."""
    usual = [one for one in series if one.modality in USUAL_MODALITIES] or list(series)
    if choice == "all" or (choice is None and len(usual) == 1):
        return usual
    numbers = numbered(series)
    if choice in numbers:
        return [numbers[choice]]
    if choice is None:
        cause = f"it holds {len(usual)} usable series"
    else:
        cause = f"several scans are series {choice}" if f"{choice}.1" in numbers else f"it has no series {choice!r}"
    listed = listing({one: number for number, one in numbers.items()})
    raise InputError(f"{series[0].origin}: {cause}: {listed}; choose with --series N or --series all")


def listing(numbers: dict[Series, str]) -> str:
    return ", ".join(f"[{number}] {one.description}" for one, number in numbers.items())


@quiet_pydicom()
def survey(path: Path, sources: Iterable[Source] | None = None) -> Survey:
    """Like `find_series`, but it also accounts for the folders that give no scan. `sources` may be part of `path`."""
    with blaming(path):
        sources = list_sources(path) if sources is None else sources
    slices, failures = [], {}
    for source in sources:
        try:
            slices += read_slices(source)
        except Unusable as failure:
            failures[source.name] = failure.with_traceback(None)
    ledger = _Ledger(failures, slices)
    found: list[tuple[Stack, str, int]] = []
    unusable, studies = {}, {}
    files = Counter(image.source.name.parent for image in slices)
    for members in sorted(group_series(slices), key=_series_order):
        stacks = sorted(split_stacks(members), key=_stack_order)
        ledger.add_strays(stack[0] for stack in stacks if len(stack) == 1)
        scans = [stack for stack in stacks if is_3d(stack) and not _is_scout(stack) and not _is_projection(stack)]
        found += zip(scans, _describe(scans), range(1, len(scans) + 1) if scans[1:] else [0], strict=False)
        if not scans:
            unusable[members[0].source.name.parent] = _why_no_scan(stacks[0], files[members[0].source.name.parent])
            studies[members[0].source.name.parent] = _study_key(members[0])
    series = [Series(path, _study_key(stack[0]), text, stack, ledger.damage_to(stack), n) for stack, text, n in found]
    # A damaged file explains more than a lone slice does, and that more than a screenshot.
    damaged = ledger.by_folder(harmless=False)
    unusable = ledger.by_folder(harmless=True) | unusable | damaged
    used = {image.source.name.parent for one in series for image in one.slices}
    unusable = {folder: cause for folder, cause in unusable.items() if folder not in used}
    scanned = {one.study for one in series}
    lost = {*damaged, *(folder for folder, study in studies.items() if study not in scanned)}
    return Survey(series, list(unusable.values()), [cause for folder, cause in unusable.items() if folder in lost])


class _Ledger:
    """Files that gave no slice, less plain junk, and slices that joined no stack: a scan may have lost them."""

    def __init__(self, failures: dict[Path, Unusable], slices: list[Slice]) -> None:
        patterns = {_name_pattern(image.source.name) for image in slices}
        self.failures = {
            name: failure
            for name, failure in failures.items()
            if failure.dicom or name.suffix.lower() in DICOM_SUFFIXES or _name_pattern(name) in patterns
        }
        self.strays: dict[str | Path, list[Slice]] = defaultdict(list)
        self.suspects: dict[str | Path, list[Path]] = defaultdict(list)
        for name, failure in self.failures.items():
            if not failure.harmless:
                self.suspects[failure.series_uid or name.parent].append(name)

    def add_strays(self, slices: Iterable[Slice]) -> None:
        for image in slices:
            if not is_screenshot(image.key):
                self.strays[image.source.name.parent].append(image)
                if image.key.series_uid:
                    self.strays[image.key.series_uid].append(image)

    def damage_to(self, stack: Stack) -> str | None:
        owners: list[str | Path] = [stack[0].key.series_uid, *sorted({image.source.name.parent for image in stack})]
        if name := next((name for owner in owners for name in self.suspects.get(owner, ())), None):
            return f"{name} {self.failures[name]}"
        if stray := misfit(stack, (image for owner in owners for image in self.strays.get(owner, ()))):
            return f"{stray.source.name} differs from the other slices in its header; export it again or remove it"
        return None

    def by_folder(self, harmless: bool) -> dict[Path, str]:
        failures = reversed(self.failures.items())
        return {name.parent: f"{name} {failure}" for name, failure in failures if failure.harmless == harmless}


def _name_pattern(name: Path) -> tuple[str, int]:
    """Alike for `IM7` and `IM123`, or for two UIDs, but not for those and `README` or `2.txt`."""
    suffix = name.suffix.lower() if name.suffix[1:].isalpha() else ""
    return suffix, 0 if re.search(r"\d", name.name) else len(name.name)


def _is_scout(stack: Stack) -> bool:
    return len(stack) <= MAX_SCOUT_SLICES and bool(SCOUT.search(stack[0].description))


def _is_projection(stack: Stack) -> bool:
    """One whose ImageType does not say so. The source of a MIP may be named after it, and 3D MR may state its slab."""
    first = stack[0]
    if PROJECTION_WORDS.search(first.description) and (first.thickness > USUAL_THICKNESS_MM or not first.is_original):
        return True
    is_slab = first.thickness > max(MAX_THICKNESS_MM, 1.5 * mean_gap(stack))
    return is_slab and not (first.is_original and first.key.modality == "MR")


def _why_no_scan(stack: Stack, slices_in_folder: int) -> str:
    if len(stack) == 1 and slices_in_folder > MAX_SCOUT_SLICES:
        return f"{stack[0].source.name} shares its series, frame of reference and plane with no other; export it again"
    if is_3d(stack) and _is_projection(stack):
        return f"{stack[0].source.name} {IS_PROJECTION}"
    if is_3d(stack):
        found = "is part of a scout"
    else:
        found = "is a single slice" if len(stack) == 1 else f"is one of {len(stack)} at one position, a time series"
    return f"{stack[0].source.name} {found}; give the folder or zip of a whole 3D scan"


def _series_order(members: list[Slice]) -> tuple:
    key = members[0].key
    return _study_key(members[0]), _whole_number(key.number), key


def _stack_order(stack: Stack) -> tuple:
    return min(image.time for image in stack), min(image.number for image in stack), *stack[0].position


def _whole_number(text: str) -> int:
    return int(text) if re.fullmatch(r"[+-]?[0-9]{1,12}", text) else 0


def _study_key(image: Slice) -> str:
    identity = image.key.study_uid or image.source.name.parent.resolve()
    return hashlib.sha256(f"{image.key.patient}\\{identity}".encode(errors="replace")).hexdigest()[:12]


def _describe(scans: list[Stack]) -> Iterator[str]:
    """`CT axial 512×512×220 at 2.5 mm (portal venous)` for each scan of a series, with what tells them apart."""
    differing = [keyword for keyword in DISTINCTIONS if len({stack[0].distinctions[keyword] for stack in scans}) > 1]
    starts = [min(image.time for image in stack) for stack in scans]
    for stack, start in zip(scans, starts, strict=True):
        first = stack[0]
        notes = PROTOCOL_WORDS.findall(first.description.lower())
        for keyword in differing:
            notes += [DISTINCTIONS[keyword], *re.findall(r"[\w.]+", first.distinctions[keyword])]
        if start - min(starts) >= 1 and min(starts):
            notes.append(f"{start - min(starts):.0f} s later")
        words = [
            first.key.modality if first.key.modality.isalpha() else "",
            ("sagittal", "coronal", "axial")[abs(normal_of(first)).argmax()],
            f"{first.shape[1]}×{first.shape[0]}×{len(stack)} at {mean_gap(stack):.3g} mm",
            f"({' '.join(notes)})" if notes else "",
        ]
        yield " ".join(filter(None, words))
