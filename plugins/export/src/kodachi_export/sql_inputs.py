"""Encodes a table's raw columns as floats in SQL."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial, reduce

from sqlglot import exp

from kodachi.data import Column
from kodachi_export.spellings import NUMBER_PATTERN, WHITESPACE, list_replacements, list_spellings
from kodachi_export.sql_dialects import Sql, call_function, make_cast, make_integer, make_text
from kodachi_export.sql_query import SOURCE_ALIAS, QueryBuilder, Term

_MAX_NESTED_REPLACEMENTS = 32
# Each space becomes a pair of markers, and the inner markers of a run cancel out. Both markers
# count as whitespace, so the text no longer contains them.
_SPACE_REPLACEMENTS = (
    *((character, " ") for character in WHITESPACE if character != " "),
    *((" ", "\x1e\x1f"), ("\x1f\x1e", ""), ("\x1e\x1f", " ")),
)


def refer_to_column(name: str) -> Sql:
    """Return a qualified reference. SQLite reads an unknown, unqualified name as a string."""
    return exp.Column(this=exp.to_identifier(name, quoted=True), table=exp.Var(this=SOURCE_ALIAS))


def encode_column(query: QueryBuilder, column: Column) -> Term:
    """Return the stored encoding of a raw column."""
    value = refer_to_column(column.name)
    if not column.is_category:
        return query.store(Term(query.dialect.read_number(value, column), depth=16))
    text = query.store(Term(make_cast(value, "TEXT"), depth=2))
    exact = query.store(_look_up_text(query, text, column.codes))
    # NULL where the exact match succeeded, so that those rows skip the normalization.
    unmatched = query.combine(
        lambda code, text: exp.Case(ifs=[exp.If(this=code.is_(exp.Null()), true=text)]), exact, text
    )
    spellings = list_spellings(column)
    variant = _look_up_text(query, _normalize_text(query, unmatched, list(spellings)), spellings)
    code = query.combine(partial(call_function, "COALESCE"), exact, variant)
    return query.store(query.combine(partial(make_cast, type_name="DOUBLE PRECISION"), code))


def _look_up_text(query: QueryBuilder, text: Term, codes: Mapping[str, int]) -> Term:
    def build_case(text: Sql) -> Sql:
        branches = [
            exp.If(this=make_text(key), true=make_integer(code)) for key, code in codes.items()
        ]
        lookup = exp.Case(this=text, ifs=branches) if branches else make_cast(exp.Null(), "INTEGER")
        return exp.Case(ifs=[exp.If(this=exp.Not(this=text.is_(exp.Null())), true=lookup)])

    return query.combine(build_case, text)


def _normalize_text(query: QueryBuilder, text: Term, spellings: Sequence[str]) -> Term:
    """Return the stored `text` in the form of `spellings`, if it is a variant of one."""
    # LOWER comes last, because it depends on the engine and locale for all but ASCII.
    replacements = [*list_replacements(spellings), *_SPACE_REPLACEMENTS]
    for batch in itertools.batched(replacements, _MAX_NESTED_REPLACEMENTS, strict=False):
        text = query.store(query.combine(partial(_replace_all, batch), text, levels=len(batch)))
    text = query.store(
        query.combine(lambda text: call_function("LOWER", call_function("TRIM", text)), text)
    )
    if not any(map(NUMBER_PATTERN.fullmatch, spellings)):
        return text
    return _normalize_number(query, text)


def _replace_all(replacements: Sequence[tuple[str, str]], text: Sql) -> Sql:
    for old, new in replacements:
        text = call_function("REPLACE", text, _spell_text(old), _spell_text(new))
    return text


def _spell_text(text: str) -> Sql:
    """Write whitespace by its code points, so that the statement has no invisible characters."""
    if text.strip() or text in ("", " "):
        return make_text(text)
    codes: list[Sql] = [exp.Chr(expressions=[make_integer(ord(character))]) for character in text]
    return reduce(lambda left, right: exp.DPipe(this=left, expression=right), codes)


def _normalize_number(query: QueryBuilder, text: Term) -> Term:
    """Remove the plus sign and redundant zeros of a decimal number, and keep other text."""

    def fill(template: str, *terms: Term) -> Term:
        def build(*values: Sql) -> Sql:
            return exp.Var(this=template.format(*map(query.dialect.render, values)))

        return query.store(query.combine(build, *terms, levels=12))

    unsigned = fill(
        "CASE WHEN SUBSTR({0}, 1, 1) IN ('+', '-') THEN SUBSTR({0}, 2) ELSE {0} END", text
    )
    digits = fill(
        "CASE WHEN {0} <> '' AND {0} NOT LIKE '.%' THEN CASE "
        "WHEN LTRIM({0}, '0123456789') = '' THEN LTRIM({0}, '0') "
        "WHEN RTRIM(LTRIM({0}, '0123456789'), '0123456789') = '.' "
        "THEN RTRIM(RTRIM(LTRIM({0}, '0'), '0'), '.') END END",
        unsigned,
    )
    return fill(
        "COALESCE(CASE WHEN {0} LIKE '-%' THEN '-' ELSE '' END "
        "|| CASE WHEN {1} = '' OR {1} LIKE '.%' THEN '0' ELSE '' END || {1}, {0})",
        text,
        digits,
    )
