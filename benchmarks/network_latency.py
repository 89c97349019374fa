"""CPU time for each 256×256 slice of the two networks, on one thread of ONNX Runtime."""

import tempfile
import time
import timeit
from pathlib import Path

import msgspec
import numpy as np

from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.spec import Tiling
from sgunet_plugin.nn.networks import PaperSGUNet
from sgunet_plugin.nn.volume_network import VolumeNetwork
from sgunet_plugin.training.export import write_model


def milliseconds(model: Model) -> float:
    tile = np.random.default_rng(0).random((1, 1, model.spec.tiling.size[0], 256, 256), np.float32)
    runs = timeit.repeat(lambda: model.logits(tile), timer=time.process_time, number=1, repeat=7)
    return 1000 * min(runs) / tile.shape[2]


if __name__ == "__main__":
    fast = Model("ct", threads=1)
    by_slice = Tiling(size=(1, 256, 256), step=(1, 256, 256), divisor=(1, 16, 16))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "paper.onnx")
        write_model(VolumeNetwork(PaperSGUNet(1, 6), 2), msgspec.structs.replace(fast.spec, tiling=by_slice), path)
        print(f"paper: {milliseconds(Model(path, threads=1)):.1f} ms\nfast: {milliseconds(fast):.1f} ms")
