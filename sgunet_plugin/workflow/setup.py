"""Small steps of the training config that are clearer in Python than in a config's expressions."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from ignite.distributed import get_rank
from monai.data import set_track_meta
from monai.utils import set_determinism
from threadpoolctl import threadpool_limits
from torch import nn

from sgunet_plugin.datasets.selection import Selection
from sgunet_plugin.datasets.survey import CaseFacts
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.volume import by
from sgunet_plugin.nn.convert import count_parameters
from sgunet_plugin.nn.networks import FastSGUNet, PaperSGUNet
from sgunet_plugin.nn.volume_network import VolumeNetwork
from sgunet_plugin.startup import keep_freed_memory
from sgunet_plugin.threads import default_threads
from sgunet_plugin.training.backbones import BACKBONES, Backbone
from sgunet_plugin.training.network_files import TrainedNetwork, start_from
from sgunet_plugin.training.planning import Budget, Plan
from sgunet_plugin.workflow.config import check_device, choose

logger = logging.getLogger(__name__)

#: Nearly everything is background. Saying so from the start saves the first hundreds of steps.
BACKGROUND_LOGIT = 3.0
NETWORKS: dict[str, partial[Any]] = {
    "fast": partial(FastSGUNet),
    "paper": partial(PaperSGUNet),
    **{name: partial(Backbone, name=name) for name in BACKBONES},
}


def prepare_process(seed: Any, device: torch.device) -> None:
    if not isinstance(seed, int) or seed < 0:
        raise InputError(f"--seed is {seed!r}; give a whole number from 0")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        raise InputError("several processes were started; add multi_gpu_train.json to --config_file")
    check_device(device)
    keep_freed_memory()
    set_track_meta(False)
    set_determinism(seed)
    if torch.device(device).type == "cpu":
        torch.set_num_threads(default_threads())
    else:
        # Upsampling's gradient does not repeat exactly on a GPU, whichever kernels cuDNN uses.
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
        threadpool_limits(1, "blas")  # the loader's workers inherit this
    if get_rank():
        logging.getLogger("sgunet_plugin").setLevel(logging.WARNING)


def join_process_group(device: torch.device) -> None:
    if "RANK" not in os.environ:
        raise InputError("multi_gpu_train.json needs its processes started by torchrun")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


def network_maker(name: str | None, default: str, pretrained: TrainedNetwork | None) -> partial[Any]:
    """The network's class, with its name or the pretrained one's options as defaults."""
    if pretrained:
        if name is not None:
            raise InputError("--pretrained brings its own network; leave out --network")
        pretrained.build()  # refuses a definition that its weights do not bear out
        return pretrained.maker()
    return choose("network", name or default, NETWORKS)


def budget_for(network: partial[Any], preset: Mapping[str, Any], spatial_dims: int | None) -> Budget:
    """A backbone has no strided stem, and is 2D as in the paper, except for the V-Net."""
    budget = Budget(**preset)
    if network.func is Backbone:
        dims = 3 if network.keywords["name"] == "vnet" else 2
        budget = replace(budget, backbone=True, stem_stride=1, spatial_dims=dims)
    if inherited := network.keywords.get("strides"):
        spatial_dims = len(inherited[0])
    if spatial_dims is not None:
        budget = replace(budget, spatial_dims=choose("spatial_dims", str(spatial_dims), {"2": 2, "3": 3}))
    return budget


def prepare_network(
    network: nn.Module, plan: Plan, device: torch.device, pretrained: TrainedNetwork | None
) -> VolumeNetwork:
    if isinstance(network, FastSGUNet) and network.head.bias is not None:
        network.head.bias.data[0] = BACKGROUND_LOGIT
    if pretrained:
        kept = start_from(pretrained, network, plan.spec)
        logger.info("Outputs kept from the pretrained model: %s", ", ".join(kept) or "none")
    return VolumeNetwork(network.to(device), plan.spatial_dims)


def check_batch(plan: Plan, batch_size: int) -> None:
    if batch_size == 1 and plan.patch_size == plan.spec.tiling.divisor:
        raise InputError(
            f"one patch of {by(plan.patch_size)} leaves the deepest stage one voxel, too few to normalise; "
            "raise --batch_size or --patch_size"
        )


def describe(selection: Selection, facts: Sequence[CaseFacts], plan: Plan, network: nn.Module) -> None:
    spec = plan.spec
    logger.info("%d training and %d validation cases", len(selection.train), len(selection.validation))
    logger.info("Spacing %s mm along %s, patch %s", by(spec.spacing), spec.orientation, by(plan.patch_size))
    for channel in spec.channels:
        logger.info("%s: %s window, %g to %g", channel.name, channel.rule, *channel.window)
    logger.info("%s with %s parameters", type(network).__name__, f"{count_parameters(network):,}")
    seen = {output for case in facts[: len(selection.train)] for output in case.classes}
    for output, label in enumerate(spec.labels, 1):
        if output not in seen:
            logger.warning("No training case holds %s, so the model will never find it", label.name)
