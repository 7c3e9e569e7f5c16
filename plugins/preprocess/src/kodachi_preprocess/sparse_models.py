"""Cross-fitted ridge regression and truncated SVD of a sparse matrix of documents by terms."""

from collections.abc import Sequence

import numpy as np
lazy from scipy import sparse

from kodachi.arrays import AnyArray, Booleans, Floats, Indices
from kodachi.data import Dataset
from kodachi.runtime import Context, limit_blas_threads

_FOLD_COUNT = 7
_TIME_BLOCK_COUNT = 8
_GROUP_FOLDS_PER_TIME_BLOCK = 2
_RIDGE_PENALTY = 1.0
_CONJUGATE_GRADIENT_STEPS = 15
_SYSTEMS_PER_TASK = 32
_MAX_SVD_ROWS = 10_000
_SVD_OVERSAMPLING = 8
_SVD_POWER_ITERATIONS = 2
_MIN_RELATIVE_EIGENVALUE = 1e-6


def split_for_cross_fitting(
    data: Dataset, rng: np.random.Generator
) -> list[tuple[Booleans, Booleans]]:
    """Return (training, held-out) row masks. Each row is held out once.

    A fold trains on no group that it holds out, and only on earlier times. So with a time column
    the first folds have no training rows, which a `Resampler` may not return.
    """
    units = np.arange(data.n_rows) if data.groups is None else np.unique_inverse(data.groups)[1]
    shuffled = rng.permutation(units.max() + 1)[units]
    if data.time is None:
        masks = (shuffled % _FOLD_COUNT == fold for fold in range(_FOLD_COUNT))
        return [(~is_held_out, is_held_out) for is_held_out in masks]
    blocks = np.sort(data.time).searchsorted(data.time) * _TIME_BLOCK_COUNT // data.n_rows
    if data.groups is None:
        return [(blocks < block, blocks == block) for block in np.unique(blocks)]
    sides = shuffled % _GROUP_FOLDS_PER_TIME_BLOCK
    return [
        ((blocks < block) & (sides != side), (blocks == block) & (sides == side))
        for block in np.unique(blocks)
        for side in np.unique(sides)
    ]


def cross_fit_ridge(
    matrix: sparse.csr_array,
    documents: Indices,
    responses: Floats,
    weights: Floats,
    folds: Sequence[tuple[Booleans, Booleans]],
    context: Context,
) -> tuple[AnyArray, AnyArray]:
    """Fit ridge regressions of the centered `responses` on the rows `matrix[documents]`.

    Returns:
        The coefficients for all rows, of shape (n_terms, n_responses), and the out-of-fold
            predictions, of shape (n_responses, n_rows). A fold without training rows predicts 0.
    """
    masks = [*(is_train for is_train, _ in folds), np.ones(len(documents), np.bool_)]
    # Rows with the same document are merged into one weighted row.
    weight_sums = [np.bincount(documents, weights * mask, matrix.shape[0]) for mask in masks]
    predictions = np.zeros(responses.shape, np.float32)

    def sum_centered(response: Floats, is_train: Booleans) -> AnyArray:
        values, row_weights = response[is_train], weights[is_train]
        mean = np.average(values, weights=row_weights) if row_weights.any() else 0.0
        return np.bincount(documents[is_train], row_weights * (values - mean), matrix.shape[0])

    def fit_responses(start: int, stop: int) -> AnyArray:
        sums = [sum_centered(values, mask) for values in responses[start:stop] for mask in masks]
        solutions = _solve_ridge(
            matrix, _stack_columns(weight_sums * (stop - start)), _stack_columns(sums), context
        )
        fitted = (matrix @ solutions).reshape(-1, stop - start, len(masks))
        for fold, (_, is_held_out) in enumerate(folds):
            predictions[start:stop, is_held_out] = fitted[documents[is_held_out], :, fold].T
        return solutions[:, len(folds) :: len(masks)]

    block_size = max(1, _SYSTEMS_PER_TASK // len(masks))
    return np.hstack(context.map_blocks(fit_responses, len(responses), block_size)), predictions


def _stack_columns(columns: Sequence[AnyArray]) -> AnyArray:
    return np.stack(columns, axis=1, dtype=np.float32)


def _solve_ridge(
    matrix: sparse.csr_array, weights: AnyArray, response_sums: AnyArray, context: Context
) -> AnyArray:
    """Solve (XᵀWX + penalty) b = Xᵀs by conjugate gradients, for each column of W and s at once."""

    def multiply_columns(left: AnyArray, right: AnyArray) -> AnyArray:
        return np.asarray(np.einsum("ij,ij->j", left, right))

    def divide_or_zero(numerators: AnyArray, denominators: AnyArray) -> AnyArray:
        return numerators / np.where(denominators > 0, denominators, np.inf)

    transposed = matrix.T
    residuals = transposed @ response_sums
    solutions, directions = np.zeros_like(residuals), residuals.copy()
    squares = multiply_columns(residuals, residuals)
    for _ in range(_CONJUGATE_GRADIENT_STEPS):
        context.raise_if_cancelled()
        products = transposed @ (weights * (matrix @ directions)) + _RIDGE_PENALTY * directions
        steps = divide_or_zero(squares, multiply_columns(directions, products))
        solutions += steps * directions
        residuals -= steps * products
        previous_squares, squares = squares, multiply_columns(residuals, residuals)
        directions *= divide_or_zero(squares, previous_squares)
        directions += residuals
    return np.asarray(solutions)


def compute_singular_vectors(matrix: sparse.csr_array, count: int, context: Context) -> AnyArray:
    """Return up to `count` leading right singular vectors as columns, by randomized SVD."""
    if not count:
        return np.empty((matrix.shape[1], 0), np.float32)
    rng = context.rng()
    if matrix.shape[0] > _MAX_SVD_ROWS:
        matrix = matrix[np.sort(rng.choice(matrix.shape[0], _MAX_SVD_ROWS, replace=False))]
    shape = matrix.shape[1], min(count + _SVD_OVERSAMPLING, *matrix.shape)
    vectors = rng.standard_normal(shape, np.float32)
    with limit_blas_threads():
        for _ in range(_SVD_POWER_ITERATIONS + 1):
            context.raise_if_cancelled()
            vectors = matrix.T @ np.linalg.qr(matrix @ vectors).Q
        eigenvalues, rotation = np.linalg.eigh((vectors.T @ vectors).astype(np.float64))
        leading = np.flatnonzero(eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues[-1])[::-1]
        scaled = rotation[:, leading[:count]] / np.sqrt(eigenvalues[leading[:count]])
        return np.asarray(vectors @ scaled.astype(np.float32))
