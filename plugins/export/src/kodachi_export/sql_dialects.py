"""What differs between the SQL engines: limits, literals, array indexing and timestamps."""

import abc
import math
from collections.abc import Sequence
from typing import ClassVar

from sqlglot import Dialect, exp

from kodachi.data import Column
from kodachi.errors import ExportError

type Sql = exp.Expr

_SECONDS_PER_DAY = 86_400


def call_function(name: str, *arguments: Sql) -> Sql:
    """Return a call that sqlglot writes as given, without emulating another dialect's semantics."""
    return exp.Anonymous(this=name, expressions=list(arguments))


def make_case(branches: Sequence[tuple[Sql, Sql]], default: Sql | None = None) -> Sql:
    return exp.Case(
        ifs=[exp.If(this=test, true=value) for test, value in branches], default=default
    )


def make_cast(value: Sql, type_name: str) -> Sql:
    return exp.Cast(this=value, to=exp.Var(this=type_name))


def make_text(text: str) -> Sql:
    return exp.Literal(this=text, is_string=True)


def make_integer(value: int) -> Sql:
    return exp.Literal(this=str(value), is_string=False)


class SqlDialect(abc.ABC):
    """The SQL of one engine, with the limits of its default build. NULL stands for NaN."""

    name: ClassVar[str]
    title: ClassVar[str]
    max_columns: ClassVar[int]
    max_depth: ClassVar[int] = 1_000
    max_statement_bytes: ClassVar[int] = 1_000_000_000
    max_identifier_bytes: ClassVar[int | None] = None
    is_case_sensitive: ClassVar[bool] = False
    greatest_function: ClassVar[str] = "GREATEST"
    find_function: ClassVar[str] = "STRPOS"
    optimization_fence: ClassVar[str] = ""
    """Keeps the planner from inlining a subquery, which would duplicate its expressions."""

    def __init__(self) -> None:
        self._generator = Dialect.get_or_raise(self.name).generator()

    def render(self, sql: Sql) -> str:
        text = self._generator.generate(sql, copy=False)
        if "\0" in text:
            raise ExportError(
                "A name, category or label contains a NUL character, which SQL cannot express. "
                "Remove it and refit, or export to ONNX."
            )
        return text

    def make_number(self, value: float) -> Sql:
        """Return a literal that is parsed as a double when it is compared with one."""
        if math.isnan(value):
            return make_cast(exp.Null(), "DOUBLE PRECISION")
        if math.isinf(value):
            return self._make_infinity(value)
        text = repr(float(value))
        # Without an exponent, DuckDB parses a decimal, whose conversion can round differently.
        return exp.Literal(this=text if "e" in text else f"{text}e0", is_string=False)

    def make_double(self, value: float) -> Sql:
        """Return a literal that is a double in any context."""
        return self.make_number(value)

    def read_number(self, value: Sql, column: Column) -> Sql:
        """Return a raw numeric, Boolean or temporal column in the units of `Column`."""
        if column.kind in ("number", "boolean"):
            return self._read_double(value, column)
        seconds = self._read_seconds(value, column)
        if column.kind != "date":
            return seconds
        return exp.Div(
            this=exp.Paren(this=seconds), expression=self.make_double(_SECONDS_PER_DAY), typed=True
        )

    @abc.abstractmethod
    def index_array(self, values: Sequence[float], index: Sql) -> Sql:
        """Return the element at the 1-based integer `index`, in constant time."""

    def _make_infinity(self, value: float) -> Sql:
        return make_cast(make_text(str(value)), "DOUBLE PRECISION")

    def _read_double(self, value: Sql, column: Column) -> Sql:
        if column.kind == "boolean":
            value = make_cast(value, "INTEGER")
        nan = make_cast(make_text("NaN"), "DOUBLE PRECISION")
        return call_function("NULLIF", make_cast(value, "DOUBLE PRECISION"), nan)

    @abc.abstractmethod
    def _read_seconds(self, value: Sql, column: Column) -> Sql:
        """Return whole seconds plus their fraction, rounded as in `predict`."""

    def _fill_template(self, template: str, value: Sql) -> Sql:
        """Return SQL in this dialect, with the rendered `value` for each `{0}`."""
        return exp.Var(this=f"({template.format(self.render(value))})")


class SQLite(SqlDialect):
    name, title = "sqlite", "SQLite"
    max_columns = 2_000
    greatest_function, find_function = "MAX", "INSTR"
    optimization_fence = " LIMIT -1 OFFSET 0"

    def index_array(self, values: Sequence[float], index: Sql) -> Sql:
        # SQLite has no arrays, so this slices a blob of fixed-width numbers.
        texts = [repr(value).replace("inf", "9e999") for value in values]
        width = max(map(len, texts))
        blob = make_cast(make_text("".join(text.ljust(width) for text in texts)), "BLOB")
        start = self._fill_template(f"{{0}} * {width} - {width - 1}", index)
        text = call_function("SUBSTR", blob, start, make_integer(width))
        if "nan" in texts:
            text = call_function("NULLIF", text, make_cast(make_text("nan".ljust(width)), "BLOB"))
        return make_cast(text, "REAL")

    def _make_infinity(self, value: float) -> Sql:
        return exp.Literal(this="9e999" if value > 0 else "-9e999", is_string=False)

    def _read_double(self, value: Sql, column: Column) -> Sql:
        # A cast would turn any text into 0, and SQLite's CSV import stores empty cells as text.
        return self._fill_template(
            "CASE WHEN {0} = CAST({0} AS REAL) OR TYPEOF({0}) = 'integer' THEN CAST({0} AS REAL) "
            "WHEN LOWER({0}) = 'true' THEN 1.0 WHEN LOWER({0}) = 'false' THEN 0.0 END",
            value,
        )

    def _read_seconds(self, value: Sql, column: Column) -> Sql:
        if column.kind == "duration":
            return self._read_double(value, column)
        # UNIXEPOCH rounds to milliseconds, so the fraction is read from the text.
        fraction = "IIF(INSTR({0}, '.'), CAST(SUBSTR({0}, INSTR({0}, '.')) AS REAL), 0.0)"
        origin = " - UNIXEPOCH('00:00')" if column.kind == "time" else ""
        return self._fill_template(
            "CASE TYPEOF({0}) WHEN 'text' "
            f"THEN ROUND(UNIXEPOCH({{0}}, 'subsec') - {fraction}){origin} + {fraction} "
            "ELSE CAST({0} AS REAL) END",
            value,
        )


class DuckDB(SqlDialect):
    name, title = "duckdb", "DuckDB"
    max_columns = 2**31  # it documents no limit

    def index_array(self, values: Sequence[float], index: Sql) -> Sql:
        text = f"[{','.join(map(repr, values))}]".replace("nan", "NULL")
        return call_function("LIST_EXTRACT", make_cast(make_text(text), "DOUBLE[]"), index)

    def _read_seconds(self, value: Sql, column: Column) -> Sql:
        fraction = "((EPOCH_US({0}) % 1000000 + 1000000) % 1000000)"
        return self._fill_template(
            f"(EPOCH_US({{0}}) - {fraction}) // 1000000 + {fraction} / 1e6", value
        )


class PostgreSQL(SqlDialect):
    name, title = "postgres", "PostgreSQL"
    max_columns = 1_664
    max_identifier_bytes = 63
    is_case_sensitive = True
    optimization_fence = " OFFSET 0"

    def make_double(self, value: float) -> Sql:
        number = self.make_number(value)
        return make_cast(number, "FLOAT8") if math.isfinite(value) else number

    def index_array(self, values: Sequence[float], index: Sql) -> Sql:
        text = f"{{{','.join(map(repr, values))}}}".replace("nan", "NULL")
        array = self.render(make_cast(make_text(text), "FLOAT8[]"))
        return exp.Var(this=f"({array})[{self.render(index)}]")

    def _read_seconds(self, value: Sql, column: Column) -> Sql:
        seconds = "EXTRACT(EPOCH FROM {0})"
        return self._fill_template(
            f"CAST(FLOOR({seconds}) AS FLOAT8) + CAST({seconds} - FLOOR({seconds}) AS FLOAT8)",
            value,
        )


DIALECTS: dict[str, type[SqlDialect]] = {
    dialect.name: dialect for dialect in (SQLite, DuckDB, PostgreSQL)
}
