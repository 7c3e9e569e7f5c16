"""Finds a node's best split in its cumulative histograms.

With gradient sum G and Hessian sum H, a leaf's Newton step lowers the loss by half of

    score = max(|G| - l1, 0)² / (H + l2)

A split's gain is the sum of its children's scores minus the parent's. Scores are in quantized
units.
"""

from typing import NamedTuple

import numpy as np

from kodachi.arrays import AnyArray, Bytes, Codes
from kodachi.compiling import call_address, inline, use_widest_vectors
from kodachi.trees import CELLS_PER_COLUMN, MISSING_BIN, PackedGradients, cumulate
from kodachi_boosting.parallel import ALWAYS_PARALLEL, StatePointer, parallel_for
from kodachi_boosting.quantization import (
    COUNT_MODULUS,
    MAX_GRADIENT_SUM,
    MAX_HESSIAN_SUM,
    draw_random_bits,
    unpack_count,
    unpack_gradient,
    unpack_hessian,
)
from kodachi_boosting.workspace import (
    BUILD_PARTIAL_HISTOGRAMS,
    FINALIZE_HISTOGRAMS,
    NO_NODE,
    SEARCH_COLUMN_BLOCK,
    Float32s,
    GrowerParams,
    Record,
)

INVALID_SCORE = np.float32(-1)
_ZERO = np.float32(0)
_FINITE_MATH_FLAGS = ("nnan", "nsz", "contract")
_SIMD_LANES = 16
_MAX_BINARY_SEARCH_STEP = 128
# The quantized `l2` keeps denominators positive, and their products within float32.
_MIN_QUANTIZED_L2, _MAX_QUANTIZED_L2 = 0.5, 1e12
_MAX_INT32_THRESHOLD = 2**30
# Below this many additions, merging partial histograms costs more than dividing the rows saves.
_MIN_CELLS_FOR_PARTIAL_HISTOGRAMS = 100_000
# Rounding alone can give a gain of this many squared units, divided by the mean Hessian.
_MAX_ROUNDING_GAIN = 8.0
# Each category is smoothed with this many average rows, so that rare ones sort to the middle.
_CATEGORY_SMOOTHING_ROWS = 10
# Up to this many categories, the best split overfits no more than that of a numeric column.
_MAX_UNPENALIZED_CATEGORIES = 8


class SplitParams(NamedTuple):
    """Penalties and leaf size limits in one node's quantized units."""

    l1: np.float32
    l2: np.float32
    min_samples_leaf: np.int32
    sufficient_hessian: np.int32
    """A Hessian sum that implies `min_samples_leaf` rows, even if the packed count has wrapped."""


@inline
def find_best_splits(pointer: StatePointer, _: int) -> None:
    """Build the histograms and find the best split of the current node and of its sibling, if any.

    On entry, the sibling's histograms must hold those of the parent.
    """
    state = pointer[0]
    workspace, params, group = state.workspace, state.params, state.tree_group
    arguments, n_columns = workspace.arguments[0], len(state.data.columns)
    nodes, n_blocks = state.trees[arguments.tree], len(workspace.block_offsets) - 1
    n_cells = nodes[arguments.node].n_rows * n_columns
    arguments.has_histograms = False
    arguments.has_partial_histograms = (
        len(workspace.partial_histograms) > 0 and n_cells >= _MIN_CELLS_FOR_PARTIAL_HISTOGRAMS
    )
    if arguments.has_partial_histograms:
        arguments.build_id += 1
        n_shards = len(workspace.row_ranges)
        parallel_for(group, pointer, BUILD_PARTIAL_HISTOGRAMS, n_shards, ALWAYS_PARALLEL)

    # If no sampled column of a node has a valid split, a second pass searches all columns.
    sample_size = params.columns_per_node
    pending_sides = 0b01 if arguments.sibling == NO_NODE else 0b11
    while pending_sides:
        for side in range(2):
            index = arguments.sibling if side else arguments.node
            if pending_sides >> side & 1 and not can_split(nodes[index], params):
                pending_sides ^= 1 << side
            n_sampled = sample_size if pending_sides >> side & 1 else 0
            seed = draw_random_bits(arguments.seed, -2 - index)
            sample_columns(n_sampled, seed, workspace.is_sampled[side])
        parallel_for(group, pointer, SEARCH_COLUMN_BLOCK, n_blocks, ALWAYS_PARALLEL)
        arguments.has_histograms = True
        for side in range(2):
            if pending_sides >> side & 1:
                node = nodes[arguments.sibling if side else arguments.node]
                has_split = _select_best_split(node, workspace.block_splits[:, side], params)
                if has_split or sample_size == n_columns:
                    pending_sides ^= 1 << side
        sample_size = n_columns


@inline
def can_split(node: Record, params: GrowerParams) -> bool:
    return node.n_rows >= 2 * params.min_samples_leaf and node.depth < params.max_depth  # type: ignore[no-any-return]


@inline
def sample_columns(count: int, seed: int, is_sampled: Bytes) -> None:
    """Mark a uniformly random subset of `count` columns, by selection sampling (Algorithm S)."""
    for column in range(len(is_sampled)):
        n_remaining = len(is_sampled) - column
        is_selected = (
            count == n_remaining or (draw_random_bits(seed, column) * n_remaining) >> 32 < count
        )
        is_sampled[column] = is_selected
        count -= is_selected


@inline
def _select_best_split(node: Record, block_splits: AnyArray, params: GrowerParams) -> bool:
    """Store the best of `block_splits` in `node`, and return whether it is valid."""
    best = block_splits[0]
    for block in range(1, len(block_splits)):
        if block_splits[block].score > best.score:
            best = block_splits[block]
    if best.score == INVALID_SCORE:
        return False
    gain = best.score - _score_leaf(best.packed_total, _quantize_params(node, params))
    node.column, node.split_bin, node.missing_left = best.column, best.split_bin, best.missing_left
    node.gain = max(gain, 0.0) * node.hessian_scale / (node.gradient_scale * node.gradient_scale)
    node.needs_requantization = (
        gain * unpack_hessian(best.packed_total) < _MAX_ROUNDING_GAIN * node.n_rows
    )
    return True


@inline
def search_column_block(pointer: StatePointer, block: int) -> None:
    """Find the best split in one column block, for each side."""
    state = pointer[0]
    columns, workspace, scratch = state.data.columns, state.workspace, state.scratch
    arguments, scores = workspace.arguments[0], scratch.split_scores
    n_train_rows = state.trees[arguments.tree, 0].n_rows / state.params.subsample
    if not arguments.has_histograms:
        call_address(state.tree_group.task_addresses[FINALIZE_HISTOGRAMS], (pointer, block), None)
    for side in range(1 if arguments.sibling == NO_NODE else 2):
        index = arguments.sibling if side else arguments.node
        node, best = state.trees[arguments.tree, index], workspace.block_splits[block, side]
        params = _quantize_params(node, state.params)
        seed = draw_random_bits(arguments.seed + 1, -2 - index)
        is_splittable = workspace.is_splittable[node.histogram_index]
        best.score = INVALID_SCORE
        for column in range(workspace.block_offsets[block], workspace.block_offsets[block + 1]):
            if not (workspace.is_sampled[side, column] and is_splittable[column]):
                continue
            info, histogram = columns[column], workspace.histograms[node.histogram_index, column]
            n_bins, first_bin, missing_sum = info.n_bins, MISSING_BIN + 1, histogram[MISSING_BIN]
            total, penalty = histogram[n_bins - 1], np.float32(0)
            if info.is_category:
                ranks, sorted_histogram = scratch.category_ranks, scratch.sorted_histogram
                n_bins = sort_categories(
                    histogram[:n_bins], node.n_rows, ranks, sorted_histogram, scores
                )
                histogram, first_bin, missing_sum = sorted_histogram, 0, 0
                penalty = _compute_cardinality_penalty(n_bins, n_train_rows)
            # A descendant can sort categories differently, but has no new valid numeric split.
            may_split = info.is_category or node.n_rows >= COUNT_MODULUS
            for missing_left in range(2 if missing_sum else 1):
                missing_right = 0 if missing_left else missing_sum
                start, stop = find_valid_range(histogram[:n_bins], first_bin, missing_right, params)
                may_split |= start < stop
                if arguments.uses_random_splits and not info.is_category and start < stop:
                    start += draw_random_bits(seed, column) * (stop - start) >> 32
                    stop = start + 1
                bins = start, stop
                score = score_splits(
                    histogram, bins, missing_right, total, info.monotonic_cst, params, scores
                )
                penalized_score = min(score, max(score - penalty, np.float32(0)))
                if penalized_score > best.score:
                    split_bin = start
                    while scores[split_bin] != score:
                        split_bin += 1
                    best.score, best.column, best.split_bin = penalized_score, column, split_bin
                    best.missing_left, best.packed_total = missing_left, total
            is_splittable[column] = may_split


@inline
def _quantize_params(node: Record, params: GrowerParams) -> SplitParams:
    return SplitParams(
        np.float32(params.l1 * node.gradient_scale),
        np.float32(min(max(params.l2 * node.hessian_scale, _MIN_QUANTIZED_L2), _MAX_QUANTIZED_L2)),
        np.int32(min(params.min_samples_leaf, _MAX_INT32_THRESHOLD)),
        np.int32(min(params.min_samples_leaf * node.max_hessian, _MAX_INT32_THRESHOLD)),
    )


@inline
def _apply_soft_threshold(gradient: np.float32, l1: np.float32) -> np.float32:
    return np.copysign(max(abs(gradient) - l1, _ZERO), gradient)  # type: ignore[no-any-return]


@inline
def _has_min_samples(packed: int, params: SplitParams) -> bool:
    has_count = unpack_count(packed) >= params.min_samples_leaf
    return has_count | (unpack_hessian(packed) >= params.sufficient_hessian)  # type: ignore[return-value]


@inline
def _score_leaf(packed: int, params: SplitParams) -> float:
    gradient = np.float64(_apply_soft_threshold(np.float32(unpack_gradient(packed)), params.l1))
    return gradient * gradient / (unpack_hessian(packed) + np.float64(params.l2))


@inline
def find_valid_range(
    histogram: PackedGradients, first_bin: int, missing_right: int, params: SplitParams
) -> tuple[int, int]:
    """Return the range of split bins, from `first_bin`, that leave `min_samples_leaf` per child.

    A split at `bin` sends `histogram[bin] - missing_right` left, where `missing_right` is the
    packed sum of the missing values that go right.
    """
    last = len(histogram) - 1
    before_start = before_stop = first_bin - 1
    step = _MAX_BINARY_SEARCH_STEP
    while step > last + 1:
        step >>= 1
    while step:  # two branchless binary searches
        probe = min(before_start + step, last)
        left = histogram[probe] - missing_right
        before_start += (probe - before_start) * (not _has_min_samples(left, params))
        probe = min(before_stop + step, last)
        right = histogram[last] - histogram[probe] + missing_right
        before_stop += (probe - before_stop) * _has_min_samples(right, params)
        step >>= 1
    return before_start + 1, before_stop + 1


@inline(fastmath=_FINITE_MATH_FLAGS)
def _score_split(left: int, total: int, monotonic_cst: np.int64, params: SplitParams) -> np.float32:
    """Return the sum of the children's scores, or `INVALID_SCORE` if `monotonic_cst` fails."""
    left_gradient = np.float32(unpack_gradient(left))
    left_hessian = np.float32(unpack_hessian(left))
    right_gradient = np.float32(unpack_gradient(total)) - left_gradient
    right_hessian = np.float32(unpack_hessian(total)) - left_hessian + params.l2
    left_hessian += params.l2
    if params.l1:
        left_gradient = _apply_soft_threshold(left_gradient, params.l1)
        right_gradient = _apply_soft_threshold(right_gradient, params.l1)
    left_term, right_term = left_gradient * right_hessian, right_gradient * left_hessian
    if monotonic_cst and np.float32(monotonic_cst) * (left_term - right_term) < _ZERO:
        return INVALID_SCORE
    numerator = left_gradient * left_term + right_gradient * right_term
    return numerator / (left_hessian * right_hessian)


@inline(fastmath=_FINITE_MATH_FLAGS)
def score_splits(
    histogram: PackedGradients,
    bin_range: tuple[int, int],
    missing_right: int,
    total: int,
    monotonic_cst: int,
    params: SplitParams,
    scores: Float32s,
) -> np.float32:
    """Write the score of each split bin in `bin_range` to `scores`, and return the maximum.

    Both arrays need `CELLS_PER_COLUMN` elements, because whole SIMD vectors are read and written.
    """
    use_widest_vectors()
    start, stop = bin_range
    # Scores sort like their bit patterns, and LLVM vectorizes an integer maximum.
    max_bits = np.float32(INVALID_SCORE).view(np.int32)
    if monotonic_cst or params.l1 or stop - start < _SIMD_LANES // 4:
        for index in range(start, stop):
            left = histogram[index] - missing_right
            scores[index] = _score_split(left, total, np.int64(monotonic_cst), params)
            max_bits = max(max_bits, np.float32(scores[index]).view(np.int32))
        return np.int32(max_bits).view(np.float32)

    padded_length = (stop - start + _SIMD_LANES - 1) // _SIMD_LANES * _SIMD_LANES
    offset = min(start, CELLS_PER_COLUMN - padded_length)
    n_skipped, n_valid = np.uint32(start - offset), np.uint32(stop - start)
    histogram = histogram[offset : offset + padded_length]
    scores = scores[offset : offset + padded_length]
    without_l1 = SplitParams(_ZERO, params.l2, params.min_samples_leaf, params.sufficient_hessian)
    for index in range(len(histogram)):
        left = histogram[index] - missing_right
        scores[index] = score = _score_split(left, total, np.int64(0), without_l1)
        is_valid = np.uint32(np.uint32(index) - n_skipped) < n_valid
        max_bits = max(max_bits, np.float32(score if is_valid else INVALID_SCORE).view(np.int32))
    return np.int32(max_bits).view(np.float32)


@inline
def sort_categories(
    histogram: PackedGradients,
    n_rows: int,
    ranks: Codes,
    sorted_histogram: PackedGradients,
    keys: Float32s,
) -> int:
    """Sort the non-empty bins by smoothed mean gradient (Fisher's method) and return their count.

    `sorted_histogram` receives their cumulative histogram, and `ranks` each bin's index in it, or
    -1 for an empty bin. `keys` is a scratch buffer.
    """
    total = histogram[len(histogram) - 1]
    mean_gradient = unpack_gradient(total) / (unpack_hessian(total) + 0.5)
    smoothing = _CATEGORY_SMOOTHING_ROWS * unpack_hessian(total) / n_rows + 0.5
    n_present = previous = 0
    for index in range(len(histogram)):
        bin_sum = histogram[index] - previous
        previous = histogram[index]
        centered_gradient = unpack_gradient(bin_sum) - mean_gradient * unpack_hessian(bin_sum)
        keys[n_present] = centered_gradient / (unpack_hessian(bin_sum) + smoothing)
        ranks[index] = n_present if bin_sum else -1
        n_present += bin_sum != 0
    # With the index in its low byte each key is unique, so its rank is the count of smaller keys.
    # That count vectorizes, and is faster than a comparison sort.
    bits = keys[:n_present].view(np.int32)
    for index in range(n_present):
        bits[index] = (bits[index] ^ ((bits[index] >> 31) & 0x7FFFFFFF)) & ~0xFF | index
    previous = 0
    for index in range(len(histogram)):
        if ranks[index] >= 0:
            key, rank = bits[ranks[index]], np.int32(0)
            for other in range(n_present):
                rank = np.int32(rank + (bits[other] < key))
            ranks[index] = rank
            sorted_histogram[rank] = histogram[index] - previous
        previous = histogram[index]
    cumulate(sorted_histogram[:n_present])
    return n_present


@inline
def _compute_cardinality_penalty(n_categories: int, n_train_rows: float) -> np.float32:
    """Return the gain that the best split of `n_categories` is expected to get from noise.

    Each category adds about mean(|g|)² / mean(h), and the root's scales determine both means.
    """
    gain_per_category = MAX_GRADIENT_SUM * MAX_GRADIENT_SUM / MAX_HESSIAN_SUM / n_train_rows
    return np.float32(max(n_categories - _MAX_UNPENALIZED_CATEGORIES, 0) * gain_per_category)
