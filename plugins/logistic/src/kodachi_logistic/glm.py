"""Generalized linear models with a log link: the Poisson, Gamma and Tweedie families."""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar, Literal, Self

import attrs
import numpy as np
import polars as pl
lazy from scipy import special

from kodachi.arrays import Floats
from kodachi.data import Column, Dataset, Features, Schema, Task
from kodachi.errors import DataError, SettingError, warn
from kodachi.graph import Expression
from kodachi.protocols import Contributions, State
from kodachi.runtime import Context
from kodachi.settings import one_of, real
from kodachi_logistic.coefficients import LinearCoefficients
from kodachi_logistic.inference import Inference, add_wald_tests, compute_std_errors
from kodachi_logistic.kernels import sum_null_tweedie_loss
from kodachi_logistic.models import MAX_PENALTY, LinearModel, build_term_layout, is_diverging
from kodachi_logistic.objective import Objective
from kodachi_logistic.predictors import LinearPredictor
from kodachi_logistic.solver import Solution

_POWER_BY_FAMILY = {"poisson": 1.0, "tweedie": 1.5, "gamma": 2.0}
_MAX_SCORE = 700.0  # so that a prediction neither overflows nor underflows to 0
# The loss of a nearly constant target is below its own rounding error, so it cannot set `tol`.
_MIN_NULL_LOSS_PER_ROW = 1e-3
# The default comparison's penalty: a normal prior on each log relativity, with this variance.
_CANDIDATE_PRIOR_VARIANCE = 0.02
# Weights that equal the exposure up to this relative difference hold no sample weights.
_WEIGHT_TOLERANCE = 1e-12


@attrs.frozen(kw_only=True)
class GLM(LinearModel):
    """A generalized linear model with a log link, for counts and amounts.

    Minimizes `Σ sample_weight × exposure × deviance / 2 + l1 × Σ|b| + l2 × Σb² / 2`, where `b` are
    the coefficients of the standardized numeric columns and of the categories.

    Args:
        family: "poisson" for counts, "gamma" for positive amounts, or "tweedie" for amounts that
            can be 0.
        power: The Tweedie variance power, strictly between 1 and 2. Defaults to 1.5.
        l1: The L1 penalty, which sets weak coefficients to exactly 0.
        l2: The L2 penalty. Standard errors require `l1=0` and `l2=0`, which are the defaults.
        tol: The solver stops when the predicted decrease is below this fraction of the
            intercept-only loss. Above 100 coefficients it is multiplied by their count / 100.
        max_iter: The maximum number of solver iterations.

    Raises:
        SettingError: If `power` is set for another family than "tweedie".

    Examples:
        >>> from kodachi_logistic import GLM
        >>> frame = pl.DataFrame({"area": ["a", "b"], "years": [10, 5], "claims": [2, 3]})
        >>> fitted = kd.fit(GLM(family="poisson"), frame, target="claims", exposure="years")
        >>> round(fitted.predict_row({"area": "b", "years": 1}), 6)
        0.6
    """

    stored_name: ClassVar[str] = "kodachi_logistic.GLM"
    tasks: ClassVar[tuple[Task, ...]] = ("regression",)

    family: Literal["poisson", "gamma", "tweedie"] = attrs.field(
        default="poisson", validator=one_of(*_POWER_BY_FAMILY)
    )
    power: float | None = attrs.field(default=None, validator=real(above=1, below=2, or_none=True))
    l2: float = attrs.field(default=0.0, validator=real(at_least=0, below=MAX_PENALTY))

    def __attrs_post_init__(self) -> None:
        if self.power is not None and self.family != "tweedie":
            raise SettingError(f"`power` requires family='tweedie'; got {self.family!r}.")

    def candidates(self, data: Dataset) -> Sequence[Self]:
        """Return a penalized model if the target has an exposure, and otherwise none."""
        if data.exposure is None or not data.y.any():
            return []
        mean = np.average(data.y, weights=data.mass)
        dispersion = np.mean(data.exposure * (data.y - mean) ** 2) / mean**self._variance_power
        l2 = float(f"{dispersion / _CANDIDATE_PRIOR_VARIANCE:.1g}")
        return [self if self._is_regularized else attrs.evolve(self, l2=l2)]

    def fit(self, data: Dataset, context: Context) -> GLMFit:
        data, power = data.drawn(), self._variance_power
        self._check_target(data)
        layout = build_term_layout(data, 1, context)
        problem = _ScaledProblem.from_dataset(data, power)
        l1, l2 = (min(penalty / problem.loss_scale, MAX_PENALTY) for penalty in (self.l1, self.l2))
        objective = Objective(data, layout, context, l1, l2, targets=problem.targets, power=power)
        coefficients, inference, solution = self._solve(
            objective,
            np.zeros(1),
            max(problem.null_loss, _MIN_NULL_LOSS_PER_ROW * data.n_rows),
            functools.partial(problem.compute_inference, objective),
            n_effective_rows=min(data.n_rows, 4 * int(np.count_nonzero(data.y))),
        )
        if not self._is_regularized and solution.converged and is_diverging(objective, solution):
            warn(
                f"{data.target.name!r} is 0 on every row of some category or range, so its "
                "predictions are about 0, and its coefficient has no finite estimate and no valid "
                "test. Merge rare categories, or set `l2` above 0."
            )
        coefficients[:, 0] += math.log(problem.target_mean)
        scaled = LinearCoefficients.from_terms(layout, coefficients)
        return GLMFit(data.target, scaled, inference, solution.n_iterations, solution.converged)

    @property
    def _variance_power(self) -> float:
        return float(self.power or _POWER_BY_FAMILY[self.family])

    def _check_target(self, data: Dataset) -> None:
        name, row = data.target.name, int(data.y.argmin())
        if data.y[row] < 0 or (data.y[row] == 0 and self.family == "gamma"):
            bound = "above 0" if self.family == "gamma" else "of at least 0"
            remedy = "the model 'linear'" if data.y[row] else "family='tweedie'"
            raise DataError(
                f"family={self.family!r} requires a target {bound}, but {name!r} holds "
                f"{data.y[row]:g}. Drop such rows, or use {remedy}."
            )
        if not data.y.any():
            raise DataError(f"The target {name!r} is 0 on every row, so it has no rate to fit.")


@attrs.frozen(eq=False)
class _ScaledProblem:
    """The target divided by its mean, which the solver fits, and the way back to its units."""

    targets: Floats
    target_mean: float
    weight_scale: float
    """`Dataset.mass` times this is the sample weight, with mean 1, times the exposure."""
    loss_scale: float
    """The solver's loss times this is half the deviance."""
    null_loss: float
    sandwich_weights: Floats | None
    """None if there are no sample weights, so that the standard errors are the model's own."""

    @classmethod
    def from_dataset(cls, data: Dataset, power: float) -> Self:
        weight_scale, sandwich_weights = 1.0, data.weights
        if data.exposure is not None:
            sample_weight = (1 if data.weights is None else data.weights) / data.exposure
            weight_scale = 1 / float(sample_weight.mean())
            if np.ptp(sample_weight) * weight_scale < _WEIGHT_TOLERANCE:
                sandwich_weights = None
            elif data.weights is None:
                sandwich_weights = np.ones(data.n_rows)
        mean = float(np.average(data.y, weights=data.sample_weight))
        targets, loss_scale = data.y / mean, weight_scale * mean ** (2 - power)
        null_loss = sum_null_tweedie_loss(targets, data.mass, power)
        return cls(targets, mean, weight_scale, loss_scale, null_loss, sandwich_weights)

    def compute_inference(self, objective: Objective, solution: Solution) -> Inference:
        """Return the statistics, with the expected information and Pearson's dispersion."""
        data, optimum, power = objective.data, solution.last_evaluation, objective.power
        deviance = 2 * max(optimum.loss, 0) * self.loss_scale
        if power > 1:
            coefficients = LinearCoefficients.from_terms(objective.layout, solution.coefficients)
            means = _apply_inverse_link(coefficients.predict(data.features, objective.context))[
                :, 0
            ]
            if self.sandwich_weights is None:
                # The expected information is the Hessian where each target equals its mean.
                expected = attrs.evolve(objective, targets=means)
                optimum = expected.evaluate(solution.coefficients, objective.cost_model.full)
        std_errors, rank, n_rows = compute_std_errors(objective, optimum, self.sandwich_weights)
        dispersion = 1.0
        if power > 1:
            pearson = float(
                (data.mass * ((self.targets - means) / means ** (power / 2)) ** 2).sum()
            )
            dispersion = pearson * self.loss_scale / (n_rows - rank) if n_rows > rank else math.nan
        if self.sandwich_weights is None:
            std_errors *= math.sqrt(dispersion / self.loss_scale)
        with np.errstate(all="ignore"):  # a perfect fit has a dispersion of 0, and no AIC
            saturated = self._compute_saturated_log_likelihood(data, power, dispersion)
            aic = float(np.divide(deviance, dispersion) - 2 * saturated + 2 * rank)
        null_deviance = 2 * self.null_loss * self.loss_scale
        return Inference(std_errors, deviance, null_deviance, aic, float(n_rows - rank), dispersion)

    def _compute_saturated_log_likelihood(
        self, data: Dataset, power: float, dispersion: float
    ) -> float:
        """Return NaN for the Tweedie family, whose density has no closed form."""
        if power == 1:
            rows = np.flatnonzero(data.y)
            exposure = 1.0 if data.exposure is None else data.exposure[rows]
            counts, weights = data.y[rows] * exposure, data.mass[rows] / exposure
            terms = counts * (np.log(counts) - 1) - special.gammaln(counts + 1)
            return float((weights * terms).sum()) * self.weight_scale
        if power == 2:
            prior_weights = 1.0 if data.weights is None else data.weights
            shape = np.divide(prior_weights * self.weight_scale, dispersion)
            terms = shape * (np.log(shape) - 1) - special.gammaln(shape) - np.log(data.y)
            return float((terms if data.counts is None else terms * data.counts).sum())
        return math.nan


def _apply_inverse_link(scores: Floats) -> Floats:
    """Exponentiate `scores` in place."""
    return np.exp(scores.clip(-_MAX_SCORE, _MAX_SCORE, out=scores), out=scores)


@attrs.frozen(eq=False, repr=False)
class GLMFit(LinearPredictor):
    """A fitted `GLM`. Its raw score is the logarithm of the mean per unit of exposure.

    Args:
        target: The target column.
        scaled_coefficients: The coefficients of the standardized columns. `coefficients` has them
            in original units.
        inference: The standard errors, deviance and AIC, or None if they were not computed.
        n_iterations: The number of solver iterations.
        converged: Whether the solver reached `tol`.

    Examples:
        >>> frame = pl.DataFrame({"area": ["a", "b"], "years": [10, 5], "claims": [2, 3]})
        >>> predictor = kd.fit("glm", frame, target="claims", exposure="years").predictor
        >>> predictor.relativities["relativity"].round(6).to_list()
        [0.2, 1.0, 3.0]
    """

    kind: ClassVar[str] = "glm"

    @property
    def relativities(self) -> pl.DataFrame:
        """Each term's factor on the prediction and, if unregularized, its 95% interval.

        The intercept's is the base rate, and a numeric column's is per unit of that column.
        """
        logarithms = pl.selectors.by_name("estimate", "low", "high", require_all=False)
        table = self.coefficients.select("term", "column", "category", logarithms.exp())
        return table.rename({"estimate": "relativity"})

    @property
    def dispersion(self) -> float:
        """1 for the Poisson family, and otherwise Pearson's χ² per residual degree of freedom."""
        return self._require_inference().dispersion

    def predict(self, features: Features, context: Context) -> Floats:
        return _apply_inverse_link(self.scaled_coefficients.predict(features, context))

    def predict_row(self, values: Floats) -> Floats:
        return _apply_inverse_link(self.scaled_coefficients.predict_row(values))

    def contributions(self, features: Features, context: Context) -> Contributions:
        values, base_scores = self.scaled_coefficients.compute_contributions(features, context)
        return Contributions(values, base_scores, "log value")

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        scores = self.scaled_coefficients.lower_scores(inputs)
        rates: Expression = np.exp(scores.clip(-_MAX_SCORE, _MAX_SCORE))
        return rates

    def to_state(self) -> State:
        if self.inference is None:
            return self._build_state()
        return self._build_state(dispersion=np.array([self.inference.dispersion]))

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        state.require(schema.target.task == "regression", "its target is not a regression target")
        predictor = cls._restore(state, schema, 1)
        if predictor.inference is None:
            return predictor
        dispersion = state.array("dispersion", np.float64, 1).item()
        inference = attrs.evolve(predictor.inference, dispersion=dispersion)
        return attrs.evolve(predictor, inference=inference)

    def _format_title(self) -> str:
        per_exposure = "" if self.target.exposure is None else f" per {self.target.exposure}"
        return f"GLM of {self.target.name}{per_exposure}, on the log scale"

    def _build_summary(self, level: float, std_errors: Floats | None) -> pl.DataFrame:
        table = self.scaled_coefficients.to_frame(std_errors)
        return table if std_errors is None else add_wald_tests(table, level, None)
