"""Computes the values of a grown tree's nodes from float64 sums, and adds them to the scores."""

import numpy as np

from kodachi.arrays import AnyArray, Floats
from kodachi.compiling import inline
from kodachi_boosting.parallel import ALWAYS_PARALLEL, StatePointer, parallel_for, run_task
from kodachi_boosting.quantization import draw_random_bits
from kodachi_boosting.workspace import (
    COMPUTE_LEAF_QUANTILES,
    IN_BAG,
    SUM_LEAF_GRADIENTS,
    UPDATE_SCORES,
    GrowerParams,
)

# Keeps an exact tie in a weighted quantile independent of the summation order.
_QUANTILE_TOLERANCE = 1e-12


@inline
def sum_leaf_gradients(pointer: StatePointer, shard: int) -> None:
    """Sum one shard's in-bag rows of every leaf, for each of the tree's outputs."""
    state = pointer[0]
    workspace, arguments = state.workspace, state.workspace.arguments[0]
    nodes, sample_weight = state.trees[arguments.tree], state.rows.sample_weight
    for offset in range(len(workspace.node_sums)):
        gradients = state.rows.gradients[arguments.first_output + offset]
        hessians = state.rows.hessians[arguments.first_output + offset]
        for index in range(arguments.n_nodes):
            if nodes[index].left:
                continue
            row_range = workspace.row_ranges[shard, index, IN_BAG]
            rows = workspace.row_indices[row_range[0] : row_range[1]]
            gradient_sum = hessian_sum = 0.0
            for position in range(len(rows)):
                row = rows[position]
                gradient_sum += gradients[row]
                hessian_sum += hessians[row]
            weight_sum = 0.0 if len(sample_weight) else float(len(rows))
            if offset:
                weight_sum = workspace.node_sums[0, shard, index].weight_sum
            elif len(sample_weight):
                for position in range(len(rows)):
                    weight_sum += sample_weight[rows[position]]
            sums = workspace.node_sums[offset, shard, index]
            sums.gradient_sum, sums.hessian_sum = gradient_sum, hessian_sum
            sums.weight_sum = weight_sum


@inline
def compute_leaf_values(pointer: StatePointer, _: int) -> None:
    """Compute the values of every node of the grown tree, and update the scores."""
    state = pointer[0]
    workspace, params, loss, group = state.workspace, state.params, state.loss, state.tree_group
    arguments, n_shards = workspace.arguments[0], len(workspace.row_ranges)
    nodes = state.trees[arguments.tree, : arguments.n_nodes]
    parallel_for(group, pointer, SUM_LEAF_GRADIENTS, n_shards, ALWAYS_PARALLEL)
    for offset in range(len(workspace.node_sums)):
        _reduce_shard_sums(nodes, workspace.node_sums[offset])
        if loss.leaf_quantile:
            run_task(group, pointer, COMPUTE_LEAF_QUANTILES)
        else:
            _compute_newton_steps(nodes, params, loss.hessian_normalizer / loss.gradient_normalizer)
        _apply_shrinkage(nodes, params)
        _apply_monotonic_constraints(nodes, state.data.columns)
        for index in range(len(nodes)):
            state.node_values[arguments.tree, index, offset] = nodes[index].value
    parallel_for(group, pointer, UPDATE_SCORES, n_shards, ALWAYS_PARALLEL)


@inline
def _reduce_shard_sums(nodes: AnyArray, node_sums: AnyArray) -> None:
    for index in range(len(nodes)):
        node = nodes[index]
        node.gradient_sum = node.hessian_sum = node.weight_sum = 0.0
        for shard in range(0 if node.left else len(node_sums)):
            node.gradient_sum += node_sums[shard, index].gradient_sum
            node.hessian_sum += node_sums[shard, index].hessian_sum
            node.weight_sum += node_sums[shard, index].weight_sum


@inline
def _compute_newton_steps(nodes: AnyArray, params: GrowerParams, score_scale: float) -> None:
    for index in range(len(nodes)):
        node = nodes[index]
        gradient = np.copysign(max(abs(node.gradient_sum) - params.l1, 0.0), node.gradient_sum)
        hessian = node.hessian_sum + params.l2
        node.value = -gradient / hessian * score_scale if hessian > 0 else 0.0


@inline
def _apply_shrinkage(nodes: AnyArray, params: GrowerParams) -> None:
    """Shrink and clip the leaf values, and set each internal node to its children's mean."""
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        if node.left:
            left, right = nodes[node.left], nodes[node.left + 1]
            node.weight_sum = left.weight_sum + right.weight_sum
            right_fraction = right.weight_sum / node.weight_sum
            node.value = left.value + (right.value - left.value) * right_fraction
        else:
            step = params.learning_rate * node.value
            node.value = min(max(step, -params.max_delta_step), params.max_delta_step)


@inline
def _apply_monotonic_constraints(nodes: AnyArray, columns: AnyArray) -> None:
    """Bound both subtrees of a constrained split by the midpoint of the children's values."""
    nodes[0].lower_bound, nodes[0].upper_bound = -np.inf, np.inf
    for index in range(len(nodes)):
        node = nodes[index]
        node.value = min(max(node.value, node.lower_bound), node.upper_bound)
        if node.left:
            left, right = nodes[node.left], nodes[node.left + 1]
            left.lower_bound = right.lower_bound = node.lower_bound
            left.upper_bound = right.upper_bound = node.upper_bound
            midpoint = min(max((left.value + right.value) / 2, node.lower_bound), node.upper_bound)
            if columns[node.column].monotonic_cst > 0:
                left.upper_bound = right.lower_bound = midpoint
            elif columns[node.column].monotonic_cst < 0:
                left.lower_bound = right.upper_bound = midpoint


@inline
def compute_leaf_quantiles(pointer: StatePointer, _: int) -> None:
    """Set each leaf's value to the weighted `leaf_quantile` of its residuals."""
    state = pointer[0]
    rows, workspace, arguments = state.rows, state.workspace, state.workspace.arguments[0]
    nodes, residuals = state.trees[arguments.tree], workspace.residuals
    for index in range(arguments.n_nodes):
        node = nodes[index]
        if node.left:
            continue
        n_rows = 0
        for shard in range(len(workspace.row_ranges)):
            row_range = workspace.row_ranges[shard, index, IN_BAG]
            for row in workspace.row_indices[row_range[0] : row_range[1]]:
                residuals[n_rows, 0] = rows.y[row] - rows.scores[arguments.first_output, row]
                residuals[n_rows, 1] = rows.sample_weight[row] if len(rows.sample_weight) else 1.0
                n_rows += 1
        target_weight = state.loss.leaf_quantile * node.weight_sum
        node.value = _select_weighted(residuals[:n_rows], target_weight) if n_rows else 0.0


@inline
def _select_weighted(pairs: Floats, target_weight: float) -> float:
    """Return the smallest value whose cumulative weight reaches `target_weight`, by quickselect.

    The rows of `pairs` are (value, weight), and are reordered in place.
    """
    start, stop, iteration = 0, len(pairs), 0
    target_weight *= 1 - _QUANTILE_TOLERANCE
    while True:
        pivot = pairs[start + (draw_random_bits(iteration, stop) * (stop - start) >> 32), 0]
        below_pivot = np.nextafter(pivot, -np.inf)
        equal_start, weight_below = _partition_pairs(pairs, start, stop, below_pivot)
        iteration += 1
        if weight_below >= target_weight and equal_start > start:
            stop = equal_start
            continue
        start, weight_equal = _partition_pairs(pairs, equal_start, stop, pivot)
        target_weight -= weight_below + weight_equal
        if target_weight <= 0 or start in (stop, equal_start):
            return pivot  # type: ignore[no-any-return]


@inline
def _partition_pairs(pairs: Floats, start: int, stop: int, pivot: float) -> tuple[int, float]:
    """Move the values up to `pivot` to the front. Return their end index and their weight sum."""
    boundary, weight_sum = np.uint64(start), 0.0
    for position in range(np.uint64(start), np.uint64(stop)):
        value, weight = pairs[position, 0], pairs[position, 1]
        pairs[position, 0], pairs[position, 1] = pairs[boundary, 0], pairs[boundary, 1]
        pairs[boundary, 0], pairs[boundary, 1] = value, weight
        boundary += np.uint64(value <= pivot)
        weight_sum += weight * (value <= pivot)
    return np.int64(boundary), weight_sum  # type: ignore[return-value]


@inline
def update_scores(pointer: StatePointer, shard: int) -> None:
    """Add each leaf's value to the scores of one shard's in-bag and out-of-bag rows."""
    state = pointer[0]
    workspace, arguments = state.workspace, state.workspace.arguments[0]
    nodes, values = state.trees[arguments.tree], state.node_values[arguments.tree]
    for offset in range(values.shape[1]):
        scores = state.rows.scores[arguments.first_output + offset]
        for index in range(arguments.n_nodes):
            value = values[index, offset]
            for subset in range(0 if nodes[index].left else 2):
                row_range = workspace.row_ranges[shard, index, subset]
                rows = workspace.row_indices[row_range[0] : row_range[1]]
                for position in range(len(rows)):
                    scores[rows[position]] += value
