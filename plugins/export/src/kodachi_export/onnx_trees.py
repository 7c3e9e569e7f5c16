"""The `trees` primitive as ONNX's `TreeEnsemble`, with float64 thresholds and leaf values."""

import itertools
from collections.abc import Sequence

import numpy as np

from kodachi.arrays import AnyArray, Floats, Indices
from kodachi.graph import TreeTable
from kodachi_export.onnx_builder import OnnxBuilder

_BRANCH_LEQ, _BRANCH_MEMBER = 0, 6
_MAX_GATHERED_VALUES = 256  # per row, which bounds the memory of a batch


def add_trees(builder: OnnxBuilder, table: TreeTable, features: str) -> str:
    """Return the sums for `features`, in which each category code is increased by 1.

    onnx's reference evaluator reads a member of 0 as the end of a category set.
    """
    total, n_outputs = builder.add_constant([table.base]), len(table.base)
    n_values = table.value.shape[1]
    if n_values == 1:
        sums = _add_ensemble(
            builder, table, features, table.roots, table.first_output, n_outputs, table.value[:, 0]
        )
        return builder.add_node("Add", total, sums)
    # A leaf of `TreeEnsemble` has one value, so it holds an index into a table of vectors.
    is_leaf = table.column < 0
    leaf_indices = (np.cumsum(is_leaf) - 1).astype(np.float64)
    vectors = builder.add_constant(table.value[is_leaf])
    for first_output in np.unique(table.first_output).tolist():
        roots = table.roots[table.first_output == first_output]
        padding = (0, first_output, 0, n_outputs - n_values - first_output)
        for batch in itertools.batched(roots, _MAX_GATHERED_VALUES // n_values + 1, strict=False):
            leaves = _add_ensemble(
                builder, table, features, batch, np.arange(len(batch)), len(batch), leaf_indices
            )
            values = builder.add_node("Gather", vectors, builder.add_cast(leaves, np.int64))
            sums = builder.add_node("ReduceSum", values, builder.add_indices(1), keepdims=0)
            if n_values < n_outputs:
                sums = builder.add_node("Pad", sums, builder.add_indices(*padding))
            total = builder.add_node("Add", total, sums)
    return total


def _add_ensemble(
    builder: OnnxBuilder,
    table: TreeTable,
    features: str,
    roots: Sequence[int] | Indices,
    targets: AnyArray,
    n_targets: int,
    weights: Floats,
) -> str:
    # Depth first, true branch first: the reference evaluator reads category sets in that order.
    splits: list[int] = []
    children: list[list[int]] = []
    leaves: list[tuple[int, int]] = []
    tree_roots = []
    for root, target in zip(roots, targets.tolist(), strict=True):
        tree_roots.append(len(splits))
        _append_tree(table, int(root), target, splits, children, leaves)
    true_children, false_children = np.array(children).T
    leaf_nodes, leaf_targets = np.array(leaves).T
    category_sets = [table.category_sets[node] for node in splits if node in table.category_sets]
    is_categorical = np.array([node in table.category_sets for node in splits])
    members = [np.append(codes + 1.0, np.nan) for codes in category_sets]
    return builder.add_node(
        "TreeEnsemble",
        features,
        n_targets=n_targets,
        tree_roots=tree_roots,
        nodes_featureids=np.maximum(table.column[splits], 0).tolist(),
        nodes_modes=np.where(is_categorical, _BRANCH_MEMBER, _BRANCH_LEQ).astype(np.uint8),
        nodes_splits=table.threshold[splits],
        nodes_missing_value_tracks_true=(table.missing_left[splits] & ~is_categorical)
        .astype(int)
        .tolist(),
        nodes_truenodeids=np.maximum(true_children, ~true_children).tolist(),
        nodes_trueleafs=(true_children < 0).astype(int).tolist(),
        nodes_falsenodeids=np.maximum(false_children, ~false_children).tolist(),
        nodes_falseleafs=(false_children < 0).astype(int).tolist(),
        membership_values=np.concatenate(members) if members else None,
        leaf_targetids=leaf_targets.tolist(),
        leaf_weights=weights[leaf_nodes],
    )


def _append_tree(
    table: TreeTable,
    root: int,
    target: int,
    splits: list[int],
    children: list[list[int]],
    leaves: list[tuple[int, int]],
) -> None:
    """Append a tree's nodes. A child is an index into `splits`, or the complement of a leaf's."""
    if table.column[root] < 0:  # a root must be a split, so both branches get a copy of the leaf
        splits.append(root)
        children.append([~len(leaves), ~(len(leaves) + 1)])
        leaves += [(root, target)] * 2
        return
    stack: list[tuple[int, list[int]]] = [(root, [])]
    while stack:
        node, siblings = stack.pop()
        if table.column[node] < 0:
            siblings.append(~len(leaves))
            leaves.append((node, target))
            continue
        siblings.append(len(splits))
        splits.append(node)
        children.append([])
        true_child, false_child = int(table.left[node]), int(table.left[node]) + 1
        if node in table.category_sets and table.missing_left[node]:
            true_child, false_child = false_child, true_child
        stack += [(false_child, children[-1]), (true_child, children[-1])]
