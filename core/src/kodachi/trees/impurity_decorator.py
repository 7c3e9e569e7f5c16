"""The `@impurity` decorator, which builds an Impurity from one function."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.compiling import (
    ParameterizedFunction,
    allocate_stack_floats,
    compile_function,
    inline,
    scale_to_fractions,
)
from kodachi.data import Dataset, Task
from kodachi.errors import DataError, SettingError
from kodachi.protocols import Criterion, Totals
from kodachi.trees.criterion_kernels import FASTMATH, gini_functions

_MAX_TARGET_RANGE = 1e140

# Cache of functions with bound parameters: binding takes longer than fitting a small tree.
_bound_functions: dict[Any, Any] = {}


@attrs.frozen(repr=False)
class FunctionImpurity(ParameterizedFunction):
    """An Impurity defined by one function. Call it to set the function's parameters."""

    stored_name: ClassVar[str] = "kodachi.FunctionImpurity"
    task: Task

    @property
    def tasks(self) -> tuple[Task, ...]:
        return (self.task,)

    def criterion(self, data: Dataset) -> Criterion:
        if self.task == "regression":
            _check_target_range(data)
        function = compile_function(self.function, fastmath=FASTMATH, inline=True)
        if function not in _bound_functions:
            _bound_functions[function] = compile_function(
                self.bind_parameters(function), inline=True
            )
        impurity_function, n_classes = _bound_functions[function], data.target.n_outputs
        criterion = (
            _build_regression_criterion(impurity_function)
            if self.task == "regression"
            else _build_classification_criterion(impurity_function, n_classes)
        )
        if self.function in gini_functions:
            gini_functions.add(criterion.impurity)
        return attrs.evolve(criterion, parameters=self.parameters)


def impurity(task: Task) -> Callable[[Callable[..., float]], FunctionImpurity]:
    """Return a decorator that compiles a concave function into an Impurity.

    Further arguments of the function, with numeric defaults, are its parameters.

    Args:
        task: With "classification", the function takes the array of a node's class fractions. With
            "regression", it takes the mean and variance of the node's targets.

    Raises:
        SettingError: If `task` is neither of these.

    Examples:
        >>> @kd.impurity("classification")
        ... def misclassification(fractions):
        ...     return 1.0 - fractions.max()
        >>> misclassification.tasks
        ('classification',)
    """
    if task not in ("classification", "regression"):
        raise SettingError(
            f'Write @impurity("classification") or @impurity("regression"); got {task!r}.'
        )
    return lambda function: FunctionImpurity(function, task)


def declare_gini[FunctionT: Callable[..., float]](function: FunctionT) -> FunctionT:
    """Return `function`, declared to compute 1 − Σ p². Apply it below `@impurity`.

    With more than two classes, split search then updates the impurity in constant time per row,
    instead of calling `function` for each threshold.

    Args:
        function: A function of the class fractions.

    Examples:
        >>> from kodachi.trees import declare_gini
        >>> @kd.impurity("classification")
        ... @declare_gini
        ... def simpson(fractions):
        ...     return 1.0 - (fractions**2).sum()
    """
    gini_functions.add(function)
    return function


def _check_target_range(data: Dataset) -> None:
    target_range = float(data.y.max()) - float(data.y.min())
    if target_range and not 1 / _MAX_TARGET_RANGE < target_range < _MAX_TARGET_RANGE:
        raise DataError(
            f"The target {data.target.name!r} spans {target_range:.3g}, whose square is "
            "outside the float64 range. Rescale it."
        )


@functools.cache
def _build_classification_criterion(impurity_function: Any, n_classes: int) -> Criterion:
    def impurity(parameters: Floats, node: Totals) -> Any:
        fractions = allocate_stack_floats(n_classes)
        # Subtracting weighted sums can round a fraction out of [0, 1], so this clips.
        scale_to_fractions(fractions, node.sums, 1.0 / node.mass, n_classes)
        return impurity_function(parameters, fractions)

    return Criterion(
        width=n_classes,
        add=_add_binary_class if n_classes == 2 else _add_class,
        value=write_class_fractions,
        order=_get_majority_fraction,
        counts_classes=True,
        impurity=inline(impurity),
    )


@inline
def _add_class(sums: Floats, weight: float, target: float, auxiliary: Floats) -> None:
    sums[np.uint32(target)] += weight


@inline
def _add_binary_class(sums: Floats, weight: float, target: float, auxiliary: Floats) -> None:
    """Use constant indices, so that `sums` stays in registers."""
    sums[0] += weight - weight * target
    sums[1] += weight * target


@inline
def write_class_fractions(parameters: Floats, node: Totals, out: Floats) -> None:
    for code in range(len(out)):
        out[code] = node.sums[code] / node.mass


@inline
def _get_majority_fraction(parameters: Floats, category: Totals, node: Totals) -> float:
    """Order categories by the majority class's fraction, which is optimal for two classes."""
    majority = 0
    for code in range(len(node.sums)):
        majority = code if node.sums[code] > node.sums[majority] else majority
    return np.float64(category.sums[majority] / category.mass)


@functools.cache
def _build_regression_criterion(impurity_function: Any) -> Criterion:
    def impurity(parameters: Floats, node: Totals) -> Any:
        scale = 1.0 / node.mass
        shift = node.sums[0] * scale
        variance = node.sums[1] * scale - shift * shift
        return impurity_function(
            parameters, node.centre + shift, 0.0 if variance < 0.0 else variance
        )

    return Criterion(
        width=2,
        add=_add_moments,
        value=_write_mean,
        order=_get_mean,
        impurity=inline(impurity),
        centred=True,
    )


@inline
def _add_moments(sums: Floats, weight: float, target: float, auxiliary: Floats) -> None:
    sums[0] += weight * target
    sums[1] += weight * target * target


@inline
def _write_mean(parameters: Floats, node: Totals, out: Floats) -> None:
    out[0] = node.sums[0] / node.mass


@inline
def _get_mean(parameters: Floats, category: Totals, node: Totals) -> float:
    return np.float64(category.sums[0] / category.mass)
