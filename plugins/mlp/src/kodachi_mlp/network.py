"""The layout of a network in one flat parameter vector, and its forward pass for prediction.

The vector holds each affine layer as an (n_inputs + 1, n_outputs) matrix whose last row is the
bias, then one embedding table per network input, then one zero.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kodachi.arrays import Floats, Indices
from kodachi.compiling import inline, kernel, slice_unchecked
from kodachi_mlp.encoding import Float32s, InputEncoding, count_positions

GATE_SOFTNESS = np.float32(2.0)
_HALF, _ONE = np.float32(0.5), np.float32(1)


class NetworkLayout(NamedTuple):
    """The shape of a network, and the offsets of its parts in the parameter vector."""

    layer_sizes: Indices
    """The number of inputs, then the number of outputs of each affine layer."""
    layer_offsets: Indices
    input_columns: NDArray[np.uint32]
    """The encoded column that each input embeds."""
    table_offsets: NDArray[np.uint32]
    """The start of each input's embedding table."""
    n_parameters: int


def build_layout(
    encoding: InputEncoding, embedding_sizes: Indices, output_sizes: list[int]
) -> NetworkLayout:
    """Return the layout for each column's embedding size and each layer's output count."""
    input_columns = np.repeat(np.arange(len(embedding_sizes), dtype=np.uint32), embedding_sizes)
    layer_sizes = np.array([len(input_columns), *output_sizes], np.int64)
    layer_offsets = np.cumulative_sum(
        (layer_sizes[:-1] + 1) * layer_sizes[1:], include_initial=True
    )
    table_offsets = layer_offsets[-1] + np.cumulative_sum(
        count_positions(encoding)[input_columns], include_initial=True
    )
    n_parameters = int(table_offsets[-1]) + 1  # interpolation reads one element past a table
    return NetworkLayout(
        layer_sizes, layer_offsets, input_columns, table_offsets.astype(np.uint32), n_parameters
    )


def get_layers(layout: NetworkLayout, parameters: Float32s) -> list[tuple[Float32s, Float32s]]:
    """Return views of each layer's weight matrix, of shape (n_inputs, n_outputs), and bias."""
    matrices = [
        parameters[start:stop].reshape(-1, n_outputs)
        for (start, stop), n_outputs in zip(
            itertools.pairwise(layout.layer_offsets), layout.layer_sizes[1:], strict=True
        )
    ]
    return [(matrix[:-1], matrix[-1]) for matrix in matrices]


def get_embedding_tables(layout: NetworkLayout, parameters: Float32s) -> list[Float32s]:
    """Return a view of each input's embedding table."""
    return [parameters[start:stop] for start, stop in itertools.pairwise(layout.table_offsets)]


@inline
def locate_embedding(
    layout: NetworkLayout, positions: Float32s, index: int
) -> tuple[np.uint64, np.uint64, np.float32]:
    """Return the two parameters that input `index` interpolates, and the second one's weight."""
    position = positions[layout.input_columns[index]]
    knot = np.int32(position)
    lower = np.uint64(layout.table_offsets[index]) + np.uint64(knot)
    return lower, lower + np.uint64(1), position - np.float32(knot)


@inline
def embed_row(
    layout: NetworkLayout, parameters: Float32s, positions: Float32s, out: Float32s
) -> None:
    for index in range(len(layout.input_columns)):
        lower, upper, fraction = locate_embedding(layout, positions, index)
        out[index] = parameters[lower] + fraction * (parameters[upper] - parameters[lower])


@inline
def compute_activation(x: np.float32) -> tuple[np.float32, np.float32]:
    """Return `x * (1 + x / sqrt(x² + 2)) / 2`, a GELU-like curve, and its slope."""
    inverse_norm = _ONE / np.sqrt(x * x + GATE_SOFTNESS)
    half_ratio = _HALF * x * inverse_norm
    gate = _HALF + half_ratio
    return x * gate, gate + half_ratio * GATE_SOFTNESS * inverse_norm * inverse_norm


@kernel(allocates=False)
def compute_scores(
    layout: NetworkLayout, networks: Float32s, positions: Float32s, scratch: Float32s, out: Floats
) -> None:
    """Write the last layer's outputs to `out`, of shape (n_networks, n_rows, n_outputs).

    BLAS is not used, because its rounding of a row depends on the row's index in the batch.
    Nor is fused multiply-add, so that a saved model's float32 results are the same on every CPU.
    """
    inputs, outputs = scratch[0], scratch[1]
    for network in range(len(networks)):
        parameters = networks[network]
        for row in range(len(positions)):
            embed_row(layout, parameters, positions[row], inputs)
            for layer in range(len(layout.layer_sizes) - 1):
                if layer:
                    for unit in range(layout.layer_sizes[layer]):
                        inputs[unit] = compute_activation(outputs[unit])[0]
                _apply_layer(layout, parameters, layer, inputs, outputs)
            for unit in range(out.shape[2]):
                out[network, row, unit] = outputs[unit]


@inline
def _apply_layer(
    layout: NetworkLayout, parameters: Float32s, layer: int, inputs: Float32s, out: Float32s
) -> None:
    n_inputs, size = layout.layer_sizes[layer], layout.layer_sizes[layer + 1]
    offset = layout.layer_offsets[layer]
    bias = slice_unchecked(parameters, offset + n_inputs * size, size)
    for unit in range(size):
        out[unit] = bias[unit]
    # Four inputs per pass, so that `out` is loaded and stored a quarter as often.
    for index in range(0, n_inputs - 3, 4):
        x0, x1, x2, x3 = inputs[index], inputs[index + 1], inputs[index + 2], inputs[index + 3]
        w0 = slice_unchecked(parameters, offset + index * size, size)
        w1 = slice_unchecked(parameters, offset + (index + 1) * size, size)
        w2 = slice_unchecked(parameters, offset + (index + 2) * size, size)
        w3 = slice_unchecked(parameters, offset + (index + 3) * size, size)
        for unit in range(size):
            out[unit] = out[unit] + x0 * w0[unit] + x1 * w1[unit] + x2 * w2[unit] + x3 * w3[unit]
    for index in range(n_inputs - n_inputs % 4, n_inputs):
        x0, w0 = inputs[index], slice_unchecked(parameters, offset + index * size, size)
        for unit in range(size):
            out[unit] += x0 * w0[unit]
