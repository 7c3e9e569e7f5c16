import attrs
import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import PluginError, SettingError
from kodachi.plugins import describe_component
from kodachi.protocols import Explainable
from kodachi_preprocess import Impute, Pipeline, SelectTop, Standardize


def test_pipeline_feature_selection_does_not_leak_into_cross_validation():
    x = np.random.default_rng(0).normal(size=(100, 5000))
    frame = pl.DataFrame(x, orient="row").with_columns(y=np.arange(100) % 2)
    model = kd.pipeline(SelectTop(k=20), "logistic")
    leaderboard = kd.Study(frame, target="y", test=0.1, cv=5).compare([model], metric="accuracy")
    (row,) = leaderboard.table.filter(pl.col("model").str.starts_with("pipeline")).to_dicts()
    assert row["train"] > 0.95
    assert 0.35 < row["mean"] < 0.65


def test_pipeline_one_hot_matches_native_categorical_fit(penguins):
    frame, model = penguins.drop_nulls(), kd.model("linear", l2=0)
    direct = kd.fit(model, frame, "body_mass_g")
    pipelined = kd.fit(kd.pipeline("impute", "standardize", "one_hot", model), frame, "body_mass_g")
    np.testing.assert_allclose(pipelined.outputs(frame), direct.outputs(frame), rtol=1e-8)
    np.testing.assert_allclose(pipelined.explain(frame), direct.explain(frame), atol=1e-4)


def test_pipeline_round_trip_preserves_predictions_and_contributions(penguins, tmp_path):
    steps = Impute(add_indicator=True), "one_hot", "drop_correlated", SelectTop(k=5), Standardize()
    fitted = kd.fit(kd.pipeline(*steps, "logistic"), penguins, "species")
    fitted.save(tmp_path / "model.kodachi")
    loaded = kd.load(tmp_path / "model.kodachi")
    assert loaded.predict_proba(penguins).equals(fitted.predict_proba(penguins))
    assert loaded.explain(penguins).equals(fitted.explain(penguins))
    assert (loaded.explain(penguins)["year"] == 0).all()
    assert loaded.predict_row(penguins.row(0, named=True)) == "Adelie"
    assert "selection outputs 5 columns" in str(loaded.predictor)


def test_pipeline_is_explainable_only_if_model_is(penguins):
    fitted = kd.fit(kd.pipeline("standardize", "knn"), penguins, "species")
    assert not isinstance(fitted.predictor, Explainable)


def test_pipeline_supports_bagging(penguins):
    model = kd.model("bagging", base=kd.pipeline(SelectTop(k=4), "logistic"), n_estimators=5)
    fitted = kd.fit(model, penguins, "species")
    assert (fitted.predict(penguins) == penguins["species"]).mean() > 0.95


def test_pipeline_validates_and_describes_parameters():
    model = kd.pipeline("impute", SelectTop(k=3), "linear")
    assert (
        describe_component(model)
        == "pipeline(transforms=['impute', select_top(k=3)], model='linear')"
    )
    assert tuple(model.tasks) == ("regression",)
    assert Pipeline(transforms="impute", model="linear").transforms == ("impute",)
    with pytest.raises(SettingError, match="Did you mean 'standardize'"):
        kd.pipeline("standardise", "linear")
    with pytest.raises(SettingError, match="no model 'impute'"):
        kd.pipeline("standardize", "impute")


def test_pipeline_rejects_transformer_that_drops_rows(penguins):
    @attrs.frozen
    class RowDropper:
        columns: tuple = ()
        sources: tuple = (0,)

        def learn(self, data, context):
            return RowDropper(data.features.columns[:1])

        def apply(self, features, context):
            return features.select([0]).take(np.arange(3))

    with pytest.raises(PluginError, match=r"RowDropper\.apply must return"):
        kd.fit(kd.pipeline(RowDropper(), "logistic"), penguins, "species")
