"""The registered exporters and their options."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import attrs

from kodachi.errors import PluginError, SettingError
from kodachi.protocols import ModelGraph
from kodachi.settings import one_of
lazy from kodachi_export.onnx_writer import serialize_model
lazy from kodachi_export.sql_writer import write_query


@attrs.frozen
class OnnxExporter:
    """Writes an ONNX model with one input per raw column. It has no options.

    Examples:
        >>> kd.fit("tree", penguins, target="species").export("penguins.onnx")
    """

    def write_graph(self, graph: ModelGraph, path: Path) -> None:
        _require_library("onnx")
        path.write_bytes(serialize_model(graph))


def _as_names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))


@attrs.frozen(kw_only=True)
class SqlExporter:
    """Writes one SELECT statement, whose result has the columns of `kodachi predict`.

    Args:
        dialect: "sqlite", "duckdb" or "postgres".
        table: The name of the table or view to score. It is quoted as one identifier.
        schema: The schema that contains `table`, or None for the default one.
        keep: Columns of `table` to select before the predictions, such as its primary key.

    Examples:
        >>> fitted = kd.fit("tree", penguins, target="species")
        >>> fitted.export("penguins.sql", dialect="duckdb", table="penguins", keep=["island"])
    """

    dialect: Literal["sqlite", "duckdb", "postgres"] = attrs.field(
        default="sqlite", validator=one_of("sqlite", "duckdb", "postgres")
    )
    table: str = "rows"
    schema: str | None = None
    keep: tuple[str, ...] = attrs.field(default=(), converter=_as_names)

    def __attrs_post_init__(self) -> None:
        for name in (self.table, *([] if self.schema is None else [self.schema]), *self.keep):
            if not isinstance(name, str) or not name:
                raise SettingError(f"`table`, `schema` and `keep` take names; got {name!r}.")

    def write_graph(self, graph: ModelGraph, path: Path) -> None:
        _require_library("sqlglot")
        query = write_query(graph, self.dialect, self.table, self.schema, self.keep)
        path.write_bytes(query.encode())  # bytes, so that a line break in a category is unchanged


def _require_library(name: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise PluginError(f"This format needs {name}. Install kodachi's `export` extra.")
