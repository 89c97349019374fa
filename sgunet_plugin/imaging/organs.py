"""What is known about a label from its name."""

import colorsys
import re

_COLOURS = {
    "liver": (221, 130, 101),
    "right_kidney": (86, 180, 233),
    "left_kidney": (0, 158, 115),
    "spleen": (157, 108, 162),
    "pancreas": (240, 228, 66),
}
_SIDES = {"left": "left", "l": "left", "right": "right", "r": "right"}
GOLDEN_RATIO = 0.618


def canonical_name(name: str) -> str:
    """One spelling for `Kidney (Right)`, `kidney_right` and `right kidney`: `right_kidney`."""
    words = re.findall(r"[^\W_]+", name.casefold())
    sides = [_SIDES[word] for word in words if word in _SIDES]
    return "_".join(sides + [word for word in words if word not in _SIDES])


def colour(name: str, value: int) -> tuple[int, int, int]:
    """An organ's own colour, or for other labels a hue far from those of its neighbours in value."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(value * GOLDEN_RATIO % 1, 0.65, 0.95))
    return _COLOURS.get(canonical_name(name), (red, green, blue))
