"""Which scans of a cohort a person should look at first."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from sgunet_plugin.cohort.receipts import Case
from sgunet_plugin.reports.measurements import OrganMeasurement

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
    case: Case
    judgements: list[Judgement]

    @property
    def is_unusual(self) -> bool:
        return self.scores[0] >= UNUSUAL

    @property
    def scores(self) -> list[float]:
        """Highest first. A finding, such as a missing slice, counts as unusual."""
        return sorted([UNUSUAL * bool(self.case.findings), *(one.score for one in self.judgements)], reverse=True)


class _Norm:
    """One organ across the scans of one modality. Cut-off organs say nothing about its size."""

    def __init__(self, organs: Sequence[OrganMeasurement]) -> None:
        self.is_common = 2 * sum(bool(organ.volume_ml) for organ in organs) >= len(organs)
        logs = [math.log(organ.volume_ml) for organ in organs if organ.volume_ml and not organ.cut_off]
        self.centre = median(logs) if logs else None
        spread = 0 if self.centre is None else median(abs(log - self.centre) for log in logs)
        self.sigma = max(MAD_TO_SIGMA * spread, LEAST_SIGMA)

    def judge(self, organ: OrganMeasurement) -> Judgement:
        if not organ.volume_ml:
            return Judgement(organ, MISSING, "not found") if self.is_common else Judgement(organ)
        if self.centre is None:
            return Judgement(organ)
        excess = math.log(organ.volume_ml) - self.centre
        score = (max(excess, 0) if organ.cut_off else abs(excess)) / self.sigma
        return Judgement(organ, score, f"{math.exp(excess):.2g}× the median" if score >= UNUSUAL else "")


def review(cases: Sequence[Case]) -> list[Review]:
    """Every case, the most unusual first."""
    groups = defaultdict(list)
    for case in cases:
        for organ in case.organs:
            groups[case.modality, organ.label].append(organ)
    norms = {key: _Norm(organs) for key, organs in groups.items()}
    reviews = [Review(case, [norms[case.modality, one.label].judge(one) for one in case.organs]) for case in cases]
    return sorted(reviews, key=lambda one: one.scores, reverse=True)
