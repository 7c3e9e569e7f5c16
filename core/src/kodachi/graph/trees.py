"""The tree primitive, and binary search expressed as a tree."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kodachi.arrays import AnyArray, Booleans, Floats, Indices
from kodachi.graph.expression import Expression


class TreeTable(NamedTuple):
    """The node arrays of the `trees` primitive. `Trees.to_graph` builds one.

    Args:
        roots: The root node of each tree.
        first_output: Per tree, the first output that its values are added to.
        column: Per node, the operand that it tests, or -1 in a leaf.
        left: Per node, the left child. The right child is the next node.
        threshold: Per node, the greatest value that goes left.
        missing_left: Per node, whether missing values go left.
        category_sets: By categorical node, the codes that take the opposite branch to missing.
        value: Of shape (n_nodes, n_values). Only those of leaves are read.
        base: The initial value of each output.

    Examples:
        >>> from kodachi.graph import count_edges, make_inputs
        >>> count_edges(make_inputs(1), [0.5]).data.column
        array([ 0, -1, -1])
    """

    roots: Indices
    first_output: AnyArray
    column: AnyArray
    left: Indices
    threshold: Floats
    missing_left: Booleans
    category_sets: dict[int, AnyArray]
    value: Floats
    base: Floats


def sum_trees(inputs: Expression, table: TreeTable) -> Expression:
    """Return `table.base` plus the leaf value of each tree, in tree order.

    Args:
        inputs: The columns that `table.column` indexes. Those that no node tests are dropped.
        table: The trees.

    Examples:
        >>> from kodachi.graph import count_edges, make_inputs, sum_trees
        >>> sum_trees(make_inputs(3), count_edges(make_inputs(1), [0.5]).data).operands
        (<Expression: input of width 1>,)
    """
    used = np.unique(table.column[table.column >= 0])
    column = np.where(table.column >= 0, used.searchsorted(table.column), -1)
    return Expression("trees", len(table.base), tuple(inputs[used]), table._replace(column=column))


def count_edges(values: Expression, edges: ArrayLike) -> Expression:
    """Return how many edges are at most each value, like `searchsorted(side="right")`.

    Args:
        values: One column. A missing value gives 0.
        edges: Finite values in ascending order.

    Examples:
        >>> from kodachi.graph import count_edges, evaluate_expression, make_inputs
        >>> counts = count_edges(make_inputs(1), [1, 5])
        >>> evaluate_expression(counts, np.array([[0.0], [1.0], [7.0]])).ravel()
        array([0., 1., 2.])
    """
    thresholds = np.nextafter(np.asarray(edges, np.float64), -np.inf)
    # In a complete binary tree in heap order, the leaves of the last level have the lowest counts.
    n_splits = len(thresholds)
    nodes = np.arange(2 * n_splits + 1)
    is_split = nodes < n_splits
    counts = (nodes - (2 ** n_splits.bit_length() - 1)) % (n_splits + 1)
    for node in reversed(range(n_splits)):  # a split takes the lowest count below it
        counts[node] = counts[2 * node + 1]
    table = TreeTable(
        roots=np.zeros(1, np.int64),
        first_output=np.zeros(1, np.int64),
        column=np.where(is_split, 0, -1),
        left=np.where(is_split, 2 * nodes + 1, 0),
        threshold=np.pad(thresholds[counts[2::2] - 1], (0, n_splits + 1)),
        missing_left=is_split,
        category_sets={},
        value=counts.astype(np.float64)[:, np.newaxis],
        base=np.zeros(1),
    )
    return sum_trees(values, table)
