"""The import path that the docs of 0.1.0 show."""

from sgunet_plugin.reports.preview import draw_preview

__all__ = ["draw_preview"]
