"""Greedy selection of binned candidate features by their fit to an additive model's residuals."""

import heapq
import math
from collections.abc import Sequence

import numpy as np

from kodachi.arrays import AnyArray, Floats, Indices
from kodachi.runtime import Context

_MAX_BINS = 24
_MIN_BIN_ROWS = 25
_SMOOTHING_ROWS = 10.0
_BACKFITTING_PASSES = 3
_MAX_MAIN_EFFECTS = 64
# Less than 1, so that the next candidates can also explain a part of the same effect.
_LEARNING_RATE = 0.5
_MIN_Z_SCORE = 3.0


def bin_by_quantile(values: AnyArray) -> Indices:
    """Return each value's quantile bin. Missing values have a bin of their own."""
    bin_count = min(max(len(values) // _MIN_BIN_ROWS, 2), _MAX_BINS)
    is_missing = np.isnan(values)
    present = np.sort(values[~is_missing])
    if not len(present):
        return np.zeros(len(values), np.intp)
    bins = np.zeros(len(values), np.uint8)
    for edge in present[np.arange(1, bin_count) * len(present) // bin_count]:
        bins += values > edge  # faster than a binary search, which mispredicts branches
    bins[is_missing] = bin_count
    return bins.astype(np.intp)


class Residuals:
    """The part of the responses that piecewise-constant functions of features have not fitted."""

    def __init__(self, responses: Floats, weights: Floats) -> None:
        self.weights = weights / weights.mean()
        means = np.average(responses, axis=1, weights=weights, keepdims=True)
        self._weighted: Floats = (responses - means) * self.weights

    def compute_magnitudes(self) -> Residuals:
        """Return the absolute residuals, which depend on both factors of an unfitted product."""
        return Residuals(np.abs(self._weighted).sum(0, keepdims=True) / self.weights, self.weights)

    def score_bins(self, bins: Indices) -> tuple[float, float]:
        """Return the unbiased fraction of squared error that bin means remove, and its z-score."""
        squares = np.einsum("ij,ij->j", self._weighted, self._weighted)
        denominators = np.bincount(bins, self.weights) + _SMOOTHING_ROWS
        diagonal = np.bincount(bins, squares)
        squared_sums = sum(np.bincount(bins, response) ** 2 for response in self._weighted)
        # Only products of two different rows count, so that noise has an expected gain of 0.
        gain = float(((squared_sums - diagonal) / denominators).sum())
        pair_products = np.maximum(diagonal**2 - np.bincount(bins, squares**2), 0)
        variance = 2 * float((pair_products / denominators**2).sum()) / len(self._weighted)
        return (gain / squares.sum(), gain / math.sqrt(variance)) if variance > 0 else (0.0, 0.0)

    def subtract_bin_means(self, bins: Indices) -> None:
        denominators = np.bincount(bins, self.weights) + _SMOOTHING_ROWS
        for response in self._weighted:
            steps = _LEARNING_RATE * np.bincount(bins, response) / denominators
            response -= steps[bins] * self.weights


def fit_main_effects(residuals: Residuals, columns: Sequence[Indices], context: Context) -> Floats:
    """Subtract an additive model of the binned `columns`, and return each one's importance."""
    marginal_gains = np.array(context.map(lambda bins: residuals.score_bins(bins)[0], columns))
    importances = np.zeros(len(columns))
    for _ in range(_BACKFITTING_PASSES):
        for index in np.argsort(-marginal_gains, kind="stable")[:_MAX_MAIN_EFFECTS].tolist():
            context.raise_if_cancelled()
            gain, z_score = residuals.score_bins(columns[index])
            if z_score > _MIN_Z_SCORE:
                importances[index] += gain
                residuals.subtract_bin_means(columns[index])
    magnitudes = residuals.compute_magnitudes()
    return importances + context.map(lambda bins: magnitudes.score_bins(bins)[0], columns)


def select_candidates(
    residuals: Residuals, candidates: Sequence[Indices], max_count: int, context: Context
) -> list[int]:
    """Return the ascending indices of up to `max_count` candidates with a significant gain."""
    # Lazy greedy selection: gains rarely increase, so only the best stale one is recomputed.
    heap = [(-math.inf, index) for index in range(len(candidates))]
    selected: list[int] = []
    while heap and len(selected) < max_count:
        context.raise_if_cancelled()
        _, index = heapq.heappop(heap)
        gain, z_score = residuals.score_bins(candidates[index])
        if z_score <= _MIN_Z_SCORE:
            continue
        if heap and gain < -heap[0][0]:
            heapq.heappush(heap, (-gain, index))
        else:
            selected.append(index)
            residuals.subtract_bin_means(candidates[index])
    return sorted(selected)
