"""A DICOM secondary capture of the preview and the numbers, for viewers that show neither a SEG nor a report."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from pydicom import FileMetaDataset, uid

from sgunet_plugin.imaging.dicom import derived
from sgunet_plugin.imaging.dicom.elements import quiet_pydicom
from sgunet_plugin.imaging.organs import colour
from sgunet_plugin.reports.measurements import OrganMeasurement, Status
from sgunet_plugin.reports.phase import Phase, contrast_phase
from sgunet_plugin.reports.preview import BORDER, FAINT_TEXT, TEXT, WARNING_TEXT, draw_preview

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result

FONT_SIZE, LINE_PIXELS, NAME_PIXELS, LINE_CHARACTERS = 17, 25, 250, 135
MAX_ROWS, MAX_NAME_CHARACTERS = 150, 26
MAX_COMMENT_BYTES = 10240
#: Each heading, and the field and decimals below it. `{}` is the unit of intensity.
COLUMNS = {
    "Volume (ml)": ("volume_ml", 1),
    "Mean{}": ("mean_intensity", 0),
    "Core{}": ("core_intensity", 0),
    "Length (mm)": ("length_mm", 0),
    "Diameter (mm)": ("diameter_mm", 0),
    "Expected Dice": ("quality", 2),
}
STATUS_WORDS = {Status.CUT_OFF: "cut off", Status.OUTSIDE: "not in scan", Status.ABSENT: "not found"}


@quiet_pydicom()
def write_capture(result: "Result", path: Path, uid_seed: str) -> None:
    dataset = derived.new_instance(result, derived.Kind.PREVIEW, uid_seed)
    slices = result.mask.header.slices
    images = [derived.reference(image, with_frame=False) for image in {s.sop_uid: s for s in slices}.values()]
    capture = derived.item(
        SOPClassUID=uid.SecondaryCaptureImageStorage,
        Modality="OT",
        ConversionType="WSD",
        ImageType=["DERIVED", "SECONDARY"],
        PatientOrientation="",
        BodyPartExamined="ABDOMEN",
        BurnedInAnnotation="NO",
        ImageComments=derived.comments(result, MAX_COMMENT_BYTES),
        SourceImageSequence=images,
        ReferencedSeriesSequence=[
            derived.item(SeriesInstanceUID=slices[0].key.series_uid, ReferencedInstanceSequence=images)
        ],
    )
    dataset.update(capture)
    del dataset.FrameOfReferenceUID, dataset.PositionReferenceIndicator
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(np.asarray(draw_capture(result)), "RGB", 8, generate_instance_uid=False)
    derived.save(dataset, path, uid.ExplicitVRLittleEndian, {})


def draw_capture(result: "Result") -> Image.Image:
    """The source and the model, the preview, a table of the organs, and the findings."""
    assert result.scan
    preview, organs = draw_preview(result.scan, result.mask), result.organs[:MAX_ROWS]
    notes = [f"{one.sentence[0].upper()}{one.sentence[1:]}." for one in result.findings]
    if any(organ.cut_off for organ in organs):
        notes.append("An organ that is cut off reaches the edge of the scan, so it is larger than measured.")
    lines = [line for note in notes for line in textwrap.wrap(note, LINE_CHARACTERS)]
    top = 2 * LINE_PIXELS + preview.height
    picture = Image.new("RGB", (preview.width, top + (len(organs) + len(lines) + 3) * LINE_PIXELS))
    picture.paste(preview, (0, 2 * LINE_PIXELS))
    draw = ImageDraw.Draw(picture)
    draw.font = ImageFont.load_default(FONT_SIZE)
    phase, model = contrast_phase(result), derived.model_of(result)
    source = f"series {derived.source_of(result)}" + ("" if phase == Phase.UNKNOWN else f", {phase} phase")
    draw.text((BORDER, BORDER), f"{derived.PRODUCT}: {source}" + (f", model {model}" if model else ""), TEXT)
    draw.text((picture.width - BORDER, BORDER), derived.RESEARCH_ONLY, WARNING_TEXT, anchor="ra")

    columns = {h: c for h, c in COLUMNS.items() if any(getattr(organ, c[0]) is not None for organ in organs)}
    headings = [heading.format(" (HU)" if result.modality == "CT" else "") for heading in columns]
    _draw_row(draw, top, "", ["Status", *headings], FAINT_TEXT)
    for row, organ in enumerate(organs, 1):
        y, name = top + row * LINE_PIXELS, organ.organ.replace("_", " ")[:MAX_NAME_CHARACTERS]
        draw.rectangle((BORDER, y + 4, BORDER + 12, y + 16), colour(organ.organ, organ.label))
        cells = [STATUS_WORDS.get(organ.status, organ.status), *(_cell(organ, *column) for column in columns.values())]
        _draw_row(draw, y, name, cells, TEXT if organ.volume_ml else FAINT_TEXT)
    for row, line in enumerate(lines, len(organs) + 2):
        draw.text((BORDER, top + row * LINE_PIXELS), line, WARNING_TEXT)
    return picture


def _cell(organ: OrganMeasurement, field: str, decimals: int) -> str:
    value = getattr(organ, field)
    return (
        ""
        if value is None
        else "> " * (organ.cut_off and field in ("volume_ml", "length_mm")) + f"{value:.{decimals}f}"
    )


def _draw_row(draw: ImageDraw.ImageDraw, y: int, name: str, cells: list[str], ink: tuple[int, int, int]) -> None:
    width = (draw.im.size[0] - NAME_PIXELS - BORDER) // (len(COLUMNS) + 1)
    draw.text((BORDER + 20, y), name, ink)
    for place, cell in enumerate(cells, 1):
        draw.text((NAME_PIXELS + place * width, y), cell, ink, anchor="ra")
