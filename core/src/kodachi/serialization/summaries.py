"""Conversion between a training summary and its record and arrays."""

import math
from collections.abc import Mapping

import numpy as np

from kodachi.arrays import AnyArray
from kodachi.data import Schema
from kodachi.data.summary import (
    BIN_COUNT,
    MAX_KEYS,
    LazySummary,
    TrainingSummary,
    list_summarized_columns,
)
from kodachi.serialization.container import make_corruption_error
from kodachi.serialization.document import TrainingRecord

_TENSOR_NAMES = ("training/baseline", "training/keys", "training/counts")
_BOUNDS_TENSOR = "training/bounds"


def serialize_summary(
    lazy_summary: LazySummary | None, arrays: dict[str, AnyArray]
) -> TrainingRecord | None:
    """Return the record of the summary, and add its arrays to `arrays`."""
    if lazy_summary is None:
        return None
    summary = lazy_summary.value
    tensors = summary.baseline_outputs, summary.keys, summary.counts.astype(np.int32)
    arrays.update(zip(_TENSOR_NAMES, tensors, strict=True))
    if summary.baseline_bounds is not None:
        arrays[_BOUNDS_TENSOR] = summary.baseline_bounds
    return TrainingRecord(summary.effective_rows, summary.weight, summary.group, summary.time)


def deserialize_summary(
    record: TrainingRecord | None, arrays: Mapping[str, AnyArray], schema: Schema
) -> LazySummary | None:
    """Return the validated summary, or None for a file that has none."""
    if record is None:
        return None
    columns = list_summarized_columns(schema.columns, schema.target)
    baseline, keys, counts = tensors = [arrays.get(name, np.empty(0)) for name in _TENSOR_NAMES]
    expected = [
        ("f8", (schema.target.n_outputs,)),
        ("f8", (len(columns), MAX_KEYS)),
        ("i4", (len(columns), BIN_COUNT)),
    ]
    if (bounds := arrays.get(_BOUNDS_TENSOR)) is not None:
        tensors.append(bounds)
        expected.append(("f8", (2,)))
    if [(tensor.dtype.str[1:], tensor.shape) for tensor in tensors] != expected:
        raise make_corruption_error("its training summary has the wrong type or shape")
    has_valid_counts = (counts >= 0).all() and counts.any(axis=1).all()
    has_sorted_keys = (keys[:, :-1] <= keys[:, 1:]).all()
    if not (has_valid_counts and has_sorted_keys and 0 < record.effective_rows < math.inf):
        raise make_corruption_error("its training summary has invalid counts or unsorted keys")
    for column, column_keys in zip(columns, keys, strict=True):
        if column.is_category:
            codes = column_keys[column_keys < math.inf]
            if ((codes < 0) | (codes >= len(column.categories))).any():
                raise make_corruption_error(f"the summary of {column.name!r} has an unknown code")
    role_names = record.weight, record.group, record.time
    return LazySummary(
        TrainingSummary(
            baseline, keys, counts.astype(np.int64), record.effective_rows, *role_names, bounds
        )
    )
