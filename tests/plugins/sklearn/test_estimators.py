import pickle

import numpy as np
import polars as pl
import pytest

import kodachi as kd

pytest.importorskip("sklearn")

from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from kodachi_sklearn import KodachiClassifier, KodachiRegressor

MODELS = {
    "tree": (KodachiClassifier, KodachiRegressor),
    "knn": (KodachiClassifier, KodachiRegressor),
    "forest(n_estimators=10)": (KodachiClassifier, KodachiRegressor),
    "boosting(n_estimators=30, learning_rate=0.3)": (KodachiClassifier, KodachiRegressor),
    "logistic": (KodachiClassifier,),
    "linear": (KodachiRegressor,),
}


def get_expected_failures(estimator):
    failures = {
        "check_sample_weight_equivalence_on_dense_data": (
            "Weights are brought to mean 1, and leaves, neighbours, samples and penalties go by "
            "the number of rows, so a weight of 2 is not quite two rows."
        )
    }
    if estimator.model == "tree":
        return {}
    if estimator.model == "knn" and isinstance(estimator, KodachiRegressor):
        failures["check_fit2d_1sample"] = "Its error says '1 training rows', not '1 sample'."
    return failures


@parametrize_with_checks(
    [kind(model) for model, kinds in MODELS.items() for kind in kinds],
    expected_failed_checks=get_expected_failures,
    xfail_strict=True,
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.fixture
def features_and_species(penguins):
    return penguins.drop("species"), penguins["species"]


@pytest.mark.parametrize("kind", ["polars", "pandas"])
def test_classifier_on_raw_frame_matches_fit(penguins, features_and_species, kind):
    table, species = features_and_species
    if kind == "pandas":
        table, species = table.to_pandas().astype({"island": "category"}), species.to_pandas()
    estimator = KodachiClassifier("forest(n_estimators=5)", random_state=3).fit(table, species)
    reference = kd.fit(kd.model("forest", n_estimators=5), penguins, target="species", seed=3)
    assert np.array_equal(estimator.predict_proba(table), reference.outputs(penguins))
    assert estimator.predict(table).tolist() == reference.predict(penguins).to_list()
    assert estimator.feature_names_in_.tolist() == penguins.drop("species").columns
    assert estimator.classes_.tolist() == ["Adelie", "Chinstrap", "Gentoo"]


def test_predict_matches_columns_by_name(features_and_species):
    table, species = features_and_species
    estimator = KodachiClassifier("tree").fit(table, species)
    reordered = table.select(pl.lit(1).alias("extra"), *reversed(table.columns))
    assert np.array_equal(estimator.predict(reordered), estimator.predict(table))
    with pytest.raises(ValueError, match="no column 'island'"):
        estimator.predict(table.drop("island"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_regressor_is_independent_of_array_layout(dtype):
    wide = (100 * np.random.default_rng(0).normal(size=(9000, 20))).astype(dtype)
    strided, y = wide[:, ::2], wide[:, 0] + wide[:, 18]
    layouts = (strided, np.ascontiguousarray(strided), np.asfortranarray(strided))
    first, *others = (KodachiRegressor("linear").fit(x, y).predict(x) for x in layouts)
    assert first == pytest.approx(y, abs=0.5)
    assert all(np.array_equal(first, other) for other in others)


def test_fit_accepts_features_named_y_and_sample_weight():
    table = pl.DataFrame({"y": [0.0, 1, 2, 3], "sample_weight": [1.0, 1, 1, 1]})
    estimator = KodachiRegressor("tree").fit(table, [5, 6, 7, 8], sample_weight=[1, 2, 1, 2])
    assert estimator.predict(table) == pytest.approx([5, 6, 7, 8])
    unnamed = KodachiRegressor("tree").fit(table.to_numpy(), [5, 6, 7, 8])
    with pytest.warns(UserWarning, match="fitted without feature names"):
        assert unnamed.predict(table).tolist() == [5, 6, 7, 8]
    assert table.columns == ["y", "sample_weight"]


def test_predict_proba_keeps_zero_weight_class():
    x, y = np.arange(6.0).reshape(-1, 1), ["a", "a", "b", "b", "c", "c"]
    estimator = KodachiClassifier("tree").fit(x, y, sample_weight=[1, 1, 0, 0, 1, 1])
    assert estimator.predict_proba([[0], [5]]).tolist() == [[1, 0, 0], [0, 0, 1]]


def test_grid_search_sets_nested_params(features_and_species):
    table, species = features_and_species
    pipeline = make_pipeline(StandardScaler(), KodachiClassifier("tree"))
    search = GridSearchCV(pipeline, {"kodachiclassifier__model__max_depth": [1, 3]}, cv=3)
    search.fit(table.select(pl.selectors.numeric()), species)
    assert search.best_estimator_[-1].model == kd.model("tree", max_depth=3)
    assert search.best_score_ > 0.85


def test_set_params_validates_nested_params():
    estimator = KodachiRegressor(kd.model("bagging", base=kd.model("knn")))
    estimator.set_params(model__base__n_neighbors=9, model__n_estimators=3, random_state=1)
    params = clone(estimator).get_params()
    assert (params["model__base__n_neighbors"], params["model__n_estimators"]) == (9, 3)
    with pytest.raises(ValueError, match="Did you mean 'n_neighbors'"):
        estimator.set_params(model__base__n_neighbours=2)


def test_classifier_supports_scoring_pickling_and_saving(features_and_species, tmp_path):
    table, species = features_and_species
    estimator = KodachiClassifier("logistic")
    assert cross_val_score(estimator, table, species, scoring="roc_auc_ovr").mean() > 0.99
    expected = estimator.fit(table, species).predict_proba(table)
    assert np.array_equal(pickle.loads(pickle.dumps(estimator)).predict_proba(table), expected)
    estimator.fitted_.save(tmp_path / "model.kodachi")
    assert np.array_equal(kd.load(tmp_path / "model.kodachi").outputs(table), expected)
