"""Column roles (target, weight, exposure, group, time), and construction of a `Dataset`."""

from collections.abc import Collection, Iterable

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import Booleans, Floats, Indices
from kodachi.data.columns import infer_column, infer_column_kind
from kodachi.data.dataset import Dataset, normalize_weights
from kodachi.data.encoding import as_floats, check_lossless_encoding, encode_frame
from kodachi.data.exposure import check_counts, read_exposure
from kodachi.data.features import Features
from kodachi.data.frames import FrameLike, as_frame, get_column, is_pandas, is_text
from kodachi.data.target import TASKS, Label, Target, Task, infer_target
from kodachi.errors import DataError, LimitError, SettingError, warn
from kodachi.limits import MAX_COLUMNS
from kodachi.runtime import Context
from kodachi.settings import make_validator, one_of


def _to_name_tuple(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _is_string(value: object) -> bool:
    return isinstance(value, str)


_validate_name = make_validator(_is_string, "the name of one column")
_validate_optional_name = make_validator(_is_string, "the name of one column", or_none=True)


@attrs.frozen
class ColumnRoles:
    """The names of the columns with special roles. `time` and all others are features."""

    target: str = attrs.field(validator=_validate_name)
    task: Task | None = attrs.field(default=None, validator=one_of(*TASKS, None))
    positive: Label | None = None
    weight: str | None = attrs.field(default=None, validator=_validate_optional_name)
    ignore: tuple[str, ...] = attrs.field(default=(), converter=_to_name_tuple)
    group: str | None = attrs.field(default=None, validator=_validate_optional_name)
    time: str | None = attrs.field(default=None, validator=_validate_optional_name)
    exposure: str | None = attrs.field(default=None, validator=_validate_optional_name)
    encoding_version: int = attrs.field(default=2, kw_only=True, eq=False)
    """1 for a run directory of release 0.1, whose stored results need that release's encoding.

    There, every string column is categorical, label spellings are not merged, and a pandas
    categorical of numbers is numeric.
    """

    def __attrs_post_init__(self) -> None:
        if self.exposure is None:
            return
        if self.task == "classification" or self.positive is not None:
            raise SettingError(
                "`exposure` applies to counts and amounts, not to classes. Drop it, or drop "
                "`task` and `positive`."
            )
        if self.exposure == self.weight:
            raise SettingError(
                f"{self.weight!r} is both `exposure` and `weight`, so it would count twice. "
                "Drop `weight`."
            )

    def convert_table(self, table: FrameLike) -> pl.DataFrame:
        """Return `table` in Polars. A pandas categorical with a special role keeps its values."""
        roles = self.target, self.weight, self.time, self.exposure
        names = [name for name in roles if name is not None]
        if self.encoding_version == 1 and is_pandas(table, "DataFrame"):
            names = list(map(str, getattr(table, "columns", ())))
        return as_frame(table, set(names))

    def select_usable_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Drop the rows that have a missing target (with a warning) or weight 0."""
        return self.select_indexed_rows(frame)[0]

    def select_indexed_rows(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, Indices | None]:
        """Return the usable rows and their indices in `frame`, or None if no row is dropped."""
        if frame.width > MAX_COLUMNS:
            raise LimitError(
                f"The table has {frame.width:,} columns; the limit is {MAX_COLUMNS:,}."
            )
        if self.target in (self.weight, self.group, self.time, self.exposure):
            raise SettingError(f"The target {self.target!r} cannot also have another role.")
        usable = _is_present(get_column(frame, self.target))
        if not usable.any():
            raise DataError(f"No row has a value in the target {self.target!r}.")
        if unlabeled_count := np.count_nonzero(~usable):
            warn(
                f"Left out {unlabeled_count:,} of {frame.height:,} rows "
                f"that have no {self.target!r}."
            )
        if (weights := self.get_weights(frame)) is not None:
            usable = usable & (weights > 0)
            if not usable.any():
                raise DataError(
                    f"Every weight in {self.weight!r} is 0. At least one must be positive."
                )
        if self.exposure is not None:
            get_column(frame, self.exposure)  # raises with a suggestion for a misspelled name
            read_exposure(frame, self.exposure, usable)
            check_counts(get_column(frame, self.target), self.target, usable)
        if usable.all():
            return frame, None
        return frame.filter(pl.Series(usable)), np.flatnonzero(usable)

    def infer_target(self, frame: pl.DataFrame) -> Target:
        if self.exposure is not None:
            return Target(self.target, exposure=self.exposure)
        values, merge = get_column(frame, self.target), self.encoding_version > 1
        return infer_target(self.target, values, self.task, self.positive, merge_spellings=merge)

    def build_dataset(
        self,
        frame: pl.DataFrame,
        target: Target,
        auxiliary: Collection[str] = (),
        context: Context | None = None,
    ) -> Dataset:
        """Infer the schema from the usable rows in `frame` only, and encode them."""
        y, weights = target.encode(get_column(frame, self.target)), self.get_weights(frame)
        if (exposure := target.get_exposure(frame)) is not None:
            y = y / exposure
            weights = exposure if weights is None else weights / weights.max() * exposure
        return Dataset(
            self._build_features(frame, self.get_feature_names(frame, auxiliary), context),
            target,
            y,
            normalize_weights(weights),
            groups=self.get_groups(frame),
            time=self.get_times(frame),
            auxiliary=self._build_features(frame, auxiliary, context) if auxiliary else None,
            exposure=exposure,
        )

    def get_feature_names(self, frame: pl.DataFrame, auxiliary: Collection[str] = ()) -> list[str]:
        for name in self.ignore:
            get_column(frame, name)  # raises, so that a misspelled column is not used as a feature
        reserved = {self.target, self.weight, self.exposure, self.group, *self.ignore, *auxiliary}
        if names := [name for name in frame.columns if name not in reserved]:
            return names
        raise DataError(f"No column is left to predict {self.target!r} from. Add a feature.")

    def get_weights(self, frame: pl.DataFrame) -> Floats | None:
        if self.weight is None:
            return None
        return validate_weights(
            get_column(frame, self.weight), f"The weight column {self.weight!r}"
        )

    def get_groups(self, frame: pl.DataFrame) -> Indices | None:
        return None if self.group is None else _compute_dense_ranks(frame, self.group, "group")

    def get_times(self, frame: pl.DataFrame) -> Indices | None:
        if self.time is not None and is_text(get_column(frame, self.time).dtype):
            raise DataError(f"The time column {self.time!r} is text. Parse it as dates or numbers.")
        return None if self.time is None else _compute_dense_ranks(frame, self.time, "time")

    def _build_features(
        self, frame: pl.DataFrame, names: Iterable[str], context: Context | None
    ) -> Features:
        frame_columns = dict(zip(frame.columns, frame.get_columns(), strict=True))
        selected = {
            name: frame_columns[name] if name in frame_columns else get_column(frame, name)
            for name in names
        }
        columns = tuple(
            infer_column(name, values, detect_text=self.encoding_version > 1)
            for name, values in selected.items()
        )
        features = encode_frame(frame, columns, context).features
        for index, (name, values) in enumerate(selected.items()):
            check_lossless_encoding(values, features.get_stored_column(index), name)
        return features


def validate_weights(values: pl.Series, subject: str) -> Floats:
    """Return `values` as finite, non-negative float64. Error messages start with `subject`."""
    if not (values.dtype.is_numeric() or values.dtype == pl.Boolean):
        raise DataError(f"{subject} is {values.dtype}. Weights must be numbers.")
    weights = np.asarray(as_floats(values), np.float64)
    for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
        raise DataError(
            f"{subject} holds {values[int(row)]} at row {row}. "
            "Weights must be present, finite and not negative."
        )
    return weights


def _is_present(values: pl.Series) -> Booleans:
    if values.dtype.is_float():
        return np.asarray(~np.isnan(values.to_numpy()))
    return values.is_not_null().to_numpy() if values.has_nulls() else np.ones(len(values), np.bool_)


def _compute_dense_ranks(frame: pl.DataFrame, name: str, role: str) -> Indices:
    values = get_column(frame, name)
    if missing := np.count_nonzero(~_is_present(values)):
        raise DataError(
            f"The {role} column {name!r} is missing on {missing:,} rows. Fill or drop those rows."
        )
    comparable = (
        values.cast(pl.String) if infer_column_kind(name, values.dtype) == "category" else values
    )
    return comparable.rank("dense").to_numpy().astype(np.int64) - 1
