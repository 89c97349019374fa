"""nnU-Net's own predictor on a network shaped like TotalSegmentator's 3 mm one.

    nnunet_predictor.py SCAN_OR_FOLDER MASK_OR_FOLDER [cpu|cuda|openvino]

The weights are random and biased to background, so it is a peer for time and memory only.
"""

import os
import sys
from pathlib import Path

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

PATCH, CLASSES = [112, 112, 128], 6
ARCHITECTURE = {
    "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
    "arch_kwargs": {
        "n_stages": 5,
        "features_per_stage": [32, 64, 128, 256, 320],
        "conv_op": "torch.nn.Conv3d",
        "kernel_sizes": [[3, 3, 3]] * 5,
        "strides": [[1, 1, 1]] + [[2, 2, 2]] * 4,
        "n_conv_per_stage": [2] * 5,
        "n_conv_per_stage_decoder": [2] * 4,
        "conv_bias": True,
        "norm_op": "torch.nn.InstanceNorm3d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    },
    "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
}
RESAMPLING = {
    key: value
    for kind in ("data", "seg", "probabilities")
    for key, value in (
        (f"resampling_fn_{kind}", "resample_torch_fornnunet"),
        (f"resampling_fn_{kind}_kwargs", {"is_seg": kind == "seg", "force_separate_z": False, "num_threads": 2}),
    )
}
PLANS = {
    "transpose_forward": [0, 1, 2],
    "transpose_backward": [0, 1, 2],
    "image_reader_writer": "SimpleITKIO",
    "label_manager": "LabelManager",
    "foreground_intensity_properties_per_channel": {
        "0": {"mean": 80.0, "std": 140.0, "percentile_00_5": -1000.0, "percentile_99_5": 1500.0}
    },
    "configurations": {
        "3d_fullres": {
            "preprocessor_name": "DefaultPreprocessor",
            "patch_size": PATCH,
            "spacing": [3.0, 3.0, 3.0],
            "normalization_schemes": ["CTNormalization"],
            "use_mask_for_norm": [False],
            "architecture": ARCHITECTURE,
            **RESAMPLING,
        }
    },
}
DATASET = {
    "channel_names": {"0": "CT"},
    "labels": {"background": 0} | {f"organ_{value}": value for value in range(1, CLASSES)},
    "file_ending": ".nii.gz",
}


class ThroughOpenVino(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        import openvino

        super().__init__()
        converted = openvino.convert_model(network.eval(), example_input=torch.zeros(1, 1, 32, 32, 32))
        converted.reshape([1, 1, *PATCH])
        self.compiled = openvino.compile_model(converted, "CPU", {"PERFORMANCE_HINT": "LATENCY"})

    def forward(self, tile: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.compiled(tile.numpy())[0])


def main(scan: str, mask: str, runtime: str = "cpu") -> None:
    network = get_network_from_plans(*ARCHITECTURE.values(), 1, CLASSES, deep_supervision=False)
    network.decoder.seg_layers[-1].bias.data[0] = 20
    if runtime == "openvino":
        network = ThroughOpenVino(network)
    plans = PlansManager(PLANS)
    device = torch.device("cuda" if runtime == "cuda" else "cpu")
    predictor = nnUNetPredictor(0.8, use_mirroring=False, device=device, allow_tqdm=False)
    configuration = plans.get_configuration("3d_fullres")
    predictor.manual_initialization(network, plans, configuration, [network.state_dict()], DATASET, "peer", None)
    pairs = {str(path): f"{mask}/{path.name}" for path in Path(scan).glob("*")} or {scan: mask}
    predictor.predict_from_files_sequential([[x] for x in pairs], [x.removesuffix(".nii.gz") for x in pairs.values()])


if __name__ == "__main__":
    main(*sys.argv[1:])
