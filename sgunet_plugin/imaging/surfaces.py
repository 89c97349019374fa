"""A structure's surface: closed, smooth, and around as many millilitres as its voxels."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from scipy import sparse
from skimage.measure import marching_cubes

from sgunet_plugin.imaging.geometry import slice_voxel_ml
from sgunet_plugin.imaging.layers import Structure
from sgunet_plugin.imaging.volume import LPS_TO_RAS, Grid

#: Just under a half, so that no cube is ambiguous, and a thin vessel's voxels join at their edges.
LEVEL = 0.49
#: Taubin's smoothing: a step towards the neighbours, then a larger one back, which keeps a body from shrinking.
TAUBIN_STEPS = (0.6, -0.62) * 30
#: Less than half a voxel, so that the two sides of a thin part never meet.
MAX_SHIFT = 0.4
VOLUME_ROUNDS = 8
#: 3D Slicer takes the coordinate system from these words.
STL_HEADER = b"SGU-Net surface in mm, for research only. SPACE=LPS".ljust(80)
STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attributes", "<u2")])


def surface(structure: Structure, grid: Grid) -> np.ndarray:
    """Triangles in LPS millimetres, anticlockwise from outside. Smoothing is in voxels, so thick slices get more."""
    _, box, inside = structure
    traced, faces, *_ = marching_cubes(np.pad(inside, 1), LEVEL, gradient_direction="ascent")
    traced = traced.astype(float) + [side.start - 1 for side in box]
    starts, ends = faces.ravel(), np.roll(faces, 1, axis=1).ravel()
    mean_of_neighbours = sparse.csr_array((1 / np.bincount(starts)[starts], (starts, ends)))
    vertices = traced
    for step in TAUBIN_STEPS:
        vertices = vertices + step * (mean_of_neighbours @ vertices - vertices)
        vertices = vertices.clip(traced - MAX_SHIFT, traced + MAX_SHIFT)
    # A vertex's normal is a sixth of this sum, and as long as the volume that moving it one voxel would add.
    normals = sparse.csr_array((np.ones(faces.size), (starts, np.arange(faces.size) // 3))) @ _normals(vertices[faces])
    lengths = np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-12)
    wanted_ml = slice_voxel_ml(grid)[box[0]] @ np.count_nonzero(inside, axis=(1, 2))
    offset, rate, last = 0.0, lengths.sum() / 6 * grid.voxel_ml, None
    for _ in range(VOLUME_ROUNDS):
        triangles = _in_patient(vertices + offset * normals / lengths, grid)[faces]
        volume_ml = float(np.sum(_normals(triangles) * triangles[:, 0])) / 6000
        if abs(abs(volume_ml) / wanted_ml - 1) < 1e-4:
            break
        rate = (abs(volume_ml) - last[1]) / (offset - last[0]) if last else rate
        last = offset, abs(volume_ml)
        offset += float(np.clip((wanted_ml - abs(volume_ml)) / rate, -MAX_SHIFT, MAX_SHIFT))
    return triangles if volume_ml > 0 else triangles[:, ::-1]


def _in_patient(vertices: np.ndarray, grid: Grid) -> np.ndarray:
    positions = np.pad(grid.positions(0), 2, "reflect", reflect_type="odd")
    depths = np.interp(vertices[:, 0] + 2, np.arange(len(positions)), positions)
    return apply_affine(LPS_TO_RAS @ grid.affine, np.column_stack([depths, vertices[:, 1:]]))


def _normals(triangles: np.ndarray) -> np.ndarray:
    """Each twice as long as its triangle's area."""
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])


def write_stl(surfaces: Iterable[np.ndarray], path: Path) -> None:
    triangles = np.concatenate(list(surfaces))
    records, normals = np.zeros(len(triangles), STL_TRIANGLE), _normals(triangles)
    records["corners"], records["normal"] = triangles, normals / np.linalg.norm(normals, axis=1)[:, None].clip(1e-12)
    path.write_bytes(STL_HEADER + len(records).to_bytes(4, "little") + records.tobytes())
