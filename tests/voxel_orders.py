"""The same volume, stored in each of the 48 voxel orders."""

from dataclasses import replace
from itertools import permutations, product

import numpy as np

from sgunet_plugin.imaging.volume import Grid

ORDERS = list(product(permutations(range(3)), product((1, -1), repeat=3)))


def reordered(volume, order):
    axes, signs = order
    voxels = volume.voxels.transpose(axes)[tuple(slice(None, None, sign) for sign in signs)]
    affine = volume.grid.affine[:, [*axes, 3]] * [*signs, 1]
    affine[:3, 3] -= affine[:3, :3] @ ((np.array(voxels.shape) - 1) * (np.array(signs) < 0))
    return replace(volume, voxels=voxels, grid=Grid(voxels.shape, affine), header=None)
