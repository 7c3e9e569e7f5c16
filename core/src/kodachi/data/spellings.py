"""Matching of categories and class labels that differ only in their spelling."""

import contextlib
import datetime as dt
import re
import unicodedata
from collections.abc import Iterable

_DECIMAL_PATTERN = re.compile(r"(?:\+|(-))?0*(\d+)(?:(\.\d*[1-9])0*|\.0*)?")
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
_ISO_TIME_PATTERN = re.compile(r"\d\d:\d\d")
_BOOLEAN_SYNONYMS = {"yes": "true", "no": "false"}


def normalize_text(text: str) -> str:
    """Return `text` without differences of case, whitespace and Unicode composition.

    Args:
        text: A category or a label.

    Examples:
        >>> from kodachi.data import normalize_text
        >>> normalize_text(" New  YORK")
        'new york'
    """
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def normalize_value(text: str) -> str:
    """Return `normalize_text(text)`, with one spelling for each number, Boolean and ISO time.

    Args:
        text: A category or a label.

    Examples:
        >>> from kodachi.data import normalize_value
        >>> normalize_value("+01.50"), normalize_value("Yes")
        ('1.5', 'true')
    """
    text = normalize_text(text)
    if number := _DECIMAL_PATTERN.fullmatch(text):
        return "".join(number.groups(""))
    with contextlib.suppress(ValueError):
        if _ISO_DATE_PATTERN.match(text):
            return str(dt.datetime.fromisoformat(text.upper()))
        if _ISO_TIME_PATTERN.match(text):
            return str(dt.time.fromisoformat(text))
    return _BOOLEAN_SYNONYMS.get(text, text)


class SpellingIndex:
    """Finds the one known value that another spelling can mean."""

    def __init__(self, known_values: Iterable[object]) -> None:
        self._codes: dict[str, int | None] = {}
        for code, value in enumerate(known_values):
            key = normalize_value(str(value))
            self._codes[key] = None if key in self._codes else code

    def find_code(self, value: object) -> int | None:
        """Return the index of the known value, or None if there is none or more than one."""
        return self._codes.get(normalize_value(str(value)))
