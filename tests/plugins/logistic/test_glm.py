"""Compares `glm` with statsmodels, scikit-learn and a published table."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import TweedieRegressor

import kodachi as kd
from kodachi.errors import DataError, SettingError

FAMILIES = {
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
    "tweedie": sm.families.Tweedie(var_power=1.5),
}


def generate_policies(family, n_rows=600):
    rng = np.random.default_rng(0)
    age, years = rng.uniform(18, 80, n_rows), rng.uniform(0.1, 3, n_rows)
    area = rng.choice(["a", "b", "c"], n_rows)
    counts = rng.poisson(years * np.exp(0.5 - 0.02 * age + 0.6 * (area == "b")))
    y = counts if family == "poisson" else rng.gamma(2 * counts + (family == "gamma"), 400)
    return pl.DataFrame({"age": age, "area": area, "years": years, "y": y})


def build_design(frame, terms):
    """Return the design matrix for the rows of a table of coefficients."""
    columns = [
        frame[name] if category is None else frame[name] == category
        for name, category in terms.select("column", "category").rows()[1:]
    ]
    return np.column_stack([np.ones(frame.height), *columns]).astype(float)


def fit_statsmodels(frame, predictor, family, target, exposure, weight=None):
    terms = predictor.coefficients.drop_nulls("std_error")
    design, y = build_design(frame, terms), frame[target].to_numpy()
    years = frame[exposure].to_numpy() if exposure else np.ones(frame.height)
    weights = frame[weight].to_numpy() / frame[weight].mean() if weight else np.ones(frame.height)
    if family == "poisson":
        model = sm.GLM(y, design, FAMILIES[family], exposure=years, var_weights=weights)
    else:
        model = sm.GLM(y / years, design, FAMILIES[family], var_weights=years * weights)
    return terms, model


def assert_equals_statsmodels(frame, family, target, exposure):
    model = kd.model("glm", family=family)
    predictor = kd.fit(model, frame, target, exposure=exposure).predictor
    terms, peer = fit_statsmodels(frame, predictor, family, target, exposure)
    expected = peer.fit(tol=1e-12, tol_criterion="params")
    assert_allclose(terms["estimate"], expected.params, rtol=1e-6, atol=1e-9)
    assert_allclose(terms["std_error"], expected.bse, rtol=1e-5)
    assert_allclose(terms["p"], expected.pvalues, atol=1e-5)
    assert predictor.deviance == pytest.approx(expected.deviance, rel=1e-8)
    assert predictor.null_deviance == pytest.approx(expected.null_deviance, rel=1e-8)
    assert predictor.dispersion == pytest.approx(expected.scale, rel=1e-6)
    if family != "tweedie":
        assert predictor.aic == pytest.approx(expected.aic, rel=1e-8)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("exposure", [None, "years"])
def test_inference_equals_statsmodels(family, exposure):
    assert_equals_statsmodels(generate_policies(family), family, "y", exposure)


def test_constant_exposure_scales_standard_errors():
    frame = generate_policies("poisson").with_columns(years=12)
    assert_equals_statsmodels(frame, "poisson", "y", "years")


@pytest.mark.parametrize("family", ["poisson", "tweedie"])
def test_motor_claims_equal_statsmodels(family, data_directory):
    frame = pl.read_parquet(data_directory / "be_mtpl97.parquet").drop("postcode")
    assert_equals_statsmodels(frame, family, "nclaims", "expo")


@pytest.mark.parametrize("family", FAMILIES)
def test_weighted_standard_errors_equal_sandwich_estimator(family):
    frame = generate_policies(family).with_columns(w=1 + pl.int_range(pl.len()) % 4)
    model = kd.model("glm", family=family)
    predictor = kd.fit(model, frame, "y", exposure="years", weight="w").predictor
    terms, peer = fit_statsmodels(frame, predictor, family, "y", "years", "w")
    expected = peer.fit(tol=1e-12, tol_criterion="params")
    bread = np.linalg.inv(peer.hessian(expected.params, scale=1, observed=True))
    scores = peer.score_obs(expected.params, scale=1)
    assert_allclose(terms["estimate"], expected.params, rtol=1e-6)
    assert_allclose(terms["std_error"] ** 2, np.diag(bread @ scores.T @ scores @ bread), rtol=1e-4)
    assert predictor.deviance == pytest.approx(expected.deviance, rel=1e-8)


def test_dobson_trial_equals_published_results():
    # Dobson's randomized trial, and the summary that R prints for this example of its `glm`.
    frame = pl.DataFrame(
        {
            "outcome": list("123123123"),
            "treatment": list("111222333"),
            "counts": [18, 17, 15, 20, 10, 20, 25, 13, 12],
        }
    )
    predictor = kd.fit("glm", frame, "counts").predictor
    terms = predictor.coefficients.drop_nulls("std_error")
    assert_allclose(terms["estimate"], [3.045, -0.4543, -0.2930, 0, 0], rtol=2e-4, atol=1e-9)
    assert_allclose(terms["std_error"], [0.1709, 0.2022, 0.1927, 0.2, 0.2], atol=5e-5)
    statistics = predictor.deviance, predictor.null_deviance, predictor.aic
    assert_allclose(statistics, [5.1291, 10.5814, 56.761], rtol=1e-5)
    assert_equals_statsmodels(frame, "poisson", "counts", None)


@pytest.mark.parametrize(("family", "power"), [("poisson", 1), ("tweedie", 1.5), ("gamma", 2)])
def test_penalized_fit_equals_scikit_learn(family, power):
    frame = generate_policies(family)
    model = kd.model("glm", family=family, l2=50, tol=1e-13)
    fitted = kd.fit(model, frame, "y", exposure="years")
    age, years = frame["age"].to_numpy(), frame["years"].to_numpy()
    design = np.column_stack(
        [
            (age - np.average(age, weights=years)) / np.sqrt(np.cov(age, aweights=years, ddof=0)),
            frame["area"].to_dummies(),
        ]
    )
    peer = TweedieRegressor(
        power=power, alpha=50 / years.sum(), solver="newton-cholesky", tol=1e-10
    ).fit(design, frame["y"] / years, years)
    assert_allclose(fitted.predict(frame), years * peer.predict(design), rtol=1e-6)


def test_relativities_multiply_to_prediction(tmp_path):
    frame = generate_policies("gamma")
    original = kd.fit("glm(family='gamma')", frame, "y", exposure="years")
    original.save(tmp_path / "model")
    fitted = kd.load(tmp_path / "model")
    table = fitted.predictor.relativities
    factors = dict(table.select("term", "relativity").rows())
    expected = 2 * factors["intercept"] * factors["age"] ** 40 * factors["area=b"]
    assert fitted.predict_row({"age": 40, "area": "b", "years": 2}) == pytest.approx(expected)
    assert factors["area=a"] == 1
    assert table.columns == ["term", "column", "category", "relativity", "low", "high"]
    assert fitted.predictor.dispersion == original.predictor.dispersion
    assert "GLM of y per years" in str(fitted.predictor)


def test_category_without_claims_warns():
    frame = generate_policies("poisson").with_columns(pl.col("y") * (pl.col("area") != "c"))
    with pytest.warns(kd.KodachiWarning, match="no finite estimate"):
        fitted = kd.fit("glm", frame, "y")
    assert 0 < fitted.predict(frame.filter(area="c")).max() < 1e-6


@pytest.mark.parametrize(
    ("family", "y", "message"),
    [
        ("poisson", [1.5, -1], "holds -1"),
        ("gamma", [1.5, 0], "above 0.*'tweedie'"),
        ("tweedie", [0, 0], "0 on every row"),
    ],
)
def test_target_outside_family_is_rejected(family, y, message):
    frame = pl.DataFrame({"x": [0, 1], "y": np.array(y)})
    with pytest.raises(DataError, match=message):
        kd.fit(kd.model("glm", family=family), frame, "y", task="regression")


def test_power_requires_tweedie_family():
    with pytest.raises(SettingError, match="family='tweedie'"):
        kd.model("glm", power=1.5)
