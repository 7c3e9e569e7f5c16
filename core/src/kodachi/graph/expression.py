"""A symbolic float64 matrix, with NumPy's operators and broadcasting."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import attrs
import numpy as np
from numpy.typing import ArrayLike

from kodachi.arrays import AnyArray
from kodachi.errors import ExportError, format_names

type Operator = Literal[
    "input",
    "constant",
    "concatenate",
    "select",
    "where",
    "round_to_float32",
    "max",
    "argmax",
    "matmul",
    "lookup",
    "trees",
    "inexact",
    "ufunc",
]
"""The primitives that a writer implements. docs/export.md defines each."""

type Operand = Expression | ArrayLike

_UFUNCS = (
    *(np.add, np.subtract, np.multiply, np.divide),
    *(np.exp, np.log, np.sqrt, np.sin, np.cos, np.floor),
    *(np.isnan, np.equal, np.less, np.less_equal),
)
_MIRRORED_UFUNCS: dict[np.ufunc, np.ufunc] = {np.greater: np.less, np.greater_equal: np.less_equal}


@attrs.frozen(eq=False, slots=False, repr=False)
class Expression:
    """A node of the graph: a float64 matrix of shape (n_rows, `width`), with NaN for missing.

    It supports `+ - * / @`, `//` and `%` by an integer, `< <= > >=`, and NumPy's `exp`, `log`,
    `sqrt`, `sin`, `cos`, `floor` and `isnan`. A condition is 0 or 1. A scalar, a vector
    and an expression of width 1 broadcast. Indexing selects columns, and iteration yields them.

    Args:
        operator: The primitive that computes the node.
        width: The number of columns.
        operands: The nodes that it reads.
        data: The operator's constant argument, such as a weight matrix.

    Examples:
        >>> from kodachi.graph import evaluate_expression, make_inputs
        >>> x, y = make_inputs(2)
        >>> evaluate_expression(np.sqrt(x) + y.fill_missing(1), np.array([[9.0, np.nan]]))
        array([[4.]])
    """

    operator: Operator
    width: int
    operands: tuple[Expression, ...] = ()
    data: Any = None

    def lookup(self, table: ArrayLike) -> Expression:
        """Return the row of `table` at each code in this column.

        Args:
            table: One row or value per code from 0. A missing code selects the last.
        """
        rows = np.asarray(table, np.float64)
        rows = rows.reshape(len(rows), -1)
        _require_width(self, 1, "lookup")
        return Expression("lookup", rows.shape[1], (self,), rows)

    def equals(self, other: Operand) -> Expression:
        """Return 1 where the values are equal, and 0 elsewhere. `==` compares nodes by identity.

        Args:
            other: The values to compare with.
        """
        return _apply_ufunc(np.equal, self, other)

    def fill_missing(self, value: Operand) -> Expression:
        """Return the values with each NaN replaced.

        Args:
            value: The replacement.
        """
        return where(np.isnan(self), value, self)

    def clip(self, minimum: float = -math.inf, maximum: float = math.inf) -> Expression:
        """Return the values limited to a range. NaN is unchanged.

        Args:
            minimum: The lower bound.
            maximum: The upper bound.
        """
        result = self if minimum == -math.inf else where(self < minimum, minimum, self)
        return result if maximum == math.inf else where(self > maximum, maximum, result)

    def round_to_float32(self) -> Expression:
        """Return the nearest float32 of each value, as a float64."""
        return Expression("round_to_float32", self.width, (self,))

    def mark_inexact(self, component: str) -> Expression:
        """Return the same values, marked as equal to those of `predict` only to float32 precision.

        Args:
            component: The name to report if a format refuses inexact values, as SQL does.
        """
        return Expression("inexact", self.width, (self,), component)

    def sum(self) -> Expression:
        """Return the sum of each row."""
        return self @ np.ones(self.width)

    def max(self) -> Expression:
        """Return the maximum of each row."""
        return Expression("max", 1, (self,))

    def argmax(self) -> Expression:
        """Return the index of the first maximum of each row."""
        return Expression("argmax", 1, (self,))

    def sigmoid(self) -> Expression:
        """Return the logistic function of each value."""
        result: Expression = 1 / (1 + np.exp(-self))
        return result

    def softmax(self) -> Expression:
        """Return the softmax of each row."""
        exponentials: Expression = np.exp(self - self.max())
        return exponentials / exponentials.sum()

    def __getitem__(self, key: int | slice | Sequence[int] | AnyArray) -> Expression:
        if isinstance(key, slice):
            return concatenate(self._columns[key])
        return concatenate(self._columns[index] for index in np.atleast_1d(key))

    def __iter__(self) -> Iterator[Expression]:
        return iter(self._columns)

    def __bool__(self) -> bool:
        raise TypeError("An Expression has no truth value. Branch with `kodachi.graph.where`.")

    def __repr__(self) -> str:
        return f"<Expression: {self.operator} of width {self.width}>"

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any
    ) -> Expression:
        if ufunc in _MIRRORED_UFUNCS:
            ufunc, operands = _MIRRORED_UFUNCS[ufunc], operands[::-1]
        if ufunc not in _UFUNCS or method != "__call__" or options:
            raise ExportError(
                f"An Expression does not support this call of np.{ufunc.__name__}. It supports "
                f"{format_names([item.__name__ for item in _UFUNCS])}, without keywords."
            )
        return _apply_ufunc(ufunc, *operands)

    def __add__(self, other: Operand) -> Expression:
        return _apply_ufunc(np.add, self, other)

    def __radd__(self, other: Operand) -> Expression:
        return _apply_ufunc(np.add, other, self)

    def __sub__(self, other: Operand) -> Expression:
        return _apply_ufunc(np.subtract, self, other)

    def __rsub__(self, other: Operand) -> Expression:
        return _apply_ufunc(np.subtract, other, self)

    def __mul__(self, other: Operand) -> Expression:
        return _apply_ufunc(np.multiply, self, other)

    def __rmul__(self, other: Operand) -> Expression:
        return _apply_ufunc(np.multiply, other, self)

    def __truediv__(self, other: Operand) -> Expression:
        return _apply_ufunc(np.divide, self, other)

    def __rtruediv__(self, other: Operand) -> Expression:
        return _apply_ufunc(np.divide, other, self)

    def __floordiv__(self, divisor: int) -> Expression:
        # The inner floor keeps the quotient of a value just below a multiple from rounding up.
        return _apply_ufunc(np.floor, np.floor(self) / divisor)

    def __mod__(self, divisor: int) -> Expression:
        return self - self // divisor * divisor

    def __neg__(self) -> Expression:
        return 0 - self

    def __lt__(self, other: Operand) -> Expression:
        return _apply_ufunc(np.less, self, other)

    def __le__(self, other: Operand) -> Expression:
        return _apply_ufunc(np.less_equal, self, other)

    def __gt__(self, other: Operand) -> Expression:
        return _apply_ufunc(np.less, other, self)

    def __ge__(self, other: Operand) -> Expression:
        return _apply_ufunc(np.less_equal, other, self)

    def __matmul__(self, weights: ArrayLike) -> Expression:
        matrix = np.asarray(weights, np.float64)
        matrix = matrix[:, np.newaxis] if matrix.ndim == 1 else matrix
        _require_width(self, len(matrix), "@")
        if not self.width:
            return make_constant(np.zeros(matrix.shape[1]))
        return Expression("matmul", matrix.shape[1], (self,), matrix)

    @functools.cached_property
    def _columns(self) -> tuple[Expression, ...]:
        """Selection bypasses concatenation, so that a column that is never selected is dropped."""
        if self.operator == "concatenate":
            return tuple(column for operand in self.operands for column in operand)
        if self.width == 1:
            return (self,)
        return tuple(Expression("select", 1, (self,), index) for index in range(self.width))


def make_inputs(count: int) -> Expression:
    """Return the matrix of a graph's encoded input columns.

    Args:
        count: The number of columns.

    Examples:
        >>> from kodachi.graph import make_inputs
        >>> make_inputs(3)[1]
        <Expression: input of width 1>
    """
    return concatenate(Expression("input", 1, data=index) for index in range(count))


def make_constant(values: ArrayLike) -> Expression:
    """Return an expression with the same values in every row.

    Args:
        values: A scalar, or one value per column.

    Examples:
        >>> from kodachi.graph import make_constant
        >>> make_constant([0.25, 0.75]).width
        2
    """
    row = np.asarray(values, np.float64).ravel()
    return Expression("constant", len(row), data=row)


def concatenate(expressions: Iterable[Expression]) -> Expression:
    """Return the columns of several expressions side by side.

    Args:
        expressions: The expressions, in order.

    Examples:
        >>> from kodachi.graph import concatenate, make_inputs
        >>> x = make_inputs(2)
        >>> concatenate([x, x.sum()]).width
        3
    """
    operands = tuple(expression for expression in expressions if expression.width)
    if len(operands) == 1:
        return operands[0]
    return Expression("concatenate", sum(operand.width for operand in operands), operands)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Expression:
    """Return one of two values for each element, like `np.where`.

    Args:
        condition: 1 or 0.
        if_true: The values where `condition` is 1.
        if_false: The values where `condition` is 0.

    Examples:
        >>> from kodachi.graph import evaluate_expression, make_inputs, where
        >>> x = make_inputs(1)
        >>> evaluate_expression(where(x > 0, x, 0), np.array([[-2.0], [3.0]])).ravel()
        array([0., 3.])
    """
    return _broadcast_operands("where", (condition, if_true, if_false))


def _apply_ufunc(function: np.ufunc, *operands: Operand) -> Expression:
    return _broadcast_operands("ufunc", operands, function)


def _broadcast_operands(
    operator: Operator, operands: Iterable[Operand], data: object = None
) -> Expression:
    nodes = tuple(
        item if isinstance(item, Expression) else make_constant(item) for item in operands
    )
    (width,) = np.broadcast_shapes(*(node.width for node in nodes))
    return Expression(operator, width, nodes, data)


def _require_width(expression: Expression, width: int, operation: str) -> None:
    if expression.width != width:
        raise ExportError(f"This `{operation}` needs width {width}; got {expression.width}.")
