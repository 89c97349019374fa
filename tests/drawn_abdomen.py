"""An abdomen that is drawn closely enough to anatomy for the shipped models to recognise its organs."""

from functools import cache

import numpy as np
from scipy.ndimage import gaussian_filter

from sgunet_plugin.datasets.phantoms import phantom_grid
from sgunet_plugin.imaging.volume import Volume

GRID = phantom_grid((86, 128, 168), (3, 2.2, 2.2))
#: Portal-venous Hounsfield units, and the signal of a fat-suppressed T2.
LEVELS = {
    "air": (-1000, 5),
    "fat": (-100, 110),
    "muscle": (50, 130),
    "bowel": (65, 330),
    "bone": (320, 120),
    "canal": (20, 800),
    "lung": (-820, 15),
    "heart": (150, 60),
    "fluid": (12, 750),
    1: (112, 230),
    2: (180, 600),
    3: (180, 600),
    4: (125, 520),
    5: (100, 290),
    6: (12, 900),
    7: (75, 300),
    8: (50, 200),
    9: (175, 30),
    10: (135, 40),
    11: (175, 60),
    12: (75, 330),
    13: (75, 330),
}


@cache
def drawn_abdomen(modality="CT"):
    """A scan, and its mask with `ct`'s labels. Places are in RAS millimetres."""
    index = np.indices(GRID.shape, np.float32)
    x, y, z = ras = np.einsum("ij,j...->i...", GRID.affine[:3, :3].astype("f"), index)
    ras += GRID.affine[:3, 3, None, None, None]
    values, labels = np.full(GRID.shape, LEVELS["air"][modality == "MR"], "f"), np.zeros(GRID.shape, np.uint8)

    def ball(centre, radii):
        return sum(((axis - c) / r) ** 2 for axis, c, r in zip(ras, centre, radii, strict=True)) <= 1

    def tube(radius, *points):
        inside = np.zeros(GRID.shape, bool)
        for start, end in zip(np.float32(points), np.float32(points[1:]), strict=False):
            offset, step = np.moveaxis(ras, 0, -1) - start, end - start
            along = (offset @ step / (step @ step)).clip(0, 1)[..., None]
            inside |= np.square(offset - along * step).sum(-1) <= radius**2
        return inside

    def paint(what, where):
        values[where], labels[where] = LEVELS[what][modality == "MR"], what if isinstance(what, int) else 0

    def trunk(inset):
        return np.abs(x / (168 - inset)) ** 2.5 + np.abs(y / (122 - inset)) ** 2.5 <= 1

    cavity = trunk(27)
    under_diaphragm = ball((62, 0, 15), (105, 125, 88)) | ball((-62, 0, 10), (105, 125, 80)) | (z < 25)
    for what, where in ("fat", trunk(0)), ("muscle", trunk(15)), ("fat", cavity), ("lung", cavity & ~under_diaphragm):
        paint(what, where)
    paint("bone", trunk(19) & ~trunk(26) & ((z - 0.45 * y) % 34 < 11) & (z - 0.45 * y > -25) & (y < 60))
    paint("heart", ball((-18, 35, 122), (62, 48, 42)) & ~under_diaphragm)
    paint("fat", ball((-2, -25, 0), (30, 42, 900)))
    for side in (1, -1):
        paint("muscle", ball((32 * side, -86, 0), (32, 22, 900)) | ball((33 * side, -42, -130), (16, 19, 95)))
    liver = ball((74, 4, 32), (72, 92, 72)) | ball((8, 55, 48), (68, 34, 36)) | ball((106, 5, -15), (36, 58, 62))
    liver &= (
        ~ball((62, -46, -42), (42, 42, 66)) & ~ball((2, -32, 0), (40, 44, 900)) & ~ball((30, 12, -22), (42, 36, 40))
    )
    paint(1, liver & cavity & under_diaphragm & ~ball((42, -34, -4), (20, 26, 36)))
    paint(4, ball((-98, -42, 30), (42, 56, 52)) & ~ball((-62, -12, 15), (44, 46, 70)) & cavity & under_diaphragm)
    for label, side, height in (2, 1, -48), (3, -1, -36):
        paint(label, ball((67 * side, -47, height), (27, 27, 53)))
        paint("fat", ball((54 * side, -36, height), (14, 13, 22)))
    stomach = (-52, 2, 58), (-62, 38, 30), (-30, 66, -8), (8, 62, -18)
    paint(7, tube(27, *stomach[:2]) | tube(19, *stomach[1:]))
    values[tube(21, *stomach[:2]) | tube(12, *stomach[1:])] = LEVELS["fluid"][modality == "MR"]
    paint(6, tube(13, (58, 40, -5), (70, 62, -28)))
    paint(5, tube(10, (-78, -18, 8), (-48, 8, -4), (-15, 34, -12), (10, 34, -20)) | ball((22, 24, -38), (16, 15, 25)))
    paint(11, tube(6, (62, 10, 28), (34, 14, 8), (8, 20, -18)) | tube(4, (8, 20, -16), (-16, 20, -10), (-66, -22, 6)))
    paint(8, tube(8, (-2, -8, 135), (-8, -4, 90), (-28, 0, 66)))
    paint(9, tube(11, (-20, -34, 135), (-8, -16, 20), (-9, -8, -135)))
    paint(10, tube(11, (26, 2, 105), (27, -8, 30), (22, -8, -135)))
    paint(12, ball((38, -33, 16), (3.5, 15, 14)))
    paint(13, ball((-32, -19, 8), (4.5, 13, 13)) | tube(3.5, (-32, -14, 10), (-44, -26, 12)))
    for points in ((-112, 10, -10), (-118, -8, -135)), ((102, 25, -95), (20, 75, -85), (-95, 55, -45)):
        paint("bowel", tube(14, *points))
    paint("bowel", tube(9, (46, 30, -22), (46, 12, -70), (-25, 15, -75), (-60, 30, -60), (-55, 35, -115)))
    paint("bone", ball((0, -42, 0), (21, 17, 900)) | ball((0, -70, 0), (15, 18, 900)))
    paint("canal", ball((0, -67, 0), (8, 8, 900)))
    noisy = gaussian_filter(values, 0.55) + np.random.default_rng(0).normal(0, 10, GRID.shape)
    noisy = np.abs(noisy) if modality == "MR" else noisy
    return Volume(noisy.round().astype(np.int16), GRID), Volume(labels, GRID)
