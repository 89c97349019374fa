"""One series' job for the node and the Deploy app: segment it, and write its results for an archive."""

from collections.abc import Mapping
from pathlib import Path

from sgunet_plugin.errors import blaming
from sgunet_plugin.files import check_output
from sgunet_plugin.inference.job import run_job
from sgunet_plugin.inference.result import Result
from sgunet_plugin.inference.scans import ModelFor, Scan
from sgunet_plugin.reports.dicom_results import write_results
from sgunet_plugin.reports.outputs import Outputs


def segment_into(scan: Scan, files: Mapping[str, Path], model_for: ModelFor) -> Result:
    """`files` go by format."""
    for file in files.values():
        check_output(file, scan.files)
    result = run_job(scan, Outputs(), model_for, keep_scan=True)
    with blaming(scan.origin):
        return write_results(result, files)
