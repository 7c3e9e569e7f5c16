import datetime as dt

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.data.roles import ColumnRoles
from kodachi.errors import DataError, LimitError, SettingError


def fit_target(y, **options):
    return kd.fit("baseline", pl.DataFrame({"x": range(len(y)), "y": y}), "y", **options)


@pytest.mark.parametrize(
    ("values", "task"),
    [
        (["a", "b"], "classification"),
        ([True, False], "classification"),
        ([0.0, 1.0], "classification"),
        (list(range(10)), "classification"),
        ([10, 20, 30], "classification"),
        ([0.0, 1e-9], "regression"),
        ([1.0, 2.0, 3.0], "classification"),
        ([1.0, 2.5, 3.0], "regression"),
        (list(range(3, 10)), "regression"),
        (list(range(21)), "regression"),
    ],
)
def test_fit_infers_task(values, task):
    fitted = fit_target(values * 5)
    assert fitted.task == task
    assert task in repr(fitted)


def test_fit_task_overrides_inference():
    assert fit_target([0, 1, 1, 1], task="regression").predict_row({"x": 0}) == 0.75
    assert fit_target([0.5, 1.5, 1.5], task="classification").predict_row({"x": 0}) == 1.5


@pytest.mark.parametrize(
    ("y", "options", "error", "message"),
    [
        (["a", "a"], {}, DataError, "only one class, 'a'"),
        (["a", "b", "c"], {}, DataError, "looks like an ID"),
        (["a", "b"], {"task": "regression"}, DataError, "holds text"),
        ([1.0, float("inf")], {}, DataError, "infinity"),
        ([dt.date(2020, 1, 1)] * 2, {}, DataError, "Make it numbers or text"),
        (pl.Series([None, None], dtype=pl.Float64), {}, DataError, "No row has a value"),
        ([str(i) for i in range(1001)] * 2, {}, LimitError, "1,001 classes"),
        (["no", "yes"], {"positive": "yess"}, SettingError, "Did you mean 'yes'"),
        ([0.5, 1.5], {"positive": 1.5}, SettingError, "regression target"),
        (["a", "b"], {"task": "binary"}, SettingError, "task must be one of"),
        (["a", "b"], {"ignore": ["X"]}, DataError, "Did you mean 'x'"),
        (["a", "b"], {"ignore": "x"}, DataError, "No column is left"),
        ([1, 2], {"weight": "y"}, SettingError, "another role"),
    ],
)
def test_fit_rejects_invalid_target_or_role(y, options, error, message):
    with pytest.raises(error, match=message):
        fit_target(y, **options)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1.0, -2.0], "'w' holds -2.0 at row 1"),
        ([1.0, None], "'w' holds None at row 1"),
        ([float("nan"), 1.0], "'w' holds nan at row 0"),
        ([0, 0], "Every weight in 'w' is 0"),
        (["1", "2"], "must be numbers"),
    ],
)
def test_fit_rejects_invalid_weights(weights, message):
    with pytest.raises(DataError, match=message):
        kd.fit("baseline", pl.DataFrame({"x": [1, 2], "w": weights, "y": [0, 1]}), "y", weight="w")


def test_positive_class_defaults_to_second_of_two():
    assert fit_target(["yes", "no"]).schema.target.positive == 1
    assert fit_target([1, 2], positive="1").schema.target.positive == 0
    assert fit_target(["a", "b", "c"] * 2).schema.target.positive is None


def test_dataset_separates_column_roles():
    frame = pl.DataFrame(
        {
            "x": [1, 2, 3, 4],
            "y": ["b", "a", "b", "c"],
            "w": [1e300, 1e300, 4e300, 0],
            "g": ["q", "p", "q", "p"],
            "t": [30, 10, 10, 20],
            "arm": [0, 1, 0, 1],
        }
    )
    roles = ColumnRoles("y", weight="w", group="g", time="t")
    rows = roles.select_usable_rows(frame)
    data = roles.build_dataset(rows, roles.infer_target(rows), ["arm"])
    assert [column.name for column in data.features.columns] == ["x", "t"]
    assert data.target.classes == ("a", "b")
    assert (data.y.tolist(), data.weights.tolist()) == ([1, 0, 1], [0.5, 0.5, 2])
    assert (data.groups.tolist(), data.time.tolist()) == ([1, 0, 1], [1, 0, 0])
    subset = data.take(np.array([0, 1]))
    assert subset.weights is None
    assert subset.auxiliary.column(0).tolist() == [0, 1]
