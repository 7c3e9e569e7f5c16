"""Validation of truth, prediction and sample weights, and their conversion to `Outcomes`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Codes, Floats, Indices
from kodachi.compiling import kernel
from kodachi.data import Label
from kodachi.data.encoding import as_floats
from kodachi.data.frames import FrameLike, as_frame, convert_pandas_series, is_missing, is_pandas
from kodachi.data.label_inference import infer_positive_code
from kodachi.data.roles import validate_weights
from kodachi.data.spellings import SpellingIndex
from kodachi.errors import (
    DataError,
    SettingError,
    UndefinedScoreError,
    format_names,
    format_unknown_name,
    warn,
)
from kodachi.protocols import Needs, Outcomes
from kodachi.scoring.label_encoding import (
    EncodedLabels,
    encode_labels,
    match_label,
    merge_true_spellings,
)

type Values = pl.Series | Sequence[Any] | AnyArray
type Prediction = Values | pl.DataFrame

# Within this factor of 1, products of weight sums neither overflow nor underflow.
_MAX_WEIGHT_SCALE = 1e50
_RANGE_TOLERANCE = 1e-6
# The column names in the output of `kodachi predict`.
_PREDICTION_NAME, _PROBABILITY_PREFIX = "prediction", "probability_"
_SUM_TOLERANCE_PER_CLASS = 0.0051  # accepts probabilities rounded to two decimals


class ScoredRows(NamedTuple):
    """The rows with a non-missing truth and a positive sample weight."""

    truth: pl.Series
    prediction: pl.Series | pl.DataFrame
    prediction_name: str
    weights: Floats | None
    rows: Indices | None
    """Their row indices in the input, or None if no row was dropped."""


def select_scored_rows(truth: Values, prediction: Prediction, weight: Values | None) -> ScoredRows:
    """Validate the inputs, and drop the rows with a missing truth or a zero weight."""
    true_values = _to_series(truth, "truth")
    prediction, name = _parse_prediction(prediction)
    weights = None if weight is None else validate_weights(_to_series(weight, "weight"), "`weight`")
    for description, values in (("prediction", prediction), ("weight", weights)):
        if values is not None and len(values) != len(true_values):
            raise DataError(
                f"The truth has {len(true_values):,} rows and the {description} has "
                f"{len(values):,}. The lengths must be equal."
            )
    rows = _find_scored_rows(true_values, weights)
    if rows is not None:
        true_values, prediction = true_values[rows], prediction[rows]
        weights = None if weights is None else weights[rows]
    if not len(true_values):
        raise DataError("There is no row with a non-missing truth and a weight above 0 to score.")
    if weights is not None and not 1 / _MAX_WEIGHT_SCALE < weights.max() < _MAX_WEIGHT_SCALE:
        weights = weights / weights.max()
    return ScoredRows(true_values, prediction, name, weights, rows)


def build_unvalidated_outcomes(truth: Values, prediction: Prediction) -> Outcomes | None:
    """Wrap two numeric Series of equal length, with null as NaN. Return None for other input."""
    if not (isinstance(truth, pl.Series) and isinstance(prediction, pl.Series)):
        return None
    if not (truth.dtype.is_numeric() and prediction.dtype.is_numeric()):
        return None
    if not len(truth) == len(prediction) > 0:
        return None
    true_values, predicted_values = (as_floats(values.alias("")) for values in (truth, prediction))
    return Outcomes(np.asarray(true_values, np.float64), np.asarray(predicted_values, np.float64))


def parse_outcomes(
    truth: Values | Outcomes,
    prediction: Prediction | None,
    needs: Needs,
    positive: Label | None,
    weight: Values | None,
) -> Outcomes:
    """Return `truth` if it is an `Outcomes`, and otherwise build one from the columns."""
    if not isinstance(truth, Outcomes):
        if prediction is None:
            raise SettingError("`prediction` is required unless `truth` is an Outcomes.")
        return build_outcomes(select_scored_rows(truth, prediction, weight), needs, positive)
    if any(argument is not None for argument in (prediction, positive, weight)):
        raise SettingError("With an Outcomes, `prediction`, `positive` and `weight` must be None.")
    return truth


def validate_probabilities(predicted: AnyArray) -> Floats:
    """Return `predicted` as a read-only float64 array, after checking that it holds probabilities.

    Args:
        predicted: An array of rows by classes. Values rounded to two decimals are accepted.

    Raises:
        DataError: A value is outside [0, 1], or a row does not sum to 1.

    Examples:
        >>> from kodachi.scoring import validate_probabilities
        >>> validate_probabilities(np.array([[0.33, 0.33, 0.33]])).shape
        (1, 3)
    """
    probabilities = np.asarray(predicted, np.float64).view()  # any layout avoids a copy
    probabilities.flags.writeable = False
    is_out_of_range, is_unnormalized = _find_violations(probabilities)
    if is_out_of_range or is_unnormalized:
        rule = "be from 0 to 1" if is_out_of_range else "sum to 1 in each row"
        raise DataError(
            f"Probabilities must {rule}. Pass the result of `predict_proba`, "
            "or choose a ranking metric, such as 'roc_auc'."
        )
    return probabilities


@kernel(allocates=False)
def _find_violations(probabilities: Floats) -> tuple[bool, bool]:
    """Return whether any value is outside [0, 1], and whether any row's sum differs from 1."""
    is_out_of_range = is_unnormalized = False
    n_rows, n_classes = probabilities.shape
    for row in range(n_rows):
        total = 0.0
        for code in range(n_classes):
            total += probabilities[row, code]
            is_out_of_range |= abs(probabilities[row, code] - 0.5) > 0.5 + _RANGE_TOLERANCE
        is_unnormalized |= abs(total - 1) > _SUM_TOLERANCE_PER_CLASS * n_classes
    return is_out_of_range, is_unnormalized


def build_outcomes(scored: ScoredRows, needs: Needs, positive: Label | None) -> Outcomes:
    """Encode `scored` as the prediction type that `needs` names."""
    if needs == "probabilities":
        return _build_probability_outcomes(scored, positive)
    prediction = scored.prediction
    if isinstance(prediction, pl.DataFrame) and _PREDICTION_NAME in prediction.columns:
        prediction = prediction.get_column(_PREDICTION_NAME)
    if isinstance(prediction, pl.DataFrame):
        if needs == "labels":
            return to_predicted_labels(_build_probability_outcomes(scored, positive))
        raise DataError("A regression metric needs the prediction as one Series, not a frame.")
    if needs == "labels":
        return _build_label_outcomes(scored.truth, prediction, scored.weights, positive)
    if positive is not None:
        raise SettingError("`positive` does not apply to a regression metric. Remove it.")
    truth = _to_finite_floats(scored.truth, "The truth")
    return Outcomes(truth, _to_finite_floats(prediction, "The prediction"), scored.weights)


def to_predicted_labels(outcomes: Outcomes) -> Outcomes:
    """Replace probabilities by their argmax. Ties go to the first class, as in `Fitted.predict`."""
    return attrs.evolve(outcomes, predicted=outcomes.predicted.argmax(axis=1).astype(np.int32))


def _parse_prediction(prediction: Prediction) -> tuple[pl.Series | pl.DataFrame, str]:
    """Return a single column and its name, or a multi-column frame and an empty name."""
    if hasattr(prediction, "columns"):
        frame = as_frame(cast("FrameLike", prediction), list(map(str, prediction.columns)))
        if frame.width != 1:
            return frame, ""
        prediction = frame.to_series()
    return _to_series(prediction, "prediction"), str(getattr(prediction, "name", None) or "")


def _to_series(values: Any, description: str) -> pl.Series:
    """Convert `values` to an unnamed Series, since Polars can parse a name as a regex."""
    if isinstance(values, pl.Series):
        return values.alias("")
    if is_pandas(values, "Series"):
        return convert_pandas_series(values)
    if isinstance(values, str):
        raise DataError(f"The {description} must be a Series, not a name. Write frame[{values!r}].")
    if len(shape := getattr(values, "shape", ())) > 1 and shape[1:] != (1,):
        raise DataError(
            f"The {description} has {len(shape)} dimensions. Pass one column or, for "
            "probabilities, a Polars frame with a column named after each class."
        )
    if hasattr(values, "columns"):
        values = as_frame(values, list(map(str, values.columns))).to_series()
    elif isinstance(values, np.ndarray):
        values = values.ravel().tolist() if values.dtype == object else values.ravel()
    try:
        return pl.Series(values=values, strict=False).alias("")
    except TypeError, ValueError, pl.exceptions.PolarsError:
        raise DataError(
            f"The {description} must be a Series; got {type(values).__name__}."
        ) from None


def _find_scored_rows(truth: pl.Series, weights: Floats | None) -> Indices | None:
    """Return the indices of the rows to score, or None for all rows."""
    is_scored = None if weights is None or weights.all() else weights > 0
    if _has_missing(truth):
        has_truth = ~is_missing(truth).to_numpy()
        warn(
            f"Left out {np.count_nonzero(~has_truth):,} of {len(truth):,} rows that have no truth."
        )
        is_scored = has_truth if is_scored is None else is_scored & has_truth
    return None if is_scored is None else np.flatnonzero(is_scored)


def _has_missing(values: pl.Series) -> bool:
    if values.has_nulls():
        return True
    return values.dtype.is_float() and bool(np.isnan(values.to_numpy().max(initial=0)))


def _require_present(values: pl.Series, description: str) -> None:
    if _has_missing(values):
        raise DataError(
            f"{description} is missing on {is_missing(values).sum():,} of {len(values):,} rows. "
            "Fill those values, or drop those rows from both the truth and the prediction."
        )


def _to_finite_floats(values: pl.Series, description: str) -> Floats:
    if not (values.dtype.is_numeric() or values.dtype == pl.Boolean):
        raise DataError(
            f"{description} is {values.dtype}, but this metric needs numbers. "
            "Pass values or probabilities, or choose a metric for labels, such as 'accuracy'."
        )
    numbers = np.asarray(as_floats(values), np.float64)
    if not np.isfinite(numbers).all():
        _require_present(values, description)
        raise DataError(f"{description} contains infinite values. Remove or replace them.")
    return numbers


def _build_label_outcomes(
    truth: pl.Series, prediction: pl.Series, weights: Floats | None, positive: Label | None
) -> Outcomes:
    _require_present(prediction, "The prediction")
    encoded_truth = encode_labels(truth, "The truth")
    encoded_prediction = encode_labels(prediction, "The prediction")
    encoded_truth = merge_true_spellings(encoded_truth, encoded_prediction.labels)
    true_labels = encoded_truth.labels
    predicted_labels = [match_label(label, true_labels) for label in encoded_prediction.labels]
    for label in set(predicted_labels).difference(true_labels):
        if isinstance(label, float) and not label.is_integer():
            raise DataError(
                f"The prediction value {label} is not a class, but this metric needs labels. "
                "Pass the result of `predict`, or choose a metric such as 'roc_auc'."
            )
    classes, positive_code = _resolve_classes(true_labels, predicted_labels, positive)
    is_disjoint = set(predicted_labels).isdisjoint(true_labels)
    if is_disjoint and min(len(predicted_labels), len(true_labels)) > 1:
        warn(
            f"The truth's labels ({format_names(true_labels[:3])}) and the prediction's "
            f"({format_names(predicted_labels[:3])}) are disjoint, so every row is misclassified."
        )
    code_by_label = {label: code for code, label in enumerate(classes)}
    codes = encoded_truth.remap_codes([code_by_label[label] for label in true_labels])
    return Outcomes(
        codes,
        encoded_prediction.remap_codes([code_by_label[label] for label in predicted_labels]),
        weights,
        len(classes),
        _infer_positive_code(classes, codes) if positive is None else positive_code,
        classes,
    )


def _infer_positive_code(classes: Sequence[Label], truth: Codes) -> int | None:
    if len(classes) != 2:
        return None
    return infer_positive_code(classes, lambda: np.bincount(truth, minlength=2))


def _build_probability_outcomes(scored: ScoredRows, positive: Label | None) -> Outcomes:
    prediction, encoded_truth = scored.prediction, encode_labels(scored.truth, "The truth")
    if isinstance(prediction, pl.Series):
        return _build_binary_outcomes(scored, prediction, encoded_truth, positive)
    columns = _get_probability_columns(prediction, encoded_truth.labels)
    encoded_truth = merge_true_spellings(encoded_truth, list(columns))
    true_labels = encoded_truth.labels
    column_by_label = {match_label(name, true_labels): column for name, column in columns.items()}
    for label in set(true_labels).difference(column_by_label):
        message = format_unknown_name("probability column", str(label), prediction.columns)
        raise DataError(f"{message} Every class of the truth needs one.")
    classes, positive_code = _resolve_classes(
        true_labels, list(column_by_label), positive, has_all_classes=True
    )
    probabilities = np.array(
        [_to_finite_floats(column_by_label[c], f"The probability of {c!r}") for c in classes]
    )
    codes = encoded_truth.remap_codes([classes.index(label) for label in true_labels])
    if positive is None:
        positive_code = _infer_positive_code(classes, codes)
    return Outcomes(codes, probabilities.T, scored.weights, len(classes), positive_code, classes)


def _get_probability_columns(frame: pl.DataFrame, labels: Sequence[Label]) -> dict[str, pl.Series]:
    """Return the columns by class name: all of them, or those named `probability_<class>`."""
    columns = {column.name: column.alias("") for column in frame}
    prefixed = {
        name.removeprefix(_PROBABILITY_PREFIX): column
        for name, column in columns.items()
        if name.startswith(_PROBABILITY_PREFIX) and name not in labels
    }
    return prefixed or columns


def _build_binary_outcomes(
    scored: ScoredRows, prediction: pl.Series, encoded_truth: EncodedLabels, positive: Label | None
) -> Outcomes:
    """Return the outcomes for one column of probabilities, whose name may give its class."""
    name, encoded_truth = scored.prediction_name, merge_true_spellings(encoded_truth, [])
    true_labels = encoded_truth.labels
    classes, positive_code = _resolve_classes(true_labels, [], positive)
    if len(classes) > 2:
        raise DataError(
            f"The truth has {len(classes)} classes, so one column of probabilities is not enough. "
            "Pass the truth first, then the frame from `predict_proba`."
        )
    codes = encoded_truth.remap_codes([classes.index(label) for label in true_labels])
    default_code = _infer_positive_code(classes, codes) if positive is None else positive_code
    if default_code is None:
        raise UndefinedScoreError("the truth has one class, and `positive` is not set")
    named_code = SpellingIndex(classes).find_code(name.removeprefix(_PROBABILITY_PREFIX))
    if (
        name
        and named_code is not None
        and (name.startswith(_PROBABILITY_PREFIX) or named_code == default_code)
    ):
        column_code, positive_code = named_code, default_code
    else:  # the meaning of a bare array must not depend on the class frequencies
        column_code = positive_code = 1 if positive_code is None else positive_code
        # A class name alone is ambiguous, because `1 - series` keeps the name of `series`.
        if name and named_code not in (None, column_code):
            raise DataError(
                f"The prediction is named {name!r}, but the positive class is "
                f"{classes[column_code]!r}. If it is the probability of {name!r}, "
                "pass that as `positive`; otherwise rename it."
            )
    probabilities = np.empty((2, len(prediction)))
    probabilities[column_code] = _to_finite_floats(prediction, "The prediction")
    np.subtract(1.0, probabilities[column_code], out=probabilities[1 - column_code])
    return Outcomes(codes, probabilities.T, scored.weights, 2, positive_code, classes)


def _resolve_classes(
    true_labels: Sequence[Label],
    predicted_labels: Sequence[Label],
    positive: Label | None,
    *,
    has_all_classes: bool = False,
) -> tuple[tuple[Label, ...], int | None]:
    """Return the sorted classes and the code of `positive`, if it is given.

    If only one label occurs and `has_all_classes` is False, the second class is `positive`, or else
    the complement of a 0 or 1 label.
    """
    labels = {*true_labels, *predicted_labels}
    if len({isinstance(label, str) for label in labels}) > 1:
        raise DataError(
            f"The truth's labels ({format_names(true_labels)}) and the prediction's "
            f"({format_names(predicted_labels)}) mix text and numbers. Map one set onto the other."
        )
    positive_label = None if positive is None else match_label(positive, sorted(labels))
    if len(labels) == 1 and not has_all_classes:
        is_text = isinstance(true_labels[0], str)
        if positive_label is not None and isinstance(positive_label, str) == is_text:
            labels.add(positive_label)
        if len(labels) == 1 and true_labels[0] in (0, 1):
            labels.add(type(true_labels[0])(not true_labels[0]))
    classes = tuple(sorted(labels))
    if positive_label is None:
        return classes, None
    if positive_label not in classes:
        raise SettingError(format_unknown_name("class called", str(positive), map(str, classes)))
    return classes, classes.index(positive_label)
