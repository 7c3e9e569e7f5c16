"""Reading and writing model files, which contain no code."""

import importlib.metadata
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Floats
from kodachi.data import Schema
from kodachi.data.summary import LazySummary
from kodachi.errors import KodachiError, ModelFileError, SettingError
from kodachi.limits import MAX_BACKGROUND_ROWS, MAX_MODEL_NESTING
from kodachi.plugins import dump, restore
from kodachi.protocols import Json, Predictor, State
from kodachi.reading.options import ReadOptions
from kodachi.serialization import container, schemas
from kodachi.serialization.container import make_corruption_error
from kodachi.serialization.document import (
    Document,
    ReadOptionsRecord,
    ScoreRecord,
    StateRecord,
    decode_document,
    encode_document,
)
from kodachi.serialization.summaries import deserialize_summary, serialize_summary

_DOCUMENT_TENSOR = "document.json"
_QUANTILES_TENSOR = "quantiles"
_ROOT_PREFIX = "predictor"


class SavedModel(NamedTuple):
    """The fields of `Fitted`."""

    predictor: Predictor
    schema: Schema
    description: str
    threshold: float | None
    settings: Mapping[str, Json]
    quantiles: Floats | None
    read_options: Mapping[str, Any]
    test_scores: pl.DataFrame | None
    training_summary: LazySummary | None


def write_model(path: str | os.PathLike[str], model: SavedModel) -> None:
    """Write `model` to `path` atomically."""
    arrays = {} if model.quantiles is None else {_QUANTILES_TENSOR: model.quantiles}
    document = Document(
        written_by=f"kodachi {importlib.metadata.version('kodachi')}",
        description=model.description,
        settings=dict(model.settings),
        threshold=None if model.threshold is None else float(model.threshold),
        columns=[schemas.serialize_column(column) for column in model.schema.columns],
        target=schemas.serialize_target(model.schema.target),
        predictor=_serialize_state(dump(model.predictor), _ROOT_PREFIX, arrays),
        read_options=_serialize_read_options(model.read_options),
        test_scores=_serialize_scores(model.test_scores),
        training=serialize_summary(model.training_summary, arrays),
    )
    container.write_arrays(
        Path(path), arrays | {_DOCUMENT_TENSOR: np.frombuffer(encode_document(document), "u1")}
    )


def read_model(path: str | os.PathLike[str]) -> SavedModel:
    """Return the validated model in `path`. Every error names the path."""
    try:
        return _deserialize_model(container.read_arrays(Path(path)))
    except KodachiError as error:
        raise type(error)(f"Cannot load {os.fspath(path)!r}. {error}") from error


def _deserialize_model(arrays: Mapping[str, AnyArray]) -> SavedModel:
    document = decode_document(arrays.get(_DOCUMENT_TENSOR, np.empty(0)).tobytes())
    schema = schemas.deserialize_schema(document.columns, document.target)
    threshold = document.threshold
    if threshold is not None and not (len(schema.target.classes) == 2 and 0 <= threshold < np.inf):
        raise make_corruption_error(f"threshold={threshold} is invalid for its target")
    arrays_by_prefix: dict[str, dict[str, AnyArray]] = defaultdict(dict)
    for full_name, array in arrays.items():
        prefix, _, name = full_name.partition("/")
        arrays_by_prefix[prefix][name] = array
    state = _deserialize_state(document.predictor, _ROOT_PREFIX, arrays_by_prefix)
    try:
        predictor = restore(state, schema, Predictor)
    # Raised by a plugin's `from_state` on input that it does not validate.
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise make_corruption_error(f"its {state.kind!r} cannot be rebuilt ({error!r})") from error
    quantiles = arrays.get(_QUANTILES_TENSOR)
    if quantiles is not None:
        _check_quantiles(quantiles, schema)
    _check_read_options(document.read_options)
    read_options = attrs.asdict(document.read_options, filter=lambda _, value: bool(value))
    return SavedModel(
        predictor,
        schema,
        document.description,
        threshold,
        document.params,
        quantiles,
        read_options,
        _deserialize_scores(document.test_scores),
        deserialize_summary(document.training, arrays, schema),
    )


def _serialize_scores(scores: pl.DataFrame | None) -> list[ScoreRecord] | None:
    if scores is None:
        return None
    return [ScoreRecord(**row) for row in scores.iter_rows(named=True)]


def _deserialize_scores(records: list[ScoreRecord] | None) -> pl.DataFrame | None:
    if records is None:
        return None
    schema = {
        name: pl.Float64 if field.type in (float, float | None) else pl.String
        for name, field in attrs.fields_dict(ScoreRecord).items()
    }
    return pl.DataFrame([attrs.astuple(record) for record in records], schema, orient="row")


def _serialize_read_options(read_options: Mapping[str, Any]) -> ReadOptionsRecord:
    options = ReadOptions(**{key: value for key, value in read_options.items() if key != "units"})
    units = dict(read_options.get("units", {}))
    return ReadOptionsRecord(list(options.missing), options.decimal, options.date_order, units)


def _check_read_options(record: ReadOptionsRecord) -> None:
    try:
        ReadOptions(decimal=record.decimal, date_order=record.date_order)
    except SettingError as error:
        raise make_corruption_error("its read options are invalid") from error


def _serialize_state(state: State, prefix: str, arrays: dict[str, AnyArray]) -> StateRecord:
    """Return the record of `state`, and add its arrays to `arrays` under `prefix`."""
    _check_nesting(prefix)
    arrays |= {f"{prefix}/{name}": array for name, array in state.arrays.items()}
    children = [
        _serialize_state(child, f"{prefix}.{index}", arrays)
        for index, child in enumerate(state.parts)
    ]
    return StateRecord(state.kind, state.version, dict(state.data), children)


def _deserialize_state(
    record: StateRecord, prefix: str, arrays_by_prefix: Mapping[str, dict[str, AnyArray]]
) -> State:
    _check_nesting(prefix)
    children = [
        _deserialize_state(child, f"{prefix}.{index}", arrays_by_prefix)
        for index, child in enumerate(record.children)
    ]
    return State(
        record.kind, record.version, record.data, arrays_by_prefix.get(prefix, {}), children
    )


def _check_nesting(prefix: str) -> None:
    if prefix.count(".") > MAX_MODEL_NESTING:
        raise ModelFileError(
            f"The predictor exceeds the maximum nesting depth of {MAX_MODEL_NESTING}."
        )


def _check_quantiles(quantiles: AnyArray, schema: Schema) -> None:
    has_row_per_column = quantiles.ndim == 2 and len(quantiles) == len(schema.columns)
    if not (
        has_row_per_column
        and 0 < quantiles.shape[1] <= MAX_BACKGROUND_ROWS
        and quantiles.dtype == "f8"
    ):
        raise make_corruption_error("its quantiles have the wrong type or shape")
    for column, values in zip(schema.columns, quantiles, strict=True):
        codes = values[~np.isnan(values)] if column.is_category else values[:0]
        if not np.array_equal(codes, codes.clip(0, len(column.categories) - 1).round()):
            raise make_corruption_error(f"a quantile of {column.name!r} is not a category code")
