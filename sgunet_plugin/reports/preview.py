"""A picture from which a person can judge a mask at a glance."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sgunet_plugin.files import atomic_output
from sgunet_plugin.findings import codes
from sgunet_plugin.imaging.geometry import label_boxes, on_grid
from sgunet_plugin.imaging.organs import colour
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.reports.planes import choose_view, sample_plane

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result

PANEL_PIXELS = 360
BORDER = 22
OUTLINE_PIXELS = 2
FONT_SIZE = 14
LEGEND_CELL = (228, 22)
TEXT, FAINT_TEXT, WARNING_TEXT = (235, 235, 235), (140, 140, 140), (255, 190, 70)
SOFT_TISSUE_HU = (-160.0, 240.0)
#: A scan of unknown modality is shown as CT if it reaches down to fat's Hounsfield units.
FAT_HU = -90
#: The RAS axes across and down the axial, coronal and sagittal panels.
PLANES = ((0, 1), (0, 2), (1, 2))
#: The side of the patient at the high and the low end of each RAS axis.
SIDES = ("RL", "AP", "SI")


def write_preview(result: "Result", path: Path, **options: Any) -> None:
    """`options` are Pillow's, for the format that the suffix names."""
    assert result.scan
    with atomic_output(path) as partial:
        draw_preview(result.scan, result.mask).save(partial, **options)


def draw_preview(scan: Volume, mask: Volume) -> Image.Image:
    """Axial, coronal and sagittal planes through the organs, at one scale, with outlines, legend and findings."""
    mask = on_grid(mask, scan.grid)
    boxes = label_boxes(mask.voxels)
    view = choose_view(mask, boxes)
    pixel_mm = float((view.high - view.low).max()) / PANEL_PIXELS
    planes = [sample_plane(scan, mask.voxels, view, across, down, pixel_mm) for across, down in PLANES]
    window = window_of(scan.modality, np.concatenate([values[::4, ::4].ravel() for values, _ in planes]))
    names = {label: mask.names.get(label, "") for label in sorted({*mask.names, *boxes} - {0})}
    palette = np.zeros((max(names, default=0) + 1, 3), np.uint8)
    for label, name in names.items():
        palette[label] = colour(name, label)

    cell_width = PANEL_PIXELS + 2 * BORDER
    panels_height = max(len(labels) for _, labels in planes) + 2 * BORDER
    columns = len(PLANES) * cell_width // LEGEND_CELL[0]
    legend_height = (-(-len(names) // columns) + bool(mask.findings)) * LEGEND_CELL[1] + BORDER // 2
    picture = Image.new("RGB", (len(PLANES) * cell_width, panels_height + legend_height))
    draw = ImageDraw.Draw(picture)
    draw.font = ImageFont.load_default(FONT_SIZE)
    for place, ((values, labels), axes) in enumerate(zip(planes, PLANES, strict=True)):
        panel = _panel(values, labels, window, palette)
        x, y = place * cell_width + cell_width // 2, panels_height // 2
        picture.paste(panel, (x - panel.width // 2, y - panel.height // 2))
        _draw_sides(draw, x, y, panel.size, axes)
    _draw_legend(draw, panels_height, columns, names, set(boxes))
    if mask.findings:
        draw.text((BORDER, picture.height - BORDER), f"Findings: {codes(mask.findings)}", WARNING_TEXT, anchor="lm")
    return picture


def window_of(modality: str | None, samples: np.ndarray) -> tuple[float, float]:
    finite = samples[np.isfinite(samples)]
    low, high = np.percentile(finite, (0.5, 99.5)).tolist() if finite.size else (0, 0)
    if modality == "CT" or (modality is None and low <= FAT_HU):
        return SOFT_TISSUE_HU
    return low, high if high > low else low + 1


def grey_levels(values: np.ndarray, window: tuple[float, float]) -> np.ndarray:
    low, high = window
    return np.fmin(np.fmax((values - low) * (255 / (high - low)), 0), 255).astype(np.uint8)  # fmax turns NaN black


def outline_of(labels: np.ndarray, width: int) -> np.ndarray:
    around = np.lib.stride_tricks.sliding_window_view(np.pad(labels, width), labels.shape)
    outline = np.zeros(labels.shape, bool)
    for shifted in (*around[width], *around[:, width]):
        outline |= shifted != labels
    return outline & (labels > 0)


def _panel(values: np.ndarray, labels: np.ndarray, window: tuple[float, float], palette: np.ndarray) -> Image.Image:
    pixels = np.repeat(grey_levels(values, window)[..., None], 3, axis=2)
    outline = outline_of(labels, OUTLINE_PIXELS)
    pixels[outline] = palette[labels[outline]]
    return Image.fromarray(pixels)


def _draw_sides(draw: ImageDraw.ImageDraw, x: int, y: int, size: tuple[int, int], axes: tuple[int, int]) -> None:
    dx, dy = ((length + BORDER) // 2 for length in size)
    places = ((x - dx, y), (x + dx, y), (x, y - dy), (x, y + dy))
    for place, letter in zip(places, SIDES[axes[0]] + SIDES[axes[1]], strict=True):
        draw.text(place, letter, TEXT, anchor="mm")


def _draw_legend(draw: ImageDraw.ImageDraw, top: int, columns: int, names: Mapping[int, str], found: set[int]) -> None:
    width, height = LEGEND_CELL
    for place, (label, name) in enumerate(names.items()):
        x, y = BORDER + place % columns * width, top + place // columns * height + height // 2
        swatch = colour(name, label)
        draw.rectangle((x, y - 6, x + 12, y + 6), swatch if label in found else None, swatch)
        text = " ".join(f"{label} {name[:60]}".replace("_", " ").split())
        suffix = "" if label in found else " (not found)"
        while draw.textlength(text + suffix) > width - BORDER - 4:
            text = text.removesuffix("…")[:-1] + "…"
        draw.text((x + 18, y), text + suffix, TEXT if label in found else FAINT_TEXT, anchor="lm")
