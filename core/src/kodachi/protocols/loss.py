"""The Loss protocol, its link functions, and the `@loss` decorator."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.compiling import ParameterizedFunction, compile_function
from kodachi.data import Task
from kodachi.errors import SettingError, format_names, format_unknown_name
from kodachi.settings import real

type Link = Literal["identity", "log", "logit", "softmax"]
"""The link function. A fitted model stores this name, so it predicts without the loss.

| link | task | raw scores per row | prediction |
|---|---|---|---|
| identity | regression | one | the score |
| log | regression | one | exp(score) |
| logit | two classes | one | 1 / (1 + exp(-score)) for class 1 |
| softmax | any number of classes | one per class | proportional to exp(score) |
"""

LINKS: dict[Task, tuple[Link, ...]] = {
    "regression": ("identity", "log"),
    "classification": ("logit", "softmax"),
}


class LossTile(NamedTuple):
    """A block of rows for a loss to evaluate. It reads `y` and `scores`, and writes the rest.

    Args:
        y: The target value or class code of each row.
        scores: The raw scores, of shape (n_outputs, n_rows).
        value: The loss of each row.
        gradient: The first derivative with respect to each score, shaped like `scores`.
        hessian: The second derivative, or a positive upper bound on it, shaped like `scores`.

    Examples:
        >>> from kodachi.protocols import LossTile
        >>> scores = np.zeros((1, 4))
        >>> tile = LossTile(np.ones(4), scores, np.empty(4), scores.copy(), scores.copy())
    """

    y: Floats
    scores: Floats
    value: Floats
    gradient: Floats
    hessian: Floats


type Evaluator = Callable[[Floats, LossTile, int], None]


@runtime_checkable
class Loss(Protocol):
    """The per-row objective that boosting minimizes. The booster applies the sample weights.

    Examples:
        >>> isinstance(kd.registry().losses.make("squared"), kd.Loss)
        True
    """

    @property
    def link(self) -> Link:
        """The name of the link function."""
        ...

    @property
    def leaf_quantile(self) -> float | None:
        """The quantile of the residuals that minimizes the loss, or None for Newton steps.

        A loss with zero second derivative sets this, and reports a Hessian of 1.
        """
        ...

    def parameters_for(self, y: Floats, mass: Floats) -> Floats:
        """Return the `parameters` array that is passed to the evaluator.

        Args:
            y: The training targets.
            mass: The sample weights.

        Raises:
            DataError: If the loss does not support `y`.
        """
        ...

    def evaluator(self) -> Evaluator:
        """Return a compilable function `(parameters, tile, n_rows)`.

        It writes the outputs for the first `n_rows` rows of the `LossTile`.
        """
        ...


def evaluate_loss(loss: Loss, parameters: Floats, y: Floats, scores: Floats) -> LossTile:
    """Compile a loss and evaluate it on every row.

    Args:
        loss: The loss.
        parameters: The result of `loss.parameters_for`.
        y: The target value or class code of each row.
        scores: The raw scores, of shape (n_outputs, n_rows).

    Returns:
        A tile with the value, gradient and Hessian of each row.

    Examples:
        >>> from kodachi.protocols import evaluate_loss
        >>> squared = kd.loss("regression")(lambda y, score: ((score - y) ** 2 / 2, score - y, 1.0))
        >>> evaluate_loss(squared, squared.parameters, np.ones(2), np.zeros((1, 2))).gradient
        array([[-1., -1.]])
    """
    y, scores = (np.require(array, np.float64, ("C", "W")) for array in (y, scores))
    tile = LossTile(y, scores, np.empty_like(y), np.empty_like(scores), np.empty_like(scores))
    compile_function(loss.evaluator())(parameters, tile, len(y))
    return tile


@attrs.frozen(repr=False)
class FunctionLoss(ParameterizedFunction):
    """The `Loss` that `@loss` creates from a function.

    Args:
        function: The per-row function.
        link: The name of the link function.
        leaf_quantile: See `Loss.leaf_quantile`.
        changes: The `(name, value)` pairs that differ from the function's defaults.

    Examples:
        >>> kd.loss("regression", link="log")(lambda y, score: (0.0, 0.0, 1.0)).link
        'log'
    """

    stored_name: ClassVar[str] = "kodachi.FunctionLoss"
    link: Link
    leaf_quantile: float | None = attrs.field(
        default=None, validator=real(above=0, below=1, or_none=True)
    )

    def parameters_for(self, y: Floats, mass: Floats) -> Floats:
        return self.parameters

    def evaluator(self) -> Evaluator:
        row_loss = self.bind_parameters()

        def evaluate_single_output(parameters: Floats, tile: LossTile, n_rows: int) -> None:
            for row in range(n_rows):
                value, gradient, hessian = row_loss(parameters, tile.y[row], tile.scores[0, row])
                tile.value[row] = value
                tile.gradient[0, row] = gradient
                tile.hessian[0, row] = hessian

        def evaluate_multi_output(parameters: Floats, tile: LossTile, n_rows: int) -> None:
            for row in range(n_rows):
                label, scores = int(tile.y[row]), tile.scores[:, row]
                gradient, hessian = tile.gradient[:, row], tile.hessian[:, row]
                tile.value[row] = row_loss(parameters, label, scores, gradient, hessian)

        return evaluate_multi_output if self.link == "softmax" else evaluate_single_output


def loss(
    task: Task, *, link: Link | None = None, leaf_quantile: float | None = None
) -> Callable[[Callable[..., Any]], FunctionLoss]:
    """Return a decorator that creates a `Loss` from a per-row function.

    The function takes `(y, score)` and returns the value, gradient and Hessian. For binary
    classification, `y` is 0 or 1. With `link="softmax"` it takes `(label, scores, gradient,
    hessian)`, writes the last two arrays and returns the value. Further arguments with defaults
    are hyperparameters.

    Args:
        task: "regression" or "classification".
        link: The link function. Defaults to "identity" for regression and "logit" for
            classification.
        leaf_quantile: For a loss with zero second derivative, the quantile of the residuals that
            minimizes it.

    Examples:
        >>> import math
        >>> @kd.loss("regression")
        ... def log_cosh(y, score, width=1.0):
        ...     error = (score - y) / width
        ...     return width**2 * math.log(math.cosh(error)), width * math.tanh(error), 1.0
        >>> log_cosh(width=2.0)
        log_cosh(width=2.0)
    """
    if not isinstance(task, str):
        raise SettingError('@loss requires a task: write @loss("regression").')
    if task not in LINKS:
        raise SettingError(format_unknown_name("task", task, LINKS))
    if link not in (None, *LINKS[task]):
        raise SettingError(
            f"`link` for {task} must be one of {format_names(LINKS[task])}; got {link!r}."
        )
    return lambda function: FunctionLoss(function, link or LINKS[task][0], leaf_quantile)
