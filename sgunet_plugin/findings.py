"""A typed warning about a scan or its mask. Scripts match on the codes, so a code never changes its meaning."""

from dataclasses import dataclass
from enum import StrEnum, auto


class Code(StrEnum):
    # About the scan, as it was read:
    SLICE_GAP = auto()

    # About what the model found:
    NOTHING_FOUND = auto()
    LOW_QUALITY = auto()

    # About what was written:
    REGRIDDED = auto()


@dataclass(frozen=True)
class Finding:
    """`sentence` tells a person what happened and what to do. It holds no value that could identify a patient."""

    code: Code
    sentence: str
    organs: tuple[str, ...] = ()
