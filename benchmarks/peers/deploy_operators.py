"""The Deploy SDK's own operators from DICOM to SEG, with a threshold for a network: `deploy_operators.py STUDY OUT`."""

import sys
from pathlib import Path
from unittest.mock import MagicMock

import sgunet_plugin.deploy.runtime

sgunet_plugin.deploy.runtime.load_sdk()
for name in ("monai_bundle_inference_operator", "monai_seg_inference_operator", "monet_bundle_inference_operator"):
    sys.modules[f"monai.deploy.operators.{name}"] = MagicMock()  # they need torch, which the app's environment lacks

from monai.deploy import operators  # noqa: E402
from monai.deploy.core import Application  # noqa: E402
from monai.deploy.operators.dicom_seg_writer_operator import SegmentDescription  # noqa: E402
from pydicom.sr.codedict import codes  # noqa: E402

study, output = map(Path, sys.argv[1:])
app = Application([""])
studies = operators.DICOMDataLoaderOperator(app, name="load").load_data_to_studies(study)
selected = operators.DICOMSeriesSelectorOperator(app, name="select").filter(None, studies)
image = operators.DICOMSeriesToVolumeOperator(app, name="stack").convert_to_image(selected)
organ = SegmentDescription("Liver", codes.SCT.Organ, codes.SCT.Liver, "threshold", "1")
writer = operators.DICOMSegmentationWriterOperator(
    app, segment_descriptions=[organ], output_folder=output, name="write"
)
writer.process_images((image.asnumpy() > 100).astype("uint8"), selected, output)
