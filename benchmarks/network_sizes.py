"""Parameters and multiply-adds of every backbone, with one input and two outputs, beside the paper's figures."""

from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

from sgunet_plugin.nn.backbones import BACKBONES, Backbone
from sgunet_plugin.nn.convert import count_parameters
from sgunet_plugin.nn.networks import PaperSGUNet

#: Millions of parameters and "GFLOPs", vanilla and then ultralight, from the paper's Tables VIII to X.
PUBLISHED = {
    "paper": ("34.53, 65.47", "4.99, 4.98"),
    "unet": ("34.53, 65.47", "4.99, 4.98"),
    "attention_unet": ("34.88, 66.59", "2.56, 6.04"),
    "resunet": ("13.04, 80.89", "2.91, 22.15"),
    "unet_plus_plus": ("9.04, 33.83", "1.45, 8.33"),
    "resunet_plus_plus": ("14.48, 70.98", "9.12, 28.96"),
    "non_local_unet": ("7.91, 28.57", "1.99, 10.28"),
    "r2unet": ("39.09, 153.01", "3.69, 12.86"),
    "vnet": ("65.17, 516.12", "0.86, 30.27"),
}


def size(name: str, convolution: str) -> str:
    shape = (64, 128, 128) if name == "vnet" else (256, 256)
    build = PaperSGUNet if name == "paper" else partial(Backbone, strides=[[1] * len(shape)], name=name)
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        network = build(1, 2, convolution=convolution)
        network(torch.empty(2, 1, *shape))
    multiply_adds = counter.get_total_flops() / 2 / 2  # two operations each, and two samples
    return f"{count_parameters(network) / 1e6:.2f}, {multiply_adds / 1e9:.2f}"


if __name__ == "__main__":
    print("| `--network` | Vanilla | The paper's | Ultralight | The paper's |\n|---|---|---|---|---|")
    for name in ("paper", *BACKBONES):
        vanilla, ultralight = PUBLISHED.get(name, ("", ""))
        print(f"| `{name}` | {size(name, 'vanilla')} | {vanilla} | {size(name, 'ultralight')} | {ultralight} |")
