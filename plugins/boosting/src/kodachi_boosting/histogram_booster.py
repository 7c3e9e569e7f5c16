"""Histogram-based gradient boosting: bins the features, runs the kernels and exports the trees."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kodachi.arrays import AnyArray, Booleans, Bytes, Floats, Indices, as_read_only
from kodachi.compiling import compile_function, get_kernel_address, kernel
from kodachi.data import Dataset, Features
from kodachi.protocols import LossTile
from kodachi.runtime import Context
from kodachi.settings import resolve_max_features
from kodachi.trees import (
    CELLS_PER_COLUMN,
    LEAF,
    MAX_BINS,
    MISSING_BIN,
    Bins,
    Trees,
    arrange_in_panels,
    bin_features,
    concatenate_trees,
)
from kodachi_boosting import grower, histogram, leaf_values, quantization, split_search, workspace
from kodachi_boosting.config import BoostingConfig
from kodachi_boosting.objective import TRAIN, VALIDATION, BoostingObjective
from kodachi_boosting.parallel import (
    ALWAYS_PARALLEL,
    WorkerGroup,
    allocate_task_counters,
    distribute_tasks,
    make_example_pointer,
    make_state_pointer,
    parallel_for,
    run_worker_group,
    run_worker_loop,
)
from kodachi_boosting.predictors import BoostedTrees
from kodachi_boosting.target_encoding import fit_target_encoder
from kodachi_boosting.workspace import (
    COMPUTE_GRADIENTS,
    GROW_TREE,
    BinnedData,
    CompiledLoss,
    GrowerParams,
    RowData,
    Scratch,
    WorkerState,
    Workspace,
)

_TASK_FUNCTIONS: dict[Any, Any] = {
    workspace.COMPUTE_GRADIENTS: quantization.compute_gradients,
    workspace.GROW_TREE: grower.grow_tree,
    workspace.PROJECT_GRADIENTS: quantization.project_gradients,
    workspace.INITIALIZE_ROOT: quantization.initialize_root,
    workspace.SUM_MAGNITUDES: quantization.sum_magnitudes,
    workspace.REQUANTIZE_GRADIENTS: quantization.requantize_gradients,
    workspace.FIND_BEST_SPLITS: split_search.find_best_splits,
    workspace.BUILD_PARTIAL_HISTOGRAMS: histogram.build_partial_histograms,
    workspace.FINALIZE_HISTOGRAMS: histogram.finalize_histograms,
    workspace.SEARCH_COLUMN_BLOCK: split_search.search_column_block,
    workspace.SPLIT_NODE: grower.split_node,
    workspace.PARTITION_ROWS: grower.partition_rows,
    workspace.SUM_LEAF_GRADIENTS: leaf_values.sum_leaf_gradients,
    workspace.COMPUTE_LEAF_VALUES: leaf_values.compute_leaf_values,
    workspace.COMPUTE_LEAF_QUANTILES: leaf_values.compute_leaf_quantiles,
    workspace.UPDATE_SCORES: leaf_values.update_scores,
}
_task_addresses = np.zeros(len(_TASK_FUNCTIONS) + 1, np.int64)

ROW_OVERHEAD_CELLS = 8
"""The cost per row and tree that does not depend on the columns, in histogram additions."""

_BINS_PER_COLUMN = MAX_BINS + 1  # including `MISSING_BIN`
_TILE_CELLS, _TILE_ROW_MULTIPLE, _MIN_TILE_ROWS = 1024, 32, 128
# Progress and early stopping are checked between batches, so these limits keep a batch short.
_MAX_BATCH_CELLS, _MAX_BATCH_LEAVES = 2**27, 2**14
# A round with fewer histogram additions per worker ends before another worker can contribute.
_MIN_CELLS_PER_WORKER = 20_000
# With more rows, a workspace per worker costs more than growing each tree in parallel.
_MAX_ROWS_FOR_TREE_PARALLELISM = 100_000
# With this many columns per worker, panels balance the load and partial histograms would be large.
_MIN_WIDE_COLUMNS_PER_WORKER = 128
# Whole trees are the tasks only if the workers are busy for this fraction of a round.
_MIN_TREE_PARALLEL_EFFICIENCY = 0.75
# There are about sqrt(n_rows) / 40 shards, so that a leaf has long runs of rows in each, or twice
# as many where that is too few for 16 workers.
_SHARD_COUNT_DIVISOR, _MIN_SHARDS_WITHOUT_DOUBLING = 40, 16
# The leaves' histograms of one booster. Beyond this they are evicted, and rebuilt on demand.
_MAX_HISTOGRAM_BYTES = 2**27
_MIN_HISTOGRAMS = 2  # for a node and its sibling


class BinnedFeatures(NamedTuple):
    """The kernels' input, and the metadata per column that converts bins back to values."""

    data: BinnedData
    edges: Floats
    has_missing: Booleans

    @property
    def n_bins(self) -> int:
        return int(self.data.columns["n_bins"].sum())


class HistogramBooster:
    """A `Booster` of histogram trees, trained on the rows whose role is `TRAIN`."""

    def __init__(
        self,
        data: Dataset,
        objective: BoostingObjective,
        row_roles: Bytes,
        monotonic_cst: Mapping[int, int],
        config: BoostingConfig,
        context: Context,
    ) -> None:
        # This comes first, so that its temporary arrays are freed before the buffers are allocated.
        self._init_score = objective.compute_init_score(row_roles)
        self._encoder, encoded = fit_target_encoder(
            data, row_roles == TRAIN, config.max_bins, context.rng()
        )
        binned = _bin_columns(data.features, encoded, monotonic_cst, config.max_bins, context)
        self._binned, self._link, self._context = binned, objective.loss.link, context
        self._tree_batches: list[Trees] = []
        self._n_rounds = 0

        n_rows, n_columns = len(row_roles), len(binned.data.columns)
        n_outputs = len(self._init_score)
        n_leaves = max(1, min(config.max_leaf_nodes, n_rows // config.min_samples_leaf))
        n_trees = 1 if config.vector_leaves and not objective.loss.leaf_quantile else n_outputs
        n_cells = n_trees * (n_rows * n_columns + n_leaves * binned.n_bins)
        n_cells += n_outputs * n_rows * ROW_OVERHEAD_CELLS
        self.rounds_per_batch = max(
            1, min(_MAX_BATCH_CELLS // n_cells, _MAX_BATCH_LEAVES // (n_leaves * n_outputs))
        )
        loss = _compile_loss(objective, self._init_score)
        self.worker_states = _allocate_worker_states(
            _allocate_row_data(objective, row_roles, self._init_score, n_trees),
            binned.data,
            loss,
            _make_grower_params(config, objective, loss, n_trees, n_columns, context),
            np.empty((self.rounds_per_batch * n_trees, 2 * n_leaves - 1), workspace.NODE_DTYPE),
            max(1, min(context.threads, n_cells // _MIN_CELLS_PER_WORKER)),
            context.stop_flag,
        )
        _compile_tasks(self.worker_states[0])

    def run_rounds(self, n_rounds: int, *, keep_estimators: bool) -> Floats:
        losses = np.zeros((n_rounds + 1, 2))
        state = self.worker_states[0]
        for start in range(0, n_rounds, self.rounds_per_batch):
            batch_size = min(self.rounds_per_batch, n_rounds - start)
            trees = state.trees[: batch_size * state.params.trees_per_round]
            trees["left"] = 0
            losses[start] = 0
            batch_losses = losses[start : start + batch_size + 1]
            leader, *workers = (
                functools.partial(_run_batch, worker_state, self._n_rounds, batch_losses)
                for worker_state in self.worker_states
            )
            run_worker_group(state.round_group.task_counters, leader, workers, self._context)
            self._context.raise_if_cancelled()
            self._n_rounds += batch_size
            if keep_estimators:
                self._tree_batches.append(_export_trees(trees, state, self._binned))
        return losses

    def build_predictor(self, losses: Floats) -> BoostedTrees:
        trees = concatenate_trees(self._tree_batches)
        return BoostedTrees(self._link, self._init_score, losses, trees, self._encoder)


@kernel(allocates=False)
def _run_batch(state: WorkerState, first_round: int, losses: Floats) -> None:
    """Run a batch of rounds. `losses` gets a row before the first round and one after each."""
    pointer, group, rows = make_state_pointer(state), state.round_group, state.rows
    if group.worker_index:
        run_worker_loop(group, pointer)
        return
    for step in range(len(losses)):
        if step:
            state.round_indices[0], state.round_indices[1] = first_round + step - 1, step - 1
            is_tree_parallel = state.tree_group.n_workers == 1
            parallel_for(group, pointer, GROW_TREE, state.params.trees_per_round, is_tree_parallel)
        if state.stop_flag[0]:
            return
        if step or first_round == 0:
            parallel_for(group, pointer, COMPUTE_GRADIENTS, len(rows.shard_losses), ALWAYS_PARALLEL)
        for shard in range(len(rows.shard_losses)):
            losses[step, TRAIN] += rows.shard_losses[shard, TRAIN]
            losses[step, VALIDATION] += rows.shard_losses[shard, VALIDATION]


def _bin_columns(
    features: Features,
    encoded: Features,
    monotonic_cst: Mapping[int, int],
    max_bins: int,
    context: Context,
) -> BinnedFeatures:
    """Bin the non-constant columns of `features`, followed by the target-`encoded` columns."""
    bins = bin_features(features, context, max_bins)
    is_category = [column.is_category for column in features.columns + encoded.columns]
    if encoded.n_columns:
        encoded_bins = bin_features(encoded, context, max_bins)
        bins = Bins(
            as_read_only(np.concatenate([bins.by_column, encoded_bins.by_column])),
            np.concatenate([bins.n_bins, encoded_bins.n_bins]),
            np.concatenate([bins.edges, encoded_bins.edges]),
        )
    has_missing = bins.by_column.min(axis=1) == MISSING_BIN
    is_searched = bins.n_bins - 1 + has_missing > 1
    # A column with more than `max_bins` categories is used only through its target encoding.
    is_searched[: features.n_columns] &= np.array(
        [len(column.categories) <= max_bins for column in features.columns], np.bool_
    )
    indices = np.flatnonzero(is_searched)
    columns = np.zeros(len(indices), workspace.COLUMN_DTYPE)
    columns["feature_index"], columns["n_bins"] = indices, bins.n_bins[indices]
    columns["is_category"] = np.array(is_category, np.bool_)[indices]
    columns["monotonic_cst"] = [monotonic_cst.get(index, 0) for index in indices.tolist()]

    def build_panels() -> Bytes:
        return arrange_in_panels(bins.by_column, indices, context)

    # Encoded columns depend on the target, so their panels must not be cached with the features.
    cache_key = BinnedFeatures, max_bins
    panels = build_panels() if encoded.n_columns else features.shared(cache_key, build_panels)
    data = BinnedData(bins.by_column, panels, columns)
    return BinnedFeatures(data, bins.edges[indices], has_missing[indices])


def _compile_loss(objective: BoostingObjective, init_score: Floats) -> CompiledLoss:
    evaluator: Any = compile_function(objective.loss.evaluator())
    return CompiledLoss(
        get_kernel_address(evaluator, objective.parameters, _allocate_tile(1), 0),
        objective.parameters,
        *objective.compute_normalizers(init_score),
        float(objective.loss.leaf_quantile or 0),
    )


def _make_grower_params(
    config: BoostingConfig,
    objective: BoostingObjective,
    loss: CompiledLoss,
    trees_per_round: int,
    n_columns: int,
    context: Context,
) -> GrowerParams:
    return GrowerParams(
        trees_per_round=trees_per_round,
        learning_rate=float(config.learning_rate),
        max_delta_step=objective.max_delta_step,
        max_depth=int(config.max_depth),
        min_samples_leaf=int(min(config.min_samples_leaf, len(objective.y))),
        l1=config.l1 * loss.gradient_normalizer,
        l2=config.l2 * (1.0 if config.is_l2_relative else loss.hessian_normalizer),
        subsample=float(config.subsample),
        columns_per_node=resolve_max_features(config.max_features, n_columns),
        random_split_fraction=float(config.random_cuts),
        seed=int(context.rng().integers(2**32)),
    )


def _compile_tasks(state: WorkerState) -> None:
    """Compile each task function that this run can call, and record its address."""
    is_required = {
        workspace.PROJECT_GRADIENTS: state.node_values.shape[2] > 1,
        workspace.COMPUTE_LEAF_QUANTILES: state.loss.leaf_quantile,
        workspace.BUILD_PARTIAL_HISTOGRAMS: len(state.workspace.partial_histograms),
    }
    for task_type, task in _TASK_FUNCTIONS.items():
        if not _task_addresses[task_type] and is_required.get(task_type, True):
            _task_addresses[task_type] = get_kernel_address(task, make_example_pointer(state), 0)
    if not _task_addresses[-1] and state.round_group.n_workers > 1:
        scheduler: Any = distribute_tasks
        _task_addresses[-1] = get_kernel_address(
            scheduler, state.round_group, make_example_pointer(state), 0, 0
        )


def _allocate_row_data(
    objective: BoostingObjective, roles: Bytes, init_score: Floats, trees_per_round: int
) -> RowData:
    n_rows, n_outputs = len(roles), len(init_score)
    n_gradients = n_outputs + (trees_per_round < n_outputs)  # including the projection
    # A power of two, so that the shards divide evenly among the workers.
    exponent = round(np.log2(np.sqrt(n_rows) / _SHARD_COUNT_DIVISOR))
    n_shards = 2 ** max(0, exponent + (2**exponent < _MIN_SHARDS_WITHOUT_DOUBLING))
    sample_weight = objective.sample_weight
    return RowData(
        y=objective.y,
        sample_weight=sample_weight if objective.is_weighted else sample_weight[:0],
        roles=roles,
        shard_offsets=np.arange(n_shards + 1) * n_rows // n_shards,
        scores=np.repeat(init_score[:, np.newaxis], n_rows, axis=1),
        gradients=np.empty((n_gradients, n_rows), np.float32),
        hessians=np.empty((n_gradients, n_rows), np.float32),
        shard_sums=np.empty((n_shards, n_gradients), workspace.GRADIENT_SUMS_DTYPE),
        shard_losses=np.empty((n_shards, 2)),
    )


def _allocate_worker_states(
    rows: RowData,
    data: BinnedData,
    loss: CompiledLoss,
    params: GrowerParams,
    trees: AnyArray,
    n_workers: int,
    stop_flag: Bytes,
) -> list[WorkerState]:
    """Either each worker grows its own tree of a round, or all grow the same one."""
    n_outputs, (n_trees, max_nodes) = len(rows.scores), trees.shape
    is_tree_parallel = _is_tree_parallel(rows, data, params.trees_per_round, n_workers)
    workers_per_tree, n_workspaces = (1, n_workers) if is_tree_parallel else (n_workers, 1)
    node_values = np.empty((n_trees, max_nodes, n_outputs // params.trees_per_round))
    histogram_bytes, has_quantiles = _MAX_HISTOGRAM_BYTES // n_workspaces, bool(loss.leaf_quantile)
    workspaces = [
        _allocate_workspace(
            rows, data, node_values.shape[1:], workers_per_tree, histogram_bytes, has_quantiles
        )
        for _ in range(n_workspaces)
    ]
    max_tasks = max(n_outputs, len(rows.shard_offsets), len(workspaces[0].block_offsets))
    task_counters = allocate_task_counters(max_tasks)
    left_masks = np.empty((n_trees, max_nodes // 2, _BINS_PER_COLUMN), np.uint8)
    round_indices = np.zeros(2, np.int64)
    return [
        WorkerState(
            data,
            rows,
            loss,
            params,
            workspaces[worker // workers_per_tree],
            _allocate_scratch(rows),
            trees,
            node_values,
            left_masks,
            round_indices,
            stop_flag,
            WorkerGroup(task_counters, _task_addresses, n_workers, worker),
            WorkerGroup(
                task_counters, _task_addresses, workers_per_tree, worker % workers_per_tree
            ),
        )
        for worker in range(n_workers)
    ]


def _is_wide(data: BinnedData, n_workers: int) -> bool:
    return len(data.columns) >= _MIN_WIDE_COLUMNS_PER_WORKER * n_workers


def _is_tree_parallel(rows: RowData, data: BinnedData, n_trees: int, n_workers: int) -> bool:
    """Return whether whole trees divide a round of `n_trees` better than their rows and columns."""
    if len(rows.y) > _MAX_ROWS_FOR_TREE_PARALLELISM or _is_wide(data, n_workers):
        return False
    efficiency = n_trees / (-(-n_trees // n_workers) * n_workers)
    has_few_shards = len(rows.shard_losses) < min(n_trees, n_workers)
    return efficiency >= _MIN_TREE_PARALLEL_EFFICIENCY or has_few_shards


def _allocate_workspace(
    rows: RowData,
    data: BinnedData,
    values_shape: tuple[int, ...],
    n_workers: int,
    histogram_bytes: int,
    has_quantile_leaves: bool,
) -> Workspace:
    n_rows, n_shards, n_columns = len(rows.y), len(rows.shard_losses), len(data.columns)
    n_panels, _, panel_width = data.panels.shape
    (max_nodes, n_values), is_wide = values_shape, _is_wide(data, n_workers)
    n_partials = n_workers if n_workers > 1 and n_shards > 1 and not is_wide else 0
    blocks_per_panel = 1 if is_wide else n_workers // np.gcd(n_workers, n_panels)
    block_offsets = _compute_block_offsets(n_columns, panel_width, blocks_per_panel)
    max_histograms = histogram_bytes // (max(n_columns, 1) * CELLS_PER_COLUMN * np.int64().itemsize)
    n_histograms = min(max_nodes // 2 + 1, max(max_histograms, _MIN_HISTOGRAMS))
    return Workspace(
        arguments=np.zeros(1, workspace.TASK_ARGUMENTS_DTYPE),
        row_indices=np.empty(n_rows, np.uint32),
        row_ranges=np.empty((n_shards, max_nodes, 2, 2), np.int64),
        is_in_bag=np.empty(n_rows, np.uint8),
        packed_gradients=np.empty(n_rows, np.int64),
        histograms=np.empty((n_histograms, n_columns, CELLS_PER_COLUMN), np.int64),
        is_splittable=np.empty((n_histograms, n_columns), np.uint8),
        partial_histograms=np.empty((n_partials, n_columns, CELLS_PER_COLUMN), np.int64),
        partial_build_ids=np.zeros(n_workers, np.int64),
        block_offsets=block_offsets,
        is_sampled=np.empty((2, n_columns), np.uint8),
        block_splits=np.empty((len(block_offsets) - 1, 2), workspace.SPLIT_DTYPE),
        node_sums=np.empty((n_values, n_shards, max_nodes), workspace.GRADIENT_SUMS_DTYPE),
        residuals=np.empty((n_rows * has_quantile_leaves, 2)),
    )


def _compute_block_offsets(n_columns: int, panel_width: int, blocks_per_panel: int) -> Indices:
    """Return the first column of each block, followed by `n_columns`."""
    offsets = np.arange(blocks_per_panel) * panel_width // blocks_per_panel
    starts = np.add.outer(np.arange(0, n_columns, panel_width), offsets)
    return np.unique(np.append(np.minimum(starts, n_columns), n_columns))


def _allocate_scratch(rows: RowData) -> Scratch:
    tile = _allocate_tile(len(rows.scores))
    return Scratch(
        row_indices=np.empty(np.diff(rows.shard_offsets).max(), np.uint32),
        sorted_histogram=np.zeros(CELLS_PER_COLUMN, np.int64),
        category_ranks=np.empty(_BINS_PER_COLUMN, np.int32),
        split_scores=np.empty(CELLS_PER_COLUMN, np.float32),
        tile=tile,
        tile_weights=np.empty_like(tile.y),
    )


def _allocate_tile(n_outputs: int) -> LossTile:
    n_rows = _TILE_CELLS // n_outputs // _TILE_ROW_MULTIPLE * _TILE_ROW_MULTIPLE
    n_rows = max(n_rows, _MIN_TILE_ROWS)
    y, value = np.empty((2, n_rows))
    scores, gradient, hessian = np.empty((3, n_outputs, n_rows))
    return LossTile(y, scores, value, gradient, hessian)


def _export_trees(trees: AnyArray, state: WorkerState, binned: BinnedFeatures) -> Trees:
    """Convert whole rounds of `trees` to `Trees`, replacing bins with thresholds and categories."""
    node_counts = 1 + 2 * np.count_nonzero(trees["left"], axis=1)
    tree_offsets = np.concatenate([[0], np.cumsum(node_counts)])
    is_used = np.arange(trees.shape[1]) < node_counts[:, np.newaxis]
    left, weight_sum = trees["left"][is_used], trees["weight_sum"][is_used]

    splits = np.flatnonzero(left)
    tree_index, node_index = np.nonzero(trees["left"])
    split_columns = trees["column"][tree_index, node_index]
    info = binned.data.columns[split_columns]
    # If training saw no missing value in a column, missing values go to the heavier child.
    left_child = tree_offsets[tree_index] + left[splits]
    missing_goes_left = np.where(
        binned.has_missing[split_columns],
        trees["missing_left"][tree_index, node_index],
        weight_sum[left_child] >= weight_sum[left_child + 1],
    )

    column, threshold = np.full(len(left), LEAF), np.zeros(len(left))
    missing_left, category_counts = np.zeros(len(left), np.bool_), np.zeros(len(left), np.int64)
    column[splits], missing_left[splits] = info["feature_index"], missing_goes_left
    edges = binned.edges[split_columns, trees["split_bin"][tree_index, node_index]]
    threshold[splits] = np.where(info["is_category"], 0, edges)

    # A categorical split lists the categories that go the opposite way from missing values.
    categorical = np.flatnonzero(info["is_category"])
    n_bins = info["n_bins"][categorical, np.newaxis]
    bins = np.arange(n_bins.max(initial=0))
    mask_index = left[splits[categorical]] // 2
    goes_left = state.left_masks[tree_index[categorical], mask_index, : len(bins)]
    is_listed = (goes_left != missing_goes_left[categorical, np.newaxis]) & (bins < n_bins)
    is_listed &= bins != MISSING_BIN
    category_counts[splits[categorical]] = is_listed.sum(axis=1)
    return Trees(
        starts=tree_offsets,
        first_output=np.arange(len(trees)) % state.params.trees_per_round,
        column=column,
        left=left,
        threshold=threshold,
        missing_left=missing_left,
        category_starts=np.concatenate([[0], np.cumsum(category_counts)]),
        categories=binned.edges[split_columns[categorical], : len(bins)][is_listed],
        mass=weight_sum,
        value=state.node_values[: len(trees)][is_used],
    )
