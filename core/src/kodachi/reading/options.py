"""Options for reading a file, and the value formats detected in one."""

from collections.abc import Iterable, Mapping

import attrs

from kodachi.errors import SettingError, format_names

DECIMAL_MARKS = (".", ",")
DATE_ORDERS = ("dmy", "mdy", "ymd")

_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "space": " "}


def _resolve_separator_alias(separator: str | None) -> str | None:
    return separator and _SEPARATOR_ALIASES.get(separator, separator)


def _to_string_tuple(values: str | float | Iterable[str | float] | None) -> tuple[str, ...]:
    if isinstance(values, str | int | float):
        return (str(values),)
    return () if values is None else tuple(map(str, values))


@attrs.frozen(kw_only=True)
class ReadOptions:
    """The keyword arguments of `read`, which documents them, as one validated object.

    `expected_columns` lists column names that identify the header row. `keep_empty_rows` reads a
    row of empty cells as missing values instead of skipping it. `legacy_rules` infers types as
    version 0.1 did, so that its run directories recognize their data.
    """

    encoding: str = "utf-8"
    separator: str | None = attrs.field(default=None, converter=_resolve_separator_alias)
    quote: str | None = None
    header: int | None = None
    footer: int | None = None
    decimal: str | None = None
    date_order: str | None = None
    missing: tuple[str, ...] = attrs.field(default=(), converter=_to_string_tuple)
    text: tuple[str, ...] = attrs.field(default=(), converter=_to_string_tuple)
    sheet: str | None = None
    expected_columns: tuple[str, ...] = attrs.field(default=(), converter=_to_string_tuple)
    keep_empty_rows: bool = False
    legacy_rules: bool = False

    def __attrs_post_init__(self) -> None:
        self._check_option("encoding", _is_encoding(self.encoding), "an encoding, such as 'cp1252'")
        is_valid = self.quote in (None, "") or _is_delimiter(self.quote)
        self._check_option("quote", is_valid, "one character, or empty")
        if self.separator is not None:
            is_valid = _is_delimiter(self.separator) and self.separator != (self.quote or '"')
            self._check_option("separator", is_valid, "one ASCII character, 'tab' or 'space'")
        for option, count in (("header", self.header), ("footer", self.footer)):
            is_valid = count is None or (isinstance(count, int) and count >= 0)
            self._check_option(option, is_valid, "a non-negative integer")
        for option, choices in (("decimal", DECIMAL_MARKS), ("date_order", DATE_ORDERS)):
            is_valid = getattr(self, option) in (None, *choices)
            self._check_option(option, is_valid, f"one of {format_names(choices)}")

    def _check_option(self, option: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            value = getattr(self, option)
            raise SettingError(f"The `{option}` option must be {expected}, not {value!r}.")


@attrs.frozen
class ValueFormats:
    """The decimal mark and date order of a file, or None, and its units by column name."""

    decimal: str | None = None
    date_order: str | None = None
    units: Mapping[str, str] = attrs.field(factory=dict, hash=False)


def _is_delimiter(text: object) -> bool:
    return isinstance(text, str) and len(text) == 1 and text.isascii() and text not in "\r\n"


def _is_encoding(name: str) -> bool:
    try:
        "a".encode(name)  # Rejects non-text codecs, such as base64.
    except LookupError, TypeError:
        return False
    return True
