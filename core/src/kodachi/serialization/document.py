"""The JSON document in a model file.

These records define the file format. They are separate from the classes that they describe, so that
changing such a class cannot change the format. Each field's `alias` is its stored key, and must
never change.
"""

import functools
import json
from typing import Any

import attrs
import cattrs

from kodachi.data import ColumnKind, Task
from kodachi.errors import LimitError, ModelFileError
from kodachi.limits import MAX_MODEL_DOCUMENT_BYTES
from kodachi.serialization.container import make_corruption_error


@attrs.frozen
class ColumnRecord:
    name: str = attrs.field(alias="name")
    kind: ColumnKind = attrs.field(alias="kind")
    categories: list[str] = attrs.field(alias="categories")
    time_zone: str | None = attrs.field(alias="time_zone")


@attrs.frozen
class DtypeRecord:
    name: str = attrs.field(alias="name")
    arguments: list[str] = attrs.field(alias="arguments")
    """An Enum's categories, or the name, namespace and code type of a Categorical's."""


@attrs.frozen
class TargetRecord:
    name: str = attrs.field(alias="name")
    task: Task = attrs.field(alias="task")
    classes: list[Any] = attrs.field(alias="classes")
    dtype: DtypeRecord = attrs.field(alias="dtype")
    positive: int | None = attrs.field(alias="positive")
    exposure: str | None = attrs.field(alias="exposure", default=None)


@attrs.frozen
class StateRecord:
    kind: str = attrs.field(alias="kind")
    version: int = attrs.field(alias="version")
    data: dict[str, Any] = attrs.field(alias="data")
    children: list[StateRecord] = attrs.field(alias="parts")


@attrs.frozen
class ReadOptionsRecord:
    missing: list[str] = attrs.field(alias="missing", factory=list)
    decimal: str | None = attrs.field(alias="decimal", default=None)
    date_order: str | None = attrs.field(alias="date_order", default=None)
    units: dict[str, str] = attrs.field(alias="units", factory=dict)


@attrs.frozen
class ScoreRecord:
    """A row of `Final.scores`."""

    metric: str = attrs.field(alias="metric")
    value: float = attrs.field(alias="value")
    low: float | None = attrs.field(alias="low")
    high: float | None = attrs.field(alias="high")
    baseline: float = attrs.field(alias="baseline")
    method: str | None = attrs.field(alias="method")
    reason: str | None = attrs.field(alias="reason")


@attrs.frozen
class TrainingRecord:
    effective_rows: float = attrs.field(alias="effective_rows")
    weight: str | None = attrs.field(alias="weight")
    group: str | None = attrs.field(alias="group")
    time: str | None = attrs.field(alias="time")


@attrs.frozen
class Document:
    written_by: str = attrs.field(alias="written_by")
    description: str = attrs.field(alias="description")
    params: dict[str, Any] = attrs.field(alias="settings")
    threshold: float | None = attrs.field(alias="threshold")
    columns: list[ColumnRecord] = attrs.field(alias="columns")
    target: TargetRecord = attrs.field(alias="target")
    predictor: StateRecord = attrs.field(alias="predictor")
    read_options: ReadOptionsRecord = attrs.field(alias="read_options", factory=ReadOptionsRecord)
    """Added in format 2. A file of format 1 has the defaults."""
    test_scores: list[ScoreRecord] | None = attrs.field(alias="test_scores", default=None)
    training: TrainingRecord | None = attrs.field(alias="training", default=None)


def encode_document(document: Document) -> bytes:
    try:
        encoded = json.dumps(_get_converter().unstructure(document), ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise ModelFileError(f"A state's `data` must be plain JSON values: {error}.") from error
    _check_size(len(encoded))
    return encoded


def decode_document(encoded: bytes) -> Document:
    _check_size(len(encoded))
    try:
        content = json.loads(encoded.decode())
        json.dumps(content, ensure_ascii=False).encode()  # rejects escaped lone surrogates
        return _get_converter().structure(content, Document)
    except (ValueError, RecursionError) as error:
        raise make_corruption_error("its document is not JSON") from error
    except cattrs.BaseValidationError as error:
        raise make_corruption_error("its document has a missing or mistyped field") from error


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_MODEL_DOCUMENT_BYTES:
        raise LimitError(
            f"This model's names and categories take {byte_count:,} bytes; the limit is "
            f"{MAX_MODEL_DOCUMENT_BYTES:,}. Leave out columns of IDs or free text with `ignore`."
        )


def _require_exact_type(value: object, expected_type: type) -> object:
    if type(value) is not expected_type:
        raise TypeError(f"expected {expected_type.__name__}")
    return value


@functools.cache
def _get_converter() -> cattrs.Converter:
    converter = cattrs.Converter(use_alias=True)
    for scalar_type in (str, int, float):  # by default, cattrs coerces any value to these
        converter.register_structure_hook(scalar_type, _require_exact_type)
    return converter
