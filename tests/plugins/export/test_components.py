"""Each exportable component gives kodachi's results in each engine."""

import functools

import attrs
import polars as pl
import pytest

import kodachi as kd

TARGETS = ("value", "binary", "multiclass", "claims", "years")
BOOSTING = kd.model("boosting", n_estimators=6, max_bins=16, min_samples_leaf=5)
FOREST = kd.model("forest", n_estimators=4, max_depth=6)
MLP = kd.model("mlp", width=16, epochs=5, n_networks=2)
FEATURES = ("datetime_features", "text_features", "interaction_features")
CASES = {
    "baseline": ("baseline", "multiclass"),
    "tree": ("tree", "multiclass"),
    "leaf": (kd.model("tree", min_samples_leaf=500), "value"),
    "forest": (FOREST, "binary"),
    "regression_forest": (FOREST, "value"),
    "hard_voting": (
        kd.model("bagging", base="logistic", n_estimators=3, voting="hard"),
        "multiclass",
    ),
    "boosting": (BOOSTING, "value"),
    "binary_boosting": (BOOSTING, "binary"),
    "softmax_boosting": (BOOSTING, "multiclass"),
    "vector_leaves": (attrs.evolve(BOOSTING, vector_leaves=True), "multiclass"),
    "poisson_boosting": (BOOSTING, "claims"),
    "boosted_linear": (kd.model("boosting", base="linear", n_estimators=2), "multiclass"),
    "linear": ("linear", "value"),
    "logistic": ("logistic", "binary"),
    "multinomial": ("logistic", "multiclass"),
    "glm": (kd.model("glm", l2=1), "claims"),
    "preprocessing": (
        kd.pipeline(
            kd.transform("impute", add_indicator=True),
            kd.transform("one_hot", max_categories=5, drop_first=True),
            *("standardize", "drop_correlated", "linear"),
        ),
        "value",
    ),
    "feature_linear": (kd.pipeline(*FEATURES, "linear"), "value"),
    "feature_boosting": (kd.pipeline(*FEATURES, BOOSTING), "value"),
    "mean": (kd.model("ensemble", models=[BOOSTING, "linear"], method="mean"), "value"),
    "stacking": (
        kd.model("ensemble", models=[FOREST, "logistic"], method="stacking"),
        "multiclass",
    ),
    **{
        f"{method}_{target}": (kd.model("calibrated", model="logistic", method=method), target)
        for method in ("temperature", "sigmoid", "isotonic")
        for target in ("binary", "multiclass")
    },
    "conformal": (kd.model("conformal", model="linear", dispersion_model=BOOSTING), "value"),
    "conformal_exposure": (
        kd.model("conformal", model=BOOSTING, dispersion_model=FOREST),
        "claims",
    ),
}
FLOAT32_CASES = {
    "mlp": (MLP, "value"),
    "mlp_classifier": (MLP, "multiclass"),
    "auto": (kd.model("auto", preset="fast"), "value"),
}


@pytest.fixture(scope="module")
def fit_case(mixed_tables):
    @functools.cache
    def fit(name):
        model, target = (CASES | FLOAT32_CASES)[name]
        exposure = "years" if target == "claims" else None
        frame = mixed_tables[0].drop(set(TARGETS) - {target, exposure})
        task = "classification" if target in ("binary", "multiclass") else "regression"
        return kd.fit(model, frame, target, task=task, exposure=exposure)

    return fit


@pytest.mark.parametrize("name", CASES)
def test_export_matches_predict(engine, fit_case, mixed_tables, name):
    engine.assert_matches(fit_case(name), mixed_tables[1])


@pytest.mark.parametrize("name", FLOAT32_CASES)
def test_onnx_matches_float32_predict(onnx_engine, fit_case, mixed_tables, name):
    onnx_engine.assert_matches(fit_case(name), mixed_tables[1], tolerance=1e-5)


@pytest.mark.parametrize("positive", [0, 1])
def test_export_applies_threshold(engine, fit_case, mixed_tables, positive):
    fitted, frame = fit_case("logistic"), mixed_tables[1]
    target = attrs.evolve(fitted.schema.target, positive=positive)
    fitted = attrs.evolve(fitted, schema=attrs.evolve(fitted.schema, target=target))
    thresholded = fitted.with_threshold(0.2)
    engine.assert_matches(thresholded, frame)
    assert not engine.predict(thresholded, frame).equals(engine.predict(fitted, frame))


def test_export_invalid_exposure_gives_missing_prediction(engine, fit_case, mixed_tables):
    years = pl.Series([1.0, 0.0, -1.0, None, float("inf")])
    result = engine.predict(fit_case("glm"), mixed_tables[1].head(5).with_columns(years=years))
    assert result["prediction"].fill_nan(None).is_null().to_list() == [False, *[True] * 4]


def test_export_scores_one_row(engine, fit_case, mixed_tables):
    engine.assert_matches(fit_case("vector_leaves"), mixed_tables[1].head(1))


def test_export_after_load_writes_same_file(fit_case, tmp_path):
    fitted = fit_case("feature_boosting")
    fitted.save(tmp_path / "model.kodachi")
    for suffix in ("onnx", "sql"):
        fitted.export(first := tmp_path / f"first.{suffix}")
        kd.load(tmp_path / "model.kodachi").export(second := tmp_path / f"second.{suffix}")
        assert first.read_bytes() == second.read_bytes()
