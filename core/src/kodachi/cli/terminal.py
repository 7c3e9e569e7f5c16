"""Terminal output. User text is escaped: rich markup and control codes are not interpreted."""

import json
import math
import re
import shutil
import sys
from collections.abc import Mapping

lazy import polars as pl

from kodachi.text import escape_control_characters, format_table

_OPTION_PATTERN = re.compile(
    "`(encoding|separator|quote|header|footer|decimal|date_order|missing|text|sheet"
    "|task|positive|ignore|weight|group|time|detect|test|cv|validation|reopen)`"
)


def replace_options_with_flags(message: str) -> str:
    """Replace backticked parameter names in a library message with their CLI flags."""
    return _OPTION_PATTERN.sub(lambda match: "--" + match[1].replace("_", "-"), message)


def print_stdout(message: str = "") -> None:
    """Print a result to standard output."""
    print(_escape_lines(message))


def print_stderr(message: str) -> None:
    """Print a note or an error to standard error."""
    print(_escape_lines(message), file=sys.stderr)


def print_json(result: Mapping[str, object]) -> None:
    """Print one object as strict JSON, with null for NaN and infinity."""
    print(json.dumps(_replace_non_finite(result), allow_nan=False, default=str))


def print_table(frame: pl.DataFrame) -> None:
    """Print `frame` as a table, omitting columns that are entirely null."""
    print(format_table(frame, shutil.get_terminal_size().columns if sys.stdout.isatty() else None))


def _escape_lines(message: str) -> str:
    return "\n".join(map(escape_control_characters, message.split("\n")))


def _replace_non_finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
