"""Stating nnU-Net's plans as a model file's metadata, or saying why that cannot be done faithfully."""

from collections.abc import Sequence
from typing import Any

from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_trainers.geometry import REORIENT, UNKNOWN, Geometry
from sgunet_plugin.datasets.selection import modality_of
from sgunet_plugin.errors import InputError
from sgunet_plugin.inference.spec import Channel, Label, ModelSpec, NnunetRecipe, Normalisation, Tiling

USE_NNUNET = "predict with nnUNetv2_predict"
TILE_STEP = 0.5
DEFAULT_STEPS = {
    "preprocessor_name": "DefaultPreprocessor",
    "resampling_fn_data": "resample_data_or_seg_to_shape",
    "resampling_fn_data_kwargs": {"is_seg": False, "order": 3, "order_z": 0, "force_separate_z": None},
    "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
    "resampling_fn_probabilities_kwargs": {"is_seg": False, "order": 1, "order_z": 0, "force_separate_z": None},
}
SCHEMES = {
    "ZScoreNormalization": Normalisation("zscore"),
    "NoNormalization": Normalisation("fixed"),
    "RescaleTo01Normalization": Normalisation("rescale"),
    "RGBTo01Normalization": Normalisation("fixed", 0, 255),
}


def model_spec(
    plans: PlansManager,
    configuration: ConfigurationManager,
    dataset: dict[str, Any],
    folds: Sequence[Geometry],
    keep_largest: tuple[tuple[int, ...], ...] = (),
) -> ModelSpec:
    _check_steps(plans, configuration)
    given = dataset.get("channel_names") or dataset["modality"]
    names = [given[index] for index in sorted(given, key=int)]
    channels, normalisations = zip(*(_channel(plans, configuration, *named) for named in enumerate(names)), strict=True)
    labels = plans.get_label_manager(dataset)
    is_2d = len(configuration.patch_size) == 2
    depth, height, width = (1, *configuration.patch_size)[-3:]
    size = (depth, height, width)
    return ModelSpec(
        modality=modality_of(names),
        channels=channels,
        labels=_regions(labels) if labels.has_regions else _labels(labels),
        orientation=_orientation(folds),
        spacing=(plans.original_median_spacing_after_transp[0], *configuration.spacing)[-3:],
        width_mm=(min(fold.width_mm[0] for fold in folds), max(fold.width_mm[1] for fold in folds)),
        tiling=Tiling(size, (max(1, depth * TILE_STEP), height * TILE_STEP, width * TILE_STEP), divisor=size),
        nnunet=NnunetRecipe(normalisations, keep_slices=is_2d, regions=labels.has_regions, keep_largest=keep_largest),
    )


def _check_steps(plans: PlansManager, configuration: ConfigurationManager) -> None:
    if configuration.previous_stage_name is not None:
        raise InputError(
            f"a cascade's second stage needs the first one's masks; export {configuration.previous_stage_name} "
            f"or 3d_fullres, or {USE_NNUNET}"
        )
    for key, default in DEFAULT_STEPS.items():
        if configuration.configuration[key] != default:
            found = configuration.configuration[key]
            raise InputError(f"its plans set {key} to {found}, and only nnU-Net's default is reproduced; {USE_NNUNET}")
    if plans.plans.get("label_manager", "LabelManager") != "LabelManager":
        raise InputError(f"its plans have a label manager of their own; {USE_NNUNET}")


def _orientation(folds: Sequence[Geometry]) -> str:
    found = sorted({orientation for fold in folds for orientation in fold.orientations})
    if UNKNOWN in found:
        raise InputError(f"its training images were not 3D scans with an orientation; {USE_NNUNET}")
    if len(found) > 1:
        mixed = ", ".join(found)
        raise InputError(f"its training scans had mixed orientations ({mixed}); {REORIENT}")
    return found[0]


def _channel(
    plans: PlansManager, configuration: ConfigurationManager, index: int, name: str
) -> tuple[Channel, Normalisation]:
    scheme = configuration.normalization_schemes[index]
    if scheme == "CTNormalization":
        seen = plans.foreground_intensity_properties_per_channel[str(index)]
        window = (seen["percentile_00_5"], seen["percentile_99_5"])
        channel = Channel(name, "hounsfield" if name.casefold() == "ct" else "fixed", window)
        return channel, Normalisation("ct", seen["mean"], seen["std"])
    if scheme not in SCHEMES:
        raise InputError(f"its normalisation, {scheme}, is not one of nnU-Net's own; {USE_NNUNET}")
    masked = scheme == "ZScoreNormalization" and configuration.use_mask_for_norm[index]
    # Nothing is clipped to these windows: the rule only picks which scans are refused.
    channel = (
        Channel(name, "hounsfield", (-1000, 3000)) if name.casefold() == "ct" else Channel(name, "percentile", (0, 100))
    )
    return channel, Normalisation("masked_zscore") if masked else SCHEMES[scheme]


def _labels(manager: LabelManager) -> tuple[Label, ...]:
    names = {min(_values(value)): name for name, value in manager.label_dict.items()}
    return tuple(Label(value, names[value]) for value in range(1, manager.num_segmentation_heads))


def _regions(manager: LabelManager) -> tuple[Label, ...]:
    """Later regions paint over earlier ones, so a label may hold only what is left of its region."""
    regions = [(name, _values(value)) for name, value in manager.label_dict.items() if name != "ignore"]
    regions = [(name, values) for name, values in regions if values != {0}]
    order = [int(value) for value in manager.regions_class_order]
    if 0 in order or len(set(order)) < len(order):
        raise InputError(f"its regions_class_order, {order}, repeats a label or paints background; {USE_NNUNET}")
    labels = []
    for index, (name, values) in enumerate(regions):
        covering = [later for later, its_values in regions[index + 1 :] if its_values & values]
        labels.append(Label(order[index], f"{name} without {' or '.join(covering)}" if covering else name))
    return tuple(labels)


def _values(label: Any) -> set[int]:
    return set(map(int, label if isinstance(label, list | tuple) else [label]))
