"""The target and its label encoding."""

import functools

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Codes, Floats
from kodachi.data.encoding import as_floats, check_lossless_encoding
from kodachi.data.exposure import read_exposure
from kodachi.data.frames import SMALL_FRAME_MAX_ROWS, get_distinct_values, is_text
from kodachi.data.label_inference import Label as Label
from kodachi.data.label_inference import Task as Task
from kodachi.data.label_inference import (
    has_spelling_variants,
    infer_positive_code,
    infer_task,
    merge_label_spellings,
)
from kodachi.data.spellings import SpellingIndex
from kodachi.errors import DataError, LimitError, SettingError, format_names, format_unknown_name
from kodachi.limits import MAX_CLASSES

TASKS: tuple[Task, ...] = ("classification", "regression")
_BLOCK_ROWS = 2**15


@attrs.frozen(slots=False)
class Target:
    """The predicted column. A class's code is its index in `classes`.

    Args:
        name: The column's name.
        task: "classification" or "regression".
        classes: The sorted class labels. Empty for regression.
        dtype: The Polars dtype of the labels.
        positive: The code of the positive class. Fitting infers it for a binary target.
        exposure: The name of the exposure column, if any. A predictor's output is then a rate,
            which `Fitted` multiplies by each row's exposure.

    Examples:
        >>> kd.fit("baseline", penguins, "species").schema.target.classes
        ('Adelie', 'Chinstrap', 'Gentoo')
    """

    name: str
    task: Task = "regression"
    classes: tuple[Label, ...] = ()
    dtype: pl.DataType = attrs.field(factory=pl.Float64)
    positive: int | None = None
    exposure: str | None = None

    @property
    def n_outputs(self) -> int:
        """The number of outputs per row: one probability per class, or one value."""
        return len(self.classes) or 1

    @functools.cached_property
    def _labels(self) -> pl.Series:
        return pl.Series(self.name, self.classes, self.dtype)

    def encode(self, values: pl.Series) -> AnyArray:
        """Return int32 class codes, with -1 for an unknown label, or float64 regression values.

        Args:
            values: The target column. A label may be spelled unlike its class, as "yes" for "Yes".
        """
        if self.task == "regression":
            return _encode_regression_target(values, self.name)
        if is_text(values.dtype) == is_text(self.dtype):
            codes = self._encode_exact_labels(values)
        else:
            codes = np.full(len(values), -1, np.int32)
        if codes.min(initial=0) < 0:
            rows, codes = np.flatnonzero(codes < 0), codes.copy()
            labels = values.gather(rows).to_list()
            code_by_label = {label: self._find_class_code(label) for label in set(labels)}
            codes[rows] = [code_by_label[label] for label in labels]
        return codes

    def get_exposure(self, frame: pl.DataFrame) -> Floats | None:
        """Return each row's exposure, or None if the target has no exposure.

        Args:
            frame: A table with the exposure column.

        Raises:
            DataError: If an exposure is missing, infinite or not above 0.
        """
        return None if self.exposure is None else read_exposure(frame, self.exposure)

    def find_unknown_labels(self, values: pl.Series) -> list[Label]:
        """Return the sorted distinct labels that match no class.

        Args:
            values: The target column of a classification task.
        """
        return sorted(get_distinct_values(values.alias("").filter(self.encode(values) < 0)))

    @functools.cached_property
    def _spelling_index(self) -> SpellingIndex:
        return SpellingIndex(self.classes)

    def _find_class_code(self, label: object) -> int:
        """Return the code of the class that `label` spells, or -1."""
        texts = [str(class_label) for class_label in self.classes]
        if label in self.classes:
            return self.classes.index(label)
        for text in (str(label), str(label).strip()):
            if text in texts:
                return texts.index(text)
        code = self._spelling_index.find_code(label)
        return -1 if code is None else code

    def _encode_exact_labels(self, values: pl.Series) -> Codes:
        if is_text(self.dtype) and len(values) >= SMALL_FRAME_MAX_ROWS:
            codes = values.cast(pl.String).cast(pl.Enum(map(str, self.classes)), strict=False)
            return codes.to_physical().cast(pl.Int32).fill_null(-1).to_numpy()
        if is_text(self.dtype) or isinstance(self.dtype, pl.Int128 | pl.UInt128):
            code_by_label = {label: code for code, label in enumerate(self.classes)}
            return np.array([code_by_label.get(label, -1) for label in values.to_list()], np.int32)
        classes, labels = self._labels.to_numpy(), values.to_numpy()
        class_codes = np.empty(len(labels), np.int32)
        for start in range(0, len(labels), _BLOCK_ROWS):  # so that the temporaries stay small
            block = slice(start, start + _BLOCK_ROWS)
            nearest = np.searchsorted(classes[:-1], labels[block])
            class_codes[block] = np.where(classes[nearest] == labels[block], nearest, -1)
        return class_codes

    def decode(self, codes: Codes) -> pl.Series:
        """Return the labels of class codes, in the target's dtype.

        Args:
            codes: Indices into `classes`.
        """
        if len(codes) == 1:
            return self._labels.slice(int(codes[0]), 1)
        return self._labels[pl.Series(codes.astype(np.uint32))]

    def get_class_code(self, label: object) -> int:
        """Return the code of a class.

        Args:
            label: The class label, or its text.

        Raises:
            SettingError: If there is no such class.
        """
        if (code := self._find_class_code(label)) >= 0:
            return code
        subject = f"class of {self.name!r} called"
        raise SettingError(format_unknown_name(subject, str(label), map(str, self.classes)))


def infer_target(
    name: str,
    values: pl.Series,
    task: Task | None = None,
    positive: Label | None = None,
    *,
    merge_spellings: bool = True,
) -> Target:
    """Infer the `Target` of `values`, which must have no missing values."""
    if not (is_text(values.dtype) or values.dtype.is_numeric() or values.dtype == pl.Boolean):
        raise DataError(f"The target {name!r} is {values.dtype}. Make it numbers or text.")
    if (task or infer_task(values, name)) == "regression":
        if positive is not None:
            raise SettingError(
                f"`positive` names a class, but {name!r} is a regression target. "
                "Drop it, or pass task='classification'."
            )
        return Target(name)
    if isinstance(values.dtype, pl.Decimal):
        raise DataError(f"The classes of {name!r} are decimals. Cast them to integers or text.")
    classes = _infer_classes(name, values, merge_spellings=merge_spellings)
    target = Target(name, "classification", classes, values.dtype)
    if positive is not None:
        return attrs.evolve(target, positive=target.get_class_code(positive))
    if len(target.classes) != 2:
        return target
    code = infer_positive_code(target.classes, lambda: np.bincount(target.encode(values)))
    return attrs.evolve(target, positive=code)


def _infer_classes(name: str, values: pl.Series, *, merge_spellings: bool) -> tuple[Label, ...]:
    distinct = get_distinct_values(values)
    if merge_spellings and is_text(values.dtype) and has_spelling_variants(distinct):
        row_counts = dict(values.alias("label").value_counts().iter_rows())
        distinct = set(merge_label_spellings(row_counts).values())
    if len(distinct) == 1:
        raise DataError(
            f"The target {name!r} has only one class, {format_names(distinct)}. "
            "Give rows of at least two classes."
        )
    if len(distinct) == len(values) > 2:
        raise DataError(
            f"The target {name!r} has a different label on every row, so it looks like an ID. "
            "Choose another column or, for numbers, pass task='regression'."
        )
    if len(distinct) > MAX_CLASSES:
        raise LimitError(
            f"The target {name!r} has {len(distinct):,} classes; the limit is {MAX_CLASSES:,}. "
            "Merge rare classes or, for numbers, pass task='regression'."
        )
    return tuple(sorted(distinct))


def _encode_regression_target(values: pl.Series, name: str) -> Floats:
    if is_text(values.dtype):
        raise DataError(
            f"The target {name!r} holds text, such as {values[0]!r}, "
            "so it is not a regression target. Cast it to numbers, or pass task='classification'."
        )
    numbers = np.asarray(as_floats(values), np.float64)
    if not np.isfinite(numbers).all():
        raise DataError(f"The target {name!r} holds an infinity. Remove or replace those rows.")
    check_lossless_encoding(values, numbers, name)
    return numbers
