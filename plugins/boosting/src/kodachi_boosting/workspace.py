"""The data structures that the histogram booster's kernels read and write.

| term | meaning |
|---|---|
| shard | a fixed range of rows. Floats are summed per shard, so any thread count gives one result |
| in-bag row | a row that the current tree trains on. Out-of-bag rows only follow its splits |
| packed gradient | a row's count, gradient and Hessian as one integer: see `quantization` |
| projection | for vector leaves, a random signed sum of all outputs, which chooses the splits |
| column block | adjacent columns of one panel, which one task searches |
| side | 0 for the node whose histograms are built, 1 for the sibling that subtracts them |
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kodachi.arrays import AnyArray, Bytes, Codes, Floats, Indices
from kodachi.protocols import LossTile
from kodachi.trees import PackedGradients, RowIndices
from kodachi_boosting.parallel import WorkerGroup

type Float32s = NDArray[np.float32]
type Record = Any
"""An element of a structured array. In a kernel, its fields are attributes."""

# Task types. They are NumPy integers because Numba recompiles a callee for each Python int literal.
(
    COMPUTE_GRADIENTS,
    GROW_TREE,
    PROJECT_GRADIENTS,
    INITIALIZE_ROOT,
    SUM_MAGNITUDES,
    REQUANTIZE_GRADIENTS,
    FIND_BEST_SPLITS,
    BUILD_PARTIAL_HISTOGRAMS,
    SEARCH_COLUMN_BLOCK,
    SPLIT_NODE,
    PARTITION_ROWS,
    FINALIZE_HISTOGRAMS,
    SUM_LEAF_GRADIENTS,
    COMPUTE_LEAF_VALUES,
    COMPUTE_LEAF_QUANTILES,
    UPDATE_SCORES,
) = np.arange(16)

IN_BAG, OUT_OF_BAG = range(2)
NO_NODE = NO_HISTOGRAM = -1


def _make_record_dtype(**fields: type) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


COLUMN_DTYPE = _make_record_dtype(
    feature_index=np.int32, n_bins=np.int32, is_category=np.bool_, monotonic_cst=np.int8
)

NODE_DTYPE = _make_record_dtype(
    left=np.int32,  # 0 in a leaf. The right child is `left + 1`.
    depth=np.int32,
    histogram_index=np.int32,  # `NO_HISTOGRAM` after eviction
    n_rows=np.int64,  # in-bag rows only
    # The best split, which is applied if the node gets children.
    gain=np.float64,
    column=np.int32,
    split_bin=np.int32,  # the last bin that goes left; for categories, its rank
    missing_left=np.bool_,
    needs_requantization=np.bool_,  # its gain is within the quantization error
    # Quantization scales, and the largest Hessian of a row after scaling.
    gradient_scale=np.float64,
    hessian_scale=np.float64,
    max_hessian=np.float64,
    # Set after the tree is grown, for one output at a time.
    gradient_sum=np.float64,
    hessian_sum=np.float64,
    weight_sum=np.float64,
    value=np.float64,
    lower_bound=np.float64,
    upper_bound=np.float64,
)

GRADIENT_SUMS_DTYPE = _make_record_dtype(
    gradient_sum=np.float64,
    hessian_sum=np.float64,
    weight_sum=np.float64,
    abs_gradient_sum=np.float64,
    max_hessian=np.float64,
)

SPLIT_DTYPE = _make_record_dtype(
    packed_total=np.int64,
    score=np.float32,
    column=np.int32,
    split_bin=np.int32,
    missing_left=np.bool_,
)

TASK_ARGUMENTS_DTYPE = _make_record_dtype(
    tree=np.int64,  # an index into `WorkerState.trees`
    first_output=np.int64,
    gradient_index=np.int64,  # the row of `RowData.gradients` that chooses the splits
    seed=np.int64,
    n_nodes=np.int64,
    node=np.int64,  # the current node
    sibling=np.int64,
    build_id=np.int64,  # incremented for each build of partial histograms
    has_partial_histograms=np.bool_,
    has_histograms=np.bool_,
    uses_random_splits=np.bool_,
)


class BinnedData(NamedTuple):
    """The bin of each feature in each row, in two memory layouts."""

    by_column: Bytes
    panels: Bytes
    columns: AnyArray
    """`COLUMN_DTYPE`, for the features that can be split."""


class RowData(NamedTuple):
    """Targets, scores and derivatives of all rows."""

    y: Floats
    sample_weight: Floats
    """Empty if every weight is 1."""
    roles: Bytes
    shard_offsets: Indices
    scores: Floats
    """Shape (n_outputs, n_rows)."""
    gradients: Float32s
    """Like `scores`, followed by the projection if there is one. Multiplied by the sample weight,
    and 0 unless the row's role is `TRAIN`."""
    hessians: Float32s
    shard_sums: AnyArray
    """`GRADIENT_SUMS_DTYPE`, shape (n_shards, len(gradients))."""
    shard_losses: Floats
    """Shape (n_shards, 2): the training and validation loss."""


class CompiledLoss(NamedTuple):
    """A `Loss` in the form that kernels can call."""

    evaluator_address: int
    parameters: Floats
    gradient_normalizer: float
    """Scales gradients to about 1, so that they fit in float32 for a target in any units."""
    hessian_normalizer: float
    leaf_quantile: float
    """0 for Newton steps."""


class GrowerParams(NamedTuple):
    """Hyperparameters, with `l1` and `l2` on the scale of the normalized derivatives."""

    trees_per_round: int
    learning_rate: float
    max_delta_step: float
    max_depth: int
    min_samples_leaf: int
    l1: float
    l2: float
    subsample: float
    columns_per_node: int
    random_split_fraction: float
    seed: int


class Workspace(NamedTuple):
    """The buffers for growing one tree, shared by the workers that grow it."""

    arguments: AnyArray
    """One `TASK_ARGUMENTS_DTYPE` record, which the leader sets before it runs tasks."""
    row_indices: RowIndices
    row_ranges: Indices
    """Shape (n_shards, n_nodes, 2, 2): the in-bag and out-of-bag ranges of `row_indices`."""
    is_in_bag: Bytes
    packed_gradients: PackedGradients
    histograms: PackedGradients
    """Cumulative, with shape (n_histograms, n_columns, `CELLS_PER_COLUMN`). Leaves share them."""
    is_splittable: Bytes
    """Shape (n_histograms, n_columns). Where 0, no split is valid and the histogram is stale."""
    partial_histograms: PackedGradients
    """Shape (n_workers, n_columns, `CELLS_PER_COLUMN`), or empty if workers divide only columns."""
    partial_build_ids: Indices
    """For each worker, the `build_id` of its partial histograms."""
    block_offsets: Indices
    is_sampled: Bytes
    """Shape (2, n_columns): the columns to search for each side."""
    block_splits: AnyArray
    """`SPLIT_DTYPE`, shape (n_blocks, 2): the best split of each column block and side."""
    node_sums: AnyArray
    """`GRADIENT_SUMS_DTYPE`, shape (n_values, n_shards, n_nodes)."""
    residuals: Floats
    """Shape (n_rows, 2): residual and sample weight. Empty for Newton steps."""


class Scratch(NamedTuple):
    """The buffers that are private to one worker."""

    row_indices: RowIndices
    sorted_histogram: PackedGradients
    category_ranks: Codes
    split_scores: Float32s
    tile: LossTile
    tile_weights: Floats


class WorkerState(NamedTuple):
    """Everything that a task can access."""

    data: BinnedData
    rows: RowData
    loss: CompiledLoss
    params: GrowerParams
    workspace: Workspace
    scratch: Scratch
    trees: AnyArray
    """`NODE_DTYPE`, shape (n_trees, max_nodes), for the rounds of one batch."""
    node_values: Floats
    """Shape (n_trees, max_nodes, n_values). Vector leaves have one value per output."""
    left_masks: Bytes
    """Shape (n_trees, max_splits, n_bins): 1 where the bin goes left."""
    round_indices: Indices
    """The current round's index in the whole run, and in its batch."""
    stop_flag: Bytes
    round_group: WorkerGroup
    """The workers that divide the loss evaluation, and possibly the trees of a round."""
    tree_group: WorkerGroup
    """The workers that grow one tree: `round_group`, or this worker alone."""
