import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kodachi.data import Column, Features
from kodachi.errors import CancelledError, DataError, SettingError
from kodachi.runtime import Context
from kodachi.trees import concatenate_trees
from support.tree_samples import (
    build_chain_tree,
    build_tree,
    find_leaf_naively,
    make_random_features,
    make_random_trees,
    make_schema,
    predict_naively,
)

SCHEMAS = [make_schema(), make_schema((0, 0)), make_schema((3, 63)), make_schema((32, 33, 64))]


@given(
    seed=st.integers(0, 2**32),
    schema=st.sampled_from(SCHEMAS),
    n_leaves=st.sampled_from([1, 2, 31, 256, 257]),
    shape=st.sampled_from([(1, 1), (1, 3), (3, 3), (2, 5)]),
)
def test_predict_matches_naive_traversal(seed, schema, n_leaves, shape):
    rng = np.random.default_rng(seed)
    trees = make_random_trees(rng, schema, 8, n_leaves, *shape)
    features, base = make_random_features(rng, schema, 70), rng.normal(size=shape[1])
    expected = predict_naively(trees, features.matrix(), base)
    repeats = rng.integers(70, size=5_001)

    assert np.array_equal(trees.predict(features, Context(), base), expected)
    assert np.array_equal(trees.predict(features.take(repeats), Context(), base), expected[repeats])
    assert np.array_equal([trees.predict_row(row, base) for row in features.matrix()], expected)


def test_predict_is_deterministic_across_paths_and_threads():
    rng = np.random.default_rng(0)
    schema = make_schema((0, 0, 900))
    trees, features = (
        make_random_trees(rng, schema, 300, 20),
        make_random_features(rng, schema, 20_000),
    )
    by_row = [trees.predict_row(row) for row in features.matrix()[:2_000]]
    single_threaded = trees.predict(features, Context(threads=1))

    assert np.array_equal(single_threaded[:2_000], by_row)
    assert np.array_equal(single_threaded, trees.predict(features, Context(threads=8)))


@given(
    category_set=st.sets(
        st.integers(0, 999_999) | st.integers(0, 14).map(lambda n: 32 << n), min_size=1
    )
)
def test_predict_routes_exactly_the_category_set(category_set):
    leaves = [{"mass": 1, "value": [side]} for side in (1, 0)]
    root = {"column": 0, "category_set": category_set, "mass": 2, "value": [0], "children": leaves}
    codes = [code ^ 1 << bit >> 1 for code in category_set for bit in range(21)] + [np.nan]
    features = Features([Column("id", "category")], [np.array(codes)])

    actual = build_tree(root, dict).predict(features, Context())
    assert actual.ravel().tolist() == [code in category_set for code in codes]


def test_leaves_match_naive_traversal():
    rng = np.random.default_rng(1)
    trees, features = (
        make_random_trees(rng, SCHEMAS[0], 3, 50),
        make_random_features(rng, SCHEMAS[0], 600),
    )
    expected = np.array([find_leaf_naively(trees, 2, row) for row in features.matrix()])
    rows = rng.integers(600, size=20_000)

    assert np.array_equal(trees.leaves(features, tree=2), expected)
    assert np.array_equal(trees.leaves(features, rows, 2), expected[rows])
    assert len(trees.leaves(features, rows[:0])) == 0


def test_predict_handles_deep_chain():
    trees, schema = build_chain_tree(20_000, 1), make_schema((0,))
    features = Features(schema.columns, [np.array([0, 19_999, 1e9, np.nan])])

    assert trees.predict(features, Context()).ravel().tolist() == [0, 19_999, 20_000, 20_000]
    assert trees.depths.max() == 20_000


def test_concatenate_trees_inverts_slicing():
    trees = make_random_trees(np.random.default_rng(2), SCHEMAS[0], 4, 9, n_outputs=2)
    concatenated = concatenate_trees([trees.head(0), trees.head(2), trees.tree(2), trees.tree(3)])

    assert (concatenated.n_trees, concatenated.n_leaves, concatenated.n_outputs) == (4, 36, 2)
    for name, array in trees.to_arrays().items():
        assert np.array_equal(concatenated.to_arrays()[name], array), name


def test_predict_returns_base_without_trees():
    rng = np.random.default_rng(3)
    empty, features = (
        make_random_trees(rng, SCHEMAS[0], 1, 4).head(0),
        make_random_features(rng, SCHEMAS[0], 999),
    )

    assert (empty.predict(features, Context(), np.array([2.0])) == 2).all()
    assert empty.predict_row(features.matrix()[0], np.array([2.0])) == [2]


def test_pickle_excludes_cached_tables():
    rng = np.random.default_rng(4)
    trees, features = (
        make_random_trees(rng, SCHEMAS[0], 5, 20),
        make_random_features(rng, SCHEMAS[0], 5_000),
    )
    before = pickle.dumps(trees)
    predicted = trees.predict(features, Context())

    assert pickle.dumps(trees) == before
    assert np.array_equal(pickle.loads(before).predict(features, Context()), predicted)


def test_trees_reject_out_of_range_arguments():
    rng = np.random.default_rng(5)
    trees = make_random_trees(rng, SCHEMAS[0], 3, 40, n_outputs=3)
    features = make_random_features(rng, SCHEMAS[0], 10)
    with pytest.raises(DataError, match="read 6 columns; got 2"):
        trees.predict(features.select([0, 1]), Context())
    with pytest.raises(DataError, match="read 6 columns; got 2"):
        trees.predict_row(np.zeros(2))
    with pytest.raises(SettingError, match="base of 3"):
        trees.predict(features, Context(), np.zeros(2))
    with pytest.raises(DataError, match="from 0 to 9"):
        trees.leaves(features, np.array([10]))
    with pytest.raises(SettingError, match="no tree 3"):
        trees.leaves(features, tree=3)


def test_predict_raises_when_cancelled():
    rng, context = np.random.default_rng(6), Context()
    context.cancel()
    with pytest.raises(CancelledError):
        make_random_trees(rng, SCHEMAS[0], 3, 4).predict(
            make_random_features(rng, SCHEMAS[0], 9), context
        )
