"""The expression graph in which a fitted component describes itself for export."""

from kodachi.graph.evaluation import evaluate_expression, sort_topologically
from kodachi.graph.expression import (
    Expression,
    Operator,
    concatenate,
    make_constant,
    make_inputs,
    where,
)
from kodachi.graph.trees import TreeTable, count_edges, sum_trees

__all__ = [
    "Expression",
    "Operator",
    "TreeTable",
    "concatenate",
    "count_edges",
    "evaluate_expression",
    "make_constant",
    "make_inputs",
    "sort_topologically",
    "sum_trees",
    "where",
]
