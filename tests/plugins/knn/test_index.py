"""Compares each search index with a naive float64 search."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import pairwise_distances
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import kodachi as kd
from kodachi_knn import KNeighbors, brute_force, neighbours
from kodachi_knn.distance import Points
from kodachi_knn.index import drop_excess_duplicates

for_each_algorithm = pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])


def make_frame(numeric, codes=None):
    columns = {f"x{index}": column for index, column in enumerate(numeric.T)}
    if codes is not None:
        columns |= {f"c{index}": column.astype(str) for index, column in enumerate(codes.T)}
    return pl.DataFrame(columns)


def search_index(train, queries, k, **params):
    model = KNeighbors(n_neighbors=k, **{"standardize": False} | params)
    fitted = kd.fit(model, train.with_columns(y=0.5), "y")
    actual = neighbours(fitted, queries)
    return actual["row"].to_numpy().reshape(-1, k), actual["distance"].to_numpy().reshape(-1, k)


def search_naively(train, queries, k, metric="euclidean", mismatches=0):
    totals = np.zeros((len(queries), len(train)))
    with np.errstate(over="ignore"):
        for column in range(train.shape[1]):
            differences = queries[:, column, None] - train[:, column]
            totals += abs(differences) if metric == "manhattan" else differences * differences
    totals += 2 * mismatches
    rows = totals.argsort(axis=1, kind="stable")[:, :k]
    nearest = np.take_along_axis(totals, rows, axis=1)
    return rows, nearest if metric == "manhattan" else np.sqrt(nearest)


@pytest.mark.parametrize("k", [1, 150])
def test_chunked_brute_force_matches_naive_search(k, monkeypatch):
    monkeypatch.setattr(brute_force, "_MAX_CHUNK_CELLS", 1_000)
    train, queries = np.split(np.random.default_rng(0).integers(0, 9, (1_300, 4)) / 3, [1_000])
    actual = search_index(make_frame(train), make_frame(queries), k, algorithm="brute")
    assert all(map(np.array_equal, actual, search_naively(train, queries, k), strict=True))


DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "ties": lambda rng, shape: rng.integers(0, 3, shape).astype(float),
    "sorted": lambda rng, shape: np.sort(rng.normal(size=shape), axis=0),
    "far from 0": lambda rng, shape: 1.7e9 + rng.integers(0, 50, shape),
    "finer than float32": lambda rng, shape: rng.integers(0, 2, shape) + rng.random(shape) * 1e-9,
    "heavy tails": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.integers(-25, 25, shape),
    "mixed units": lambda rng, shape: (
        rng.normal(size=shape) * 1e4 ** np.arange(shape[1]).clip(0, 5)
    ),
}


@for_each_algorithm
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@given(seed=st.integers(0, 2**32))
def test_search_matches_naive_reference(algorithm, metric, distribution, seed):
    rng = np.random.default_rng(seed)
    n_rows, n_queries = int(2 ** rng.uniform(0, 10)), rng.integers(1, 30)
    k, n_numeric, n_categorical = (
        int(n_rows ** rng.random()),
        rng.integers(1, 20),
        rng.integers(0, 3),
    )
    order = rng.permutation(n_rows + n_queries)
    query_rows, train_rows = order[:n_queries], np.sort(order[n_queries:])
    numeric = DISTRIBUTIONS[distribution](rng, (len(order), n_numeric))
    codes = rng.integers(0, 3, (len(order), n_categorical if n_rows > 60 else 0))
    frame = make_frame(numeric, codes)
    mismatches = (codes[query_rows, None] != codes[train_rows]).sum(axis=2)

    actual = search_index(
        frame[train_rows], frame[query_rows], k, algorithm=algorithm, metric=metric
    )

    np.testing.assert_equal(
        actual, search_naively(numeric[train_rows], numeric[query_rows], k, metric, mismatches)
    )


@for_each_algorithm
@pytest.mark.parametrize("n_columns", [2, 9])
def test_search_matches_naive_reference_on_multiple_threads(algorithm, n_columns, monkeypatch):
    monkeypatch.setenv("KODACHI_THREADS", "3")
    train, queries = np.split(np.random.default_rng(0).normal(size=(70_040, n_columns)), [70_000])
    actual = search_index(make_frame(train), make_frame(queries), 7, algorithm=algorithm)
    np.testing.assert_equal(actual, search_naively(train, queries, 7))


@for_each_algorithm
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_mixed_columns_match_standardized_one_hot_distances(algorithm, metric):
    rng = np.random.default_rng(1)
    numeric, codes = rng.normal(5, [1, 100, 0.01], (450, 3)), rng.integers(0, 4, (450, 2))
    scaled = StandardScaler().fit(numeric[:400]).transform(numeric)
    dense = np.hstack([scaled, OneHotEncoder(sparse_output=False).fit_transform(codes)])
    expected = pairwise_distances(dense[400:], dense[:400], metric)
    frame = make_frame(numeric, codes)

    rows, distances = search_index(
        frame[:400], frame[400:], 9, algorithm=algorithm, metric=metric, standardize=True
    )

    np.testing.assert_array_equal(rows, expected.argsort(axis=1)[:, :9])
    np.testing.assert_allclose(distances, np.sort(expected, axis=1)[:, :9], atol=1e-9)


@for_each_algorithm
def test_cosine_is_scale_invariant_and_zero_rows_have_distance_one(algorithm):
    train = make_frame(np.array([[0, 0], [1e-200, 0], [0, 3e200], [-2.0, 0]]))
    queries = make_frame(np.array([[5.0, 0]]))
    rows, distances = search_index(train, queries, 4, algorithm=algorithm, metric="cosine")
    assert (rows.tolist(), distances.tolist()) == ([[1, 0, 2, 3]], [[0, 1, 1, 2]])


@for_each_algorithm
@pytest.mark.parametrize("k", [1, 11, 40, 300])
def test_search_breaks_ties_by_row_index(algorithm, k):
    grid = np.random.default_rng(2).integers(0, 3, (300, 3)).astype(float)
    actual = search_index(make_frame(grid), make_frame(grid), k, algorithm=algorithm)
    np.testing.assert_equal(actual, search_naively(grid, grid, k))


@for_each_algorithm
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("exponent", [-1000, -600, -80, 80, 600, 1000])
def test_search_is_invariant_to_magnitude(algorithm, metric, exponent):
    train, queries = np.split(np.random.default_rng(3).normal(size=(220, 3)), [200])
    frames = make_frame(np.ldexp(train, exponent)), make_frame(np.ldexp(queries, exponent))
    rows, distances = search_index(*frames, 4, algorithm=algorithm, metric=metric)
    np.testing.assert_equal(
        (rows, np.ldexp(distances, -exponent)), search_naively(train, queries, 4, metric)
    )


@for_each_algorithm
def test_search_returns_valid_rows_when_distances_overflow(algorithm):
    train, queries = np.random.default_rng(4).normal(size=(70, 2)), np.array([[1e300, -1e300]])
    rows, distances = search_index(make_frame(train), make_frame(queries), 3, algorithm=algorithm)
    assert (rows.tolist(), distances.tolist()) == ([[0, 1, 2]], [[np.inf] * 3])


def test_drop_excess_duplicates_keeps_first_k_copies():
    numeric, codes = np.ones((8000, 3)), np.zeros((8000, 1), np.int32)
    numeric[6000, 2], codes[7000] = 2, 1
    selected = drop_excess_duplicates(Points(numeric, codes, np.ones(8000), False), 5)
    assert selected.tolist() == [0, 1, 2, 3, 4, 6000, 7000]
