"""The split search kernels, compared with exhaustive NumPy references."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from kodachi.compiling import kernel
from kodachi.trees import CELLS_PER_COLUMN
from kodachi_boosting import split_search
from kodachi_boosting.split_search import INVALID_SCORE, SplitParams

SEEDS, BIN_COUNTS = st.integers(0, 999), st.sampled_from([2, 3, 17, 100, 256])


@kernel(allocates=False)
def find_valid_range(histogram, first_bin, missing_right, params):
    return split_search.find_valid_range(histogram, first_bin, missing_right, params)


@kernel(allocates=False)
def score_splits(histogram, bin_range, missing_right, total, monotonic_cst, params, scores):
    return split_search.score_splits(
        histogram, bin_range, missing_right, total, monotonic_cst, params, scores
    )


@kernel(allocates=False)
def sort_categories(histogram, n_rows, ranks, sorted_histogram, keys):
    return split_search.sort_categories(histogram, n_rows, ranks, sorted_histogram, keys)


@kernel(allocates=False)
def sample_columns(count, masks):
    for seed in range(len(masks)):
        split_search.sample_columns(count, seed * 7919, masks[seed])


def make_bins(seed, n_bins):
    """Return the count, gradient sum and Hessian sum of each bin, and their packed form."""
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 6, n_bins)
    counts[-1] += 1
    gradients = counts * rng.integers(-9000, 9000, n_bins)
    hessians = counts * rng.integers(1, 5000, n_bins)
    return counts, gradients, hessians, (counts << 52) + (gradients << 25) + hessians


def make_params(l1=0, l2=1, min_samples_leaf=1):
    return SplitParams(np.float32(l1), np.float32(l2), np.int32(min_samples_leaf), np.int32(2**30))


@given(SEEDS, BIN_COUNTS, st.integers(1, 30), st.booleans())
def test_valid_range_matches_linear_scan(seed, n_bins, min_samples_leaf, missing_left):
    counts, _, _, packed = make_bins(seed, n_bins)
    left_counts = counts.cumsum() - (0 if missing_left else counts[0])
    is_valid = np.minimum(left_counts, counts.sum() - left_counts) >= min_samples_leaf
    params = make_params(min_samples_leaf=min_samples_leaf)
    start, stop = find_valid_range(packed.cumsum(), 1, 0 if missing_left else packed[0], params)
    assert list(range(start, stop)) == [index for index in range(1, n_bins) if is_valid[index]]


@pytest.mark.parametrize(("l1", "monotonic_cst"), [(0, 0), (4000, 0), (0, 1), (4000, -1)])
@given(seed=SEEDS, n_bins=BIN_COUNTS, missing_left=st.booleans())
def test_split_scores_match_formula(l1, monotonic_cst, seed, n_bins, missing_left):
    _, gradients, hessians, packed = make_bins(seed, n_bins)
    l2, start, stop = 300, 1 + seed % (n_bins - 1), n_bins

    def sum_children(values):
        left = values.cumsum() - (0 if missing_left else values[0])
        return np.array([left, values.sum() - left], float)[:, start:stop]

    gradient_sums, hessian_sums = sum_children(gradients), sum_children(hessians) + l2
    gradient_sums = np.sign(gradient_sums) * np.maximum(np.abs(gradient_sums) - l1, 0)
    left_value, right_value = -gradient_sums / hessian_sums
    expected = (gradient_sums**2 / hessian_sums).sum(axis=0)
    expected[monotonic_cst * (right_value - left_value) < 0] = INVALID_SCORE

    histogram, scores = np.zeros(CELLS_PER_COLUMN, np.int64), np.zeros(CELLS_PER_COLUMN, np.float32)
    histogram[:n_bins] = packed.cumsum()
    missing_right, params = 0 if missing_left else packed[0], make_params(l1, l2)
    best = score_splits(
        histogram, (start, stop), missing_right, packed.sum(), monotonic_cst, params, scores
    )
    np.testing.assert_allclose(scores[start:stop], expected, rtol=1e-5)
    assert best == scores[start:stop].max()


@given(SEEDS, BIN_COUNTS)
def test_sort_categories_orders_by_smoothed_mean_gradient(seed, n_bins):
    counts, gradients, hessians, packed = make_bins(seed, n_bins)
    ranks, sorted_histogram = np.empty(n_bins, np.int32), np.empty(n_bins, np.int64)
    n_present = sort_categories(
        packed.cumsum(), counts.sum(), ranks, sorted_histogram, np.empty(n_bins, np.float32)
    )
    present = np.flatnonzero(counts)
    assert sorted(ranks[present]) == list(range(n_present))
    assert (ranks[counts == 0] == -1).all()
    order = present[np.argsort(ranks[present])]
    np.testing.assert_array_equal(sorted_histogram[:n_present], packed[order].cumsum())
    centered = gradients - gradients.sum() / (hessians.sum() + 0.5) * hessians
    keys = (centered / (hessians + 10 * hessians.sum() / counts.sum() + 0.5))[order]
    # The kernel replaces the low 8 bits of each float32 key.
    assert (np.diff(keys) >= -(2.0**-14) * np.abs(keys[1:])).all()


@pytest.mark.parametrize("count", [1, 2, 4])
def test_sample_columns_draws_uniform_subsets(count):
    masks = np.empty((5000, 5), np.uint8)
    sample_columns(count, masks)
    assert (masks.sum(axis=1) == count).all()
    frequencies = np.unique(masks, axis=0, return_counts=True)[1]
    assert len(frequencies) == (10 if count == 2 else 5)
    assert stats.chisquare(frequencies).pvalue > 1e-3
