import attrs
import numpy as np
import polars as pl
import pytest

import kodachi as kd
from benchmarks.tables import load_table
from kodachi.errors import CancelledError, DataError, LimitError, ModelFileError, SettingError
from kodachi.plugins import dump, restore
from kodachi_logistic import Linear, Logistic
from support.encoded_datasets import encode_dataset


def make_repeated_frame(**columns):
    return pl.DataFrame({name: values * 50 for name, values in columns.items()})


@pytest.mark.parametrize(
    ("low", "high"),
    [(0.0, 1e-6), (1_700_000_000, 1_700_000_001), (0.0, 1e-300), (-1e308, 1e308)],
)
def test_logistic_recovers_class_rates_at_any_feature_scale(low, high):
    frame = make_repeated_frame(x=[low] * 4 + [high] * 4, y=[1, 0, 0, 0, 1, 1, 1, 0])
    actual = kd.fit(Logistic(l2=0), frame, "y").predict_proba(frame)["1"]
    assert (actual[0], actual[4]) == pytest.approx((0.25, 0.75), abs=1e-9)


@pytest.mark.parametrize("y", [[1e9, 1e9 + 1], [0, 1e-9], [1e300, 3e300], [0, 1e-300]])
def test_linear_recovers_targets_at_any_scale(y):
    frame = make_repeated_frame(x=[0, 1], y=[float(value) for value in y])
    actual = kd.fit(Linear(l2=0), frame, "y").predict(frame).to_numpy()[:2]
    np.testing.assert_allclose((actual - y[0]) / (y[1] - y[0]), [0, 1], atol=1e-6)


@pytest.mark.parametrize(
    "frame",
    [
        make_repeated_frame(x=[-2, -1, 1, 2], y=[0, 0, 1, 1]),
        make_repeated_frame(x=["a", "a", "b", "b", "c"], y=[0, 1, 0, 1, 1]),
        make_repeated_frame(x=["a", "b", "b", "c", "c"], y=[0, 1, 0, 1, 0]),
        make_repeated_frame(x=[0, 0, 1, 1, 5], y=[0, 1, 0, 1, 2]),
    ],
)
def test_logistic_warns_on_separation_unless_regularized(frame):
    with pytest.warns(kd.KodachiWarning, match="separable"):
        fitted = kd.fit(Logistic(l2=0), frame, "y")
    assert np.isfinite(fitted.outputs(frame)).all()
    assert fitted.outputs(frame).max() > 0.9999
    assert kd.fit(Logistic(), frame, "y").predictor.converged


def test_logistic_collinear_columns_have_no_standard_errors():
    x = [0] * 4 + [1] * 4
    frame = make_repeated_frame(a=x, b=x, y=[1, 0, 0, 0, 1, 1, 1, 0])
    duplicated, single = (kd.fit(Logistic(l2=0), table, "y") for table in (frame, frame.drop("b")))
    assert duplicated.outputs(frame)[[0, 4], 1] == pytest.approx([0.25, 0.75], abs=1e-9)
    std_errors = duplicated.predictor.coefficients["std_error"].to_list()
    assert std_errors == [pytest.approx(single.predictor.coefficients["std_error"][0]), None, None]
    assert duplicated.predictor.aic == pytest.approx(single.predictor.aic)


@pytest.mark.parametrize("model", [Logistic(), Linear()])
def test_infinite_value_error_names_column(model):
    frame = make_repeated_frame(x=[-np.inf, 0, np.inf, np.nan], y=[0, 1, 2, 3])
    with pytest.raises(DataError, match="'x' holds an infinity"):
        kd.fit(model, frame, "y", task=model.tasks[0])
    fitted = kd.fit(model, frame.with_columns(x=pl.col("y")), "y", task=model.tasks[0])
    for rows in (frame, frame.head(1)):
        with pytest.raises(DataError, match="'x' holds an infinity"):
            fitted.predict(rows)


@pytest.mark.parametrize("params", [{}, {"l2": 0}, {"l1": 1}])
def test_constant_columns_predict_class_priors_or_mean(params):
    frame = make_repeated_frame(a=[0.1] * 4, b=[None] * 4, c=["k"] * 4, y=[0, 0, 0, 1])
    assert kd.fit(Logistic(**params), frame, "y").outputs(frame)[0] == pytest.approx([0.75, 0.25])
    fitted = kd.fit(Linear(**params), frame, "y", task="regression")
    assert fitted.predict(frame)[0] == pytest.approx(0.25)
    constant = make_repeated_frame(x=[1, 2], y=[0.1, 0.1])
    assert (kd.fit(Linear(**params), constant, "y").predict(constant) == 0.1).all()


@pytest.mark.parametrize(("model", "target"), [(Logistic(), "species"), (Linear(), "body_mass_g")])
def test_fit_is_invariant_to_shifting_and_scaling(model, target, penguins):
    frame = penguins.drop_nulls(target)
    transformed = frame.with_columns(pl.col("bill_length_mm") * 1e-200, pl.col("year") * 1e3 + 1e12)
    expected = kd.fit(model, frame, target).outputs(frame)
    np.testing.assert_allclose(
        kd.fit(model, transformed, target).outputs(transformed), expected, rtol=1e-6
    )


def test_unseen_category_gets_mean_effect():
    fitted = kd.fit(
        Linear(l2=0), make_repeated_frame(c=["a", "b", "b", "b"], y=[0.0, 4, 4, 4]), "y"
    )
    with pytest.warns(kd.KodachiWarning, match="unseen"):
        assert fitted.predict_row({"c": "new"}) == pytest.approx(3)
    fitted = kd.fit(Linear(l2=0), make_repeated_frame(c=["a", "b", None], y=[0.0, 4, 9]), "y")
    assert fitted.predict_row({"c": None}) == pytest.approx(9)
    assert fitted.predictor.coefficients["term"][-1] == "c is missing"


@pytest.mark.parametrize("absent_classes", [[], [0], [1], [0, 2]])
def test_logistic_counts_equal_repeated_rows_with_absent_classes(absent_classes, penguins):
    data = encode_dataset(penguins, "species")
    counts = np.random.default_rng(0).poisson(1, data.n_rows).astype(np.int32)
    counts[np.isin(data.y, absent_classes)] = 0
    repeated_rows = data.take(np.repeat(np.arange(data.n_rows), counts))
    actual, expected = (
        Logistic().fit(rows, kd.Context()).predict(data.features, kd.Context())
        for rows in (attrs.evolve(data, counts=counts), repeated_rows)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-7)
    assert not actual[:, absent_classes].any()
    assert (actual.argmax(axis=1) == data.y)[counts > 0].mean() > 0.98


def test_logistic_coefficients_refer_to_positive_class():
    frame = make_repeated_frame(x=[0] * 3 + [1] * 3, y=list("aababb"))
    for positive, odds in (("b", 4), ("a", 1 / 4)):
        table = kd.fit(Logistic(l2=0), frame, "y", positive=positive).predictor.coefficients
        assert table["odds_ratio"][1] == pytest.approx(odds)


def test_logistic_warns_when_not_converged(penguins):
    with pytest.warns(kd.KodachiWarning, match="did not converge in 1 iter"):
        assert not kd.fit(Logistic(max_iter=1), penguins, "species").predictor.converged


def test_aic_raises_for_regularized_fit(penguins):
    with pytest.raises(SettingError, match="l2=0"):
        _ = kd.fit(Logistic(), penguins, "species").predictor.aic


def test_fit_rejects_too_many_coefficients():
    frame = pl.DataFrame(
        {"id": (np.arange(40_000) // 2).astype(str), "y": np.arange(40_000) % 1000}
    )
    with pytest.raises(LimitError, match="'id'"):
        kd.fit(Logistic(), frame, "y", task="classification")


def test_fit_raises_when_cancelled(penguins):
    context = kd.Context()
    context.cancel()
    with pytest.raises(CancelledError):
        Logistic().fit(encode_dataset(penguins, "species"), context)


@pytest.mark.parametrize(("model", "target"), [(Logistic(l2=0), "sex"), (Linear(l2=0), "year")])
def test_inference_round_trips_and_rejects_truncated_arrays(model, target, penguins, tmp_path):
    frame = penguins.drop_nulls()
    fitted = kd.fit(model, frame, target, task=model.tasks[0])
    fitted.save(tmp_path / "model.kodachi")
    loaded = kd.load(tmp_path / "model.kodachi")
    assert (loaded.outputs(frame) == fitted.outputs(frame)).all()
    assert loaded.predictor.coefficients.equals(fitted.predictor.coefficients)
    assert str(loaded.predictor) == str(fitted.predictor)
    assert "AIC" in str(loaded.predictor)
    state = dump(fitted.predictor)
    for name, array in state.arrays.items():
        truncated = attrs.evolve(state, arrays={**state.arrays, name: array[..., 1:]})
        with pytest.raises(ModelFileError):
            restore(truncated, fitted.schema, kd.Predictor)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("mnist_5k", Logistic()),
        ("soybean", Logistic(l1=1, l2=0)),
        ("soybean", Logistic()),
        ("flights", Linear()),
    ],
)
def test_fit_converges_on_public_datasets(name, model, data_directory, monkeypatch):
    monkeypatch.setenv("KODACHI_DATA", str(data_directory))
    table = load_table(name)
    assert kd.fit(model, table.train, table.target, task=table.task).predictor.converged


@pytest.mark.parametrize("params", [{"l2": 0}, {"l1": 1e-3, "l2": 0}, {}])
def test_logistic_learns_rare_feature_missing_from_subsample(params):
    rows = np.arange(200_000)
    is_rare = (rows >= 70) & (rows < 95)
    frame = pl.DataFrame({"x": is_rare, "y": np.where(is_rare, rows < 75, rows % 2 == 0)})
    actual = kd.fit(Logistic(**params), frame, "y").outputs(frame)[[0, 70], 1]
    assert actual == pytest.approx([0.5, 0.2], abs=3e-3)


def test_logistic_warns_on_separation_with_more_columns_than_rows():
    x = np.random.default_rng(0).normal(size=(40, 3000))
    frame = pl.DataFrame(x, orient="row").with_columns(y=np.arange(40) % 2)
    with pytest.warns(kd.KodachiWarning, match="separable"):
        kd.fit(Logistic(l2=0), frame, "y")


@pytest.mark.parametrize("noise_scale", [1e-4, 1e-5, 1e-6, 1e-7])
def test_linear_reaches_least_squares_on_nearly_collinear_columns(noise_scale):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 1)) + noise_scale * rng.normal(size=(40, 12))
    frame = pl.DataFrame(x, orient="row").with_columns(y=x[:, 0] + rng.normal(size=40))
    min_rss = np.linalg.lstsq(np.column_stack([np.ones(40), x]), frame["y"].to_numpy())[1][0]
    predictor = kd.fit(kd.model("linear", l2=0), frame, "y").predictor
    assert predictor.deviance == pytest.approx(min_rss, rel=1e-4)
