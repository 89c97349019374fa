"""A MONAI Deploy app of the SDK's own operators: bundle_operator_app.py BUNDLE DICOM MASK.npy"""

import sys
from pathlib import Path

import numpy as np

from sgunet_plugin.deploy.runtime import load_sdk

load_sdk()

from monai.deploy.conditions import CountCondition  # noqa: E402
from monai.deploy.core import Application, Image, IOType, Operator  # noqa: E402
from monai.deploy.operators import (  # noqa: E402
    DICOMDataLoaderOperator,
    DICOMSeriesSelectorOperator,
    DICOMSeriesToVolumeOperator,
)
from monai.deploy.operators.monai_bundle_inference_operator import IOMapping, MonaiBundleInferenceOperator  # noqa: E402

bundle, series, output = map(Path, sys.argv[1:])


class Save(Operator):
    def setup(self, spec):
        spec.input("mask")

    def compute(self, op_input, op_output, context):
        np.save(output, op_input.receive("mask").asnumpy())


class App(Application):
    def compose(self):
        load = DICOMDataLoaderOperator(self, CountCondition(self, 1), input_folder=series, name="load")
        select, stack = (
            DICOMSeriesSelectorOperator(self, name="select"),
            DICOMSeriesToVolumeOperator(self, name="stack"),
        )
        segment = MonaiBundleInferenceOperator(
            self,
            app_context=Application.init_app_context([]),
            input_mapping=[IOMapping("image", Image, IOType.IN_MEMORY)],
            output_mapping=[IOMapping("pred", Image, IOType.IN_MEMORY)],
            bundle_path=bundle,
            name="segment",
        )
        for source, target in ((load, select), (select, stack), (stack, segment), (segment, Save(self, name="save"))):
            self.add_flow(source, target)


App().run()
