"""LiTS: `volume-N.nii` and `segmentation-N.nii`, in any folders."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from sgunet_plugin.datasets.importers import ircadb, published
from sgunet_plugin.datasets.importers.alignment import aligned
from sgunet_plugin.datasets.importers.niftis import read_labels
from sgunet_plugin.datasets.importers.published import NUMBER, Content, Published, by_patient
from sgunet_plugin.datasets.patients import FROM_IRCADB
from sgunet_plugin.imaging.io import read_volume
from sgunet_plugin.imaging.volume import Grid, Volume

#: The slices, pixel size and slice gap of 3Dircadb's patients, whose headers in LiTS claim 1 mm for both.
IRCADB_GRIDS = (
    *((129, 0.570, 1.6), (172, 0.782, 1.6), (200, 0.625, 1.25), (91, 0.742, 2.0), (139, 0.782, 1.6)),
    *((135, 0.782, 1.6), (151, 0.782, 1.6), (124, 0.561, 1.6), (111, 0.873, 2.0), (122, 0.736, 1.6)),
    *((132, 0.720, 1.6), (260, 0.680, 1.0), (122, 0.671, 1.6), (113, 0.720, 1.6), (125, 0.782, 1.6)),
    *((155, 0.698, 1.6), (119, 0.743, 1.6), (74, 0.742, 2.5), (124, 0.703, 4.0), (225, 0.809, 2.0)),
)
#: Each of these is one person's scans.
REPEATED = ((7, 8, 9, 10), (14, 15))


def find(source: Path) -> Published:
    files = [file for file in published.list_files(source) if not file.member]
    scans, masks, tests = (
        {n: file.path for n, (file,) in by_patient(files, rf"/{kind}-{NUMBER}\.nii(\.gz)?\Z").items()}
        for kind in ("volume", "segmentation", "test-volume")
    )
    left_out = published.check_found(source, scans, masks, "volume-N.nii", "segmentation-{}.nii")
    cases = {f"lits_{n:03d}": partial(_read, scan, masks[n], n) for n, scan in scans.items()}
    return Published(
        channels=["CT"],
        labels=["liver", "tumour"],
        licence="CC BY-NC-ND 4.0",
        cases=cases | {f"lits_test_{n:03d}": partial(_read, scan, None, n) for n, scan in tests.items()},
        patients=list(cases),
        test_share=30 / 131,
        folds=10,
        # Otherwise a model trained here and fine-tuned on 3Dircadb would have seen its test patients.
        held_out_first=[f"lits_{FROM_IRCADB[n - 1]:03d}" for n in ircadb.HELD_OUT],
        left_out={f"lits_{n:03d}": reason for n, reason in left_out.items()},
        same_patient=repeated_patients({n: f"lits_{n:03d}" for n in scans}),
    )


def repeated_patients(names: Mapping[int, str]) -> dict[str, str]:
    groups = ([names[n] for n in group if n in names] for group in REPEATED)
    return {name: group[0] for group in groups for name in group[1:]}


def _read(image: Path, mask: Path | None, number: int, notes: list[str]) -> Content:
    scan = read_volume(image)
    if mask is None:
        return [scan], None
    labels, on_grid = read_labels(mask, scan, 2)
    if not on_grid:
        notes.append("gave the mask its scan's geometry, as the two headers differ")
        labels = aligned(labels, scan, notes)
    return restored(number, scan, labels, notes)


def restored(number: int, scan: Volume, labels: np.ndarray, notes: list[str]) -> Content:
    """Undo what LiTS did to 3Dircadb's headers, unless this copy has been corrected or resampled."""
    if number not in FROM_IRCADB:
        return [scan], labels
    slices, pixel, gap = IRCADB_GRIDS[FROM_IRCADB.index(number)]
    if scan.grid.shape[0] == slices and np.allclose(scan.grid.spacing, 1, atol=1e-3):
        notes.append("replaced the placeholder spacing of 1 mm with 3Dircadb's own")
        scan = replace(scan, grid=Grid(scan.grid.shape, scan.grid.affine * [gap, pixel, pixel, 1]), header=None)
    if _lies_left(labels, scan):
        notes.append("mirrored the scan and its mask, as the header put the liver on the left")
        return [replace(scan, voxels=scan.voxels[:, :, ::-1])], labels[:, :, ::-1]
    return [scan], labels


def _lies_left(labels: np.ndarray, scan: Volume) -> bool:
    counts = sum(np.count_nonzero(plane, axis=0) for plane in labels)
    from_middle = np.arange(labels.shape[2]) - (labels.shape[2] - 1) / 2
    return bool(np.dot(counts, from_middle) * scan.grid.affine[0, 2] < 0)
