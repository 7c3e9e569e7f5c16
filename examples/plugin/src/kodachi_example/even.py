"""A Splitter. It works with any impurity, because `try_threshold` does the scoring."""

import math

import attrs

import kodachi as kd
from kodachi.arrays import Indices
from kodachi.protocols import NO_SPLIT, Node, Search, Split
from kodachi.settings import whole
from kodachi.trees import read_values, try_threshold


@attrs.frozen(kw_only=True)
class Even:
    """Tries evenly spaced thresholds. Fewer candidate splits reduce overfitting.

    Categories are split by their codes, which follow lexicographic order.
    """

    n_thresholds: int = attrs.field(default=7, validator=whole(1))

    def prepare(self, data: kd.Dataset, context: kd.Context) -> Search:
        return Search(_find_split, state=self.n_thresholds)


def _find_split(n_thresholds: int, node: Node, columns: Indices) -> Split:
    best = NO_SPLIT
    for column in columns:
        values = read_values(node, column)
        low, high = math.inf, -math.inf
        for value in values:
            if math.isfinite(value):
                low, high = min(low, value), max(high, value)
        for step in range(1, n_thresholds + 1 if low <= high else 1):
            fraction = step / (n_thresholds + 1)
            best = try_threshold(node, column, values, low * (1 - fraction) + high * fraction, best)
    return best
