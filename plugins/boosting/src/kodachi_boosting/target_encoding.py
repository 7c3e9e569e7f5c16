"""Cross-fitted target encoding of high-cardinality categorical features."""

from typing import Self

import attrs
import numpy as np

from kodachi.arrays import AnyArray, Booleans, Codes, Floats, Indices
from kodachi.data import Column, Dataset, Features, Schema
from kodachi.graph import Expression, concatenate
from kodachi.protocols import State

_N_FOLDS = 8
# Each category's mean is smoothed with this many rows of the overall mean.
_SMOOTHING_ROWS = 5.0
_MAX_ENCODED_CLASSES = 32


@attrs.frozen(eq=False)
class TargetEncoder:
    """Appends columns that hold the smoothed mean target of each row's category."""

    source_columns: Codes
    means: Floats
    """One lookup table per encoded column, concatenated: each category, then missing values."""
    offsets: Indices

    @classmethod
    def from_means(cls, source_columns: Codes, means: Floats, columns: tuple[Column, ...]) -> Self:
        table_sizes = [len(columns[source].categories) + 1 for source in source_columns]
        return cls(source_columns, means, np.cumsum([0, *table_sizes]))

    def get_encoded_columns(self, columns: tuple[Column, ...]) -> tuple[Column, ...]:
        names = (columns[source].name for source in self.source_columns)
        return tuple(Column(f"mean target by {name}") for name in names)

    def transform(self, features: Features) -> Features:
        if not len(self.source_columns):
            return features
        values = [features.get_stored_column(index) for index in range(features.n_columns)]
        for index, source in enumerate(self.source_columns):
            table = self.means[self.offsets[index] : self.offsets[index + 1]]
            values.append(table[_get_category_codes(features, source)])
        return Features(features.columns + self.get_encoded_columns(features.columns), values)

    def transform_row(self, values: Floats) -> Floats:
        if not len(self.source_columns):
            return values
        indices = np.fmin(self.offsets[:-1] + values[self.source_columns], self.offsets[1:] - 1)
        return np.concatenate([values, self.means[indices.astype(np.intp)]])

    def transform_expression(self, inputs: Expression) -> Expression:
        tables = np.split(self.means, self.offsets[1:])[:-1]
        encoded = map(Expression.lookup, inputs[self.source_columns], tables, strict=True)
        return concatenate([inputs, *encoded])

    def transform_schema(self, schema: Schema) -> Schema:
        return Schema(schema.columns + self.get_encoded_columns(schema.columns), schema.target)

    def merge_contributions(self, contributions: Floats) -> Floats:
        """Add each encoded column's contribution, along the last axis, to its source column's."""
        n_columns = contributions.shape[-1] - len(self.source_columns)
        for encoded, source in enumerate(self.source_columns, n_columns):
            contributions[..., source] += contributions[..., encoded]
        return contributions[..., :n_columns]

    def to_arrays(self) -> dict[str, AnyArray]:
        return {"statistic_sources": self.source_columns, "statistic_means": self.means}

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        source_columns = state.array("statistic_sources", np.int32, None)
        means = state.array("statistic_means", np.float64, None)
        categorical = [index for index, column in enumerate(schema.columns) if column.is_category]
        state.require(
            np.isin(source_columns, categorical).all(),
            "'statistic_sources' refers to a column that is not categorical",
        )
        encoder = cls.from_means(source_columns, means, schema.columns)
        state.require(
            encoder.offsets[-1] == len(means),
            f"'statistic_means' has {len(means):,} values, expected {encoder.offsets[-1]:,}",
        )
        return encoder


def fit_target_encoder(
    data: Dataset, is_train: Booleans, max_bins: int, rng: np.random.Generator
) -> tuple[TargetEncoder, Features]:
    """Encode each column with more than `max_bins` categories. Return the encoded columns too.

    In those columns a training row has its out-of-fold mean, so its own target cannot leak. Any
    other row has the mean over all training rows, as at prediction time.
    """
    features = data.features
    high_cardinality = [
        index for index, column in enumerate(features.columns) if len(column.categories) > max_bins
    ]
    source_columns, means, encoded_values = [], [np.empty(0)], []
    if high_cardinality:
        weights = data.mass * is_train
        if data.groups is None:
            groups = np.arange(data.n_rows)
        else:
            groups = np.unique(data.groups, return_inverse=True)[1]
        folds = np.where(is_train, rng.permutation(groups.max() + 1)[groups] % _N_FOLDS, _N_FOLDS)
        for source in high_cardinality:
            n_codes = len(features.columns[source].categories) + 1
            flat_indices = folds * n_codes + _get_category_codes(features, source)
            weight_sums = _sum_out_of_fold(flat_indices, weights, n_codes) + _SMOOTHING_ROWS
            for target in _list_targets(data, weights):
                prior = np.average(target, weights=weights)
                residual_sums = _sum_out_of_fold(flat_indices, weights * (target - prior), n_codes)
                fold_means = prior + residual_sums / weight_sums
                source_columns.append(source)
                means.append(fold_means[_N_FOLDS])
                encoded_values.append(fold_means.ravel()[flat_indices])
    encoder = TargetEncoder.from_means(
        np.array(source_columns, np.int32), np.concatenate(means), features.columns
    )
    encoded_columns = encoder.get_encoded_columns(features.columns)
    return encoder, Features(encoded_columns, encoded_values, data.n_rows)


def _get_category_codes(features: Features, index: int) -> Indices:
    """Return the codes of column `index`, where a missing value follows the last category."""
    n_categories = len(features.columns[index].categories)
    codes: Indices = np.fmin(features.get_stored_column(index), n_categories).astype(np.intp)
    return codes


def _sum_out_of_fold(flat_indices: Indices, values: Floats, n_codes: int) -> Floats:
    """Return the sums over all other folds, with shape (`_N_FOLDS` + 1, `n_codes`).

    The extra fold has no training rows, so its row holds the totals.
    """
    in_fold = np.bincount(flat_indices, values, (_N_FOLDS + 1) * n_codes).reshape(-1, n_codes)
    # Subtracting a fold from the total would leak its targets through the rounding error.
    out_of_fold = np.zeros(in_fold.shape)
    out_of_fold[1:] += in_fold[:-1].cumsum(axis=0)
    out_of_fold[:-1] += in_fold[:0:-1].cumsum(axis=0)[::-1]
    return out_of_fold


def _list_targets(data: Dataset, weights: Floats) -> list[AnyArray]:
    """Return the target or, for multiclass, one-vs-rest indicators of the most frequent classes."""
    if data.target.n_outputs <= 2:
        return [data.y]
    labels = np.argsort(-np.bincount(data.y, weights), kind="stable")[:_MAX_ENCODED_CLASSES]
    return [data.y == label for label in labels]
