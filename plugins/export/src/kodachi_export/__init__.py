"""Exporters to ONNX and SQL. Their libraries are an extra, and are imported on first use."""

from collections.abc import Callable, Mapping

import kodachi as kd
from kodachi.protocols import Exporter
from kodachi_export.exporters import OnnxExporter, SqlExporter

__all__ = ["OnnxExporter", "SqlExporter"]


@kd.hookimpl
def kodachi_exporters() -> Mapping[str, Callable[..., Exporter]]:
    return {"onnx": OnnxExporter, "sql": SqlExporter}
