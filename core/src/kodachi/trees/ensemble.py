"""The fitted tree ensemble: prediction, SHAP values, rendering and concatenation."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Protocol, Self, runtime_checkable

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Floats, Indices, as_read_only
from kodachi.data import Features, Schema
from kodachi.errors import DataError, LimitError, SettingError
from kodachi.graph import Expression, TreeTable, sum_trees
from kodachi.limits import MAX_EXPORTED_TREE_VALUES
from kodachi.protocols import State
from kodachi.runtime import Context
from kodachi.trees import rendering, traversal, tree_shap, vectorized_traversal
from kodachi.trees.rendering import TreeDiagram
from kodachi.trees.sparse_values import SparseValues, add_node_values, slice_values
from kodachi.trees.traversal import PackedTrees, pack_trees
from kodachi.trees.tree_arrays import TreeArrays, read_arrays, validate_trees, write_arrays

# Vectorized traversal is no faster for fewer trees or rows.
_MIN_TREES_TO_VECTORIZE, _MIN_BATCH_ROWS_TO_VECTORIZE = 8, 32
_MIN_TOTAL_ROWS_TO_VECTORIZE = 1_000  # building the tables costs as much as traversing this many
# In rows times trees: enough to amortize a thread, small enough to cancel promptly.
_MIN_BLOCK_WORK, _MAX_BLOCK_WORK = 1 << 16, 1 << 24
# Within either limit, prediction expands sparse values once. Results are equal either way.
_MAX_EXPANDED_CLASSES, _MAX_EXPANDED_CELLS = 64, 1 << 25


@attrs.frozen(eq=False, slots=False, repr=False)
class Trees(TreeArrays):
    """A tree ensemble as flat node arrays. Its prediction is the sum of one leaf per tree.

    A numeric value goes left if it is at most `threshold`. A category follows missing values,
    unless it is in the node's category set.

    Args:
        starts: Tree `t` has nodes `starts[t]:starts[t + 1]`, root first. Children follow their
            parent, and the right child directly follows the left.
        first_output: Per tree, the first output that its values are added to.
        column: Per node, the split column, or `LEAF`.
        left: Per node, the left child's index relative to the root. 0 in a leaf.
        threshold: Per node, the split threshold. 0 in a leaf or a categorical split.
        missing_left: Per node, whether missing values go left.
        category_starts: Node `n` has the category set
            `categories[category_starts[n]:category_starts[n + 1]]`.
        categories: The concatenated category sets, each in ascending order.
        mass: Per node, the sum of training sample weights (cover).
        value: Class fractions or one score, of shape (n_nodes, n_values). Prediction reads only
            leaves. Class fractions may be `SparseValues`, which `stored_values` then holds.

    Examples:
        >>> trees = kd.fit("tree", penguins, target="species").predictor.trees
        >>> trees.n_trees, trees.n_outputs
        (1, 3)
    """

    def predict(self, features: Features, context: Context, base: Floats | None = None) -> Floats:
        """Return `base` plus the leaf values in tree order, of shape (n_rows, n_outputs).

        Args:
            features: The feature columns.
            context: The thread pool and cancellation flag.
            base: The initial score of each output. Defaults to zeros.
        """
        self._check_columns(features.n_columns)
        start = self._validate_base(base)
        if self._stays_sparse:
            return self._predict_sparse(features, context, start)
        sums = np.empty((features.n_rows, len(start)))
        vectorized = self._select_vectorized(features.n_rows)

        def predict_block(first: int, stop: int) -> None:
            sums[first:stop] = start
            if vectorized is None:
                traversal.add_leaf_values(self._expanded, features, first, sums[first:stop])
            else:
                vectorized_traversal.add_leaf_values(vectorized, features, first, sums[first:stop])

        max_rows = (
            traversal.get_max_block_rows(self._packed)
            if vectorized is None
            else vectorized_traversal.MAX_BLOCK_ROWS
        )
        block = _compute_block_rows(features.n_rows, self.n_trees, max_rows, context.threads)
        context.map_blocks(predict_block, features.n_rows, block)
        return sums

    def predict_row(self, values: Floats, base: Floats | None = None) -> Floats:
        """Return the prediction for one row, bit for bit equal to `predict`.

        Args:
            values: The row's encoded feature values.
            base: The initial score of each output. Defaults to zeros.
        """
        self._check_columns(len(values))
        sums = self._validate_base(base)
        values = np.asarray(values, np.float64)
        if self._stays_sparse:
            leaves = np.zeros(self.n_trees)
            traversal.add_row_leaf_values(self._leaf_indexer, values, leaves)
            rows = np.zeros(self.n_trees, np.int64)
            self._add_sparse_values(leaves.astype(np.int64), rows, sums[np.newaxis])
        else:
            traversal.add_row_leaf_values(self._expanded, values, sums)
        return sums

    def leaves(self, features: Features, rows: Indices | None = None, tree: int = 0) -> Indices:
        """Return the index of the leaf that each row reaches in one tree.

        Args:
            features: The feature columns.
            rows: The row indices. Defaults to all rows.
            tree: The tree index.
        """
        self._check_columns(features.n_columns)
        row_indices = np.arange(features.n_rows) if rows is None else np.asarray(rows, np.int64)
        if len(row_indices) and not 0 <= row_indices.min() <= row_indices.max() < features.n_rows:
            raise DataError(f"Row indices must be from 0 to {features.n_rows - 1:,}.")
        return traversal.find_leaves(
            self._packed, self._validate_tree_index(tree), features, row_indices
        )

    def contributions(
        self, features: Features, context: Context, base: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Compute exact SHAP values with TreeSHAP.

        Args:
            features: The feature columns.
            context: The thread pool and cancellation flag.
            base: The initial score of each output. Defaults to zeros.

        Returns:
            The values, of shape (n_rows, n_outputs, n_columns), and the expected prediction
                weighted by `mass`. The latter plus the sum over columns equals `predict`.
        """
        self._check_columns(features.n_columns)
        mean = self._validate_base(base)
        values = np.zeros((len(mean), features.n_columns, features.n_rows))
        for trees in self._iter_expandable_parts():
            tables = trees._shap_tables
            outputs = trees.first_output[:, np.newaxis] + np.arange(trees.n_values)
            np.add.at(mean, outputs, tables.expected)
            tree_shap.add_shap_values(trees._expanded, tables, features, values, context)
        return values.transpose(2, 0, 1), mean

    def tree(self, index: int) -> Self:
        """Return one tree.

        Args:
            index: The tree index.
        """
        return self._slice_trees(self._validate_tree_index(index), index + 1)

    def head(self, count: int) -> Self:
        """Return the first trees.

        Args:
            count: The maximum number of trees.
        """
        return self._slice_trees(0, min(max(count, 0), self.n_trees))

    def to_graph(self, inputs: Expression, base: Floats | None = None) -> Expression:
        """Return the symbolic result of `predict`, for export.

        Args:
            inputs: The encoded features.
            base: The initial score of each output. Defaults to zeros.
        """
        if self.n_nodes * self.n_values > MAX_EXPORTED_TREE_VALUES:
            raise LimitError(
                f"The trees have {self.n_nodes:,} nodes × {self.n_values:,} values; the limit for "
                f"export is {MAX_EXPORTED_TREE_VALUES:,}. Use fewer or smaller trees."
            )
        roots, bounds = self.starts[:-1], self.category_starts
        category_sets = {
            node: self.categories[bounds[node] : bounds[node + 1]]
            for node in np.flatnonzero(np.diff(bounds)).tolist()
        }
        table = TreeTable(
            roots=roots,
            first_output=self.first_output,
            column=self.column,
            left=np.repeat(roots, np.diff(self.starts)) + self.left,
            threshold=self.threshold,
            missing_left=self.missing_left,
            category_sets=category_sets,
            value=self.take_values(np.arange(self.n_nodes)),
            base=self._validate_base(base),
        )
        return sum_trees(inputs, table)

    def to_arrays(self) -> dict[str, AnyArray]:
        """Return the arrays for a `State`, by stored name."""
        return write_arrays(self)

    @classmethod
    def from_state(cls, state: State, schema: Schema, n_outputs: int) -> Self:
        """Return the validated trees of a stored state.

        Args:
            state: A state with the arrays of `to_arrays`.
            schema: The column and target descriptions.
            n_outputs: The number of model outputs.
        """
        trees = cls(**read_arrays(state, n_outputs))
        validate_trees(trees, state, schema, n_outputs)
        return trees

    def nodes(self, schema: Schema) -> pl.DataFrame:
        """Return a DataFrame with one row per node.

        Args:
            schema: The column and target descriptions.
        """
        return rendering.build_node_frame(self, schema)

    def text(self, schema: Schema, tree: int = 0, max_depth: int | None = None) -> str:
        """Return one tree as indented rules, with the original column names, units and labels.

        Args:
            schema: The column and target descriptions.
            tree: The tree index.
            max_depth: The maximum depth shown, or None for all.
        """
        return rendering.render_text(self.tree(tree), schema, max_depth)

    def draw(self, schema: Schema, tree: int = 0, max_depth: int = 4) -> TreeDiagram:
        """Return an SVG diagram of one tree.

        Args:
            schema: The column and target descriptions.
            tree: The tree index.
            max_depth: The maximum depth shown.
        """
        return rendering.render_svg(self.tree(tree), schema, max_depth)

    def __repr__(self) -> str:
        return f"<Trees: {self.n_trees:,} with {self.n_leaves:,} leaves>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle only the fields: cached tables are faster to rebuild than to transfer.
        return type(self), attrs.astuple(self, recurse=False)

    @functools.cached_property
    def _packed(self) -> PackedTrees:
        return pack_trees(self)

    @functools.cached_property
    def _expanded(self) -> PackedTrees:
        return self._packed._replace(value=self.value)

    @functools.cached_property
    def _leaf_indexer(self) -> PackedTrees:
        """Trees whose output `t` is the index of the leaf reached in tree `t`."""
        return self._packed._replace(
            first_output=as_read_only(np.arange(self.n_trees, dtype=np.int32)),
            value=as_read_only(np.arange(self.n_nodes, dtype=np.float64)[:, np.newaxis]),
        )

    @functools.cached_property
    def _stays_sparse(self) -> bool:
        return (
            isinstance(self.stored_values, SparseValues)
            and self.n_values > _MAX_EXPANDED_CLASSES
            and self.n_nodes * self.n_values > _MAX_EXPANDED_CELLS
        )

    @functools.cached_property
    def _vectorized(self) -> vectorized_traversal.VectorizedTrees | None:
        return vectorized_traversal.vectorize_trees(self)

    @functools.cached_property
    def _shap_tables(self) -> tree_shap.TreeShapTables:
        return tree_shap.build_shap_tables(self, self._expanded)

    @functools.cached_property
    def _predicted_row_count(self) -> list[int]:
        return [0]

    def _predict_sparse(self, features: Features, context: Context, start: Floats) -> Floats:
        sums = np.tile(start, (features.n_rows, 1))

        def predict_block(first: int, stop: int) -> None:
            rows = np.arange(first, stop)
            for tree in range(self.n_trees):
                context.raise_if_cancelled()
                leaves = traversal.find_leaves(self._packed, tree, features, rows)
                self._add_sparse_values(leaves, rows, sums)

        # Blocks are large, because the rows of a block share the work on their common ancestors.
        context.map_blocks(predict_block, len(sums), max(-(-len(sums) // context.threads), 1))
        return sums

    def _add_sparse_values(self, leaves: Indices, rows: Indices, sums: Floats) -> None:
        assert isinstance(self.stored_values, SparseValues)
        add_node_values(self.stored_values, self._structure, leaves, rows, sums)

    def _iter_expandable_parts(self) -> Iterable[Self]:
        """Return all trees at once, or one at a time if their expanded values are too large."""
        return map(self.tree, range(self.n_trees)) if self._stays_sparse else [self]

    def _select_vectorized(self, n_rows: int) -> vectorized_traversal.VectorizedTrees | None:
        """Return None until enough rows amortize vectorization. Both paths give equal results."""
        if self.n_trees < _MIN_TREES_TO_VECTORIZE or n_rows < _MIN_BATCH_ROWS_TO_VECTORIZE:
            return None
        self._predicted_row_count[0] += n_rows
        return (
            self._vectorized
            if self._predicted_row_count[0] >= _MIN_TOTAL_ROWS_TO_VECTORIZE
            else None
        )

    def _slice_trees(self, first_tree: int, stop_tree: int) -> Self:
        first, stop = self.starts[first_tree], self.starts[stop_tree]
        category_starts = self.category_starts[first : stop + 1]
        per_node = ("column", "left", "threshold", "missing_left", "mass")
        values, nodes = self.stored_values, slice(first, stop)
        return type(self)(
            starts=self.starts[first_tree : stop_tree + 1] - first,
            first_output=self.first_output[first_tree:stop_tree],
            category_starts=category_starts - category_starts[0],
            categories=self.categories[category_starts[0] : category_starts[-1]],
            value=slice_values(values, slice(first_tree, stop_tree), nodes)
            if isinstance(values, SparseValues)
            else values[nodes],
            **{name: getattr(self, name)[nodes] for name in per_node},
        )

    def _validate_base(self, base: Floats | None) -> Floats:
        """Return a new array of initial scores."""
        start = np.zeros(self.n_outputs) if base is None else np.array(base, np.float64, ndmin=1)
        if start.ndim != 1 or len(start) < self.n_outputs:
            raise SettingError(f"These trees need a base of {self.n_outputs} values; got {base}.")
        return start

    def _validate_tree_index(self, index: int) -> int:
        if not 0 <= index < self.n_trees:
            raise SettingError(f"There is no tree {index}: choose from 0 to {self.n_trees - 1}.")
        return int(index)

    def _check_columns(self, n_columns: int) -> None:
        used = self._packed.columns
        if len(used) and used[-1] >= n_columns:
            raise DataError(f"These trees read {used[-1] + 1} columns; got {n_columns}.")


def _compute_block_rows(n_rows: int, n_trees: int, max_rows: int, threads: int) -> int:
    """Balance blocks across threads. No sum spans rows, so results do not depend on this."""
    max_rows = min(max_rows, max(_MAX_BLOCK_WORK // (n_trees or 1), 64))
    n_blocks = threads * -(-n_rows // (max_rows * threads))
    return max(-(-n_rows // (n_blocks or 1)), min(_MIN_BLOCK_WORK // (n_trees or 1), max_rows), 1)


class TreeConcatenator:
    """Concatenates trees incrementally, so that each can be freed before the next is grown.

    Examples:
        >>> trees = kd.fit("tree", penguins, target="species").predictor.trees
        >>> from kodachi.trees import TreeConcatenator
        >>> concatenator = TreeConcatenator()
        >>> concatenator.add(trees)
        >>> concatenator.finish().n_trees
        1
    """

    def __init__(self) -> None:
        self._n_values = 0
        self._row_dtypes: dict[str, np.dtype[np.generic]] = {}
        # A large bytearray is resized in place, whereas growing an ndarray copies it.
        self._buffers: defaultdict[str, bytearray] = defaultdict(bytearray)

    def add(self, trees: Trees) -> None:
        """Append trees.

        Args:
            trees: The trees to append. Their values are sparse in every call, or in none.
        """
        arrays, self._n_values = trees.to_arrays(), trees.n_values
        if self._buffers and arrays.keys() != self._buffers.keys():
            raise SettingError("Trees with sparse and with dense values cannot be concatenated.")
        if "entry_classes" in self._buffers:
            arrays["entry_ranges"] = arrays["entry_ranges"] + len(self._view_array("entry_classes"))
        for name, array in arrays.items():
            is_offset = name.endswith("starts") and name in self._row_dtypes
            self._buffers[name] += (
                array[1:] + self._view_array(name)[-1] if is_offset else array
            ).data
            self._row_dtypes[name] = np.dtype((array.dtype, array.shape[1:]))

    def finish(self) -> Trees:
        """Return all trees in order. Call `add` at least once before, and never after."""
        arrays = {name: self._view_array(name) for name in self._buffers}
        return Trees(**read_arrays(State("trees", 1, arrays=arrays), self._n_values))

    def _view_array(self, name: str) -> AnyArray:
        return np.frombuffer(self._buffers[name], self._row_dtypes[name])


def concatenate_trees(ensembles: Iterable[Trees]) -> Trees:
    """Return the trees of all `ensembles`, in order.

    Args:
        ensembles: One or more `Trees`.

    Examples:
        >>> trees = kd.fit("tree", penguins, target="species").predictor.trees
        >>> from kodachi.trees import concatenate_trees
        >>> concatenate_trees([trees, trees]).n_trees
        2
    """
    concatenator = TreeConcatenator()
    for trees in ensembles:
        concatenator.add(trees)
    return concatenator.finish()


@runtime_checkable
class SingleTreePredictor(Protocol):
    """A predictor whose output is the leaf value of one tree.

    Bagging concatenates such members into one `Trees`, which predicts faster and stores less.

    Examples:
        >>> from kodachi.trees import SingleTreePredictor
        >>> fitted = kd.fit("tree", penguins, target="species")
        >>> isinstance(fitted.predictor, SingleTreePredictor)
        True
    """

    def get_tree(self) -> Trees:
        """Return the tree, with `n_trees == 1`."""
        ...
