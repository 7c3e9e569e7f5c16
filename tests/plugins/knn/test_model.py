import copy
import pickle
import tracemalloc

import attrs
import numpy as np
import polars as pl
import pytest
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.preprocessing import StandardScaler

import kodachi as kd
from kodachi.errors import CancelledError, DataError, ModelFileError, SettingError
from kodachi.plugins import dump, restore
from kodachi_knn import KNeighbors, neighbours
from kodachi_knn.brute_force import BruteForceIndex
from support.encoded_datasets import encode_dataset


def make_frame(n_rows=300, n_columns=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, n_columns)) * np.arange(1, n_columns + 1)
    return pl.DataFrame(x).with_columns(y=x[:, 0] + rng.normal(size=n_rows))


def make_queries(*values):
    return pl.DataFrame({"x": values}, strict=False)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("n_classes", [0, 2, 4])
def test_predict_matches_scikit_learn(weights, metric, n_classes):
    frame = make_frame()
    if n_classes:
        frame = frame.with_columns(pl.col("y").rank("ordinal") * n_classes // 301)
    train, test = frame[:250], frame[250:]
    params = {"n_neighbors": 6, "weights": weights, "metric": metric}
    scaler = StandardScaler().fit(train.drop("y").to_numpy())
    reference = (KNeighborsClassifier if n_classes else KNeighborsRegressor)(**params)
    reference.fit(scaler.transform(train.drop("y").to_numpy()), train["y"].to_numpy())
    predict = reference.predict_proba if n_classes else reference.predict

    outputs = kd.fit(kd.model("knn", **params), train, "y").outputs(test)

    expected = predict(scaler.transform(test.drop("y").to_numpy()))
    np.testing.assert_allclose(outputs.ravel(), expected.ravel(), atol=1e-9)


@pytest.mark.parametrize(("k", "expected"), [(1, [[43, 58], [68, 83]]), (3, [[48, 55], [63, 86]])])
def test_predict_matches_published_smarket_confusion_matrices(real_data, k, expected):
    market = real_data("smarket")
    train = market.filter(pl.col("Year") < 2005).select("Lag1", "Lag2", "Direction")
    test = market.filter(pl.col("Year") == 2005)
    fitted = kd.fit(KNeighbors(n_neighbors=k, standardize=False), train, "Direction")
    matrix = kd.confusion_matrix(test["Direction"], fitted.predict(test))
    assert [matrix["Down"].to_list(), matrix["Up"].to_list()] == expected


@pytest.mark.parametrize("farther_class", ["a", "z"])
def test_predict_breaks_vote_ties_by_nearest_row(farther_class):
    frame = pl.DataFrame({"x": [5, 1], "y": [farther_class, "b"]})
    fitted = kd.fit(KNeighbors(n_neighbors=2), frame, "y")
    assert fitted.predict(make_queries(0, 0)).to_list() == ["b", "b"]
    assert fitted.predict_row({"x": 0}) == "b"
    assert fitted.predict_proba_row({"x": 0}) == pytest.approx({"b": 0.5, farther_class: 0.5})


def test_distance_weights_use_only_exact_matches():
    frame = pl.DataFrame({"x": [0, 0, 1], "y": [1.0, 3.0, 100.0]})
    fitted = kd.fit(KNeighbors(n_neighbors=3, weights="distance"), frame, "y")
    assert fitted.predict_row({"x": 0}) == 2


def test_fit_rejects_more_neighbors_than_rows():
    with pytest.raises(SettingError, match="n_neighbors is 5, but there are only 4 training rows"):
        kd.fit("knn", make_frame(4), "y")


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("pair", [(1700000000, 1700000001), (0.0, 1e-8), (1e-300, 2e-300)])
def test_predict_distinguishes_close_values(pair, standardize):
    frame = pl.DataFrame({"x": pair * 50, "y": [0, 1] * 50})
    fitted = kd.fit(KNeighbors(standardize=standardize), frame, "y")
    assert fitted.predict(make_queries(*pair)).to_list() == [0, 1]


def test_infinite_value_error_names_column():
    frame = pl.DataFrame({"x": [-np.inf, 0, np.inf, np.nan] * 5, "y": [0, 1, 2, 3] * 5})
    with pytest.raises(DataError, match="'x' holds an infinity"):
        kd.fit("knn", frame, "y")


@pytest.mark.parametrize("standardize", [True, False])
def test_constant_columns_predict_mean(standardize):
    frame = pl.DataFrame({"x": 0.1, "text": "a", "none": None, "y": np.arange(50.0)})
    fitted = kd.fit(KNeighbors(standardize=standardize), frame, "y")
    assert fitted.predict(frame[:2]).to_list() == [24.5, 24.5]


def test_predict_imputes_mean_and_treats_unseen_category_as_missing():
    frame = pl.DataFrame({"x": [0, 5, 10, 5], "c": ["a", "a", "b", None], "y": [1.0, 2, 3, 4]})
    fitted = kd.fit(KNeighbors(n_neighbors=1), frame, "y")
    assert fitted.predict_row({"x": None, "c": "a"}) == 2
    with pytest.warns(kd.KodachiWarning, match="unseen"):
        assert fitted.predict_row({"x": 5, "c": "new"}) == 4


def test_high_cardinality_column_is_stored_as_codes():
    frame = pl.DataFrame(
        {"c": [f"k{i // 2}" for i in range(8000)], "y": np.arange(8000) // 2 + 0.5}
    )
    fitted = kd.fit(KNeighbors(n_neighbors=2), frame, "y")
    assert fitted.predictor.matrix.codes.shape == (8000, 1)
    assert fitted.predict(frame[-50:]).equals(frame["y"][-50:])


def test_sample_weights_scale_votes():
    frame = pl.DataFrame({"x": [0, 1, 9], "y": [0.0, 8.0, 50.0], "w": [3, 1, 1]})
    fitted = kd.fit(KNeighbors(n_neighbors=2), frame, "y", weight="w")
    assert fitted.predict_row({"x": 0}) == pytest.approx(2)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_counts_equal_repeated_rows(weights):
    data, queries = encode_dataset(make_frame()), encode_dataset(make_frame(40, seed=1)).features
    bootstrap_rows = np.sort(np.random.default_rng(0).integers(0, 300, 300))
    with_counts = attrs.evolve(
        data, counts=np.bincount(bootstrap_rows, minlength=300).astype(np.int32)
    )
    model, context = KNeighbors(weights=weights), kd.Context()
    np.testing.assert_allclose(
        model.fit(with_counts, context).predict(queries, context),
        model.fit(data.take(bootstrap_rows), context).predict(queries, context),
    )


def test_predict_keeps_output_for_absent_class():
    data = encode_dataset(pl.DataFrame({"x": range(30), "y": ["a", "b", "c"] * 10}))
    subset = data.take(np.flatnonzero(data.y != 1))
    outputs = KNeighbors().fit(subset, kd.Context()).predict(data.features, kd.Context())
    assert outputs.shape == (30, 3)
    assert not outputs[:, 1].any()


def test_predict_together_searches_once_and_matches_separate_fits(monkeypatch):
    frame = make_frame().with_columns(pl.col("y").round().clip(-1, 1).cast(int))
    data, context = encode_dataset(frame), kd.Context()
    variants = kd.grid(KNeighbors(), n_neighbors=[2, 30, 7], weights=["uniform", "distance"])
    expected = [variant.fit(data, context).predict(data.features, context) for variant in variants]
    searches, search = [], BruteForceIndex.search
    monkeypatch.setattr(
        BruteForceIndex, "search", lambda *args: searches.append(1) or search(*args)
    )

    actual = variants[0].predict_together(variants, data, [data.features], context)

    assert len(searches) == len({variant.work_key() for variant in variants}) == 1
    np.testing.assert_equal([outputs for (outputs,) in actual], expected)


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])
def test_predict_is_deterministic_across_threads_and_batch_sizes(algorithm):
    data = encode_dataset(make_frame(3000))
    model = KNeighbors(weights="distance", n_neighbors=9, algorithm=algorithm)
    queries = encode_dataset(make_frame(2500, seed=1)).features
    single_threaded, multi_threaded = (
        model.fit(data, context).predict(queries, context)
        for context in (kd.Context(threads=1), kd.Context(threads=4))
    )
    np.testing.assert_array_equal(single_threaded, multi_threaded)
    assert model.fit(data, kd.Context()).predict_row(queries.matrix()[7]) == single_threaded[7]


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])
def test_predict_raises_when_cancelled(algorithm):
    data, context = encode_dataset(make_frame()), kd.Context()
    fitted = KNeighbors(algorithm=algorithm).fit(data, context)
    queries = fitted.scaling.matrix(data.features, context)
    fitted.predict(data.features, context)
    context.cancel()
    with pytest.raises(CancelledError):
        fitted.predict_variants([fitted.voting], queries, context)


def test_predict_memory_is_subquadratic():
    frame = make_frame(10_000, 10)
    fitted = kd.fit(KNeighbors(algorithm="brute"), frame, "y")
    fitted.predict(frame[:2])
    tracemalloc.start()
    fitted.predict(frame)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000**2 / 4


def test_neighbours_returns_frame_and_validates_arguments():
    frame = pl.DataFrame({"x": [0, 10, 4, 4], "y": ["p", "q", "q", "p"]})
    fitted = kd.fit(KNeighbors(n_neighbors=1, standardize=False), frame, "y")
    assert neighbours(fitted, make_queries(9, 3)).rows() == [
        (0, 1, 1, 1.0, "q"),
        (1, 1, 2, 1.0, "q"),
    ]
    assert neighbours(fitted, make_queries(3), n_neighbors=3).to_dict(as_series=False) == {
        "query": [0, 0, 0],
        "rank": [1, 2, 3],
        "row": [2, 3, 0],
        "distance": [1, 1, 3],
        "target": ["q", "p", "p"],
    }
    assert neighbours(fitted, frame[:0]).shape == (0, 5)
    with pytest.raises(SettingError, match="from 1 to the 4 training rows"):
        neighbours(fitted, make_queries(3), n_neighbors=5)
    with pytest.raises(SettingError, match="must be a knn model"):
        neighbours(kd.fit("baseline", frame, "y"), make_queries(3))


def test_neighbours_row_index_includes_dropped_rows():
    frame = pl.DataFrame({"x": [0, 1, 2, 3], "y": [None, 1.5, 2.5, 3.5], "w": [1, 0, 1, 1]})
    with pytest.warns(kd.KodachiWarning, match="Left out 1"):
        fitted = kd.fit(KNeighbors(n_neighbors=2), frame, "y", weight="w")
    assert neighbours(fitted, make_queries(0))["row"].to_list() == [2, 3]


def test_candidates_depend_on_table_size():
    def list_neighbor_counts(n_rows, n_columns):
        frame = pl.DataFrame(np.zeros((n_rows, n_columns), np.float32)).with_columns(y=0.5)
        return [model.n_neighbors for model in KNeighbors().candidates(encode_dataset(frame))]

    assert [
        list_neighbor_counts(6, 2),
        list_neighbor_counts(50, 2),
        list_neighbor_counts(1000, 30),
    ] == [[1], [5, 15], [5, 15, 45]]
    assert [list_neighbor_counts(400_000, 3), list_neighbor_counts(400_000, 20)] == [
        [5, 15, 45],
        [],
    ]


@pytest.fixture(scope="module")
def fitted_and_state(penguins):
    fitted = kd.fit(KNeighbors(weights="distance", metric="cosine"), penguins, "species")
    with pytest.warns(kd.KodachiWarning, match="contains its training rows"):
        return fitted, dump(fitted.predictor)


def test_predictor_round_trips_through_state_and_pickle(fitted_and_state, penguins):
    fitted, state = fitted_and_state
    expected = fitted.outputs(penguins)
    restored = restore(state, fitted.schema, kd.Predictor)
    for predictor in (restored, pickle.loads(pickle.dumps(fitted.predictor))):
        outputs = attrs.evolve(fitted, predictor=predictor).outputs(penguins)
        np.testing.assert_array_equal(outputs, expected)
    assert str(restored).startswith("The 5 nearest of 344 rows, with distance weights, by cosine")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("y", 3),
        ("y", 0.5),
        ("y", -1),
        ("numbers", np.nan),
        ("weights", 0),
        ("counts", 0),
        ("n_neighbors", 0),
        ("n_neighbors", 2**70),
        ("metric", "chebyshev"),
        ("codes", None),
        ("rows", None),
    ],
)
def test_from_state_rejects_corrupt_state(fitted_and_state, name, value):
    fitted, state = fitted_and_state[0], copy.deepcopy(fitted_and_state[1])
    if name not in state.arrays:
        state.data[name] = value
    elif value is None:
        state.arrays[name] = state.arrays[name][:-1]
    else:
        state.arrays[name].flat[0] = value
    with pytest.raises(ModelFileError, match="damaged"):
        restore(state, fitted.schema, kd.Predictor)
