"""Fits ensemble weights to out-of-fold predictions, by greedy selection or by stacking."""

from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import solve_triangular
lazy from scipy.optimize import nnls

from kodachi.arrays import Floats
from kodachi.runtime import Context, limit_blas_threads
from kodachi_ensemble.combiner import apply_link, compute_softmax, get_stack_link
from kodachi_ensemble.out_of_fold import OutOfFold

_N_GREEDY_STEPS = 25

# The penalty on half of each squared stacking weight, in units of the summed negative log
# likelihood. It splits the weight among similar members, and bounds it on separable classes.
_L2 = 1.0
_MAX_NEWTON_STEPS = 30
_MAX_STEP_HALVINGS = 20
_WEIGHT_TOLERANCE = 1e-4
# More (row, output) pairs than this barely change a few weights, so rows are subsampled.
_MAX_STACKING_CELLS = 200_000
# Relative to the variance of the target. It keeps the Hessian finite if a member is exact.
_MIN_NOISE_VARIANCE = 1e-10


def fit_greedy_weights(predictions: OutOfFold, context: Context) -> Floats:
    """Return the weights of forward selection with replacement (Caruana et al., 2004)."""
    errors = predictions.compute_errors()
    counts, error_sum = np.zeros(len(errors)), np.zeros(errors.shape[1])
    steps = []
    for size in range(1, _N_GREEDY_STEPS + 1):
        context.raise_if_cancelled()
        losses = predictions.average_rows(predictions.compute_losses((error_sum + errors) / size))
        index = losses.argmin()
        counts[index] += 1
        error_sum += errors[index]
        steps.append((losses[index], counts / size))
    return min(steps, key=lambda step: step[0])[1]


class StackFit(NamedTuple):
    weights: Floats
    gains: Floats
    """For each member, the estimated relative increase of the loss if it were removed."""


def fit_stack_weights(predictions: OutOfFold, prior: Floats, context: Context) -> StackFit:
    """Return the non-negative weights of `build_stack` that maximize the penalized likelihood."""
    _, n_rows, n_outputs = predictions.outputs.shape
    if n_rows * n_outputs > _MAX_STACKING_CELLS:
        size = _MAX_STACKING_CELLS // n_outputs
        predictions = predictions.take_rows(context.rng().choice(n_rows, size, replace=False))
    sample_weight = predictions.sample_weight / predictions.sample_weight.mean()
    predictions = predictions._replace(sample_weight=sample_weight)
    link = get_stack_link(prior)
    offset = apply_link(prior, link)
    inputs = apply_link(predictions.outputs, link) - offset
    with limit_blas_threads():
        if link == "log":
            weights, hessian, loss = _fit_softmax(inputs, offset, predictions, context)
        else:
            weights, hessian, loss = _fit_least_squares(
                inputs[:, :, 0], predictions.y - offset, sample_weight
            )
        # The Wald statistic: the increase of a quadratic loss when the other weights are refitted.
        active = np.flatnonzero(weights)
        variances = np.diag(np.linalg.inv(hessian[np.ix_(active, active)]))
    if not predictions.may_extrapolate:
        weights /= max(weights.sum(), 1)
    gains = np.zeros(len(weights))
    # A useless member has a statistic of 1 on average, which is not a gain.
    gains[active] = np.maximum(weights[active] ** 2 / variances - 1, 0) / (2 * loss)
    return StackFit(weights, gains)


def _fit_least_squares(
    inputs: Floats, targets: Floats, sample_weight: Floats
) -> tuple[Floats, Floats, float]:
    """Return the weights, the Hessian, and the loss by which a gain becomes one of the RMSE."""
    scale = np.abs(targets).max() or 1.0
    root_weight = np.sqrt(sample_weight)
    # The clipping only matters for a member that diverged, whose square could overflow.
    inputs = np.clip(inputs / scale, -1e3, 1e3) * root_weight
    targets = targets / scale * root_weight
    noise_variance = max(
        np.square(inputs - targets).mean(axis=1).min(),
        _MIN_NOISE_VARIANCE * np.square(targets).mean(),
    )
    precision = 1 / (noise_variance or 1.0)
    hessian = _add_penalty(precision * (inputs @ inputs.T))
    return _solve_non_negative(hessian, precision * (inputs @ targets)), hessian, len(targets)


def _fit_softmax(
    inputs: Floats, offset: Floats, predictions: OutOfFold, context: Context
) -> tuple[Floats, Floats, float]:
    """Return the weights, the Hessian and the loss, by Newton's method with step halving."""
    n_models, n_rows, _ = inputs.shape
    y, sample_weight = predictions.y, predictions.sample_weight
    rows = np.arange(n_rows)

    def evaluate_weights(weights: Floats) -> tuple[float, Floats]:
        probabilities = compute_softmax(offset + np.tensordot(weights, inputs, 1))
        row_losses = predictions.compute_losses(probabilities[rows, y])
        return float(sample_weight @ row_losses + _L2 / 2 * (weights @ weights)), probabilities

    weights = np.full(n_models, 1 / n_models)
    loss, probabilities = evaluate_weights(weights)
    for _ in range(_MAX_NEWTON_STEPS):
        context.raise_if_cancelled()
        centered = inputs - np.einsum("mrc,rc->mr", inputs, probabilities)[:, :, np.newaxis]
        gradient = _L2 * weights - centered[:, rows, y] @ sample_weight
        centered *= np.sqrt(probabilities * sample_weight[:, np.newaxis])
        design = centered.reshape(n_models, -1)
        hessian = _add_penalty(design @ design.T)
        step = _solve_non_negative(hessian, hessian @ weights - gradient) - weights
        for _ in range(_MAX_STEP_HALVINGS):
            new_loss, probabilities = evaluate_weights(weights + step)
            if new_loss <= loss or np.abs(step).max() < _WEIGHT_TOLERANCE:
                break
            step /= 2
        weights, loss = weights + step, new_loss
        if np.abs(step).max() < _WEIGHT_TOLERANCE:
            break
    return weights, hessian, max(loss, 1.0)


def _add_penalty(hessian: Floats) -> Floats:
    """Add the L2 penalty, and enough of the diagonal to keep identical members invertible."""
    return hessian + np.diag(_L2 + 1e-12 * np.diag(hessian))


def _solve_non_negative(hessian: Floats, linear_term: Floats) -> Floats:
    """Return the w ≥ 0 that minimizes wᵀ·`hessian`·w / 2 − `linear_term`·w."""
    factor = np.linalg.cholesky(hessian)
    return nnls(factor.T, solve_triangular(factor, linear_term, lower=True))[0]
