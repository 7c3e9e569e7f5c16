"""Deduplication and case-insensitive lookup of column names."""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from kodachi.errors import DataError, format_names, format_unknown_name


def find_column(name: str, columns: Iterable[str]) -> str:
    """Return the column named `name`, or else its only case-insensitive match in `columns`."""
    column_names = list(columns)
    return column_names[find_columns([name], column_names)[name]]


def find_columns(names: Iterable[str], columns: Sequence[str]) -> dict[str, int]:
    """Return the index of each name in `columns`. An exact match is reserved for that name."""
    indices = {column: index for index, column in enumerate(columns)}
    requested = dict.fromkeys(names)
    # A hash index keeps case-insensitive matching linear in the number of columns.
    unmatched: defaultdict[str, list[str]] = defaultdict(list)
    for column in columns:
        if column not in requested:
            unmatched[normalize_name(column)].append(column)
    for name in itertools.filterfalse(indices.__contains__, requested):
        if not (matches := unmatched.pop(normalize_name(name), [])):
            raise DataError(format_unknown_name("column", name, columns))
        if len(matches) > 1:
            names = format_names(matches)
            raise DataError(f"The column {name!r} matches any of {names}. Use the exact name.")
        indices[name] = indices[matches[0]]
    return {name: indices[name] for name in requested}


def deduplicate_names(header: Sequence[str]) -> list[str]:
    """Return unique names: `column_3` for a blank one, and `age_2` for a second `age`."""
    used_names = set(header)
    seen_cells = {""}
    suffixes: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))
    names = []
    for index, cell in enumerate(header, start=1):
        name = stem = cell or f"column_{index}"
        while cell in seen_cells and name in used_names:
            name = f"{stem}_{next(suffixes[stem])}"
        seen_cells.add(cell)
        used_names.add(name)
        names.append(name)
    return names


def normalize_name(name: str) -> str:
    """Return `name` NFKC-normalized, stripped and case-folded."""
    return unicodedata.normalize("NFKC", name).strip().casefold()
