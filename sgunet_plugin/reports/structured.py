"""DICOM structured reports: a result's measurements (TID 1500), and the reason why a study has none."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from highdicom import sr
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from sgunet_plugin import __version__
from sgunet_plugin.imaging.dicom import derived
from sgunet_plugin.imaging.dicom.elements import quiet_pydicom
from sgunet_plugin.imaging.organs import coding
from sgunet_plugin.reports.measurements import OrganMeasurement, Status
from sgunet_plugin.reports.phase import contrast_phase

if TYPE_CHECKING:
    from sgunet_plugin.inference.result import Result

#: DICOM sets aside schemes that start with 99 for private codes.
SCHEME = "99SGUNET"
EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
MILLILITRE, MILLIMETRE = Code("ml", "UCUM", "milliliter"), Code("mm", "UCUM", "millimeter")
PROCEDURES = {"CT": codes.LN.CTUnspecifiedBodyRegion, "MR": codes.LN.MRIUnspecifiedBodyRegion}
INTENSITIES = {
    "CT": (codes.DCM.AttenuationCoefficient, codes.UCUM.HounsfieldUnit),
    "MR": (codes.DCM.MRSignalIntensity, codes.UCUM.ArbitraryUnit),
}
#: A report is no image, and these would not belong to it.
NOT_IN_A_REPORT = ("FrameOfReferenceUID", "PositionReferenceIndicator")


@quiet_pydicom()
def write_report(result: "Result", path: Path, uid_seed: str) -> None:
    """Each organ refers to its segment in the SEG that has the same `uid_seed`."""
    instance, seg = (derived.new_instance(result, k, uid_seed) for k in (derived.Kind.REPORT, derived.Kind.ORGANS))
    slices, modality = result.mask.header.slices, result.modality or ""
    names = derived.label_names(result.mask, {organ.label for organ in result.organs})
    numbers = {label: number for number, label in enumerate(names, 1)}
    source = sr.SourceSeriesForSegmentation(slices[0].key.series_uid)
    algorithm = sr.AlgorithmIdentification(derived.PRODUCT, derived.model_of(result) or __version__)
    groups = []
    for organ in result.organs or [OrganMeasurement(1, names[1], None)]:
        number = numbers[organ.label]
        statuses = dict.fromkeys([organ.status, *[Status.CUT_OFF] * organ.cut_off])  # an edited one may be cut off
        category, kind, side = (code and Code(code.value, "SCT", code.meaning) for code in coding(organ.organ))
        groups.append(
            sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
                sr.TrackingIdentifier(derived.uid_of(seg.SOPInstanceUID, number), names[organ.label]),
                referenced_segment=sr.ReferencedSegment(
                    uid.SegmentationStorage, seg.SOPInstanceUID, number, source_series=source
                ),
                finding_category=category,
                finding_type=kind,
                finding_sites=[sr.FindingSite(kind, side)] if kind else None,
                algorithm_id=algorithm,
                measurements=_measurements(organ, modality),
                qualitative_evaluations=[sr.QualitativeEvaluation(_own("status"), _own(status)) for status in statuses],
            )
        )
    device = sr.DeviceObserverIdentifyingAttributes(derived.uid_of(derived.PRODUCT), derived.PRODUCT)
    observer = sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device))
    (content,) = sr.MeasurementReport(observer, PROCEDURES.get(modality, codes.SCT.ImagingProcedure), groups)
    remarks: list[sr.ContentItem] = [_text(codes.DCM.Comment, derived.RESEARCH_ONLY)]
    remarks.append(_text(_own("source_series"), derived.source_of(result)))
    if modality == "CT":
        remarks.append(sr.CodeContentItem(_own("phase"), _own(contrast_phase(result)), "CONTAINS"))
    remarks += [_text(_own(finding.code), finding.sentence) for finding in result.findings]
    content.ContentSequence.append(_container(EVALUATIONS, remarks, "CONTAINS"))
    images = {image.sop_uid: derived.reference(image, with_frame=False) for image in slices}
    segmentation = derived.item(
        ReferencedSOPClassUID=uid.SegmentationStorage, ReferencedSOPInstanceUID=seg.SOPInstanceUID
    )
    series = {slices[0].key.series_uid: list(images.values()), seg.SeriesInstanceUID: [segmentation]}
    listed = [derived.item(SeriesInstanceUID=key, ReferencedSOPSequence=items) for key, items in series.items()]
    instance.CurrentRequestedProcedureEvidenceSequence = [
        derived.item(StudyInstanceUID=instance.StudyInstanceUID, ReferencedSeriesSequence=listed)
    ]
    _save(instance, uid.EnhancedSRStorage, content, path, [*names.values(), *(f.sentence for f in result.findings)])


@quiet_pydicom()
def write_failure(image: Dataset, reason: str, path: Path) -> None:
    """A plain report in the study of `image`. Its UIDs are always the same for one study and reason."""
    instance = derived.instance_beside(image, [image.StudyInstanceUID, image.get("PatientID"), reason])
    instance.SeriesDescription = f"{derived.PRODUCT} research: no result, see why"
    remarks = [_text(_own("failure"), reason), _text(codes.DCM.Comment, derived.RESEARCH_ONLY)]
    _save(instance, uid.BasicTextSRStorage, _container(_own("no_result"), remarks), path, [reason])


def _measurements(organ: OrganMeasurement, modality: str) -> list[sr.Measurement]:
    intensity, unit = INTENSITIES.get(modality, (_own("intensity"), codes.UCUM.ArbitraryUnit))
    rows = [
        (organ.volume_ml, codes.SCT.Volume, MILLILITRE, None),
        (organ.mean_intensity, intensity, unit, codes.SCT.Mean),
        (organ.median_intensity, intensity, unit, codes.SCT.Median),
        (organ.sd_intensity, intensity, unit, codes.SCT.StandardDeviation),
        (organ.core_intensity, intensity, unit, _own("core")),
        (organ.length_mm, codes.SCT.Length, MILLIMETRE, None),
        (organ.diameter_mm, codes.SCT.Diameter, MILLIMETRE, None),
        (organ.quality, _own("expected_dice"), codes.UCUM.NoUnits, None),
    ]
    return [
        sr.Measurement(name, round(float(value), 2), unit, derivation=derivation)
        for value, name, unit, derivation in rows
        if value is not None
    ]


def _own(name: str) -> Code:
    return Code(str(name), SCHEME, name.replace("_", " ").capitalize())


def _text(name: Code, text: str) -> sr.TextContentItem:
    return sr.TextContentItem(name, text, "CONTAINS")


def _container(name: Code, items: Sequence[Any], relationship: str | None = None) -> sr.ContainerContentItem:
    container = sr.ContainerContentItem(name, is_content_continuous=False, relationship_type=relationship)
    container.ContentSequence = sr.ContentSequence(items)
    return container


def _save(instance: Dataset, sop_class: str, content: Dataset, path: Path, texts: list[str]) -> None:
    document = derived.item(
        SOPClassUID=sop_class,
        Modality="SR",
        ContentDate=instance.SeriesDate,
        ContentTime=instance.SeriesTime,
        CompletionFlag="COMPLETE",
        VerificationFlag="UNVERIFIED",
        PreliminaryFlag="PRELIMINARY",
        PerformedProcedureCodeSequence=[],
        ReferencedPerformedProcedureStepSequence=[],
        CodingSchemeIdentificationSequence=[
            derived.item(CodingSchemeDesignator=SCHEME, CodingSchemeName=f"{derived.PRODUCT}'s own codes")
        ],
    )
    instance.update(document)
    instance.update(content)
    for keyword in NOT_IN_A_REPORT:
        instance.pop(keyword, None)
    derived.save(instance, path, uid.ExplicitVRLittleEndian, dict(enumerate(texts)))
