"""The raw inputs of an ONNX model, and their encoding as floats."""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper

from kodachi.data import Column
from kodachi_export.onnx_builder import OnnxBuilder
from kodachi_export.spellings import WHITESPACE, build_pattern, list_spellings

ROW_DIMENSION = "n_rows"
_SECONDS_PER_DAY = 86_400
_MAX_PATTERN_LENGTH = 2**17  # keeps a compiled pattern within RE2's default memory budget


def declare_input(column: Column) -> onnx.ValueInfoProto:
    """Return a column's 1-D input. Its `doc_string` is the column's kind."""
    element_type = TensorProto.STRING if column.is_category else TensorProto.DOUBLE
    return helper.make_tensor_value_info(column.name, element_type, [ROW_DIMENSION], column.kind)


def encode_input(builder: OnnxBuilder, column: Column) -> str:
    """Return the column's encoded values, of shape (n_rows, 1)."""
    values = column.name
    if column.is_category:
        values = _encode_categories(builder, column)
    elif column.kind == "date":
        values = builder.add_node("Div", values, builder.add_constant(_SECONDS_PER_DAY))
    return builder.add_node("Unsqueeze", values, builder.add_indices(1))


def _encode_categories(builder: OnnxBuilder, column: Column) -> str:
    """Look up exact matches, and run regular expressions only on a batch with other strings."""
    spellings = list_spellings(column)
    # An entry is the code plus 1. The empty string is common, so it gets an entry: 0 for missing.
    entries = {"": spellings.get("", -1) + 1} | {
        category: code + 1 for category, code in column.codes.items()
    }
    exact = builder.add_node(
        "LabelEncoder",
        column.name,
        keys_strings=list(entries),
        values_int64s=list(entries.values()),
        default_int64=-1,
    )
    is_unknown = builder.add_node("Less", exact, builder.add_constant(0, np.int64))
    unknown_count = builder.add_node(
        "ReduceSum", builder.add_cast(is_unknown, np.int64), keepdims=0
    )
    slow, fast = builder.make_branch(), builder.make_branch()
    rows = slow.add_node("Transpose", slow.add_node("NonZero", is_unknown))
    matched = _match_spellings(slow, slow.add_node("Compress", column.name, is_unknown), spellings)
    resolved = builder.add_node(
        "If",
        builder.add_cast(unknown_count, np.bool_),
        then_branch=_make_subgraph(slow, slow.add_node("ScatterND", exact, rows, matched)),
        else_branch=_make_subgraph(fast, fast.add_node("Identity", exact)),
    )
    codes = builder.add_constant([np.nan, *range(len(column.categories))])
    return builder.add_node("Gather", codes, resolved)


def _match_spellings(builder: OnnxBuilder, strings: str, spellings: dict[str, int]) -> str:
    """Return the code plus 1 of each string, or 0. Each bit of it has its own expression."""
    patterns = {build_pattern(spelling): code + 1 for spelling, code in spellings.items()}
    batch_size = max(1, _MAX_PATTERN_LENGTH // (max(map(len, patterns), default=0) + 1))
    zero = builder.add_constant(0, np.int64)
    result = builder.add_node("Expand", zero, builder.add_node("Shape", strings))
    for bit in range(max(patterns.values(), default=0).bit_length()):
        alternatives = [pattern for pattern, entry in patterns.items() if entry >> bit & 1]
        for batch in itertools.batched(alternatives, batch_size, strict=False):
            pattern = f"[{WHITESPACE}]*(?:{'|'.join(batch)})[{WHITESPACE}]*"
            is_match = builder.add_node("RegexFullMatch", strings, pattern=pattern)
            term = builder.add_node(
                "Where", is_match, builder.add_constant(1 << bit, np.int64), zero
            )
            result = builder.add_node("BitwiseOr", result, term)
    return result


def _make_subgraph(builder: OnnxBuilder, output: str) -> onnx.GraphProto:
    result = helper.make_tensor_value_info(output, TensorProto.INT64, [ROW_DIMENSION])
    return helper.make_graph(builder.nodes, output, [], [result], builder.initializers)
