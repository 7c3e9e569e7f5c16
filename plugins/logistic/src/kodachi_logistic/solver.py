"""Newton, L-BFGS, OWL-QN and proximal Newton solvers, with an adaptive budget for the Hessian.

Small problems use Newton's method. Larger ones start with a cheap Hessian approximation and, at
iterations 2, 4, 8 and so on, compute the best one that costs about as much as all passes so far.
With many rows, the initial coefficients and Hessian come from a subsample.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.compiling import kernel
from kodachi_logistic.hessian import (
    BlockHessian,
    FullHessian,
    HessianConfig,
    build_full_hessian,
    build_hessian_diagonal,
)
from kodachi_logistic.kernels import HessianSums
from kodachi_logistic.objective import Evaluation, Objective

# Budgets for one Hessian computation, in gradient passes.
_PER_ITERATION_BUDGET = 1.5
_INITIAL_BUDGET = 3.0
_LEAST_SQUARES_BUDGET = 12.0  # the Hessian is constant
_L1_BUDGET = 30.0

_SUBSAMPLE_ROWS_PER_TERM = 1_000
_MIN_SUBSAMPLE_ROWS = 16_000
_MIN_SUBSAMPLE_STRIDE = 3
_SUBSAMPLE_TOLERANCE = 1e-4
_MAX_SUBSAMPLE_ITERATIONS = 50
_MAX_STEP_AFTER_SUBSAMPLE = 1.0

_COEFFICIENTS_PER_TOLERANCE = 100
_MIN_LOSS_FRACTION = 1e-8
_MIN_LOSS = 1e-100
_MAX_NULL_LOSS_RATIO = 10
# In multiples of the stopping threshold. Closer to the optimum, the Hessian is nearly constant.
_MIN_DECREASE_FOR_HESSIAN_UPDATE = 1e4

_MAX_STEP = 20.0  # in log odds, or as a multiple of the largest coefficient
_ARMIJO_CONSTANT = 1e-4
_MAX_BACKTRACKS = 40
_MIN_BACKTRACK_FACTOR, _MAX_BACKTRACK_FACTOR = 0.1, 0.5

_LBFGS_HISTORY_SIZE = 20
_MIN_FREE_CURVATURE_FRACTION = 1e-3
_MAX_COORDINATE_DESCENT_OPERATIONS = 2e8
_OVERHEAD_OPERATIONS_PER_UPDATE = 100
_COORDINATE_DESCENT_TOLERANCE = 1e-12


class Solution(NamedTuple):
    coefficients: Floats
    last_evaluation: Evaluation
    """Has the most recent Hessian. On convergence, `coefficients` is one small step further."""
    n_iterations: int
    converged: bool


@attrs.frozen
class Solver:
    tolerance: float
    """Stop at a predicted decrease below this fraction of the loss, per 100 coefficients."""
    max_iterations: int
    null_loss: float

    def solve(self, objective: Objective, initial: Floats, n_effective_rows: float) -> Solution:
        """Minimize `objective`. `n_effective_rows` is the equivalent balanced sample size."""
        n_rows = max(_SUBSAMPLE_ROWS_PER_TERM * objective.layout.n_terms, _MIN_SUBSAMPLE_ROWS)
        stride = int(n_effective_rows // n_rows)
        if objective.is_quadratic or stride < _MIN_SUBSAMPLE_STRIDE:
            return self._minimize(objective, initial)
        subsample = objective.subsample(stride)
        solver = Solver(_SUBSAMPLE_TOLERANCE, _MAX_SUBSAMPLE_ITERATIONS, self.null_loss / stride)
        initial = solver._minimize(subsample, initial).coefficients
        config = _select_hessian_config(objective, _INITIAL_BUDGET * stride)
        hessian = subsample.evaluate(initial, config).hessian
        hessian.dense[...] *= stride
        hessian.diagonal[...] *= stride
        return self._minimize(objective, initial, subsample_hessian=(hessian, config))

    def refine(self, objective: Objective, initial: Floats) -> Solution:
        """Run Newton's method, so that `last_evaluation` has the full Hessian."""
        return self._minimize(objective, initial, fixed_config=objective.cost_model.full)

    def _minimize(
        self,
        objective: Objective,
        initial: Floats,
        subsample_hessian: tuple[HessianSums, HessianConfig] | None = None,
        fixed_config: HessianConfig | None = None,
    ) -> Solution:
        """Iterate from `initial`. A `fixed_config` is recomputed at every iteration."""
        is_refining = fixed_config is not None
        if subsample_hessian:
            current, (hessian, config) = objective.evaluate(initial), subsample_hessian
        else:
            config = fixed_config or _select_hessian_config(objective, _INITIAL_BUDGET)
            current = objective.evaluate(initial, config)
            hessian = current.hessian
            is_affordable = config.is_cheap or config.cost <= _PER_ITERATION_BUDGET
            if config.is_full and (objective.l1 or is_affordable):
                fixed_config = config
        method = _create_method(objective, config)
        method.set_hessian(hessian, config)
        is_exact = objective.is_quadratic and config.is_full and not (objective.l1 or is_refining)
        decreases: list[float] = []
        for iteration in range(1, self.max_iterations + 1):
            step, predicted_decrease = method.compute_step(current)
            if subsample_hessian and np.abs(step).max() > _MAX_STEP_AFTER_SUBSAMPLE:
                # The subsample missed a rare feature, so its Hessian is unreliable.
                return self._minimize(objective, current.coefficients)
            decreases.append(
                predicted_decrease / self._compute_stopping_threshold(objective, current)
            )
            if decreases[-1] <= 1 or is_exact:
                return Solution(method.apply_step(current, step), current, iteration, True)
            first_update = 4 if subsample_hessian else 2
            update = fixed_config or _schedule_hessian_update(objective, decreases, first_update)
            is_near_optimum = decreases[-1] < _MIN_DECREASE_FOR_HESSIAN_UPDATE
            if update and is_near_optimum and not (is_refining or update.is_cheap):
                update = None
            if objective.is_quadratic and update == config:
                update = None
            accepted = _run_line_search(
                objective, method, current, step, predicted_decrease, update
            )
            if accepted is None:
                break
            method.record_step(current, accepted)
            current = accepted if update else accepted._replace(hessian=current.hessian)
            if update:
                method.set_hessian(current.hessian, config := update)
        return Solution(current.coefficients, current, iteration, False)

    def _compute_stopping_threshold(self, objective: Objective, current: Evaluation) -> float:
        fraction = self.tolerance * max(1, current.coefficients.size / _COEFFICIENTS_PER_TOLERANCE)
        if objective.is_quadratic:  # a near-perfect fit needs a threshold relative to its own loss
            min_loss = max(_MIN_LOSS_FRACTION * self.null_loss, _MIN_LOSS)
            return fraction * max(current.objective_value, min_loss)
        if objective.l2 and not objective.power:  # separable classes leave only a small penalty
            return fraction * min(self.null_loss, _MAX_NULL_LOSS_RATIO * current.objective_value)
        return fraction * self.null_loss


def _select_hessian_config(objective: Objective, max_passes: float) -> HessianConfig:
    costs = objective.cost_model
    if objective.l1:
        return costs.full if costs.full and costs.full.cost <= _L1_BUDGET else costs.diagonal
    return costs.select_config(
        max(max_passes, _LEAST_SQUARES_BUDGET if objective.is_quadratic else 0)
    )


def _schedule_hessian_update(
    objective: Objective, decreases: list[float], first_update: int
) -> HessianConfig | None:
    """Return the Hessian to compute at this iteration, if any.

    `decreases` has each iteration's predicted decrease, divided by the stopping threshold.
    """
    iteration = len(decreases)
    if iteration < first_update or iteration.bit_count() > 1:
        return None
    log_progress = math.log(decreases[iteration // 2 - 1] / min(decreases[iteration // 2 :]))
    n_remaining = math.log(decreases[-1]) / max(log_progress, 1e-9) * iteration / 2
    return _select_hessian_config(objective, max(_INITIAL_BUDGET, min(iteration, n_remaining / 2)))


def _run_line_search(
    objective: Objective,
    method: DescentMethod,
    current: Evaluation,
    step: Floats,
    predicted_decrease: float,
    config: HessianConfig | None,
) -> Evaluation | None:
    """Backtrack along `step` until the Armijo condition holds, and compute `config` there."""
    step_size = 1.0
    if not objective.is_quadratic:  # curvature vanishes where probabilities are near 0 or 1
        max_step = _MAX_STEP * max(1.0, float(np.abs(current.coefficients).max()))
        step_size = min(step_size, max_step / float(np.abs(step).max()))
        # The objective is not negative, which bounds the minimizer of a quadratic model. A longer
        # step on a wide table saturates every probability, and still passes the Armijo test.
        if current.objective_value > 0:
            step_size = min(step_size, 2 * current.objective_value / predicted_decrease)
    for attempt in range(_MAX_BACKTRACKS):
        coefficients = method.apply_step(current, step_size * step)
        trial = objective.evaluate(coefficients, None if attempt else config)
        change = trial.objective_value - current.objective_value
        if change <= -_ARMIJO_CONSTANT * step_size * predicted_decrease:
            return objective.evaluate(coefficients, config) if attempt and config else trial
        # The minimum of the quadratic interpolant.
        factor = 0.5 * step_size * predicted_decrease / (change + step_size * predicted_decrease)
        factor = min(max(factor, _MIN_BACKTRACK_FACTOR), _MAX_BACKTRACK_FACTOR)
        step_size *= factor if math.isfinite(change) else _MIN_BACKTRACK_FACTOR
    return None


class DescentMethod(Protocol):
    """Computes search directions from the gradient and a Hessian approximation."""

    def set_hessian(self, hessian: HessianSums, config: HessianConfig) -> None:
        """Replace the Hessian approximation."""

    def record_step(self, before: Evaluation, after: Evaluation) -> None:
        """Update the method's state with an accepted step."""

    def compute_step(self, current: Evaluation) -> tuple[Floats, float]:
        """Return a step and the first-order decrease of the objective along it."""

    def apply_step(self, current: Evaluation, step: Floats) -> Floats:
        """Return the coefficients after `step`, which the line search may have shortened."""


def _create_method(objective: Objective, config: HessianConfig) -> DescentMethod:
    if not objective.l1:
        return LBFGS(objective)
    return ProximalNewton(objective) if config.is_full else OrthantWiseLBFGS(objective)


class _CurvaturePair(NamedTuple):
    parameter_delta: Floats
    gradient_delta: Floats
    curvature: float
    """The inner product of the two deltas."""


class LBFGS:
    """Preconditioned L-BFGS. With an up-to-date full Hessian it is Newton's method."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._history: deque[_CurvaturePair] = deque(maxlen=_LBFGS_HISTORY_SIZE)
        self._precondition: Callable[[Floats], Floats] = np.copy
        self._has_full_hessian = False

    def set_hessian(self, hessian: HessianSums, config: HessianConfig) -> None:
        l2, self._has_full_hessian = self._objective.l2, config.is_full
        if config.is_full:
            self._history.clear()
            self._precondition = FullHessian(hessian, l2).solve
        else:
            self._precondition = BlockHessian(hessian, l2, self._objective.layout).solve

    def record_step(self, before: Evaluation, after: Evaluation) -> None:
        parameter_delta = after.coefficients - before.coefficients
        gradient_delta = after.gradient - before.gradient
        if (curvature := float(np.vdot(parameter_delta, gradient_delta))) > 0:
            self._history.append(_CurvaturePair(parameter_delta, gradient_delta, curvature))

    def compute_step(self, current: Evaluation) -> tuple[Floats, float]:
        step = self._apply_inverse_hessian(-current.gradient, list(self._history))
        step = self._objective.layout.to_minimum_norm(step)
        return step, -float(np.vdot(step, current.gradient))

    def apply_step(self, current: Evaluation, step: Floats) -> Floats:
        return current.coefficients + step

    def _apply_inverse_hessian(self, step: Floats, history: list[_CurvaturePair]) -> Floats:
        """Run the two-loop recursion, which overwrites `step`."""
        alphas = []
        for parameter_delta, gradient_delta, curvature in reversed(history):
            alphas.append(np.vdot(parameter_delta, step) / curvature)
            step -= alphas[-1] * gradient_delta
        step = self._precondition(step)
        if history and not self._has_full_hessian:
            _, gradient_delta, curvature = history[-1]
            step *= curvature / np.vdot(gradient_delta, self._precondition(gradient_delta))
        for parameter_delta, gradient_delta, curvature in history:
            step += (alphas.pop() - np.vdot(gradient_delta, step) / curvature) * parameter_delta
        return step


class OrthantWiseLBFGS(LBFGS):
    """A variant of OWL-QN for L1: updates only the free coefficients, and never across 0."""

    def set_hessian(self, hessian: HessianSums, config: HessianConfig) -> None:
        diagonal = build_hessian_diagonal(hessian, self._objective.l2)
        if not self._objective.is_quadratic:
            diagonal += min(self._objective.l1, 1)  # the curvature of a rare category can vanish
        self._precondition = lambda gradient: gradient / diagonal

    def compute_step(self, current: Evaluation) -> tuple[Floats, float]:
        l1, gradient, is_zero = self._objective.l1, current.gradient, current.coefficients == 0
        l1_subgradient = np.where(
            is_zero, -np.clip(gradient, -l1, l1), np.copysign(l1, current.coefficients)
        )
        l1_subgradient[:, 0], is_zero[:, 0] = 0, False
        pseudo_gradient = gradient + l1_subgradient
        is_free = ~is_zero | (pseudo_gradient != 0)
        history = []
        for pair in self._history:
            deltas = pair.parameter_delta * is_free, pair.gradient_delta * is_free
            curvature = float(np.vdot(*deltas))
            if curvature > _MIN_FREE_CURVATURE_FRACTION * pair.curvature:
                history.append(_CurvaturePair(*deltas, curvature))
        step = self._apply_inverse_hessian(-pseudo_gradient, history)
        step[is_zero & (step * pseudo_gradient > 0)] = 0
        return step, -float(np.vdot(step, pseudo_gradient))

    def apply_step(self, current: Evaluation, step: Floats) -> Floats:
        updated = current.coefficients + step
        updated[:, 1:][updated[:, 1:] * current.coefficients[:, 1:] < 0] = 0
        return updated


class ProximalNewton:
    """Minimizes the full quadratic model plus the L1 penalty by coordinate descent."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._hessian: Floats = np.empty((0, 0))

    def set_hessian(self, hessian: HessianSums, config: HessianConfig) -> None:
        self._hessian = build_full_hessian(hessian, self._objective.l2)

    def record_step(self, before: Evaluation, after: Evaluation) -> None:
        pass

    def compute_step(self, current: Evaluation) -> tuple[Floats, float]:
        objective, minimizer = self._objective, current.coefficients.copy()
        gradient, n_terms = current.gradient.flatten(), minimizer.shape[1]
        _run_coordinate_descent(self._hessian, gradient, objective.l1, n_terms, minimizer.ravel())
        step = minimizer - current.coefficients
        penalty = objective.compute_l1_penalty(current.coefficients)
        penalty_decrease = penalty - objective.compute_l1_penalty(minimizer)
        return step, penalty_decrease - float(np.vdot(step, current.gradient))

    def apply_step(self, current: Evaluation, step: Floats) -> Floats:
        return current.coefficients + step


@kernel(allocates=False, fastmath=("contract",))
def _run_coordinate_descent(
    hessian: Floats, gradient: Floats, l1: float, n_terms: int, coefficients: Floats
) -> None:
    """Update `coefficients` and `gradient` in place by cyclic soft thresholding."""
    total_decrease = n_operations = 0.0
    while n_operations < _MAX_COORDINATE_DESCENT_OPERATIONS:
        decrease = 0.0
        for index in range(len(coefficients)):
            curvature = hessian[index, index]
            unpenalized = coefficients[index] * curvature - gradient[index]
            threshold = l1 if index % n_terms else 0.0
            thresholded = unpenalized - min(max(unpenalized, -threshold), threshold)
            delta = thresholded / curvature - coefficients[index] if curvature > 0 else 0.0
            if delta == 0:
                continue
            coefficients[index] += delta
            for other in range(len(coefficients)):
                gradient[other] += delta * hessian[index, other]
            decrease += curvature * delta * delta
            n_operations += len(coefficients) + _OVERHEAD_OPERATIONS_PER_UPDATE
        total_decrease += decrease
        if not decrease > _COORDINATE_DESCENT_TOLERANCE * total_decrease:
            return
