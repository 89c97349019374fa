"""The application's graph. Its operators run the code of `sgunet segment`.

The SDK's own DICOM operators are not used: they swap non-square pixel spacing, take the type of the first slice for
all, overlook missing slices and fail on an empty SeriesNumber.
"""

from pathlib import Path
from typing import Any

from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Operator, OperatorSpec

from sgunet_plugin.errors import failure_line
from sgunet_plugin.files import check_writable
from sgunet_plugin.imaging.dicom.series import choose_series, find_series, numbered
from sgunet_plugin.inference.job import segment_scan
from sgunet_plugin.inference.scans import Scan
from sgunet_plugin.inference.shipped import model_path
from sgunet_plugin.reports.outputs import Outputs

NAME = "segmentation"


class _Step(Operator):
    """Holoscan would log an operator's exception as pages of traceback, so it is kept for the application to raise."""

    error: Exception | None = None

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        try:
            self.work(op_input, op_output)
        except Exception as error:
            self.error = error

    def work(self, op_input: Any, op_output: Any) -> None:
        raise NotImplementedError


class SelectSeriesOperator(_Step):
    """Emits `scans`, a list of the chosen series."""

    def __init__(self, fragment: Any, *conditions: Any, source: Path, series: str | None, name: str) -> None:
        self._source, self._series = source, series
        super().__init__(fragment, *conditions, name=name)

    def setup(self, spec: OperatorSpec) -> None:
        spec.output("scans")

    def work(self, op_input: Any, op_output: Any) -> None:
        found = find_series(self._source)
        chosen, numbers = choose_series(found, self._series), {one: n for n, one in numbered(found).items()}
        names = [f"{NAME}_series{numbers[one]}" for one in chosen] if len(chosen) > 1 else [NAME]
        op_output.emit([Scan(n, self._source, series=one) for n, one in zip(names, chosen, strict=True)], "scans")


class SegmentOperator(_Step):
    """Receives `scans`, and writes a DICOM SEG for each. One that fails is a line in `failures`."""

    def __init__(self, fragment: Any, output: Path, model: str | Path | None, name: str) -> None:
        self._output, self._model = output, model
        self.written: list[Path] = []
        self.warnings: list[str] = []
        self.failures: list[str] = []
        super().__init__(fragment, name=name)

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("scans")

    def work(self, op_input: Any, op_output: Any) -> None:
        scans = op_input.receive("scans")  # first, since an operator is run again until it has taken its input
        if self._model:
            model_path(self._model)  # a missing model is no fault of each series
        for scan in scans:
            path, which = self._output / f"{scan.name}.dcm", f"{scan.name}: " if len(scans) > 1 else ""
            try:
                findings = segment_scan(scan, Outputs(path), self._model).findings
            except Exception as error:
                self.failures.append(which + failure_line(error))
            else:
                self.warnings += [f"{which}{scan.origin}: {finding.sentence}" for finding in findings]
                self.written.append(path)


class SegmentationApp(Application):
    """`model` None chooses a shipped one by Modality."""

    def __init__(self, source: Path, output: Path, model: str | Path | None = None, series: str | None = None) -> None:
        check_writable(output)
        self._source, self._output, self._model, self._series = source, output, model, series
        super().__init__([NAME])  # else Holoscan would parse our command line

    def compose(self) -> None:
        once = CountCondition(self, 1)
        self.selector = SelectSeriesOperator(self, once, source=self._source, series=self._series, name="select_series")
        self.segmenter = SegmentOperator(self, self._output, self._model, name="segment")
        self.add_flow(self.selector, self.segmenter)

    def run(self) -> None:
        super().run()
        if error := self.selector.error or self.segmenter.error:
            raise error
