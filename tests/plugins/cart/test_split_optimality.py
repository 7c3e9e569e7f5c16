"""Tests each split against a brute-force search over all partitions."""

import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kodachi as kd
from kodachi.trees import LEAF


def make_class_cost(measure):
    def compute_cost(y, w):
        class_weights = np.bincount(y.astype(int), w)
        return w.sum() * measure(class_weights[class_weights > 0] / w.sum())

    return compute_cost


def compute_poisson_cost(y, w):
    mean = np.average(y, weights=w)
    return (w * y * np.log(np.where(y > 0, y, 1) / mean)).sum() if mean > 0 else np.inf


COSTS = {
    "gini": make_class_cost(lambda fractions: 1 - (fractions**2).sum()),
    "entropy": make_class_cost(lambda fractions: -(fractions * np.log2(fractions)).sum()),
    "mse": lambda y, w: (w * (y - np.average(y, weights=w)) ** 2).sum(),
    "poisson": compute_poisson_cost,
}


def iter_partitions(values, is_category):
    missing, distinct = np.isnan(values), np.unique(values[~np.isnan(values)])
    if is_category:
        sizes = range(1, len(distinct) + 1)
        subsets = itertools.chain(*(itertools.combinations(distinct, size) for size in sizes))
        yield from (np.isin(values, subset) for subset in subsets)
        return
    for threshold in distinct:
        yield values <= threshold
        if missing.any():
            yield (values <= threshold) | missing


def compute_left_mask(trees, node, values, is_category):
    category_set = trees.categories[trees.category_starts[node] : trees.category_starts[node + 1]]
    if is_category:
        return np.isin(values, category_set) != trees.missing_left[node]
    return np.where(np.isnan(values), trees.missing_left[node], values <= trees.threshold[node])


def assert_splits_optimal(frame, impurity, min_samples_leaf=1, max_depth=None):
    task = "classification" if impurity in ("gini", "entropy") else "regression"
    model = kd.model(
        "tree", impurity=impurity, min_samples_leaf=min_samples_leaf, max_depth=max_depth
    )
    fitted = kd.fit(model, frame, target="y", weight="w", task=task)
    trees, x = fitted.predictor.trees, fitted.encode(frame).matrix()
    y, w = frame["y"].to_numpy().astype(float), frame["w"].to_numpy()
    is_category, cost = [column.is_category for column in fitted.schema.columns], COSTS[impurity]

    def compute_split_cost(rows, left):
        if min(left.sum(), (~left).sum()) < min_samples_leaf:
            return np.inf
        return sum(cost(y[side], w[side]) for side in (rows[left], rows[~left]))

    stack = [(0, np.arange(len(y)))]
    while stack:
        node, rows = stack.pop()
        assert trees.mass[node] == pytest.approx(w[rows].sum() / w.mean())
        if task == "regression":
            assert trees.value[node, 0] == pytest.approx(np.average(y[rows], weights=w[rows]))
        if trees.depths[node] == max_depth or len(set(y[rows])) == 1:
            assert trees.column[node] == LEAF
            continue
        partitions = itertools.chain(*map(iter_partitions, x[rows].T, is_category, strict=False))
        min_cost = min((compute_split_cost(rows, left) for left in partitions), default=np.inf)
        if (column := trees.column[node]) == LEAF:
            assert min_cost == np.inf
            continue
        left = compute_left_mask(trees, node, x[rows, column], is_category[column])
        assert compute_split_cost(rows, left) == pytest.approx(min_cost, rel=1e-9, abs=1e-9)
        stack += [(trees.left[node], rows[left]), (trees.left[node] + 1, rows[~left])]


def make_frame(seed, n_rows, n_values, *, missing_rate, categories):
    """Return a random frame whose target has `n_values` distinct values."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3, n_rows))
    score = x[0] * x[1] + np.sin(3 * x[2]) + rng.normal(size=n_rows)
    y = score.argsort().argsort() * n_values // n_rows
    x[1], x[2] = np.round(x[1] * 30), np.round(x[2])
    x[rng.random(x.shape) < missing_rate] = np.nan
    frame = pl.DataFrame(dict(zip("abc", x, strict=True)), nan_to_null=True)
    frame = frame.with_columns(y=y, w=rng.uniform(0.1, 3, n_rows))
    return frame.with_columns(pl.col("c").cast(pl.String)) if categories else frame


@pytest.mark.parametrize("impurity", COSTS)
@given(
    seed=st.integers(0, 10**6), n_rows=st.integers(6, 24), missing_rate=st.sampled_from([0, 0.3])
)
def test_tree_finds_optimal_splits_in_small_nodes(impurity, seed, n_rows, missing_rate):
    n_values = 2 if impurity in ("gini", "entropy") else 5
    # If the criterion rejects some children, the best subset need not be a prefix of the order.
    frame = make_frame(
        seed, n_rows, n_values, missing_rate=missing_rate, categories=impurity != "poisson"
    )
    assert_splits_optimal(frame, impurity)


@pytest.mark.parametrize(
    ("impurity", "n_values"),
    [("gini", 2), ("entropy", 2), ("gini", 3), ("mse", 50), ("poisson", 5)],
)
@pytest.mark.parametrize(("missing_rate", "min_samples_leaf"), [(0, 1), (0.2, 1), (0.2, 37)])
def test_tree_finds_optimal_splits_in_screened_nodes(
    impurity, n_values, missing_rate, min_samples_leaf
):
    frame = make_frame(min_samples_leaf, 700, n_values, missing_rate=missing_rate, categories=False)
    assert_splits_optimal(frame, impurity, min_samples_leaf, max_depth=3)


@pytest.mark.parametrize(("impurity", "n_values"), [("gini", 2), ("gini", 3), ("mse", 50)])
@pytest.mark.parametrize("floor", [None, -999.0])
@pytest.mark.parametrize(("n_rows", "max_depth"), [(60, None), (900, 2)])
def test_tree_finds_optimal_splits_in_sparse_columns(impurity, n_values, floor, n_rows, max_depth):
    frame = make_frame(0, n_rows, n_values, missing_rate=0.6, categories=False)
    if floor is not None:
        frame = frame.with_columns(pl.col("a", "b", "c").fill_null(floor))
    assert_splits_optimal(frame, impurity, max_depth=max_depth)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_tree_splits_directly_above_frequent_minimum(n_classes):
    x = np.maximum(np.random.default_rng(0).normal(size=3_000), 0.0)
    y = (x > 0) * (1 + np.arange(3_000) % (n_classes - 1))
    fitted = kd.fit("tree", pl.DataFrame({"x": x, "y": y}), target="y", task="classification")
    assert fitted.predictor.trees.threshold[0] == x[x > 0].min() / 2


@given(seed=st.integers(0, 10**6), n_rows=st.integers(13, 40), min_samples_leaf=st.integers(1, 3))
def test_incremental_gini_finds_optimal_splits(seed, n_rows, min_samples_leaf):
    frame = make_frame(seed, n_rows, 12, missing_rate=0.3, categories=False)
    assert_splits_optimal(frame, "gini", min_samples_leaf)


def test_incremental_gini_tolerates_extreme_weights():
    frame = make_frame(0, 400, 3, missing_rate=0.5, categories=False)
    weights = 10.0 ** np.random.default_rng(0).integers(-18, 1, 400)
    assert_splits_optimal(frame.with_columns(w=weights), "gini", max_depth=1)


def test_tree_finds_optimal_splits_with_negative_impurity():
    @kd.impurity("classification")
    def shifted_gini(fractions):
        return -(fractions[0] ** 2 + fractions[1] ** 2 + fractions[2] ** 2)

    frame = make_frame(0, 5_000, 3, missing_rate=0.1, categories=False)
    shifted, standard = (
        kd.fit(kd.model("tree", impurity=impurity, max_depth=5), frame, target="y", weight="w")
        for impurity in (shifted_gini, "gini")
    )
    assert str(shifted.predictor) == str(standard.predictor)
