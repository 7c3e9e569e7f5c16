import math
from fractions import Fraction

import attrs
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kodachi as kd
from kodachi.data import Column, Target
from kodachi.errors import DataError, ModelFileError, SettingError
from kodachi.plugins import suggest_candidates
from kodachi_calibration import ConformalPredictor
from kodachi_calibration.interval_rule import compute_conformal_quantile, count_required_rows


def make_frame(n_rows, seed=0):
    """Return rows whose noise grows tenfold with `spread`."""
    rng = np.random.default_rng(seed)
    x, spread = rng.normal(size=n_rows), rng.uniform(0.2, 2, n_rows)
    return pl.DataFrame({"x": x, "spread": spread, "y": 3 * x + spread * rng.normal(size=n_rows)})


def find_covered_rows(fitted, frame):
    return frame["y"].is_between(*fitted.predict_interval(frame)).to_numpy()


def compute_widths(fitted, frame):
    return np.diff(fitted.predict_interval(frame).to_numpy())[:, 0]


@pytest.fixture(scope="module")
def fitted():
    return kd.fit("conformal(model='linear')", make_frame(3_000), "y")


@given(n_rows=st.integers(1, 300), percent=st.integers(1, 99))
def test_conformal_quantile_has_finite_sample_rank(n_rows, percent):
    rank = math.ceil((n_rows + 1) * Fraction(percent, 100))
    assert (rank <= n_rows) == (n_rows >= count_required_rows(percent / 100))
    scores = np.arange(n_rows, 0, -1.0)
    assert compute_conformal_quantile(scores, np.ones(n_rows), percent / 100) == min(rank, n_rows)


def test_intervals_cover_each_third_of_width(fitted):
    test = make_frame(9_000, 1)
    is_covered, widths = find_covered_rows(fitted, test), compute_widths(fitted, test)
    assert 0.88 < is_covered.mean() < 0.92
    assert is_covered[np.argsort(widths)].reshape(3, -1).mean(axis=1).min() > 0.85
    assert np.corrcoef(widths, test["spread"])[0, 1] > 0.85


def test_small_table_has_nominal_coverage_on_average():
    test, model = make_frame(500, 99), kd.model("conformal", model="linear", coverage=0.8)
    coverages = [
        find_covered_rows(kd.fit(model, make_frame(40, seed), "y"), test).mean()
        for seed in range(30)
    ]
    assert 0.78 < np.mean(coverages) < 0.86


def test_intervals_follow_skewed_errors():
    frame = make_frame(3_000).with_columns(y=np.random.default_rng(1).exponential(size=3_000))
    fitted = kd.fit("conformal(model='linear')", frame, "y")
    # The shortest interval has width 2.30, the equal-tailed one 2.94, and the symmetric one 2.61.
    assert compute_widths(fitted, frame).mean() < 2.5


def test_calibration_folds_keep_groups_intact():
    train = pl.concat([make_frame(600).with_row_index("id")] * 3)
    fitted = kd.fit("conformal(model='tree')", train, "y", group="id")
    assert find_covered_rows(fitted, make_frame(2_000, 1)).mean() > 0.86


def test_calibration_folds_hold_out_later_rows():
    walk = np.random.default_rng(0).normal(size=1_000).cumsum()
    frame, model = pl.DataFrame({"t": np.arange(1_000.0), "y": walk}), "conformal(model='tree')"
    forecast_width, shuffled_width = (
        compute_widths(kd.fit(model, frame, "y", time=time), frame).mean() for time in ("t", None)
    )
    assert forecast_width > 3 * shuffled_width


def test_coverage_follows_sample_weights():
    frame = make_frame(2_000).with_columns(w=pl.col("spread") ** 4).drop("spread")
    fitted = kd.fit("conformal(model='linear')", frame, "y", weight="w")
    test = make_frame(9_000, 1)
    coverage = np.average(find_covered_rows(fitted, test), weights=test["spread"] ** 4)
    assert 0.87 < coverage < 0.93


def test_intervals_scale_with_exposure_and_cover_zero_counts():
    rng = np.random.default_rng(0)
    x, years = rng.normal(size=6_000), rng.uniform(0.1, 2, 6_000)
    frame = pl.DataFrame({"x": x, "years": years, "y": rng.poisson(years * np.exp(x / 2))})
    fitted = kd.fit("conformal(model='glm')", frame[:3_000], "y", exposure="years")
    assert 0.88 < find_covered_rows(fitted, frame[3_000:]).mean() < 0.92
    bounds = fitted.predict_interval(frame)
    assert bounds["lower"].min() == 0
    assert fitted.predict_interval(frame.with_columns(pl.col("years") * 2)).equals(bounds * 2)


@pytest.mark.parametrize("model", ["linear", "knn"])
def test_conformal_keeps_predictions_and_explanations(model):
    frame = make_frame(200).rename({"x": "prediction"})
    plain, fitted = (
        kd.fit(each, frame, "y") for each in (model, kd.model("conformal", model=model))
    )
    assert fitted.predict(frame).equals(plain.predict(frame))
    assert fitted.predict_row(frame.row(0, named=True)) == plain.predict(frame)[0]
    assert fitted.explain(frame[:3]).equals(plain.explain(frame[:3]))
    assert fitted.predict(frame).is_between(*fitted.predict_interval(frame)).all()


def test_intervals_survive_saving(fitted, tmp_path):
    fitted.save(tmp_path / "model.kodachi")
    loaded, frame = kd.load(tmp_path / "model.kodachi"), make_frame(50, 1)
    assert loaded.coverage == 0.9
    for rows in (slice(50), slice(1), slice(0)):
        assert loaded.predict_interval(frame[rows]).equals(fitted.predict_interval(frame)[rows])


@pytest.mark.parametrize("index", range(5))
def test_from_state_rejects_nan_in_rule(fitted, index):
    state = fitted.predictor.to_state()
    state.arrays["rule"][index] = np.nan
    with pytest.raises(ModelFileError, match="'rule'"):
        ConformalPredictor.from_state(state, fitted.schema)


def test_from_state_rejects_invalid_coverage(fitted):
    state = attrs.evolve(fitted.predictor.to_state(), data={"coverage": 90.0})
    with pytest.raises(ModelFileError, match="'coverage'"):
        ConformalPredictor.from_state(state, fitted.schema)


def test_fit_rejects_too_few_calibration_rows():
    with pytest.raises(DataError, match=r"coverage=0.99 needs at least 99 .* there are 50\."):
        kd.fit("conformal(model='linear', coverage=0.99)", make_frame(50), "y")
    with pytest.raises(DataError, match="there are 0"):
        kd.fit("conformal(model='linear')", make_frame(50).with_columns(id=1), "y", group="id")


@pytest.mark.parametrize("params", [{"coverage": 90}, {"coverage": 1}, {"model": "logistic"}])
def test_conformal_rejects_invalid_parameter(params):
    with pytest.raises(SettingError, match=next(iter(params))):
        kd.model("conformal", **params)


def test_predict_interval_requires_intervals():
    with pytest.raises(SettingError, match=r"no prediction intervals\. Pass `coverage`"):
        kd.fit("linear", make_frame(20), "y").predict_interval(make_frame(2))


@pytest.mark.parametrize(("name", "classes"), [("conformal", ()), ("calibrated", (0, 1))])
def test_wrappers_stay_out_of_default_comparison(name, classes):
    features = kd.Features([Column("x")], [np.arange(8.0)])
    target = Target("y", "classification" if classes else "regression", classes)
    data = kd.Dataset(features, target, np.arange(8, dtype=np.int32) % 2)
    assert suggest_candidates(data)[name] == []
