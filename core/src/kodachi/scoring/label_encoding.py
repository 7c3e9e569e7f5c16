"""Label encoding: converts label columns to class codes, matching by value or string form."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Codes
from kodachi.data import Label
from kodachi.data.frames import SMALL_FRAME_MAX_ROWS, is_text
from kodachi.data.label_inference import has_spelling_variants, merge_label_spellings
from kodachi.errors import DataError, LimitError
from kodachi.limits import MAX_CLASSES

_MAX_LABELS_FOR_LINEAR_SEARCH = 4
_MAX_EXACT_FLOAT32_INTEGER = 2**24
_BOOLEAN_BY_STRING = {"false": False, "true": True}


class EncodedLabels(NamedTuple):
    """A column's distinct labels, and each row's index into them."""

    labels: list[Label]
    codes: Codes

    def remap_codes(self, new_codes: Sequence[int]) -> Codes:
        """Return the row codes with each code `i` replaced by `new_codes[i]`."""
        if list(new_codes) == list(range(len(new_codes))):
            return self.codes
        return np.array(new_codes, np.int32).take(self.codes)


def encode_labels(values: pl.Series, description: str) -> EncodedLabels:
    """Encode a column without missing values. `description` names it in error messages."""
    dtype = values.dtype
    if isinstance(dtype, pl.Enum):
        physical_codes, codes = _encode_numbers(values.to_physical().to_numpy(), description)
        return EncodedLabels([dtype.categories[int(code)] for code in physical_codes], codes)
    if is_text(dtype):
        return _encode_strings(values.cast(pl.String), description)
    if isinstance(dtype, pl.Int128 | pl.UInt128):  # NumPy has no such type
        labels, codes = _encode_strings(values.cast(pl.String), description)
        return EncodedLabels([int(label) for label in labels], codes)
    if dtype.is_integer() or dtype.is_float() or dtype == pl.Boolean:
        return _encode_numbers(values.to_numpy(), description)
    raise DataError(f"{description} is {dtype}. Labels must be text, numbers or Booleans.")


def merge_true_spellings(truth: EncodedLabels, predicted_labels: Sequence[Label]) -> EncodedLabels:
    """Merge labels such as "Yes" and "yes" as a fit does, preferring the prediction's spelling."""
    labels = {*truth.labels, *predicted_labels}
    is_all_text = all(isinstance(label, str) for label in labels)
    if not (is_all_text and has_spelling_variants(labels)):
        return truth
    priorities = dict(zip(map(str, truth.labels), np.bincount(truth.codes).tolist(), strict=True))
    spellings = merge_label_spellings(
        priorities | dict.fromkeys(map(str, predicted_labels), math.inf)
    )
    renamed = [
        label if label in predicted_labels else spellings[str(label)] for label in truth.labels
    ]
    merged = sorted(set(renamed))
    return EncodedLabels(merged, truth.remap_codes([merged.index(label) for label in renamed]))


def match_label(label: Label, known_labels: Sequence[Label]) -> Label:
    """Convert `label` to the type of `known_labels`, such as "1" to 1 or 1 to "1"."""
    if label in known_labels:
        return known_labels[known_labels.index(label)]
    if not isinstance(known_labels[0], str):
        return _parse_label(label) if isinstance(label, str) else label
    if isinstance(label, str):
        return label
    candidates = (text for text in (str(label), *known_labels) if text in known_labels)
    return next((text for text in candidates if _parse_label(str(text)) == label), label)


def _parse_label(text: str) -> Label:
    try:
        return int(text) if text.removeprefix("-").isdecimal() else float(text)
    except ValueError:
        return _BOOLEAN_BY_STRING.get(text.casefold(), text)


def _encode_numbers(numbers: AnyArray, description: str) -> EncodedLabels:
    minimum, maximum = numbers.min().item(), numbers.max().item()
    if numbers.dtype.kind != "f" and maximum - minimum <= 1:
        return EncodedLabels(sorted({minimum, maximum}), (numbers != minimum).astype(np.int32))
    if maximum - minimum < MAX_CLASSES and max(-minimum, maximum) < _MAX_EXACT_FLOAT32_INTEGER:
        integers = numbers.astype(np.int32)
        if numbers.dtype.kind != "f" or (integers == numbers).all():
            return _encode_offsets(integers - np.int32(minimum), minimum)
    distinct = np.unique(numbers)
    _check_class_count(len(distinct), description)
    return EncodedLabels(distinct.tolist(), distinct.searchsorted(numbers).astype(np.int32))


def _encode_offsets(offsets: Codes, minimum: float) -> EncodedLabels:
    is_present = np.bincount(offsets[:SMALL_FRAME_MAX_ROWS], minlength=offsets.max() + 1) > 0
    if not is_present.all():
        is_present = np.bincount(offsets) > 0
    labels: list[Label] = [minimum + offset for offset in np.flatnonzero(is_present).tolist()]
    return EncodedLabels(
        labels, EncodedLabels(labels, offsets).remap_codes((is_present.cumsum() - 1).tolist())
    )


def _encode_strings(strings: pl.Series, description: str) -> EncodedLabels:
    """Encode strings. The first rows usually contain every label, which saves a full pass."""
    first_rows = strings.head(SMALL_FRAME_MAX_ROWS).to_list()
    labels = sorted(set(first_rows))
    if len(strings) <= SMALL_FRAME_MAX_ROWS:
        code_by_label = {label: code for code, label in enumerate(labels)}
        return EncodedLabels(
            labels, np.array([code_by_label[text] for text in first_rows], np.int32)
        )
    codes = _find_codes(strings, labels)
    if codes.min() < 0:
        unseen_labels = strings.filter(pl.Series(codes < 0)).unique()
        _check_class_count(len(labels) + len(unseen_labels), description)
        labels = sorted(labels + unseen_labels.to_list())
        codes = _find_codes(strings, labels)
    return EncodedLabels(labels, codes)


def _find_codes(strings: pl.Series, labels: Sequence[str]) -> Codes:
    """Return each string's index in `labels`, or -1 if it is absent."""
    if len(labels) > _MAX_LABELS_FOR_LINEAR_SEARCH:
        codes = strings.cast(pl.Enum(labels), strict=False).to_physical()
        return codes.cast(pl.Int32).fill_null(-1).to_numpy()
    small_codes = np.full(len(strings), -1, np.int8)
    for code, label in enumerate(labels):
        small_codes += (strings == label).to_numpy().view(np.int8) * np.int8(code + 1)
    return small_codes.astype(np.int32)


def _check_class_count(count: int, description: str) -> None:
    if count > MAX_CLASSES:
        raise LimitError(
            f"{description} has {count:,} different labels; the limit is {MAX_CLASSES:,}. "
            "If it holds scores or continuous values, choose a ranking or regression metric."
        )
