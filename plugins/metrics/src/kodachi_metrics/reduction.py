"""Parallel weighted means over cache-sized blocks of rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kodachi.arrays import AnyArray, Floats
from kodachi.protocols import Outcomes
from kodachi.runtime import Context

_CELLS_PER_BLOCK = 2**17


class RowBlock(NamedTuple):
    truth: AnyArray
    predicted: AnyArray
    weights: Floats | None


def compute_weighted_means(
    compute_sums: Callable[[RowBlock], tuple[float, ...]], outcomes: Outcomes
) -> list[float]:
    """Return weighted means. `compute_sums` returns a block's weight sum, then weighted sums."""
    truth, predicted, weights = outcomes.truth, outcomes.predicted, outcomes.weights

    def sum_block(start: int, stop: int) -> tuple[float, ...]:
        rows = slice(start, stop)
        return compute_sums(
            RowBlock(truth[rows], predicted[rows], None if weights is None else weights[rows])
        )

    block_rows = _CELLS_PER_BLOCK // max(1, outcomes.n_classes)
    if len(truth) <= block_rows:  # fast path for thousands of bootstrap resamples
        weight_sum, *sums = compute_sums(RowBlock(truth, predicted, weights))
    else:
        weight_sum, *sums = np.sum(Context().map_blocks(sum_block, len(truth), block_rows), axis=0)
    return [float(total) / float(weight_sum) for total in sums]
