import pickle
import tracemalloc

import attrs
import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import ModelFileError, SettingError
from kodachi.trees import SparseValues, Trees, concatenate_trees, ensemble, node_factory
from support.third_party import build_dataset, make_mixed_frame

N_CLASSES = 12
RNG = np.random.default_rng(0)
FRAME = make_mixed_frame(300).with_columns(y=pl.Series(RNG.integers(N_CLASSES, size=300)).cast(str))
DATA = attrs.evolve(build_dataset(FRAME), weights=RNG.uniform(0.1, 3.0, 300))
MODELS = [
    kd.model("tree", min_samples_leaf=4),
    kd.model("tree", smoothing=3.0),
    kd.model("forest", n_estimators=9),
    kd.model("forest", n_estimators=9, max_depth=4, voting="hard"),
]


def fit_trees(model):
    return model.fit(DATA, kd.Context()).trees


def forbid_expansion(monkeypatch):
    monkeypatch.setattr(ensemble, "_MAX_EXPANDED_CLASSES", 0)
    monkeypatch.setattr(ensemble, "_MAX_EXPANDED_CELLS", 0)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_sparse_values_match_dense_values(model, monkeypatch):
    sparse = fit_trees(model)
    monkeypatch.setattr(node_factory, "_MAX_DENSE_CLASSES", N_CLASSES)
    dense = fit_trees(model)
    nodes = dense.column < 0 if getattr(model, "voting", None) == "hard" else slice(None)

    assert isinstance(sparse.stored_values, SparseValues)
    assert isinstance(dense.stored_values, np.ndarray)
    np.testing.assert_allclose(sparse.mass, dense.mass)
    np.testing.assert_allclose(sparse.value[nodes], dense.value[nodes], atol=1e-14)
    with pytest.raises(SettingError, match="sparse and with dense"):
        concatenate_trees([sparse, dense])


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_unexpanded_trees_give_identical_results(model, monkeypatch):
    trees, features, context = fit_trees(model), DATA.features, kd.Context(threads=3)
    row = np.array([features.column(index)[7] for index in range(features.n_columns)])
    expected = trees.predict(features, context)
    expected_shap = trees.contributions(features.take(np.arange(5)), context)
    forbid_expansion(monkeypatch)
    copy = pickle.loads(pickle.dumps(trees))

    assert np.array_equal(copy.predict(features, context), expected)
    assert np.array_equal(copy.predict_row(row), expected[7])
    shap = copy.contributions(features.take(np.arange(5)), context)
    assert all(map(np.array_equal, shap, expected_shap, strict=True))
    assert "value" not in vars(copy)


def test_pure_leaf_has_probability_of_exactly_one():
    trees = fit_trees(kd.model("tree"))
    assert set(trees.value[trees.column < 0].ravel()) == {0.0, 1.0}


def test_slices_and_take_values_match_expanded_values():
    trees = fit_trees(MODELS[2])
    nodes = np.random.default_rng(1).integers(trees.n_nodes, size=900)

    assert np.array_equal(trees.take_values(nodes), trees.value[nodes])
    assert np.array_equal(trees.tree(4).value, trees.value[trees.starts[4] : trees.starts[5]])
    assert trees.head(0).value.shape == (0, N_CLASSES)


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("entry_ranges", (0, 0), -1),
        ("entry_ranges", (5, 1), 10**9),
        ("entry_ranges", (-1, 0), 0),
        ("entry_classes", 3, N_CLASSES),
        ("entry_classes", 3, -1),
        ("entry_weights", 3, np.nan),
        ("smoothing", 1, -0.5),
        ("mass", 2, 0.0),
    ],
)
def test_from_state_rejects_invalid_entries(name, index, value):
    arrays = {key: array.copy() for key, array in fit_trees(MODELS[2]).to_arrays().items()}
    Trees.from_state(kd.State("trees", 2, arrays=arrays), DATA.schema, N_CLASSES)
    arrays[name][index] = value
    with pytest.raises(ModelFileError):
        Trees.from_state(kd.State("trees", 2, arrays=arrays), DATA.schema, N_CLASSES)


def test_forest_memory_is_not_nodes_times_classes():
    rng, n_classes = np.random.default_rng(2), 200
    frame = pl.DataFrame({"x": rng.random(1_000), "y": np.arange(1_000) % n_classes})
    data = build_dataset(frame.with_columns(pl.col("y").cast(str)))
    kd.model("forest", n_estimators=1).fit(data, kd.Context())  # compiles the kernels
    tracemalloc.start()
    try:
        forest = kd.model("forest").fit(data, kd.Context(threads=1))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < forest.trees.n_nodes * n_classes  # an eighth of the dense values
