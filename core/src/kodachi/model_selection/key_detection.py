"""Finds columns that identify an entity with several rows (keys) or a single row (identifiers)."""

import re
from collections.abc import Mapping

import numpy as np
import polars as pl

from kodachi.arrays import Indices
from kodachi.data.columns import infer_column
from kodachi.data.frames import is_missing, is_text
from kodachi.model_selection.target_agreement import TargetAgreement, pair_equal_rows

MIN_UNIQUE_FRACTION = 0.95
MAX_SAMPLE_ROWS = 50_000

_ID_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])(u?u?id|key|idx)$|^id[\W_])|[a-z](Id|ID)$")
_ENTITY_NAME_PATTERN = re.compile(
    r"(?i)(patient|participant|person|user|customer|client|speaker)"
    r"[\W_]?(id|no|nr|nbr|num|number|code|name|#)?"
)
# These also name measurements ("price_index"), so they count only if the values are unique.
_SERIAL_NAME_PATTERN = re.compile(r"(?i)(^|[\W_])(index|number|no|nr)$")

_MIN_KEYS = 20
_MIN_NAMED_KEYS = 10
_MIN_REPEAT_FRACTION = 0.1
# Upper limits on the disagreement ratio of the target within a key.
_CONSTANT_RATIO = 0.02
_REPEATED_MEASURES_RATIO = 0.25
_CLUSTERED_RATIO = 0.5
_MIN_RATIO_BETWEEN_KEYS = 0.5
_MIN_STANDARD_ERRORS = 4
# Categories such as job titles have a few dominant values, and entities do not.
_MIN_EFFECTIVE_KEY_FRACTION = 0.25
_MIN_BALANCED_FRACTION = 0.75
_MAX_FINGERPRINT_RATIO = 0.25
_MAX_FINGERPRINT_COLUMNS = 32

_MIN_IDENTIFIER_ROWS = 20
# The maximum mean step between the values of a counter: in any order, and in file order.
_MAX_COUNTER_STEP = 1.25
_MAX_SORTED_COUNTER_STEP = 4


def has_id_name(name: str) -> bool:
    return bool(_ID_NAME_PATTERN.search(name) or _ENTITY_NAME_PATTERN.fullmatch(name))


def is_discrete(values: pl.Series) -> bool:
    """Return whether `values` are text or whole numbers, which pandas may store as floats."""
    if values.dtype.is_float():
        return all((each.round() == each).all() for each in (values.head(), values))
    return values.dtype.is_integer() or is_text(values.dtype)


def sample_rows(n_rows: int) -> Indices:
    """Return at most `MAX_SAMPLE_ROWS` random row indices, in increasing order."""
    if n_rows <= MAX_SAMPLE_ROWS:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(0).choice(n_rows, MAX_SAMPLE_ROWS, replace=False))


def encode_key(values: pl.Series) -> Indices:
    """Return the dense rank of each value. Each missing value gets a negative code of its own."""
    comparable = values.cast(pl.String) if is_text(values.dtype) else values
    ranks = comparable.rank("dense").fill_null(0).to_numpy().astype(np.int64)
    return np.where(is_missing(values).to_numpy(), -1 - np.arange(len(values)), ranks)


def find_key(
    columns: Mapping[str, pl.Series], target: TargetAgreement, *, require_constant: bool
) -> str | None:
    """Return the column that names the entities whose targets a model could memorize.

    With `require_constant`, an entity whose target varies does not count.
    """
    sample = sample_rows(len(target.values))
    sampled_columns = {name: values[sample] for name, values in columns.items()}
    target = target.take(sample)
    priorities = {}
    for name, values in sampled_columns.items():
        min_keys = _MIN_NAMED_KEYS if has_id_name(name) else _MIN_KEYS
        if not is_discrete(values) or values.n_unique() < min_keys:
            continue
        codes = encode_key(values)
        pairs = pair_equal_rows(codes)
        ratio = target.compute_ratio(*pairs)
        noise_limit = 1 - _MIN_STANDARD_ERRORS / np.sqrt(len(pairs[0]) + 1)
        constant_limit = _CONSTANT_RATIO if target.is_classification else 0
        if not ratio <= min(constant_limit if require_constant else _CLUSTERED_RATIO, noise_limit):
            continue
        n_keys, n_present = columns[name].n_unique(), columns[name].count()
        if n_present - n_keys < _MIN_REPEAT_FRACTION * len(columns[name]):
            continue
        other_columns = [each for other, each in sampled_columns.items() if other != name]
        is_category = n_present > 2 * n_keys**2  # new rows will have known values
        if has_id_name(name) or (
            not is_category and _is_entity(values, columns[name], other_columns, target)
        ):
            priorities[name] = has_id_name(name), is_text(values.dtype), -ratio, n_keys
    return max(priorities, key=priorities.__getitem__, default=None)


def is_row_identifier(name: str, values: pl.Series, sampling_fraction: float) -> bool:
    """Return whether `values`, which are `sampling_fraction` of a column, number the rows."""
    if len(values) < _MIN_IDENTIFIER_ROWS or not is_discrete(values):
        return False
    present = values.filter(~is_missing(values))
    head = present.head(MAX_SAMPLE_ROWS // 10)  # rejects most columns at little cost
    if len(present) < _MIN_IDENTIFIER_ROWS or any(
        each.n_unique() < MIN_UNIQUE_FRACTION * len(each) for each in (head, present)
    ):
        return False
    if has_id_name(name) or _SERIAL_NAME_PATTERN.search(name):
        return True
    if is_text(values.dtype):
        return infer_column(name, head).kind == "identifier"
    numbers = present.cast(pl.Float64).to_numpy()
    steps = np.diff(numbers)
    is_sorted = (steps > 0).all() or (steps < 0).all()
    max_step = _MAX_SORTED_COUNTER_STEP if is_sorted else _MAX_COUNTER_STEP
    return bool(np.ptp(numbers) * sampling_fraction <= max_step * len(numbers))


def _is_entity(
    values: pl.Series,
    all_values: pl.Series,
    other_columns: list[pl.Series],
    target: TargetAgreement,
) -> bool:
    """Tell a key from a category or a measurement. All but `all_values` are a sample of rows."""
    sizes = all_values.filter(~is_missing(all_values)).unique_counts().to_numpy().astype(np.int64)
    if sizes.sum() ** 2 / (sizes**2).sum() < _MIN_EFFECTIVE_KEY_FRACTION * len(sizes):
        return False
    is_balanced = np.mean(sizes == np.median(sizes)) >= _MIN_BALANCED_FRACTION
    is_contiguous = all_values.drop_nulls().rle_id().n_unique() == len(sizes)
    codes = encode_key(values)
    pairs = pair_equal_rows(codes)
    ratio = target.compute_ratio(*pairs)
    if is_balanced and is_contiguous and target.is_classification and ratio <= _CONSTANT_RATIO:
        return True  # even if the keys were assigned class by class
    # Adjacent values of a measurement have similar targets, and those of a key do not.
    distinct_codes, first_rows = np.unique(codes, return_index=True)
    rows = first_rows[distinct_codes >= 0]
    if (
        values.dtype.is_numeric()
        and target.compute_ratio(rows[:-1], rows[1:]) < _MIN_RATIO_BETWEEN_KEYS
    ):
        return False
    return ratio <= _CONSTANT_RATIO or (
        ratio <= _REPEATED_MEASURES_RATIO
        and bool(is_balanced or is_contiguous or _has_fingerprint(pairs, other_columns))
    )


def _has_fingerprint(pairs: tuple[Indices, Indices], columns: list[pl.Series]) -> bool:
    """Return whether another column is nearly constant within each key, as an attribute is."""
    numeric_columns = [values for values in columns if values.dtype.is_numeric()]
    for values in numeric_columns[:_MAX_FINGERPRINT_COLUMNS]:
        numbers = values.cast(pl.Float64).to_numpy()
        attribute = TargetAgreement.from_truth(numbers, is_classification=False)
        if attribute.compute_ratio(*pairs) <= _MAX_FINGERPRINT_RATIO:
            return True
    return False
