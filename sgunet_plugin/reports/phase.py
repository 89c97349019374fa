"""A CT's contrast phase, from the Hounsfield units of its vessels and organs.

Contrast fills the aorta first, then the portal vein, and at last all vessels alike. The limits lie between published
values for each phase, and leave room for the portal-venous scans of BTCV. Between two limits the phase is unknown.
"""

from enum import StrEnum, auto
from typing import TYPE_CHECKING

from sgunet_plugin.imaging.organs import canonical_name

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result

#: A smaller piece is mostly edge.
MIN_ML = 1
#: Without contrast, blood and kidneys are at 30 to 50.
PLAIN_HU, ENHANCED_HU = 65, 75
#: The aorta leads the portal vein by about 200 in the late arterial phase, and by about nothing in the portal one.
ARTERIAL_LEAD_HU, PORTAL_LEAD_HU = 90, 65
#: With no portal vein in view, an aorta this bright beside a liver this dark is still arterial.
ARTERIAL_AORTA_HU, ARTERIAL_LIVER_HU = 250, 90
#: In the delayed phase the aorta has faded, and the veins are within this much of it.
FADED_HU, EVEN_HU = 120, 10


class Phase(StrEnum):
    UNENHANCED = auto()
    ARTERIAL = auto()
    PORTAL = auto()
    DELAYED = auto()
    UNKNOWN = auto()


def contrast_phase(result: "Result") -> Phase:
    """It needs the scan's voxels and an aorta. Any scan but a CT is `unknown`."""
    result = result.whole or result
    if result.modality != "CT" or not result.scan:
        return Phase.UNKNOWN
    hu = {
        canonical_name(organ.organ): organ.median_intensity
        for organ in result.organs
        if organ.median_intensity is not None and (organ.volume_ml or 0) >= MIN_ML
    }
    aorta, portal = hu.get("aorta"), hu.get("portal_and_splenic_vein", hu.get("portal_vein"))
    if aorta is None:
        return Phase.UNKNOWN
    if aorta < ENHANCED_HU:
        kidney = max(hu.get("left_kidney", 0), hu.get("right_kidney", 0))
        return (
            Phase.DELAYED
            if kidney >= ENHANCED_HU
            else Phase.UNENHANCED
            if max(aorta, kidney) <= PLAIN_HU
            else Phase.UNKNOWN
        )
    if portal is None:
        is_arterial = aorta >= ARTERIAL_AORTA_HU and hu.get("liver", aorta) <= ARTERIAL_LIVER_HU
        return Phase.ARTERIAL if is_arterial else Phase.UNKNOWN
    if aorta - portal >= ARTERIAL_LEAD_HU:
        return Phase.ARTERIAL
    is_clipped = aorta >= result.scan.values((slice(None, None, 4),) * 3).max() - 1
    if is_clipped or aorta - portal > PORTAL_LEAD_HU or portal < ENHANCED_HU:
        return Phase.UNKNOWN
    is_even = max(abs(aorta - vein) for vein in (portal, hu.get("inferior_vena_cava", 0))) <= EVEN_HU
    return Phase.DELAYED if is_even and aorta <= FADED_HU else Phase.PORTAL
