"""Describing a network in data, so that a checkpoint or a model file can rebuild it without running its own code."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc import locate
from typing import Any, Literal

import msgspec
import onnx
import torch
from torch import Tensor, nn

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.imaging.volume import by
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.shipped import model_path, named_path
from sgunet_plugin.inference.spec import METADATA_KEY, ModelSpec, check_version, decode_spec, encode_spec
from sgunet_plugin.nn.convert import count_parameters
from sgunet_plugin.nn.volume_network import VolumeNetwork, score_stride
from sgunet_plugin.training.checkpoints import load_safely
from sgunet_plugin.training.export import write_model

DEFINITION_KEY = "sgunet_network"
TRUSTED_PACKAGES = ("sgunet_plugin.nn.", "sgunet_plugin.training.backbones.", "monai.networks.nets.")
WRAPPER_PREFIX = "network."
#: More than any model has, so that a network built with this many shows which weights are its head.
MAX_OUTPUTS = 257


class _Origin(msgspec.Struct):
    definition: dict[str, Any]
    spatial_dims: Literal[2, 3]
    trained_on: list[str] = []


@dataclass(frozen=True)
class TrainedNetwork:
    """`definition` is a bundle's `network_def`: a `_target_` and its arguments. It takes `spatial_dims` axes."""

    spec: ModelSpec
    definition: dict[str, Any]
    spatial_dims: int
    weights: dict[str, Tensor]
    #: Digests of the training scans' voxels, so that the model is never scored on them.
    trained_on: Sequence[str] = ()

    def description(self) -> dict[str, Any]:
        """All but the weights. The spec is one string, in which MONAI's parser finds nothing to run."""
        return {"spec": encode_spec(self.spec)} | self._origin()

    def _origin(self) -> dict[str, Any]:
        return {"definition": self.definition, "spatial_dims": self.spatial_dims, "trained_on": list(self.trained_on)}

    @classmethod
    def from_description(cls, description: Mapping[str, Any], weights: dict[str, Tensor]) -> "TrainedNetwork":
        try:
            origin, spec = msgspec.convert(description, _Origin), msgspec.convert(description.get("spec"), str)
        except msgspec.ValidationError as error:
            raise InputError(f"its description of the network is damaged ({error}); export it again") from None
        return cls(decode_spec(spec), origin.definition, origin.spatial_dims, weights, origin.trained_on)

    def build(self) -> nn.Module:
        with torch.device("meta"):  # takes no memory, however large a network the definition claims
            if count_parameters(self.untrained()) > sum(tensor.numel() for tensor in self.weights.values()):
                raise InputError("its weights are too few for the network that it names; export it again")
        network = self.untrained()
        load_weights(network, self.weights)
        return network

    def maker(self) -> partial[nn.Module]:
        """The network's class, with its arguments as defaults."""
        options = dict(self.definition)
        target = str(options.pop("_target_", None))
        kind = locate(target) if target.startswith(TRUSTED_PACKAGES) else None
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise InputError(f"its network, {target}, is neither ours nor MONAI's; use the run's own model.onnx")
        return partial(kind, **options)

    def untrained(self, **changes: Any) -> nn.Module:
        make = self.maker()
        try:
            return make(**changes)
        except Exception as error:  # whatever a constructor makes of arguments from a file
            raise InputError(f"its network cannot be built ({error})") from None

    def export(self, path: Path, network: nn.Module | None = None) -> None:
        network = network or self.build()
        wrapped = VolumeNetwork(network, self.spatial_dims, len(self.spec.labels))
        write_model(wrapped, with_score_stride(self.spec, network), path, {DEFINITION_KEY: json.dumps(self._origin())})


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
            return TrainedNetwork.from_description(content["trained"], content["trained"]["weights"])
        # Bare weights, as the model zoo wants them, are described by the bundle around them.
        config = path.resolve().parents[1] / "configs" / "metadata.json"
        if not config.is_file() or not isinstance(content, Mapping):
            raise InputError("it is neither a checkpoint.pt nor the models/model.pt of a bundle; give one of those")
        try:
            return TrainedNetwork.from_description(json.loads(config.read_bytes())[METADATA_KEY], dict(content))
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
        return TrainedNetwork.from_description(origin_of(opened) | {"spec": opened.metadata[METADATA_KEY]}, weights)


def origin_of(model: Model) -> dict[str, Any]:
    """What a model file says of its network and training; nothing, if it did not come from the bundle."""
    try:
        return msgspec.json.decode(model.metadata.get(DEFINITION_KEY, "{}"), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise InputError(f"{model.path}: its metadata is damaged ({error}); export it again") from None


def start_from(pretrained: TrainedNetwork, network: nn.Module, spec: ModelSpec) -> list[str]:
    """Copy every weight, but of the head only the rows whose label has the same name. Returns those names."""
    old_rows = {label.name: row for row, label in enumerate(pretrained.spec.labels, 1)}
    rows = {0: 0} | {row: old_rows[label.name] for row, label in enumerate(spec.labels, 1) if label.name in old_rows}
    kept = [spec.labels[row - 1].name for row in rows if row]
    same_labels = list(old_rows) == [label.name for label in spec.labels]
    with torch.device("meta"):
        wider = pretrained.untrained(out_channels=MAX_OUTPUTS).state_dict()
    state = network.state_dict()
    for name, old in pretrained.weights.items():
        in_head = wider[name].shape != old.shape
        if name in state and state[name].shape == old.shape and (same_labels or not in_head):
            state[name].copy_(old)
        elif name in state and in_head and state[name].shape[1:] == old.shape[1:]:
            state[name][list(rows)] = old[list(rows.values())]
        else:
            raise InputError(
                f"--pretrained has {name} of shape {by(old.shape)}, which this network lacks; give data with as many "
                "channels, and leave out --delta, --convolution and other changes to the network"
            )
    return kept
