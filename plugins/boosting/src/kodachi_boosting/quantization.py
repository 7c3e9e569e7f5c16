"""Computes gradients and Hessians, and quantizes them to integers for the histograms.

A packed gradient is one int64, so that one addition sums three statistics. From the most
significant bit: 12 bits of row count, 27 of signed gradient, 25 of Hessian. The scales are chosen
so that the sums over a whole node fit, and stochastic rounding keeps even tiny values unbiased.
The count may wrap, because it only has to distinguish few rows from many.
"""

import numpy as np

from kodachi.arrays import AnyArray, Floats
from kodachi.compiling import call_address, inline, use_widest_vectors
from kodachi.protocols import LossTile
from kodachi.trees import partition_by_bin
from kodachi_boosting.objective import TRAIN, VALIDATION
from kodachi_boosting.parallel import StatePointer
from kodachi_boosting.workspace import IN_BAG, OUT_OF_BAG, CompiledLoss, Float32s, Record

_COUNT_BITS, _GRADIENT_BITS, _HESSIAN_BITS = 12, 27, 25
_PACKED_COUNT_ONE = 1 << (_GRADIENT_BITS + _HESSIAN_BITS)
COUNT_MODULUS = 2**_COUNT_BITS

# Limits on a node's scaled sums. The last eighth of each field is headroom for rounding.
MAX_GRADIENT_SUM = 7 / 8 * 2 ** (_GRADIENT_BITS - 1)
MAX_HESSIAN_SUM = 7 / 8 * 2**_HESSIAN_BITS

_REASSOCIATION_FLAGS = ("reassoc", "nsz")
_IN_BAG_LEFT_MASK = np.array([0, 1], np.uint8)


@inline
def pack_gradient(gradient: float, hessian: float, random_bits: int) -> int:
    """Pack one row's scaled derivatives, rounding each with 16 of the 32 `random_bits`."""
    rounded_gradient = np.int32(np.floor(gradient + ((random_bits & 0xFFFF) + 0.5) * 2.0**-16))
    rounded_hessian = np.int32(hessian + ((random_bits >> 16) + 0.5) * 2.0**-16)
    return _PACKED_COUNT_ONE + (rounded_gradient << _HESSIAN_BITS) + rounded_hessian  # type: ignore[return-value]


@inline
def unpack_gradient(packed: int) -> np.int32:
    return np.int32((packed << _COUNT_BITS) >> (_COUNT_BITS + _HESSIAN_BITS))


@inline
def unpack_hessian(packed: int) -> np.int32:
    return np.int32(packed & ((1 << _HESSIAN_BITS) - 1))


@inline
def unpack_count(packed: int) -> np.int32:
    """Return the row count modulo `COUNT_MODULUS`."""
    # Adding half a count cancels the borrow from a negative gradient.
    return np.int32(np.uint64(packed + _PACKED_COUNT_ONE // 2) >> np.uint64(64 - _COUNT_BITS))


@inline
def draw_random_bits(seed: int, counter: int | np.int64) -> int:
    """Return 32 random bits: MurmurHash3's finalizer as a counter-based generator.

    It has no state, so every thread draws the same bits for the same row.
    """
    bits = np.uint32(np.uint32(counter) * np.uint32(0x9E3779B1) + np.uint32(seed))
    bits = np.uint32((bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32((bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.int64(bits ^ (bits >> np.uint32(16)))  # type: ignore[return-value]


@inline(fastmath=_REASSOCIATION_FLAGS)
def compute_gradients(pointer: StatePointer, shard: int) -> None:
    """Compute the loss, gradients and Hessians of one shard, for all outputs."""
    use_widest_vectors()
    state = pointer[0]
    rows, loss = state.rows, state.loss
    tile, tile_weights = state.scratch.tile, state.scratch.tile_weights
    train_loss = validation_loss = 0.0
    sums = rows.shard_sums[shard, : len(rows.scores)]
    for output in range(len(sums)):
        _reset_sums(sums[output])
    for start in range(rows.shard_offsets[shard], rows.shard_offsets[shard + 1], len(tile.y)):
        stop = min(start + len(tile.y), rows.shard_offsets[shard + 1])
        _copy_values(rows.y[start:stop], tile.y)
        for output in range(len(sums)):
            _copy_values(rows.scores[output, start:stop], tile.scores[output])
        call_address(loss.evaluator_address, (loss.parameters, tile, stop - start), None)

        roles = rows.roles[start:stop]
        if len(rows.sample_weight):
            _copy_values(rows.sample_weight[start:stop], tile_weights)
        else:
            for row in range(len(roles)):
                tile_weights[row] = 1.0
        for row in range(len(roles)):
            weight, role = tile_weights[row], roles[row]
            weighted_loss = weight * tile.value[row]
            tile_weights[row] = weight if role == TRAIN else 0.0
            train_loss += weighted_loss if role == TRAIN else 0.0
            validation_loss += weighted_loss if role == VALIDATION else 0.0
        for output in range(len(sums)):
            gradients = rows.gradients[output, start:stop]
            hessians = rows.hessians[output, start:stop]
            _scale_derivatives(tile, output, tile_weights, loss, gradients, hessians)
            _accumulate_sums(gradients, hessians, sums[output])
    rows.shard_losses[shard, TRAIN] = train_loss
    rows.shard_losses[shard, VALIDATION] = validation_loss


@inline
def project_gradients(pointer: StatePointer, shard: int) -> None:
    """Sum one shard's derivatives over all outputs, each gradient with a random sign.

    A split's squared gradient sums are then, in expectation, their totals over all outputs.
    """
    use_widest_vectors()
    state = pointer[0]
    rows, arguments = state.rows, state.workspace.arguments[0]
    start, stop = rows.shard_offsets[shard], rows.shard_offsets[shard + 1]
    gradients = rows.gradients[arguments.gradient_index, start:stop]
    hessians = rows.hessians[arguments.gradient_index, start:stop]
    for row in range(len(gradients)):
        gradients[row] = hessians[row] = 0
    for output in range(len(rows.scores)):
        sign = np.float32(1 if draw_random_bits(arguments.seed + 2, output) & 1 else -1)
        output_gradients = rows.gradients[output, start:stop]
        output_hessians = rows.hessians[output, start:stop]
        for row in range(len(gradients)):
            gradients[row] += sign * output_gradients[row]
            hessians[row] += output_hessians[row]
    _reset_sums(rows.shard_sums[shard, arguments.gradient_index])
    _accumulate_sums(gradients, hessians, rows.shard_sums[shard, arguments.gradient_index])


@inline
def _reset_sums(sums: Record) -> None:
    sums.abs_gradient_sum = sums.hessian_sum = sums.max_hessian = 0.0


@inline
def _copy_values(source: Floats, destination: Floats) -> None:
    for index in range(len(source)):
        destination[index] = source[index]


@inline
def _scale_derivatives(
    tile: LossTile,
    output: int,
    weights: Floats,
    loss: CompiledLoss,
    gradients: Float32s,
    hessians: Float32s,
) -> None:
    """Write one output's weighted and normalized derivatives, clipping negative Hessians to 0."""
    use_widest_vectors()
    for row in range(len(gradients)):
        weight, hessian = weights[row], max(tile.hessian[output, row], 0.0)
        gradients[row] = tile.gradient[output, row] * weight * loss.gradient_normalizer
        hessians[row] = hessian * weight * loss.hessian_normalizer


@inline(fastmath=_REASSOCIATION_FLAGS)
def _accumulate_sums(gradients: Float32s, hessians: Float32s, sums: Record) -> None:
    """Update the `sums` that set the quantization scales."""
    use_widest_vectors()
    abs_gradient_sum = hessian_sum = np.float32(0)
    # Non-negative floats sort like their bit patterns, and LLVM vectorizes an integer maximum.
    max_bits = np.int32(0)
    for row in range(len(gradients)):
        hessian = hessians[row]
        abs_gradient_sum += abs(gradients[row])
        hessian_sum += hessian
        max_bits = max(max_bits, np.float32(hessian).view(np.int32))
    sums.abs_gradient_sum += abs_gradient_sum
    sums.hessian_sum += hessian_sum
    sums.max_hessian = max(sums.max_hessian, np.int32(max_bits).view(np.float32))


@inline
def compute_quantization_scales(node: Record, shard_sums: AnyArray) -> None:
    """Set the scales of `node` to the largest at which its `shard_sums` cannot overflow."""
    abs_gradient_sum = hessian_sum = max_hessian = 0.0
    for shard in range(len(shard_sums)):
        abs_gradient_sum += shard_sums[shard].abs_gradient_sum
        hessian_sum += shard_sums[shard].hessian_sum
        max_hessian = max(max_hessian, shard_sums[shard].max_hessian)
    node.gradient_scale = MAX_GRADIENT_SUM / abs_gradient_sum if abs_gradient_sum > 0 else 1.0
    node.hessian_scale = node.max_hessian = 1.0
    if hessian_sum > 0:
        # The largest Hessian maps to an integer, so that constant Hessians need no rounding.
        scaled_max = MAX_HESSIAN_SUM * max_hessian / hessian_sum
        node.hessian_scale = (np.floor(scaled_max) if scaled_max > 1 else scaled_max) / max_hessian
        node.max_hessian = max(np.floor(scaled_max), 1.0)


@inline
def initialize_root(pointer: StatePointer, shard: int) -> None:
    """Quantize one shard's gradients, sample its in-bag rows, and assign its rows to the root."""
    use_widest_vectors()
    state = pointer[0]
    rows, workspace, arguments = state.rows, state.workspace, state.workspace.arguments[0]
    root, seed = state.trees[arguments.tree, 0], arguments.seed
    start, stop = rows.shard_offsets[shard], rows.shard_offsets[shard + 1]
    packed, row_indices = workspace.packed_gradients[start:stop], workspace.row_indices[start:stop]
    gradients = rows.gradients[arguments.gradient_index, start:stop]
    hessians = rows.hessians[arguments.gradient_index, start:stop]
    gradient_scale, hessian_scale = root.gradient_scale, root.hessian_scale
    for row in range(len(packed)):
        random_bits = draw_random_bits(seed, start + row)
        packed[row] = pack_gradient(
            gradients[row] * gradient_scale, hessians[row] * hessian_scale, random_bits
        )

    seed = draw_random_bits(seed, np.int64(-1))
    threshold = np.int64(state.params.subsample * 2.0**32)
    roles, is_in_bag, n_in_bag = rows.roles[start:stop], workspace.is_in_bag[start:stop], 0
    for row in range(len(roles)):
        row_indices[row], is_in_bag[row] = start + row, roles[row] == TRAIN
    for row in range(len(roles) if state.params.subsample < 1 else 0):
        is_in_bag[row] &= draw_random_bits(seed, start + row) < threshold
    for row in range(len(roles)):
        n_in_bag += is_in_bag[row]
    if n_in_bag < len(row_indices):
        partition_by_bin(
            row_indices, workspace.is_in_bag, _IN_BAG_LEFT_MASK, state.scratch.row_indices
        )
    ranges = workspace.row_ranges[shard, 0]
    ranges[IN_BAG, 0], ranges[OUT_OF_BAG, 1] = start, stop
    ranges[IN_BAG, 1] = ranges[OUT_OF_BAG, 0] = start + n_in_bag


@inline
def sum_magnitudes(pointer: StatePointer, shard: int) -> None:
    """Sum one shard's in-bag rows of the current node, for `compute_quantization_scales`."""
    state = pointer[0]
    rows, workspace, arguments = state.rows, state.workspace, state.workspace.arguments[0]
    row_range = workspace.row_ranges[shard, arguments.node, IN_BAG]
    abs_gradient_sum = hessian_sum = max_hessian = 0.0
    for row in workspace.row_indices[row_range[0] : row_range[1]]:
        abs_gradient_sum += abs(rows.gradients[arguments.gradient_index, row])
        hessian_sum += rows.hessians[arguments.gradient_index, row]
        max_hessian = max(max_hessian, rows.hessians[arguments.gradient_index, row])
    sums = workspace.node_sums[0, shard, arguments.node]
    sums.abs_gradient_sum, sums.hessian_sum = abs_gradient_sum, hessian_sum
    sums.max_hessian = max_hessian


@inline
def requantize_gradients(pointer: StatePointer, shard: int) -> None:
    """Quantize one shard's rows of the current node again, with that node's own scales."""
    state = pointer[0]
    rows, workspace, arguments = state.rows, state.workspace, state.workspace.arguments[0]
    node = state.trees[arguments.tree, arguments.node]
    row_range = workspace.row_ranges[shard, arguments.node, IN_BAG]
    for row in workspace.row_indices[row_range[0] : row_range[1]]:
        workspace.packed_gradients[row] = pack_gradient(
            rows.gradients[arguments.gradient_index, row] * node.gradient_scale,
            rows.hessians[arguments.gradient_index, row] * node.hessian_scale,
            draw_random_bits(arguments.seed, np.int64(row)),
        )
