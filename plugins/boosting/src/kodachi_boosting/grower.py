"""Grows one tree leaf-wise (best first)."""

from kodachi.arrays import AnyArray, Bytes, Codes, Indices
from kodachi.compiling import inline
from kodachi.trees import MISSING_BIN, PackedGradients, partition_by_bin
from kodachi_boosting.parallel import ALWAYS_PARALLEL, StatePointer, parallel_for, run_task
from kodachi_boosting.quantization import (
    compute_quantization_scales,
    draw_random_bits,
    unpack_hessian,
)
from kodachi_boosting.split_search import can_split, sort_categories
from kodachi_boosting.workspace import (
    COMPUTE_LEAF_VALUES,
    FINALIZE_HISTOGRAMS,
    FIND_BEST_SPLITS,
    IN_BAG,
    INITIALIZE_ROOT,
    NO_HISTOGRAM,
    NO_NODE,
    PARTITION_ROWS,
    PROJECT_GRADIENTS,
    REQUANTIZE_GRADIENTS,
    SPLIT_NODE,
    SUM_MAGNITUDES,
    Record,
)

_MIN_PARALLEL_ROWS = 1_000
# A node's histograms are rebuilt only if its gradient scale grows by more than this factor.
_MIN_REQUANTIZATION_FACTOR = 1024.0


@inline
def grow_tree(pointer: StatePointer, first_output: int) -> None:
    """Grow the current round's tree for `first_output`, and add its predictions to the scores."""
    state = pointer[0]
    workspace, group, params = state.workspace, state.tree_group, state.params
    arguments, n_shards = workspace.arguments[0], len(workspace.row_ranges)
    arguments.tree = state.round_indices[1] * params.trees_per_round + first_output
    arguments.first_output = arguments.gradient_index = first_output
    arguments.n_nodes = 1
    tree_in_run = state.round_indices[0] * params.trees_per_round + first_output
    arguments.seed = draw_random_bits(params.seed, tree_in_run)
    arguments.uses_random_splits = (
        draw_random_bits(arguments.seed + 1, first_output) < params.random_split_fraction * 2.0**32
    )
    if params.trees_per_round < len(state.rows.scores):
        arguments.gradient_index = len(state.rows.scores)
        parallel_for(group, pointer, PROJECT_GRADIENTS, n_shards, ALWAYS_PARALLEL)
    nodes = state.trees[arguments.tree]
    root = nodes[0]
    compute_quantization_scales(root, state.rows.shard_sums[:, arguments.gradient_index])
    parallel_for(group, pointer, INITIALIZE_ROOT, n_shards, ALWAYS_PARALLEL)
    root.depth = root.histogram_index = 0
    _initialize_leaf(root, workspace.row_ranges[:, 0])
    arguments.node, arguments.sibling = 0, NO_NODE
    _mark_splittable(workspace.is_splittable[root.histogram_index])
    if len(state.data.columns):
        run_task(group, pointer, FIND_BEST_SPLITS)

    while arguments.n_nodes < len(nodes) and not state.stop_flag[0]:
        arguments.node, arguments.sibling = _find_best_leaf(nodes[: arguments.n_nodes]), NO_NODE
        if arguments.node == NO_NODE:
            break
        node = nodes[arguments.node]
        if node.histogram_index == NO_HISTOGRAM:
            # The sums are exact, so the rebuilt histograms equal those that were evicted.
            node.histogram_index = _evict_histogram(nodes[: arguments.n_nodes])
            _mark_splittable(workspace.is_splittable[node.histogram_index])
            arguments.has_partial_histograms = False
            n_blocks = len(workspace.block_offsets) - 1
            parallel_for(group, pointer, FINALIZE_HISTOGRAMS, n_blocks, ALWAYS_PARALLEL)
        if not node.needs_requantization:
            run_task(group, pointer, SPLIT_NODE)
            continue
        # An outlier in another node can make the scale so small that these gradients round to 0.
        is_parallel = node.n_rows >= _MIN_PARALLEL_ROWS
        parallel_for(group, pointer, SUM_MAGNITUDES, n_shards, is_parallel)
        previous_scales = node.gradient_scale, node.hessian_scale, node.max_hessian
        compute_quantization_scales(node, workspace.node_sums[0, :, arguments.node])
        if node.gradient_scale > _MIN_REQUANTIZATION_FACTOR * previous_scales[0]:
            parallel_for(group, pointer, REQUANTIZE_GRADIENTS, n_shards, ALWAYS_PARALLEL)
            run_task(group, pointer, FIND_BEST_SPLITS)
        else:
            node.gradient_scale, node.hessian_scale, node.max_hessian = previous_scales
        node.needs_requantization = False
    run_task(group, pointer, COMPUTE_LEAF_VALUES)


@inline
def _initialize_leaf(node: Record, row_ranges: Indices) -> None:
    node.left, node.n_rows, node.gain, node.needs_requantization = 0, 0, 0.0, False
    for shard in range(len(row_ranges)):
        node.n_rows += row_ranges[shard, IN_BAG, 1] - row_ranges[shard, IN_BAG, 0]


@inline
def _find_best_leaf(nodes: AnyArray) -> int:
    """Return the index of the leaf to split or requantize next, or `NO_NODE`."""
    best_index, best_gain = NO_NODE, -1.0
    for index in range(len(nodes)):
        node = nodes[index]
        if (
            node.left == 0
            and node.gain > best_gain
            and (node.gain > 0 or node.needs_requantization)
        ):
            best_index, best_gain = index, node.gain
    return best_index


@inline
def _mark_splittable(is_splittable: Bytes) -> None:
    for column in range(len(is_splittable)):
        is_splittable[column] = 1


@inline
def _evict_histogram(nodes: AnyArray) -> int:
    """Take the histograms of the leaf that would be split last, and return their index."""
    evicted = NO_NODE
    for index in range(len(nodes)):
        node = nodes[index]
        has_histogram = node.left == 0 and node.histogram_index != NO_HISTOGRAM
        if has_histogram and (evicted == NO_NODE or node.gain < nodes[evicted].gain):
            evicted = index
    histogram_index: int = nodes[evicted].histogram_index
    nodes[evicted].histogram_index = NO_HISTOGRAM
    return histogram_index


@inline
def split_node(pointer: StatePointer, _: int) -> None:
    """Apply the current node's best split, and find the best splits of its children."""
    state = pointer[0]
    workspace, group, scratch = state.workspace, state.tree_group, state.scratch
    arguments = workspace.arguments[0]
    nodes = state.trees[arguments.tree]
    parent, left = nodes[arguments.node], arguments.n_nodes
    info, left_mask = state.data.columns[parent.column], state.left_masks[arguments.tree, left // 2]
    histogram = workspace.histograms[parent.histogram_index, parent.column, : info.n_bins]
    if info.is_category:
        ranks, sorted_histogram = scratch.category_ranks, scratch.sorted_histogram
        sort_categories(histogram, parent.n_rows, ranks, sorted_histogram, scratch.split_scores)
        _fill_categorical_mask(parent, histogram, sorted_histogram, ranks, left_mask)
    else:
        _fill_numeric_mask(parent, histogram, left_mask)
    parent.left = left
    arguments.n_nodes += 2
    is_parallel = parent.n_rows >= _MIN_PARALLEL_ROWS
    parallel_for(group, pointer, PARTITION_ROWS, len(workspace.row_ranges), is_parallel)

    for index in range(left, left + 2):
        child = nodes[index]
        child.depth = parent.depth + 1
        _initialize_leaf(child, workspace.row_ranges[:, index])
        child.gradient_scale, child.hessian_scale = parent.gradient_scale, parent.hessian_scale
        child.max_hessian = parent.max_hessian
    # The smaller child builds new histograms, and the larger subtracts them from the parent's.
    is_left_larger = nodes[left].n_rows > nodes[left + 1].n_rows
    arguments.node, arguments.sibling = left + is_left_larger, left + 1 - is_left_larger
    smaller, larger = nodes[arguments.node], nodes[arguments.sibling]
    smaller.histogram_index, larger.histogram_index = left // 2 + 1, parent.histogram_index
    if smaller.histogram_index >= len(workspace.histograms):
        smaller.histogram_index = _evict_histogram(nodes[:left])
    if arguments.n_nodes < len(nodes) and can_split(larger, state.params):
        parent_flags = workspace.is_splittable[parent.histogram_index]
        child_flags = workspace.is_splittable[smaller.histogram_index]
        for column in range(len(child_flags)):
            child_flags[column] = parent_flags[column]
        run_task(group, pointer, FIND_BEST_SPLITS)


@inline
def _fill_numeric_mask(node: Record, histogram: PackedGradients, left_mask: Bytes) -> None:
    low = high = node.split_bin
    while low > MISSING_BIN + 1 and histogram[low - 1] == histogram[low]:
        low -= 1
    while high + 1 < len(histogram) and histogram[high + 1] == histogram[high]:
        high += 1
    # Split in the middle of a run of empty bins, unless only missing values go right.
    node.split_bin = high if high + 1 == len(histogram) else (low + high) // 2
    if histogram[MISSING_BIN] == 0:
        node.missing_left = _is_left_heavier(histogram[high], histogram[len(histogram) - 1])
    split_bin = node.split_bin
    for index in range(len(histogram)):
        left_mask[index] = index <= split_bin
    left_mask[MISSING_BIN] = node.missing_left


@inline
def _fill_categorical_mask(
    node: Record,
    histogram: PackedGradients,
    sorted_histogram: PackedGradients,
    ranks: Codes,
    left_mask: Bytes,
) -> None:
    default_left = _is_left_heavier(sorted_histogram[node.split_bin], histogram[len(histogram) - 1])
    for index in range(len(histogram)):
        left_mask[index] = default_left if ranks[index] < 0 else ranks[index] <= node.split_bin
    node.missing_left = left_mask[MISSING_BIN]


@inline
def _is_left_heavier(left: int, total: int) -> bool:
    return 2 * unpack_hessian(left) >= unpack_hessian(total)  # type: ignore[return-value]


@inline
def partition_rows(pointer: StatePointer, shard: int) -> None:
    """Partition one shard's rows of the current node between its children."""
    state = pointer[0]
    data, workspace, arguments = state.data, state.workspace, state.workspace.arguments[0]
    node, ranges = state.trees[arguments.tree, arguments.node], workspace.row_ranges[shard]
    bins = data.by_column[data.columns[node.column].feature_index]
    left_mask = state.left_masks[arguments.tree, node.left // 2]
    for subset in range(2):  # in-bag and out-of-bag
        start, stop = ranges[arguments.node, subset, 0], ranges[arguments.node, subset, 1]
        rows = workspace.row_indices[start:stop]
        n_left = partition_by_bin(rows, bins, left_mask, state.scratch.row_indices)
        ranges[node.left, subset, 0], ranges[node.left + 1, subset, 1] = start, stop
        ranges[node.left, subset, 1] = ranges[node.left + 1, subset, 0] = start + n_left
