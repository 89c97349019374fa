"""What a model file says about itself: everything but the network that is needed to segment a scan."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from sgunet_plugin.errors import InputError

FORMAT_VERSION = 2
METADATA_KEY = "sgunet"
POSE_OUTPUTS = 4
OPPOSITE = dict(zip("RLAPSI", "LRPAIS", strict=True))

Finite = Annotated[float, Meta(ge=-1e12, le=1e12)]
Millimetres = Annotated[float, Meta(ge=1e-4, le=1e4)]
Voxels = Annotated[int, Meta(ge=1, le=4096)]


class Record(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A part of the metadata. msgspec checks its types and ranges on reading."""


class Channel(Record, frozen=True):
    """One input image, whose `window` is mapped to 0–1.

    The window is in Hounsfield units, which are checked; in `fixed` units, which are not; or in `percentile`s.
    """

    name: str
    rule: Literal["hounsfield", "fixed", "percentile"]
    window: tuple[Finite, Finite]

    def __post_init__(self) -> None:
        low, high = self.window
        if low >= high or (self.rule == "percentile" and not 0 <= low < high <= 100):
            raise ValueError(f"{self.window} is not a {self.rule} window")


class Quality(Record, frozen=True):
    """The expected Dice is one, less `error`, less each piece of evidence times its weight. Under `lowest` is low."""

    error: Finite
    doubt: Finite
    disagreement: Finite
    lowest: Finite


class Label(Record, frozen=True):
    """One output, and its postprocessing.

    `bias` is added to its scores. Pieces with less than `min_share` of the main piece's summed scores are dropped. So
    is the whole label if the network is sure of under `min_ml` of the main piece (of none, if the scan's edge cuts it).
    If it is sure of under `min_sure` of what is kept, the user is warned.
    An `open_ended` label, such as the aorta, goes on along the body, so it does not show where the organs are.
    """

    value: Annotated[int, Meta(ge=1, le=65535)]
    name: str
    min_share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    min_ml: Annotated[float, Meta(ge=0)] = 0.0
    bias: Annotated[float, Meta(ge=-3, le=3)] = 0.0
    min_sure: Annotated[float, Meta(ge=0, le=1)] = 0.0
    open_ended: bool = False
    quality: Quality | None = None


class Tiling(Record, frozen=True):
    """Tiles are at most `size`, a multiple of `divisor`, and up to `step` apart. Scores are `stride` times coarser."""

    size: tuple[Voxels, Voxels, Voxels]
    step: tuple[float, float, float]
    divisor: tuple[Voxels, Voxels, Voxels]
    stride: tuple[Voxels, Voxels, Voxels] = (1, 1, 1)

    def __post_init__(self) -> None:
        for size, step, divisor, stride in zip(self.size, self.step, self.divisor, self.stride, strict=True):
            if size % divisor or divisor % stride or not size / 8 <= step <= size:
                raise ValueError("the tiles' size, step, divisor and stride do not fit together")


class Normalisation(Record, frozen=True):
    """One of nnU-Net's schemes. `ct` clips to the channel's window; it and `fixed` then use `mean` and `std`."""

    scheme: Literal["ct", "fixed", "zscore", "masked_zscore", "rescale"]
    mean: Finite = 0.0
    std: Annotated[float, Meta(ge=0, le=1e12)] = 1.0


class NnunetRecipe(Record, frozen=True):
    """Crop, normalise and resample as nnU-Net does, instead of mapping each window to 0–1.

    With `keep_slices` the first axis is not resampled. With `regions`, the last label to beat the background wins.
    Then, for each group of values in `keep_largest` in turn, only the largest piece of their union is kept.
    """

    normalisations: tuple[Normalisation, ...]
    keep_slices: bool = False
    regions: bool = False
    keep_largest: Annotated[tuple[tuple[Annotated[int, Meta(ge=1, le=65535)], ...], ...], Meta(max_length=512)] = ()


class ModelSpec(Record, frozen=True):
    """The network takes (1, channels, *space) and returns logits for the background and then each label.

    `orientation` names where each spatial axis points, slowest first, and `spacing` is in the same order.
    `width_mm` is the range of the training scans' left-right or front-back size, whichever is greater.
    `narrowest_mm` is the shortest side of any of their slices. With `pose`, as in a first pass, further outputs
    exceed the background's logit by the log-odds that each axis is reversed, and the logarithm of the body's size.
    Slices from `thinnest_slice_mm` up to the spacing are kept as they are. A model that trained on
    coronal slabs takes them down to `thinnest_slab_mm`.
    """

    modality: str
    channels: Annotated[tuple[Channel, ...], Meta(min_length=1)]
    labels: Annotated[tuple[Label, ...], Meta(min_length=1)]
    orientation: str
    spacing: tuple[Millimetres, Millimetres, Millimetres]
    width_mm: tuple[Millimetres, Millimetres]
    tiling: Tiling
    narrowest_mm: Annotated[float, Meta(ge=0, le=1e4)] = 0.0
    licence: str = "Not stated. Weights inherit the terms of the data that they were trained on."
    nnunet: NnunetRecipe | None = None
    pose: bool = False
    thinnest_slice_mm: Millimetres | None = None
    thinnest_slab_mm: Millimetres | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        axes = {frozenset((code, OPPOSITE.get(code))) for code in self.orientation if code in OPPOSITE}
        if len(self.orientation) != 3 or len(axes) != 3:
            raise ValueError(f"{self.orientation!r} is not an orientation such as 'SPL'")
        if len(self.names) != len(self.labels):
            raise ValueError("two labels have the same value")
        if self.nnunet and len(self.nnunet.normalisations) != len(self.channels):
            raise ValueError("each channel needs one normalisation")

    @property
    def names(self) -> dict[int, str]:
        return {label.value: label.name for label in self.labels}

    @property
    def outputs(self) -> int:
        """Not counting the background."""
        return len(self.labels) + POSE_OUTPUTS * self.pose


class _Version(msgspec.Struct):
    format_version: int = FORMAT_VERSION


def encode_spec(spec: ModelSpec) -> str:
    return msgspec.json.encode(msgspec.structs.replace(spec, format_version=FORMAT_VERSION)).decode()


def check_version(version: object) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade sgunet"
        )


def decode_spec(text: str) -> ModelSpec:
    try:
        check_version(msgspec.json.decode(text, type=_Version).format_version)
        return msgspec.json.decode(text, type=ModelSpec)
    except msgspec.DecodeError as error:
        raise InputError(f"its metadata is damaged ({error}); export it again") from None
