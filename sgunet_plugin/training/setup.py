"""From settings to what a run works on: its cases, its plan and its network."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
from torch import nn

from sgunet_plugin.datasets.selection import Selection, select
from sgunet_plugin.datasets.survey import Survey
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.volume import by
from sgunet_plugin.inference.spec import ModelSpec
from sgunet_plugin.nn.backbones import BACKBONES
from sgunet_plugin.nn.convert import count_parameters
from sgunet_plugin.nn.networks import FastSGUNet
from sgunet_plugin.nn.registry import build_network
from sgunet_plugin.training.augmentation.cutting import STRIP_MM
from sgunet_plugin.training.network_files import TrainedNetwork
from sgunet_plugin.training.planning import Plan, make_plan
from sgunet_plugin.training.pretrained import inherited_rules, start_from
from sgunet_plugin.training.settings import Settings
from sgunet_plugin.training.validation import with_rules

logger = logging.getLogger(__name__)

#: Nearly everything is background. Saying so from the start saves the first hundreds of steps.
BACKGROUND_LOGIT = 3.0


def select_cases(settings: Settings, taught: Sequence[str] = (), pretrained: ModelSpec | None = None) -> Selection:
    return select(
        settings.dataset_dir,
        settings.fold,
        settings.labels,
        settings.auxiliary_labels,
        background=settings.background,
        unlabelled=settings.unlabelled,
        extra=settings.extra_dataset_dir,
        weights=settings.source_weights,
        whole=settings.train_on_all,
        taught=taught,
        inherited=(pretrained.modality, pretrained.names) if pretrained else None,
    )


def plan_run(settings: Settings, selection: Selection, facts: Survey, pretrained: TrainedNetwork | None) -> Plan:
    recipe, name = settings.recipe, pretrained.definition["name"] if pretrained else settings.recipe.network
    budget = recipe.budget
    if name in BACKBONES:  # no strided stem, and 2D as in the paper, except for the V-Net
        budget = replace(budget, backbone=True, stem_stride=1, spatial_dims=3 if name == "vnet" else 2)
    if dims := settings.spatial_dims or (pretrained and pretrained.spatial_dims):
        budget = replace(budget, spatial_dims=dims)
    inherited = (pretrained.spec, pretrained.definition["strides"]) if pretrained else None
    options = settings.spacing, settings.patch_size, inherited, settings.licence, settings.tile_step
    plan = make_plan(selection, facts, budget, *options)
    if recipe.batch_size == 1 and plan.patch_size == plan.spec.tiling.divisor:
        raise InputError(
            f"one patch of {by(plan.patch_size)} leaves the deepest stage one voxel, too few to normalise; "
            "raise --batch_size or --patch_size"
        )
    channels = tuple(
        msgspec.structs.replace(channel, window=settings.window)
        if settings.window and channel.rule != "percentile"
        else channel
        for channel in plan.spec.channels
    )
    thinnest = settings.thinnest_slice_mm or (pretrained.spec.thinnest_slice_mm if pretrained else None)
    limits = {"thinnest_slice_mm": thinnest, "thinnest_slab_mm": STRIP_MM[0] if recipe.cutting.strip else None}
    spec = msgspec.structs.replace(plan.spec, channels=channels, pose=recipe.pose, **limits)
    return replace(plan, spec=with_rules(spec, inherited_rules(pretrained.spec, selection)) if pretrained else spec)


def define_network(
    settings: Settings, selection: Selection, plan: Plan, pretrained: TrainedNetwork | None
) -> dict[str, Any]:
    recipe = settings.recipe
    usual = {"name": recipe.network, "convolution": "ultralight", "delta": recipe.delta, **recipe.network_options}
    chosen = {name: value for name in ("convolution", "delta") if (value := getattr(settings, name))}
    outputs = 1 + plan.spec.outputs + len(selection.auxiliary)
    sizes = {"in_channels": len(selection.channels), "out_channels": outputs, "strides": plan.strides}
    return (pretrained.definition if pretrained else usual) | chosen | settings.network_options | sizes


def initial_network(definition: dict[str, Any], plan: Plan, pretrained: TrainedNetwork | None) -> nn.Module:
    network = build_network(definition)
    if isinstance(network, FastSGUNet) and network.head.bias is not None:
        network.head.bias.data[0] = BACKGROUND_LOGIT
    if pretrained:
        kept = start_from(pretrained, network, plan.spec)
        logger.info("Outputs kept from the pretrained model: %s", ", ".join(kept) or "none")
    return network


def describe(selection: Selection, plan: Plan, network: nn.Module) -> None:
    spec, shares = plan.spec, sum(source.share for source in selection.sources)
    logger.info("%d training and %d validation cases", len(selection.train), len(selection.validation))
    for source in selection.sources if len(selection.sources) > 1 else ():
        logger.info("%s: %d cases, %.0f%% of the patches", source.name, len(source.cases), 100 * source.share / shares)
    logger.info("Spacing %s mm along %s, patch %s", by(spec.spacing), spec.orientation, by(plan.patch_size))
    for channel in spec.channels:
        logger.info("%s: %s window, %g to %g", channel.name, channel.rule, *channel.window)
    logger.info("%s with %s parameters", type(network).__name__, f"{count_parameters(network):,}")
