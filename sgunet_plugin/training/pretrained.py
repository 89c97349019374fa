"""What a run takes over from a pretrained model: its weights, its labels' rules and its first pass."""

import logging
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn

from sgunet_plugin.datasets.selection import Case, Selection
from sgunet_plugin.datasets.survey import read_case
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.imaging.volume import by
from sgunet_plugin.inference.first_pass import FirstPass
from sgunet_plugin.inference.model import open_first_pass
from sgunet_plugin.inference.preprocessing import windows_of
from sgunet_plugin.inference.spec import ModelSpec
from sgunet_plugin.nn.networks import FastSGUNet
from sgunet_plugin.nn.registry import build_network
from sgunet_plugin.threads import default_threads
from sgunet_plugin.training.network_files import TrainedNetwork
from sgunet_plugin.training.settings import Settings

logger = logging.getLogger(__name__)

#: A first pass is kept if its box holds this share of the labelled voxels, in each of so many cases.
ENCLOSED_SHARE, CHECKED_CASES = 0.99, 12
#: Of the usual learning rate, in a run that must not forget.
GENTLE_SHARE = 0.1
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


def _shown(selection: Selection) -> set[int]:
    return {output for case in selection.train for output in case.known}


def remembering(settings: Settings, network: nn.Module, selection: Selection) -> Settings:
    """If no mask shows some of the model's organs, a few scans would overwrite what it knows of them.

    So its encoder and its normalisation are held still, and the rest learns slowly, unless a learning rate is given.
    """
    if _shown(selection) >= set(range(1, len(selection.labels) + 1)) or settings.learning_rate:
        return settings
    for part in (network.stem, network.encoder) if isinstance(network, FastSGUNet) else ():
        part.requires_grad_(False)
    frozen_norms = 1 if settings.frozen_norms is None else settings.frozen_norms
    rate = settings.recipe.learning_rate * GENTLE_SHARE
    return msgspec.structs.replace(settings, learning_rate=rate, frozen_norms=frozen_norms)


def inherited_rules(pretrained: ModelSpec, selection: Selection) -> dict[str, dict[str, Any]]:
    """Limits of size stay only for organs that no mask shows, since the masks may be of other bodies, such as mice."""
    old = {canonical_name(label.name): label for label in pretrained.labels}
    shown, rules = _shown(selection), {}
    for output, name in enumerate(selection.labels.values(), 1):
        if label := old.get(canonical_name(name)):
            fields = ("open_ended",) if output in shown else ("open_ended", "min_share", "min_ml", "min_sure")
            rules[name] = {field: getattr(label, field) for field in fields}
    return rules


def inherited_first_pass(pretrained: TrainedNetwork, spec: ModelSpec, cases: Sequence[Case]) -> bytes | None:
    """It is kept only for its own organs, and only if it finds them in these scans."""
    if pretrained.first_pass is None:
        return None
    old, new = ({canonical_name(name) for name in one.names.values()} for one in (pretrained.spec, spec))
    if new <= old and pretrained.spec.modality == spec.modality:
        first_pass = open_first_pass(pretrained.first_pass, spec, default_threads())
        if all(_encloses(first_pass, spec, case) for case in cases[:: -(-len(cases) // CHECKED_CASES)]):
            return pretrained.first_pass
    logger.info("The pretrained model's first pass does not fit these labels, so the new model looks at whole scans")
    return None


def _encloses(first_pass: FirstPass, spec: ModelSpec, case: Case) -> bool:
    scans, mask = read_case(case)
    try:
        glance = first_pass.look(scans, windows_of(scans, first_pass.spec), default_threads())
    except InputError:  # it takes only true Hounsfield units, which a model for other values need not
        return False
    organs = np.array([False, *(not label.open_ended for label in spec.labels), *[False] * 255])[mask.voxels]
    inside = organs[glance.focuses(mask.grid, spec)[0].box].sum() if glance else 0
    return bool(inside >= ENCLOSED_SHARE * organs.sum())
