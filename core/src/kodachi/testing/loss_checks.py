"""Conformance checks for a `Loss`."""

from unittest import SkipTest

import numpy as np

from kodachi.arrays import Floats
from kodachi.errors import format_names
from kodachi.protocols import Loss
from kodachi.protocols.loss import LINKS, LossTile, evaluate_loss
from kodachi.testing.check import fail, require
from kodachi.testing.datasets import N_ROWS
from kodachi.testing.model_checks import check_beats_baseline, make_host_estimator

_FINITE_DIFFERENCE_STEP = 1e-6
_TOLERANCE = 1e-4


class LossCase:
    """A loss with valid targets `y`, the raw scores that predict them, and noisy `scores`."""

    def __init__(self, loss: Loss) -> None:
        links = [link for links in LINKS.values() for link in links]
        require(loss.link in links, f"`link` is {loss.link!r}", f"Use one of {format_names(links)}")
        rng = np.random.default_rng(0)
        self.loss = loss
        if loss.link in LINKS["regression"]:
            self.y = rng.uniform(0.5, 5, N_ROWS)
            self.ideal_scores = (np.log(self.y) if loss.link == "log" else self.y)[np.newaxis]
        else:
            codes = rng.integers(0, 3 if loss.link == "softmax" else 2, N_ROWS)
            self.y = codes.astype(np.float64)
            one_hot = np.eye(3)[codes].T if loss.link == "softmax" else self.y[np.newaxis]
            self.ideal_scores = 4 * one_hot - 2
        self.scores = self.ideal_scores + rng.normal(0, 2, self.ideal_scores.shape)
        self.parameters = loss.parameters_for(self.y, np.ones(N_ROWS))

    def evaluate(self, scores: Floats) -> LossTile:
        return evaluate_loss(self.loss, self.parameters, self.y, scores)

    def evaluate_perturbed(self, output: int) -> tuple[LossTile, LossTile]:
        """Evaluate one finite-difference step below and above `scores` in `output`."""
        step = _FINITE_DIFFERENCE_STEP * (np.arange(len(self.scores)) == output)[:, np.newaxis]
        return self.evaluate(self.scores - step), self.evaluate(self.scores + step)

    def format_location(self, output: int, row: int) -> str:
        return f"At y = {self.y[row]:.4g} and score = {self.scores[output, row]:.4g}"


def check_finite_values(loss: Loss) -> None:
    case = LossCase(loss)
    offset = 30.0 if loss.link == "log" else 50.0
    for scores in (
        case.scores,
        case.ideal_scores,
        case.ideal_scores + offset,
        case.ideal_scores - offset,
    ):
        tile = case.evaluate(scores)
        for name in ("value", "gradient", "hessian"):
            for row in np.flatnonzero(~np.isfinite(np.atleast_2d(getattr(tile, name))).all(0))[:1]:
                fail(
                    f"The {name} is not finite at y = {case.y[row]:.4g} and score = "
                    f"{scores[0, row]:.4g}",
                    "Guard each division and logarithm, as with `math.log1p` and `abs(score)`",
                )


def check_gradient(loss: Loss) -> None:
    case = LossCase(loss)
    for output, analytic in enumerate(case.evaluate(case.scores).gradient):
        below, above = case.evaluate_perturbed(output)
        numeric = (above.value - below.value) / (2 * _FINITE_DIFFERENCE_STEP)
        row = int(np.argmax(abs(analytic - numeric) / (1 + abs(numeric))))
        require(
            abs(analytic[row] - numeric[row]) <= _TOLERANCE * (1 + abs(numeric[row])),
            f"{case.format_location(output, row)} the gradient is {analytic[row]:.4g}, "
            f"but the finite difference of the value is {numeric[row]:.4g}",
            "Differentiate the value with respect to the raw score, and check the sign",
        )


def check_hessian(loss: Loss) -> None:
    case = LossCase(loss)
    for output, analytic in enumerate(case.evaluate(case.scores).hessian):
        require(
            analytic.min() >= 0 and analytic.max() > 0,
            f"The Hessian ranges from {analytic.min():.4g} to {analytic.max():.4g}",
            "Return a positive upper bound. Without curvature, return 1 and set `leaf_quantile`",
        )
        below, above = case.evaluate_perturbed(output)
        curvature = (above.gradient[output] - below.gradient[output]) / (
            2 * _FINITE_DIFFERENCE_STEP
        )
        row = int(np.argmax((curvature - analytic) / (1 + analytic)))
        require(
            curvature[row] - analytic[row] <= _TOLERANCE * (1 + analytic[row]),
            f"{case.format_location(output, row)} the Hessian is {analytic[row]:.4g}, "
            f"but the finite difference of the gradient is {curvature[row]:.4g}, "
            "so Newton steps would overshoot",
            "Return the second derivative or an upper bound on it",
        )


def check_minimum_at_truth(loss: Loss) -> None:
    case = LossCase(loss)
    matched_loss, mismatched_loss = (
        case.evaluate(scores).value.mean()
        for scores in (case.ideal_scores, case.ideal_scores[:, ::-1])
    )
    require(
        matched_loss < mismatched_loss,
        f"The loss is {matched_loss:.4g} for correct predictions and "
        f"{mismatched_loss:.4g} for permuted ones",
        "Boosting minimizes the loss, so make it smallest at the truth",
    )


def check_leaf_quantile(loss: Loss) -> None:
    if loss.leaf_quantile is None:
        raise SkipTest("`leaf_quantile` is None, so leaves use Newton steps.")
    case = LossCase(loss)
    residuals = (case.ideal_scores - case.scores)[0]
    declared_shift = np.quantile(residuals, loss.leaf_quantile)
    shifts = np.quantile(residuals, np.linspace(0.01, 0.99, 99))
    min_loss = min(case.evaluate(case.scores + shift).value.mean() for shift in shifts)
    require(
        case.evaluate(case.scores + declared_shift).value.mean() <= min_loss + 0.01 * abs(min_loss),
        f"The {loss.leaf_quantile:g} quantile of the residuals does not minimize the loss",
        "Set `leaf_quantile` to the minimizing quantile, or to None",
    )


def check_boosting_beats_baseline(loss: Loss) -> None:
    check_beats_baseline(make_host_estimator("boosting", loss=loss))


CHECKS = {
    "finite": check_finite_values,
    "gradient": check_gradient,
    "hessian": check_hessian,
    "direction": check_minimum_at_truth,
    "leaf_quantile": check_leaf_quantile,
    "boosts": check_boosting_beats_baseline,
}
