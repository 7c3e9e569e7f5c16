"""Compares trees with scikit-learn's, on float32 values, and with a published tree."""

import numpy as np
import polars as pl
import pytest

import kodachi as kd

sklearn_tree = pytest.importorskip("sklearn.tree")


def fit_with_sklearn(criterion, n_classes, *, missing_rate=0.0, n_rows=3_000, **params):
    """Return both outputs and both trees. Unequal sample weights prevent tied gains."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(n_rows, 6)).astype(np.float32)
    score = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + x[:, 3] + rng.normal(size=n_rows)
    y = score.argsort().argsort() * n_classes // n_rows if n_classes else np.exp(score / 3.0)
    x[rng.random(x.shape) < missing_rate] = np.nan
    w = rng.uniform(0.5, 2, n_rows)
    frame = pl.DataFrame(x).with_columns(y=y, w=w)
    model = kd.model("tree", impurity=criterion.replace("squared_error", "mse"), **params)
    fitted = kd.fit(model, frame, target="y", weight="w")
    peer_class = (
        sklearn_tree.DecisionTreeClassifier if n_classes else sklearn_tree.DecisionTreeRegressor
    )
    peer = peer_class(criterion=criterion, random_state=0, **params).fit(x, y, w)
    expected = peer.predict_proba(x) if n_classes else peer.predict(x)[:, np.newaxis]
    return fitted.outputs(frame), expected, fitted.predictor, peer


@pytest.mark.parametrize("missing_rate", [0.0, 0.15])
@pytest.mark.parametrize(
    ("criterion", "n_classes"),
    [("gini", 2), ("gini", 3), ("entropy", 2), ("squared_error", 0), ("poisson", 0)],
)
def test_tree_matches_sklearn_at_depth_six(criterion, n_classes, missing_rate):
    actual, expected, tree, peer = fit_with_sklearn(
        criterion, n_classes, missing_rate=missing_rate, max_depth=6
    )
    np.testing.assert_allclose(actual, expected, atol=1e-9)
    assert tree.depth == peer.get_depth() == 6


@pytest.mark.parametrize(("criterion", "n_classes"), [("gini", 3), ("squared_error", 0)])
@pytest.mark.parametrize(
    "params",
    [
        {"min_samples_leaf": 40},
        {"min_samples_split": 200},
        {"min_impurity_decrease": 0.001},
        {"max_leaf_nodes": 2},
        {"max_leaf_nodes": 45},
        {"max_leaf_nodes": 20, "max_depth": 5},
        {"ccp_alpha": 0.001},
        {"ccp_alpha": 0.005},
        {"ccp_alpha": 10.0},
    ],
    ids=str,
)
def test_stopping_and_pruning_match_sklearn(criterion, n_classes, params):
    actual, expected, tree, peer = fit_with_sklearn(criterion, n_classes, **params)
    np.testing.assert_allclose(actual, expected, atol=1e-9)
    assert tree.n_leaves == peer.get_n_leaves()


def test_thresholds_match_sklearn():
    _, _, tree, peer = fit_with_sklearn("squared_error", 0, max_depth=4, min_samples_leaf=20)
    actual = tree.trees.threshold[tree.trees.left > 0]
    expected = peer.tree_.threshold[peer.tree_.children_left > 0]
    np.testing.assert_allclose(np.sort(actual), np.sort(expected), rtol=1e-6)


def test_tree_matches_sklearn_with_32_bit_ranks():
    actual, expected, _, _ = fit_with_sklearn("gini", 2, n_rows=70_000, max_depth=3)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_tree_matches_islr_hitters_example(real_data):
    frame = real_data("hitters").drop_nulls("Salary")
    frame = frame.select("Years", "Hits", pl.col("Salary").log())
    tree = kd.fit(kd.model("tree", max_leaf_nodes=3), frame, target="Salary").predictor
    leaves = tree.trees.left == 0
    assert tree.trees.mass[leaves].tolist() == [90, 90, 83]
    assert tree.trees.value[leaves, 0] == pytest.approx([5.106790, 5.998380, 6.739687], abs=1e-6)
    assert "Years ≤ 4.5" in str(tree)
    assert "Hits ≤ 117.5" in str(tree)
