"""Translates a model's graph to one SELECT statement."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
from sqlglot import exp

from kodachi.arrays import Floats
from kodachi.data import Label
from kodachi.errors import ExportError
from kodachi.graph import Expression, sort_topologically
from kodachi.protocols import ModelGraph
from kodachi_export.sql_dialects import (
    DIALECTS,
    Sql,
    SqlDialect,
    call_function,
    make_case,
    make_cast,
    make_integer,
    make_text,
)
from kodachi_export.sql_inputs import encode_column, refer_to_column
from kodachi_export.sql_query import QueryBuilder, Term
from kodachi_export.sql_trees import add_terms, sum_trees

_MAX_FUNCTION_ARGUMENTS = 100
# PostgreSQL raises an error if EXP, or a later product, underflows or overflows.
_MIN_EXPONENT, _MAX_EXPONENT = -500, 709
_FLOAT32_SPLITTER = 2.0**29 + 1
_ARITHMETIC: dict[np.ufunc, Callable[..., Sql]] = {
    np.add: exp.Add,
    np.subtract: exp.Sub,
    np.multiply: exp.Mul,
}
_COMPARISONS: dict[np.ufunc, Callable[..., Sql]] = {
    np.equal: exp.EQ,
    np.less: exp.LT,
    np.less_equal: exp.LTE,
}


def write_query(
    graph: ModelGraph, dialect_name: str, table: str, schema: str | None, keep: Sequence[str]
) -> str:
    """Return the SELECT of the columns `keep` and those of `kodachi predict`."""
    dialect, classes = DIALECTS[dialect_name](), graph.target.classes
    nodes = {"prediction": graph.prediction}
    if graph.probabilities is not None:
        nodes |= zip(
            (f"probability_{label}" for label in classes), graph.probabilities, strict=True
        )
    if graph.bounds is not None:
        nodes |= zip(("lower", "upper"), graph.bounds, strict=True)
    _check_distinct_names(dialect, [column.name for column in graph.columns])
    _check_distinct_names(dialect, [*keep, *nodes])
    query = QueryBuilder(dialect)
    outputs = {name: Term(refer_to_column(name), depth=1) for name in keep}
    outputs |= zip(nodes, _Translator(query, graph).translate(nodes.values()), strict=True)
    if classes:
        outputs["prediction"] = query.combine(
            partial(_decode_label, dialect, classes), outputs["prediction"]
        )
    source = exp.table_(exp.to_identifier(table, True), exp.to_identifier(schema, True))
    return query.build_statement(source, outputs)


def _check_distinct_names(dialect: SqlDialect, names: Iterable[str]) -> None:
    """Raise `ExportError` if the engine would take two column names for the same."""
    names_by_key: dict[bytes, str] = {}
    for name in names:
        key = name.encode()[: dialect.max_identifier_bytes]
        key = key if dialect.is_case_sensitive else key.lower()
        if key in names_by_key:
            rule = (
                f"truncates names to {dialect.max_identifier_bytes} bytes"
                if dialect.is_case_sensitive
                else "ignores case in names"
            )
            raise ExportError(
                f"The columns {names_by_key[key]!r} and {name!r} would have the same name in "
                f"{dialect.title}, which {rule}. Rename one."
            )
        names_by_key[key] = name


def _decode_label(dialect: SqlDialect, classes: Sequence[Label], code: Sql) -> Sql:
    def make_label(label: Label) -> Sql:
        match label:
            case bool():
                return exp.Boolean(this=label)
            case int():
                return make_integer(label)
            case float():
                return dialect.make_double(label)
            case _:
                return make_text(label)

    branches = [
        exp.If(this=make_integer(index), true=make_label(label))
        for index, label in enumerate(classes)
    ]
    return exp.Case(this=code, ifs=branches)


class _Translator:
    """Gives each node one term per column. Each term is safe to use as an operand."""

    def __init__(self, query: QueryBuilder, graph: ModelGraph) -> None:
        self._query, self._dialect, self._columns = query, query.dialect, graph.columns

    def translate(self, outputs: Iterable[Expression]) -> list[Term]:
        """Return the term of each output, which has one column."""
        outputs = list(outputs)
        nodes = sort_topologically(outputs)
        use_counts = Counter(operand for node in nodes for operand in node.operands)
        use_counts.update(outputs)
        for node in nodes:
            if node.operator == "inexact":
                raise ExportError(
                    f"The component {node.data!r} cannot be exported to SQL. Export to ONNX, or "
                    "use 'boosting', a linear model, or an 'ensemble' of them in its place."
                )
        terms: dict[Expression, list[Term]] = {}
        for node in nodes:
            result = self._translate_node(node, [terms[operand] for operand in node.operands])
            terms[node] = self._store_all(result) if use_counts[node] > 1 else result
        return [terms[output][0] for output in outputs]

    def _translate_node(self, node: Expression, operands: list[list[Term]]) -> list[Term]:  # noqa: C901 - one case per primitive
        match node.operator:
            case "input":
                return [encode_column(self._query, self._columns[node.data])]
            case "constant":
                return [self._make_constant(value) for value in node.data]
            case "concatenate" | "inexact":
                return list(itertools.chain.from_iterable(operands))
            case "select":
                return [operands[0][node.data]]
            case "ufunc":
                return [
                    self._apply_ufunc(node.data, *row) for row in self._broadcast(operands, node)
                ]
            case "where":
                return [
                    self._query.combine(_select, *row) for row in self._broadcast(operands, node)
                ]
            case "round_to_float32":
                return [self._round_to_float32(term) for term in operands[0]]
            case "max":
                return [self._find_maximum(operands[0])]
            case "argmax":
                return [self._find_argmax(self._store_all(operands[0]))]
            case "matmul":
                return self._multiply_matrix(operands[0], node.data)
            case "lookup":
                return self._look_up(operands[0][0], node.data)
            case "trees":
                features = self._store_all(terms[0] for terms in operands)
                return sum_trees(self._query, node.data, features)

    def _store_all(self, terms: Iterable[Term]) -> list[Term]:
        return [self._query.store(term) for term in terms]

    def _make_constant(self, value: float) -> Term:
        return Term(self._dialect.make_double(value))

    def _broadcast(
        self, operands: list[list[Term]], node: Expression
    ) -> Iterable[tuple[Term, ...]]:
        columns = [
            terms if len(terms) == node.width else self._store_all(terms) * node.width
            for terms in operands
        ]
        return zip(*columns, strict=True)

    def _apply_ufunc(self, function: np.ufunc, *terms: Term) -> Term:
        query, make_double = self._query, self._dialect.make_double
        if function in (np.exp, np.log, np.sqrt):  # their guards repeat the operand
            terms = (query.store(terms[0]),)

        def compare(value: Sql, operator: Callable[..., Sql], bound: float) -> Sql:
            return operator(this=value, expression=self._dialect.make_number(bound))

        def build(value: Sql, other: Sql | None = None) -> Sql:
            if function in _ARITHMETIC:
                return exp.Paren(this=_ARITHMETIC[function](this=value, expression=other))
            if function in _COMPARISONS or function is np.isnan:
                test = _COMPARISONS.get(function, exp.Is)(
                    this=value, expression=other or exp.Null()
                )
                indicator = make_case([(test, make_double(1))], make_double(0))
                indicator.meta["test"] = test
                return indicator
            match function:
                case np.divide:
                    assert other is not None
                    divisor = call_function("NULLIF", other, make_integer(0))
                    return exp.Paren(this=exp.Div(this=value, expression=divisor, typed=True))
                case np.exp:
                    limits = [
                        (compare(value, exp.LT, _MIN_EXPONENT), make_double(0)),
                        (compare(value, exp.GT, _MAX_EXPONENT), make_double(math.inf)),
                    ]
                    return make_case(limits, call_function("EXP", value))
                case np.log:
                    return make_case(
                        [
                            (compare(value, exp.GT, 0), call_function("LN", value)),
                            (compare(value, exp.EQ, 0), make_double(-math.inf)),
                        ]
                    )
                case np.sqrt:
                    return make_case([(compare(value, exp.GTE, 0), call_function("SQRT", value))])
                case _:
                    return call_function(function.__name__.upper(), value)

        return query.combine(build, *terms)

    def _round_to_float32(self, term: Term) -> Term:
        """Use Veltkamp's splitting, because SQLite has no float32 type."""
        value = self._query.store(term)
        scaled = self._apply_ufunc(np.multiply, value, self._make_constant(_FLOAT32_SPLITTER))
        return self._apply_ufunc(np.subtract, scaled, self._apply_ufunc(np.subtract, scaled, value))

    def _find_maximum(self, terms: Sequence[Term]) -> Term:
        greatest = partial(call_function, self._dialect.greatest_function)
        maximum = terms[0]
        for batch in itertools.batched(terms[1:], _MAX_FUNCTION_ARGUMENTS - 1, strict=False):
            maximum = self._query.combine(greatest, maximum, *batch)
        return maximum

    def _find_argmax(self, terms: Sequence[Term]) -> Term:
        def build(maximum: Sql, *values: Sql) -> Sql:
            branches = [
                exp.If(this=value, true=self._dialect.make_double(index))
                for index, value in enumerate(values)
            ]
            return exp.Case(this=maximum, ifs=branches)

        maximum = self._query.store(self._find_maximum(terms))
        return self._query.store(self._query.combine(build, maximum, *terms))

    def _multiply_matrix(self, terms: Sequence[Term], weights: Floats) -> list[Term]:
        terms = self._store_all(terms) if weights.shape[1] > 1 else terms

        def multiply(term: Term, weight: float) -> Term:
            if weight == 1:
                return term
            return self._apply_ufunc(np.multiply, term, self._make_constant(weight))

        return [
            add_terms(self._query, list(map(multiply, terms, column, strict=True)))
            for column in weights.T
        ]

    def _look_up(self, code: Term, table: Floats) -> list[Term]:
        def build_index(code: Sql) -> Sql:
            row = call_function(
                "COALESCE", make_cast(code, "INTEGER"), make_integer(len(table) - 1)
            )
            return exp.Paren(this=exp.Add(this=row, expression=make_integer(1)))

        index = self._query.store(self._query.combine(build_index, code))
        return [
            self._query.combine(partial(self._dialect.index_array, column), index)
            for column in table.T.tolist()
        ]


def _select(condition: Sql, if_true: Sql, if_false: Sql) -> Sql:
    """Return the CASE of `where`. An inline indicator is replaced by its own test."""
    test = condition.meta.get("test") or exp.NEQ(this=condition, expression=make_integer(0))
    return make_case([(test, if_true)], if_false)
