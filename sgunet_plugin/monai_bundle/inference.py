"""The bundle's inference: `sgunet segment`'s own steps, as MONAI transforms around a torch network."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer
from monai.transforms import Transform
from torch import Tensor, nn

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.files import check_output
from sgunet_plugin.imaging.io import read_volume, volume_stem
from sgunet_plugin.inference.channels import channel_files, first_channel_files
from sgunet_plugin.inference.model import open_first_pass
from sgunet_plugin.inference.segmenter import Segmenter
from sgunet_plugin.monai_bundle.config import entry_point
from sgunet_plugin.reports.outputs import Outputs
from sgunet_plugin.startup import keep_freed_memory
from sgunet_plugin.threads import default_threads
from sgunet_plugin.training.network_files import read_trained, with_score_stride
from sgunet_plugin.training.process import checked_device

logger = logging.getLogger(__name__)


class BundleModel:
    """Whatever `--model` names, as a torch network and the segmenter around it."""

    def __init__(self, model: str, device: Any) -> None:
        self.trained, self.device = read_trained(model), checked_device(device)
        self.network = self.trained.build().to(self.device)
        self.spec = with_score_stride(self.trained.spec, self.network)
        threads, embedded = default_threads(), self.trained.first_pass
        first_pass = open_first_pass(embedded, self.spec, threads) if embedded else None
        self.segmenter = Segmenter(self.spec, partial(self.logits, self.network), threads, None, first_pass)

    @torch.no_grad()
    def logits(self, network: nn.Module, tile: np.ndarray) -> np.ndarray:
        return self.trained.for_segmenting(network)(torch.from_numpy(tile).to(self.device)).cpu().numpy()


def run_inference() -> None:
    with entry_point() as parser:
        for name in (name for name in ("dataset_dir", "output_dir") if parser.get_parsed_content(name) is None):
            raise InputError(f"--{name} was not given; add it to the command")
        keep_freed_memory()
        parser.get_parsed_content("evaluator").run()


def list_scans(dataset_dir: Any, output_dir: Any, model: BundleModel) -> list[dict[str, str]]:
    """Every scan in a folder, or one file, after checking that each can have a mask of its own."""
    if dataset_dir is None or output_dir is None:
        return []
    source, spec = Path(str(dataset_dir)), model.spec
    files = first_channel_files(source, len(spec.channels)) if source.is_dir() else [source]
    if not files:
        raise InputError(f"{source}: it holds no NIfTI, NRRD or MHA scan; give the folder that does")
    for stem, count in Counter(map(volume_stem, files)).items():
        if count > 1:
            raise InputError(f"{source}: {count} scans are called {stem}, so their masks would clash; rename one")
    for file in files:
        check_output(_mask_path(file, output_dir), [file])
    return [{"image": str(file)} for file in files]


def _mask_path(scan: Path, output_dir: Any) -> Path:
    return Path(str(output_dir), f"{volume_stem(scan)}.nii.gz")


class LoadScand(Transform):
    """Replaces the path in `image` with what the network sees, and adds the way back to the scan's grid."""

    def __init__(self, model: BundleModel) -> None:
        self.model = model

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        path = Path(item["image"])
        scans = [read_volume(file) for file in channel_files(path, len(self.model.spec.channels))]
        with blaming(path):
            image, prepared = self.model.segmenter.prepare(scans, keep_scan=False)
        return {**item, "image": torch.from_numpy(image), "path": path, "prepared": prepared}


def collate_one(items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    (item,) = items  # scans differ in size
    return {key: value[None] if isinstance(value, Tensor) else value for key, value in item.items()}


class TiledInferer(Inferer):
    """Gives each label's logit minus the background's, on the network's own coarse grid."""

    def __init__(self, model: BundleModel) -> None:
        self.model = model

    def __call__(self, inputs: Tensor, network: Callable, *args: Any, **kwargs: Any) -> Tensor:
        assert isinstance(network, nn.Module)
        segmenter = replace(self.model.segmenter, logits=partial(self.model.logits, network))
        return torch.from_numpy(np.stack([segmenter.predict(image.cpu().numpy()) for image in inputs]))


class ToMaskd(Transform):
    """Replaces `pred`, alone or as a batch of one, with the label map on the scan's own grid, and adds the `result`."""

    def __init__(self, model: BundleModel) -> None:
        self.model = model

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        result = self.model.segmenter.finish(item["pred"].reshape(item["pred"].shape[-4:]).numpy(), item["prepared"])
        return {**item, "pred": result.mask.voxels, "result": result}


class SaveMaskd(Transform):
    def __init__(self, output_dir: Any) -> None:
        self.output_dir = output_dir

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        path, result = _mask_path(item["path"], self.output_dir), item["result"]
        result = replace(result, mask=replace(result.mask, voxels=np.asarray(item["pred"])))
        for finding in Outputs(path).write(volume_stem(path), result).findings:
            logger.warning("warning: %s: %s", item["path"], finding.sentence)
        logger.info("Wrote %s", path)
        return dict(item)
