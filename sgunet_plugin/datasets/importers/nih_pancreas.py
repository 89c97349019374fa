"""NIH Pancreas-CT: DICOM from TCIA, and a separate download of NIfTI masks."""

from functools import partial
from pathlib import Path

import numpy as np

from sgunet_plugin.datasets.importers import published
from sgunet_plugin.datasets.importers.alignment import aligned
from sgunet_plugin.datasets.importers.niftis import read_labels
from sgunet_plugin.datasets.importers.published import NUMBER, Content, Published, by_patient
from sgunet_plugin.imaging.dicom.sources import Source

WITHDRAWN = (25, 70)


def find(source: Path) -> Published:
    files = published.list_files(source)
    scans = by_patient(files, f"/PANCREAS_{NUMBER}/")
    masks = by_patient((file for file in files if not file.member), rf"/label{NUMBER}\.nii(\.gz)?\Z")
    withdrawn = {n: "left out, as TCIA withdrew it for repeating case 2" for n in WITHDRAWN if scans.pop(n, None)}
    left_out = published.check_found(source, scans, masks, "PANCREAS_NNNN folder", "label{:04d}.nii.gz")
    cases = {f"nih_{n:04d}": partial(_read, scan, masks[n][0].path) for n, scan in scans.items()}
    return Published(
        channels=["CT"],
        labels=["pancreas"],
        licence="CC BY 3.0",
        cases=cases,
        patients=list(cases),
        test_share=0.2,
        folds=4,
        left_out={f"nih_{n:04d}": reason for n, reason in (left_out | withdrawn).items()},
    )


def _read(slices: list[Source], mask: Path, notes: list[str]) -> Content:
    scan = published.read_dicom(slices, notes)
    labels, _ = read_labels(mask, scan, 1)
    # The mask's header is not the scan's. Its slices go by instance number, which the file names need not follow.
    order = published.ranks([image.number for image in scan.header.slices])
    return [scan], aligned(np.take(labels, order, axis=0), scan, notes)
