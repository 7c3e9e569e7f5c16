"""The regularized training loss and its derivatives, evaluated on the thread pool."""

import functools
import math
from typing import NamedTuple

import attrs
import numpy as np

from kodachi.arrays import Codes, Floats, Indices, as_read_only
from kodachi.data import Dataset
from kodachi.runtime import Context
from kodachi_logistic.hessian import HessianConfig, HessianCostModel
from kodachi_logistic.kernels import (
    HessianSums,
    TrainingRows,
    accumulate_derivatives,
    choose_tile_rows,
    load_blas_routines,
)
from kodachi_logistic.terms import TermLayout

_EMPTY_FLOATS = as_read_only(np.empty(0))
_EMPTY_LABELS = as_read_only(np.empty(0, np.int32))
_EMPTY_HESSIAN = HessianSums(
    np.empty((0, 2), np.int64), np.empty((0, 1, 1)), np.empty((0, 1)), _EMPTY_FLOATS
)
_MIN_TASK_NS = 400_000
_MAX_TASKS = 32
_MAX_PARTIAL_SUMS = 2**20
_MIN_SUBSAMPLE_L2 = 0.1


class Evaluation(NamedTuple):
    """The objective and its derivatives at `coefficients`."""

    coefficients: Floats
    """Shape (n_outputs, n_terms)."""
    loss: float
    objective_value: float
    """`loss` plus the L1 and L2 penalties."""
    gradient: Floats
    """The gradient of `loss` plus the L2 penalty."""
    hessian: HessianSums


@attrs.frozen(eq=False, slots=False)
class Objective:
    """`Σ sample_weight × loss + l1 Σ|b| + l2 Σb² / 2`, where `b` excludes the intercepts."""

    data: Dataset
    layout: TermLayout
    context: Context
    l1: float = attrs.field(converter=float)
    l2: float = attrs.field(converter=float)
    n_outputs: int = 1
    labels: Codes = _EMPTY_LABELS
    targets: Floats = _EMPTY_FLOATS
    power: float = 0.0
    """The variance power of `targets`: 0 for least squares, or from 1 to 2 with a log link."""
    stride: int = 1
    """Only every `stride`-th tile is read."""

    @property
    def is_quadratic(self) -> bool:
        return len(self.targets) > 0 and self.power == 0

    @functools.cached_property
    def cost_model(self) -> HessianCostModel:
        return HessianCostModel(self.layout, self.n_outputs, self.data.n_rows // self.stride)

    def subsample(self, stride: int) -> Objective:
        """Return the objective of every `stride`-th tile, about `1 / stride` of this one.

        A minimum L2 penalty bounds the coefficients that have too few rows in the subsample.
        """
        l2 = max(self.l2 / stride, _MIN_SUBSAMPLE_L2)
        return attrs.evolve(self, l1=self.l1 / stride, l2=l2, stride=stride)

    def evaluate(
        self,
        coefficients: Floats,
        config: HessianConfig | None = None,
        sandwich_weights: Floats = _EMPTY_FLOATS,
    ) -> Evaluation:
        """Compute the loss, the gradient and the Hessian entries that `config` selects."""
        rows, row_step = self._rows, self._rows.tile_rows * self.stride

        def evaluate_block(start: int, stop: int) -> tuple[float, Floats, HessianSums]:
            gradient = np.zeros(coefficients.shape)
            hessian = self._allocate_hessian(config, sandwich_weights)
            tile_range = start, stop, row_step
            loss = accumulate_derivatives(rows, coefficients, tile_range, gradient, hessian)
            return loss, gradient, hessian

        block_rows = row_step * math.ceil(rows.n_rows / row_step / self._choose_task_count(config))
        blocks = self.context.map_blocks(evaluate_block, rows.n_rows, block_rows)
        self.context.raise_if_cancelled()
        loss, gradient, hessian = blocks[0]
        for block_loss, block_gradient, block_hessian in blocks[1:]:
            loss += block_loss
            gradient += block_gradient
            if config:
                hessian.dense[...] += block_hessian.dense
                hessian.diagonal[...] += block_hessian.diagonal
        slopes = coefficients[:, 1:]
        gradient[:, 1:] += self.l2 * slopes
        l2_penalty = self.l2 / 2 * float(np.vdot(slopes, slopes))
        penalty = l2_penalty + self.compute_l1_penalty(coefficients)
        return Evaluation(coefficients, loss, loss + penalty, gradient, hessian)

    def compute_l1_penalty(self, coefficients: Floats) -> float:
        return self.l1 and self.l1 * float(np.abs(coefficients[:, 1:]).sum())

    @functools.cached_property
    def _rows(self) -> TrainingRows:
        data, layout = self.data, self.layout
        n_columns = layout.n_numeric_terms - 1 + len(layout.categorical)
        return TrainingRows(
            data.features.table,
            layout.scaling.params._replace(categorical=np.array(layout.categorical, np.int64)),
            layout.term_by_category,
            as_read_only(self.labels),
            as_read_only(self.targets),
            self.power,
            _EMPTY_FLOATS if data.sample_weight is None else data.mass,
            data.n_rows,
            min(data.n_rows, choose_tile_rows(n_columns)),
            load_blas_routines(),
            self.context.stop_flag,
        )

    def _allocate_hessian(
        self, config: HessianConfig | None, sandwich_weights: Floats
    ) -> HessianSums:
        if config is None:
            return _EMPTY_HESSIAN
        pairs = _list_output_pairs(self.n_outputs, config.is_full)
        shape = len(pairs), self.layout.n_terms
        dense = np.zeros((*shape, config.n_dense_terms))
        return HessianSums(pairs, dense, np.zeros(shape), sandwich_weights)

    def _choose_task_count(self, config: HessianConfig | None) -> int:
        """Return a power of two, which suits most core counts. Each task allocates its own sums."""
        pass_ns, n_sums = self.cost_model.gradient_pass_ns, self.n_outputs * self.layout.n_terms
        if config:
            pass_ns *= 1 + config.cost
            n_pairs = len(_list_output_pairs(self.n_outputs, config.is_full))
            n_sums = n_pairs * self.layout.n_terms * config.n_dense_terms
        if pass_ns < 2 * _MIN_TASK_NS:
            return 1
        max_tasks = min(math.sqrt(pass_ns / _MIN_TASK_NS), _MAX_TASKS, _MAX_PARTIAL_SUMS / n_sums)
        return int(2 ** max(1, int(math.log2(max_tasks))))


@functools.lru_cache(maxsize=16)
def _list_output_pairs(n_outputs: int, is_full: bool) -> Indices:
    """Return the lower-triangular Hessian blocks if `is_full`, else only the diagonal blocks."""
    pairs = [
        (first, second)
        for first in range(n_outputs)
        for second in range(0 if is_full else first, first + 1)
    ]
    return np.array(pairs, np.int64)
