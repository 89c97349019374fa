"""Every network that a config or a stored file may name. Nothing else is ever built from one."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from sgunet_plugin.errors import InputError
from sgunet_plugin.nn.backbones import BACKBONES, Backbone
from sgunet_plugin.nn.networks import FastSGUNet, PaperSGUNet

NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "fast": FastSGUNet,
    "paper": PaperSGUNet,
    **{name: partial(Backbone, name=name) for name in BACKBONES},
}


def build_network(definition: Mapping[str, Any]) -> nn.Module:
    """`definition` is a network's `name` and its arguments."""
    options = dict(definition)
    name = options.pop("name", None)
    if not isinstance(name, str) or name not in NETWORKS:
        raise InputError(f"there is no network {name!r}; choose one of {', '.join(NETWORKS)}")
    try:
        return NETWORKS[name](**options)
    except Exception as error:  # whatever a constructor makes of arguments from a file
        raise InputError(f"the {name} network cannot be built ({error})") from None
