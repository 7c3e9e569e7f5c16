"""Fitted linear and logistic regression models."""

import abc
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Floats
from kodachi.data import Column, Features, Schema, Target
from kodachi.errors import SettingError
from kodachi.graph import Expression
from kodachi.protocols import Contributions, State
from kodachi.runtime import Context
from kodachi.text import escape_control_characters, format_cell, format_table
from kodachi_logistic.coefficients import LinearCoefficients
from kodachi_logistic.hessian import MAX_FULL_HESSIAN_COEFFICIENTS
from kodachi_logistic.inference import STD_ERRORS_KEY, Inference, add_wald_tests

_MAX_PRINTED_TERMS = 40
_PRINTED_COLUMNS: tuple[str, ...] = ("class", "term", "estimate", "std_error", "p")


@attrs.frozen(eq=False, repr=False)
class LinearPredictor(abc.ABC):
    """The base class of `LogisticFit`, `LinearFit` and `GLMFit`."""

    kind: ClassVar[str]
    version: ClassVar[int] = 1

    target: Target
    scaled_coefficients: LinearCoefficients
    inference: Inference | None
    n_iterations: int
    converged: bool

    @property
    def coefficients(self) -> pl.DataFrame:
        """The result of `summary()`, with 95% confidence intervals."""
        return self.summary()

    def summary(self, level: float = 0.95) -> pl.DataFrame:
        """Return each term's estimate in original units and, if unregularized, its Wald test.

        Args:
            level: The confidence level of the intervals.

        Raises:
            SettingError: If `level` is not strictly between 0 and 1.
        """
        if not 0 < level < 1:
            raise SettingError(f"level must be between 0 and 1, such as 0.95; got {level!r}.")
        return self._build_summary(level, self.inference.std_errors if self.inference else None)

    @property
    def deviance(self) -> float:
        """Twice the summed log loss, the residual sum of squares, or a GLM family's deviance."""
        return self._require_inference().deviance

    @property
    def null_deviance(self) -> float:
        """The deviance of the intercept-only model."""
        return self._require_inference().null_deviance

    @property
    def aic(self) -> float:
        """The Akaike information criterion."""
        return self._require_inference().aic

    def __repr__(self) -> str:
        n_columns = len(self.scaled_coefficients.scaling.columns)
        return f"<{type(self).__name__} of {self.target.name!r} on {n_columns:,} columns>"

    def __str__(self) -> str:
        table = self.coefficients
        names = [name for name in _PRINTED_COLUMNS if name in table.columns]
        lines = [
            escape_control_characters(self._format_title()),
            format_table(table.select(names).head(_MAX_PRINTED_TERMS)),
        ]
        if table.height > _MAX_PRINTED_TERMS:
            lines.append(f"and {table.height - _MAX_PRINTED_TERMS:,} more in `coefficients`")
        if self.inference:
            lines.append(f"deviance {format_cell(self.deviance)}, AIC {format_cell(self.aic)}")
        return "\n".join(lines)

    def _format_title(self) -> str:
        title = f"{self.kind.capitalize()} regression of {self.target.name}"
        if len(self.target.classes) == 2:
            title += f", in log odds of {self.target.classes[self.target.positive != 0]!s}"
        return title

    def _require_inference(self) -> Inference:
        if self.inference is None:
            raise SettingError(
                "Deviance and AIC require a converged fit with l1=0 and l2=0, "
                f"and at most {MAX_FULL_HESSIAN_COEFFICIENTS:,} coefficients."
            )
        return self.inference

    @abc.abstractmethod
    def _build_summary(self, level: float, std_errors: Floats | None) -> pl.DataFrame: ...

    def _build_state(self, **extra_arrays: AnyArray) -> State:
        inference_arrays = self.inference.to_arrays() if self.inference else {}
        arrays = self.scaled_coefficients.to_arrays() | inference_arrays | extra_arrays
        data = {"n_iterations": self.n_iterations, "converged": self.converged}
        return State(self.kind, self.version, data, arrays)

    @classmethod
    def _restore(cls, state: State, schema: Schema, n_outputs: int, *extra_fields: Any) -> Self:
        coefficients = LinearCoefficients.from_state(state, schema.columns, n_outputs)
        has_inference = STD_ERRORS_KEY in state.arrays
        inference = Inference.from_state(state, coefficients) if has_inference else None
        n_iterations, converged = state.value("n_iterations", int), state.value("converged", bool)
        return cls(schema.target, coefficients, inference, n_iterations, converged, *extra_fields)


@attrs.frozen(eq=False, repr=False)
class LogisticFit(LinearPredictor):
    """A fitted `Logistic`.

    A binary model has one raw score, the log odds of the second class. A multinomial model has one
    softmax score per class.

    Args:
        target: The target column and its classes.
        scaled_coefficients: The coefficients of the standardized columns. `coefficients` has them
            in original units.
        inference: The standard errors, deviance and AIC, or None if they were not computed.
        n_iterations: The number of solver iterations.
        converged: Whether the solver reached `tol`.

    Examples:
        >>> frame = penguins.select("sex", "body_mass_g")
        >>> predictor = kd.fit(kd.model("logistic", l2=0), frame, target="sex").predictor
        >>> predictor.coefficients["term"].to_list()
        ['intercept', 'body_mass_g']
        >>> predictor.deviance < predictor.null_deviance
        True
    """

    kind: ClassVar[str] = "logistic"

    def predict(self, features: Features, context: Context) -> Floats:
        return self.scaled_coefficients.predict(features, context, len(self.target.classes))

    def predict_row(self, values: Floats) -> Floats:
        return self.scaled_coefficients.predict_row(values, len(self.target.classes))

    def contributions(self, features: Features, context: Context) -> Contributions:
        values, base_scores = self.scaled_coefficients.compute_contributions(features, context)
        scale = "log odds" if len(self.target.classes) == 2 else "softmax score"
        return Contributions(values, base_scores, scale)

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        scores = self.scaled_coefficients.lower_scores(inputs)
        return (scores * [-1, 1]).sigmoid() if scores.width == 1 else scores.softmax()

    def to_state(self) -> State:
        return self._build_state()

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        n_classes = len(schema.target.classes)
        state.require(n_classes >= 2, "its target has fewer than 2 classes")
        return cls._restore(state, schema, 1 if n_classes == 2 else n_classes)

    def _build_summary(self, level: float, std_errors: Floats | None) -> pl.DataFrame:
        table, classes = self.scaled_coefficients.to_frame(std_errors), self.target.classes
        if len(classes) > 2:
            labels = np.repeat([str(label) for label in classes], table.height // len(classes))
            table = table.insert_column(0, pl.Series("class", labels))
        elif self.target.positive == 0:
            table = table.with_columns(estimate=0 - pl.col("estimate"))
        if std_errors is None:
            return table
        return add_wald_tests(table, level, None).with_columns(
            odds_ratio=pl.col("estimate").exp(),
            odds_low=pl.col("low").exp(),
            odds_high=pl.col("high").exp(),
        )


@attrs.frozen(eq=False, repr=False)
class LinearFit(LinearPredictor):
    """A fitted `Linear`.

    Args:
        target: The target column.
        scaled_coefficients: The coefficients that map standardized columns to the standardized
            target. `coefficients` has them in original units.
        inference: The standard errors, deviance and AIC, or None if they were not computed.
        n_iterations: The number of solver iterations.
        converged: Whether the solver reached `tol`.
        target_mean: The training mean of the target.
        target_scale: The training standard deviation of the target, or 1 if it is constant.

    Examples:
        >>> frame = pl.DataFrame({"x": [0, 1, 2], "y": [1.5, 3.5, 5.5]})
        >>> predictor = kd.fit(kd.model("linear", l2=0), frame, target="y").predictor
        >>> predictor.coefficients["estimate"].round(6).to_list()
        [1.5, 2.0]
    """

    kind: ClassVar[str] = "linear"

    target_mean: float
    target_scale: float

    def predict(self, features: Features, context: Context) -> Floats:
        return self._to_target_units(self.scaled_coefficients.predict(features, context))

    def predict_row(self, values: Floats) -> Floats:
        return self._to_target_units(self.scaled_coefficients.predict_row(values))

    def contributions(self, features: Features, context: Context) -> Contributions:
        values, base_scores = self.scaled_coefficients.compute_contributions(features, context)
        values *= self.target_scale
        return Contributions(values, self._to_target_units(base_scores), "value")

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        return self.scaled_coefficients.lower_scores(inputs) * self.target_scale + self.target_mean

    def to_state(self) -> State:
        return self._build_state(target=np.array([self.target_mean, self.target_scale]))

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        state.require(schema.target.task == "regression", "its target is not a regression target")
        mean, scale = state.array("target", np.float64, 2).tolist()
        state.require(math.isfinite(mean), "the target mean is not finite")
        state.require(0 < scale < math.inf, "the target scale is not positive and finite")
        return cls._restore(state, schema, 1, mean, scale)

    def _to_target_units(self, scores: Floats) -> Floats:
        """Undo the standardization of the target, in place."""
        scores *= self.target_scale
        scores += self.target_mean
        return scores

    def _build_summary(self, level: float, std_errors: Floats | None) -> pl.DataFrame:
        table = self.scaled_coefficients.to_frame(std_errors, self.target_scale, self.target_mean)
        if std_errors is None:
            return table
        return add_wald_tests(table, level, self._require_inference().residual_df)
