"""Cutting rotated, scaled, tilted and warped patches from cached cases.

The host only chooses where a patch lies and copies the block around it. The device does the sampling.
"""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor

from sgunet_plugin.inference.spec import Record
from sgunet_plugin.training.augmentation.change import Share
from sgunet_plugin.training.case_cache import CachedCase

#: The share of a patch that may hang over the scan's edge, so that the network sees padding as tiles have it.
OVERHANG = 0.15
#: A patch's shape is given at this many points along its rows and columns, and is linear between them.
KNOTS = 6
#: The sizes of a small child's body and of an adolescent's, as shares of an adult's.
CHILD_SIZES = (0.42, 0.9)
STRIP_MM = (42, 140)

Amount = Annotated[float, Meta(ge=0)]


class Block(NamedTuple):
    """Part of a case, with the patch's slices first, and where in it the patch's voxels lie."""

    image: Tensor
    label: Tensor
    #: (column, row) from -1 to 1 at each knot, and then their change with each unit of `offsets`.
    knots: np.ndarray
    offsets: np.ndarray
    #: Whether each axis was reversed, and the logarithm of the body's size.
    pose: np.ndarray


class Cutting(Record, frozen=True):
    """How patches lie. Each of these is a share of them:

    `foreground` is aimed at a label. `slab` has only a few of the case's slices, and `strip` only a few of its rows,
    each padded as a thin scan is. `beyond` stretches the slices above or below every label, as if the scan went on.
    `reversed` is mirrored along random axes, and `children` shrunk. Those two are only for a first pass, which learns
    to tell; they would teach any other network left as right.
    """

    foreground: Share = 0.65
    degrees: Amount = 10
    scale: Amount = 0.2
    tilt_degrees: Amount = 5
    warp: Amount = 0.02
    slab: Share = 0.0
    strip: Share = 0.0
    beyond: Share = 0.0
    reversed: Share = 0.0
    children: Share = 0.0

    def block(
        self, case: CachedCase, size: Sequence[int], spacing: Sequence[float], random: np.random.Generator
    ) -> Block:
        shape = np.array(case.label.shape[1:])
        scales = np.exp(self.scale * (random.uniform(-0.8, 0.8) + random.uniform(-0.4, 0.4, 3)))
        if random.random() < self.children:
            scales /= random.uniform(*CHILD_SIZES)
        signs = random.choice([-1, 1], 3) if random.random() < self.reversed else np.ones(3)
        centre = self._centre(shape, scales * size, case.landmarks, random)
        offsets = (np.arange(size[0]) - (size[0] - 1) / 2) * scales[0] * signs[0]
        slices, offsets = self._slices(centre[0], offsets, shape[0], case.landmarks, random)
        plane, per_slice = self._knots(size, np.array(spacing), (scales * signs)[:0:-1], random)
        plane += centre[:0:-1]
        reached = np.concatenate([plane + offset * per_slice for offset in (offsets.min(), offsets.max())])
        low = np.clip(np.floor(reached.min((0, 1))).astype(int), 0, shape[:0:-1] - 1)
        high = np.clip(np.ceil(reached.max((0, 1))).astype(int) + 1, low + 1, shape[:0:-1])
        rows = np.arange(low[1], high[1])
        if random.random() < self.strip:
            half = random.uniform(*STRIP_MM) / 2 / spacing[1]
            rows = rows.clip(round(centre[1] - half), round(centre[1] + half)).clip(0, shape[1] - 1)
        image, label = (
            torch.from_numpy(np.asarray(array[..., low[0] : high[0]][:, slices[:, None], rows])).transpose(0, 1)
            for array in (case.image, case.label)
        )
        knots = np.concatenate([(2 * (plane - low) + 1) / (high - low) - 1, 2 * per_slice / (high - low)], axis=2)
        return Block(image, label, knots, offsets, np.append(signs < 0, -np.log(scales).mean()))

    def _centre(
        self, shape: np.ndarray, size: np.ndarray, landmarks: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        centre = random.uniform(0, shape) - 0.5
        if len(landmarks) and random.random() < self.foreground:
            centre = random.choice(landmarks) + random.uniform(-0.35, 0.35, 3) * size
            # Toward the labels' middle, where a patch holds more of them and less air.
            centre[1:] += random.uniform(0, 0.45) * (landmarks[:, 1:].mean(axis=0) - centre[1:])
        slack = np.maximum(shape - size, 0) / 2 + random.uniform(0, OVERHANG, 3) * size
        return np.clip(centre, (shape - 1) / 2 - slack, (shape - 1) / 2 + slack)

    def _slices(
        self, centre: float, offsets: np.ndarray, count: int, landmarks: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Whole slices, not blends of two, so that image and label stay true to each other; and their offsets."""
        choice = random.random()
        if choice < self.beyond and len(landmarks):
            first, last = (
                (landmarks[:, 0].max() + 2, count) if random.random() < 0.7 else (0, landmarks[:, 0].min() - 2)
            )
            there_and_back = np.abs((offsets / max(1, last - first) * random.uniform(0.5, 1)) % 2 - 1)
            return (first + there_and_back * (last - first)).astype(int).clip(0, count - 1), offsets
        if choice > 1 - self.slab:
            half = random.uniform(0.04, 0.42) * len(offsets)
            offsets = offsets.clip(-half, half)
        slices = np.rint(centre + offsets).astype(int).clip(0, count - 1)
        return slices, slices - centre

    def _knots(
        self, size: Sequence[int], spacing: np.ndarray, scales: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each knot's (column, row) from the centre, and how far it moves from one slice to the next."""
        angle = math.radians(self.degrees) * random.standard_normal()
        rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        pixel = spacing[:0:-1]
        sides = (np.linspace(-0.5, 0.5, KNOTS) * (side - 1) for side in size[:0:-1])
        plane = np.stack(np.meshgrid(*sides), axis=2) @ (rotation * pixel * scales / pixel[:, None]).T
        warp, twist = self.warp * min(size[1:]) * random.standard_normal((2, KNOTS, KNOTS, 2))
        slope = np.tan(np.radians(self.tilt_degrees) * random.standard_normal(2)) * spacing[0] / pixel
        # The warp changes from slice to slice, so that organs change their shape along the body too.
        return plane + warp, slope + twist * (2 / max(size[0], 8))


def sample(blocks: Sequence[Block], size: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """The blocks' patches, as a batch of images and one of label maps."""
    knots, offsets = (
        torch.from_numpy(np.stack(arrays, dtype=np.float32)).to(device, non_blocking=True)
        for arrays in ([block.knots for block in blocks], [block.offsets for block in blocks])
    )
    fine = F.interpolate(knots.movedim(3, 1), list(size[1:]), mode="bilinear", align_corners=True).movedim(1, 3)
    plane, per_slice = (part[:, None].contiguous() for part in fine.chunk(2, dim=3))
    grids = torch.addcmul(plane, offsets[:, :, None, None, None], per_slice)

    def cut(arrays: list[Tensor], mode: str) -> Tensor:
        moved = (array.to(device, non_blocking=True).float() for array in arrays)
        patches = [
            F.grid_sample(array, grid, mode, align_corners=False) for array, grid in zip(moved, grids, strict=True)
        ]
        return torch.stack([patch.transpose(0, 1) for patch in patches])

    return cut([block.image for block in blocks], "bilinear"), cut([block.label for block in blocks], "nearest").byte()
