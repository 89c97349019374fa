"""TorchScript, which `monai.bundle ckpt_export` and so the model zoo ask of a bundle's network."""

import copy
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sgunet_plugin.nn.registry import build_network


def scriptable_network(definition: Mapping[str, Any]) -> nn.Module:
    """Scripting takes only a subset of Python, so when torch is asked to script this network, it gets a trace."""
    network: Any = build_network(definition)
    network.example_shape = (1, definition["in_channels"], *(2 * np.prod(definition["strides"], axis=0)).tolist())
    network.__prepare_scriptable__ = partial(_traced, network)
    return network


def _traced(network: Any) -> nn.Module:
    example = torch.zeros(network.example_shape, device=next(network.parameters()).device)
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        return _Traced(torch.jit.trace(copy.deepcopy(network).eval(), example, check_trace=False))


class _Traced(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)
