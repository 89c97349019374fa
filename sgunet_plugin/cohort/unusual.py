"""Which scans of a cohort a person should look at first."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from sgunet_plugin.reports.measurements import OrganMeasurement, Status
from sgunet_plugin.reports.record import Record

#: Scores are robust standard deviations of the log volume.
UNUSUAL = 3.0
MISSING = 10.0
MAD_TO_SIGMA = 1.4826
#: Healthy organs vary by more than this, even if a few similar scans do not.
LEAST_SIGMA = 0.15


@dataclass(frozen=True)
class Judgement:
    """`remark` is empty unless the organ is unusual."""

    organ: OrganMeasurement
    score: float = 0.0
    remark: str = ""


@dataclass(frozen=True)
class Review:
    name: str
    record: Record
    judgements: list[Judgement]

    @property
    def quality(self) -> float | None:
        """The worst organ's."""
        return min((organ.quality for organ in self.record.organs if organ.quality is not None), default=None)

    @property
    def is_unusual(self) -> bool:
        return self.scores[0] >= UNUSUAL

    @property
    def scores(self) -> list[float]:
        """Highest first. A finding, such as a missing slice, counts as unusual."""
        return sorted([UNUSUAL * bool(self.record.findings), *(one.score for one in self.judgements)], reverse=True)


class _Norm:
    """One organ across the scans of one modality. Cut-off organs say nothing about its size."""

    def __init__(self, organs: Sequence[OrganMeasurement]) -> None:
        in_view = [organ for organ in organs if organ.status != Status.OUTSIDE]
        self.is_common = 2 * sum(bool(organ.volume_ml) for organ in in_view) >= len(in_view)
        logs = [math.log(organ.volume_ml) for organ in organs if organ.volume_ml and not organ.cut_off]
        self.centre = median(logs) if logs else None
        spread = 0 if self.centre is None else median(abs(log - self.centre) for log in logs)
        self.sigma = max(MAD_TO_SIGMA * spread, LEAST_SIGMA)

    def judge(self, organ: OrganMeasurement) -> Judgement:
        if not organ.volume_ml:
            is_missed = organ.status == Status.UNCERTAIN or (self.is_common and organ.status != Status.OUTSIDE)
            return Judgement(organ, MISSING, "not found") if is_missed else Judgement(organ)
        if self.centre is None:
            return Judgement(organ)
        excess = math.log(organ.volume_ml) - self.centre
        score = (max(excess, 0) if organ.cut_off else abs(excess)) / self.sigma
        return Judgement(organ, score, f"{math.exp(excess):.2g}× the median" if score >= UNUSUAL else "")


def review(records: Mapping[str, Record]) -> list[Review]:
    """Every case, the lowest quality first. Those with none come before all others if they are unusual, else after."""
    groups = defaultdict(list)
    for record in records.values():
        for organ in record.organs:
            groups[record.modality, organ.organ].append(organ)
    norms = {key: _Norm(organs) for key, organs in groups.items()}
    reviews = [
        Review(name, record, [norms[record.modality, organ.organ].judge(organ) for organ in record.organs])
        for name, record in records.items()
    ]
    reviews.sort(key=lambda one: one.scores, reverse=True)
    return sorted(reviews, key=lambda one: (0 if one.is_unusual else 1) if one.quality is None else one.quality)
