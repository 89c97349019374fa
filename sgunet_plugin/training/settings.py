"""Everything that a user can choose about a training run, checked in one place."""

import re
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from sgunet_plugin.errors import InputError
from sgunet_plugin.inference.shipped import SHIPPED
from sgunet_plugin.inference.spec import Record
from sgunet_plugin.training.augmentation import AnyChange
from sgunet_plugin.training.augmentation.change import Share
from sgunet_plugin.training.augmentation.cutting import Amount, Cutting
from sgunet_plugin.training.recipes import RECIPES, Recipe

Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0)]

PATH_LISTS = ("dataset_dir", "extra_dataset_dir", "background", "unlabelled")
MODELS = ("pretrained", "teacher", "first_pass")
#: Where a run takes place, which says nothing about its result.
PLACE = ("output_dir", "device", "workers")
#: These shape the model file and not the weights, so a run may change them when it resumes.
FINISHING = ("first_pass", "tile_step", "piece_rules", "licence")


class Settings(Record, frozen=True, kw_only=True, omit_defaults=True):
    """The bundle's page explains each. One that is None follows the preset, the pretrained model or the data."""

    dataset_dir: tuple[str, ...] = ()
    extra_dataset_dir: tuple[str, ...] = ()
    background: tuple[str, ...] = ()
    unlabelled: tuple[str, ...] = ()
    source_weights: dict[str, Positive] = {}
    fold: Annotated[int, Meta(ge=0)] | str = 0
    train_on_all: tuple[str, ...] = ()
    labels: dict[str, list[str]] = {}
    auxiliary_labels: dict[str, list[str]] = {}

    preset: Literal["fast", "paper", "vnet", "first_pass"] = "fast"
    network: str | None = None
    network_options: dict[str, Any] = {}
    convolution: Literal["ultralight", "vanilla", "asymmetric", "separable"] | None = None
    delta: Annotated[float, Meta(gt=0, le=1)] | None = None
    spatial_dims: Literal[2, 3] | None = None
    pretrained: str | None = None
    teacher: str | None = None

    spacing: tuple[Positive, Positive, Positive] | None = None
    thinnest_slice_mm: Positive | None = None
    window: tuple[float, float] | None = None
    patch_size: tuple[Count, Count, Count] | None = None
    patch: dict[str, float] = {}
    augmentations: tuple[AnyChange, ...] | None = None

    epochs: Count | None = None
    minutes: Positive | None = None
    steps_per_epoch: Count = 50
    val_interval: Count = 4
    batch_size: Count | None = None
    optimizer: Literal["muon", "adam"] | None = None
    learning_rate: Positive | None = None
    warm_up: Share | None = None
    decay: Share | None = None
    frozen_norms: Share | None = None
    seed: Annotated[int, Meta(ge=0)] = 0

    #: A config's declaration of the loss that replaces ours.
    loss: dict[str, Any] | None = None
    alpha: Amount | None = None
    dice: Amount | None = None
    saae: bool = True
    shape_loss: Literal["saae", "autoencoder", "gan"] | None = None
    shape_options: dict[Literal["width", "longest_side", "interval"], Count] = {}
    theta1: Amount | None = None
    theta2: Amount | None = None
    ramp: tuple[Share, Share] | None = None

    first_pass: str | None = None
    tile_step: Annotated[float, Meta(ge=0.125, le=1)] = 0.75
    piece_rules: dict[str, dict[str, Any]] | None = None
    licence: str | None = None

    output_dir: str | None = None
    device: str | None = None
    workers: Annotated[int, Meta(ge=0)] | None = None

    @property
    def recipe(self) -> Recipe:
        """The preset's, with what was chosen in place of its own."""
        preset = RECIPES[self.preset]
        chosen = {f.name: value for f in fields(preset) if (value := getattr(self, f.name, None)) is not None}
        chosen["network_options"] = {**preset.network_options, **self.network_options}
        return replace(
            preset, **chosen, cutting=msgspec.convert(msgspec.to_builtins(preset.cutting) | self.patch, Cutting)
        )

    def chosen(self) -> dict[str, Any]:
        """As plain values, those that are not at their default. They repeat the run, in any place."""
        return {name: value for name, value in msgspec.to_builtins(self).items() if name not in PLACE}

    def differences(self, earlier: "Settings") -> list[str]:
        """The settings that keep a run from resuming. Data may have moved, and is compared by its content."""
        names = (name for name in self.__struct_fields__ if name not in (*PLACE, *PATH_LISTS, *FINISHING))
        return [name for name in names if getattr(self, name) != getattr(earlier, name)]

    def require(self, *names: str) -> None:
        for name in (name for name in names if not getattr(self, name)):
            raise InputError(f"--{name} was not given; add it to the command")


def parse_settings(given: Mapping[str, Any]) -> Settings:
    """From values as a command line or a config gives them."""
    values = {name: value for name, value in given.items() if value is not None}
    for name, value in values.items():
        if name in PATH_LISTS:
            whole = isinstance(value, str | Path) and Path(value).exists()
            values[name] = [_absolute(item) for item in ([value] if whole else _items(value))]
        elif name in MODELS:
            values[name] = value if value in SHIPPED else _absolute(value)
        elif name in ("labels", "auxiliary_labels"):
            values[name] = _label_groups(value)
        elif name == "train_on_all":
            values[name] = _items(value)
        elif name == "network_options":
            values[name] = msgspec.json.decode(msgspec.json.encode(value))  # tuples become lists, as when saved
        elif name in ("output_dir", "device"):
            values[name] = str(value)
    try:
        settings = msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(_explained(str(error), values)) from None
    try:
        _ = settings.recipe
    except msgspec.ValidationError as error:
        raise InputError(f"--train#patch: {error}") from None
    if settings.epochs and settings.minutes:
        raise InputError("both --epochs and --minutes were given; choose one")
    if settings.window and settings.window[0] >= settings.window[1]:
        raise InputError(f"--window is {settings.window}; give the lowest Hounsfield unit, then the highest")
    if settings.pretrained and settings.network:
        raise InputError("--pretrained brings its own network; leave out --network")
    return settings


def _explained(problem: str, values: Mapping[str, Any]) -> str:
    match = re.fullmatch(r"(.*?) - at (?:`key` in )?`\$\.(\w+)(.*)`", problem, re.DOTALL)
    if not match:
        return f"a setting is wrong: {problem}"
    cause, name, part = match.groups()
    shown = "" if part else f" is {values[name]!r}"
    return f"--{name}{part}{shown}: {cause.replace('`', '')}; see the bundle's docs/README.md for what it takes"


def _absolute(path: Any) -> str:
    return str(Path(str(path)).expanduser().absolute())


def _items(listed: Any) -> list[str]:
    """The command line gives `a,b` as a tuple or as text, depending on the characters in it."""
    items = listed if isinstance(listed, list | tuple) else str(listed).strip("[]").split(",")
    return [str(item).strip() for item in items if str(item).strip()]


def _label_groups(labels: Any) -> dict[str, list[str]]:
    """`liver,kidney=left_kidney+right_kidney`, or the same as a list or a mapping."""
    if isinstance(labels, Mapping):
        return {str(name): _items(sources) for name, sources in labels.items()}
    groups = {}
    for item in _items(labels):
        name, _, sources = item.partition("=")
        if name.strip() in groups:
            raise InputError(f"label {name!r} is listed twice; merge with NAME=A+B")
        groups[name.strip()] = [source.strip() for source in (sources or name).split("+")]
    return groups
