"""Conformance checks for a `Metric`."""

import math
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from numbers import Real
from typing import get_args

import attrs
import numpy as np

from kodachi.arrays import as_read_only
from kodachi.errors import DataError, SettingError, UndefinedScoreError, format_names
from kodachi.protocols import Better, Metric, Needs, Outcomes
from kodachi.testing.check import fail, is_close, require, skip_if_rejected
from kodachi.testing.datasets import N_ROWS


def _make_outcomes(needs: Needs, noise: float = 1.0, n_classes: int = 2) -> Outcomes:
    """Return outcomes whose prediction error grows with `noise`. Regression values are positive."""
    rng = np.random.default_rng(0)
    if needs == "values":
        truth = rng.uniform(1, 5, N_ROWS)
        return Outcomes(
            as_read_only(truth), as_read_only(truth * np.exp(rng.normal(0, noise / 5, N_ROWS)))
        )
    codes = rng.integers(0, n_classes, N_ROWS, np.int32)
    odds = np.exp(2 * np.eye(n_classes)[codes] + rng.normal(0, 2 * noise, (N_ROWS, n_classes)))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    predicted = (
        probabilities.argmax(axis=1).astype(np.int32) if needs == "labels" else probabilities
    )
    positive = 1 if n_classes == 2 else None
    return Outcomes(as_read_only(codes), as_read_only(predicted), None, n_classes, positive)


def _compute_finite_score(metric: Metric, outcomes: Outcomes, case: str = "ordinary rows") -> float:
    score = metric.score(outcomes)
    require(
        isinstance(score, Real) and math.isfinite(score),
        f"For {case} the metric returns {reprlib.repr(score)}",
        "Return one finite float, or raise `kodachi.errors.UndefinedScoreError` with the reason",
    )
    return score


def check_declarations(metric: Metric) -> None:
    for name, choices in (
        ("needs", get_args(Needs.__value__)),
        ("better", get_args(Better.__value__)),
    ):
        value = getattr(metric, name)
        require(value in choices, f"`{name}` is {value!r}", f"Use one of {format_names(choices)}")


def check_direction(metric: Metric) -> None:
    accurate_score, noisy_score = (
        _compute_finite_score(metric, _make_outcomes(metric.needs, noise)) for noise in (0.1, 3.0)
    )
    opposite = "lower" if metric.better == "higher" else "higher"
    require(
        accurate_score > noisy_score if metric.better == "higher" else accurate_score < noisy_score,
        f"`better` is {metric.better!r}, but nearly perfect predictions score "
        f"{accurate_score:.4g} and noisy ones {noisy_score:.4g}",
        f"Declare better={opposite!r}" if accurate_score != noisy_score else "Use the predictions",
    )


def check_row_order_invariance(metric: Metric) -> None:
    outcomes = _make_outcomes(metric.needs)
    if metric.needs == "probabilities":  # with ties, which a sort could break by position
        positive_probabilities = outcomes.predicted[:, 1].round(1).clip(0.05, 0.95)
        outcomes = attrs.evolve(
            outcomes,
            predicted=as_read_only(
                np.column_stack([1 - positive_probabilities, positive_probabilities])
            ),
        )
    by_truth = outcomes.take(np.argsort(outcomes.truth))
    require(
        is_close(_compute_finite_score(metric, outcomes), _compute_finite_score(metric, by_truth)),
        "The score depends on the order of the rows",
        "Treat rows symmetrically, and tied predictions as one threshold",
    )


def check_sample_weights(metric: Metric) -> None:
    outcomes = _make_outcomes(metric.needs)
    repeats = np.random.default_rng(1).integers(1, 5, N_ROWS)
    repeated = outcomes.take(np.repeat(np.arange(N_ROWS), repeats))
    with skip_if_rejected():
        actual = _compute_finite_score(
            metric, attrs.evolve(outcomes, weights=as_read_only(repeats / repeats.mean()))
        )
    # A sum over rows is allowed too. Weights have mean 1, so a sum is `repeats.mean()` smaller.
    expected = _compute_finite_score(metric, repeated)
    require(
        is_close(actual, expected) or is_close(actual * repeats.mean(), expected),
        f"The score is {actual:.6g} with weights, but {expected:.6g} with rows repeated to match",
        "Weight every sum over rows by `weights`",
    )


def check_edge_cases(metric: Metric) -> None:
    for case, outcomes in _generate_edge_cases(metric.needs):
        try:
            with suppress(UndefinedScoreError, DataError, SettingError):
                _compute_finite_score(metric, outcomes, case)
        except ZeroDivisionError:
            fail(
                f"For {case} the metric divides by zero",
                "Raise `kodachi.errors.UndefinedScoreError` with the reason",
            )


def _generate_edge_cases(needs: Needs) -> Iterator[tuple[str, Outcomes]]:
    outcomes = _make_outcomes(needs)
    yield "one row", outcomes.take(np.array([0]))
    for extreme in (outcomes.truth.argmin(), outcomes.truth.argmax()):
        constant = outcomes.take(np.full(N_ROWS, extreme))
        yield "a constant truth", attrs.evolve(outcomes, truth=constant.truth)
        yield "a constant prediction", attrs.evolve(outcomes, predicted=constant.predicted)
    if needs == "probabilities":
        incorrect = as_read_only(np.eye(2)[1 - outcomes.truth])
        yield "probabilities of exactly 0 and 1", attrs.evolve(outcomes, predicted=incorrect)
    if needs == "labels":
        all_negative = as_read_only(np.zeros(N_ROWS, np.int32))
        yield "no predicted positive", attrs.evolve(outcomes, predicted=all_negative)
    if needs != "values":
        yield "three classes", _make_outcomes(needs, n_classes=3)


CHECKS = {
    "declarations": check_declarations,
    "direction": check_direction,
    "row_order": check_row_order_invariance,
    "weights": check_sample_weights,
    "edge_cases": check_edge_cases,
}
