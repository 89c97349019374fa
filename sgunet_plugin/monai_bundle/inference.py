"""The bundle's inference: `sgunet segment`'s own steps, as MONAI transforms around a torch network."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from monai.transforms import MapTransform, Transform
from torch import Tensor, nn

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.files import check_output
from sgunet_plugin.imaging.io import read_volume, volume_stem
from sgunet_plugin.imaging.volume import REVERSE_AXES, Grid, Volume, check_size
from sgunet_plugin.inference.channels import channel_files, first_channel_files
from sgunet_plugin.inference.model import open_first_pass
from sgunet_plugin.inference.segmenter import Segmenter
from sgunet_plugin.inference.shipped import named_path
from sgunet_plugin.inference.spec import ModelSpec
from sgunet_plugin.monai_bundle.config import entry_point
from sgunet_plugin.reports.outputs import Outputs
from sgunet_plugin.startup import keep_freed_memory
from sgunet_plugin.threads import default_threads
from sgunet_plugin.training.network_files import read_trained, with_score_stride
from sgunet_plugin.training.process import checked_device

logger = logging.getLogger(__name__)

MOST_DEPLOY_LABEL = 255


class BundleModel:
    """Whatever `--model` names, as a torch network and the segmenter around it."""

    def __init__(self, model: str, device: Any) -> None:
        self.model, self.device = model, checked_device(device)
        self._open()

    def follow_its_file(self) -> None:
        """MONAI Label keeps a config's components while it trains the bundle."""
        if named_path(self.model).stat().st_mtime_ns != self._modified:
            self._open()

    def _open(self) -> None:
        self.trained = read_trained(self.model)
        self._modified = named_path(self.model).stat().st_mtime_ns
        self.network = self.trained.build().to(self.device).eval()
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


class LoadScand(MapTransform):
    """Replaces `image`, a path or a `MetaTensor`, with what the network sees, and adds the way back to its grid."""

    def __init__(self, model: BundleModel) -> None:
        super().__init__("image")
        self.model = model

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        self.model.follow_its_file()
        if isinstance(item["image"], Tensor):
            origin, scans = "the image", _from_tensor(item["image"], self.model.spec)
        else:
            origin = item["image"]
            scans = [read_volume(file) for file in channel_files(Path(origin), len(self.model.spec.channels))]
        with blaming(origin):
            image, prepared = self.model.segmenter.prepare(scans, keep_scan=False)
        grid = prepared.scan.grid  # MONAI Label looks for the mask's grid here
        meta = {"spatial_shape": grid.shape[::-1], "original_affine": grid.affine @ REVERSE_AXES}
        return {**item, "image": MetaTensor(image, meta=meta), "origin": origin, "prepared": prepared}


def _from_tensor(image: Tensor, spec: ModelSpec) -> list[Volume]:
    """MONAI's axes are ([channel,] column, row, slice)."""
    if not isinstance(image, MetaTensor) or np.array_equal(affine := np.array(image.affine.tolist()), np.eye(4)):
        raise InputError("the image has no geometry; give a path, or a MetaTensor with the scan's affine")
    if max(spec.names) > MOST_DEPLOY_LABEL and "row_pixel_spacing" in image.meta:
        raise InputError(f"MONAI Deploy cannot hold labels over {MOST_DEPLOY_LABEL}; renumber them with --labels")
    if "row_pixel_spacing" in image.meta:  # MONAI Deploy's affine swaps the sides of a pixel
        sides = [float(image.meta[f"{side}_pixel_spacing"]) for side in ("col", "row")]
        affine[:3, :2] *= sides / np.linalg.norm(affine[:3, :2], axis=0)
    channels = image.as_tensor().cpu().numpy().reshape(-1, *image.shape[-3:])
    grid, modality = Grid(check_size(channels.shape[1:]), affine @ REVERSE_AXES), image.meta.get("Modality")
    return [Volume(np.ascontiguousarray(channel.T), grid, modality=modality) for channel in channels]


def collate_one(items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    (item,) = items  # scans differ in size
    return {key: value[None] if isinstance(value, Tensor) else value for key, value in item.items()}


class TiledInferer(Inferer):
    """Gives each label's logit minus the background's, on the network's own coarse grid."""

    def __init__(self, model: BundleModel) -> None:
        self.model = model

    def __call__(self, inputs: Tensor, network: Callable, *args: Any, **kwargs: Any) -> Tensor:
        assert isinstance(network, nn.Module)
        if isinstance(network, torch.jit.ScriptModule):  # MONAI Deploy prefers a model.ts, which lacks the coarse grid
            network = self.model.network
        segmenter = replace(self.model.segmenter, logits=partial(self.model.logits, network))
        return torch.from_numpy(np.stack([segmenter.predict(image) for image in inputs.numpy(force=True)]))


class ToMaskd(MapTransform):
    """Replaces `pred`, alone or as a batch of one, with the (1, column, row, slice) label map on the scan's own grid.

    It adds the whole `segmented` result, and the findings as `result`, which MONAI Label returns to its client.
    """

    def __init__(self, model: BundleModel) -> None:
        super().__init__("pred")
        self.model = model

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        result = self.model.segmenter.finish(item["pred"].reshape(item["pred"].shape[-4:]).numpy(), item["prepared"])
        findings = {"findings": msgspec.to_builtins(list(result.findings))}
        return {**item, "pred": result.mask.voxels.T[None], "segmented": result, "result": findings}


class SaveMaskd(Transform):
    """Logs the findings. With no `output_dir`, as under MONAI Label and MONAI Deploy, it saves nothing."""

    def __init__(self, output_dir: Any) -> None:
        self.output_dir = output_dir

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        result = item["segmented"]
        if self.output_dir is not None:
            path = _mask_path(Path(item["origin"]), self.output_dir)
            result = replace(result, mask=replace(result.mask, voxels=np.asarray(item["pred"])[0].T))
            result = Outputs(path).write(volume_stem(path), result)
            logger.info("Wrote %s", path)
        for finding in result.findings:
            logger.warning("warning: %s: %s", item["origin"], finding.sentence)
        return dict(item)
