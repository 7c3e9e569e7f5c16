"""The fitted `Conformal`: a regressor, a model of its errors, and the rule for the bounds."""

import math
from collections.abc import Sequence
from typing import ClassVar, cast

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.data import Column, Features, Schema, Target
from kodachi.graph import Expression, concatenate
from kodachi.plugins import dump, restore
from kodachi.protocols import (
    Contributions,
    Explainable,
    Predictor,
    RowPredictor,
    State,
    build_graph,
)
from kodachi.runtime import Context
from kodachi_calibration.interval_rule import MAX_EXPONENT, IntervalRule

DISPERSION_TARGET = Target("dispersion")


@attrs.frozen(eq=False)
class ConformalPredictor:
    """A fitted `Conformal`. Its predictions and explanations are those of `predictor`.

    Args:
        predictor: The fitted regressor.
        dispersion_predictor: Predicts the relative size of a row's error, from its features and,
            as one more column, its prediction.
        rule: The formula from the prediction and the dispersion to the bounds.
        coverage: The fraction of new rows that the intervals should contain.

    Examples:
        >>> fitted = kd.fit("conformal(model='linear')", penguins, target="body_mass_g")
        >>> fitted.predictor.coverage
        0.9
    """

    kind: ClassVar[str] = "conformal"
    version: ClassVar[int] = 1

    predictor: Predictor
    dispersion_predictor: Predictor
    rule: IntervalRule
    coverage: float

    def predict(self, features: Features, context: Context) -> Floats:
        return self.predictor.predict(features, context)

    def predict_interval(self, features: Features, context: Context) -> Floats:
        """Return each row's lower and upper bound, with shape (n_rows, 2).

        Args:
            features: The encoded rows.
            context: The thread pool and cancellation flag.
        """
        predictions = self.predict(features, context)[:, 0]
        inputs = append_predictions(features, predictions)
        dispersions = self.dispersion_predictor.predict(inputs, context)[:, 0]
        return self.rule.compute_bounds(predictions, dispersions)

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        return build_graph(self.predictor, inputs, columns)

    def interval_to_graph(
        self, inputs: Expression, columns: Sequence[Column], prediction: Expression
    ) -> Expression:
        inputs, columns = concatenate([inputs, prediction]), _append_prediction_column(columns)
        dispersion = build_graph(self.dispersion_predictor, inputs, columns)
        return self.rule.bounds_to_graph(prediction, dispersion)

    def to_state(self) -> State:
        return State(
            self.kind,
            self.version,
            data={"coverage": self.coverage},
            arrays={"rule": np.array(self.rule, np.float64)},
            parts=[dump(self.predictor), dump(self.dispersion_predictor)],
        )

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> ConformalPredictor:
        coverage = state.value("coverage", float)
        rule = IntervalRule(*state.array("rule", np.float64, len(IntervalRule._fields)).tolist())
        state.require(0 < coverage < 1, "'coverage' must be between 0 and 1")
        state.require(
            0 <= rule.exponent <= MAX_EXPONENT
            and -math.inf < rule.lower_factor <= 0 <= rule.upper_factor < math.inf
            and rule.minimum <= rule.maximum,
            "'rule' is out of range",
        )
        state.require(len(state.parts) == 2, "it must hold two predictors")
        state.require(not schema.target.classes, "its target must be numeric")
        dispersion_schema = Schema(_append_prediction_column(schema.columns), DISPERSION_TARGET)
        return build_predictor(
            restore(state.parts[0], schema, Predictor),
            restore(state.parts[1], dispersion_schema, Predictor),
            rule,
            coverage,
        )


class _RowConformalPredictor(ConformalPredictor):
    def predict_row(self, values: Floats) -> Floats:
        return cast("RowPredictor", self.predictor).predict_row(values)


class _ExplainableConformalPredictor(ConformalPredictor):
    def contributions(self, features: Features, context: Context) -> Contributions:
        return cast("Explainable", self.predictor).contributions(features, context)


class _ExplainableRowConformalPredictor(_RowConformalPredictor, _ExplainableConformalPredictor):
    pass


def build_predictor(
    predictor: Predictor, dispersion_predictor: Predictor, rule: IntervalRule, coverage: float
) -> ConformalPredictor:
    """Return a conformal predictor with the same optional protocols as `predictor`."""
    predictor_class = {
        (False, False): ConformalPredictor,
        (False, True): _RowConformalPredictor,
        (True, False): _ExplainableConformalPredictor,
        (True, True): _ExplainableRowConformalPredictor,
    }[isinstance(predictor, Explainable), isinstance(predictor, RowPredictor)]
    return predictor_class(predictor, dispersion_predictor, rule, coverage)


def append_predictions(features: Features, predictions: Floats) -> Features:
    """Return the input of the dispersion model."""
    values = [*map(features.get_stored_column, range(features.n_columns)), predictions.copy()]
    columns = _append_prediction_column(features.columns)
    return Features(columns, values, raw_columns=features.raw_columns)


def _append_prediction_column(columns: Sequence[Column]) -> tuple[Column, ...]:
    name, feature_names = "prediction", {column.name for column in columns}
    while name in feature_names:
        name += "_"
    return (*columns, Column(name))
