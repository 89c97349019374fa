"""Reading a SEG or an RTSTRUCT, whichever program wrote it."""

import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.dataelem import RawDataElement
from pydicom.filereader import read_file_meta_info
from pydicom.pixels import iter_pixels

from sgunet_plugin.errors import InputError
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.dicom.derived import LABEL_VALUE, PRODUCT
from sgunet_plugin.imaging.dicom.drawing import Drawing
from sgunet_plugin.imaging.dicom.elements import numbers, quiet_pydicom, text, unreadable
from sgunet_plugin.imaging.dicom.painting import Shape
from sgunet_plugin.imaging.dicom.stacks import SAME_COSINE
from sgunet_plugin.imaging.io import MAX_LABEL, SUFFIXES
from sgunet_plugin.imaging.resampling import span
from sgunet_plugin.imaging.volume import FINDINGS_NOTE, LPS_TO_RAS, MODEL_NOTE

MAX_INFLATED_BYTES = 2**30
MAX_FRAME_PIXELS = 4096**2
#: The preamble, `DICM`, and the element that gives the length of the other meta elements.
META_START = 144
MAX_OUT_OF_PLANE_MM = 0.5
MAX_COORDINATE_MM = 1e6
CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
TO_RAS = LPS_TO_RAS.diagonal()[:3]
THRESHOLDED = Finding(Code.MASK_THRESHOLDED, "the SEG holds fractions, and only voxels of a half or more were kept")


@quiet_pydicom()
def read_drawing(path: Path) -> Drawing:
    try:
        dataset = _read(path)
        is_seg = "SegmentSequence" in dataset
        if not is_seg and "StructureSetROISequence" not in dataset:
            raise InputError("it is DICOM, but no whole SEG or RTSTRUCT; give the mask, not the scan")
        drawing = _read_seg(dataset) if is_seg else _read_rtstruct(dataset)
        comments = text(dataset, "ImageComments" if is_seg else "StructureSetDescription")
        lines = dict(re.findall(r"(?m)^(\w+): (.*?)\r?$", comments)) if text(dataset, "Manufacturer") == PRODUCT else {}
        notes = {MODEL_NOTE: lines.get("Model", ""), FINDINGS_NOTE: lines.get("Findings", "")}
        spacing = re.fullmatch(r"(\d+\.\d+) mm", lines.get("Spacing", ""))
        return replace(drawing, notes=notes, spacing=float(spacing[1]) if spacing else drawing.spacing)
    except InputError:
        raise
    except Exception as error:  # pydicom fails in many ways, and its messages quote values
        cause = unreadable(error) or "is truncated or corrupt, or lacks its geometry; copy or export it again"
        raise InputError(f"it {cause}") from None


def _read(path: Path) -> Dataset:
    with path.open("rb") as file:
        head = file.read(META_START)
        if head[128:132] == b"DICM":
            meta = read_file_meta_info(path)
            if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
                file.seek(META_START + meta.FileMetaInformationGroupLength)
                inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(), MAX_INFLATED_BYTES)
                if len(inflated) == MAX_INFLATED_BYTES:
                    raise InputError("it inflates past 1 GiB, the limit; export it uncompressed")
        elif head[:2] not in (b"\x02\x00", b"\x08\x00"):
            raise InputError(f"unknown format; give a DICOM SEG or RTSTRUCT, or one of {', '.join(SUFFIXES)}")
    return dcmread(path, force=True)


def _read_rtstruct(dataset: Dataset) -> Drawing:
    """Points, lines and structures that were never drawn have no volume, and are left out."""
    stored = dataset.get_item("ROIContourSequence")
    if isinstance(stored, RawDataElement) and len(stored.value or b"") < stored.length:
        raise EOFError  # pydicom would take what is there
    rois = {int(roi.ROINumber): roi for roi in dataset.StructureSetROISequence}
    shapes: dict[int, list[Shape]] = {}
    for roi in dataset.ROIContourSequence:
        for contour in roi.get("ContourSequence", []):
            kind, points = text(contour, "ContourGeometricType"), _points(contour, "ContourData")
            if kind in CLOSED and len(points) > 2:
                shapes.setdefault(int(roi.ReferencedROINumber), []).append(Shape(points, None, kind == CLOSED[1]))
    every = [shape.points - shape.points[0] for own in shapes.values() for shape in own]
    normal = np.linalg.eigh(sum((points.T @ points for points in every), np.zeros((3, 3))))[1][:, 0]
    if any(np.ptp(points @ normal) > MAX_OUT_OF_PLANE_MM for points in every):
        raise InputError("its contours are not in parallel planes; export them on the scan's slices")
    frames_of_reference = _texts((rois[number] for number in shapes), "ReferencedFrameOfReferenceUID")
    if len(frames_of_reference) > 1:
        raise InputError("its structures are in several frames of reference; export those of one scan")
    labels = _labels(sorted(shapes))
    frames = dataset.get("ReferencedFrameOfReferenceSequence", [])
    studies = [study for frame in frames for study in frame.get("RTReferencedStudySequence", [])]
    series = [one for study in studies for one in study.get("RTReferencedSeriesSequence", [])]
    return Drawing(
        {label: text(rois[number], "ROIName") or f"label_{label}" for number, label in labels.items()},
        {label: shapes[number] for number, label in labels.items()},
        normal,
        _texts(series, "SeriesInstanceUID"),
        frames_of_reference,
        may_skip=text(dataset, "Manufacturer") != PRODUCT,
    )


def _read_seg(dataset: Dataset) -> Drawing:
    kind, size = text(dataset, "SegmentationType"), (dataset.Rows, dataset.Columns)
    background = {0, dataset.get("PixelPaddingValue")} if kind == "LABELMAP" else set()
    segments = {item.SegmentNumber: item for item in dataset.SegmentSequence if item.SegmentNumber not in background}
    labels = _own_labels(segments) or _labels(sorted(segments))
    shared = (dataset.get("SharedFunctionalGroupsSequence") or [Dataset()])[0]
    frames = dataset.PerFrameFunctionalGroupsSequence
    if len(frames) != int(dataset.get("NumberOfFrames") or 1) or size[0] * size[1] > MAX_FRAME_PIXELS:
        raise EOFError

    def group(frame: Dataset, keyword: str) -> Dataset:
        return (frame.get(keyword) or shared.get(keyword))[0]

    shapes: dict[int, list[Shape]] = {label: [] for label in labels.values()}
    normals, findings, whole = [], set(), None
    for frame, pixels in zip(frames, _frames(dataset), strict=True):
        axes = _points(group(frame, "PlaneOrientationSequence"), "ImageOrientationPatient")[::-1]
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        spacing = np.array(numbers(measures := group(frame, "PixelMeasuresSequence"), "PixelSpacing"))
        if not (np.isfinite(axes).all() and abs(axes[0] @ axes[1]) < 0.1 and 0 < spacing.min() <= spacing.max() < 1e3):
            raise EOFError
        steps = axes * spacing.reshape(2, 1)
        corner = _points(group(frame, "PlanePositionSequence"), "ImagePositionPatient")[0] - steps.sum(axis=0) / 2
        normals.append(np.cross(axes[1], axes[0]))
        whole = whole or _cropped(np.ones(size, bool), corner, steps)
        if kind == "LABELMAP":
            parts = {number: pixels == number for number in set(np.unique(pixels).tolist()) - background}
        else:
            most = (dataset.get("MaximumFractionalValue") or 255) if kind == "FRACTIONAL" else 1
            findings |= {THRESHOLDED} if most > 1 and ((pixels > 0) & (pixels < most)).any() else set()
            parts = {group(frame, "SegmentIdentificationSequence").ReferencedSegmentNumber: pixels >= most / 2}
        for number, inside in parts.items():
            shapes[labels[number]] += [_cropped(inside, corner, steps)] if inside.any() else []
    if np.linalg.norm(np.cross(normals, normals[0]), axis=1).max() > SAME_COSINE:
        raise InputError("its frames are not in parallel planes; export it on the scan's slices")
    return Drawing(
        {label: _segment_name(segments[number]) or f"label_{label}" for number, label in labels.items()},
        shapes,
        normals[0] / np.linalg.norm(normals[0]),
        _texts(dataset.get("ReferencedSeriesSequence", []), "SeriesInstanceUID"),
        _texts([dataset], "FrameOfReferenceUID"),
        frame=whole,
        spacing=_length(measures, "SpacingBetweenSlices"),
        thickness=_length(measures, "SliceThickness"),
        findings=tuple(findings),
    )


def _frames(dataset: Dataset) -> Iterator[np.ndarray]:
    if dataset.BitsAllocated != 1 or dataset["PixelData"].is_undefined_length:
        yield from iter_pixels(dataset, raw=True)
        return
    # Frames of single bits do not start on a byte, which pydicom handles only when it unpacks them all at once.
    count, data = dataset.Rows * dataset.Columns, np.frombuffer(dataset.PixelData, np.uint8)
    for start in range(0, count * len(dataset.PerFrameFunctionalGroupsSequence), count):
        bits = np.unpackbits(data[start // 8 : (start + count) // 8 + 1], bitorder="little")
        yield bits[start % 8 :][:count].reshape(dataset.Rows, dataset.Columns)


def _cropped(inside: np.ndarray, corner: np.ndarray, steps: np.ndarray) -> Shape:
    rows, columns = span(inside.any(axis=1)), span(inside.any(axis=0))
    corners = [(row, column) for row in (rows.start, rows.stop) for column in (columns.start, columns.stop)]
    return Shape(corner + np.array(corners) @ steps, inside[rows, columns].copy())


def _segment_name(segment: Dataset) -> str:
    """Some programs label both kidneys `Kidney`, and leave the side to a code."""
    kind = (segment.get("SegmentedPropertyTypeCodeSequence") or [Dataset()])[0]
    sides = _texts(kind.get("SegmentedPropertyTypeModifierCodeSequence", []), "CodeMeaning") & {"Left", "Right"}
    name = text(segment, "SegmentLabel") or text(kind, "CodeMeaning")
    return " ".join([*sides, name]) if name.casefold() == text(kind, "CodeMeaning").casefold() else name


def _own_labels(segments: dict[int, Dataset]) -> dict[int, int]:
    """The label values that we wrote, unless an editor has since added or copied a segment."""
    pattern = re.compile(LABEL_VALUE + r"([1-9][0-9]{0,3})")
    found = {number: pattern.fullmatch(text(segment, "SegmentDescription")) for number, segment in segments.items()}
    labels = {number: int(match[1]) for number, match in found.items() if match}
    return labels if len(set(labels.values())) == len(segments) else {}


def _labels(numbers: list[int]) -> dict[int, int]:
    """The file's own numbers, if a label map can hold them all."""
    fit = all(0 < number <= MAX_LABEL for number in numbers)
    return {number: number if fit else place for place, number in enumerate(numbers, 1)}


def _points(dataset: Dataset, keyword: str) -> np.ndarray:
    points = np.reshape(numbers(dataset, keyword), (-1, 3)) * TO_RAS
    if not (abs(points) < MAX_COORDINATE_MM).all():
        raise ValueError(keyword)
    return points


def _length(dataset: Dataset, keyword: str) -> float:
    return next((abs(number) for number in numbers(dataset, keyword) if np.isfinite(number)), 0)


def _texts(items: Iterable[Dataset], keyword: str) -> frozenset[str]:
    return frozenset(filter(None, (text(item, keyword) for item in items)))
