"""An epoch of random patches, each decided by its number alone, so that runs repeat and resume exactly."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ignite.distributed import get_rank
from ignite.engine import Engine, Events
from monai.data import Dataset
from monai.transforms import Compose


class PatchDataset(Dataset):
    """`length` patches from `data`, but for the shares that come from `background` and `extra` cases, if any."""

    def __init__(
        self,
        data: Sequence[Any],
        transform: Compose,
        length: int,
        seed: int,
        background: Sequence[Any] = (),
        background_share: float = 0.08,
        extra: Sequence[Any] = (),
        extra_share: float = 0.25,
    ) -> None:
        super().__init__(data, transform)
        self.length, self.seed, self.epoch = length, seed, 0
        self.others = [
            (cases, share) for cases, share in ((background, background_share), (extra, extra_share)) if cases
        ]

    def __len__(self) -> int:
        return self.length if self.data else 0

    def _transform(self, index: int) -> Any:
        if index >= len(self):
            raise IndexError(index)
        random = np.random.default_rng([self.seed, self.epoch, get_rank(), index])
        cases = next((cases for cases, share in self.others if random.random() < share), self.data)
        self.transform.set_random_state(int(random.integers(2**32)))
        return self.transform(cases[int(random.integers(len(cases)))])


class EpochSeeder:
    """A handler that derives each epoch's randomness from its number, so that no random state needs saving."""

    def __init__(self, dataset: PatchDataset, seed: int) -> None:
        self.dataset, self.seed = dataset, seed

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._seed)

    def _seed(self, engine: Engine) -> None:
        self.dataset.epoch = engine.state.epoch
        torch.manual_seed(hash((self.seed, engine.state.epoch, get_rank())) % 2**32)
