import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import LimitError, ModelFileError, SettingError
from kodachi.plugins import describe_component
from kodachi.testing import assert_conforms
from kodachi_sklearn import SklearnModel

pytest.importorskip("sklearn")

from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def make_lightgbm():
    module = pytest.importorskip("lightgbm")
    return module.LGBMClassifier(n_estimators=15, n_jobs=1, verbose=-1)


def make_xgboost():
    return pytest.importorskip("xgboost").XGBClassifier(
        n_estimators=15, n_jobs=1, max_cat_to_onehot=1
    )


ESTIMATORS = {
    "ridge": Ridge,
    "pipeline": lambda: make_pipeline(StandardScaler(), LogisticRegression()),
    "no sample_weight": KNeighborsRegressor,
    "seeded": lambda: RandomForestClassifier(5, max_features=None),
    "lightgbm": make_lightgbm,
    "xgboost": make_xgboost,
}


@pytest.mark.parametrize("make", ESTIMATORS.values(), ids=ESTIMATORS)
def test_sklearn_model_conforms(make):
    assert_conforms(SklearnModel(make()))


def test_fit_matches_estimator_on_prepared_matrix():
    frame = pl.DataFrame(
        {"x": [1.0, None, 4, 7], "c": ["b", "a", None, "b"], "w": [1, 1, 2, 4], "y": [1.5, 0, 2, 9]}
    )
    matrix = np.array([[1, 0, 1], [(1 + 8 + 28) / 7, 1, 0], [4, 0, 0], [7, 0, 1]])
    expected = Ridge().fit(matrix, frame["y"], frame["w"] / 2).predict(matrix)
    fitted = kd.fit(Ridge(), frame, target="y", weight="w")
    assert fitted.predict(frame).to_numpy() == pytest.approx(expected)


@pytest.mark.parametrize("make", [make_lightgbm, make_xgboost, HistGradientBoostingClassifier])
def test_fit_declares_categorical_columns_to_boosters(make):
    """One split separates odd from even codes only if the column is categorical."""
    codes = np.arange(2000) % 10
    frame = pl.DataFrame({"code": codes.astype(str), "odd": codes % 2 == 1})
    rounds = "max_iter" if make is HistGradientBoostingClassifier else "n_estimators"
    fitted = kd.fit(make().set_params(max_depth=1, **{rounds: 1}), frame, target="odd")
    assert fitted.predict(frame).equals(frame["odd"])


def test_frame_inputs_keep_column_names(penguins):
    by_island = make_column_transformer((OneHotEncoder(), ["island"]))
    model = SklearnModel(make_pipeline(by_island, LinearRegression()), inputs="frame")
    labeled = penguins.drop_nulls("body_mass_g")
    predicted = kd.fit(model, labeled, target="body_mass_g").predict(labeled)
    means = labeled.select(pl.col("body_mass_g").mean().over("island")).to_series()
    assert predicted.to_numpy() == pytest.approx(means.to_numpy())


def test_study_accepts_estimators_and_save_rejects_them(penguins, tmp_path):
    study = kd.Study(penguins, target="species", cv=3)
    board = study.compare([RandomForestClassifier(7), make_lightgbm()], metric="accuracy")
    scores = dict(board.table.select("model", "mean").iter_rows())
    assert scores["RandomForestClassifier(n_estimators=7)"] > 0.9
    assert scores["LGBMClassifier(n_estimators=15, n_jobs=1, verbose=-1)"] > 0.9
    with pytest.raises(ModelFileError, match="scikit-learn estimator, which only pickle"):
        study.finalize(board.best()).fitted.save(tmp_path / "model.kodachi")
    assert not any(tmp_path.iterdir())


def test_bagging_accepts_estimator(penguins):
    bagged = kd.model("bagging", base=KNeighborsRegressor(), n_estimators=3)
    labeled = penguins.drop_nulls("body_mass_g")
    predicted = kd.fit(bagged, labeled, target="body_mass_g").predict(labeled)
    assert kd.score("r2", labeled["body_mass_g"], predicted) > 0.7


def test_fit_does_not_mutate_estimator(penguins):
    estimator = RandomForestClassifier(2)
    kd.fit(estimator, penguins, target="species")
    assert estimator.random_state is None
    assert not hasattr(estimator, "estimators_")


def test_fit_warns_without_predict_proba(penguins):
    with pytest.warns(kd.KodachiWarning, match="uncalibrated"):
        fitted = kd.fit(RidgeClassifier(), penguins, target="species")
    assert (fitted.predict(penguins) == penguins["species"]).mean() > 0.95


def test_fit_rejects_weights_without_sample_weight():
    frame = pl.DataFrame({"x": [1.0, 2, 3], "w": [1, 2, 3], "y": [0.5, 1, 2]})
    with pytest.raises(SettingError, match="takes no sample_weight"):
        kd.fit(KNeighborsRegressor(1), frame, target="y", weight="w")


def test_one_hot_limit_names_column():
    frame = pl.DataFrame({"id": (np.arange(60_000) // 2).astype(str), "y": np.arange(60_000) / 2})
    with pytest.raises(LimitError, match="'id' has 30,000 categories"):
        kd.fit(Ridge(), frame, target="y")


def test_label_shows_non_default_params():
    model = SklearnModel(make_pipeline(StandardScaler(), Ridge(alpha=2)), inputs="codes")
    steps = "[['standardscaler', StandardScaler()], ['ridge', Ridge(alpha=2)]]"
    assert describe_component(model) == f"Pipeline(steps={steps}) on codes"


def test_import_without_scikit_learn_names_extra():
    script = (
        "import sys; sys.modules['sklearn'] = None\n"
        "import kodachi; assert 'sklearn' in kodachi.registry().origins\n"
        "from kodachi_sklearn import KodachiClassifier"
    )
    result = subprocess.run(
        [sys.executable, "-Werror", "-c", script], capture_output=True, text=True
    )
    assert result.stderr.endswith("Install kodachi's `sklearn` extra.\n")
