"""Export of a fitted model: its whole graph, and the choice of an exporter by file suffix."""

import math
import os
from pathlib import Path

from kodachi.data import Column, Schema, Target
from kodachi.data.exposure import MIN_RATE
from kodachi.errors import ExportError, PluginError
from kodachi.graph import Expression, concatenate, make_constant, make_inputs, where
from kodachi.plugins import registry
from kodachi.protocols import (
    ExportableInterval,
    Exporter,
    IntervalPredictor,
    ModelGraph,
    Predictor,
    build_graph,
)
from kodachi.runtime import write_atomically


def export_model(
    path: str | os.PathLike[str],
    options: dict[str, object],
    predictor: Predictor,
    schema: Schema,
    threshold: float | None,
    description: str,
) -> None:
    """Write the model atomically, with the exporter that is registered for the suffix of `path`."""
    exporter = _make_exporter(Path(path), options)
    graph = _build_model_graph(predictor, schema, threshold)._replace(description=description)
    with write_atomically(path) as temporary_path:
        exporter.write_graph(graph, temporary_path)


def _make_exporter(path: Path, options: dict[str, object]) -> Exporter:
    exporters, name = registry().exporters, path.suffix.removeprefix(".").lower()
    if exporters and name not in exporters:
        suffixes = " or ".join(f".{suffix}" for suffix in exporters)
        raise ExportError(f"Cannot export to {path.name!r}. Use a name that ends in {suffixes}.")
    return exporters.make(name, **options)


def _build_model_graph(predictor: Predictor, schema: Schema, threshold: float | None) -> ModelGraph:
    target = schema.target
    columns = [column for column in schema.columns if _has_encoded_values(column)]
    if target.exposure is not None:
        columns.append(Column(target.exposure))
    if not columns:
        raise ExportError("The model has no column to export: all are text, identifiers or empty.")
    sources = iter(make_inputs(len(columns)))
    inputs = concatenate(
        next(sources) if _has_encoded_values(column) else make_constant(math.nan)
        for column in schema.columns
    )
    outputs = build_graph(predictor, inputs, schema.columns)
    if outputs.width != target.n_outputs:
        raise PluginError(
            f"{type(predictor).__name__}.to_graph must return {target.n_outputs} columns; "
            f"got {outputs.width}."
        )
    if target.classes:
        return ModelGraph(
            tuple(columns), target, _choose_class(outputs, target, threshold), outputs
        )
    bounds = None
    if isinstance(predictor, ExportableInterval):
        bounds = predictor.interval_to_graph(inputs, schema.columns, outputs)
    elif isinstance(predictor, IntervalPredictor):
        raise ExportError(
            f"The intervals of {type(predictor).__name__} cannot be exported. Use 'conformal' in "
            "its place, or implement kodachi.protocols.ExportableInterval."
        )
    if target.exposure is not None:
        exposure = next(sources)
        # A graph cannot raise, so an exposure that `predict` rejects gives a missing result.
        exposure = where((exposure > 0) * (exposure < math.inf), exposure, math.nan)
        outputs = outputs.clip(MIN_RATE) * exposure
        bounds = None if bounds is None else bounds.clip(0) * exposure
    return ModelGraph(tuple(columns), target, outputs, bounds=bounds)


def _has_encoded_values(column: Column) -> bool:
    return not column.is_raw_only and column.kind != "empty"


def _choose_class(probabilities: Expression, target: Target, threshold: float | None) -> Expression:
    if threshold is None or target.positive is None:
        return probabilities.argmax()
    return where(probabilities[target.positive] >= threshold, target.positive, 1 - target.positive)
