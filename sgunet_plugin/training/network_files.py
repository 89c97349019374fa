"""Describing a network in data, so that a checkpoint or a model file can rebuild it without running its own code."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import onnx
import torch
from torch import Tensor, nn

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.model_file import first_pass_in, with_first_pass
from sgunet_plugin.inference.shipped import model_path, named_path
from sgunet_plugin.inference.spec import METADATA_KEY, ModelSpec, check_version, decode_spec, encode_spec
from sgunet_plugin.nn.convert import count_parameters
from sgunet_plugin.nn.registry import build_network
from sgunet_plugin.nn.volume_network import VolumeNetwork, score_stride
from sgunet_plugin.training.checkpoints import load_safely
from sgunet_plugin.training.export import write_model

DEFINITION_KEY = "sgunet_network"
#: Files of format 1 name their network by these paths. A backbone has its name among its arguments.
FORMAT_1_NETWORKS = {
    "sgunet_plugin.nn.networks.FastSGUNet": "fast",
    "sgunet_plugin.nn.networks.PaperSGUNet": "paper",
    "sgunet_plugin.training.backbones.Backbone": "unet",
}
FIRST_PASS_FILE = "first_pass.onnx"
WRAPPER_PREFIX = "network."


class _Origin(msgspec.Struct):
    definition: dict[str, Any]
    spatial_dims: Annotated[int, msgspec.Meta(ge=2, le=3)]
    trained_on: list[str] = []
    steps: int = 0


@dataclass(frozen=True)
class TrainedNetwork:
    """`definition` is the network's name and arguments. It takes `spatial_dims` axes."""

    spec: ModelSpec
    definition: dict[str, Any]
    spatial_dims: int
    weights: dict[str, Tensor]
    #: Digests of the training scans' voxels, so that the model is never scored on them.
    trained_on: Sequence[str] = ()
    #: Of all the runs that led to these weights.
    steps: int = 0
    #: Its model file.
    first_pass: bytes | None = None

    def description(self) -> dict[str, Any]:
        """All but the weights. The spec is one string, in which MONAI's parser finds nothing to run."""
        return {"spec": encode_spec(self.spec)} | self._origin()

    def _origin(self) -> dict[str, Any]:
        return msgspec.to_builtins(_Origin(self.definition, self.spatial_dims, list(self.trained_on), self.steps))

    @classmethod
    def from_description(
        cls, description: Mapping[str, Any], weights: dict[str, Tensor], first_pass: bytes | None
    ) -> "TrainedNetwork":
        try:
            origin, spec = msgspec.convert(description, _Origin), msgspec.convert(description.get("spec"), str)
        except msgspec.ValidationError as error:
            raise InputError(f"its description of the network is damaged ({error}); export it again") from None
        definition = dict(origin.definition)
        if target := definition.pop("_target_", None):
            definition = {"name": FORMAT_1_NETWORKS.get(str(target), target)} | definition
        return cls(
            decode_spec(spec), definition, origin.spatial_dims, weights, origin.trained_on, origin.steps, first_pass
        )

    def build(self) -> nn.Module:
        with torch.device("meta"):  # takes no memory, however large a network the definition claims
            if count_parameters(build_network(self.definition)) > sum(
                tensor.numel() for tensor in self.weights.values()
            ):
                raise InputError("its weights are too few for the network that it names; export it again")
        network = build_network(self.definition)
        load_weights(network, self.weights)
        return network

    def export(self, path: Path, network: nn.Module | None = None) -> None:
        network = network or self.build()
        metadata = {DEFINITION_KEY: json.dumps(self._origin())} | with_first_pass(self.first_pass)
        write_model(self.for_segmenting(network), with_score_stride(self.spec, network), path, metadata)

    def for_segmenting(self, network: nn.Module) -> VolumeNetwork:
        labels = len(self.spec.labels)
        return VolumeNetwork(network, self.spatial_dims, labels, self.spec.outputs - labels)


def load_weights(network: nn.Module, weights: dict[str, Tensor]) -> None:
    """Every weight must be there. A model file lacks batch counters, and has a shared weight under only one name."""
    state = network.state_dict(keep_vars=True)
    counters = {name: n for name, n in state.items() if name.endswith("num_batches_tracked")}
    given = {id(state[name]): tensor for name, tensor in weights.items() if name in state}
    aliases = {name: given[id(tensor)] for name, tensor in state.items() if id(tensor) in given}
    try:
        network.load_state_dict(counters | aliases | weights)
    except RuntimeError as error:
        raise InputError(f"its weights do not fit the network ({str(error)[:200]})") from None


def with_score_stride(spec: ModelSpec, network: nn.Module) -> ModelSpec:
    return msgspec.structs.replace(spec, tiling=msgspec.structs.replace(spec.tiling, stride=score_stride(network)))


def read_trained(source: str | Path) -> TrainedNetwork:
    """From `ct`, `mr`, a model file, or a run's folder, `checkpoint.pt` or `models/model.pt`."""
    path = named_path(source)
    if path.is_dir() and not (path / "model.onnx").exists():
        path /= "checkpoint.pt"
    if path.suffix != ".pt":
        return _from_model_file(model_path(path))
    content = load_safely(path)
    with blaming(path):
        if isinstance(content, Mapping) and "trained" in content:
            check_version(content.get("format_version"))
            return TrainedNetwork.from_description(
                content["trained"], content["trained"]["weights"], content.get("first_pass")
            )
        # Bare weights, as the model zoo wants them, are described by the bundle around them.
        config = path.resolve().parents[1] / "configs" / "metadata.json"
        if not config.is_file() or not isinstance(content, Mapping):
            raise InputError("it is neither a checkpoint.pt nor the models/model.pt of a bundle; give one of those")
        beside = path.with_name(FIRST_PASS_FILE)
        first_pass = beside.read_bytes() if beside.exists() else None
        try:
            return TrainedNetwork.from_description(
                json.loads(config.read_bytes())[METADATA_KEY], dict(content), first_pass
            )
        except (json.JSONDecodeError, KeyError, TypeError):
            raise InputError(f"{config} does not describe it; give the run's checkpoint.pt") from None


def _from_model_file(path: Path) -> TrainedNetwork:
    opened, model = Model(path, threads=1), onnx.load(path, load_external_data=False)
    if DEFINITION_KEY not in opened.metadata:
        raise InputError(f"{path}: it was not trained through the bundle, so its network cannot be rebuilt")
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    # The exporter stores equal tensors once.
    arrays |= {
        n.output[0]: arrays[n.input[0]] for n in model.graph.node if n.op_type == "Identity" and n.input[0] in arrays
    }
    weights = {
        n.removeprefix(WRAPPER_PREFIX): torch.tensor(a) for n, a in arrays.items() if n.startswith(WRAPPER_PREFIX)
    }
    with blaming(path):
        return TrainedNetwork.from_description(
            origin_of(opened) | {"spec": opened.metadata[METADATA_KEY]}, weights, first_pass_in(opened.metadata)
        )


def origin_of(model: Model) -> dict[str, Any]:
    """What a model file says of its network and training; nothing, if it did not come from the bundle."""
    try:
        return msgspec.json.decode(model.metadata.get(DEFINITION_KEY, "{}"), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise InputError(f"{model.path}: its metadata is damaged ({error}); export it again") from None
