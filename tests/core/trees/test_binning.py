import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kodachi.data import Column, Features
from kodachi.runtime import Context
from kodachi.trees import MISSING_BIN, bin_features
from kodachi.trees.binning import _compute_dense_ranks


def bin_column(values, max_bins=255, column=None):
    features = Features([column or Column("x")], [np.asarray(values)])
    bins = bin_features(features, Context(), max_bins)
    return bins.by_column[0], bins.edges[0, : bins.n_bins[0]]


@given(st.lists(st.floats(), min_size=1, max_size=80), st.integers(2, 255))
def test_bin_features_matches_edges(values, max_bins):
    values = np.array(values)
    actual, edges = bin_column(values, max_bins)
    expected = np.where(np.isnan(values), MISSING_BIN, np.searchsorted(edges[1:], values) + 1)
    np.testing.assert_array_equal(actual, expected)
    assert len(edges) - 1 == min(max_bins, len(np.unique(values[~np.isnan(values)])))


@pytest.mark.parametrize(
    "values",
    [[1.7e9, 1.7e9 + 1], [0, 1e-8], [-np.inf, 0, np.inf], [1, np.nextafter(1, 2)], [0, 5e-324]],
)
def test_bin_features_separates_close_and_extreme_values(values):
    assert bin_column(values)[0].tolist() == list(range(1, len(values) + 1))


def test_bin_features_keeps_rare_values():
    values = np.zeros(300_000, np.float32)
    values[[7, 123_456, 299_999]] = 1, 2, 3
    assert np.bincount(bin_column(values)[0]).tolist() == [0, 299_997, 1, 1, 1]


def test_bin_features_gives_frequent_value_one_bin():
    sizes = np.bincount(bin_column(np.r_[np.zeros(19_700), np.arange(1, 301)])[0])
    assert (len(sizes), sizes[1], sizes[2:].max()) == (256, 19_700, 2)


def test_bin_features_balances_bin_sizes():
    sizes = np.bincount(bin_column(np.random.default_rng(0).beta(2, 5, 200_000))[0])[1:]
    np.testing.assert_allclose(sizes, 200_000 / 255, rtol=0.3)


def test_bin_features_limits_bins_for_gaps_in_heavy_tail():
    sizes = np.bincount(bin_column(np.random.default_rng(0).pareto(0.5, 60_000))[0])[1:]
    assert (sizes > 0.9 * 60_000 / 255).sum() >= 255 - 255 // 8 - 1


@pytest.mark.parametrize("max_bins", [48, 255])
@pytest.mark.parametrize(
    "clusters",
    [
        {0: 19_970, 1000: 30},
        {-1000: 3, 0: 19_997},
        {0: 10_020, 2: 9_980},
        {0: 19_900, 1000: 30, 2000: 30, 3000: 30, 1e12: 1},
        {0: 400_000, 1000: 1},
    ],
)
def test_bin_features_has_edge_in_each_wide_gap(clusters, max_bins):
    offsets = np.repeat(list(clusters), list(clusters.values()))
    bins, _ = bin_column(offsets + np.random.default_rng(0).random(len(offsets)), max_bins)
    assert sum(len(np.unique(bins[offsets == offset])) for offset in clusters) == max_bins


def test_bin_features_maps_rarest_categories_to_missing():
    column = Column("c", "category", tuple("abcde"))
    actual, codes = bin_column([4, 4, 4, 1, 1, 2, np.nan], 2, column)
    assert (actual.tolist(), codes[1:].tolist()) == ([2, 2, 2, 1, 1, 0, 0], [1, 4])


def test_bin_features_caches_result():
    features = Features([Column("x")], [np.arange(5.0)])
    assert bin_features(features, Context()) is bin_features(features, Context())


@pytest.mark.parametrize(
    ("n_rows", "n_values"), [(9, 3), (3_000, 255), (40_000, 3_000), (90_000, 10**9)]
)
def test_dense_ranks_match_numpy(n_rows, n_values):
    values = np.random.default_rng(0).integers(n_values, size=n_rows) / 7
    values[:5] = np.nan, -np.inf, np.inf, -0.0, 0.0
    (ranks,) = _compute_dense_ranks(Features([Column("x")], [values]), [0], Context())
    assert ranks[0] == 0
    assert np.array_equal(ranks[1:], np.unique(values[1:], return_inverse=True)[1] + 1)
