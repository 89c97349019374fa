"""Writing a trained network as a model file."""

import copy
import io
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from sgunet_plugin.errors import InputError
from sgunet_plugin.files import atomic_output
from sgunet_plugin.imaging.volume import by
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.model_file import sealed
from sgunet_plugin.inference.spec import METADATA_KEY, ModelSpec, encode_spec

OPSET = 17
#: The largest difference from torch's logits that an export may show, as a share of their range.
EXPORT_TOLERANCE = 1e-3


def write_model(network: nn.Module, spec: ModelSpec, path: Path, extra_metadata: dict[str, str] | None = None) -> None:
    """Export a network with `VolumeNetwork`'s interface, and keep the file only if it computes what torch does.

    Weights stay unfolded, under their own names, so that the file can also start a fine-tuning.
    ONNX Runtime folds the 1-D kernels and batch normalisation as it opens the file.
    """
    network = copy.deepcopy(network).cpu().float().eval()
    tiling = spec.tiling
    free_axes = {2 + axis: name for axis, name in enumerate("dhw") if tiling.size[axis] > tiling.divisor[axis]}
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # tracing's cautions: the comparison below is the real check
        try:
            network(_noise(spec, tiling.divisor))
        except (RuntimeError, ValueError) as error:
            raise InputError(f"the network cannot take {by(tiling.divisor)} voxels, as it must: {error}") from None
        torch.onnx.export(
            network,
            (_noise(spec, tiling.divisor),),
            buffer,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=["logits"],
            dynamic_axes={"image": free_axes, "logits": {axis: f"out_{name}" for axis, name in free_axes.items()}},
            opset_version=OPSET,
            do_constant_folding=False,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    onnx.helper.set_model_props(model, {METADATA_KEY: encode_spec(spec), **(extra_metadata or {})})
    with atomic_output(path) as partial:
        partial.write_bytes(sealed(model.SerializeToString()))
        tile = _noise(spec, tuple(np.minimum(tiling.size, np.multiply(tiling.divisor, (2, 3, 2)))))
        with torch.no_grad():
            expected = network(tile).numpy()
        difference = np.abs(Model(partial).logits(tile.numpy()) - expected).max()
        if not difference <= EXPORT_TOLERANCE * max(1, np.ptp(expected)):
            raise InputError(f"{path}: the exported network's logits differ from torch's by {difference:g}")


def _noise(spec: ModelSpec, size: tuple[int, ...]) -> torch.Tensor:
    return torch.rand(1, len(spec.channels), *size, generator=torch.Generator().manual_seed(0))
