"""Minimal cost-complexity pruning, and conversion of the grower's split table to `Trees`."""

from typing import NamedTuple

import numpy as np

from kodachi.arrays import AnyArray, Booleans, Bytes, Codes, Floats, Indices
from kodachi.compiling import get_bit_length, inline, kernel, to_int64
from kodachi.data import ColumnTable, Dataset, read_cell
from kodachi.protocols import HEAVIER, LEFT
from kodachi.trees import LEAF, NodeFactory, RowIndices, Trees

NO_SPLIT_ID = 0
"""Never a valid split ID, because every split has at least one row on its left."""

_BITSET_CODES = 63

SPLIT_RECORD = np.dtype(
    [
        ("gain", np.float64),
        ("threshold", np.float64),
        ("column", np.int32),
        ("missing", np.int32),
        *((name, np.uint32) for name in ("start", "middle", "stop", "depth", "left", "right")),
    ]
)
"""`left` and `right` are the children's split IDs. A split with column `LEAF` is discarded."""


class _Nodes(NamedTuple):
    column: Codes
    left: Codes
    threshold: Floats
    missing: Bytes
    starts: RowIndices
    stops: RowIndices


def build_pruned_tree(
    data: Dataset, factory: NodeFactory, splits: AnyArray, root: int, ccp_alpha: float
) -> Trees:
    """Prune the splits below `root` and return them as a tree in breadth-first order."""
    split_ids = np.empty(len(splits), np.uint32)
    split_ids = split_ids[: _prune_splits(splits, root, ccp_alpha, split_ids)]
    n_nodes = 2 * len(split_ids) + 1
    dtypes = np.int32, np.int32, np.float64, np.uint8, np.uint32, np.uint32
    nodes = _Nodes(*(np.zeros(n_nodes, dtype) for dtype in dtypes))  # type: ignore[arg-type]
    _write_nodes(splits, split_ids, len(factory.rows), nodes)
    weight_sums, values = factory.compute_node_values(nodes.left, nodes.starts, nodes.stops)
    left_is_heavier = (
        weight_sums[nodes.left] >= weight_sums[np.minimum(nodes.left + 1, n_nodes - 1)]
    )
    missing_left = np.where(nodes.missing == HEAVIER, left_is_heavier, nodes.missing == LEFT)
    missing_left &= nodes.column != LEAF
    category_starts, categories = _build_category_sets(data, factory.rows, nodes, missing_left)
    return Trees(
        starts=np.array([0, n_nodes]),
        first_output=np.zeros(1, np.int32),
        column=nodes.column,
        left=nodes.left,
        threshold=nodes.threshold,
        missing_left=missing_left,
        category_starts=category_starts,
        categories=categories,
        mass=weight_sums,
        value=values,
    )


@inline
def _is_active(splits: AnyArray, split_id: int) -> bool:
    return bool(split_id != NO_SPLIT_ID and splits[split_id].column != LEAF)


@kernel(allocates=False)
def _prune_splits(splits: AnyArray, root: int, ccp_alpha: float, split_ids: RowIndices) -> int:
    """Write the IDs of the unpruned splits in breadth-first order, and return their count."""
    while True:
        split_ids[0] = root
        n_visited, count = 0, int(_is_active(splits, root))
        while n_visited < count:
            for child in (splits[split_ids[n_visited]].left, splits[split_ids[n_visited]].right):
                if _is_active(splits, to_int64(child)):
                    split_ids[count] = child
                    count += 1
            n_visited += 1
        if ccp_alpha == 0.0:
            return count
        # Bottom-up, replace each gain with the optimal subtree's gain net of `ccp_alpha`.
        for index in range(count - 1, -1, -1):
            split = splits[split_ids[index]]
            split.gain -= ccp_alpha
            for child in (split.left, split.right):
                split.gain += splits[child].gain if _is_active(splits, to_int64(child)) else 0.0
            if split.gain <= 0.0:
                split.column = LEAF
        ccp_alpha = 0.0


@kernel(allocates=False)
def _write_nodes(splits: AnyArray, split_ids: RowIndices, n_rows: int, nodes: _Nodes) -> None:
    """The children of the `k`th split in the list are nodes `2k + 1` and `2k + 2`."""
    nodes.stops[0] = n_rows
    n_visited = 0
    for node in range(len(nodes.column)):
        nodes.column[node] = LEAF
        if (
            n_visited < len(split_ids)
            and nodes.starts[node] < splits[split_ids[n_visited]].middle < nodes.stops[node]
        ):
            split, child = splits[split_ids[n_visited]], 2 * n_visited + 1
            nodes.column[node], nodes.left[node] = split.column, child
            nodes.threshold[node], nodes.missing[node] = split.threshold, split.missing
            nodes.starts[child], nodes.stops[child + 1] = split.start, split.stop
            nodes.stops[child] = nodes.starts[child + 1] = split.middle
            n_visited += 1


def _build_category_sets(
    data: Dataset, rows: RowIndices, nodes: _Nodes, missing_left: Booleans
) -> tuple[Indices, Codes]:
    """Return each node's category set: those in the child opposite to missing values."""
    features = data.features
    sizes = features.shared(
        _build_category_sets, lambda: np.array([*(len(c.categories) for c in features.columns), 0])
    )
    category_starts = np.zeros(len(nodes.column) + 1, np.int64)
    if not sizes.any():
        return category_starts, np.zeros(0, np.int32)
    categorical_nodes = np.flatnonzero(sizes[nodes.column])  # LEAF indexes the trailing 0
    nodes.threshold[categorical_nodes] = 0.0
    children = nodes.left[categorical_nodes] + missing_left[categorical_nodes]
    starts, stops, columns = (
        nodes.starts[children],
        nodes.stops[children],
        nodes.column[categorical_nodes],
    )
    pairs = np.empty(np.minimum(stops - starts, sizes[columns]).sum() + 1, np.int64)
    last_seen = np.full(sizes.max(), -1)
    count = _find_categories(features.table, rows, columns, starts, stops, last_seen, pairs)
    pairs = np.sort(pairs[:count])
    category_starts[categorical_nodes + 1] = np.bincount(
        pairs >> 32, minlength=len(categorical_nodes)
    )
    return category_starts.cumsum(), pairs.astype(np.int32)


@kernel(allocates=False)
def _find_categories(
    table: ColumnTable,
    rows: RowIndices,
    columns: Codes,
    starts: RowIndices,
    stops: RowIndices,
    last_seen: Indices,
    pairs: Indices,
) -> int:
    """Write each distinct (set index, category) pair as one int64, and return the count."""
    count = 0
    for set_index in range(len(columns)):
        column, low_codes = np.uint64(columns[set_index]), 0
        for position in range(starts[set_index], stops[set_index]):
            value = read_cell(table, column, rows[position])  # type: ignore[arg-type]
            if value < _BITSET_CODES:  # a register avoids a dependency on the previous row's store
                low_codes |= 1 << int(value)
            elif not np.isnan(value):
                pairs[count] = (set_index << 32) | int(value)
                count += last_seen[int(value)] != set_index
                last_seen[int(value)] = set_index
        while low_codes:
            pairs[count] = (set_index << 32) | (get_bit_length(low_codes & -low_codes) - 1)
            low_codes &= low_codes - 1
            count += 1
    return count
