"""Writing a mask as an RT Structure Set."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydicom import Dataset, uid
from pydicom.charset import default_encoding
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from sgunet_plugin.findings import Finding
from sgunet_plugin.imaging.dicom import derived
from sgunet_plugin.imaging.dicom.contours import outlines
from sgunet_plugin.imaging.dicom.derived import code_item, item, reference
from sgunet_plugin.imaging.dicom.elements import quiet_pydicom
from sgunet_plugin.imaging.dicom.headers import Slice
from sgunet_plugin.imaging.dicom.stacks import usual_gap
from sgunet_plugin.imaging.geometry import label_boxes, slice_voxel_ml
from sgunet_plugin.imaging.organs import ANATOMICAL_STRUCTURE, coding, colour
from sgunet_plugin.imaging.volume import Volume

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result

#: The class by which planning systems expect the study to be named, though the standard has retired it.
STUDY_SOP_CLASS = "1.2.840.10008.3.1.2.3.1"
MAX_DESCRIPTION_BYTES = 1024
CONTOUR_DATA = Tag("ContourData")


@quiet_pydicom()
def write_rtstruct(
    result: "Result | Volume", path: Path, scan: Volume | None = None, uid_seed: str | None = None
) -> Sequence[Finding]:
    """Each ROI's number is its label value. Absent organs are left out, unless all are: a set needs an ROI.

    The mask is put on the slices of `scan`, or of the scan that it came from. Returns the findings in the file.
    """
    result = derived.on_its_scan(result, scan, rtstruct=True)
    mask = derived.mask_of(result)
    slices = mask.header.slices
    contours: dict[int, list[Dataset]] = defaultdict(list)
    volumes: dict[int, float] = defaultdict(float)
    for layer in derived.layers_of(result):
        for value, box in label_boxes(layer.voxels).items():
            inside = layer.voxels[box] == value
            volumes[value] += np.count_nonzero(inside, (1, 2)) @ slice_voxel_ml(mask.grid)[box[0]]
            for index, polygons in sorted(outlines(inside).items()):
                image = slices[box[0].start + index]
                contours[value] += [_contour(image, polygon + (box[1].start, box[2].start)) for polygon in polygons]
    names = derived.label_names(mask, set(contours))
    names = {value: name for value, name in names.items() if value in contours} or names
    dataset, algorithm = derived.new_instance(result, derived.Kind.CONTOURS, uid_seed), derived.algorithm_type(result)
    structure_set = item(
        SOPClassUID=uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        OperatorsName="",
        StructureSetLabel=derived.PRODUCT,
        # Contours on every second slice cannot otherwise be told from those of thicker slices.
        StructureSetDescription=derived.comments(result, MAX_DESCRIPTION_BYTES, Spacing=f"{usual_gap(slices):.4f} mm"),
        StructureSetDate=dataset.SeriesDate,
        StructureSetTime=dataset.SeriesTime,
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[_frame_of_reference(slices)],
        StructureSetROISequence=[
            _roi(value, name, volumes[value], dataset.FrameOfReferenceUID, algorithm) for value, name in names.items()
        ],
        ROIContourSequence=[_roi_contours(value, name, contours[value]) for value, name in names.items()],
        RTROIObservationsSequence=[_observation(value, name) for value, name in names.items()],
    )
    dataset.update(structure_set)
    # With explicit value representations, a contour could not be longer than 64 kB.
    derived.save(dataset, path, uid.ImplicitVRLittleEndian, names)
    return result.findings


def _frame_of_reference(slices: list[Slice]) -> Dataset:
    key = slices[0].key
    series = item(SeriesInstanceUID=key.series_uid, ContourImageSequence=[reference(image) for image in slices])
    study = item(
        ReferencedSOPClassUID=STUDY_SOP_CLASS,
        ReferencedSOPInstanceUID=key.study_uid,
        RTReferencedSeriesSequence=[series],
    )
    return item(FrameOfReferenceUID=key.frame_of_reference, RTReferencedStudySequence=[study])


def _roi(value: int, name: str, ml: float, frame_of_reference: str, algorithm: str) -> Dataset:
    return item(
        ROINumber=value,
        ROIName=name,
        ROIVolume=f"{ml:.2f}" if ml else None,
        ReferencedFrameOfReferenceUID=frame_of_reference,
        ROIGenerationAlgorithm=algorithm,
    )


def _roi_contours(value: int, name: str, contours: list[Dataset]) -> Dataset:
    roi = item(ReferencedROINumber=value, ROIDisplayColor=list(colour(name, value)))
    if contours:
        roi.ContourSequence = contours
    return roi


def _contour(image: Slice, polygon: np.ndarray) -> Dataset:
    axes = image.orientation.reshape(2, 3)[::-1]
    steps = axes * (image.spacing / np.linalg.norm(axes, axis=1))[:, None]
    points = image.position + polygon @ steps
    contour = item(
        ContourImageSequence=[reference(image)],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points),
    )
    # Given as numbers, each coordinate would become an object of pydicom's, at many times the cost.
    text = "\\".join(map(str, points.round(3).ravel().tolist())).encode()
    text += b" " * (len(text) % 2)
    contour[CONTOUR_DATA] = RawDataElement(CONTOUR_DATA, "DS", len(text), text, 0, True, True)
    contour.set_original_encoding(True, True, default_encoding)
    return contour


def _observation(value: int, name: str) -> Dataset:
    category, kind, laterality = coding(name)
    identification = code_item(kind)
    if laterality:
        identification.SegmentedPropertyTypeModifierCodeSequence = [code_item(laterality)]
    return item(
        ObservationNumber=value,
        ReferencedROINumber=value,
        SegmentedPropertyCategoryCodeSequence=[code_item(category)],
        RTROIIdentificationCodeSequence=[identification],
        RTROIInterpretedType="ORGAN" if category == ANATOMICAL_STRUCTURE else "",
        ROIInterpreter="",
    )
