"""The Splitter protocol: the search for the best split of one tree node."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import attrs
import numpy as np
from numpy.typing import NDArray

from kodachi.arrays import Booleans, Floats, Indices
from kodachi.data import Dataset
from kodachi.runtime import Context

LEFT, RIGHT, HEAVIER = 0, 1, 2
"""The direction of missing values. `HEAVIER`, the heavier child, is for a node without any."""


class Split(NamedTuple):
    """A candidate split. The helpers in `kodachi.trees` create and score these.

    Args:
        gain: The impurity decrease.
        column: The feature index.
        threshold: Values less than or equal to it go left. For a categorical feature, the helper
            records the partition in `Node.goes_left` instead.
        missing: The direction of missing values: `LEFT`, `RIGHT` or `HEAVIER`.

    Examples:
        >>> from kodachi.protocols import LEFT, NO_SPLIT, Split
        >>> Split(gain=0.2, column=3, threshold=1.5, missing=LEFT).gain > NO_SPLIT.gain
        True
    """

    gain: float
    column: int
    threshold: float
    missing: int


NO_SPLIT = Split(-math.inf, -1, 0.0, HEAVIER)
"""The result of a search that finds no valid split. Every other split has a higher gain."""


class Node(NamedTuple):
    """The node to split. It has at least two rows and at least two distinct target values.

    Args:
        rows: Its row indices, ascending. Rows with a bootstrap count of 0 are in no node.
        start: The offset of its rows in the tree's row array, which its children partition.
        seed: The seed for `kodachi.trees.uniform`. It does not depend on the thread count.
        is_category: Whether each column is categorical.
        scratch: A thread-local buffer of `Search.scratch` floats.
        goes_left: For each of `rows`, its side in the best split that a helper has found so far.
        statistics: The rows' statistics. Private to the helpers.
        workspace: Scratch buffers. Private to the helpers.

    Examples:
        >>> from kodachi.trees import read_values, try_threshold
        >>> def try_mean(node, column, best):
        ...     values = read_values(node, column)
        ...     return try_threshold(node, column, values, np.nanmean(values), best)
    """

    rows: NDArray[np.uint32]
    start: int
    seed: int
    is_category: Booleans
    scratch: Floats
    goes_left: Booleans
    statistics: Any
    workspace: Any


@attrs.frozen(eq=False)
class Search:
    """A splitter's functions for one tree. Numba must be able to compile them.

    Nodes with disjoint rows may be searched concurrently.

    Args:
        find: `find(state, node, columns)` returns the best split on `columns`, or `NO_SPLIT`.
        state: Arrays, numbers and tuples of them, such as ranks, bins or parameters.
        scratch: The length of `Node.scratch`.
        follow: `follow(state, node, split)` is called when `node.goes_left` is final, before the
            rows are partitioned.

    Examples:
        >>> from kodachi.protocols import NO_SPLIT, Search
        >>> never_split = Search(lambda state, node, columns: NO_SPLIT)
    """

    find: Callable[[Any, Node, Indices], Split]
    state: Any = ()
    scratch: int = 0
    follow: Callable[[Any, Node, Split], None] | None = None


@runtime_checkable
class Splitter(Protocol):
    """An immutable component that generates candidate splits. It works with every `Impurity`.

    Examples:
        >>> splitters = kd.registry().splitters
        >>> all(isinstance(splitters.make(name), kd.Splitter) for name in splitters)
        True
    """

    def prepare(self, data: Dataset, context: Context) -> Search:
        """Return the search for one tree.

        Args:
            data: The tree's training set. `data.features.shared` caches results across trees.
            context: The execution context.
        """
        ...
