"""The alternative spellings of categories, in a form that an engine without Unicode data can match.

`Column.find_code` normalizes any string. An export instead folds only the characters that the
categories contain, and enumerates the notations of Booleans and times.
"""

import contextlib
import datetime as dt
import functools
import itertools
import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from kodachi.data import Column, normalize_text, normalize_value

# The normalized form of a number: its sign, integer digits and fraction.
NUMBER_PATTERN = re.compile(r"(-?)([0-9]+)(\.[0-9]+)?")
WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
_TIMESPECS = ("hours", "minutes", "seconds", "milliseconds", "microseconds")


def list_spellings(column: Column) -> dict[str, int]:
    """Return the code of each normalized spelling that can mean only one category."""
    keys = [normalize_value(category) for category in column.categories]
    counts = Counter(keys)
    return {
        spelling: code
        for code, key in enumerate(keys)
        if counts[key] == 1
        for spelling in _iter_notations(key)
        if normalize_value(spelling) == key
    }


def _iter_notations(key: str) -> Iterator[str]:
    """Yield candidates that include the usual ways to write the normalized value `key`."""
    yield normalize_text(key)
    yield from ("yes", "no") if key in ("true", "false") else ()
    if ":" not in key:
        return
    with contextlib.suppress(ValueError):
        instant = dt.datetime.fromisoformat(key)
        yield instant.date().isoformat()
        for separator, timespec in itertools.product(" t", _TIMESPECS):
            text = instant.isoformat(separator, timespec)
            yield from (text, text.replace("+00:00", "z"), text.removesuffix(":00"))
    with contextlib.suppress(ValueError):
        yield from map(dt.time.fromisoformat(key).isoformat, _TIMESPECS)


@functools.cache
def get_character_variants() -> dict[str, list[str]]:
    """Return, by normalized text, the other characters and decompositions that normalize to it."""
    variants: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for character in map(chr, range(min(sys.maxunicode, 0x1FFFF))):  # later planes have no case
        # A Hangul syllable decomposes by rule, and `unicodedata.decomposition` may omit it.
        decomposed = unicodedata.normalize("NFD", character)
        if decomposed != character or character.casefold() != character:
            folded = normalize_text(character)
            variants[folded] |= {text: None for text in (decomposed, character) if text != folded}
    return {folded: list(texts) for folded, texts in variants.items() if folded}


def list_replacements(spellings: Iterable[str]) -> list[tuple[str, str]]:
    """Return the substitutions that fold the non-ASCII variants of `spellings`, longest first."""
    text = "\n".join(spellings)
    characters = set(text)
    replacements = [
        (variant, folded)
        for folded, variants in get_character_variants().items()
        if characters.issuperset(folded) and folded in text
        for variant in variants
        if not variant.isascii()
    ]
    return sorted(replacements, key=lambda pair: -len(pair[0]))


def build_pattern(spelling: str) -> str:
    """Return a regular expression for the variants of `spelling`, without surrounding whitespace.

    Its syntax is common to RE2 and Python.
    """
    if number := NUMBER_PATTERN.fullmatch(spelling):
        sign, integer, fraction = number.groups()
        return (sign or r"\+?") + f"0*{integer}" + (rf"\{fraction}0*" if fraction else r"(?:\.0*)?")
    return "".join(map(_build_token_pattern, _get_token_pattern().findall(spelling)))


@functools.cache
def _get_token_pattern() -> re.Pattern[str]:
    """Matches one character, or several that one character folds to, as "ß" does to "ss"."""
    sequences = sorted((text for text in get_character_variants() if len(text) > 1), key=len)
    return re.compile("|".join([*map(re.escape, reversed(sequences)), "."]), re.DOTALL)


@functools.cache
def _build_token_pattern(token: str) -> str:
    if token == " ":
        return f"[{WHITESPACE}]+"
    own = _escape_text(token) if len(token) == 1 else "".join(map(_build_token_pattern, token))
    variants = get_character_variants().get(token)
    return f"(?:{'|'.join([own, *map(_escape_text, variants)])})" if variants else own


def _escape_text(text: str) -> str:
    return "".join(c if c.isalnum() or not c.isascii() else rf"\x{ord(c):02x}" for c in text)
