"""`kodachi export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kodachi.cli.options import (
    BlockOption,
    ForceOption,
    JsonOption,
    PluginOption,
    check_output_path,
)
from kodachi.cli.runs import open_model
from kodachi.cli.terminal import print_json, print_stdout
lazy from kodachi.plugins import configure


def export(
    model: Annotated[Path, Argument(help="A model file, or a finalized run directory.")],
    *,
    output: Annotated[
        Path, Option("--output", "-o", help="Its suffix sets the format: .onnx or .sql.")
    ],
    dialect: Annotated[
        str | None, Option(help="For SQL: sqlite (the default), duckdb or postgres.")
    ] = None,
    table: Annotated[
        str | None, Option(help="For SQL: the table or view to score. Default: rows.")
    ] = None,
    schema: Annotated[str | None, Option(help="For SQL: the schema of the table.")] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="For SQL: select it too. Repeatable.")
    ] = None,
    force: ForceOption = False,
    plugin: PluginOption = None,
    block: BlockOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a model, with its preprocessing, as ONNX or SQL."""
    configure(files=plugin or (), block=block or ())
    check_output_path(output, force)
    options = {"dialect": dialect, "table": table, "schema": schema, "keep": keep}
    open_model(model).export(
        output, **{name: value for name, value in options.items() if value is not None}
    )
    if as_json:
        print_json({"output": str(output), "bytes": output.stat().st_size})
    else:
        print_stdout(f"Wrote {output}")
