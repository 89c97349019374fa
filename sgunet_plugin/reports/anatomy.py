"""Whether a scan reaches the place of an organ that was not found, judged by where the others lie."""

from collections.abc import Mapping
from statistics import median

import numpy as np

from sgunet_plugin.imaging.volume import Grid
from sgunet_plugin.reports.regions import Region

#: Each organ's lowest and highest millimetre from the liver's centre: rightwards, forwards and upwards.
#: They are the medians of the 18 training patients of BTCV's fold 0.
PLACES = {
    "liver": ((-104, 104), (-96, 96), (-89, 89)),
    "right_kidney": ((-4, 58), (-80, -6), (-106, 0)),
    "left_kidney": ((-134, -75), (-77, -6), (-89, 15)),
    "spleen": ((-177, -77), (-91, 20), (-30, 67)),
    "pancreas": ((-126, 13), (-34, 39), (-63, 21)),
    "gallbladder": ((17, 71), (9, 60), (-42, 5)),
    "stomach": ((-130, 16), (-44, 91), (-45, 69)),
    "esophagus": ((-61, -31), (-41, -1), (58, 114)),
    "aorta": ((-70, -24), (-61, 11), (-112, 114)),
    "inferior_vena_cava": ((-38, 1), (-30, 12), (-122, 102)),
    "portal_and_splenic_vein": ((-134, 49), (-39, 56), (-16, 42)),
    "right_adrenal": ((-17, 6), (-58, -18), (-1, 36)),
    "left_adrenal": ((-82, -62), (-48, -9), (-11, 30)),
}
#: These run on through the chest, so finding them says nothing of the height.
TUBES = {"esophagus", "aorta", "inferior_vena_cava"}
#: A place is in view if the organ would show even when it lay this far from it: about two standard deviations.
DOUBT_MM = 45
#: An organ's end that is this close to where the scan cuts it may not be its real end.
CUT_MM = 3


def places_in_view(found: Mapping[str, Region], grid: Grid, upside_down: bool = False) -> set[str]:
    """The organs of `PLACES` that would have shown. With no organ to go by, there are none."""
    places = {name: (x, y, (-z[1], -z[0])) for name, (x, y, z) in PLACES.items()} if upside_down else PLACES
    landmarks = [_origins(places[name], region) for name, region in found.items() if name in PLACES.keys() - TUBES]
    if not landmarks:
        return set()
    origin = []
    for axis in range(3):
        estimates = [estimate for landmark in landmarks for estimate in landmark[axis]]
        origin.append(median([at for at, is_cut in estimates if not is_cut] or [at for at, _ in estimates]))
    to_index, in_view = np.linalg.inv(grid.affine), set()
    for name, place in places.items():
        margins = np.diag(np.maximum(0, DOUBT_MM - np.ptp(place, axis=1) / 2))
        points = origin + np.mean(place, axis=1) + np.concatenate([margins, -margins])
        indices = points @ to_index[:3, :3].T + to_index[:3, 3]
        if ((indices >= -0.5) & (indices <= np.array(grid.shape) - 0.5)).all():
            in_view.add(name)
    return in_view


def _origins(place: tuple[tuple[int, int], ...], region: Region) -> list[list[tuple[float, bool]]]:
    """On each axis, where each end of this organ puts the liver's centre, and whether the scan cuts that end."""
    origins = []
    for axis, usual_ends in enumerate(place):
        own = region.points[..., axis]
        ends = zip((own.min(), own.max()), usual_ends, strict=True)
        origins.append([(end - usual, bool((abs(own[region.on_edge] - end) <= CUT_MM).any())) for end, usual in ends])
    return origins
