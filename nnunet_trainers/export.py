"""From an nnU-Net results folder to one model file. The folder may be a stranger's, so nothing in it is run."""

import json
import pydoc
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn

from nnunet_trainers.geometry import Geometry
from nnunet_trainers.postprocessing import chosen_postprocessing
from nnunet_trainers.recipe import USE_NNUNET, model_spec
from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.files import check_output
from sgunet_plugin.inference.spec import ModelSpec, decode_spec, encode_spec
from sgunet_plugin.nn.volume_network import VolumeNetwork
from sgunet_plugin.training.checkpoints import load_safely
from sgunet_plugin.training.export import write_model

FINAL = "checkpoint_final.pth"
NETWORK_LIBRARIES = ("torch.nn.", "dynamic_network_architectures.")


def export_nnunet(results_folder: Path, output: Path, folds: Sequence[str] | None = None) -> list[Path]:
    """Export a `TRAINER__PLANS__CONFIGURATION` folder, one `fold_N` folder in it, or one checkpoint in that.

    Several folds become an ensemble. The default is every finished numbered fold, or else `fold_all`.
    Returns the checkpoints that went in.
    """
    folder, paths = _find_checkpoints(results_folder.resolve(), folds)
    check_output(output, paths)
    checkpoints = [_load(path) for path in paths]
    keep_largest = chosen_postprocessing(folder, [path.parent for path in paths])
    with blaming(results_folder):
        try:
            network, spec = _assemble(folder, checkpoints, keep_largest)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, AssertionError, RuntimeError) as error:
            cause = f"{type(error).__name__}: {str(error)[:200]}"
            raise InputError(
                f"its plans, dataset.json, trainer and weights do not fit together ({cause}); restore them as trained"
            ) from None
    write_model(network, spec, output)
    return paths


def _find_checkpoints(source: Path, folds: Sequence[str] | None) -> tuple[Path, list[Path]]:
    if source.is_file() or source.name.startswith("fold_"):
        if folds:
            raise InputError(f"{source}: this is already one fold; to choose folds, give the folder that holds them")
        paths = [source if source.is_file() else source / FINAL]
    elif folds:
        paths = [source / f"fold_{fold}" / FINAL for fold in dict.fromkeys(folds)]
    else:
        numbered = (path for path in source.glob(f"fold_*/{FINAL}") if re.fullmatch(r"fold_\d+", path.parent.name))
        paths = sorted(numbered) or [source / "fold_all" / FINAL]
    folder = paths[0].parent.parent
    for name in (name for name in ("plans.json", "dataset.json") if not (folder / name).is_file()):
        raise InputError(
            f"{source}: no {name} goes with it; give nnU-Net's TRAINER__PLANS__CONFIGURATION folder, or a bundle's run"
        )
    for path in paths:
        if not path.is_file():
            lacking = path.parent if folds or source != folder else f"{source}/fold_*"
            raise InputError(f"{lacking}: no {FINAL}; finish the training, or give the path of another checkpoint")
    return folder, paths


def _load(path: Path) -> dict[str, Any]:
    checkpoint = load_safely(path)
    if not isinstance(checkpoint, dict) or not checkpoint.get("geometry"):
        raise InputError(f"{path}: it does not record its scans' orientation; train with -tr SGUNetTrainer")
    return checkpoint


def _assemble(folder: Path, checkpoints: Sequence[dict[str, Any]], keep_largest: tuple) -> tuple[nn.Module, ModelSpec]:
    plans, dataset = (json.loads((folder / name).read_bytes()) for name in ("plans.json", "dataset.json"))
    plans = PlansManager(plans)
    configuration = plans.get_configuration(checkpoints[0]["init_args"]["configuration"])
    geometries = [msgspec.convert(checkpoint["geometry"], Geometry) for checkpoint in checkpoints]
    spec = model_spec(plans, configuration, dataset, geometries, keep_largest)
    spec = decode_spec(encode_spec(spec))  # checks every range
    _check_imports(configuration)
    trainer, heads = (
        _find_trainer(checkpoints[0]["trainer_name"]),
        plans.get_label_manager(dataset).num_segmentation_heads,
    )
    networks = []
    for checkpoint in checkpoints:
        networks.append(trainer.build_network_architecture(plans, configuration, len(spec.channels), heads, False))
        networks[-1].load_state_dict(checkpoint["network_weights"])
    ensemble = _Ensemble(networks, add_background=heads == len(spec.labels))
    return VolumeNetwork(ensemble, len(configuration.patch_size)), spec


def _check_imports(configuration: ConfigurationManager) -> None:
    """nnU-Net imports and calls whatever the plans name."""
    arguments = configuration.network_arch_init_kwargs
    imported = [arguments[key] for key in configuration.network_arch_init_kwargs_req_import]
    for name in filter(None, [configuration.network_arch_class_name, *imported]):
        found = pydoc.locate(name) if name.startswith(NETWORK_LIBRARIES) else None
        if not (isinstance(found, type) and issubclass(found, nn.Module)):
            raise InputError(f"its plans would run {name}, which is not a layer of torch's or nnU-Net's; {USE_NNUNET}")


def _find_trainer(name: str) -> Any:
    try:
        return recursive_find_trainer_class_by_name(name)
    except ImportError as error:
        raise InputError(f"looking for its trainer, {name}, failed ({error}); use the training's environment") from None
    except RuntimeError:
        raise InputError(f"nnU-Net cannot load its trainer, {name}; set nnUNet_extTrainer as for training") from None


class _Ensemble(nn.Module):
    """The mean of the folds' logits, as in nnU-Net. Regions have no background, so they compete with zero."""

    def __init__(self, networks: Sequence[nn.Module], add_background: bool) -> None:
        super().__init__()
        self.networks, self.add_background = nn.ModuleList(networks), add_background

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (network(x) for network in self.networks)
        logits = sum(others, first) / len(self.networks) if others else first
        return torch.cat([torch.zeros_like(logits[:, :1]), logits], dim=1) if self.add_background else logits
