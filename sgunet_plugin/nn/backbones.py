"""Other people's networks under one interface, with or without ultralight convolutions."""

from collections.abc import Callable, Sequence
from typing import Any

from monai.networks import nets
from monai.networks.layers import Norm
from torch import Tensor, nn

from sgunet_plugin.errors import InputError
from sgunet_plugin.nn.convert import to_ultralight
from sgunet_plugin.nn.unet_variants import BATCH_RELU, doubling, non_local_unet, r2unet, resunet_plus_plus
from sgunet_plugin.nn.vnet import VNet


def _unet(dims: int, inputs: int, outputs: int, width: int = 64) -> nn.Module:
    return nets.BasicUNet(dims, inputs, outputs, [*doubling(width), width], **BATCH_RELU)


def _attention_unet(dims: int, inputs: int, outputs: int, width: int = 64) -> nn.Module:
    network = nets.AttentionUnet(dims, inputs, outputs, doubling(width), [2] * 4)
    for name, layer in list(network.named_modules()):  # its merges normalise by instance, with no option
        if isinstance(layer, nn.InstanceNorm2d | nn.InstanceNorm3d):
            network.set_submodule(name, Norm["batch", dims](layer.num_features))
    return network


def _unet_plus_plus(dims: int, inputs: int, outputs: int, width: int = 32) -> nn.Module:
    network = nets.BasicUNetPlusPlus(dims, inputs, outputs, [*doubling(width), width], **BATCH_RELU)
    # Deep supervision's heads would get no gradient, which distributed training refuses.
    network.final_conv_0_1 = network.final_conv_0_2 = network.final_conv_0_3 = nn.Identity()
    return network


def _dynunet(dims: int, inputs: int, outputs: int, width: int = 32, stages: int = 5, **options: Any) -> nn.Module:
    halvings = [2] * (stages - 1)
    shape = ([3] * stages, [1, *halvings], halvings, doubling(width, stages))
    return nets.DynUNet(dims, inputs, outputs, *shape, norm_name="batch", **options)


def _resunet(dims: int, inputs: int, outputs: int, width: int = 64) -> nn.Module:
    return _dynunet(dims, inputs, outputs, width, stages=4, res_block=True)


def _segresnet(dims: int, inputs: int, outputs: int, width: int = 16) -> nn.Module:
    return nets.SegResNet(dims, width, inputs, outputs, norm="batch")


# All normalise by batch, which folds away at export, and does not make a tile's scores depend on how much air it has.
_BUILDERS: dict[str, Callable[..., nn.Module]] = {
    "unet": _unet,
    "attention_unet": _attention_unet,
    "resunet": _resunet,
    "unet_plus_plus": _unet_plus_plus,
    "resunet_plus_plus": resunet_plus_plus,
    "non_local_unet": non_local_unet,
    "r2unet": r2unet,
    "dynunet": _dynunet,
    "segresnet": _segresnet,
}
BACKBONES = (*_BUILDERS, "vnet")


class Backbone(nn.Module):
    """`width` is the first stage's; the default is the published one. `strides` says only whether it is 2D or 3D."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        strides: Sequence[Sequence[int]],
        name: str = "unet",
        convolution: str = "ultralight",
        delta: float = 0.25,
        width: int | None = None,
    ) -> None:
        super().__init__()
        if name not in BACKBONES:
            raise InputError(f"there is no backbone {name!r}; choose one of {', '.join(BACKBONES)}")
        if convolution not in ("ultralight", "vanilla"):
            raise InputError(f"{name} takes --convolution ultralight or vanilla, not {convolution!r}")
        dims, light, sized = len(strides[0]), convolution == "ultralight", {"width": width} if width else {}
        if name != "vnet":
            self.body = _BUILDERS[name](dims, in_channels, out_channels, **sized)
            if light:
                to_ultralight(self.body, delta)
        elif dims == 3:
            self.body = VNet(in_channels, out_channels, delta=delta if light else None, **sized)
        else:
            raise InputError("vnet is a 3D network; leave out --spatial_dims")

    def forward(self, x: Tensor) -> Tensor:
        logits = self.body(x)
        return logits[0] if isinstance(logits, list) else logits
