"""Defaults inferred from a target's values: the task, the classes and the positive class."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal

import numpy as np
import polars as pl

from kodachi.arrays import AnyArray
from kodachi.data.frames import SMALL_FRAME_MAX_ROWS, get_distinct_values
from kodachi.data.spellings import normalize_text, normalize_value

type Task = Literal["classification", "regression"]
type Label = str | int | float | bool

_MAX_INTEGER_CLASSES = 20
_MIN_RATING_LEVELS = 5
_MIN_COUNT_LEVELS = 4
# With this many values, class frequencies rarely have a single peak by chance.
_MIN_LONG_COUNT_LEVELS = 6
_CLASS_NAME_PATTERN = re.compile(r"(^|[\W_])(class|label|category|type|code|status|digit|id)$")
_COUNT_NAME_PATTERN = re.compile(r"^(n|num|number|count)[\W_]|(^|[\W_])(counts?|amount|quantity)$")
# (negative, positive), as `normalize_value` spells them: it maps no and yes to false and true.
_CONVENTIONAL_PAIRS = frozenset(
    {
        ("0", "1"), ("-1", "1"), ("false", "true"), ("f", "t"), ("n", "y"), ("off", "on"),
        ("negative", "positive"), ("neg", "pos"), ("absent", "present"), ("down", "up"),
    }
)  # fmt: skip
_NEGATION_PATTERN = re.compile(r"(?:not|non|no)[ _-]?(.+)")
# Case distinguishes symbols up to this length, such as letters and the genotypes AA and Aa.
_MAX_SYMBOL_LENGTH = 2


def infer_task(values: pl.Series, name: str = "") -> Task:
    """Infer the task from the non-missing `values` of the target `name`. See docs/data.md."""
    if not values.dtype.is_numeric():
        return "classification"
    if not (distinct := _find_candidate_classes(values)):
        return "regression"
    if len(distinct) <= 2 or _CLASS_NAME_PATTERN.search(name.lower()):
        return "classification"
    is_quantity = (
        _COUNT_NAME_PATTERN.search(name.lower())
        or _is_spaced_like_quantity(distinct)
        or _is_distributed_like_count(values.alias("value").value_counts().sort("value"))
    )
    return "regression" if is_quantity else "classification"


def suits_both_tasks(values: pl.Series) -> bool:
    """Return whether `values` are a few repeated whole numbers other than just 0 and 1."""
    return values.dtype.is_numeric() and not set(_find_candidate_classes(values)) <= {0, 1}


def _find_candidate_classes(values: pl.Series) -> list[int]:
    """Return the sorted distinct numbers if they are few, whole and repeated, and otherwise []."""
    if len(get_distinct_values(values.head(SMALL_FRAME_MAX_ROWS // 2))) > _MAX_INTEGER_CLASSES:
        return []
    distinct = sorted(get_distinct_values(values))
    if len(distinct) > max(2, min(_MAX_INTEGER_CLASSES, len(values) // 2)):
        return []
    is_whole = values.dtype.is_integer() or (
        values.dtype.is_float() and len(distinct) > 1 and all(map(float.is_integer, distinct))
    )
    return [int(value) for value in distinct] if is_whole else []


def _is_spaced_like_quantity(distinct: Sequence[int]) -> bool:
    """Return whether sorted integers are a rating scale or amounts, rather than class codes."""
    span, is_long = distinct[-1] - distinct[0] + 1, len(distinct) >= _MIN_RATING_LEVELS
    if span == len(distinct):
        return is_long and distinct[0] > 1
    if span <= 2 * len(distinct) or set(distinct) <= set(range(10)):  # codes, with some unused
        return False
    return is_long or len({high - low for low, high in itertools.pairwise(distinct)}) > 1


def _is_distributed_like_count(value_counts: pl.DataFrame) -> bool:
    """Return whether the frequencies, sorted by value, have one peak and then a decaying tail."""
    frequencies = value_counts["count"].to_numpy().astype(np.float64)
    is_long = len(frequencies) >= _MIN_LONG_COUNT_LEVELS
    if not (is_long or (len(frequencies) >= _MIN_COUNT_LEVELS and value_counts["value"][0] == 0)):
        return False
    peak, degrees_of_freedom = int(frequencies.argmax()), len(frequencies) - 1
    chi_square = len(frequencies) * frequencies.var() / frequencies.mean()
    is_uniform = chi_square < degrees_of_freedom + 4 * math.sqrt(2 * degrees_of_freedom)
    if is_uniform or peak == degrees_of_freedom:
        return False
    # A step against the slope is sampling noise if it is within 2.5 standard errors.
    z_scores = np.diff(frequencies) / np.sqrt(frequencies[1:] + frequencies[:-1])
    is_unimodal = (z_scores[:peak] > -2.5).all() and (z_scores[peak:] < 2.5).all()
    has_decaying_tail = (
        frequencies[-1] * (2 if is_long else 5) <= frequencies[peak + 1]
        and frequencies[-2] <= 0.6 * frequencies[peak]
    )
    return bool(is_unimodal and has_decaying_tail)


def infer_positive_code(classes: Sequence[Label], count_rows: Callable[[], AnyArray]) -> int:
    """Return the positive one of two sorted classes: by convention, else the rarer, else 1."""
    if (code := _find_conventional_positive(classes)) is not None:
        return code
    first_count, second_count = count_rows()
    return int(second_count <= first_count)


def _find_conventional_positive(classes: Sequence[Label]) -> int | None:
    keys = [normalize_value(str(label)) for label in classes]
    for code in (1, 0):
        negative, positive = keys[1 - code], keys[code]
        negation = _NEGATION_PATTERN.fullmatch(negative)
        if (negative, positive) in _CONVENTIONAL_PAIRS or (negation and negation[1] == positive):
            return code
    return None


def has_spelling_variants(labels: Collection[Label]) -> bool:
    """Return whether two of the distinct `labels` differ only in case or whitespace."""
    return len({normalize_text(str(label)) for label in labels}) < len(labels)


def merge_label_spellings(priorities: Mapping[str, float]) -> dict[str, str]:
    """Map each label to its variant of highest priority, among those of other case or spacing."""
    keys = {label: normalize_text(label) for label in priorities}
    merged = sorted(set(keys.values()))
    if len(merged) != 2 or _find_conventional_positive(merged) is None:
        keys |= {
            label: label.strip()
            for label, key in keys.items()
            if len(key) <= _MAX_SYMBOL_LENGTH or len(merged) == 1
        }
    preferred: dict[str, str] = {}
    for label in sorted(priorities, key=lambda label: (-priorities[label], label)):
        preferred.setdefault(keys[label], label)
    return {label: preferred[key] for label, key in keys.items()}
