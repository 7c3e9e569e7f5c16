"""Schedules scalar expressions as a chain of subqueries, within an engine's limits.

SQL has no variables. A value that is read twice, or whose expression is deep, becomes a column of
one *stage*: a common table expression that selects from the previous one.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from sqlglot import exp

from kodachi.errors import ExportError
from kodachi_export.sql_dialects import Sql, SqlDialect

SOURCE_ALIAS = "source"
# A combination of terms adds at most this many levels to the deepest of them.
_LEVELS_PER_OPERATION = 4
_LEVELS_PER_STAGE = 2
_MAX_INLINE_DEPTH = 200


class Term(NamedTuple):
    """A scalar expression."""

    sql: Sql
    variables: frozenset[str] = frozenset()
    """The stage columns that it reads."""
    depth: int = 0
    """An upper bound on its nesting, which is 0 for a literal or a stage column."""


class _Variable(NamedTuple):
    stage: int
    definition: str
    dependencies: frozenset[str]


class QueryBuilder:
    def __init__(self, dialect: SqlDialect) -> None:
        self.dialect = dialect
        self._variables: dict[str, _Variable] = {}
        self._names_by_definition: dict[str, str] = {}
        self._max_depth = 0
        self._character_count = 0

    def combine(
        self, build: Callable[..., Sql], *terms: Term, levels: int = _LEVELS_PER_OPERATION
    ) -> Term:
        """Return `build` of the terms' SQL, which nests them `levels` deep."""
        operands = [self.store(term) if term.depth > _MAX_INLINE_DEPTH else term for term in terms]
        return Term(
            build(*(term.sql for term in operands)),
            frozenset().union(*(term.variables for term in operands)),
            max((term.depth for term in operands), default=0) + levels,
        )

    def store(self, term: Term, after: Iterable[Term] = ()) -> Term:
        """Return a reference to `term`, computed once, in a later stage than those of `after`."""
        if not term.depth:
            return term
        definition = self.dialect.render(term.sql)
        name = self._names_by_definition.get(definition)
        if name is None:
            name = self._names_by_definition[definition] = f"v{len(self._variables)}"
            earlier = term.variables.union(*(other.variables for other in after))
            stage = max((self._variables[other].stage + 1 for other in earlier), default=0)
            self._variables[name] = _Variable(stage, definition, term.variables)
            self._max_depth = max(self._max_depth, term.depth)
            self._character_count += len(definition)
            self._check_length(self._character_count)
        return Term(exp.Var(this=name), frozenset([name]))

    def build_statement(self, source: exp.Table, outputs: Mapping[str, Term]) -> str:
        """Return the SELECT of `outputs` by column name, with one line per expression."""
        dialect, results = self.dialect, [self.store(term) for term in outputs.values()]
        stages = self._list_stage_columns(results)
        self._check_size(len(stages), max(len(results), *map(len, stages)))
        # The stage names must not shadow the table.
        prefix = "step" if source.name.lower().startswith("stage") else "stage"
        sources = [
            f"{dialect.render(source)} AS {SOURCE_ALIAS}",
            *(f"{prefix}{index}" for index in range(len(stages))),
        ]
        subqueries = [
            f"{sources[index + 1]} AS ({_format_select(columns or ['0'], sources[index])}"
            f"{dialect.optimization_fence})"
            for index, columns in enumerate(stages)
        ]
        columns = [
            dialect.render(exp.Alias(this=term.sql, alias=exp.to_identifier(name, quoted=True)))
            for name, term in zip(outputs, results, strict=True)
        ]
        statement = f"WITH {',\n'.join(subqueries)}\n{_format_select(columns, sources[-1])}\n"
        self._check_length(len(statement.encode()))
        return statement

    def _list_stage_columns(self, results: Sequence[Term]) -> list[list[str]]:
        """Return each stage's select list, without the variables that no later stage reads."""
        live = set(itertools.chain.from_iterable(term.variables for term in results))
        stages = []
        for stage in range(max((self._variables[name].stage for name in live), default=0), -1, -1):
            variables = {name: self._variables[name] for name in sorted(live, key=_get_number)}
            defined = {name: item for name, item in variables.items() if item.stage == stage}
            columns = [f"{item.definition} AS {name}" for name, item in defined.items()]
            carried = [name for name in variables if name not in defined]
            stages.append(columns + carried)
            live = set(carried).union(*(item.dependencies for item in defined.values()))
        return stages[::-1]

    def _check_size(self, stage_count: int, column_count: int) -> None:
        depth = self._max_depth + _LEVELS_PER_STAGE * stage_count
        self._check_limit(column_count, self.dialect.max_columns, "columns in a select list")
        self._check_limit(depth, self.dialect.max_depth, "levels of expression depth")

    def _check_length(self, length: int) -> None:
        self._check_limit(length, self.dialect.max_statement_bytes, "bytes in a statement")

    def _check_limit(self, count: int, limit: int, unit: str) -> None:
        if count > limit:
            raise ExportError(
                f"The model needs {count:,} {unit}, and the limit for {self.dialect.title} is "
                f"{limit:,}. Use a smaller model or fewer columns, or export to ONNX."
            )


def _get_number(variable: str) -> int:
    return int(variable[1:])


def _format_select(columns: Sequence[str], source: str) -> str:
    return f"SELECT\n  {',\n  '.join(columns)}\nFROM {source}"
