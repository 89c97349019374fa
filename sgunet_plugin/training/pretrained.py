"""Starting a network from another's weights."""

import torch
from torch import nn

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.imaging.volume import by
from sgunet_plugin.inference.spec import ModelSpec
from sgunet_plugin.nn.registry import build_network
from sgunet_plugin.training.network_files import TrainedNetwork

#: More than any model has, so that a network built with this many shows which weights are its head.
MAX_OUTPUTS = 300


def start_from(pretrained: TrainedNetwork, network: nn.Module, spec: ModelSpec) -> list[str]:
    """Copy every weight, but of the head only the rows whose label has the same name. Returns those names."""
    old, new = ([canonical_name(label.name) for label in one.labels] for one in (pretrained.spec, spec))
    rows = {0: 0} | {row: 1 + old.index(name) for row, name in enumerate(new, 1) if name in old}
    with torch.device("meta"):
        wider = build_network(pretrained.definition | {"out_channels": MAX_OUTPUTS}).state_dict()
    state = network.state_dict()
    for name, weight in pretrained.weights.items():
        in_head = wider[name].shape != weight.shape
        if name in state and state[name].shape == weight.shape and (old == new or not in_head):
            state[name].copy_(weight)
        elif name in state and in_head and state[name].shape[1:] == weight.shape[1:]:
            state[name][list(rows)] = weight[list(rows.values())]
        else:
            raise InputError(
                f"--pretrained has {name} of shape {by(weight.shape)}, which this network lacks; give data with as "
                "many channels, and leave out --delta, --convolution and other changes to the network"
            )
    return [spec.labels[row - 1].name for row in rows if row]
