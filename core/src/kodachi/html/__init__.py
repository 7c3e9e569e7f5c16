"""Jinja rendering. Every value is HTML-escaped, except kodachi's own SVG, marked `safe`."""

import functools
from collections.abc import Iterable

lazy import jinja2
lazy import polars as pl

from kodachi.text import escape_control_characters, format_cell, get_non_null_columns


def render_template(package: str, template: str, **values: object) -> str:
    """Render a template of `package`, which may import this package's macros."""
    return _get_environment(package).get_template(template).render(values)


def render_notebook_cell(heading: str, table: pl.DataFrame, notes: Iterable[object]) -> str:
    """Return a heading, a table and the non-empty notes as HTML, for `_repr_html_`."""
    notes = list(filter(None, notes))
    return render_template(__name__, "cell.html", heading=heading, table=table, notes=notes)


@functools.cache
def _get_environment(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(__name__), jinja2.PackageLoader(package)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["text"] = lambda value: escape_control_characters(format_cell(value))
    environment.filters["non_null_columns"] = get_non_null_columns
    return environment
