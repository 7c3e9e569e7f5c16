"""Traversal of a graph, and the NumPy evaluator that defines the meaning of each primitive."""

from collections.abc import Iterable

import numpy as np

from kodachi.arrays import AnyArray, Floats
from kodachi.graph.expression import Expression
from kodachi.graph.trees import TreeTable


def sort_topologically(outputs: Iterable[Expression]) -> list[Expression]:
    """Return every node that `outputs` depend on, once, with operands before their consumers.

    Args:
        outputs: The roots of the graph.

    Examples:
        >>> from kodachi.graph import make_inputs, sort_topologically
        >>> [node.operator for node in sort_topologically([make_inputs(1) + 1])]
        ['input', 'constant', 'ufunc']
    """
    ordered: dict[Expression, None] = {}
    # Iterative, because a sum over thousands of members exceeds the recursion limit.
    stack = [(output, False) for output in outputs][::-1]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            ordered[node] = None
        elif node not in ordered:
            stack += [(node, True), *((operand, False) for operand in reversed(node.operands))]
    return list(ordered)


def evaluate_expression(expression: Expression, inputs: Floats) -> Floats:
    """Return the values of an expression. This is a reference for tests, and is not optimized.

    Args:
        expression: The output node.
        inputs: The values of `make_inputs`, of shape (n_rows, n_columns).

    Examples:
        >>> from kodachi.graph import evaluate_expression, make_inputs
        >>> evaluate_expression(make_inputs(2) @ [1, 10], np.array([[2.0, 3.0]]))
        array([[32.]])
    """
    values: dict[Expression, Floats] = {}
    with np.errstate(all="ignore"):
        for node in sort_topologically([expression]):
            result = _evaluate_node(node, [values[operand] for operand in node.operands], inputs)
            values[node] = np.broadcast_to(result, (len(inputs), node.width)).astype(np.float64)
    return values[expression]


def _evaluate_node(node: Expression, operands: list[Floats], inputs: Floats) -> AnyArray:  # noqa: C901
    match node.operator:
        case "input":
            return inputs[:, [node.data]]
        case "constant":
            return np.asarray(node.data)
        case "concatenate":
            return np.hstack([inputs[:, :0], *operands])
        case "select":
            return operands[0][:, [node.data]]
        case "ufunc":
            return np.asarray(node.data(*operands))
        case "where":
            return np.where(operands[0], operands[1], operands[2])
        case "round_to_float32":
            return operands[0].astype(np.float32)
        case "inexact":
            return operands[0]
        case "max":
            return np.asarray(operands[0].max(axis=1, keepdims=True))
        case "argmax":
            return operands[0].argmax(axis=1, keepdims=True)
        case "matmul":
            return np.asarray(operands[0] @ node.data)
        case "lookup":
            return np.asarray(node.data[np.nan_to_num(operands[0][:, 0], nan=-1).astype(np.intp)])
        case "trees":
            return _evaluate_trees(node.data, operands, len(inputs))


def _evaluate_trees(table: TreeTable, operands: list[Floats], n_rows: int) -> Floats:
    sums = np.tile(table.base, (n_rows, 1))
    for root, first_output in zip(table.roots, table.first_output, strict=True):
        stack = [(root, np.arange(n_rows))]
        while stack:
            node, rows = stack.pop()
            if table.column[node] < 0:
                sums[rows, first_output : first_output + table.value.shape[1]] += table.value[node]
            elif len(rows):
                values, missing_left = (
                    operands[table.column[node]][rows, 0],
                    table.missing_left[node],
                )
                if node in table.category_sets:
                    is_left = np.isin(values, table.category_sets[node]) != missing_left
                else:
                    is_left = np.where(
                        np.isnan(values), missing_left, values <= table.threshold[node]
                    )
                stack += [(table.left[node], rows[is_left]), (table.left[node] + 1, rows[~is_left])]
    return sums
