import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kodachi.data import Features
from kodachi.errors import LimitError
from kodachi.runtime import Context
from kodachi.trees import LEAF
from support.tree_samples import (
    build_chain_tree,
    compute_shapley_values,
    convert_lightgbm,
    find_child_naively,
    make_random_features,
    make_random_trees,
    make_schema,
)


def compute_conditional_mean(trees, row, known):
    """Return the expected prediction given only the `known` columns of `row`."""

    def compute_subtree_mean(root, node):
        column, left = trees.column[node], root + trees.left[node]
        if column == LEAF:
            return trees.value[node]
        if column in known:
            return compute_subtree_mean(root, find_child_naively(trees, root, node, row[column]))
        weight_sums = trees.mass[left : left + 2]
        weights = weight_sums if weight_sums.any() else None
        return np.average(
            [compute_subtree_mean(root, left), compute_subtree_mean(root, left + 1)],
            axis=0,
            weights=weights,
        )

    total = np.zeros(trees.n_outputs)
    for root, first in zip(trees.starts, trees.first_output, strict=False):
        total[first : first + trees.value.shape[1]] += compute_subtree_mean(root, root)
    return total


@given(
    seed=st.integers(0, 2**32),
    n_leaves=st.sampled_from([1, 2, 7, 25]),
    shape=st.sampled_from([(1, 1), (1, 2), (3, 3)]),
)
def test_contributions_match_shapley_definition(seed, n_leaves, shape):
    rng, schema = np.random.default_rng(seed), make_schema((0, 0, 4, 70))
    trees, features = (
        make_random_trees(rng, schema, 2, n_leaves, *shape),
        make_random_features(rng, schema, 3),
    )
    trees = attrs.evolve(
        trees,
        mass=trees.mass * (rng.random(trees.n_nodes) < 0.8),
        value=trees.value * (rng.random(trees.value.shape) < 0.6),
    )
    values, mean = trees.contributions(features, Context())

    assert mean == pytest.approx(compute_conditional_mean(trees, None, ()), abs=1e-12)
    for row, actual in zip(features.matrix(), values, strict=True):
        expected = compute_shapley_values(
            lambda known, row=row: compute_conditional_mean(trees, row, known), 4
        )
        assert actual == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_contributions_match_lightgbm(n_classes):
    lightgbm = pytest.importorskip("lightgbm")
    rng, schema = np.random.default_rng(0), make_schema((0,) * 10 + (5, 90))
    matrix = make_random_features(rng, schema, 3_000).matrix().clip(-9, 9)
    y = np.nansum(matrix, axis=1).astype(int) % n_classes
    booster = (
        lightgbm.LGBMClassifier(
            n_estimators=8, num_leaves=60, min_data_per_group=5, verbose=-1, n_jobs=1
        )
        .fit(matrix, y, categorical_feature=[10, 11])
        .booster_
    )
    trees, features = convert_lightgbm(booster, schema), Features(schema.columns, matrix[:300].T)
    values, mean = trees.contributions(features, Context())
    expected = booster.predict(matrix[:300], pred_contrib=True, num_threads=1).reshape(300, -1, 13)

    assert len(trees.categories)
    assert values == pytest.approx(expected[:, :, :-1], abs=1e-12)
    assert mean == pytest.approx(expected[0, :, -1], abs=1e-12)


@pytest.mark.parametrize(("depth", "n_columns"), [(20_000, 3), (400, 400)])
def test_contributions_sum_to_prediction_in_deep_trees(depth, n_columns):
    trees, schema = build_chain_tree(depth, n_columns), make_schema((0,) * n_columns)
    values = np.random.default_rng(1).uniform(0.9 * depth, 1.1 * depth, (n_columns, 6))
    features = Features(schema.columns, values)
    shap_values, mean = trees.contributions(features, Context())

    assert mean + shap_values.sum(axis=2) == pytest.approx(
        trees.predict(features, Context()), rel=1e-9
    )


def test_contributions_reject_excessive_depth():
    features = Features(make_schema((0,) * 5_000).columns, np.zeros((5_000, 1)))
    with pytest.raises(LimitError, match="max_depth"):
        build_chain_tree(5_000, 5_000).contributions(features, Context())


def test_contributions_are_deterministic_across_batches_and_threads():
    rng, schema = np.random.default_rng(2), make_schema()
    trees, features = make_random_trees(rng, schema, 6, 40), make_random_features(rng, schema, 301)
    batch_values, _ = trees.contributions(features, Context(threads=1))

    assert np.array_equal(batch_values, trees.contributions(features, Context(threads=8))[0])
    assert np.array_equal(batch_values[7:8], trees.contributions(features.take([7]), Context())[0])


def test_contributions_are_zero_without_trees():
    rng, schema = np.random.default_rng(3), make_schema()
    empty = make_random_trees(rng, schema, 1, 2).head(0)
    values, mean = empty.contributions(
        make_random_features(rng, schema, 4), Context(), np.array([5.0])
    )

    assert not values.any()
    assert mean == [5]
