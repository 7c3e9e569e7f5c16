"""Racing: stops the candidates that neither lead nor help the ensemble on the first folds.

Every decision follows from scores and from fixed cost estimates, never from a clock.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kodachi.arrays import Booleans, Floats
from kodachi.data import Dataset
from kodachi.protocols import CrossValidator, Fold
from kodachi.runtime import Context
from kodachi_ensemble.out_of_fold import OutOfFold, compute_prior
from kodachi_ensemble.portfolio import Candidate, Portfolio
from kodachi_ensemble.weights import fit_stack_weights

# The last checkpoint comes after this many informative validation rows, or fraction of the folds.
_LAST_CHECKPOINT_ROWS, _LAST_CHECKPOINT_FRACTION = 1_000, 0.4
# The candidates that pass the first of two checkpoints may cost this multiple of the budget.
_FIRST_BUDGET_FACTOR = 1.5
_ROWS_PER_MINORITY_ROW = 5
# A candidate is behind if its paired loss exceeds the leader's by this many standard errors.
_MIN_STANDARD_ERRORS_BEHIND = 1.5


class _StoppingRule(NamedTuple):
    budget: float
    min_gain: float
    keeps_ties: bool
    """Whether a costly candidate without a gain continues if it is not significantly behind."""


def race_candidates(
    portfolio: Portfolio, data: Dataset, validator: CrossValidator, context: Context
) -> dict[str, list[Floats]]:
    """Return the validation outputs, by fold, of each candidate that completes every fold."""
    folds, candidates = validator.folds, portfolio.candidates
    names = list(candidates)

    def predict_folds(fold_indices: Sequence[int]) -> dict[str, list[Floats]]:
        return validator.predict_folds({n: candidates[n].model for n in names}, fold_indices)

    # The first time-ordered folds have few training rows, and would favor simple models.
    order = range(len(folds))[:: 1 if data.time is None else -1]
    checkpoints = _plan_checkpoints(data, [folds[index] for index in order], portfolio.min_rows)
    for n_folds in checkpoints:
        fold_indices, is_last = order[:n_folds], n_folds == checkpoints[-1]
        outputs = predict_folds(fold_indices)
        names = list(outputs)
        if len(names) < 2:
            break
        row_indices = np.concatenate([folds[index].held_out for index in fold_indices])
        is_kept = _select_survivors(
            [candidates[name] for name in names],
            OutOfFold.from_folds(data, row_indices, outputs.values()),
            compute_prior(data),
            _find_metric_leader(validator, fold_indices, outputs),
            _StoppingRule(
                portfolio.budget * (1 if is_last else _FIRST_BUDGET_FACTOR),
                portfolio.min_gain,
                keeps_ties=not is_last or len(row_indices) < _LAST_CHECKPOINT_ROWS,
            ),
            context,
        )
        names = [name for name, keep in zip(names, is_kept, strict=True) if keep]
    return predict_folds(range(len(folds)))


def find_blendable(candidates: Sequence[Candidate], predictions: OutOfFold) -> Booleans:
    """Return which candidates may be ensemble members. The one with the least loss always may."""
    losses = predictions.average_rows(predictions.compute_losses(predictions.compute_errors()))
    is_blendable = np.array([candidate.is_blendable() for candidate in candidates])
    is_blendable[losses.argmin()] = True
    return is_blendable


def _plan_checkpoints(data: Dataset, folds: Sequence[Fold], min_rows: int) -> list[int]:
    """Return the fold count of each checkpoint. With too few rows to judge by, there are none."""
    row_counts = np.cumsum([len(fold.held_out) for fold in folds], dtype=np.float64)
    if data.target.classes:
        minority_fraction = 1 - np.bincount(data.y).max() / data.n_rows
        row_counts *= min(1, _ROWS_PER_MINORITY_ROW * minority_fraction)
    first, last = (row_counts.searchsorted([min_rows, _LAST_CHECKPOINT_ROWS]) + 1).tolist()
    last = min(last, round(_LAST_CHECKPOINT_FRACTION * len(folds)))
    return [] if first > len(folds) / 2 else sorted({first, max(first, last)})


def _find_metric_leader(
    validator: CrossValidator, fold_indices: Sequence[int], outputs: Mapping[str, list[Floats]]
) -> int | None:
    """Return the index of the best candidate by the validator's metric, if that is defined."""
    losses = [
        sum(map(validator.compute_loss, fold_indices, fold_outputs, strict=True))
        for fold_outputs in outputs.values()
    ]
    return None if all(map(math.isnan, losses)) else int(np.nanargmin(losses))


def _select_survivors(
    candidates: Sequence[Candidate],
    predictions: OutOfFold,
    prior: Floats,
    metric_leader: int | None,
    rule: _StoppingRule,
    context: Context,
) -> Booleans:
    """Eliminate backward, starting with the candidate whose gain per cost is the smallest."""
    row_losses = predictions.compute_losses(predictions.compute_errors())
    losses = predictions.average_rows(row_losses)
    leader = int(losses.argmin())
    is_behind = _find_significant_gaps(row_losses - row_losses[leader], predictions)
    is_blendable = find_blendable(candidates, predictions)
    costs = np.array([candidate.cost for candidate in candidates])
    is_tied = ~is_behind & (rule.keeps_ties | (costs == 0))
    is_kept = np.ones(len(candidates), np.bool_)
    gains = None
    while True:
        if gains is None:
            weights, gains = np.zeros((2, len(candidates)))
            is_member = is_kept & is_blendable
            members = predictions._replace(outputs=predictions.outputs[is_member])
            weights[is_member], gains[is_member] = fit_stack_weights(members, prior, context)
        is_stoppable = (gains <= rule.min_gain * costs) & ~is_tied
        if costs[is_kept].sum() > rule.budget:
            is_stoppable |= costs > 0
        stoppable = set(np.flatnonzero(is_kept & is_stoppable)) - {leader, metric_leader}
        if not stoppable:
            return is_kept
        gain_rates = gains / np.where(costs > 0, costs, 1)
        *_, index = min((gain_rates[index], -losses[index], index) for index in stoppable)
        is_kept[index] = False
        if weights[index]:  # otherwise the stack is unchanged
            gains = None


def _find_significant_gaps(differences: Floats, predictions: OutOfFold) -> Booleans:
    """Return which rows of `differences` have a mean that is significantly above 0."""
    sample_weight = predictions.sample_weight
    n_effective_rows = sample_weight.sum() ** 2 / np.square(sample_weight).sum()
    with np.errstate(over="ignore", invalid="ignore"):
        means = predictions.average_rows(differences)
        variances = predictions.average_rows(np.square(differences - means[:, np.newaxis]))
    # Negated, so that the NaN of a diverged candidate is significant.
    is_close: Booleans = means <= _MIN_STANDARD_ERRORS_BEHIND * np.sqrt(
        variances / n_effective_rows
    )
    return ~is_close
