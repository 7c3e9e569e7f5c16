"""Per-node feature subsampling, as a Splitter that wraps another."""

import functools
from typing import Any, ClassVar

import attrs
import numpy as np

import kodachi as kd
from kodachi.arrays import Indices
from kodachi.compiling import compile_function, inline
from kodachi.protocols import NO_SPLIT, Node, Search, Split
from kodachi.settings import MaxFeatures, resolve_max_features, validate_max_features
from kodachi.trees import uniform


def validate_splitter(instance: object, field: object, value: str | kd.Splitter) -> None:
    kd.registry().splitters.resolve(value)


@attrs.frozen(kw_only=True)
class Sampled:
    """Searches a random subset of columns at each node, drawing more until one can be split.

    Args:
        splitter: The wrapped splitter, by name or as an object.
        max_features: The subset size: a count, a fraction, "sqrt" or "log2". None means all
            columns, in random order.

    Examples:
        >>> from kodachi_cart import Sampled
        >>> model = kd.model("tree", splitter=Sampled(splitter="random", max_features=0.5))
    """

    stored_name: ClassVar[str] = "kodachi_cart.Sampled"
    splitter: str | kd.Splitter = attrs.field(default="exhaustive", validator=validate_splitter)
    max_features: MaxFeatures = attrs.field(default="sqrt", validator=validate_max_features)

    def prepare(self, data: kd.Dataset, context: kd.Context) -> Search:
        inner = kd.registry().splitters.resolve(self.splitter).prepare(data, context)
        return Search(
            _make_sampled_find(compile_function(inner.find, inline=True)),
            (inner.state, resolve_max_features(self.max_features, data.features.n_columns)),
            inner.scratch,
            inner.follow and _make_sampled_follow(compile_function(inner.follow, inline=True)),
        )


@functools.cache
def _make_sampled_find(find_inner: Any) -> Any:
    def find(state: tuple[Any, int], node: Node, columns: Indices) -> Split:
        inner_state, count = state
        # Two rows have only one partition, so the first splittable column is optimal.
        count = 1 if len(node.rows) == 2 else count
        best, n_drawn = NO_SPLIT, 0
        while best.column < 0 and n_drawn < len(columns):
            first, n_drawn = n_drawn, min(n_drawn + count, len(columns))
            for draw in range(first, n_drawn):
                _swap_columns(columns, draw, node.seed)
            best, count = find_inner(inner_state, node, columns[first:n_drawn]), 1
        for draw in range(n_drawn - 1, -1, -1):  # restore the order for the next node
            _swap_columns(columns, draw, node.seed)
        return best

    return inline(find)


@inline
def _swap_columns(columns: Indices, draw: int, seed: int) -> None:
    """One step of a Fisher–Yates shuffle."""
    index, other = (
        np.uint64(draw),
        np.uint64(draw + int(uniform(~seed, draw) * (len(columns) - draw))),
    )
    columns[index], columns[other] = columns[other], columns[index]


@functools.cache
def _make_sampled_follow(follow_inner: Any) -> Any:
    def follow(state: tuple[Any, int], node: Node, split: Split) -> None:
        follow_inner(state[0], node, split)

    return inline(follow)
