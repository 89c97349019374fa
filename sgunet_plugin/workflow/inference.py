"""The bundle's inference: `sgunet segment`'s own steps, as MONAI transforms around a torch network."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer
from monai.transforms import Transform
from torch import Tensor, nn

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.files import check_output
from sgunet_plugin.imaging.io import read_volume, volume_stem, write_volume
from sgunet_plugin.inference.channels import channel_files, first_channel_files
from sgunet_plugin.inference.postprocessing import postprocess
from sgunet_plugin.inference.preprocessing import preprocess
from sgunet_plugin.inference.spec import ModelSpec
from sgunet_plugin.inference.tiling import predict_margins
from sgunet_plugin.nn.volume_network import VolumeNetwork
from sgunet_plugin.startup import keep_freed_memory
from sgunet_plugin.threads import default_threads
from sgunet_plugin.training.network_files import TrainedNetwork, load_weights

logger = logging.getLogger(__name__)


def load_network(network: nn.Module, trained: TrainedNetwork, device: torch.device) -> nn.Module:
    keep_freed_memory()
    load_weights(network, trained.weights)
    return network.to(device)


def list_scans(dataset_dir: Any, output_dir: Any, spec: ModelSpec) -> list[dict[str, str]]:
    """Every scan in a folder, or one file, after checking that each can have a mask of its own."""
    if dataset_dir is None or output_dir is None:
        return []  # MONAI builds every component just to check that it is there
    source = Path(str(dataset_dir))
    files = first_channel_files(source, len(spec.channels)) if source.is_dir() else [source]
    if not files:
        raise InputError(f"{source}: it holds no NIfTI, NRRD or MHA scan; give the folder that does")
    for stem, count in Counter(map(volume_stem, files)).items():
        if count > 1:
            raise InputError(f"{source}: {count} scans are called {stem}, so their masks would clash; rename one")
    for file in files:
        check_output(mask := _mask_path(file, output_dir), [file])
        if mask.exists() and read_volume(mask).names != spec.names:  # such as a dataset's own label
            raise InputError(f"{mask}: it would be replaced, and is not this model's mask; choose another --output_dir")
    return [{"image": str(file)} for file in files]


def _mask_path(scan: Path, output_dir: Any) -> Path:
    return Path(str(output_dir), f"{volume_stem(scan)}.nii.gz")


class LoadScand(Transform):
    """Replaces the path in `image` with what the network sees, and adds the way back to the scan's grid."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        path = Path(item["image"])
        scans = [read_volume(file) for file in channel_files(path, len(self.spec.channels))]
        with blaming(path):
            image, placement = preprocess(scans, self.spec, default_threads())
        return {
            **item,
            "image": torch.from_numpy(image),
            "path": path,
            "scan": scans[0].without_voxels(),
            "placement": placement,
        }


def collate_one(items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    (item,) = items  # scans differ in size
    return {key: value[None] if isinstance(value, Tensor) else value for key, value in item.items()}


class TiledInferer(Inferer):
    """Gives each label's logit minus the background's, on the network's own coarse grid."""

    def __init__(self, spec: ModelSpec, spatial_dims: int) -> None:
        self.spec, self.spatial_dims = spec, spatial_dims

    def __call__(self, inputs: Tensor, network: Callable, *args: Any, **kwargs: Any) -> Tensor:
        assert isinstance(network, nn.Module)
        wrapped = VolumeNetwork(network, self.spatial_dims, len(self.spec.labels))

        @torch.no_grad()
        def logits(tile: np.ndarray) -> np.ndarray:
            return wrapped(torch.from_numpy(tile).to(inputs.device)).cpu().numpy()

        margins = [predict_margins(image.cpu().numpy(), self.spec, logits) for image in inputs]
        return torch.from_numpy(np.stack(margins))


class ToMaskd(Transform):
    """Replaces `pred`, alone or as a batch of one, with the label map on the scan's own grid."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        margins = item["pred"].reshape(item["pred"].shape[-4:]).numpy()
        mask, _, findings = postprocess(margins, item["placement"], self.spec, default_threads())
        for finding in findings:
            logger.warning("warning: %s: %s", item["path"], finding.sentence)
        return {**item, "pred": mask}


class SaveMaskd(Transform):
    def __init__(self, spec: ModelSpec, output_dir: Any) -> None:
        self.spec, self.output_dir = spec, output_dir

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        path = _mask_path(item["path"], self.output_dir)
        write_volume(item["scan"].with_labels(np.asarray(item["pred"]), self.spec.names), path)
        logger.info("Wrote %s", path)
        return dict(item)
