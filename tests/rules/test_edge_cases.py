"""Edge-case inputs that break other libraries, tested on every model that they apply to."""

import datetime as dt
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from support.rules import (
    MODEL_NAMES,
    TREE_MODELS,
    call_without_warnings,
    fit_predict_outputs,
    parametrize_models,
)

NON_BASELINE_MODELS = [name for name in MODEL_NAMES if name != "baseline"]
CLASSIFIERS = {"names": NON_BASELINE_MODELS, "tasks": ["classification"]}
INF, NAN = float("inf"), float("nan")


def make_repeated_frame(**columns):
    return pl.concat([pl.DataFrame(columns)] * 50)


def fit_predict(model, frame, query=None, **options):
    fitted = call_without_warnings(kd.fit, model, frame, "y", **options)
    return fitted.predict(frame if query is None else query)


@parametrize_models(**CLASSIFIERS)
@pytest.mark.parametrize(
    "x",
    [
        [1700000000.0, 1700000001.0],
        [1700000000, 1700000001],
        [0.0, 1e-8],
        [1.0, np.nextafter(1.0, 2)],
        [-1e308, 1e308],
        pl.Series([True, False]),
        pl.Series([Decimal("0.10"), Decimal("0.11")]),
        pl.Series([-32768, 32767], dtype=pl.Int16),
        [dt.date(2024, 1, 1), dt.date(2024, 1, 2)],
        [dt.timedelta(microseconds=1), dt.timedelta(microseconds=2)],
    ],
    ids=lambda x: str(x[1]),
)
def test_classifier_separates_close_feature_values(model, task, x):
    frame = make_repeated_frame(x=x, y=[0, 1])
    assert fit_predict(model, frame).equals(frame["y"])


@parametrize_models(NON_BASELINE_MODELS, ["regression"])
@pytest.mark.parametrize("y", [[1e9, 1e9 + 1], [0, 1e-9]])
def test_regressor_separates_close_targets(model, task, y):
    frame = make_repeated_frame(x=[0, 1], y=pl.Series(y, dtype=pl.Float64))
    assert (fit_predict(model, frame) - frame["y"]).abs().max() < 0.05 * (y[1] - y[0])


@parametrize_models(TREE_MODELS, ["classification"])
@pytest.mark.parametrize("x", [[-INF, 0.0, INF, NAN], [1.0, NAN]])
def test_tree_models_separate_infinities_and_missing(model, task, x):
    frame = make_repeated_frame(x=x, y=range(len(x)))
    assert fit_predict(model, frame).equals(frame["y"])


@parametrize_models(["logistic", "linear", "knn"])
def test_non_tree_models_reject_infinity_by_column_name(model, task):
    with pytest.raises(kd.KodachiError, match="'odd'"):
        fit_predict(
            model, make_repeated_frame(odd=[-INF, 0.0, INF, NAN], y=[0, 1, 2, 3]), task=task
        )


@parametrize_models(["tree", "forest", "boosting"], ["classification"])
@pytest.mark.parametrize("heavier", [0, 1])
def test_unseen_missing_value_follows_heavier_child(model, task, heavier):
    frame = make_repeated_frame(x=[0.0, 1.0] + [heavier] * 2, y=[0, 1] + [heavier] * 2)
    assert fit_predict(model, frame, pl.DataFrame({"x": [NAN, None]})).to_list() == [heavier] * 2


@parametrize_models([name for name in MODEL_NAMES if name != "knn"])
def test_uninformative_features_predict_prior(model, task):
    frame = make_repeated_frame(empty=[None] * 4, level=[0.1] * 4, word=["a"] * 4, y=[0, 0, 0, 1])
    # Class fractions in a bootstrap sample only approximate those of the table.
    np.testing.assert_allclose(fit_predict_outputs(model, task, frame)[:, -1], 0.25, atol=0.04)


@parametrize_models(**CLASSIFIERS)
def test_classifier_ignores_enum_order(model, task):
    frame = make_repeated_frame(x=pl.Series(list("abc"), dtype=pl.Enum(list("abc"))), y=[0, 1, 0])
    fitted = call_without_warnings(kd.fit, model, frame, "y")
    for dtype in (pl.Enum(list("cba")), pl.Categorical, pl.String):
        recast = frame.cast({"x": pl.String}).cast({"x": dtype})
        assert fitted.predict(recast).equals(frame["y"])


@parametrize_models(**CLASSIFIERS)
@pytest.mark.parametrize(("categories", "copies"), [(300, 2), (4000, 2), (300, 30)])
def test_classifier_supports_high_cardinality(model, task, categories, copies):
    codes = np.tile(np.arange(categories), copies)
    frame = pl.DataFrame({"x": codes.astype(str), "y": codes % 2})
    accuracy = (fit_predict(model, frame) == frame["y"]).mean()
    assert accuracy >= (0.99 if copies > 2 else 0.5)


@parametrize_models(**CLASSIFIERS)
@pytest.mark.parametrize("name", ["a[0]", "b:c", "a b", "^x.*$", "*", "年齢", ""])
def test_fit_accepts_any_column_name(model, task, name):
    frame = make_repeated_frame(**{name: ["u", "v"], "a_b": [1, 1], "xy": [0, 0], "y": ["p", "q"]})
    assert fit_predict(model, frame).to_list() == frame["y"].to_list()
    fitted = call_without_warnings(kd.fit, model, frame, name)
    assert fitted.predict(frame).equals(frame.get_column(name), check_names=True)


@pytest.mark.parametrize("nested", [[[1], [2]], [{"a": 1}, {"a": 2}]])
def test_fit_rejects_nested_column_by_name(nested):
    with pytest.raises(kd.KodachiError, match="'deep' has type"):
        kd.fit("tree", make_repeated_frame(deep=nested, y=[0, 1]), "y")


@parametrize_models(**CLASSIFIERS)
@pytest.mark.parametrize(
    "labels",
    [
        pl.Series(["1", "01"]),
        pl.Series([True, False]),
        pl.Series([1, 2], dtype=pl.UInt8),
        pl.Series(["z", "a"], dtype=pl.Enum(["z", "unused", "a"])),
        pl.Series(["*", "^.*$"], dtype=pl.Categorical),
    ],
    ids=lambda labels: str(labels.dtype.base_type()),
)
def test_predict_preserves_label_values_and_dtype(model, task, labels):
    frame = make_repeated_frame(x=[0, 1], y=labels)
    fitted = call_without_warnings(kd.fit, model, frame, "y")
    assert fitted.predict(frame).equals(frame["y"], check_dtypes=True)
    assert fitted.predict(frame[:0]).dtype == labels.dtype
    assert fitted.predict_proba(frame).columns == [str(label) for label in sorted(labels)]
