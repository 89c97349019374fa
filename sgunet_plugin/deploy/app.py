"""The application's graph. Its operators run the code of `sgunet segment`.

The SDK's own DICOM operators are not used: they swap non-square pixel spacing, take the type of the first slice for
all, overlook missing slices and fail on an empty SeriesNumber.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Operator, OperatorSpec

from sgunet_plugin.errors import failure_line
from sgunet_plugin.files import check_writable
from sgunet_plugin.imaging.dicom.series import find_series, numbered
from sgunet_plugin.inference.choice import choose_scans
from sgunet_plugin.inference.dicom_job import segment_into
from sgunet_plugin.inference.job import model_opener
from sgunet_plugin.inference.scans import ModelFor
from sgunet_plugin.reports.dicom_results import result_files
from sgunet_plugin.reports.formats import USUAL_RESULTS, parse_results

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
    """Emits `scans`, a list of the chosen series. Nobody is there to break a tie, so it takes all that tie."""

    def __init__(
        self, fragment: Any, *conditions: Any, source: Path, series: str | None, model_for: ModelFor, name: str
    ) -> None:
        self._source, self._series, self._model_for = source, series, model_for
        self.choices: list[str] = []
        super().__init__(fragment, *conditions, name=name)

    def setup(self, spec: OperatorSpec) -> None:
        spec.output("scans")

    def work(self, op_input: Any, op_output: Any) -> None:
        found = find_series(self._source)
        scans = choose_scans(found, self._series, self._model_for, take_ties=True)
        self.choices = [f"{scan.origin}: {scan.why}" for scan in scans if scan.why]
        names = {one: f"{NAME}_series{n}" if len(scans) > 1 else NAME for n, one in numbered(found).items()}
        op_output.emit([replace(scan, name=names[scan.series]) for scan in scans if scan.series], "scans")


class SegmentOperator(_Step):
    """Receives `scans`, and writes the results of each in these `formats`. One that fails is a line in `failures`."""

    def __init__(self, fragment: Any, output: Path, formats: Sequence[str], model_for: ModelFor, name: str) -> None:
        self._output, self._formats, self._model_for = output, formats, model_for
        self.written: list[Path] = []
        self.warnings: list[str] = []
        self.failures: list[str] = []
        super().__init__(fragment, name=name)

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("scans")

    def work(self, op_input: Any, op_output: Any) -> None:
        scans = op_input.receive("scans")  # first, since an operator is run again until it has taken its input
        for scan in scans:
            files = result_files(self._output, scan.name, self._formats)
            which = f"{scan.name}: " if len(scans) > 1 else ""
            try:
                findings = segment_into(scan, files, self._model_for).findings
            except Exception as error:
                self.failures.append(which + failure_line(error))
            else:
                self.warnings += [f"{which}{scan.origin}: {finding.sentence}" for finding in findings]
                self.written += files.values()


class SegmentationApp(Application):
    """`model` None chooses a shipped one by Modality."""

    def __init__(
        self,
        source: Path,
        output: Path,
        model: str | Path | None = None,
        series: str | None = None,
        formats: Sequence[str] = parse_results(USUAL_RESULTS),
    ) -> None:
        # First, or its destructor would fail after a refusal. With no arguments, it would parse our command line.
        super().__init__([NAME])
        check_writable(output)
        self._source, self._output, self._series, self._formats = source, output, series, formats
        self._model_for = model_opener(model)

    def compose(self) -> None:
        once, model_for = CountCondition(self, 1), self._model_for
        self.selector = SelectSeriesOperator(
            self, once, source=self._source, series=self._series, model_for=model_for, name="select_series"
        )
        self.segmenter = SegmentOperator(self, self._output, self._formats, model_for, name="segment")
        self.add_flow(self.selector, self.segmenter)

    def run(self) -> None:
        super().run()
        if error := self.selector.error or self.segmenter.error:
            raise error
