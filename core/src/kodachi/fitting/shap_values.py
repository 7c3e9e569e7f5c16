"""SHAP values: the result frame, and a model-agnostic sampling estimator."""

from collections.abc import Iterator

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import Booleans, Codes, Floats, Indices
from kodachi.data import Column, Dataset, Features, Target, build_frame
from kodachi.errors import PluginError
from kodachi.fitting.outputs import predict_outputs
from kodachi.limits import MAX_BACKGROUND_ROWS
from kodachi.protocols import Contributions, Explainable, Predictor
from kodachi.runtime import Context

# Contributions to all classes are in memory for one block of rows at a time.
_MAX_BLOCK_CELLS = 1 << 23
_MAX_BLOCK_ROWS = 1 << 14
_MAX_SAMPLING_BATCH_CELLS = 1 << 21
_N_QUANTILES = 16
# A permutation has one prediction per column, so wide tables get fewer permutations.
_MAX_FULLY_SAMPLED_COLUMNS = 125
_MIN_PAIRS = 2
_QUANTILE_SAMPLE_ROWS = 32 * _N_QUANTILES


def compute_shap_frame(
    explainer: Explainable,
    features: Features,
    target: Target,
    outputs: Codes,
    context: Context,
    exposure: Floats | None = None,
) -> pl.DataFrame:
    """Return each row's SHAP values for output `outputs[row]`, with the base value last."""
    table = np.empty((features.n_columns + 1, features.n_rows))
    with context.progress("rows explained", features.n_rows) as advance:
        for rows, block in _iter_row_blocks(features, target):
            contributions = _compute_contributions(explainer, block, target, context)
            block_outputs = outputs[rows]
            table[:, rows] = _select_outputs(contributions, target, block_outputs)
            advance(len(block_outputs))
    if exposure is not None and contributions.scale == "log value":
        table[-1] += np.log(exposure)
    elif exposure is not None:
        table *= exposure
    names = [column.name for column in features.columns]
    base = f"base ({contributions.scale})"
    while base in names:
        base += "_"
    return build_frame(table, [*names, base])


def _iter_row_blocks(features: Features, target: Target) -> Iterator[tuple[slice, Features]]:
    block_rows = _MAX_BLOCK_CELLS // (features.n_columns * target.n_outputs)
    block_rows = min(max(block_rows, 1), _MAX_BLOCK_ROWS)
    if features.n_rows == 0:  # never pass zero rows to a predictor, but still get its scale
        yield slice(0), Features(features.columns, np.full((features.n_columns, 1), np.nan))
    for start in range(0, features.n_rows, block_rows):
        rows = slice(start, start + block_rows)
        values = [features.get_stored_column(index)[rows] for index in range(features.n_columns)]
        raw_columns = {index: raw[rows] for index, raw in features.raw_columns.items()}
        yield rows, Features(features.columns, values, raw_columns=raw_columns)


def _compute_contributions(
    explainer: Explainable, features: Features, target: Target, context: Context
) -> Contributions:
    contributions = explainer.contributions(features, context)
    widths = (1, 2) if target.n_outputs == 2 else (target.n_outputs,)
    shapes = [((features.n_rows, width, features.n_columns), (width,)) for width in widths]
    if (np.shape(contributions.values), np.shape(contributions.base)) not in shapes:
        raise PluginError(
            f"{type(explainer).__name__}.contributions must return values and a base of the shapes "
            f"{shapes[-1]}; got {np.shape(contributions.values), np.shape(contributions.base)}."
        )
    return contributions


def _select_outputs(contributions: Contributions, target: Target, outputs: Codes) -> Floats:
    """Return the values for `outputs`, of shape (n_columns + 1, n_rows), with the base last."""
    is_single_binary_output = len(contributions.base) < target.n_outputs
    output_indices = np.zeros_like(outputs) if is_single_binary_output else outputs
    table = np.vstack(
        [
            contributions.values[np.arange(len(output_indices)), output_indices].T,
            contributions.base[output_indices],
        ]
    )
    if is_single_binary_output:
        # The single output belongs to class 1. Class 0 has its negation.
        table[:, outputs == 0] *= -1
        table[-1, outputs == 0] += contributions.scale == "probability"
    return table


def compute_quantiles(data: Dataset, context: Context) -> Floats:
    """Return evenly spaced quantiles of shape (n_columns, n_quantiles), with NaN last.

    Each column is sorted independently, so no training row can be reconstructed from them.
    """
    features = data.features
    if data.n_rows > _QUANTILE_SAMPLE_ROWS or data.weights is not None or data.counts is not None:
        cumulative_weights = np.cumsum(data.mass)
        sample_points = np.arange(_QUANTILE_SAMPLE_ROWS) + context.rng().random(
            _QUANTILE_SAMPLE_ROWS
        )
        rows = np.searchsorted(
            cumulative_weights[:-1],
            sample_points * cumulative_weights[-1] / _QUANTILE_SAMPLE_ROWS,
            "right",
        )
        features = features.take(rows)
    quantile_indices = (2 * np.arange(_N_QUANTILES) + 1) * features.n_rows // (2 * _N_QUANTILES)
    return np.sort(features.matrix().T)[:, quantile_indices]


def build_quantile_background(
    columns: tuple[Column, ...], quantiles: Floats, context: Context
) -> Features:
    """Return synthetic rows that contain each quantile of each column once. Text is missing."""
    return Features(columns, context.child(0).rng().permuted(quantiles, axis=1))


def sample_background_rows(features: Features, context: Context) -> Features:
    """Return at most `MAX_BACKGROUND_ROWS` random rows."""
    return features.take(context.child(0).rng().permutation(features.n_rows)[:MAX_BACKGROUND_ROWS])


@attrs.frozen(eq=False)
class SamplingExplainer:
    """Estimates any predictor's Shapley values by antithetic permutation sampling.

    Starting from a background row, columns take the explained row's values one at a time, and each
    is attributed the resulting change in the output. So for any permutation, the attributions sum
    to the prediction minus the background row's prediction. Each permutation is paired with its
    reverse, which is exact for a model with only pairwise interactions. All explained rows use the
    same seeded permutations.
    """

    predictor: Predictor
    target: Target
    background: Features

    def contributions(self, features: Features, context: Context) -> Contributions:
        n_columns, n_background_rows = self.background.n_columns, self.background.n_rows
        # With few background rows, each one is used for several pairs of permutations.
        n_pairs = n_background_rows * -(-_N_QUANTILES // n_background_rows)
        if n_columns > _MAX_FULLY_SAMPLED_COLUMNS:
            n_pairs = max(_MIN_PAIRS, n_pairs * _MAX_FULLY_SAMPLED_COLUMNS // n_columns)
            n_background_rows = min(n_background_rows, n_pairs)  # they are in random order
            n_pairs -= n_pairs % n_background_rows
        background_outputs = self._predict(self.background, context)[:n_background_rows]
        ranks = context.rng().permuted(np.tile(np.arange(n_columns), (n_pairs, 1)), axis=1)
        permutations = np.concatenate([ranks, n_columns - 1 - ranks])
        rows = features.matrix().T
        shap_sums = np.zeros((n_columns, features.n_rows, self.target.n_outputs))
        batch_size = max(1, _MAX_SAMPLING_BATCH_CELLS // (n_columns * shap_sums.size or 1))
        for batch_start in range(0, len(permutations), batch_size):
            batch = np.arange(batch_start, min(batch_start + batch_size, len(permutations)))
            outputs = self._predict_permutation_steps(
                features, rows, permutations[batch], batch % n_background_rows, context
            )
            for permutation, step_outputs in zip(batch, outputs, strict=True):
                start = np.broadcast_to(
                    background_outputs[permutation % n_background_rows], step_outputs[:1].shape
                )
                shap_sums += np.diff(step_outputs, axis=0, prepend=start)[permutations[permutation]]
        scale = "probability" if self.target.classes else "value"
        return Contributions(
            (shap_sums / len(permutations)).transpose(1, 2, 0),
            background_outputs.mean(axis=0),
            scale,
        )

    def _predict_permutation_steps(
        self,
        features: Features,
        rows: Floats,
        ranks: Indices,
        background_indices: Indices,
        context: Context,
    ) -> Floats:
        """Return outputs of shape (n_permutations, n_steps, n_rows, n_outputs).

        `ranks[permutation, column]` is the step at which the column joins the coalition.
        """
        n_columns, n_rows = rows.shape
        permutation_indices, step_indices = np.divmod(np.arange(ranks.size), n_columns)
        batch_size = max(1, _MAX_SAMPLING_BATCH_CELLS // (rows.size or 1))
        background, outputs = self.background.matrix().T, []
        for batch_start in range(0, ranks.size, batch_size):
            permutation, step = (
                permutation_indices[batch_start : batch_start + batch_size],
                step_indices[batch_start : batch_start + batch_size],
            )
            in_coalition = (ranks.T[:, permutation] <= step)[:, :, np.newaxis]
            background_rows = background_indices[permutation][:, np.newaxis]
            values = np.where(in_coalition, rows[:, np.newaxis], background[:, background_rows])
            raw_columns = self._mask_raw_columns(features, in_coalition, background_rows)
            masked = Features(
                features.columns, values.reshape(n_columns, -1), raw_columns=raw_columns
            )
            outputs.append(self._predict(masked, context))
        return np.concatenate(outputs).reshape(*ranks.shape, n_rows, self.target.n_outputs)

    def _mask_raw_columns(
        self, features: Features, in_coalition: Booleans, background_rows: Indices
    ) -> dict[int, pl.Series]:
        """Return the raw strings of the explained rows in a coalition, else of the background."""
        raw_columns = {}
        for index in features.raw_columns.keys() | self.background.raw_columns.keys():
            strings = pl.concat(
                source.raw_columns.get(index, pl.Series(dtype=pl.String).clear(source.n_rows))
                for source in (features, self.background)
            )
            rows = np.where(
                in_coalition[index], np.arange(features.n_rows), features.n_rows + background_rows
            )
            raw_columns[index] = strings.gather(rows.ravel())
        return raw_columns

    def _predict(self, features: Features, context: Context) -> Floats:
        context.raise_if_cancelled()
        return predict_outputs(self.predictor, features, self.target, context)
