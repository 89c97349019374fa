"""A typed warning about a scan or its mask. Scripts match on the codes, so a code never changes its meaning."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto


class Code(StrEnum):
    # About the scan, as it was read:
    SLICE_GAP = auto()
    SERIES_JOINED = auto()
    SERIES_UNREAD = auto()
    SERIES_PARTIAL = auto()

    # About a user's own mask:
    MASK_RESAMPLED = auto()
    MASK_RENUMBERED = auto()
    MASK_CUT = auto()
    MASK_THRESHOLDED = auto()
    OTHER_SERIES = auto()
    SLICES_SKIPPED = auto()
    OVERLAP = auto()

    # About what the model found:
    NOTHING_FOUND = auto()
    LOW_QUALITY = auto()
    WRONG_ORIENTATION = auto()
    MIRRORED = auto()
    SMALL_BODY = auto()

    # About what was written:
    REGRIDDED = auto()
    IRREGULAR_SEG = auto()
    SET_ASIDE = auto()


@dataclass(frozen=True)
class Finding:
    """`sentence` tells a person what happened and what to do. It holds no value that could identify a patient."""

    code: Code
    sentence: str
    organs: tuple[str, ...] = ()


def codes(findings: Iterable[Finding]) -> str:
    return " ".join(dict.fromkeys(finding.code for finding in findings))


def sentences(findings: Iterable[Finding]) -> str:
    return ". ".join(finding.sentence for finding in findings)
