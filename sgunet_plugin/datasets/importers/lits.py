"""LiTS: `volume-N.nii` and `segmentation-N.nii`, in any folders."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from sgunet_plugin.datasets.importers import ircadb, published
from sgunet_plugin.datasets.importers.alignment import aligned
from sgunet_plugin.datasets.importers.niftis import read_labels
from sgunet_plugin.datasets.importers.published import NUMBER, Content, Published, by_patient
from sgunet_plugin.imaging.io import read_volume
from sgunet_plugin.imaging.volume import Volume

#: These are 3Dircadb's patients 1 to 20, under headers that swap left and right.
FROM_IRCADB = range(28, 48)


def find(source: Path) -> Published:
    files = [file for file in published.list_files(source) if not file.member]
    scans, masks, tests = (
        {n: file.path for n, (file,) in by_patient(files, rf"/{kind}-{NUMBER}\.nii(\.gz)?\Z").items()}
        for kind in ("volume", "segmentation", "test-volume")
    )
    left_out = published.check_found(source, scans, masks, "volume-N.nii", "segmentation-{}.nii")
    cases = {f"lits_{n:03d}": partial(_read, scan, masks[n], n in FROM_IRCADB) for n, scan in scans.items()}
    return Published(
        channels=["CT"],
        labels=["liver", "tumour"],
        licence="CC BY-NC-ND 4.0",
        cases=cases | {f"lits_test_{n:03d}": partial(_read, scan, None, False) for n, scan in tests.items()},
        patients=list(cases),
        test_share=30 / 131,
        folds=10,
        # Otherwise a model trained here and fine-tuned on 3Dircadb would have seen its test patients.
        held_out_first=[f"lits_{FROM_IRCADB[n - 1]:03d}" for n in ircadb.HELD_OUT],
        left_out={f"lits_{n:03d}": reason for n, reason in left_out.items()},
    )


def _read(image: Path, mask: Path | None, may_be_mirrored: bool, notes: list[str]) -> Content:
    scan = read_volume(image)
    if mask is None:
        return [scan], None
    labels, on_grid = read_labels(mask, scan, 2)
    if not on_grid:
        notes.append("gave the mask its scan's geometry, as the two headers differ")
        labels = aligned(labels, scan, notes)
    if may_be_mirrored and _lies_left(labels, scan):
        notes.append("mirrored the scan and its mask, as the header put the liver on the left")
        return [replace(scan, voxels=scan.voxels[:, :, ::-1])], labels[:, :, ::-1]
    return [scan], labels


def _lies_left(labels: np.ndarray, scan: Volume) -> bool:
    counts = sum(np.count_nonzero(plane, axis=0) for plane in labels)
    from_middle = np.arange(labels.shape[2]) - (labels.shape[2] - 1) / 2
    return bool(np.dot(counts, from_middle) * scan.grid.affine[0, 2] < 0)
