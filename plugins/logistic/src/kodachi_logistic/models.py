"""Logistic and linear regression: hyperparameters and training."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self

import attrs
import numpy as np

from kodachi.arrays import Floats, Indices
from kodachi.data import Column, Dataset, Features, Scaling, Task
from kodachi.errors import LimitError, warn
from kodachi.limits import MAX_COEFFICIENTS
from kodachi.protocols import SearchSpace
from kodachi.runtime import Context, limit_blas_threads
from kodachi.settings import real, whole
from kodachi_logistic.coefficients import LinearCoefficients
from kodachi_logistic.inference import Inference, compute_inference
from kodachi_logistic.objective import Objective
from kodachi_logistic.predictors import LinearFit, LogisticFit
from kodachi_logistic.solver import Solution, Solver
from kodachi_logistic.terms import TermLayout

MAX_PENALTY = 1e100
_BLOCK_ROWS = 2**15
_ABSENT_CLASS_SCORE = -1e4  # gives a class without training rows a probability of exactly 0
_REFINEMENT_TOLERANCE = 1e-10
_MAX_REFINEMENT_ITERATIONS = 100
# At a finite optimum the last step changes no score. On separable classes each step adds about 1.
_MAX_CONVERGED_SCORE_CHANGE = 0.1
# With fewer rows per term, the default comparison also tries a stronger L2 penalty.
_MIN_ROWS_PER_TERM = 100
_STRONG_L2_FACTOR = 30.0


class _FitResult(NamedTuple):
    coefficients: Floats
    inference: Inference | None
    solution: Solution


@attrs.frozen(kw_only=True)
class LinearModel:
    """The hyperparameters and solver calls shared by `Logistic`, `Linear` and `GLM`."""

    l1: float = attrs.field(default=0.0, validator=real(at_least=0, below=MAX_PENALTY))
    l2: float = attrs.field(default=1.0, validator=real(at_least=0, below=MAX_PENALTY))
    tol: float = attrs.field(default=1e-8, validator=real(at_least=1e-14, below=1))
    max_iter: int = attrs.field(default=1_000, validator=whole(1))

    def get_search_space(self, data: Dataset) -> SearchSpace:
        return {"l2": (1e-3, 1e4, "log")}

    def complexity(self) -> tuple[float, ...]:
        return (1, -self.l1, -self.l2)

    def candidates(self, data: Dataset) -> Sequence[Self]:
        """Return this model and, if there are few rows per term, one with a larger `l2`."""
        n_terms = sum(len(column.categories) or 1 for column in data.features.columns)
        if data.n_rows >= _MIN_ROWS_PER_TERM * n_terms:
            return [self]
        return [self, attrs.evolve(self, l2=_STRONG_L2_FACTOR * max(self.l2, 1))]

    @property
    def _is_regularized(self) -> bool:
        return self.l1 > 0 or self.l2 > 0

    def _solve(
        self,
        objective: Objective,
        initial_intercepts: Floats,
        null_loss: float,
        infer: Callable[[Solution], Inference],
        n_effective_rows: float = 0,
    ) -> _FitResult:
        initial = np.zeros((objective.n_outputs, objective.layout.n_terms))
        initial[:, 0] = initial_intercepts
        inference = None
        with limit_blas_threads():
            solver = Solver(self.tol, self.max_iter, null_loss)
            solution = solver.solve(objective, initial, n_effective_rows)
            if not self._is_regularized and solution.converged and objective.cost_model.full:
                tolerance = min(self.tol, _REFINEMENT_TOLERANCE)
                solver = Solver(tolerance, _MAX_REFINEMENT_ITERATIONS, null_loss)
                refined = solver.refine(objective, solution.coefficients)
                solution = refined._replace(
                    n_iterations=solution.n_iterations + refined.n_iterations
                )
                inference = infer(solution)
        if not solution.converged:
            warn(
                f"The fit of {objective.data.target.name!r} did not converge in "
                f"{solution.n_iterations:,} iterations. Increase `l2` or `max_iter`."
            )
        if self._is_regularized:
            return _FitResult(solution.coefficients, None, solution)
        coefficients = objective.layout.to_reference_coding(solution.coefficients)
        return _FitResult(coefficients, inference, solution)


@attrs.frozen(kw_only=True)
class Logistic(LinearModel):
    """Binary or multinomial logistic regression, with L1 and L2 regularization.

    Minimizes `Σ sample_weight × log_loss + l1 × Σ|b| + l2 × Σb² / 2`, where `b` are the
    coefficients of the standardized numeric columns and of the categories.

    Args:
        l1: The L1 penalty, which sets weak coefficients to exactly 0.
        l2: The L2 penalty, equal to scikit-learn's `alpha` if `l1=0`. Standard errors require
            `l1=0` and `l2=0`.
        tol: The solver stops when the predicted decrease is below this fraction of the
            intercept-only loss. Above 100 coefficients it is multiplied by their count / 100.
        max_iter: The maximum number of solver iterations.

    Examples:
        >>> from kodachi_logistic import Logistic
        >>> fitted = kd.fit(Logistic(l2=0.5), penguins, target="species")
        >>> fitted.predict(penguins.head(1)).to_list()
        ['Adelie']
    """

    stored_name: ClassVar[str] = "kodachi_logistic.Logistic"
    tasks: ClassVar[tuple[Task, ...]] = ("classification",)

    def fit(self, data: Dataset, context: Context) -> LogisticFit:
        data = data.drawn()
        n_classes = len(data.target.classes)
        weight_sums = _sum_class_weights(data)
        present = np.flatnonzero(weight_sums)
        priors = weight_sums[present] / weight_sums.sum()
        n_outputs = len(present) if len(present) > 2 else 1
        layout = build_term_layout(data, n_outputs, context)
        if len(present) == 1:
            constant = _expand_to_all_classes(np.zeros((1, layout.n_terms)), present, n_classes)
            scaled = LinearCoefficients.from_terms(layout, constant)
            return LogisticFit(data.target, scaled, inference=None, n_iterations=0, converged=True)

        labels = (
            data.y if len(present) == n_classes else present.searchsorted(data.y).astype(np.int32)
        )
        objective = Objective(data, layout, context, self.l1, self.l2, n_outputs, labels)
        log_priors = np.log(priors)
        null_loss = -float(weight_sums[present] @ log_priors)
        coefficients, inference, solution = self._solve(
            objective,
            log_priors - log_priors.mean() if n_outputs > 1 else log_priors[1:] - log_priors[0],
            null_loss,
            lambda optimum: compute_inference(objective, optimum.last_evaluation, null_loss),
            n_effective_rows=data.n_rows * min(1, 4 * (1 - priors.max())),
        )
        if not self._is_regularized and solution.converged and _is_separable(objective, solution):
            warn(
                f"The classes of {data.target.name!r} are completely or quasi-completely "
                "separable, so some coefficients have no finite estimate and no valid test. "
                "Set `l2` above 0."
            )
        if len(present) < n_classes:
            coefficients = _expand_to_all_classes(coefficients, present, n_classes)
            if inference:
                std_errors = np.full((n_classes, inference.std_errors.shape[1]), np.nan)
                std_errors[present[-n_outputs:]] = inference.std_errors
                inference = attrs.evolve(inference, std_errors=std_errors)
        scaled = LinearCoefficients.from_terms(layout, coefficients)
        return LogisticFit(
            data.target, scaled, inference, solution.n_iterations, solution.converged
        )


@attrs.frozen(kw_only=True)
class Linear(LinearModel):
    """Linear regression: ridge by default, lasso or elastic net with `l1`, OLS with `l2=0`.

    Minimizes `Σ sample_weight × error² / 2 + l1 × Σ|b| + l2 × Σb² / 2`, where `b` are the
    coefficients of the standardized numeric columns and of the categories.

    Args:
        l1: The L1 penalty, in the units of the target. It sets weak coefficients to exactly 0.
        l2: The L2 penalty, which is dimensionless and equal to `alpha` in scikit-learn's `Ridge`.
            Standard errors require `l1=0` and `l2=0`.
        tol: The solver stops when the predicted decrease is below this fraction of the objective.
            Above 100 coefficients it is multiplied by their count / 100.
        max_iter: The maximum number of solver iterations.

    Examples:
        >>> from kodachi_logistic import Linear
        >>> frame = pl.DataFrame({"x": [0, 1, 2], "y": [1.5, 3.5, 5.5]})
        >>> round(kd.fit(Linear(l2=0), frame, target="y").predict_row({"x": 3}), 6)
        7.5
    """

    stored_name: ClassVar[str] = "kodachi_logistic.Linear"
    tasks: ClassVar[tuple[Task, ...]] = ("regression",)

    def candidates(self, data: Dataset) -> Sequence[Self]:
        """Return no candidates for a target with exposure, whose linear model is `GLM`."""
        return super().candidates(data) if data.exposure is None else []

    def fit(self, data: Dataset, context: Context) -> LinearFit:
        data = data.drawn()
        layout = build_term_layout(data, 1, context)
        target = Features([Column(data.target.name)], [data.y])
        scaling = Scaling.learn(target, data.sample_weight, context)
        mean, std = float(scaling.means[0]), float(scaling.deviations[0])
        targets = scaling.transform_by_column(target, context)[0] if std else np.zeros(data.n_rows)
        scale = std or 1.0
        l1 = min(self.l1 / scale, MAX_PENALTY)
        objective = Objective(data, layout, context, l1, self.l2, targets=targets)
        weight_sum = data.n_rows if data.counts is None else float(data.mass.sum())
        null_loss = weight_sum / 2 if std else 0.0
        coefficients, inference, solution = self._solve(
            objective,
            np.zeros(1),
            null_loss,
            lambda optimum: compute_inference(objective, optimum.last_evaluation, null_loss, scale),
        )
        scaled = LinearCoefficients.from_terms(layout, coefficients)
        return LinearFit(
            data.target, scaled, inference, solution.n_iterations, solution.converged, mean, scale
        )


def build_term_layout(data: Dataset, n_outputs: int, context: Context) -> TermLayout:
    layout = TermLayout(Scaling.learn(data.features, data.sample_weight, context))
    if (n_coefficients := n_outputs * layout.n_terms) > MAX_COEFFICIENTS:
        widest = max(data.features.columns, key=lambda column: len(column.categories))
        to_drop = (
            f"{widest.name!r}, which has the most categories" if layout.categorical else "columns"
        )
        raise LimitError(
            f"This model would have {n_coefficients:,} coefficients; the limit is "
            f"{MAX_COEFFICIENTS:,}. Merge classes, or drop {to_drop}."
        )
    return layout


def _sum_class_weights(data: Dataset) -> Floats:
    """Return the weight sum of each class. Works in blocks, because `bincount` copies its input."""
    weight_sums, sample_weight = np.zeros(len(data.target.classes)), data.sample_weight
    for start in range(0, data.n_rows, _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        block_weights = None if sample_weight is None else sample_weight[block]
        weight_sums += np.bincount(data.y[block], block_weights, len(weight_sums))
    return weight_sums


def _expand_to_all_classes(coefficients: Floats, present: Indices, n_classes: int) -> Floats:
    """Extend coefficients fitted on the `present` classes to those without training rows."""
    expanded = np.zeros((n_classes, coefficients.shape[1]))
    expanded[:, 0] = _ABSENT_CLASS_SCORE
    expanded[present] = 0
    expanded[present[-len(coefficients) :]] = coefficients
    return expanded if n_classes > 2 else expanded[1:] - expanded[0]


def _is_separable(objective: Objective, solution: Solution) -> bool:
    """Detect complete separation from the loss, and quasi-complete from the last step."""
    min_weight = 1.0 if objective.data.sample_weight is None else objective.data.mass.min()
    min_misclassification_loss = math.log(2) * min_weight
    is_complete = solution.last_evaluation.loss < min_misclassification_loss
    return is_complete or is_diverging(objective, solution)


def is_diverging(objective: Objective, solution: Solution) -> bool:
    """Return whether the last step still changed a score, so that the optimum is infinite."""
    data, step = objective.data, solution.coefficients - solution.last_evaluation.coefficients
    max_z_score = math.sqrt(data.n_rows)
    if np.abs(step).sum() * max_z_score < _MAX_CONVERGED_SCORE_CHANGE:
        return False
    step_coefficients = LinearCoefficients.from_terms(objective.layout, step)
    score_changes = step_coefficients.predict(data.features, objective.context)
    return bool(max(score_changes.max(), -score_changes.min()) > _MAX_CONVERGED_SCORE_CHANGE)
