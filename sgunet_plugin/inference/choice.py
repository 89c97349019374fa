"""Choosing a study's best series. Headers say in which order to look, and which need no look; the images decide."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.dicom.read import read_series
from sgunet_plugin.imaging.dicom.series import Series, choose_series, listing, numbered
from sgunet_plugin.imaging.dicom.traits import Traits, bounds, same_frame, same_pass, traits_of
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.inference.result import Result
from sgunet_plugin.inference.scans import ModelFor, Scan, dicom_name
from sgunet_plugin.reports.phase import Phase, contrast_phase

PHASES = [phase.value for phase in Phase if phase != Phase.UNKNOWN]
#: Coverage is judged by these, or by all its labels if a model has none of them.
SOLID_ORGANS = {"liver", "right_kidney", "left_kidney", "spleen", "pancreas"}
#: A scan covers as much as another if its organs have this share of their volumes there. They differ between phases.
SAME_COVERAGE = 0.85
#: A speck counts as a share of this, not as a whole organ.
SMALLEST_ORGAN_ML = 20
SAME_LIVER_HU, SAME_THICKNESS = 10, 1.05


@dataclass(eq=False)
class _Look:
    """What a series shows. `whole` counts the organs that its edges do not cut, and `span` is their heights."""

    series: Series
    traits: Traits
    result: Result | None
    volumes: dict[str, float]
    whole: int
    span: tuple[float, float]
    phase: Phase
    liver_hu: float | None
    is_unsure: bool

    @property
    def shows_the_abdomen(self) -> bool:
        return self.whole >= min(2, len(self.volumes))

    @property
    def is_complete(self) -> bool:
        return self.whole == len(self.volumes)


@dataclass
class _Search:
    """`passed` holds why each series is out, `errors` why any gave no result, and `unread` those that are damaged."""

    phase: str | None
    model_for: ModelFor
    has_times: bool
    looks: list[_Look] = field(default_factory=list)
    passed: dict[Series, str] = field(default_factory=dict)
    errors: list[InputError] = field(default_factory=list)
    unread: list[Series] = field(default_factory=list)

    def consider(self, series: Series, traits: Traits) -> None:
        if reason := next(filter(None, self._reasons_not_to_look(series, traits)), None):
            self.passed[series] = reason
            return
        scan = None
        try:
            scan = read_series(series)
            with blaming(series.origin):
                result = self.model_for(scan).segmenter.run([scan])
        except InputError as error:
            self.errors.append(error)
            self.unread += [] if scan else [series]
            self.passed[series] = "the model cannot take it" if scan else "it cannot be read"
            return
        if self.phase and "aorta" not in map(canonical_name, result.mask.names.values()):
            raise InputError(f"{series.origin}: a phase is told by the aorta, which the model lacks; give --series N")
        self.looks.append(_look(series, traits, result))
        leaders = self.best({})[:1]
        for look in self.looks:  # a result holds a scan's voxels
            look.result = look.result if look in leaders else None

    def _reasons_not_to_look(self, series: Series, traits: Traits) -> Iterator[str]:
        box = bounds(series)
        for look in self.looks:
            if not look.shows_the_abdomen or look.traits.doubt or self.phase not in (None, look.phase):
                continue
            yield traits.doubt
            (bottom, top), (low, high) = look.span, box[:, 2]
            if same_frame(series, look.series) and min(high, top) - max(low, bottom) < (top - bottom) / 2:
                yield "another part of the body"
            has_the_phase = self.phase or look.phase == Phase.PORTAL or series.modality != "CT"
            is_as_good = not look.is_unsure and (has_the_phase or (self.has_times and same_pass(series, look.series)))
            own = bounds(look.series)
            reaches_no_further = (SAME_COVERAGE * np.ptp([*own, *box], axis=0) < np.ptp(own, axis=0)).all()
            if traits > look.traits and is_as_good and (look.is_complete or reaches_no_further):
                yield _shortfall(traits, look.traits)

    def best(self, passed: dict[Series, str]) -> list[_Look]:
        """Each rule in turn passes over some of those that are left, unless that would be all of them."""
        left = self.looks

        def prefer(flaw: Callable[[_Look], object], always: bool = False) -> None:
            nonlocal left
            flaws = {look: reason for look in left if (reason := flaw(look))}
            if always or len(flaws) < len(left):
                passed.update({look.series: str(reason) for look, reason in flaws.items()})
                left = [look for look in left if look not in flaws]

        prefer(lambda look: not any(look.volumes.values()) and "no organ is in it", always=True)
        prefer(lambda look: self.phase not in (None, look.phase) and f"{look.phase} phase", always=True)
        coverage = _coverage(left)
        prefer(lambda look: coverage[look] < SAME_COVERAGE * max(coverage.values()) and "less of the abdomen")
        prefer(lambda look: look.traits.doubt)
        prefer(lambda look: look.phase != Phase.PORTAL and f"{look.phase} phase")
        if not self.phase and not any(look.phase == Phase.PORTAL for look in left):
            # The liver is brightest in the portal phase, so this also serves a model that has no vessels.
            brightest = max((look.liver_hu for look in left if look.liver_hu is not None), default=0)
            prefer(lambda look: (look.liver_hu or brightest) < brightest - SAME_LIVER_HU and "less contrast")
        prefer(lambda look: look.is_unsure and "the model is unsure of it")
        prefer(lambda look: _shortfall(look.traits, min(other.traits for other in left)))
        return left


def choose_scans(
    found: Sequence[Series], choice: str | None, model_for: ModelFor, take_ties: bool = False
) -> list[Scan]:
    """Like `choose_series`, but a phase or no `choice` gives a study's best. A tie is refused, unless `take_ties`."""
    origin, numbers = found[0].origin, {series: number for number, series in numbered(found).items()}
    usual = choose_series(found, "all")
    if choice not in (None, *PHASES) or (len(found) == 1 and not choice):
        return [Scan(dicom_name(origin), origin, series=series) for series in choose_series(found, choice)]
    if (studies := len({series.study for series in usual})) > 1:
        raise InputError(
            f"{origin}: it holds {len(usual)} usable series in {studies} studies: {listing(numbers)}; "
            "give one study, choose with --series N, or give a folder as the output"
        )
    # Some anonymisers give every image one time.
    search = _Search(choice, model_for, len({image.time for series in usual for image in series.slices}) > 1)
    search.passed = {series: "not CT or MR" for series in found if series not in usual}
    if len(usual) == 1 and not choice:
        return [Scan(dicom_name(origin), origin, series=usual[0], why=_why(usual[0], "", search.passed, numbers))]
    traits = {series: traits_of(series) for series in usual}
    decimetres = {series: round(np.ptp(bounds(series)[:, 2]) / 100) for series in usual}
    for series in sorted(usual, key=lambda one: (traits[one][:3], -decimetres[one], traits[one].slice_mm)):
        search.consider(series, traits[series])
    best = sorted(search.best(search.passed), key=lambda look: found.index(look.series))
    if not best:
        if search.errors and (search.unread or not search.looks):
            raise search.errors[0]
        raise InputError(
            f"{origin}: no series shows the abdomen{f' in the {choice} phase' if choice else ''}: "
            f"{_reasons(search.passed, numbers)}; to segment one anyway, give --series N"
        )
    if len(best) > 1 and not take_ties:
        tied = listing({look.series: numbers[look.series] for look in best})
        raise InputError(
            f"{origin}: it holds {len(best)} usable series that are equally good: {tied}; "
            "choose with --series N or --series all"
        )
    unread = ", ".join(numbers[series] for series in search.unread)
    warning = Finding(Code.SERIES_UNREAD, f"series {unread} may be better, but cannot be read; export it again")
    return [
        Scan(
            dicom_name(origin),
            origin,
            series=look.series,
            why=_why(look.series, "" if look.phase == Phase.UNKNOWN else look.phase, search.passed, numbers),
            findings=[warning] if unread else [],
            result=look.result,
        )
        for look in best
    ]


def _look(series: Series, traits: Traits, result: Result) -> _Look:
    organs = {canonical_name(organ.organ): organ for organ in result.organs}
    organs = {name: organ for name, organ in organs.items() if name in SOLID_ORGANS} or organs
    unsure = {canonical_name(name) for one in result.findings if one.code == Code.LOW_QUALITY for name in one.organs}
    # Every fourth row and column is enough to place the organs.
    indices = np.argwhere(np.isin(result.mask.voxels[:, ::4, ::4], [organ.label for organ in organs.values()]))
    levels = indices * [1, 4, 4] @ result.mask.grid.affine[2, :3] + result.mask.grid.affine[2, 3]
    return _Look(
        series,
        traits,
        result,
        volumes={name: organ.volume_ml or 0 for name, organ in organs.items()},
        whole=sum(bool(organ.volume_ml) and not organ.cut_off for organ in organs.values()),
        span=(levels.min(), levels.max()) if levels.size else (0, 0),
        phase=contrast_phase(result),
        liver_hu=organs["liver"].median_intensity if "liver" in organs and result.modality == "CT" else None,
        is_unsure=bool(unsure & set(organs)),
    )


def _coverage(looks: list[_Look]) -> dict[_Look, float]:
    """Each organ counts alike, as its share of the most that any series shows of it."""
    most = {name: max(SMALLEST_ORGAN_ML, *(o.volumes.get(name, 0) for o in looks)) for a in looks for name in a.volumes}
    return {look: float(np.mean([ml / most[name] for name, ml in look.volumes.items()])) for look in looks}


def _shortfall(traits: Traits, best: Traits) -> str:
    shortfalls = {
        "not axial": traits.is_not_axial > best.is_not_axial,
        "a sharp kernel": traits.is_sharp > best.is_sharp,
        "thicker slices": traits.slice_mm > SAME_THICKNESS * best.slice_mm,
    }
    return next(filter(shortfalls.get, shortfalls), "")


def _why(chosen: Series, phase: str, passed: dict[Series, str], numbers: dict[Series, str]) -> str:
    said = f"chose {listing({chosen: numbers[chosen]})}" + (f", in the {phase} phase" if phase else "")
    return said + (f", over {_reasons(passed, numbers)}" if passed else "")


def _reasons(passed: dict[Series, str], numbers: dict[Series, str]) -> str:
    return ", ".join(f"[{number}] ({passed[series]})" for series, number in numbers.items() if series in passed)
