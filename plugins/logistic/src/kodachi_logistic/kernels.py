"""Numba kernels for one pass over the training rows: the loss, its gradient and its Hessian.

| name | meaning |
|---|---|
| term | a design matrix column: the intercept, a standardized column or a category indicator |
| output | a raw score per row: one, or one per class if there are three or more |
| tile | a cache-sized block of rows, scaled on demand so that no design matrix is stored |
| dense terms | the leading terms, with full Hessian columns; the rest have only the diagonal |
"""

from typing import NamedTuple

import numpy as np

from kodachi.arrays import Bytes, Codes, Floats, Indices
from kodachi.compiling import (
    call_blas,
    evaluate_tweedie,
    exp,
    get_blas_address,
    inline,
    kernel,
    log,
)
from kodachi.data import ColumnTable, ScalingParams, copy_category_indices, scale_column

_MIN_EXP_ARGUMENT = -700.0
_MAX_TILE_CELLS = 2**19
_MIN_TILE_ROWS, _MAX_TILE_ROWS = 64, 256
_TILE_PADDING = 8  # prevents the columns of a tile from mapping to the same cache sets
_NO_TRANSPOSE, _TRANSPOSE = ord("N"), ord("T")


class BlasRoutines(NamedTuple):
    """Addresses of SciPy's BLAS routines. Kernels take them as arguments to stay cacheable."""

    dgemm: int
    dgemv: int


class TrainingRows(NamedTuple):
    """The inputs of `accumulate_derivatives` that are constant during a fit."""

    table: ColumnTable
    scaling_params: ScalingParams
    term_by_category: Codes
    labels: Codes
    """Class codes. Empty for regression."""
    targets: Floats
    """Regression targets. Empty for classification."""
    power: float
    """0 for least squares, or the Tweedie variance power."""
    sample_weight: Floats
    """Empty if every weight is 1."""
    n_rows: int
    tile_rows: int
    blas: BlasRoutines
    stop_flag: Bytes


class HessianSums(NamedTuple):
    """Weighted Gram matrices `Xᵀ W X`, one for each pair of outputs in `output_pairs`."""

    output_pairs: Indices
    dense: Floats
    """Shape (n_pairs, n_terms, n_dense_terms). Entries above the diagonal are undefined."""
    diagonal: Floats
    """Shape (n_pairs, n_terms). Defined for the terms that are not dense."""
    sandwich_weights: Floats
    """Empty for the Hessian. If set, the sums are of gradient outer products, for HC0."""


class _Tile(NamedTuple):
    numeric: Floats
    category_terms: Codes
    outputs: Floats
    """Raw scores, which the loss overwrites with probabilities or its second derivatives."""
    residuals: Floats
    sample_weight: Floats
    scratch: Floats


def choose_tile_rows(n_columns: int) -> int:
    """Return a tile height that amortizes the per-column overhead and fits in the cache."""
    n_rows = _MAX_TILE_CELLS // (n_columns or 1) // _MIN_TILE_ROWS * _MIN_TILE_ROWS
    return min(max(n_rows, _MIN_TILE_ROWS), _MAX_TILE_ROWS)


@kernel
def accumulate_derivatives(
    rows: TrainingRows,
    coefficients: Floats,
    tile_range: tuple[int, int, int],
    gradient: Floats,
    hessian: HessianSums,
) -> float:
    """Add the tiles at `range(*tile_range)` to `gradient` and `hessian`, and return their loss."""
    capacity, n_numeric_terms = rows.tile_rows + _TILE_PADDING, len(rows.scaling_params.numeric) + 1
    tile = _Tile(
        np.empty((n_numeric_terms, capacity)),
        np.empty((len(rows.scaling_params.categorical), capacity), np.int32),
        np.empty((len(coefficients), capacity)),
        np.empty((len(coefficients), capacity)),
        np.empty(capacity),
        np.empty((3, capacity)),
    )
    weighted = np.empty((min(n_numeric_terms, hessian.dense.shape[2]), capacity))
    for row in range(capacity):
        tile.numeric[0, row] = tile.sample_weight[row] = 1.0
    loss = 0.0
    for start in range(tile_range[0], tile_range[1], tile_range[2]):
        n_rows = min(rows.tile_rows, rows.n_rows - start)
        _load_tile(rows, start, n_rows, tile)
        _compute_scores(rows, coefficients, n_rows, tile)
        loss += _compute_loss(rows, start, n_rows, tile)
        _add_gradient(rows, n_rows, tile, gradient)
        for pair in range(len(hessian.output_pairs)):
            _compute_hessian_weights(rows, hessian, pair, start, n_rows, tile)
            _add_numeric_hessian(rows, hessian, pair, n_rows, tile, weighted)
            _add_categorical_hessian(hessian, pair, n_rows, tile, weighted)
        if rows.stop_flag[0]:
            break
    return loss


@inline
def _load_tile(rows: TrainingRows, start: int, n_rows: int, tile: _Tile) -> None:
    for index in range(len(tile.numeric) - 1):
        scale_column(rows.table, rows.scaling_params, index, start, n_rows, tile.numeric[1 + index])
    for index in range(len(tile.category_terms)):
        terms, column = tile.category_terms[index], rows.scaling_params.categorical[index]
        copy_category_indices(rows.table, rows.scaling_params, column, start, n_rows, terms)
        for row in range(n_rows):
            terms[row] = rows.term_by_category[np.uint32(terms[row])]
    for row in range(n_rows if len(rows.sample_weight) else 0):
        tile.sample_weight[row] = rows.sample_weight[np.uint64(start + row)]


@inline
def _compute_scores(rows: TrainingRows, coefficients: Floats, n_rows: int, tile: _Tile) -> None:
    shape = n_rows, len(coefficients), len(tile.numeric)
    _multiply_matrices(
        rows.blas, _NO_TRANSPOSE, shape, tile.numeric, coefficients, 0.0, tile.outputs
    )
    for output in range(len(coefficients)):
        for index in range(len(tile.category_terms)):
            for row in range(n_rows):
                term = np.uint32(tile.category_terms[index, row])
                tile.outputs[output, row] += coefficients[output, term]


@inline
def _compute_loss(rows: TrainingRows, start: int, n_rows: int, tile: _Tile) -> float:
    """Return half the deviance, and store its weighted derivatives as residuals."""
    outputs, residuals, losses = tile.outputs, tile.residuals, tile.scratch[0]
    if rows.power:
        for row in range(n_rows):
            losses[row], slope, outputs[0, row] = evaluate_tweedie(
                rows.targets[np.uint64(start + row)], outputs[0, row], rows.power
            )
            residuals[0, row] = tile.sample_weight[row] * slope
    elif len(rows.targets):
        for row in range(n_rows):
            error = outputs[0, row] - rows.targets[np.uint64(start + row)]
            losses[row], residuals[0, row] = 0.5 * error * error, tile.sample_weight[row] * error
            outputs[0, row] = 1.0
    elif len(outputs) == 1:
        for row in range(n_rows):
            sign = 1.0 if rows.labels[np.uint64(start + row)] else -1.0
            margin = sign * outputs[0, row]
            p_true, p_other = sigmoid(margin)
            losses[row] = max(-margin, 0.0) - log(max(p_true, p_other))
            residual = -sign * p_other * tile.sample_weight[row]
            outputs[0, row], residuals[0, row] = min(p_true, p_other), residual
    else:
        _compute_softmax_loss(rows.labels[start:], n_rows, tile)
    return _sum_products(losses, tile.sample_weight, n_rows)


@kernel(allocates=False, fastmath=("reassoc",))
def sum_null_tweedie_loss(targets: Floats, sample_weight: Floats, power: float) -> float:
    """Return half the deviance of predicting 1 for every row."""
    total = 0.0
    for row in range(len(targets)):
        total += sample_weight[row] * evaluate_tweedie(targets[row], 0.0, power)[0]
    return total


@inline
def _compute_softmax_loss(labels: Codes, n_rows: int, tile: _Tile) -> None:
    losses, max_scores, exp_sums = tile.scratch[0], tile.scratch[1], tile.scratch[2]
    for row in range(n_rows):
        losses[row] = tile.outputs[np.uint64(labels[row]), row]
    softmax(tile.outputs, n_rows, max_scores, exp_sums)
    for row in range(n_rows):
        losses[row] = (max_scores[row] - losses[row]) + log(exp_sums[row])
    for output in range(len(tile.outputs)):
        for row in range(n_rows):
            indicator = 1.0 if labels[row] == output else 0.0
            error = tile.outputs[output, row] - indicator
            tile.residuals[output, row] = tile.sample_weight[row] * error


@inline
def _add_gradient(rows: TrainingRows, n_rows: int, tile: _Tile, gradient: Floats) -> None:
    shape = len(tile.numeric), len(gradient), n_rows
    _multiply_matrices(rows.blas, _TRANSPOSE, shape, tile.numeric, tile.residuals, 1.0, gradient)
    for output in range(len(gradient)):
        for row in range(n_rows if len(tile.category_terms) else 0):
            # Columns are the inner loop, because consecutive rows often update the same term.
            for index in range(len(tile.category_terms)):
                term = np.uint32(tile.category_terms[index, row])
                gradient[output, term] += tile.residuals[output, row]


@inline
def _compute_hessian_weights(
    rows: TrainingRows, hessian: HessianSums, pair: int, start: int, n_rows: int, tile: _Tile
) -> None:
    """Write the diagonal of `W` for one pair of outputs to `tile.scratch[0]`."""
    first, second = hessian.output_pairs[pair, 0], hessian.output_pairs[pair, 1]
    weights, kronecker_delta = tile.scratch[0], 1.0 if first == second else 0.0
    if len(hessian.sandwich_weights):
        for row in range(n_rows):
            product = tile.residuals[first, row] * tile.residuals[second, row]
            weights[row] = product * (
                hessian.sandwich_weights[start + row] / tile.sample_weight[row]
            )
        return
    for row in range(n_rows):
        covariance = tile.outputs[first, row] * (kronecker_delta - tile.outputs[second, row])
        weights[row] = tile.sample_weight[row] * (
            tile.outputs[0, row] if len(rows.targets) else covariance
        )


@inline
def _add_numeric_hessian(
    rows: TrainingRows, hessian: HessianSums, pair: int, n_rows: int, tile: _Tile, weighted: Floats
) -> None:
    weights, dense = tile.scratch[0], hessian.dense[pair]
    n_dense_terms = len(weighted)
    for term in range(n_dense_terms):
        for row in range(n_rows):
            weighted[term, row] = weights[row] * tile.numeric[term, row]
    panel_size = 16 * (1 + n_dense_terms // 128)  # row panels cover only the lower triangle
    for start in range(0, n_dense_terms, panel_size):
        stop = min(start + panel_size, n_dense_terms)
        shape, panel = (stop, stop - start, n_rows), tile.numeric[start:]
        _multiply_matrices(rows.blas, _TRANSPOSE, shape, weighted, panel, 1.0, dense[start:])
    for term in range(n_dense_terms, len(tile.numeric)):
        for row in range(n_rows):
            tile.scratch[1, row] = weights[row] * tile.numeric[term, row]
        hessian.diagonal[pair, term] += _sum_products(tile.scratch[1], tile.numeric[term], n_rows)


@inline
def _add_categorical_hessian(
    hessian: HessianSums, pair: int, n_rows: int, tile: _Tile, weighted: Floats
) -> None:
    weights, dense, terms = tile.scratch[0], hessian.dense[pair], tile.category_terms
    n_dense_columns = 0
    while n_dense_columns < len(terms) and terms[n_dense_columns, 0] < dense.shape[1]:
        n_dense_columns += 1
    for index in range(len(terms)):
        for row in range(n_rows):
            term = np.uint32(terms[index, row])
            hessian.diagonal[pair, term] += weights[row]
            for numeric_term in range(len(weighted)):
                dense[term, numeric_term] += weighted[numeric_term, row]
            for other in range(min(index + 1, n_dense_columns)):
                dense[term, np.uint32(terms[other, row])] += weights[row]


@inline(fastmath=("reassoc", "contract"))
def _sum_products(left: Floats, right: Floats, n_rows: int) -> float:
    total = 0.0
    for row in range(n_rows):
        total += left[row] * right[row]
    return total


@inline
def _compute_exp(score: float) -> float:
    """Return `exp(score)`, or 0 where it is close to underflow."""
    return 0.0 if score < _MIN_EXP_ARGUMENT else exp(score)


@inline
def sigmoid(score: float) -> tuple[float, float]:
    """Return the probabilities of class 1 and class 0, each to full precision."""
    odds = _compute_exp(-abs(score))
    larger = 1 / (1 + odds)
    return (larger, odds * larger) if score >= 0 else (odds * larger, larger)


@inline
def softmax(scores: Floats, n_rows: int, max_scores: Floats, exp_sums: Floats) -> None:
    """Convert `scores` to probabilities in place. Log-sum-exp is `max_scores + log(exp_sums)`."""
    for row in range(n_rows):
        max_scores[row], exp_sums[row] = scores[0, row], 0.0
    for output in range(1, len(scores)):
        for row in range(n_rows):
            max_scores[row] = max(max_scores[row], scores[output, row])
    for output in range(len(scores)):
        for row in range(n_rows):
            scores[output, row] = _compute_exp(scores[output, row] - max_scores[row])
            exp_sums[row] += scores[output, row]
    for output in range(len(scores)):
        for row in range(n_rows):
            scores[output, row] *= 1 / exp_sums[row]


def load_blas_routines() -> BlasRoutines:
    return BlasRoutines(*map(get_blas_address, BlasRoutines._fields))


@inline
def _multiply_matrices(
    blas: BlasRoutines,
    transpose: int,
    shape: tuple[int, int, int],
    left: Floats,
    right: Floats,
    beta: float,
    out: Floats,
) -> None:
    """Compute `out[:n, :m] = beta * out[:n, :m] + right[:n, :k] @ left[:k, :m]`.

    `shape` is (m, n, k). With `_TRANSPOSE`, `left[:m, :k].T` replaces `left[:k, :m]`. BLAS is
    called directly because `np.dot` can neither read submatrices nor accumulate in place.
    """
    (m, n, k), left_arguments = shape, (1.0, left, left.shape[1])
    if n == 1:
        dimensions = (transpose, m, k) if transpose == _NO_TRANSPOSE else (transpose, k, m)
        call_blas(blas.dgemv, (*dimensions, *left_arguments, right, 1, beta, out, 1))
    else:
        other_arguments = right, right.shape[1], beta, out, out.shape[1]
        call_blas(
            blas.dgemm, (transpose, _NO_TRANSPOSE, m, n, k, *left_arguments, *other_arguments)
        )
