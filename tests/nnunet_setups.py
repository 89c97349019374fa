"""Tiny nnU-Net plans and preprocessed phantoms, made without the planner's worker processes."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from voxel_orders import ORDERS, reordered

from sgunet_plugin.datasets.phantoms import NAMES, make_phantom, phantom_grid
from sgunet_plugin.imaging.io import write_volume

DATASET = "Dataset001_Phantoms"
GRID = phantom_grid((10, 30, 38), (16.0, 8.0, 8.4))
ORGANS = {"labels": {"background": 0} | {name: value for value, name in NAMES.items()}}
REGIONS = {
    "labels": {"background": 0, "organs": [1, 2, 3, 4], "kidneys": [2, 3], "left_kidney": 3},
    "regions_class_order": [1, 2, 3],
}
IGNORE = 5


def with_ignore(labels):
    return labels | {"labels": labels["labels"] | {"ignore": IGNORE}}


def architecture(dims, residual):
    # The first stage neither mixes nor halves the thick slices, as the planner would have it.
    arguments = {
        "n_stages": 3,
        "features_per_stage": [16, 32, 64],
        "kernel_sizes": [kernel[-dims:] for kernel in ([1, 3, 3], [3, 3, 3], [3, 3, 3])],
        "strides": [stride[-dims:] for stride in ([1, 1, 1], [1, 2, 2], [2, 2, 2])],
        "n_blocks_per_stage" if residual else "n_conv_per_stage": [1, 2, 2],
        "n_conv_per_stage_decoder": [1, 1],
        "conv_op": f"torch.nn.modules.conv.Conv{dims}d",
        "conv_bias": True,
        "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dims}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    name = "ResidualEncoderUNet" if residual else "PlainConvUNet"
    return {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{name}",
        "arch_kwargs": arguments,
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }


def make_plans(
    schemes, spacing=(14.0, 9.0, 9.0), transpose=(0, 1, 2), masked=False, residual=False, reader="SimpleITKIO"
):
    def configuration(name, spacing, patch):
        return {
            "data_identifier": name,
            "preprocessor_name": "DefaultPreprocessor",
            "batch_size": 2,
            "batch_dice": True,
            "patch_size": patch,
            "spacing": list(spacing),
            "normalization_schemes": schemes,
            "use_mask_for_norm": [masked] * len(schemes),
            "architecture": architecture(len(patch), residual),
            **{f"resampling_fn_{kind}": "resample_data_or_seg_to_shape" for kind in orders},
            **{
                f"resampling_fn_{kind}_kwargs": {
                    "is_seg": kind == "seg",
                    "order": order,
                    "order_z": 0,
                    "force_separate_z": None,
                }
                for kind, order in orders.items()
            },
        }

    orders = {"data": 3, "seg": 1, "probabilities": 1}
    intensities = {"mean": 90, "std": 40, "percentile_00_5": -50, "percentile_99_5": 170}
    return {
        "dataset_name": DATASET,
        "plans_name": "nnUNetPlans",
        "image_reader_writer": reader,
        "original_median_spacing_after_transp": list(spacing),
        "transpose_forward": list(transpose),
        "transpose_backward": np.argsort(transpose).tolist(),
        "foreground_intensity_properties_per_channel": {str(index): intensities for index in range(len(schemes))},
        "configurations": {
            "2d": configuration("2d", spacing[1:], [32, 24]),
            "3d_fullres": configuration("3d_fullres", spacing, [8, 32, 24]),
            "3d_lowres": configuration("3d_lowres", [1.3 * mm for mm in spacing], [8, 16, 24])
            | {"next_stage": "3d_cascade_fullres"},
            "3d_cascade_fullres": {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"},
        },
    }


def write_case(folder, seed, channels, order=ORDERS[0], ignore=False):
    """The paths of a phantom's images and mask."""
    scan, mask = make_phantom(seed, GRID)
    if ignore:
        mask.voxels[:, :, :12] = IGNORE
    images = [folder / f"case_{seed}_{channel:04d}.nii.gz" for channel in range(channels)]
    for channel, path in enumerate(images):
        write_volume(reordered(replace(scan, voxels=abs(scan.voxels + 1000)) if channel else scan, order), path)
    write_volume(reordered(mask, order), folder / "gt_segmentations" / f"case_{seed}.nii.gz")
    return list(map(str, images)), str(folder / "gt_segmentations" / f"case_{seed}.nii.gz")


def prepare(*configurations, labels=ORGANS, channels=1, orders=(ORDERS[0],) * 2, **options):
    """Fill the folder that `nnUNet_preprocessed` names, with one case for each voxel order."""
    folder = Path(os.environ["nnUNet_preprocessed"], DATASET)  # noqa: SIM112
    plans = make_plans(["CTNormalization", "ZScoreNormalization"][:channels], **options)
    dataset = labels | {
        "channel_names": dict(zip("01", ["CT", "PET"][:channels], strict=False)),
        "file_ending": ".nii.gz",
    }
    for seed, order in enumerate(orders):
        files = write_case(folder, seed, channels, order, "ignore" in labels["labels"])
        for name in configurations:
            (folder / name).mkdir(exist_ok=True)
            manager = PlansManager(plans)
            arguments = (*files, manager, manager.get_configuration(name), dataset)
            DefaultPreprocessor(False).run_case_save(str(folder / name / f"case_{seed}"), *arguments)
    splits = [{"train": [f"case_{fold}"], "val": [f"case_{1 - fold}"]} for fold in (0, 1)]
    for name, content in {
        "nnUNetPlans": plans,
        "dataset": dataset,
        "dataset_fingerprint": {},
        "splits_final": splits,
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def new_trainer(kind, configuration, fold="all"):
    folder = Path(os.environ["nnUNet_preprocessed"], DATASET)  # noqa: SIM112
    plans, dataset = (json.loads((folder / f"{name}.json").read_text()) for name in ("nnUNetPlans", "dataset"))
    return kind(plans | {"continue_training": False}, configuration, fold, dataset, torch.device("cpu"))


def started(kind, configuration, fold="all"):
    trainer = new_trainer(kind, configuration, fold)
    trainer.on_train_start()
    return trainer


def train_epoch(trainer):
    """An epoch of nnU-Net's loop, without the second that it takes to draw the progress."""
    trainer.on_train_epoch_start()
    outputs = [trainer.train_step(next(trainer.dataloader_train)) for _ in range(trainer.num_iterations_per_epoch)]
    trainer.on_train_epoch_end(outputs)
    with torch.no_grad():
        trainer.on_validation_epoch_start()
        trainer.on_validation_epoch_end([trainer.validation_step(next(trainer.dataloader_val))])
    trainer.current_epoch += 1
    return outputs


def trained(kind, configuration, fold="all"):
    trainer = started(kind, configuration, fold)
    train_epoch(trainer)
    trainer.on_train_end()
    return trainer


def use_folder(folder, monkeypatch):
    for name in ("raw", "preprocessed", "results"):
        monkeypatch.setenv(f"nnUNet_{name}", str(folder / name))
    for name, value in {"nnUNet_n_proc_DA": 0, "SGUNET_EPOCHS": 1, "SGUNET_STEPS_PER_EPOCH": 4}.items():
        monkeypatch.setenv(name, str(value))
    torch.manual_seed(0)
    np.random.seed(0)
