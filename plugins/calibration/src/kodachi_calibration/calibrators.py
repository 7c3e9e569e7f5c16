"""Monotone maps from a classifier's probabilities to calibrated ones."""

from collections.abc import Mapping
from typing import ClassVar, Literal, Self

import attrs
import numpy as np
lazy from scipy import optimize, special

from kodachi.arrays import AnyArray, Floats
from kodachi.graph import Expression, concatenate, count_edges
from kodachi.protocols import State

type Method = Literal["identity", "temperature", "sigmoid", "isotonic"]

# Added to each probability before the logarithm, because trees predict exact zeros.
PROBABILITY_OFFSET = 1e-5
_MAX_SLOPE = 100.0


@attrs.frozen(eq=False)
class IdentityCalibrator:
    """Leaves the probabilities unchanged."""

    method: ClassVar[Method] = "identity"

    @classmethod
    def fit(cls, probabilities: Floats, y: AnyArray, sample_weight: Floats) -> Self:
        return cls()

    def transform(self, probabilities: Floats) -> Floats:
        return probabilities

    def transform_expression(self, probabilities: Expression) -> Expression:
        return probabilities

    def get_arrays(self) -> dict[str, Floats]:
        return {}

    @classmethod
    def from_state(cls, state: State, n_classes: int) -> Self:
        return cls()


@attrs.frozen(eq=False)
class TemperatureCalibrator:
    """softmax(inverse_temperature × log(p + offset)), which keeps the most probable class."""

    method: ClassVar[Method] = "temperature"
    inverse_temperature: float

    @classmethod
    def fit(cls, probabilities: Floats, y: AnyArray, sample_weight: Floats) -> Self:
        logits = np.log(probabilities + PROBABILITY_OFFSET)
        # One row's worth of label smoothing bounds the optimum if every prediction is correct.
        smoothing = 1 / (len(y) + 1)
        target_logits = (1 - smoothing) * logits[np.arange(len(y)), y] + smoothing * logits.mean(1)

        def compute_loss(log_slope: float) -> float:
            slope = np.exp(log_slope)
            losses = special.logsumexp(slope * logits, axis=1) - slope * target_logits
            return float((sample_weight * losses).sum())

        bounds = -np.log(_MAX_SLOPE), np.log(_MAX_SLOPE)
        return cls(float(np.exp(optimize.minimize_scalar(compute_loss, bounds=bounds).x)))

    def transform(self, probabilities: Floats) -> Floats:
        logits = np.log(np.ascontiguousarray(probabilities) + PROBABILITY_OFFSET)
        return special.softmax(self.inverse_temperature * logits, axis=-1)

    def transform_expression(self, probabilities: Expression) -> Expression:
        logits: Expression = np.log(probabilities + PROBABILITY_OFFSET)
        return (self.inverse_temperature * logits).softmax()

    def get_arrays(self) -> dict[str, Floats]:
        return {"inverse_temperature": np.array([self.inverse_temperature])}

    @classmethod
    def from_state(cls, state: State, n_classes: int) -> Self:
        (value,) = _read_bounded_array(state, "inverse_temperature", 0, _MAX_SLOPE, 1)
        return cls(float(value))


@attrs.frozen(eq=False)
class SigmoidCalibrator:
    """Platt scaling, one versus rest: sigmoid(slope × log odds + intercept)."""

    method: ClassVar[Method] = "sigmoid"
    slopes: Floats
    intercepts: Floats

    @classmethod
    def fit(cls, probabilities: Floats, y: AnyArray, sample_weight: Floats) -> Self:
        parameters = [
            _fit_sigmoid(_compute_log_odds(probabilities[:, code]), y == code, sample_weight)
            for code in _get_calibrated_codes(probabilities.shape[1])
        ]
        return cls(*np.array(parameters).T.copy())

    def transform(self, probabilities: Floats) -> Floats:
        log_odds = _compute_log_odds(probabilities[..., -len(self.slopes) :])
        return _normalize_scores(special.expit(self.slopes * log_odds + self.intercepts))

    def transform_expression(self, probabilities: Expression) -> Expression:
        log_odds = _compute_log_odds(probabilities[-len(self.slopes) :])
        return _normalize_expression((log_odds * self.slopes + self.intercepts).sigmoid())

    def get_arrays(self) -> dict[str, Floats]:
        return {"slopes": self.slopes, "intercepts": self.intercepts}

    @classmethod
    def from_state(cls, state: State, n_classes: int) -> Self:
        count = len(_get_calibrated_codes(n_classes))
        return cls(
            _read_bounded_array(state, "slopes", 0, _MAX_SLOPE, count),
            _read_bounded_array(state, "intercepts", -_MAX_SLOPE, _MAX_SLOPE, count),
        )


@attrs.frozen(eq=False)
class IsotonicCalibrator:
    """Centered isotonic regression, one versus rest: linear between the centers of its steps.

    Unlike the step function, it keeps the ranking of the rows between the first and last knot.
    """

    method: ClassVar[Method] = "isotonic"
    tables: tuple[Floats, ...]
    """For each calibrated class, shape (2, n_knots): the knots, and the values at them."""

    @classmethod
    def fit(cls, probabilities: Floats, y: AnyArray, sample_weight: Floats) -> Self:
        codes = _get_calibrated_codes(probabilities.shape[1])
        return cls(
            tuple(_fit_isotonic(probabilities[:, code], y == code, sample_weight) for code in codes)
        )

    def transform(self, probabilities: Floats) -> Floats:
        scores = [
            np.interp(probabilities[..., code], knots, values)
            for code, (knots, values) in enumerate(self.tables, -len(self.tables))
        ]
        return _normalize_scores(np.stack(scores, axis=-1))

    def transform_expression(self, probabilities: Expression) -> Expression:
        calibrated = probabilities[-len(self.tables) :]
        return _normalize_expression(
            concatenate(map(_interpolate, calibrated, self.tables, strict=True))
        )

    def get_arrays(self) -> dict[str, Floats]:
        return {f"table_{index}": table for index, table in enumerate(self.tables)}

    @classmethod
    def from_state(cls, state: State, n_classes: int) -> Self:
        tables = tuple(
            _read_bounded_array(state, f"table_{index}", 0, 1, 2, None)
            for index in range(len(_get_calibrated_codes(n_classes)))
        )
        state.require(
            all(
                table.size and table[1].min() > 0 and (np.diff(table) >= 0).all()
                for table in tables
            ),
            "each table must be non-empty and non-decreasing, with positive values",
        )
        return cls(tables)


type Calibrator = (
    IdentityCalibrator | TemperatureCalibrator | SigmoidCalibrator | IsotonicCalibrator
)

CALIBRATORS: Mapping[str, type[Calibrator]] = {
    calibrator.method: calibrator
    for calibrator in (
        IdentityCalibrator,
        TemperatureCalibrator,
        SigmoidCalibrator,
        IsotonicCalibrator,
    )
}
"""By method, from the fewest parameters to the most."""


def _get_calibrated_codes(n_classes: int) -> range:
    """Return the classes that get a map. Of two, class 0 has the complement of class 1."""
    return range(1 if n_classes == 2 else 0, n_classes)


def _normalize_scores(scores: Floats) -> Floats:
    if scores.shape[-1] == 1:
        return np.concatenate([1 - scores, scores], axis=-1)
    # C order, so that the sum rounds in the same way for one row as for many.
    scores = np.ascontiguousarray(scores) + np.finfo(np.float64).tiny
    probabilities: Floats = scores / scores.sum(axis=-1, keepdims=True)
    return probabilities


def _normalize_expression(scores: Expression) -> Expression:
    if scores.width == 1:
        return concatenate([1 - scores, scores])
    scores += np.finfo(np.float64).tiny
    return scores / scores.sum()


def _interpolate(probability: Expression, table: Floats) -> Expression:
    """Return the symbolic `np.interp`. A repeated knot gives a segment that is never selected."""
    knots, values = table
    slopes = np.diff(values) / np.where(np.diff(knots) > 0, np.diff(knots), np.inf)
    segments = np.column_stack([knots, values, [*slopes, 0]])
    segments = np.vstack([[0, values[0], 0], segments])
    knot, value, slope = count_edges(probability, knots).lookup(segments)
    return value + slope * (probability - knot)


def _compute_log_odds[Values: (Floats, Expression)](probabilities: Values) -> Values:
    odds = (probabilities + PROBABILITY_OFFSET) / (1 - probabilities + PROBABILITY_OFFSET)
    log_odds: Values = np.log(odds)
    return log_odds


def _smooth_targets(is_positive: AnyArray, sample_weight: Floats) -> Floats:
    """Return Platt's targets, which keep every calibrated probability inside (0, 1)."""
    positives, negatives = sample_weight[is_positive].sum(), sample_weight[~is_positive].sum()
    return np.where(is_positive, (positives + 1) / (positives + 2), 1 / (negatives + 2))


def _fit_sigmoid(log_odds: Floats, is_positive: AnyArray, sample_weight: Floats) -> Floats:
    """Return the slope, which is at least 0, and the intercept."""
    targets = _smooth_targets(is_positive, sample_weight)

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        scores = parameters[0] * log_odds + parameters[1]
        losses = np.logaddexp(0, scores) - targets * scores
        gradients = sample_weight * (special.expit(scores) - targets)
        gradient = np.array([(gradients * log_odds).sum(), gradients.sum()])
        return float((sample_weight * losses).sum()), gradient

    start = np.array([0.0, special.logit(np.average(targets, weights=sample_weight))])
    bounds = [(0, _MAX_SLOPE), (-_MAX_SLOPE, _MAX_SLOPE)]
    return optimize.minimize(compute_loss, start, jac=True, bounds=bounds, tol=1e-12).x


def _fit_isotonic(probabilities: Floats, is_positive: AnyArray, sample_weight: Floats) -> Floats:
    distinct_values, codes = np.unique(probabilities, return_inverse=True)
    weight_sums = np.bincount(codes, sample_weight)
    target_sums = np.bincount(codes, sample_weight * _smooth_targets(is_positive, sample_weight))
    # Rounded, so that equal means with different rounding errors form one step.
    means = np.round(target_sums / weight_sums, 12)
    result = optimize.isotonic_regression(means, weights=weight_sums)
    values, starts = np.unique(np.round(result.x, 12), return_index=True)
    centers = np.add.reduceat(weight_sums * distinct_values, starts) / np.add.reduceat(
        weight_sums, starts
    )
    return np.stack([np.maximum.accumulate(centers.clip(0, 1)), values])


def _read_bounded_array(
    state: State, name: str, minimum: float, maximum: float, *shape: int | None
) -> Floats:
    array = state.array(name, np.float64, *shape)
    state.require(
        ((array >= minimum) & (array <= maximum)).all(),
        f"{name!r} must be from {minimum:g} to {maximum:g}",
    )
    return array
