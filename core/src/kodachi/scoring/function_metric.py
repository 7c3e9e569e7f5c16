"""The `@metric` decorator, which wraps a function as a `Metric`."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any, ClassVar, get_args

import attrs
import numpy as np

from kodachi.arrays import as_read_only
from kodachi.compiling import ParameterizedFunction
from kodachi.errors import SettingError, UndefinedScoreError, format_names
from kodachi.protocols import Better, Needs, Outcomes

_OPTIONAL_ARGUMENTS = ("weights", "positive")


@attrs.frozen(repr=False)
class FunctionMetric(ParameterizedFunction):
    """A metric created by `@metric`. Call it to set parameters: `cost(miss=20)`.

    Args:
        function: The decorated function.
        changes: The parameter values that override the function's defaults.
        needs: The prediction type: "labels", "probabilities" or "values".
        better: Whether a "higher" or a "lower" score is better.
        inputs: The optional arguments that the function accepts, among `weights` and `positive`.

    Examples:
        >>> @kd.metric("values", better="lower")
        ... def max_error(truth, predicted, scale=1.0):
        ...     return scale * abs(truth - predicted).max()
        >>> kd.score(max_error(scale=2.0), [1, 2], [1, 5])
        6.0
    """

    stored_name: ClassVar[str] = "kodachi.FunctionMetric"
    needs: Needs
    better: Better
    inputs: tuple[str, ...]

    def score(self, outcomes: Outcomes) -> float:
        arguments: dict[str, Any] = {}
        if "weights" in self.inputs:
            weights = outcomes.weights
            arguments["weights"] = np.ones(len(outcomes.truth)) if weights is None else weights
        elif outcomes.weights is not None:
            raise SettingError(
                f"The metric {self.name} does not accept sample weights. "
                "Add a `weights` argument to its function."
            )
        if "positive" in self.inputs:
            if outcomes.positive is None:
                raise UndefinedScoreError("there is no positive class; set `positive`")
            arguments["positive"] = outcomes.positive
        truth, predicted = as_read_only(outcomes.truth), as_read_only(outcomes.predicted)
        result: float = self.function(truth, predicted, **(dict(self.changes) | arguments))
        return result


def metric(
    needs: Needs, *, better: Better | None = None
) -> Callable[[Callable[..., float]], FunctionMetric]:
    """Return a decorator that turns `function(truth, predicted)` into a `Metric`.

    The function receives the arrays of an `Outcomes`. It may also accept `weights`, and `positive`,
    the code of the positive class. Any other argument needs a default and becomes a parameter of
    the metric.

    Args:
        needs: The prediction type: "labels", "probabilities" or "values".
        better: Whether a "higher" or a "lower" score is better. Required.

    Examples:
        >>> @kd.metric("values", better="lower")
        ... def max_error(truth, predicted):
        ...     return abs(truth - predicted).max()
        >>> kd.score(max_error, [1, 2], [1, 5])
        3.0
    """
    for name, value, alias in (("needs", needs, Needs), ("better", better, Better)):
        if value not in (choices := get_args(alias.__value__)):
            raise SettingError(
                f"`{name}` must be one of {format_names(choices)}; got {value!r}. "
                "For example: @metric('values', better='lower')."
            )

    def decorate(function: Callable[..., float]) -> FunctionMetric:
        assert better is not None
        signature = inspect.signature(function, annotation_format=Format.STRING)
        inputs = tuple(name for name in _OPTIONAL_ARGUMENTS if name in signature.parameters)
        try:
            signature.bind(None, None, **dict.fromkeys(inputs))
        except TypeError:
            raise SettingError(
                f"The metric {function.__name__} must take the truth and the prediction, then "
                "`weights` and `positive` if it needs them. Any other argument needs a default."
            ) from None
        return FunctionMetric(function, needs, better, inputs)

    return decorate
