"""The exhaustive, histogram and random splitters."""

import sys
from typing import ClassVar

import attrs
import numpy as np

import kodachi as kd
from kodachi.arrays import Floats, Indices
from kodachi.compiling import inline
from kodachi.protocols import NO_SPLIT, Node, Search, Split
from kodachi.settings import whole
from kodachi.trees import (
    FeatureRanks,
    binned,
    ranked,
    read_values,
    try_all_cuts,
    try_threshold,
    uniform,
)

_MAX_FLOAT = sys.float_info.max


@attrs.frozen(kw_only=True)
class Exhaustive:
    """Exact split search. The threshold is the midpoint of two adjacent values in the node.

    Examples:
        >>> from kodachi_cart import Exhaustive
        >>> model = kd.model("tree", splitter=Exhaustive())
    """

    stored_name: ClassVar[str] = "kodachi_cart.Exhaustive"

    def prepare(self, data: kd.Dataset, context: kd.Context) -> Search:
        return Search(_find_best_split, ranked(data.features, context))


@attrs.frozen(kw_only=True)
class Histogram:
    """Split search over the edges of equal-frequency bins. Categories are never merged.

    Args:
        max_bins: The maximum number of bins per numeric column, from 2 to 255.

    Examples:
        >>> from kodachi_cart import Histogram
        >>> model = kd.model("tree", splitter=Histogram(max_bins=63))
    """

    stored_name: ClassVar[str] = "kodachi_cart.Histogram"
    max_bins: int = attrs.field(default=255, validator=whole(2, at_most=255))

    def prepare(self, data: kd.Dataset, context: kd.Context) -> Search:
        return Search(_find_best_split, binned(data.features, context, self.max_bins))


@attrs.frozen(kw_only=True)
class Random:
    """Tries one uniform random threshold per column, as in extremely randomized trees.

    Categories are first put in a random order.

    Examples:
        >>> from kodachi_cart import Random
        >>> model = kd.model("tree", splitter=Random())
    """

    stored_name: ClassVar[str] = "kodachi_cart.Random"

    def prepare(self, data: kd.Dataset, context: kd.Context) -> Search:
        return Search(_find_random_split)


@inline
def _find_best_split(ranks: FeatureRanks, node: Node, columns: Indices) -> Split:
    return try_all_cuts(node, columns, ranks, NO_SPLIT)


@inline
def _find_random_split(state: tuple[()], node: Node, columns: Indices) -> Split:
    best = NO_SPLIT
    for column in columns:
        values = read_values(node, column)
        seed = node.seed ^ ((column + 1) << 32)
        if node.is_category[column]:
            for position in range(len(values)):
                if not np.isnan(values[position]):
                    values[position] = uniform(seed, int(values[position]) + 1)
        best = try_threshold(node, column, values, _draw_threshold(values, uniform(seed, 0)), best)
    return best


@inline
def _draw_threshold(values: Floats, fraction: float) -> float:
    """Return a threshold in [min, max) of `values`. An infinite value is split off alone."""
    low, high = np.inf, -np.inf
    for position in range(len(values)):
        low = values[position] if values[position] < low else low
        high = values[position] if values[position] > high else high
    if high == np.inf:
        return _MAX_FLOAT
    threshold = low * (1.0 - fraction) + high * fraction
    return threshold if low <= threshold < high else low
