"""Small inputs on which gradient boosting commonly fails, with default parameters."""

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi_boosting import GradientBoosting


def fit_and_predict(x, y, task="regression", repeats=50, **params):
    frame = pl.DataFrame({"x": x, "y": y})
    fitted = kd.fit(GradientBoosting(**params), pl.concat([frame] * repeats), "y", task=task)
    return fitted.outputs(frame)[:, -1]


@pytest.mark.parametrize("x", [[1_700_000_000, 1_700_000_001], [0.0, 1e-8], [1.0, np.nan]])
def test_fit_separates_close_and_missing_values(x):
    np.testing.assert_allclose(fit_and_predict(x, [0, 1], "classification"), [0, 1], atol=0.01)


@pytest.mark.parametrize("y", [[1e9, 1e9 + 1], [0, 1e-9], [0, 1e-200], [-1e200, 1e200]])
def test_fit_handles_any_target_magnitude(y):
    y = np.array(y, float)
    assert np.abs(fit_and_predict([0, 1], y) - y).max() < 1e-3 * (y[1] - y[0])


def test_fit_separates_infinities_and_missing_values():
    actual = fit_and_predict([-np.inf, 0, np.inf, np.nan], [0.0, 1, 2, 3])
    np.testing.assert_allclose(actual, [0, 1, 2, 3], atol=0.01)


@pytest.mark.parametrize("params", [{}, {"n_estimators": 100}])
@pytest.mark.parametrize("n_rows", [100, 3000])
def test_target_outlier_does_not_affect_other_rows(n_rows, params):
    x = np.arange(n_rows) % 100
    y = np.where(x < 50, 0.9, 1.1)
    actual = fit_and_predict(np.r_[x, 100], np.r_[y, 1e12], repeats=1, **params)
    np.testing.assert_allclose(actual[:-1], y, atol=0.01)
    assert actual[-1] > 5e11


def test_fit_learns_rare_group_rate():
    rows = np.arange(5000)
    actual = fit_and_predict(rows < 25, rows < 5, "classification", repeats=1)
    assert actual[0] == pytest.approx(0.2, abs=0.05)
    assert actual[-1] < 0.001


def test_max_delta_step_prevents_overshoot_without_l2():
    rows = np.arange(5000)
    actual = fit_and_predict(
        rows < 25, rows < 5, "classification", repeats=1, n_estimators=100, l2=0
    )
    assert actual[0] == pytest.approx(0.2, abs=0.01)


def test_binning_resolves_values_beside_dominant_value():
    x = np.r_[np.zeros(19_700), np.arange(1, 301)]
    assert (
        (fit_and_predict(x, x > 100, "classification", repeats=1) > 0.5) != (x > 100)
    ).sum() <= 1


def test_fit_separates_rare_values_beyond_wide_gap():
    x = np.r_[np.linspace(0, 1, 19_970), np.full(30, 1000)]
    actual = fit_and_predict(x, x > 1, repeats=1)
    np.testing.assert_allclose(actual, x > 1, atol=0.02)


@pytest.mark.parametrize("seed", range(6))
def test_fit_learns_thirty_rows(seed):
    frame = pl.DataFrame({"x": range(30), "y": np.arange(30) >= 15})
    assert kd.fit("boosting", frame, "y", seed=seed).predict(frame).equals(frame["y"])


@pytest.mark.parametrize(("n_categories", "repeats"), [(200, 2), (300, 2), (4000, 5)])
def test_fit_learns_any_cardinality(n_categories, repeats):
    y = np.random.default_rng(0).random(n_categories) < 0.5
    actual = fit_and_predict(np.arange(n_categories).astype(str), y, "classification", repeats)
    assert ((actual > 0.5) == y).mean() > 0.99


def test_target_encoding_does_not_leak():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {"id": rng.integers(0, 1500, 3000).astype(str), "y": rng.normal(size=3000)}
    )
    fitted = kd.fit(GradientBoosting(n_estimators=30), frame, "y")
    curve = fitted.predictor.curve["train"]
    assert curve[-1] > 0.9 * curve[0]


def test_fit_learns_xor():
    frame = pl.DataFrame({"a": [0, 0, 1, 1] * 50, "b": [0, 1] * 100, "y": [0, 1, 1, 0] * 50})
    assert kd.fit("boosting", frame, "y").predict(frame).equals(frame["y"])


def test_feature_sampling_falls_back_to_all_columns():
    rows = np.arange(100)
    unsplittable = {f"c{index}": rows == index for index in range(20)}
    frame = pl.DataFrame({**unsplittable, "x": rows % 2, "y": rows % 2 * 3.0})
    model = GradientBoosting(n_estimators=5, max_features=1, min_samples_leaf=2)
    assert kd.fit(model, frame, "y").predictor.trees.n_leaves == 10


def test_constant_features_predict_prior():
    np.testing.assert_allclose(fit_and_predict([1, 1, 1], [1.0, 2, 6]), 3)
    np.testing.assert_allclose(fit_and_predict([None] * 4, [0, 0, 0, 1], "classification"), 0.25)


@pytest.mark.parametrize("n_rows", [1, 2, 3])
def test_fit_accepts_one_to_three_rows(n_rows):
    actual = fit_and_predict(np.arange(n_rows), np.arange(n_rows) + 0.5, repeats=1)
    assert ((actual >= 0.5) & (actual <= n_rows)).all()


@pytest.mark.parametrize("values", [[0.0, 1.0], ["a", "b"]])
@pytest.mark.parametrize("heavier", [0, 1])
def test_unseen_missing_value_follows_heavier_child(values, heavier):
    weights = [3.0 if side == heavier else 1.0 for side in (0, 1)]
    frame = pl.concat([pl.DataFrame({"x": values, "y": [2.0, 4.0], "w": weights})] * 50)
    fitted = kd.fit(GradientBoosting(n_estimators=20), frame, "y", weight="w")
    assert fitted.predict_row({"x": None}) == fitted.predict_row({"x": values[heavier]})


@pytest.mark.parametrize("loss", ["squared", "absolute", "huber", "poisson"])
def test_fit_is_invariant_to_affine_scaling(loss):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 300))
    frame = pl.DataFrame({"a": x[0], "b": x[1], "y": np.exp(x[0] + rng.normal(size=300) / 3)})
    shift = 0 if loss == "poisson" else 3e-7
    rescaled = frame.with_columns(a=pl.col("a") * 1e9 + 5e9, y=pl.col("y") * 1e-7 + shift)
    model = GradientBoosting(loss=loss)
    expected, actual = (kd.fit(model, f, "y").predict(f) for f in (frame, rescaled))
    np.testing.assert_allclose((actual - shift) * 1e7, expected, rtol=1e-6)
