"""What is known about a label from its name."""

import colorsys
import re
from typing import NamedTuple

_COLOURS = {
    "liver": (221, 130, 101),
    "right_kidney": (86, 180, 233),
    "left_kidney": (0, 158, 115),
    "spleen": (230, 90, 240),
    "pancreas": (240, 228, 66),
}
_SIDES = {"left": "left", "l": "left", "right": "right", "r": "right"}
_QUALIFIER = re.compile(r"(?i)\b(?:with|without|w/o|wo|no|minus|less|plus|except|(?:ex|in)cl(?:uding)?)\b")
_NOT_ONLY = {"non", "not", "and"}
GOLDEN_RATIO = 0.618


class Code(NamedTuple):
    """A SNOMED CT concept."""

    value: str
    meaning: str


class Coding(NamedTuple):
    """A label in the terms of DICOM's segmentation properties. Only paired organs have a laterality."""

    category: Code
    kind: Code
    laterality: Code | None = None


ANATOMICAL_STRUCTURE = Code("91723000", "Anatomical Structure")
ABNORMAL_STRUCTURE = Code("49755003", "Morphologically Abnormal Structure")
TISSUE = Code("85756007", "Tissue")
_LATERALITIES = {"left": Code("7771000", "Left"), "right": Code("24028007", "Right")}
_PAIRED_ORGANS = {
    "kidney": Code("64033007", "Kidney"),
    "adrenal_gland": Code("23451007", "Adrenal gland"),
    "lung": Code("39607008", "Lung"),
}
_ORGANS = {
    "liver": Code("10200004", "Liver"),
    "spleen": Code("78961009", "Spleen"),
    "pancreas": Code("15776009", "Pancreas"),
    "gallbladder": Code("28231008", "Gallbladder"),
    "esophagus": Code("32849002", "Esophagus"),
    "stomach": Code("69695003", "Stomach"),
    "duodenum": Code("38848004", "Duodenum"),
    "small_intestine": Code("30315005", "Small intestine"),
    "colon": Code("71854001", "Colon"),
    "bladder": Code("89837001", "Bladder"),
    "prostate": Code("41216001", "Prostate"),
    "uterus": Code("35039007", "Uterus"),
    "heart": Code("80891009", "Heart"),
    "aorta": Code("15825003", "Aorta"),
    "inferior_vena_cava": Code("64131007", "Inferior vena cava"),
    "portal_vein": Code("32764006", "Portal vein"),
}
_ABNORMALITIES = {
    "tumour": Code("108369006", "Neoplasm"),
    "lesion": Code("52988006", "Lesion"),
    "mass": Code("4147007", "Mass"),
    "cyst": Code("367643001", "Cyst"),
}
_SYNONYMS = {
    "adrenal": "adrenal_gland",
    "cancer": "tumour",
    "gall_bladder": "gallbladder",
    "ivc": "inferior_vena_cava",
    "oesophagus": "esophagus",
    "small_bowel": "small_intestine",
    "tumor": "tumour",
    "urinary_bladder": "bladder",
}


def canonical_name(name: str) -> str:
    """One spelling for `Kidney (Right)`, `kidney_right` and `right kidney`: `right_kidney`."""
    words = re.findall(r"[^\W_]+", name.casefold())
    sides = [_SIDES[word] for word in words if word in _SIDES]
    return "_".join(sides + [word for word in words if word not in _SIDES])


def colour(name: str, value: int) -> tuple[int, int, int]:
    """An organ's own colour, or for other labels a hue far from those of its neighbours in value."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(value * GOLDEN_RATIO % 1, 0.65, 0.95))
    return _COLOURS.get(canonical_name(name), (red, green, blue))


def coding(name: str) -> Coding:
    """The codes for a label's name. One that is not known is plain tissue, which claims nothing false."""
    side = _LATERALITIES.get(canonical_name(name).partition("_")[0])
    # In `kidney without tumour` and `liver with cysts`, what follows only qualifies the organ.
    words = canonical_name(_QUALIFIER.split(name.replace("_", " "))[0]).split("_")
    organ = "_".join(word for word in words if word not in _LATERALITIES)
    organ, last_word = (_SYNONYMS.get(term, term) for term in (organ, words[-1]))
    if organ in _PAIRED_ORGANS:
        return Coding(ANATOMICAL_STRUCTURE, _PAIRED_ORGANS[organ], side)
    if organ in _ORGANS and not side:
        return Coding(ANATOMICAL_STRUCTURE, _ORGANS[organ])
    if last_word in _ABNORMALITIES and _NOT_ONLY.isdisjoint(words):
        return Coding(ABNORMAL_STRUCTURE, _ABNORMALITIES[last_word])
    return Coding(TISSUE, TISSUE)
