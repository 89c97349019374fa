"""What every change to a batch shares: its settings, its random numbers and a few filters."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Literal, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.imaging.resampling import linear_weights
from sgunet_plugin.inference.spec import ModelSpec, Record

Share = Annotated[float, Meta(ge=0, le=1)]
Value = TypeVar("Value", float, Tensor)


@dataclass
class Patches:
    """Some patches of a batch, as (patches, channels, depth, height, width) in 0–1, and randomness for them.

    `host` decides what they all share. The methods give each patch its own numbers, on the device, without waiting.
    """

    image: Tensor
    label: Tensor
    spec: ModelSpec
    host: np.random.Generator
    generator: torch.Generator

    def uniform(self, low: float = 0, high: float = 1, count: int = 1) -> Tensor:
        return self._each(count).uniform_(low, high, generator=self.generator)

    def normal(self, deviation: float = 1, count: int = 1) -> Tensor:
        return self._each(count).normal_(0, deviation, generator=self.generator)

    def chance(self, prob: float) -> Tensor:
        return (self.uniform() < prob).float()

    def noise(self) -> Tensor:
        return torch.empty_like(self.image).normal_(generator=self.generator)

    def field(self, cells: Sequence[int]) -> Tensor:
        """Standard normal values at `cells` points along each axis, interpolated to the patch."""
        coarse = self.image.new_empty(len(self.image), 1, *cells).normal_(generator=self.generator)
        sides = zip(cells, self.image.shape[2:], strict=True)
        return along_axes(coarse, [_stretching(count, side, coarse.device) for count, side in sides])

    def blobs(self, smallest_mm: float, largest_mm: float) -> Tensor:
        """A field whose features have a size in this range."""
        extent = np.multiply(self.image.shape[2:], self.spec.spacing)
        return self.field((np.ceil(extent / self.host.uniform(smallest_mm, largest_mm)).astype(int) + 1).tolist())

    def by_label(self, table: Tensor) -> Tensor:
        """Each voxel's entry in its patch's row of `table`, which has a column for every possible label."""
        return table.flatten(1).gather(1, self.label.flatten(1).long()).view(self.label.shape)

    def organs(self, names: Sequence[str]) -> Tensor:
        return torch.stack([self.label == output_of(name, self.spec) for name in names]).any(0)

    def level(self, hounsfield: Value) -> Value:
        low, high = self.spec.channels[0].window
        return (hounsfield - low) / (high - low)

    def _each(self, count: int) -> Tensor:
        return self.image.new_empty(len(self.image), count, 1, 1, 1)


def _snake_case(name: str) -> str:
    return re.sub("(?<!^)(?=[A-Z])", "_", name).lower()


class Change(Record, frozen=True, kw_only=True, tag_field="kind", tag=_snake_case):
    """Applied to a share `prob` of the patches: of all, or only of those from the `own` or the `extra` datasets."""

    prob: Share
    cases: Literal["all", "own", "extra"] = "all"

    def apply(self, patches: Patches) -> None:
        """Set the patches' new `image`, and `label` if that changes too."""
        raise NotImplementedError

    def named_organs(self) -> Iterator[str]:
        """Every text among a change's own settings is an organ's name."""
        return _texts([getattr(self, name) for name in self.__struct_fields__ if name != "cases"])


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        yield from (text for item in value for text in _texts(item))


def output_of(name: str, spec: ModelSpec) -> int:
    names = [canonical_name(label.name) for label in spec.labels]
    if canonical_name(name) not in names:
        raise InputError(f"an augmentation names {name!r}, which is not a label; use {', '.join(spec.names.values())}")
    return 1 + names.index(canonical_name(name))


def along_axes(volumes: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Apply one (new length, old length) matrix to each of the last three axes."""
    slices, rows, columns = weights
    volumes = (slices @ volumes.flatten(3)).unflatten(3, volumes.shape[3:])
    return rows @ (volumes @ columns.mT) if rows.ndim == 2 else rows[:, None] @ (volumes @ columns[:, None].mT)


@lru_cache(512)
def _stretching(count: int, side: int, device: torch.device) -> Tensor:
    return torch.from_numpy(linear_weights(np.linspace(0, count - 1, side), count)).to(device)


def blur_in_plane(image: Tensor) -> Tensor:
    padded = F.pad(image.flatten(0, 1), (1, 1, 1, 1), "replicate").unflatten(0, image.shape[:2])
    rows = (padded[..., :-2, :] + padded[..., 2:, :]).add_(padded[..., 1:-1, :], alpha=2)
    return (rows[..., :-2] + rows[..., 2:]).add_(rows[..., 1:-1], alpha=2).div_(16)


def outside(mask: Tensor) -> Tensor:
    """1 away from `mask`, falling to 0 at its edge."""
    return 1 - blur_in_plane(mask.float()).mul_(3).clamp_(max=1)


def total(values: Tensor) -> Tensor:
    """Each patch's sum."""
    return values.sum((1, 2, 3, 4), keepdim=True)


def mean_in(region: Tensor, values: Tensor) -> Tensor:
    return total(values * region) / total(region).clamp(min=1)


def positions(patches: Patches, axis: int) -> Tensor:
    """Each voxel's distance in mm from the patch's corner, along one axis."""
    side = patches.image.shape[2 + axis]
    return torch.arange(side, device=patches.image.device).view(-1, *[1] * (2 - axis)) * patches.spec.spacing[axis]
