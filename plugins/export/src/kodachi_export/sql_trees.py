"""The `trees` primitive as CASE expressions."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from sqlglot import exp

from kodachi.arrays import Floats
from kodachi.graph import TreeTable
from kodachi_export.sql_dialects import (
    Sql,
    call_function,
    make_case,
    make_cast,
    make_integer,
    make_text,
)
from kodachi_export.sql_query import QueryBuilder, Term

_MIN_TREES_PER_STAGE, _MAX_TREES_PER_STAGE, _PREFERRED_MAX_STAGES = 50, 400, 50


def sum_trees(query: QueryBuilder, table: TreeTable, features: Sequence[Term]) -> list[Term]:
    """Return one sum per output, added in tree order so that it rounds as in `predict`."""
    writer = _TreeWriter(query, table, features)
    totals = [Term(query.dialect.make_double(value)) for value in table.base]
    trees = list(zip(table.roots.tolist(), table.first_output.tolist(), strict=True))
    batch_size = math.ceil(len(trees) / _PREFERRED_MAX_STAGES)
    batch_size = min(max(batch_size, _MIN_TREES_PER_STAGE), _MAX_TREES_PER_STAGE)
    previous_leaves: list[Term] = []
    for batch in itertools.batched(trees, batch_size, strict=False):
        addends, leaves = [[total] for total in totals], []
        for root, first_output in batch:
            if table.value.shape[1] == 1:
                addends[first_output].append(writer.build_value(root))
                continue
            # One batch per stage, so that the leaf indices of all trees are never live at once.
            leaf, values = writer.build_leaf_index(root)
            leaves.append(query.store(leaf, after=previous_leaves))
            for output, column in enumerate(values.T.tolist(), first_output):
                index_array = partial(query.dialect.index_array, column)
                addends[output].append(query.combine(index_array, leaves[-1]))
        totals = [query.store(add_terms(query, terms)) for terms in addends]
        previous_leaves = leaves
    return totals


def add_terms(query: QueryBuilder, terms: Sequence[Term]) -> Term:
    """Return the left-to-right sum of terms, none of which is an unparenthesized operation."""

    def build_sum(total: Sql, *addends: Sql) -> Sql:
        for addend in addends:
            total = exp.Add(this=total, expression=addend)
        return exp.Paren(this=total)

    total = terms[0]
    for batch in itertools.batched(terms[1:], _MAX_TREES_PER_STAGE, strict=False):
        total = query.combine(build_sum, total, *batch, levels=len(batch))
    return total


class _TreeWriter:
    """Nests only the smaller subtree of a split, so the depth is logarithmic in the leaf count."""

    def __init__(self, query: QueryBuilder, table: TreeTable, features: Sequence[Term]) -> None:
        self._query, self._table, self._features = query, table, features
        self._column, self._left = table.column.tolist(), table.left.tolist()
        self._sizes = [1] * len(self._column)
        for node in np.flatnonzero(table.column >= 0)[::-1].tolist():
            self._sizes[node] = sum(self._sizes[self._left[node] : self._left[node] + 2])
        # A category set is searched as text: IN would cost a table or a join for each split.
        self._tokens = {
            index: query.store(query.combine(_build_token, features[index]))
            for index in {self._column[node] for node in table.category_sets}
        }

    def build_value(self, root: int) -> Term:
        """Return the scalar leaf value of a tree."""
        make_double, values = self._query.dialect.make_double, self._table.value
        return self._build_tree(root, lambda leaf: make_double(values[leaf, 0]))

    def build_leaf_index(self, root: int) -> tuple[Term, Floats]:
        """Return a tree's 1-based leaf index, and the values of the leaves in that order."""
        leaves: list[int] = []

        def number_leaf(leaf: int) -> Sql:
            leaves.append(leaf)
            return make_integer(len(leaves))

        return self._build_tree(root, number_leaf), self._table.value[leaves]

    def _build_tree(self, root: int, build_leaf: Callable[[int], Sql]) -> Term:
        variables: set[str] = set()

        def build_node(node: int) -> Sql:
            branches = []
            while self._column[node] >= 0:
                left, right = self._left[node], self._left[node] + 1
                is_left = self._sizes[left] <= self._sizes[right]
                condition = self._build_condition(node, is_left, variables)
                branches.append((condition, build_node(left if is_left else right)))
                node = right if is_left else left
            return make_case(branches, build_leaf(node)) if branches else build_leaf(node)

        sql = build_node(root)
        return Term(sql, frozenset(variables), self._sizes[root].bit_length() + 4)

    def _build_condition(self, node: int, is_left: bool, variables: set[str]) -> Sql:
        """Return the test for one branch of a split, and add what it reads to `variables`."""
        table, dialect = self._table, self._query.dialect
        takes_missing = table.missing_left[node] == is_left
        if node in table.category_sets:
            token = self._tokens[self._column[node]]
            variables |= token.variables
            codes = make_text(f",{','.join(map(str, table.category_sets[node].tolist()))},")
            position = call_function(dialect.find_function, codes, token.sql)
            return (exp.EQ if takes_missing else exp.GT)(this=position, expression=make_integer(0))
        feature = self._features[self._column[node]]
        variables |= feature.variables
        threshold = dialect.make_number(table.threshold[node])
        test = (exp.LTE if is_left else exp.GT)(this=feature.sql, expression=threshold)
        if takes_missing:
            return exp.Or(this=test, expression=exp.Is(this=feature.sql, expression=exp.Null()))
        return test


def _build_token(code: Sql) -> Sql:
    """Return a code between commas. A missing value gives text that is in no category set."""
    text = make_cast(make_cast(code, "INTEGER"), "TEXT")
    token = exp.DPipe(
        this=exp.DPipe(this=make_text(","), expression=text), expression=make_text(",")
    )
    return call_function("COALESCE", token, make_text("missing"))
