"""CHAOS: DICOM slices, with a PNG mask for each."""

from functools import partial
from pathlib import Path

import numpy as np
from natsort import natsort_key
from PIL.PngImagePlugin import PngImageFile

from sgunet_plugin.datasets.importers import published
from sgunet_plugin.datasets.importers.alignment import aligned
from sgunet_plugin.datasets.importers.published import NUMBER, Content, Published, by_patient
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.dicom.sources import Source
from sgunet_plugin.imaging.volume import by

#: Under a patient's folder: the slices and the masks.
FOLDERS = {
    "CT": ("DICOM_anon", "Ground"),
    "T1": ("T1DUAL/DICOM_anon/InPhase", "T1DUAL/Ground"),
    "T2": ("T2SPIR/DICOM_anon", "T2SPIR/Ground"),
}
CT_GREYS = {"liver": (1, 255)}
MR_GREYS = {"liver": (55, 70), "right_kidney": (110, 135), "left_kidney": (175, 200), "spleen": (240, 255)}
NO_LABEL = 255


def find(source: Path, channel: str) -> Published:
    # CT and MR patients are different people under the same numbers.
    part, name, greys = ("CT", "chaos_ct_{:02d}", CT_GREYS) if channel == "CT" else ("MR", "chaos_{:02d}", MR_GREYS)
    files, (slices, ground) = published.list_files(source), FOLDERS[channel]
    pictures = [file for file in files if file.name.suffix.lower() == ".png"]
    scans = by_patient(files, f"/{part}/{NUMBER}/{slices}/")
    masks = by_patient(pictures, f"/{part}/{NUMBER}/{ground}/")
    training = {n: scan for n, scan in scans.items() if n in masks or "Test_Sets" not in scan[0].name.parts}
    left_out = published.check_found(source, training, masks, f"Train_Sets/{part}/N/{slices}", f"{part}/{{}}/{ground}")
    return Published(
        channels=[channel],
        labels=list(greys),
        licence="CC BY-NC-SA 4.0",
        cases={name.format(n): partial(_read, scan, masks.get(n), greys) for n, scan in scans.items()},
        # Whoever has a mask in either sequence is split, so that T1 and T2 agree.
        patients=[name.format(n) for n in by_patient(pictures, f"/{part}/{NUMBER}/(?=(T1DUAL/|T2SPIR/)?Ground/)")],
        test_share=0.2,
        folds=4,
        left_out={name.format(n): reason for n, reason in left_out.items()},
    )


def _read(slices: list[Source], masks: list[Source] | None, greys: dict, notes: list[str]) -> Content:
    scan = published.read_dicom(slices, notes)
    if masks is None:
        return [scan], None
    names = published.slice_names(scan)
    if len(masks) != len(names):
        raise InputError(f"{masks[0].name.parent}: it has {len(masks)} masks for {len(names)} slices; unpack it again")
    table = np.full(256, NO_LABEL, np.uint8)
    for label, (low, high) in enumerate([(0, 0), *greys.values()]):
        table[low : high + 1] = label
    # Masks follow the order of the slices' file names, whichever way those run through the patient.
    masks = sorted(masks, key=lambda mask: natsort_key(mask.name.name))
    masks = [masks[rank] for rank in published.ranks([natsort_key(name) for name in names])]
    labels = np.empty(scan.grid.shape, np.uint8)
    for plane, mask in zip(labels, masks, strict=True):
        picture = _read_png(mask, plane.shape)
        if table.take(picture, out=plane).max() == NO_LABEL:
            raise InputError(f"{mask.name}: grey level {picture[plane == NO_LABEL][0]} is no organ's; unpack it again")
    same_names = [mask.name.stem for mask in masks] == [Path(name).stem for name in names]
    return [scan], labels if same_names else aligned(labels, scan, notes)


def _read_png(mask: Source, shape: tuple[int, ...]) -> np.ndarray:
    try:
        with mask.open() as file:
            picture = PngImageFile(file)
            if picture.size == shape[::-1]:
                picture.verify()  # decoding alone compares no checksum
                file.seek(0)
                return np.asarray(PngImageFile(file).convert("L"))
    except Exception:  # Pillow and zipfile fail in many ways on damaged bytes
        raise InputError(f"{mask.name}: it is truncated, corrupt or not a PNG; unpack it again") from None
    raise InputError(f"{mask.name}: it is {by(picture.size)}, but its slice is {by(shape[::-1])}; unpack it again")
