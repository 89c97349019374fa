"""All that the bundle's configs name. The work is done by `training` and `inference`; this only adapts it to MONAI."""

from sgunet_plugin.monai_bundle.config import bundle_root, check_overrides
from sgunet_plugin.monai_bundle.inference import (
    BundleModel,
    LoadScand,
    SaveMaskd,
    TiledInferer,
    ToMaskd,
    collate_one,
    list_scans,
    run_inference,
)
from sgunet_plugin.monai_bundle.training import Trainer, network, run_evaluation, run_training

__all__ = [
    "BundleModel",
    "LoadScand",
    "SaveMaskd",
    "TiledInferer",
    "ToMaskd",
    "Trainer",
    "bundle_root",
    "check_overrides",
    "collate_one",
    "list_scans",
    "network",
    "run_evaluation",
    "run_inference",
    "run_training",
]
