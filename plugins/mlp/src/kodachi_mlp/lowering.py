"""The input encoding and the forward pass as an export graph."""

import math
from collections.abc import Iterator

import numpy as np

from kodachi.graph import Expression, concatenate, count_edges, where
from kodachi_mlp.encoding import (
    CLIP_BOUND,
    MAX_KNOTS,
    MAX_Z_SCORE,
    MISSING_CATEGORY_POSITION,
    Float32s,
    InputEncoding,
)
from kodachi_mlp.network import GATE_SOFTNESS, NetworkLayout, get_embedding_tables, get_layers


def lower_networks(
    inputs: Expression, encoding: InputEncoding, layout: NetworkLayout, networks: Float32s
) -> list[Expression]:
    """Return the last layer's outputs for each network, computed in float64."""
    positions = list(_iter_positions(inputs, encoding))
    scores = []
    for parameters in networks:
        values = _embed_positions(positions, layout, parameters)
        for index, (weights, bias) in enumerate(get_layers(layout, parameters)):
            if index:
                values *= 0.5 + 0.5 * values / np.sqrt(values * values + GATE_SOFTNESS)
            values = values @ weights + bias
        scores.append(values)
    return scores


def _iter_positions(inputs: Expression, encoding: InputEncoding) -> Iterator[Expression]:
    """Yield the columns of `encode_rows`."""
    numeric = zip(encoding.numeric_columns, encoding.scaling, encoding.knots, strict=True)
    for column, (unit, center, scale), knots in numeric:
        z_score = ((inputs[column] * unit - center) / scale).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        clipped = z_score / np.sqrt(1 + z_score * z_score / CLIP_BOUND**2)
        lower = count_edges(clipped, knots[1:])
        start, length = lower.lookup(np.column_stack([knots, np.diff(knots, append=math.inf)]))
        yield where(
            np.isnan(z_score), MAX_KNOTS, lower + (clipped - start) / length
        ).round_to_float32()
    tables = np.split(encoding.category_positions, encoding.category_offsets[1:])
    for column, table in zip(encoding.categorical_columns, tables, strict=False):
        yield inputs[column].lookup([*table, MISSING_CATEGORY_POSITION])


def _embed_positions(
    positions: list[Expression], layout: NetworkLayout, parameters: Float32s
) -> Expression:
    tables, embeddings = get_embedding_tables(layout, parameters), []
    for column, position in enumerate(positions):
        table = np.column_stack([tables[i] for i in np.flatnonzero(layout.input_columns == column)])
        if position.operator == "lookup":  # a category's position is an integer
            embeddings.append(position.lookup(table))
            continue
        knot: Expression = np.floor(position)
        slopes = np.diff(table, axis=0, append=table[-1:])
        embeddings.append(knot.lookup(table) + (position - knot) * knot.lookup(slopes))
    return concatenate(embeddings)
