"""A CT's contrast phase."""

from enum import StrEnum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result


class Phase(StrEnum):
    UNENHANCED = auto()
    ARTERIAL = auto()
    PORTAL = auto()
    DELAYED = auto()
    UNKNOWN = auto()


def contrast_phase(result: "Result") -> Phase:
    return Phase.UNKNOWN
