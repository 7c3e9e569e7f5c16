"""The minibatch loop: forward pass, loss, backpropagation and AdamW, in one kernel.

The embedding table of a numeric input is not trained directly. It is a linear combination of fixed
basis functions, whose coefficients are trained, so that neighboring knots move together.
"""

import math
from typing import NamedTuple

import numpy as np

from kodachi.arrays import Bytes, Floats, Indices
from kodachi.compiling import call_blas, exp, inline, kernel, log, slice_unchecked
from kodachi_mlp.encoding import MAX_KNOTS, Float32s
from kodachi_mlp.network import NetworkLayout, compute_activation, embed_row, locate_embedding

N_BASIS_FUNCTIONS = 16
_FUSED_MULTIPLY_ADD = ("contract",)
_TABLE_LENGTH = MAX_KNOTS + 1
_NO_TRANSPOSE, _TRANSPOSE = ord("N"), ord("T")
_ZERO, _ONE = np.float32(0), np.float32(1)
_BETA1, _BETA2, _EPSILON = np.float32(0.9), np.float32(0.95), np.float32(1e-8)
# These keep gradients and moments out of the subnormal range, where some CPUs are very slow.
_MIN_LOG_PROBABILITY, _MIN_MOMENT = -25.0, np.float32(1e-25)
_MASK_HASH_MULTIPLIER = 2_654_435_761


class TrainingRows(NamedTuple):
    """The inputs of `run_batches` that all networks of a fit share."""

    positions: Float32s
    targets: Float32s
    """Standardized values if the network has one output, else class indices."""
    sample_weight: Float32s
    basis: Float32s
    """Shape (n_numeric_columns, table length, N_BASIS_FUNCTIONS)."""
    n_numeric_inputs: int
    batch_size: int
    sgemm: int
    stop_flag: Bytes


class Workspace(NamedTuple):
    """One network's buffers. Its parameter vector is followed by the basis coefficients."""

    gradient: Float32s
    first_moment: Float32s
    second_moment: Float32s
    average: Float32s
    """The exponential moving average of the parameters."""
    activations: Float32s
    """Row `i` is the flat input batch of layer `i`. The last row is the output."""
    slopes: Float32s
    """The derivative of each activation, multiplied by its dropout mask."""
    deltas: Float32s
    """The gradient of the loss with respect to each row of `activations`, before activation."""
    dropout_masks: Float32s
    """A pool of mask values. Each layer and step reads it from another offset."""


class Schedule(NamedTuple):
    """The optimizer's settings for one call of `run_batches`."""

    learning_rates: Floats
    """One per batch. If empty, the loss is computed without training."""
    first_step: int
    weight_decay: float
    averaging_rate: float


@kernel(allocates=False)
def run_batches(
    layout: NetworkLayout,
    data: TrainingRows,
    rows: Indices,
    parameters: Float32s,
    workspace: Workspace,
    schedule: Schedule,
) -> float:
    """Take one optimizer step per batch of `rows`, and return their weighted sum of losses."""
    total_loss = 0.0
    for batch_index in range((len(rows) + data.batch_size - 1) // data.batch_size):
        start, step = batch_index * data.batch_size, schedule.first_step + batch_index
        batch = slice_unchecked(rows, start, min(data.batch_size, len(rows) - start))
        _expand_tables(layout, data, parameters)
        _run_forward(layout, data, batch, parameters, workspace, step)
        total_loss += _compute_loss(layout, data, batch, workspace)
        if len(schedule.learning_rates):
            _run_backward(layout, data, batch, parameters, workspace)
            _backpropagate_embeddings(layout, data, batch, workspace)
            _update_parameters(parameters, workspace, schedule, batch_index)
        if data.stop_flag[0]:
            break
    return total_loss


@inline(fastmath=("reassoc", "contract"))
def _expand_tables(layout: NetworkLayout, data: TrainingRows, parameters: Float32s) -> None:
    """Compute the numeric inputs' embedding tables from their basis coefficients."""
    for index in range(data.n_numeric_inputs):
        basis = data.basis[layout.input_columns[index]]
        offset = layout.n_parameters + index * N_BASIS_FUNCTIONS
        coefficients = slice_unchecked(parameters, offset, N_BASIS_FUNCTIONS)
        table = slice_unchecked(parameters, layout.table_offsets[index], _TABLE_LENGTH)
        for position in range(len(basis)):
            total = _ZERO
            for function in range(basis.shape[1]):
                total += basis[position, function] * coefficients[function]
            table[position] = total


@inline(fastmath=_FUSED_MULTIPLY_ADD)
def _run_forward(
    layout: NetworkLayout,
    data: TrainingRows,
    batch: Indices,
    parameters: Float32s,
    workspace: Workspace,
    step: int,
) -> None:
    sizes, n_rows = layout.layer_sizes, len(batch)
    for row in range(n_rows):
        embeddings = slice_unchecked(workspace.activations[0], row * sizes[0], sizes[0])
        embed_row(layout, parameters, data.positions[batch[row]], embeddings)
    for layer in range(len(sizes) - 1):
        n_in, n_out, offset = sizes[layer], sizes[layer + 1], layout.layer_offsets[layer]
        inputs, outputs = workspace.activations[layer], workspace.activations[layer + 1]
        weights = slice_unchecked(parameters, offset, n_in * n_out)
        bias = slice_unchecked(parameters, offset + n_in * n_out, n_out)
        for row in range(n_rows):
            row_outputs = slice_unchecked(outputs, row * n_out, n_out)
            for unit in range(n_out):
                row_outputs[unit] = bias[unit]
        # BLAS is column-major, so each product is written transposed: outputsᵀ += Wᵀ inputsᵀ.
        shape = _NO_TRANSPOSE, _NO_TRANSPOSE, n_out, n_rows, n_in
        call_blas(data.sgemm, (*shape, _ONE, weights, n_out, inputs, n_in, _ONE, outputs, n_out))
        if layer < len(sizes) - 2:
            n_offsets = len(workspace.dropout_masks) - n_rows * n_out + 1
            mask_offset = (step * len(sizes) + layer) * _MASK_HASH_MULTIPLIER % n_offsets
            mask = slice_unchecked(workspace.dropout_masks, mask_offset, n_rows * n_out)
            slopes = workspace.slopes[layer + 1]
            for cell in range(n_rows * n_out):
                value, slope = compute_activation(outputs[cell])
                outputs[cell], slopes[cell] = value * mask[cell], slope * mask[cell]


@inline
def _compute_loss(
    layout: NetworkLayout, data: TrainingRows, batch: Indices, workspace: Workspace
) -> float:
    """Return half the squared error or the log loss, and store the batch mean's gradient."""
    n_layers = len(layout.layer_sizes) - 1
    n_outputs, total_loss = layout.layer_sizes[n_layers], 0.0
    for row in range(len(batch)):
        scores = slice_unchecked(workspace.activations[n_layers], row * n_outputs, n_outputs)
        deltas = slice_unchecked(workspace.deltas[n_layers], row * n_outputs, n_outputs)
        target, weight = data.targets[batch[row]], data.sample_weight[batch[row]]
        delta_scale = weight / data.batch_size
        if n_outputs == 1:
            error = scores[0] - target
            total_loss += 0.5 * weight * error * error
            deltas[0] = delta_scale * error
            continue
        max_score, exp_sum = scores[0], 0.0
        for output in range(n_outputs):
            max_score = max(max_score, scores[output])
        for output in range(n_outputs):
            deltas[output] = exp(max(scores[output] - max_score, _MIN_LOG_PROBABILITY))
        for output in range(n_outputs):
            exp_sum += deltas[output]
        for output in range(n_outputs):
            deltas[output] *= delta_scale / exp_sum
        deltas[int(target)] -= delta_scale
        total_loss += weight * (log(exp_sum) + max_score - scores[int(target)])
    return total_loss


@inline
def _run_backward(
    layout: NetworkLayout,
    data: TrainingRows,
    batch: Indices,
    parameters: Float32s,
    workspace: Workspace,
) -> None:
    """Compute the gradient of each layer, and the deltas down to the embeddings."""
    sizes, n_rows = layout.layer_sizes, len(batch)
    for layer in range(len(sizes) - 2, -1, -1):
        n_in, n_out, offset = sizes[layer], sizes[layer + 1], layout.layer_offsets[layer]
        inputs, slopes = workspace.activations[layer], workspace.slopes[layer]
        input_deltas, deltas = workspace.deltas[layer], workspace.deltas[layer + 1]
        weights = slice_unchecked(parameters, offset, n_in * n_out)
        gradient = slice_unchecked(workspace.gradient, offset, n_in * n_out)
        shape = _NO_TRANSPOSE, _TRANSPOSE, n_out, n_in, n_rows
        call_blas(data.sgemm, (*shape, _ONE, deltas, n_out, inputs, n_in, _ZERO, gradient, n_out))
        shape = _TRANSPOSE, _NO_TRANSPOSE, n_in, n_rows, n_out
        call_blas(
            data.sgemm, (*shape, _ONE, weights, n_out, deltas, n_out, _ZERO, input_deltas, n_in)
        )
        bias_gradient = slice_unchecked(workspace.gradient, offset + n_in * n_out, n_out)
        for unit in range(n_out):
            bias_gradient[unit] = 0
        for row in range(n_rows):
            row_deltas = slice_unchecked(deltas, row * n_out, n_out)
            for unit in range(n_out):
                bias_gradient[unit] += row_deltas[unit]
        for cell in range(n_rows * n_in if layer else 0):
            input_deltas[cell] *= slopes[cell]


@inline(fastmath=_FUSED_MULTIPLY_ADD)
def _backpropagate_embeddings(
    layout: NetworkLayout, data: TrainingRows, batch: Indices, workspace: Workspace
) -> None:
    """Compute the gradient of the embedding tables and of the basis coefficients."""
    gradient, n_inputs = workspace.gradient, len(layout.input_columns)
    start = layout.layer_offsets[len(layout.layer_offsets) - 1]
    embedding_gradient = slice_unchecked(gradient, start, len(gradient) - start)
    for index in range(len(embedding_gradient)):
        embedding_gradient[index] = 0
    for row in range(len(batch)):
        positions = data.positions[batch[row]]
        deltas = slice_unchecked(workspace.deltas[0], row * n_inputs, n_inputs)
        for index in range(n_inputs):
            lower, upper, fraction = locate_embedding(layout, positions, index)
            delta = deltas[index]
            gradient[lower] += delta - fraction * delta
            gradient[upper] += fraction * delta
    for index in range(data.n_numeric_inputs):
        basis = data.basis[layout.input_columns[index]]
        offset = layout.n_parameters + index * N_BASIS_FUNCTIONS
        coefficient_gradient = slice_unchecked(gradient, offset, N_BASIS_FUNCTIONS)
        table_gradient = slice_unchecked(gradient, layout.table_offsets[index], _TABLE_LENGTH)
        for position in range(len(basis)):
            delta = table_gradient[position]
            for function in range(N_BASIS_FUNCTIONS):
                coefficient_gradient[function] += basis[position, function] * delta


@inline(fastmath=_FUSED_MULTIPLY_ADD)
def _update_parameters(
    parameters: Float32s, workspace: Workspace, schedule: Schedule, batch_index: int
) -> None:
    """Take one AdamW step and update the moving average, in one pass."""
    n_steps = float(schedule.first_step + batch_index + 1)
    learning_rate = schedule.learning_rates[batch_index]
    bias_correction = math.sqrt(1 - _BETA2**n_steps) / (1 - _BETA1**n_steps)
    step_size = np.float32(learning_rate * bias_correction)
    decay = np.float32(max(1 - learning_rate * schedule.weight_decay, 0.0))
    averaging_rate = np.float32(schedule.averaging_rate)
    for index in range(len(parameters)):
        gradient = workspace.gradient[index]
        first = _BETA1 * workspace.first_moment[index] + (_ONE - _BETA1) * gradient + _MIN_MOMENT
        second = _BETA2 * workspace.second_moment[index] + _MIN_MOMENT
        second += (_ONE - _BETA2) * gradient * gradient
        value = decay * parameters[index] - step_size * first / (np.sqrt(second) + _EPSILON)
        workspace.first_moment[index], workspace.second_moment[index] = first, second
        parameters[index] = value
        workspace.average[index] += averaging_rate * (value - workspace.average[index])
