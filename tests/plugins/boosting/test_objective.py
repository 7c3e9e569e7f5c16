"""Outlier detection and gradient normalizers, which are estimated from a sample of the rows."""

import numpy as np
import pytest

from kodachi.data import Column, Dataset, Features, Target
from kodachi_boosting import Huber, Squared
from kodachi_boosting.objective import BoostingObjective


def make_objective(y, weights=None, loss=None):
    data = Dataset(Features([Column("x")], [y]), Target("y"), y, weights=weights)
    return BoostingObjective.from_dataset(data, loss or Squared(), has_zero_init=False)


@pytest.mark.parametrize("period", [2, 3, 6])
def test_periodic_target_does_not_bias_estimates(period):
    y = np.random.default_rng(0).normal(size=4096 * period - 1) * 1e6
    y[::period] *= 1e-6
    objective = make_objective(y)
    assert len(objective.outlier_rows) == 0
    gradient_normalizer, _ = objective.compute_normalizers(np.zeros(1))
    assert 1 / gradient_normalizer == pytest.approx(np.abs(y).mean(), rel=0.1)


@pytest.mark.parametrize("n_rows", [1_000, 20_000])
def test_estimates_use_sample_weights(n_rows):
    is_heavy = np.arange(n_rows) < n_rows // 20
    y = np.random.default_rng(0).normal(size=n_rows) * np.where(is_heavy, 1e6, 1)
    weights = np.where(is_heavy, 19.0, 1.0)
    assert len(make_objective(y).outlier_rows) > n_rows // 25
    objective = make_objective(y, weights, Huber(delta=10.0))
    assert len(objective.outlier_rows) == 0
    _, hessian_normalizer = objective.compute_normalizers(np.zeros(1))
    assert 1 / hessian_normalizer == pytest.approx(0.5, rel=0.02)
