"""The `kodachi` command.

Command modules import the library lazily, so that `--help` loads neither Polars nor NumPy.
"""

import io
import os
import sys
import warnings

import typer

from kodachi.cli import plugins
from kodachi.cli.compare import compare
from kodachi.cli.compile import compile_kernels
from kodachi.cli.evaluate import evaluate
from kodachi.cli.export import export
from kodachi.cli.finalize import finalize, report
from kodachi.cli.predict import predict
from kodachi.cli.terminal import print_stderr, replace_options_with_flags
from kodachi.cli.tune import tune
from kodachi.errors import KodachiError

app = typer.Typer(
    help="Compare models on a table, evaluate the best once on a held-out test set, and predict.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (compare, tune, finalize, predict, evaluate, export, report):
    app.command()(command)
app.command("compile")(compile_kernels)
app.add_typer(plugins.app, name="plugins")


def main() -> None:
    """Run the command line. An exception becomes a one-line error and exit status 1."""
    warnings.showwarning = lambda message, *_, **__: print_stderr(
        replace_options_with_flags(f"note: {message}")
    )
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may not cover column names
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="kodachi")
    except Exception as error:
        if os.environ.get("KODACHI_TRACEBACK"):
            raise
        if isinstance(error, KodachiError | OSError):
            print_stderr(replace_options_with_flags(f"error: {error}"))
        else:
            print_stderr(f"error: {error!r}. KODACHI_TRACEBACK=1 prints the traceback.")
        sys.exit(1)
