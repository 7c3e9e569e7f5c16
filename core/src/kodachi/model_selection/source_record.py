"""The record of how the command line read a study's data file, stored as the study's `source`."""

from pathlib import PureWindowsPath
from typing import Any

# Keys stored in run directories. Renaming one breaks existing runs.
FILE_KEY = "file"
READ_OPTIONS_KEY = "reading"  # Maps keywords of `kd.read` to their values.
VALUE_FORMATS_KEY = "spelling"
DECIMAL_KEY = "decimal"
DATE_ORDER_KEY = "date_order"
UNITS_KEY = "units"  # Absent in version 0.1.


def as_source_record(source: object) -> dict[str, Any]:
    """Return `source`, or {} if it is the user's own value from Python."""
    if isinstance(source, dict) and isinstance(source.get(READ_OPTIONS_KEY), dict):
        return source
    return {}


def get_data_name(source: object) -> str | None:
    """Return the data file's name without its directory, or a `source` that is a string."""
    if isinstance(source, str):
        return source
    path = as_source_record(source).get(FILE_KEY)
    return PureWindowsPath(path).name if path else None  # it splits at either kind of separator


def get_model_read_options(source: object) -> dict[str, Any]:
    """Return the `Fitted.read_options` of a model trained on the file that `source` records."""
    record = as_source_record(source)
    formats = record.get(VALUE_FORMATS_KEY, {})
    options = {
        "missing": record.get(READ_OPTIONS_KEY, {}).get("missing"),
        "decimal": formats.get(DECIMAL_KEY),
        "date_order": formats.get(DATE_ORDER_KEY),
        "units": formats.get(UNITS_KEY),
    }
    return {name: value for name, value in options.items() if value}
