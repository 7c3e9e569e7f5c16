"""Hessian approximations: a cost model that selects one, and the solvers that invert it.

Costs are estimated nanoseconds on one core. They depend only on the shape of the data, never on
the machine or the thread count, so the sequence of solver steps is deterministic.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import lapack

from kodachi.arrays import Floats
from kodachi.errors import DataError
from kodachi_logistic.kernels import HessianSums
from kodachi_logistic.terms import TermLayout

MAX_FULL_HESSIAN_COEFFICIENTS = 2_500
_ITERATION_OVERHEAD_NS = 100_000
_FACTORIZATION_OVERHEAD_NS = 20_000
_MIN_RELATIVE_DAMPING = 1e-12
_DAMPING_GROWTH_FACTOR = 100
_MAX_CHOLESKY_ATTEMPTS = 8
_MIN_CURVATURE = 1e-100


class HessianConfig(NamedTuple):
    """Which entries of the Hessian to compute, and the estimated cost."""

    n_dense_terms: int
    """The number of leading terms whose Hessian columns are computed in full."""
    is_full: bool
    """Whether this is the full Hessian, including the blocks between different outputs."""
    cost: float
    """In gradient passes."""
    is_cheap: bool
    """Whether the time is comparable to the fixed overhead of an iteration."""


class HessianCostModel:
    """Estimates the cost of each approximation, from the diagonal to the full Hessian."""

    def __init__(self, layout: TermLayout, n_outputs: int, n_rows: int) -> None:
        self._layout, self._n_outputs, self._n_rows = layout, n_outputs, n_rows
        n_categorical = len(layout.categorical)
        output_ns = 0.08 * layout.n_numeric_terms + 2 * n_categorical + 5
        row_ns = layout.n_numeric_terms + 2 * n_categorical + n_outputs * output_ns
        self.gradient_pass_ns = (
            n_rows * row_ns + 40 * n_outputs * layout.n_terms + _ITERATION_OVERHEAD_NS
        )
        self.diagonal = self._build_config(1, 0, is_full=False)
        self.full: HessianConfig | None = None
        if n_outputs * layout.n_terms <= MAX_FULL_HESSIAN_COEFFICIENTS:
            self.full = self._build_config(layout.n_terms, n_categorical, is_full=True)

    def select_config(self, max_passes: float) -> HessianConfig:
        """Return the most accurate approximation within `max_passes`, or else the diagonal."""
        if self.full and self.full.cost <= max_passes:
            return self.full
        best = self.diagonal
        for n_dense_columns, n_dense_terms in enumerate(self._layout.offsets):
            config = self._build_config(n_dense_terms, n_dense_columns, is_full=False)
            n_entries = self._n_outputs * self._layout.n_terms * n_dense_terms
            if config.cost > max_passes or n_entries > MAX_FULL_HESSIAN_COEFFICIENTS**2:
                break
            best = config
        return best

    def _build_config(
        self, n_dense_terms: int, n_dense_columns: int, *, is_full: bool
    ) -> HessianConfig:
        """Estimate the cost if `n_dense_columns` categorical columns are among the dense terms."""
        layout, n_outputs = self._layout, self._n_outputs
        n_numeric = min(n_dense_terms, layout.n_numeric_terms)
        scatter_ns = (
            len(layout.categorical) * (1 + n_numeric + n_dense_columns) - n_dense_columns**2 / 2
        )
        row_ns = 0.03 * n_numeric**2 + 0.4 * layout.n_numeric_terms + scatter_ns
        n_pairs = n_outputs * (n_outputs + 1) / 2 if is_full else n_outputs
        n_blocks, size = (1, n_outputs * n_dense_terms) if is_full else (n_outputs, n_dense_terms)
        n_flops = size**2 * (size / 3 + layout.n_terms - n_dense_terms)
        factorization_ns = n_blocks * (n_flops / 15 + _FACTORIZATION_OVERHEAD_NS)
        pair_ns = self._n_rows * row_ns + 20 * layout.n_terms * n_dense_terms
        total_ns = n_pairs * pair_ns + factorization_ns
        is_cheap = total_ns < 2 * _ITERATION_OVERHEAD_NS
        return HessianConfig(n_dense_terms, is_full, total_ns / self.gradient_pass_ns, is_cheap)


class DampedCholesky:
    """A Cholesky factorization with the smallest damping at which collinear terms do not fail.

    Only the lower triangle of `matrix` is read. The damping is proportional to `diagonal`.
    """

    def __init__(self, matrix: Floats, diagonal: Floats) -> None:
        self.damping = np.maximum(diagonal, _MIN_CURVATURE) * _MIN_RELATIVE_DAMPING
        for _ in range(_MAX_CHOLESKY_ATTEMPTS):
            damped = matrix.copy()
            damped.flat[:: len(matrix) + 1] += self.damping
            self._factor, error_code = lapack.dpotrf(damped.T, overwrite_a=True, clean=False)
            if not error_code and np.isfinite(self._factor.diagonal()).all():
                return
            self.damping *= _DAMPING_GROWTH_FACTOR
        raise DataError(
            "The solver's Hessian is not finite and positive definite, even with damping. Remove "
            "extreme values from the target and the weights, or increase `l2`."
        )

    def solve(self, right_hand_side: Floats) -> Floats:
        solution: Floats = lapack.dpotrs(self._factor, right_hand_side)[0]
        return solution


def build_full_hessian(sums: HessianSums, l2: float) -> Floats:
    """Return the symmetric matrix over all coefficients, output-major. Requires `is_full` sums."""
    n_outputs, n_terms = int(sums.output_pairs[-1, 0]) + 1, sums.dense.shape[1]
    is_lower = np.tri(n_terms, dtype=np.bool_)
    blocks = np.where(is_lower, sums.dense, sums.dense.transpose(0, 2, 1))
    tensor = np.empty((n_outputs, n_terms, n_outputs, n_terms))
    first, second = sums.output_pairs.T
    tensor[first, :, second] = tensor[second, :, first] = blocks
    matrix = tensor.reshape(n_outputs * n_terms, -1)
    matrix.reshape(-1)[:: len(matrix) + 1].reshape(n_outputs, n_terms)[:, 1:] += l2
    return matrix


def build_hessian_diagonal(sums: HessianSums, l2: float) -> Floats:
    """Return the diagonal with shape (n_outputs, n_terms). Requires one pair per output."""
    diagonal = sums.diagonal.copy()
    diagonal[:, : sums.dense.shape[2]] = sums.dense.diagonal(axis1=1, axis2=2)
    diagonal[:, 1:] += l2
    return np.maximum(diagonal, _MIN_CURVATURE)


class FullHessian:
    """Solves the Newton system."""

    def __init__(self, sums: HessianSums, l2: float) -> None:
        matrix = build_full_hessian(sums, l2)
        self._cholesky = DampedCholesky(matrix, matrix.diagonal())

    def solve(self, gradient: Floats) -> Floats:
        return self._cholesky.solve(gradient.ravel()).reshape(gradient.shape)


class BlockHessian:
    """A preconditioner with one block per output, diagonal among the terms that are not dense.

    The diagonal is exact for the categories of one column, which are mutually exclusive. For
    several columns it is multiplied by the column count, which bounds the true block from above
    and so keeps the Schur complement positive definite.
    """

    def __init__(self, sums: HessianSums, l2: float, layout: TermLayout) -> None:
        self._n_dense = n_dense = sums.dense.shape[2]
        diagonal = build_hessian_diagonal(sums, l2)
        # Where the classes are separated, the unpenalized intercept has no curvature, and its step
        # would dwarf all others.
        diagonal[:, 0] = np.maximum(diagonal[:, 0], min(l2, 1))
        if n_dense < layout.n_numeric_terms:
            # Standardized columns have similar diagonal entries. A common value preserves the
            # cluster of eigenvalues due to the penalty alone, which L-BFGS resolves at once.
            numeric = slice(1, layout.n_numeric_terms)
            diagonal[:, numeric] = diagonal[:, numeric].mean()
        n_sparse_columns = sum(offset >= n_dense for offset in layout.offsets[:-1])
        self._sparse_diagonal = diagonal[:, n_dense:] * max(1, n_sparse_columns)
        self._multipliers = sums.dense[:, n_dense:] / self._sparse_diagonal[:, :, np.newaxis]
        schur = sums.dense[:, :n_dense].copy()
        schur.reshape(len(schur), -1)[:, :: n_dense + 1] = diagonal[:, :n_dense]
        schur -= self._multipliers.transpose(0, 2, 1) @ sums.dense[:, n_dense:]
        identity = np.eye(n_dense)
        self._schur_inverses = np.array(
            [
                DampedCholesky(*block).solve(identity)
                for block in zip(schur, diagonal[:, :n_dense], strict=True)
            ]
        )

    def solve(self, gradient: Floats) -> Floats:
        dense, sparse = gradient[:, : self._n_dense], gradient[:, self._n_dense :]
        dense_step = np.matvec(self._schur_inverses, dense - np.vecmat(sparse, self._multipliers))
        sparse_step = sparse / self._sparse_diagonal - np.matvec(self._multipliers, dense_step)
        return np.concatenate([dense_step, sparse_step], axis=1)
