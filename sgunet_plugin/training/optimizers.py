"""The `fast` preset's optimiser."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sgunet_plugin.training.machine import has_bfloat16

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 5
#: Scales an orthogonal update to the size of a typical Adam one, so that both share a learning rate.
ADAM_UPDATE_RMS = 0.2
SMALLEST_MATRIX_SIDE = 16


class Muon(torch.optim.AdamW):
    """Jordan et al.'s Muon for the weights that mix channels, and AdamW for the rest.

    torch's own Muon takes no convolution weights, and always computes in bfloat16, which many CPUs emulate.
    """

    def __init__(self, params: Iterable[Tensor], lr: float = 1e-2, weight_decay: float = 0.03) -> None:
        trainable = [p for p in params if p.requires_grad]
        groups = [
            {"params": [p for p in trainable if not _mixes_channels(p)], "weight_decay": 0.0},
            {"params": [p for p in trainable if _mixes_channels(p)], "weight_decay": weight_decay},
        ]
        super().__init__(groups, lr, betas=(0.9, 0.98), foreach=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups.pop()  # AdamW steps what is left
        try:
            loss = super().step(closure)
        finally:
            self.param_groups.append(group)
        alike = defaultdict(list)  # stepped together, since a GPU takes longer to start these sums than to do them
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            if not self.state[weight]:
                self.state[weight] = {"step": torch.zeros(()), "exp_avg": torch.zeros_like(weight)}
            alike[weight.shape].append(weight)
        for weights in alike.values():
            self._step_alike(weights, group["lr"], group["betas"][0], group["weight_decay"])
        return loss

    def _step_alike(self, weights: list[Any], rate: float, momentum: float, decay: float) -> None:
        gradients, averages = [w.grad for w in weights], [self.state[w]["exp_avg"] for w in weights]
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        updates = _orthogonalise(torch.stack(gradients).lerp_(torch.stack(averages), momentum).flatten(2))
        size = rate * ADAM_UPDATE_RMS * max(updates.shape[1:]) ** 0.5
        torch._foreach_mul_(weights, 1 - rate * decay)
        torch._foreach_sub_(weights, updates.to(weights[0].dtype).reshape(-1, *weights[0].shape).unbind(), alpha=size)


def _mixes_channels(weight: Tensor) -> bool:
    return weight.ndim >= 4 and weight.shape[1] > 1 and min(len(weight), weight[0].numel()) >= SMALLEST_MATRIX_SIDE


def _orthogonalise(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.to(torch.bfloat16 if has_bfloat16(x.device) else torch.float32)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
