"""95% confidence intervals for a test score. docs/choosing.md gives their measured coverage."""

import functools
import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
lazy from scipy.special import stdtrit

from kodachi.arrays import Floats, Indices
from kodachi.protocols import Metric, Outcomes, Proportion, Rows
from kodachi.resampling.units import to_dense_codes
from kodachi.runtime import Context
from kodachi.scoring import score_outcomes
from kodachi.text import format_count

type Statistic = Callable[[Indices], float]
"""Computes a score on the rows at some indices."""

TAIL_PROBABILITY = 0.025

_STANDARD_NORMAL = NormalDist()
_MIN_BINOMIAL_TRIALS = 5
_MIN_MINORITY_ROWS = 10
_MIN_CLUSTERS = 8
_MAX_TIME_BLOCKS = 20
_MAX_UNDEFINED_FRACTION = 0.1
_MAX_JACKKNIFE_BLOCKS = 100
_RESAMPLES_PER_JACKKNIFE_BLOCK = 10
_BOOTSTRAP_CELL_BUDGET = 10_000_000
_RESAMPLE_COUNT_BOUNDS = (200, 1_000)
_MIN_BCA_DENOMINATOR = 0.01
_STUDENTIZED_RESAMPLES = 2_000
# Below `TAIL_PROBABILITY`, because even the bootstrap-t undercovers on the side of a heavy tail.
_STUDENTIZED_TAIL = 0.01
_MIN_RESAMPLE_RANGE = 1e-6  # relative; below it, a standard error is rounding error


class Interval(NamedTuple):
    low: float | None = None
    high: float | None = None
    method: str | None = None
    reason: str | None = None
    """Why there are no bounds."""


class Clustering(NamedTuple):
    """A partition of the rows into clusters that are assumed to be mutually independent."""

    unit_name: str
    codes: Indices

    @property
    def n_clusters(self) -> int:
        return int(self.codes.max()) + 1


def compute_confidence_interval(
    metric: Metric, outcomes: Outcomes, value: float, rows: Rows, context: Context
) -> Interval:
    """Return a Wilson interval for a proportion of independent rows, else a BCa bootstrap one.

    With both groups and times, the interval spans those of both cluster bootstraps.
    """
    n_trials = metric.trials(outcomes) if isinstance(metric, Proportion) else None
    if n_trials is not None and n_trials < _MIN_BINOMIAL_TRIALS:
        return Interval(
            reason=f"The denominator is only {format_count(n_trials, 'row')}; "
            f"an interval requires {_MIN_BINOMIAL_TRIALS}."
        )
    if n_trials is not None and rows.groups is None and rows.time is None:
        return Interval(*compute_wilson_interval(value, n_trials), "Wilson")
    clusterings = build_clusterings(rows)
    # Dependence between rows only loses information, so the Wilson interval is the minimum width.
    all_bounds = [] if n_trials is None else [compute_wilson_interval(value, n_trials)]
    statistic = functools.partial(_score_subset, metric, outcomes)
    for clustering in clusterings:
        bounds = _compute_bootstrap_interval(statistic, outcomes, value, clustering, context)
        if isinstance(bounds, str):
            return Interval(reason=bounds)
        all_bounds.append(bounds)
    low, high = float(np.min(all_bounds)), float(np.max(all_bounds))
    if low == high:
        return Interval(reason="Every bootstrap resample has the same score.")
    unit_names = " and by ".join(clustering.unit_name for clustering in clusterings)
    return Interval(low, high, f"BCa bootstrap by {unit_names}")


def compute_gain_interval(
    metric: Metric, outcomes: Outcomes, baseline: Outcomes, rows: Rows, context: Context
) -> Interval:
    """Return the paired bootstrap interval of how much better `outcomes` score than `baseline`."""
    sign = 1 if metric.better == "higher" else -1

    def compute_gain(indices: Indices) -> float:
        score, baseline_score = (
            _score_subset(metric, each, indices) for each in (outcomes, baseline)
        )
        return sign * (score - baseline_score)

    if not math.isfinite(gain := compute_gain(np.arange(rows.n_rows))):
        return Interval(reason="The gain is not finite.")
    all_bounds = []
    for clustering in build_clusterings(rows):
        bounds = _compute_bootstrap_interval(compute_gain, outcomes, gain, clustering, context)
        if isinstance(bounds, str):
            return Interval(reason=bounds)
        all_bounds.append(bounds)
    return Interval(float(np.min(all_bounds)), float(np.max(all_bounds)))


def build_clusterings(rows: Rows) -> list[Clustering]:
    """Return a clustering by group and one by time block, where set; otherwise one by row."""
    clusterings = []
    if rows.groups is not None:
        clusterings.append(Clustering("group", to_dense_codes(rows.groups)))
    if rows.time is not None:
        time_codes = to_dense_codes(rows.time)
        row_counts = np.bincount(time_codes)
        n_blocks = int(np.clip(math.sqrt(rows.n_rows) / 2, _MIN_CLUSTERS, _MAX_TIME_BLOCKS))
        block_by_time = (np.cumsum(row_counts) - row_counts) * n_blocks // rows.n_rows
        clusterings.append(Clustering("time block", to_dense_codes(block_by_time[time_codes])))
    return clusterings or [Clustering("row", np.arange(rows.n_rows))]


def compute_jackknife_scores(
    metric: Metric, outcomes: Outcomes, clustering: Clustering, max_blocks: int
) -> Floats:
    """Delete-a-group jackknife: assign clusters to random blocks, and score without each block."""
    return _run_jackknife(
        functools.partial(_score_subset, metric, outcomes), clustering, max_blocks
    )


def _score_subset(metric: Metric, outcomes: Outcomes, indices: Indices) -> float:
    return score_outcomes(metric, outcomes.take(indices), None)


def _run_jackknife(statistic: Statistic, clustering: Clustering, max_blocks: int) -> Floats:
    n_blocks = min(max_blocks, clustering.n_clusters)
    if n_blocks < 2:
        return np.array([np.nan])
    permutation = np.random.default_rng(0).permutation(clustering.n_clusters)
    block_by_row = permutation[clustering.codes] % n_blocks
    subsets = (np.flatnonzero(block_by_row != block) for block in range(n_blocks))
    return np.array([statistic(subset) for subset in subsets])


def compute_t_quantile(probability: float, degrees_of_freedom: float) -> float:
    return float(stdtrit(degrees_of_freedom, probability))


def compute_wilson_interval(proportion: float, n_trials: int) -> tuple[float, float]:
    z = _STANDARD_NORMAL.inv_cdf(1 - TAIL_PROBABILITY)
    center = proportion + z**2 / (2 * n_trials)
    margin = z * math.sqrt(proportion * (1 - proportion) / n_trials + z**2 / (4 * n_trials**2))
    low, high = ((center + sign * margin) / (1 + z**2 / n_trials) for sign in (-1, 1))
    return min(max(low, 0.0), proportion), max(min(high, 1.0), proportion)


def _compute_bootstrap_interval(
    statistic: Statistic, outcomes: Outcomes, value: float, clustering: Clustering, context: Context
) -> tuple[float, float] | str:
    """Return the BCa bounds, widened for a heavy tail, or the reason why there are none."""
    sample_size = clustering.n_clusters
    if sample_size < _MIN_CLUSTERS:
        return f"An interval requires {_MIN_CLUSTERS} {clustering.unit_name}s, not {sample_size}."
    if outcomes.n_classes:
        is_minority = outcomes.truth != np.bincount(outcomes.truth).argmax()
        if (n_minority_rows := np.count_nonzero(is_minority)) < _MIN_MINORITY_ROWS:
            return (
                f"An interval requires {_MIN_MINORITY_ROWS} rows outside the majority class, "
                f"not {n_minority_rows}."
            )
        sample_size = max(2, min(sample_size, len(np.unique(clustering.codes[is_minority]))))
    scores = _compute_bootstrap_scores(statistic, outcomes, clustering, context)
    if np.mean(~np.isfinite(scores)) > _MAX_UNDEFINED_FRACTION:
        return f"The score is undefined in more than {_MAX_UNDEFINED_FRACTION:.0%} of resamples."
    max_blocks = min(_MAX_JACKKNIFE_BLOCKS, len(scores) // _RESAMPLES_PER_JACKKNIFE_BLOCK)
    jackknife_scores = _run_jackknife(statistic, clustering, max_blocks)
    finite_scores = scores[np.isfinite(scores)]
    levels = _compute_bca_levels(value, finite_scores, jackknife_scores, sample_size)
    low, high = np.quantile(finite_scores, levels, method="weibull")
    bounds = [value, float(low), float(high)]
    if not outcomes.n_classes:
        bounds.append(_compute_studentized_bound(value, jackknife_scores, context))
    return min(bounds), max(bounds)


def _compute_studentized_bound(value: float, jackknife_scores: Floats, context: Context) -> float:
    """Return the bootstrap-t bound on the side to which the influence values are skewed.

    Regression errors are unbounded. A BCa bound cannot exceed the largest resampled score, which is
    too small if the sample lacks the rare large errors. A studentized bound can.
    """
    n_blocks = len(jackknife_scores)
    if not (np.isfinite(jackknife_scores).all() and (scale := np.ptp(jackknife_scores))):
        return value
    influence = (jackknife_scores.mean() - jackknife_scores) / scale
    resamples = context.rng().choice(influence, (_STUDENTIZED_RESAMPLES, n_blocks))
    resamples = resamples[np.ptp(resamples, axis=1) > _MIN_RESAMPLE_RANGE]
    pivots = resamples.mean(axis=1) / resamples.std(axis=1)
    level = _STUDENTIZED_TAIL if (influence**3).sum() > 0 else 1 - _STUDENTIZED_TAIL
    return float(value - np.quantile(pivots, level) * influence.std() * (n_blocks - 1) * scale)


def _compute_bootstrap_scores(
    statistic: Statistic, outcomes: Outcomes, clustering: Clustering, context: Context
) -> Floats:
    rng, n_clusters = context.rng(), clustering.n_clusters
    row_indices = np.arange(len(clustering.codes))
    resample_budget = _BOOTSTRAP_CELL_BUDGET // outcomes.predicted.size
    scores = np.empty(int(np.clip(resample_budget, *_RESAMPLE_COUNT_BOUNDS)))
    for index in range(len(scores)):
        context.raise_if_cancelled()
        resample = rng.integers(n_clusters, size=n_clusters)
        if n_clusters < len(row_indices):
            cluster_counts = np.bincount(resample, minlength=n_clusters)
            resample = np.repeat(row_indices, cluster_counts[clustering.codes])
        scores[index] = statistic(resample)
    return scores


def _compute_bca_levels(
    value: float, bootstrap_scores: Floats, jackknife_scores: Floats, sample_size: int
) -> Sequence[float]:
    """Return Efron's BCa quantile levels, widened by Student's t for a small `sample_size`."""
    n_below = np.count_nonzero(bootstrap_scores < value)
    midrank = (n_below + np.count_nonzero(bootstrap_scores <= value) + 1) / 2
    bias = _STANDARD_NORMAL.inv_cdf(midrank / (len(bootstrap_scores) + 1))
    finite_scores = jackknife_scores[np.isfinite(jackknife_scores)]
    acceleration = 0.0
    if len(finite_scores) and (score_range := np.ptp(finite_scores)):
        influence = (finite_scores.mean() - finite_scores) / score_range
        acceleration = (influence**3).sum() / (6 * (influence**2).sum() ** 1.5)
    t = compute_t_quantile(1 - TAIL_PROBABILITY, sample_size - 1)
    z = t * math.sqrt(sample_size / (sample_size - 1))
    return [
        _STANDARD_NORMAL.cdf(bias + x / max(1 - acceleration * x, _MIN_BCA_DENOMINATOR))
        for x in (bias - z, bias + z)
    ]
