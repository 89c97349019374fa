"""What is known about a label from its name."""

import colorsys
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sgunet_plugin.errors import InputError


class Organ(NamedTuple):
    """Its colour, and what other tools call it."""

    colour: tuple[int, int, int]
    totalsegmentator: str
    tg263: str


ORGANS = {
    "liver": Organ((221, 130, 101), "liver", "Liver"),
    "right_kidney": Organ((86, 180, 233), "kidney_right", "Kidney_R"),
    "left_kidney": Organ((0, 158, 115), "kidney_left", "Kidney_L"),
    "spleen": Organ((230, 90, 240), "spleen", "Spleen"),
    "pancreas": Organ((240, 228, 66), "pancreas", "Pancreas"),
    "gallbladder": Organ((120, 220, 60), "gallbladder", "Gallbladder"),
    "stomach": Organ((255, 180, 200), "stomach", "Stomach"),
    "esophagus": Organ((150, 255, 200), "esophagus", "Esophagus"),
    "aorta": Organ((235, 40, 40), "aorta", "A_Aorta"),
    "inferior_vena_cava": Organ((50, 100, 255), "inferior_vena_cava", "V_Venacava_I"),
    # TG-263 has no name for the two veins together, but allows any qualifier after a caret.
    "portal_and_splenic_vein": Organ((0, 235, 235), "portal_vein_and_splenic_vein", "V_Portal^Splenic"),
    "right_adrenal": Organ((255, 160, 0), "adrenal_gland_right", "Glnd_Adrenal_R"),
    "left_adrenal": Organ((160, 120, 255), "adrenal_gland_left", "Glnd_Adrenal_L"),
}
_SIDES = {"left": "left", "l": "left", "lt": "left", "right": "right", "r": "right", "rt": "right"}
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
    "adrenal": Code("23451007", "Adrenal gland"),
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
    "portal_and_splenic_vein": Code("110765007", "Portal vein and splenic vein"),
}
_ABNORMALITIES = {
    "tumour": Code("108369006", "Neoplasm"),
    "cancer": Code("108369006", "Neoplasm"),
    "lesion": Code("52988006", "Lesion"),
    "mass": Code("4147007", "Mass"),
    "cyst": Code("367643001", "Cyst"),
}
_SPELLINGS = {"oesophagus": "esophagus", "tumor": "tumour"}
_OTHER_NAMES = {
    "adrenal": ("adrenal_gland", "glnd_adrenal", "suprarenal_gland"),
    "aorta": ("a_aorta",),
    "bladder": ("urinary_bladder",),
    "gallbladder": ("gall_bladder",),
    "inferior_vena_cava": ("ivc", "postcava", "v_venacava_i", "vena_cava_inferior"),
    "portal_and_splenic_vein": ("portal_and_splenic_veins", "portal_vein_and_splenic_vein", "v_portal_splenic"),
    "portal_vein": ("v_portal",),
    "small_intestine": ("bowel_small", "small_bowel"),
}
_SYNONYMS = {other: name for name, others in _OTHER_NAMES.items() for other in others}


def canonical_name(name: str) -> str:
    """One name for all spellings and synonyms: `Adrenal gland (Left)` and `Glnd_Adrenal_L` are `left_adrenal`."""
    words = re.findall(r"[^\W_]+", name.casefold())
    organ = "_".join(_SPELLINGS.get(word, word) for word in words if word not in _SIDES)
    return "_".join(filter(None, [*map(_SIDES.get, words), _SYNONYMS.get(organ, organ)]))


def labels_of(organs: Iterable[str], names: Mapping[int, str]) -> list[int]:
    """The labels that have any of these names, in any spelling."""
    wanted, known = {canonical_name(organ): organ for organ in organs}, set(map(canonical_name, names.values()))
    if missing := [organ for name, organ in wanted.items() if name not in known]:
        raise InputError(f"there is no {missing[0]!r}; choose from {', '.join(names.values()) or 'named labels'}")
    return [label for label, name in names.items() if canonical_name(name) in wanted]


def name_in(scheme: str | None, name: str) -> str:
    """What `totalsegmentator` or `tg263` calls an organ. Any other label keeps its name."""
    return getattr(ORGANS.get(canonical_name(name)), scheme or "", name)


def colour(name: str, value: int) -> tuple[int, int, int]:
    """An organ's own colour, or for other labels a hue far from those of its neighbours in value."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(value * GOLDEN_RATIO % 1, 0.65, 0.95))
    return getattr(ORGANS.get(canonical_name(name)), "colour", (red, green, blue))


def coding(name: str) -> Coding:
    """The codes for a label's name. One that is not known is plain tissue, which claims nothing false."""
    side = _LATERALITIES.get(canonical_name(name).partition("_")[0])
    # In `kidney without tumour` and `liver with cysts`, what follows only qualifies the organ.
    words = canonical_name(_QUALIFIER.split(name.replace("_", " "))[0]).split("_")
    organ = "_".join(word for word in words if word not in _LATERALITIES)
    if organ in _PAIRED_ORGANS:
        return Coding(ANATOMICAL_STRUCTURE, _PAIRED_ORGANS[organ], side)
    if organ in _ORGANS and not side:
        return Coding(ANATOMICAL_STRUCTURE, _ORGANS[organ])
    if words[-1] in _ABNORMALITIES and _NOT_ONLY.isdisjoint(words):
        return Coding(ABNORMAL_STRUCTURE, _ABNORMALITIES[words[-1]])
    return Coding(TISSUE, TISSUE)
