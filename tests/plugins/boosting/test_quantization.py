"""Gradient packing, stochastic rounding and quantization scales, compared with NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from kodachi.compiling import kernel
from kodachi_boosting.quantization import (
    COUNT_MODULUS,
    MAX_GRADIENT_SUM,
    MAX_HESSIAN_SUM,
    compute_quantization_scales,
    draw_random_bits,
    pack_gradient,
    unpack_count,
    unpack_gradient,
    unpack_hessian,
)
from kodachi_boosting.workspace import GRADIENT_SUMS_DTYPE, NODE_DTYPE


@kernel(allocates=False)
def fill_packed(gradients, hessians, seed, packed):
    for row in range(len(packed)):
        packed[row] = pack_gradient(gradients[row], hessians[row], draw_random_bits(seed, row))


@kernel(allocates=False)
def unpack_fields(packed):
    return unpack_count(packed), unpack_gradient(packed), unpack_hessian(packed)


@kernel(allocates=False)
def set_scales(nodes, shard_sums):
    compute_quantization_scales(nodes[0], shard_sums)


def pack_rows(gradients, hessians, seed=0):
    packed = np.empty(len(gradients), np.int64)
    fill_packed(gradients, hessians, seed, packed)
    return packed


def compute_scales(gradients, hessians):
    """Return a node with the scales for arrays of shape (n_shards, n_rows)."""
    shard_sums, nodes = np.zeros(len(gradients), GRADIENT_SUMS_DTYPE), np.zeros(1, NODE_DTYPE)
    shard_sums["abs_gradient_sum"] = np.abs(gradients).sum(axis=1)
    shard_sums["hessian_sum"], shard_sums["max_hessian"] = hessians.sum(1), hessians.max(1)
    set_scales(nodes, shard_sums)
    return nodes[0]


@given(st.integers(0, 999), st.sampled_from([1, 2, 4095, 4096, 10_000]))
def test_packed_sum_equals_sums_of_fields(seed, n_rows):
    rng = np.random.default_rng(seed)
    gradients, hessians = rng.integers(-3000, 3000, n_rows), rng.integers(0, 3000, n_rows)
    total = pack_rows(gradients.astype(float), hessians.astype(float), seed).sum()
    assert unpack_fields(total) == (n_rows % COUNT_MODULUS, gradients.sum(), hessians.sum())


@pytest.mark.parametrize("gradient", [-2.7, -0.02, 0.02, 5.5])
def test_stochastic_rounding_is_unbiased(gradient):
    n_rows, hessian = 200_000, abs(gradient)
    packed = pack_rows(np.full(n_rows, gradient), np.full(n_rows, hessian))
    _, gradient_sum, hessian_sum = unpack_fields(packed.sum())
    tolerance = 4 * stats.bernoulli(hessian % 1).std() / np.sqrt(n_rows)
    assert gradient_sum / n_rows == pytest.approx(gradient, abs=tolerance)
    assert hessian_sum / n_rows == pytest.approx(hessian, abs=tolerance)
    rounded = {unpack_fields(value)[1] for value in np.unique(packed)}
    assert rounded == {np.floor(gradient), np.ceil(gradient)}


@given(st.integers(0, 999), st.sampled_from([-1e-20, 1.0, 1e20]))
def test_scales_use_field_range_without_overflow(seed, magnitude):
    gradients, hessians = np.random.default_rng(seed).exponential(size=(2, 4, 500))
    gradients *= magnitude  # equal signs give the largest sum
    node = compute_scales(gradients, hessians)
    scaled = gradients.ravel() * node["gradient_scale"], hessians.ravel() * node["hessian_scale"]
    count, gradient_sum, hessian_sum = unpack_fields(pack_rows(*scaled).sum())
    assert count == gradients.size
    assert gradient_sum == pytest.approx(np.sign(magnitude) * MAX_GRADIENT_SUM, rel=1e-4)
    assert hessian_sum == pytest.approx(MAX_HESSIAN_SUM, rel=1e-4)


def test_scales_map_constant_hessians_to_integer():
    node = compute_scales(np.zeros((2, 333)), np.full((2, 333), 0.25))
    assert 0.25 * node["hessian_scale"] == node["max_hessian"] == MAX_HESSIAN_SUM // 666
    assert node["gradient_scale"] == 1
