"""Options shared by several commands, and handling of their input and output files."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import polars as pl

from kodachi.cli.terminal import print_stderr
from kodachi.errors import SettingError, capture_warnings, format_names, warn
from kodachi.text import format_count
lazy from kodachi.reading import ReadOptions, Table, read_table

JsonOption = Annotated[
    bool, typer.Option("--json", help="Print one JSON object to standard output.")
]
PluginOption = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE.py", help="Load a local plugin file. Repeatable."),
]
BlockOption = Annotated[
    list[str] | None,
    typer.Option("--block", metavar="NAME", help="Do not load this plugin. Repeatable."),
]
DataOption = Annotated[
    Path | None,
    typer.Option("--data", metavar="FILE", help="The run's data file, if it has moved."),
]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]

_READ_OPTIONS: dict[str, tuple[Any, str]] = {
    "encoding": (str, "The file's encoding, such as cp1252. Default: UTF-8."),
    "separator": (str, "The field delimiter: one character, 'tab' or 'space'."),
    "quote": (str, "The quote character, or '' to disable quoting."),
    "header": (int, "The 1-based line of the column names, or 0 for no header."),
    "footer": (int, "The number of rows to skip at the end."),
    "decimal": (str, "The decimal mark: '.' or ','."),
    "date_order": (str, "dmy, mdy or ymd, for dates such as 01/02/2024."),
    "missing": (list[str], "A string or number to read as a missing value. Repeatable."),
    "text": (list[str], "A column to keep as text. Repeatable."),
    "sheet": (str, "The name of the worksheet."),
}


def add_option_group(
    command: Callable[..., None], group_name: str, options: Sequence[inspect.Parameter]
) -> Callable[..., None]:
    """Add `options` to a command, which receives their values as the mapping `group_name`."""

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        values = {option.name: arguments.pop(option.name) for option in options}
        command(**{group_name: values}, **arguments)

    own_options = inspect.signature(command).parameters.values()
    merged = [*(option for option in own_options if option.name != group_name), *options]
    vars(run_command)["__signature__"] = inspect.Signature(sorted(merged, key=lambda p: p.kind))
    return run_command


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add a flag per read option. The flags that are set reach `command` as `read_options`."""

    @functools.wraps(command)
    def run_command(read_options: dict[str, Any], **arguments: Any) -> None:
        set_options = {name: value for name, value in read_options.items() if value is not None}
        command(read_options=set_options, **arguments)

    read_parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[value_type | None, typer.Option(metavar="VALUE", help=help_text)],
        )
        for name, (value_type, help_text) in _READ_OPTIONS.items()
    ]
    return add_option_group(run_command, "read_options", read_parameters)


def read_and_describe_table(file: Path, read_options: dict[str, Any]) -> Table:
    """Read `file`, and print its shape, notes and warnings to standard error."""
    with capture_warnings() as warning_messages:
        table = read_table(file, ReadOptions(**read_options))
    height, width = table.frame.shape
    print_stderr(f"{file}: {format_count(height, 'row')} and {format_count(width, 'column')}.")
    for note in table.notes:
        print_stderr(f"  {note}")
    if string_columns := [column.name for column in table.frame if column.dtype == pl.String]:
        print_stderr(f"  Columns of text: {format_names(string_columns)}.")
    for message in warning_messages:
        warn(message)
    return table


def check_output_path(output: Path | None, force: bool) -> None:
    """Raise `SettingError` if `output` cannot be created, or exists and `force` is False."""
    if output is None:
        return
    if output.is_dir() or not output.parent.is_dir():
        raise SettingError(f"Cannot write {output}. Name a file in an existing directory.")
    if output.exists() and not force:
        raise SettingError(f"{output} exists. Choose another name, or replace it with --force.")
