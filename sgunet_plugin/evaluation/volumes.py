"""The import path that the docs of 0.1.0 show."""

from sgunet_plugin.reports.measurements import measure_organs
from sgunet_plugin.reports.table import write_volumes

__all__ = ["measure_organs", "write_volumes"]
