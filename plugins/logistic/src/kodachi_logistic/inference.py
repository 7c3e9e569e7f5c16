"""Standard errors, Wald tests, deviance and AIC for unregularized models."""

import math
from typing import Self

import attrs
import numpy as np
import polars as pl
lazy from scipy import special

from kodachi.arrays import AnyArray, Floats
from kodachi.protocols import State
from kodachi_logistic.coefficients import LinearCoefficients
from kodachi_logistic.hessian import DampedCholesky, build_full_hessian
from kodachi_logistic.objective import Evaluation, Objective

STD_ERRORS_KEY = "errors"
_STATISTICS_KEY = "figures"
# A coefficient is unidentifiable if the damping contributes more than this to its variance.
_MAX_DAMPING_VARIANCE_FRACTION = 0.01
_MIN_RESIDUAL_VARIANCE = 1e-300


@attrs.frozen(eq=False)
class Inference:
    """The standard errors and goodness-of-fit statistics of one fit."""

    std_errors: Floats
    """Ordered as in `LinearCoefficients`: intercept, slopes, effects. NaN where undefined.

    The intercept refers to unscaled columns at 0. A reference category has no standard error.
    """
    deviance: float
    null_deviance: float
    aic: float
    residual_df: float
    dispersion: float = 1.0
    """Set and stored by a GLM only."""

    def to_arrays(self) -> dict[str, AnyArray]:
        statistics = np.array([self.deviance, self.null_deviance, self.aic, self.residual_df])
        return {STD_ERRORS_KEY: self.std_errors, _STATISTICS_KEY: statistics}

    @classmethod
    def from_state(cls, state: State, coefficients: LinearCoefficients) -> Self:
        n_terms = 1 + coefficients.slopes.shape[1] + coefficients.effects.shape[1]
        std_errors = state.array(STD_ERRORS_KEY, np.float64, len(coefficients.intercepts), n_terms)
        deviance, null_deviance, aic, residual_df = state.array(
            _STATISTICS_KEY, np.float64, 4
        ).tolist()
        return cls(std_errors, deviance, null_deviance, aic, residual_df)


def compute_inference(
    objective: Objective, optimum: Evaluation, null_loss: float, target_scale: float = 1.0
) -> Inference:
    """Compute the statistics at `optimum`, which must have the full Hessian.

    `target_scale` is the standard deviation that a regression target was divided by.
    """
    weights = objective.data.weights
    std_errors, rank, n_rows = compute_std_errors(objective, optimum, weights)
    aic = 2 * optimum.loss + 2 * rank
    if objective.is_quadratic:
        if weights is None:
            std_errors *= math.sqrt(2 * optimum.loss / (n_rows - rank)) if n_rows > rank else np.nan
        residual_variance = max(2 * optimum.loss / n_rows, _MIN_RESIDUAL_VARIANCE)
        log_variance = math.log(residual_variance) + 2 * math.log(target_scale)
        aic = n_rows * (log_variance + math.log(2 * math.pi) + 1) + 2 * (rank + 1)
    deviance = 2 * optimum.loss * target_scale * target_scale
    null_deviance = 2 * null_loss * target_scale * target_scale
    return Inference(std_errors, deviance, null_deviance, aic, float(n_rows - rank))


def compute_std_errors(
    objective: Objective, optimum: Evaluation, sandwich_weights: Floats | None
) -> tuple[Floats, int, int]:
    """Return the standard errors, the rank of the Hessian, and the number of observations.

    The errors are those of the sandwich estimator HC0 or, without its weights, for dispersion 1.
    """
    data, layout = objective.data, objective.layout
    is_free = np.ones(optimum.coefficients.shape, np.bool_)
    is_free[:, layout.offsets[:-1]] = False  # reference categories
    is_free[0] &= len(is_free) == 1  # the reference class
    free_block = np.ix_(*[is_free.ravel()] * 2)
    hessian = build_full_hessian(optimum.hessian, 0)[free_block]
    cholesky = DampedCholesky(hessian, hessian.diagonal())

    contrasts = _build_contrasts(objective, len(hessian))
    solved = cholesky.solve(contrasts)
    variances = (contrasts * solved).sum(axis=0)
    damping_variances = cholesky.damping @ solved**2
    nullity = (cholesky.damping * cholesky.solve(np.eye(len(hessian))).diagonal()).sum()
    rank = round(len(hessian) - nullity)
    n_rows = data.n_rows if data.counts is None else int(data.counts.sum())
    is_unidentifiable = damping_variances > _MAX_DAMPING_VARIANCE_FRACTION * variances
    if sandwich_weights is not None:
        sums = objective.evaluate(optimum.coefficients, objective.cost_model.full, sandwich_weights)
        gradient_covariance = build_full_hessian(sums.hessian, 0)[free_block]
        variances = (solved * (gradient_covariance @ solved)).sum(axis=0)
    variances[is_unidentifiable] = np.nan

    term_errors = np.full(is_free.shape, np.nan)
    term_errors[is_free] = np.sqrt(np.maximum(variances, 0))
    n_numeric = layout.n_numeric_terms
    std_errors = np.full((len(term_errors), n_numeric + len(layout.term_by_category)), np.nan)
    std_errors[:, np.r_[:n_numeric, n_numeric + layout.category_indices]] = term_errors
    return std_errors, rank, n_rows


def _build_contrasts(objective: Objective, n_free: int) -> Floats:
    """Return one column per reported estimate: the identity, but with uncentered intercepts."""
    layout = objective.layout
    params, contrasts = layout.scaling.params, np.eye(n_free)
    for intercept in range(0, n_free, layout.n_terms - len(layout.categorical)):
        slopes = slice(intercept + 1, intercept + layout.n_numeric_terms)
        contrasts[slopes, intercept] = -params.shifts * params.factors
    return contrasts


def add_wald_tests(table: pl.DataFrame, level: float, residual_df: float | None) -> pl.DataFrame:
    """Add tests and confidence intervals: Student's t, or normal if `residual_df` is None."""
    statistic = table["estimate"] / table["std_error"]
    lower_tail, quantile = -np.abs(statistic.to_numpy()), (1 + level) / 2
    if residual_df is None:
        tail_probability = special.ndtr(lower_tail)
        critical_value = float(special.ndtri(quantile))
    else:
        tail_probability = special.stdtr(residual_df, lower_tail)
        critical_value = float(special.stdtrit(residual_df, quantile))
    return table.with_columns(
        statistic.alias("z" if residual_df is None else "t"),
        p=pl.Series(2 * tail_probability, nan_to_null=True),
        low=pl.col("estimate") - critical_value * pl.col("std_error"),
        high=pl.col("estimate") + critical_value * pl.col("std_error"),
    )
