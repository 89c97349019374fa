"""An epoch of random batches, each decided by its number alone, so that runs repeat and resume exactly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from ignite.distributed import get_rank
from torch import Tensor

from sgunet_plugin.datasets.selection import Source
from sgunet_plugin.training.augmentation import AnyChange
from sgunet_plugin.training.augmentation.change import Patches
from sgunet_plugin.training.augmentation.cutting import Block, Cutting, sample
from sgunet_plugin.training.case_cache import CaseCache
from sgunet_plugin.training.planning import Plan


class Draw(NamedTuple):
    """What the host prepares of a batch. A loader's workers make these."""

    blocks: list[Block]
    known: np.ndarray
    extra: np.ndarray
    seed: int


class Batch(NamedTuple):
    """`known` says, for each patch and each output after the background, whether its label map shows that organ."""

    image: Tensor
    label: Tensor
    known: np.ndarray
    pose: np.ndarray


@dataclass
class Batches(torch.utils.data.Dataset):
    sources: Sequence[Source]
    cache: CaseCache
    plan: Plan
    cutting: Cutting
    changes: Sequence[AnyChange]
    batch_size: int
    steps: int
    seed: Sequence[int]
    epoch: int = 0

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> Draw:
        if step >= self.steps:
            raise IndexError(step)
        random = np.random.default_rng([*self.seed, self.epoch, get_rank(), step])
        sources = [source for source in self.sources if self.cache.can_label(source.cases[0])]
        ends = np.cumsum([source.share for source in sources])
        # Evenly spaced draws give every batch nearly the same mix, and so steadier normalisation.
        draws = (random.random() + np.arange(self.batch_size)) / self.batch_size * ends[-1]
        chosen = [sources[index].cases for index in np.searchsorted(ends, draws)]
        cases = [cases[random.integers(len(cases))] for cases in chosen]
        loaded = [self.cache.load(case) for case in cases]
        return Draw(
            blocks=[self.cutting.block(case, self.plan.patch_size, self.plan.spec.spacing, random) for case in loaded],
            known=np.stack([case.known for case in loaded]),
            extra=np.array([case.extra for case in cases]),
            seed=int(random.integers(2**63)),
        )

    def augmented(self, draw: Draw, device: torch.device) -> Batch:
        image, label = sample(draw.blocks, self.plan.patch_size, device)
        host, generator = np.random.default_rng(draw.seed), torch.Generator(device).manual_seed(draw.seed)
        eligible = {"all": np.ones_like(draw.extra), "own": ~draw.extra, "extra": draw.extra}
        for change in self.changes:
            if (chosen := (host.random(len(image)) < change.prob) & eligible[change.cases]).any():
                rows = torch.from_numpy(np.flatnonzero(chosen)).to(device, non_blocking=True)
                change.apply(patches := Patches(image[rows], label[rows], self.plan.spec, host, generator))
                image[rows], label[rows] = patches.image, patches.label
        return Batch(image, label, draw.known, np.stack([block.pose for block in draw.blocks]))
