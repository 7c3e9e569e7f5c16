import math

import numpy as np
import pandas as pd
import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import DataError, LimitError, PluginError, SettingError


@pytest.mark.parametrize("repeats", [1, 600])
@pytest.mark.parametrize(
    ("truth", "prediction"),
    [
        (pl.Series([1, 2, 2]), pl.Series([1.0, 2.0, 1.0])),
        (pl.Series([1, 2, 2]), pl.Series(["1", "2", "1"])),
        (pl.Series(["1", "2", "2"]), pl.Series([1, 2, 1], dtype=pl.UInt8)),
        (pl.Series(["1", "01", "01"]), pl.Series(["1", "01", "1"])),
        (pl.Series([False, True, True]), pl.Series([0, 1, 0])),
        (pl.Series([False, True, True]), pl.Series(["false", "true", "false"])),
        (pl.Series([0.5, 1.5, 1.5]), pl.Series([0.5, 1.5, 0.5])),
        (pl.Series([-128, 127, 127], dtype=pl.Int8), pl.Series([-128, 127, 0])),
        (pl.Series([2**53, 2**53 + 1, 2**53 + 1]), pl.Series([2**53, 2**53 + 1, 2**53])),
        (pl.Series([0, 5, 5], dtype=pl.Int128), pl.Series([0, 5, 0])),
        (
            pl.Series(["a", "b", "b"], dtype=pl.Enum(["z", "b", "a"])),
            pl.Series(["a", "b", "a"], dtype=pl.Categorical),
        ),
    ],
)
def test_score_matches_labels_by_value_or_string(truth, prediction, repeats):
    truth, prediction = pl.concat([truth] * repeats), pl.concat([prediction] * repeats)
    assert kd.score("accuracy", truth, prediction) == pytest.approx(2 / 3)


@pytest.mark.parametrize("labels", [["b", "a"], list("hgfedcba"), [5, 3, 9]])
def test_confusion_matrix_finds_label_after_first_rows(labels):
    truth = pl.Series(labels[:-1] * 2000 + labels[-1:])
    assert kd.confusion_matrix(truth, truth)[str(labels[-1])].sum() == 1


@pytest.mark.parametrize(
    ("truth", "names"),
    [([2, 10], ["2", "10"]), ([0.0, 1.0], ["0", "1"]), ([0, 1], ["False", "True"])],
)
def test_score_matches_probability_columns_by_name(truth, names):
    frame = pl.DataFrame({names[1]: [0.1, 0.8], names[0]: [0.9, 0.2]})
    assert kd.score("log_loss", truth, frame) == pytest.approx(-math.log(0.9 * 0.8) / 2)
    assert kd.score("accuracy", truth, frame) == 1


def test_score_reads_series_as_positive_class_probability():
    truth, probabilities = ["no", "yes"], pl.Series([0.9, 0.2])
    assert kd.score("roc_auc", truth, probabilities) == 0
    assert kd.score("roc_auc", truth, probabilities, positive="no") == 1
    assert kd.score("roc_auc", truth, probabilities.alias("no"), positive="no") == 1


def test_score_rejects_series_named_after_negative_class():
    probabilities = pl.Series("no", [0.9, 0.2])
    for either_class in (probabilities, 1 - probabilities):
        with pytest.raises(DataError, match="named 'no', but the positive class is 'yes'"):
            kd.score("roc_auc", ["no", "yes"], either_class)


@pytest.mark.parametrize(
    "wrap",
    [pd.Series, pd.DataFrame, pl.DataFrame, np.vstack, lambda values: np.array(values, object)],
)
def test_score_accepts_single_column_containers(wrap):
    assert kd.score("mae", wrap([1.0, 2.0]), wrap([1.0, 3.0])) == 0.5


def test_score_accepts_pandas_probabilities():
    assert kd.score("roc_auc", ["a", "b"], pd.DataFrame({"b": [0.1, 0.8], "a": [0.9, 0.2]})) == 1


def test_score_warns_on_disjoint_labels():
    with pytest.warns(kd.KodachiWarning, match="are disjoint"):
        assert kd.score("accuracy", ["no", "yes"], ["n", "y"]) == 0


def test_score_by_returns_nan_if_undefined_for_frame():
    frame = pl.DataFrame({"truth": ["a", "a"], "probability": [0.1, 0.2], "key": [1, 2]})
    with pytest.warns(kd.KodachiWarning, match="one class"):
        assert (
            kd.score_by("roc_auc", frame, "truth", "probability", by="key")["roc_auc"]
            .is_nan()
            .all()
        )


def test_score_accepts_absent_positive_class():
    assert kd.score("specificity", ["no", "no"], ["no", "no"], positive="yes") == 1
    assert kd.score("brier", ["no"], [0.25], positive="yes") == 0.0625


def test_score_uses_one_vs_rest_for_positive_class():
    assert kd.score("recall", list("abcc"), list("abca"), positive="c") == 0.5


@pytest.mark.parametrize("missing", [None, math.nan])
@pytest.mark.parametrize("name", ["accuracy", "mse"])
def test_score_warns_on_missing_truth(name, missing):
    with pytest.warns(kd.KodachiWarning, match="Left out 1 of 3 rows"):
        assert kd.score(name, [1.0, missing, 0.0], [1.0, missing, 1.0]) == 0.5


@pytest.mark.parametrize(
    "name", ["mse", "rmse", "mae", "mape", "r2", "pinball", "poisson_deviance"]
)
@pytest.mark.parametrize("invalid_value", [math.nan, math.inf, -math.inf])
def test_score_fast_path_rejects_non_finite_values(name, invalid_value):
    with pytest.raises(DataError, match="The prediction"):
        kd.score(name, pl.Series([1.0, 2.0]), pl.Series([1.0, invalid_value]))
    with pytest.raises(DataError, match="The truth contains infinite values"):
        kd.score(name, pl.Series([1.0, math.inf]), pl.Series([1.0, 2.0]))


@pytest.mark.parametrize("name", ["^x.*$", "*"])
def test_score_treats_column_names_literally(name):
    labels, numbers = pl.Series(name, ["a", name] * 700), pl.Series(name, [0, 1] * 700)
    frame = pl.DataFrame({"a": 1 - numbers.to_numpy(), name: numbers.to_numpy()})
    assert kd.score("accuracy", labels, labels, weight=numbers) == 1
    assert kd.score("accuracy", labels, labels) == kd.score("r2", numbers, numbers) == 1
    assert kd.score("brier", labels, frame, weight=numbers) == 0
    weight = pl.Series(name, [0, 1, 1, 1] * 350)
    assert kd.score("brier", labels, numbers, positive=name, weight=weight) == 0
    with pytest.raises(DataError, match="missing"):
        kd.score("mse", numbers, pl.Series(name, [None, 1] * 700))


def test_score_ignores_zero_weight_rows():
    assert kd.score("f1", list("abc"), ["a", "b", None], weight=[1, 2, 0]) == 1


@pytest.mark.parametrize(
    ("name", "truth", "prediction", "options", "error", "message"),
    [
        ("mse", [1, 2], [1], {}, DataError, "2 rows and the prediction has 1"),
        ("mse", [], [], {}, DataError, "no row"),
        ("mse", [1, 2], [1, None], {}, DataError, "prediction is missing on 1 of 2"),
        ("mse", [1, 2], [1, math.nan], {}, DataError, "prediction is missing on 1 of 2"),
        ("mse", [1, math.inf], [1, 2], {}, DataError, "truth contains infinite values"),
        ("mape", [1, 2], [1, -math.inf], {}, DataError, "prediction contains infinite values"),
        ("mse", ["a"], ["a"], {}, DataError, "needs numbers"),
        ("mse", [1], [1], {"weight": [-1]}, DataError, "not negative"),
        ("mse", [1], [1], {"weight": [0]}, DataError, "weight above 0"),
        ("mse", [1], [1], {"positive": 1}, SettingError, "does not apply to a regression metric"),
        ("mse", [1], pl.DataFrame({"a": [1], "b": [1]}), {}, DataError, "one Series"),
        ("accuracy", "sex", "sex", {}, DataError, "not a name"),
        ("mse", 1, 1, {}, DataError, "must be a Series"),
        ("accuracy", [0, 1], [0.2, 0.9], {}, DataError, "needs labels"),
        ("accuracy", [0, 1], np.eye(2), {}, DataError, "named after"),
        ("accuracy", ["no", "yes"], [0, 1], {}, DataError, "mix text and numbers"),
        ("accuracy", range(2000), range(2000), {}, LimitError, "2,000 different labels"),
        ("f1", ["no", "yes"], ["no", "no"], {"positive": "Yes"}, SettingError, "mean 'yes'"),
        ("roc_auc", ["a", "b"], ["a", "b"], {}, DataError, "needs numbers"),
        ("roc_auc", [0, 1], [0.5, math.nan], {}, DataError, "missing"),
        ("roc_auc", [0, 1, 2], [0.1, 0.2, 0.3], {}, DataError, "predict_proba"),
        ("roc_auc", ["b"], pl.DataFrame({"a": [1], "c": [0]}), {}, DataError, "column 'b'"),
        ("auc", [0], [0], {}, SettingError, "roc_auc"),
    ],
)
def test_score_rejects_invalid_input(name, truth, prediction, options, error, message):
    if isinstance(prediction, list):
        truth, prediction = (pl.Series(values, strict=False) for values in (truth, prediction))
    with pytest.raises(error, match=message):
        kd.score(name, truth, prediction, **options)


def test_score_by_matches_score_per_group():
    rng = np.random.default_rng(0)
    probabilities = rng.random(200)
    frame = pl.DataFrame(
        {
            "^g.*$": pl.Series(["p", "q", None, "q"] * 50),
            "year": rng.integers(0, 2, 200),
            "truth": rng.choice(["no", "yes"], 200),
            "no": 1 - probabilities,
            "yes": probabilities,
            "w": rng.integers(0, 3, 200),
        }
    )
    table = kd.score_by(
        ["roc_auc", "f1"], frame.lazy(), "truth", ["no", "yes"], by=["^g.*$", "year"], weight="w"
    )
    assert table.columns == ["^g.*$", "year", "rows", "roc_auc", "f1"]
    assert [row[0] for row in table.rows()] == ["p", "p", "q", "q", None, None]
    for key, year, rows, *scores in table.rows():
        has_key = frame["^g.*$"].alias("").eq_missing(key)
        group = frame.filter(has_key, pl.col("year") == year, pl.col("w") > 0)
        columns = group["truth"], group.select("no", "yes")
        expected = [kd.score(name, *columns, weight=group["w"]) for name in ("roc_auc", "f1")]
        assert (rows, scores) == (group.height, pytest.approx(expected))


def test_score_by_warns_with_undefined_group_key():
    frame = pl.DataFrame(
        {"g": [1, 1, 2], "truth": ["no", "yes", "no"], "predicted": ["no", "yes", "no"]}
    )
    with pytest.warns(kd.KodachiWarning, match="for the group 2: no row has the true label 'yes'"):
        table = kd.score_by("recall", frame, "truth", "predicted", by="g")
    np.testing.assert_equal(table["recall"].to_numpy(), [1, np.nan])


@kd.metric("labels", better="lower")
def cost(truth, predicted, weights, positive, miss=10.0):
    costs = np.where(truth == positive, miss, 1.0) * (truth != predicted)
    return np.average(costs, weights=weights)


def test_metric_decorator_supports_parameters():
    truth, predicted = ["no", "yes"], ["yes", "no"]
    assert isinstance(cost, kd.Metric)
    assert kd.score(cost, truth, predicted) == 5.5
    assert kd.score(cost(miss=3), truth, predicted, weight=[1, 3]) == pytest.approx(2.5)
    assert kd.score(cost, truth, predicted, miss=3) == 2


@pytest.mark.parametrize("arguments", [{"needs": "values"}, {"needs": "x", "better": "lower"}])
def test_metric_decorator_validates_needs_and_better(arguments):
    with pytest.raises(SettingError, match=r"`(better|needs)` must be one of"):
        kd.metric(**arguments)


def test_metric_decorator_rejects_invalid_function():
    decorate = kd.metric("values", better="lower")
    with pytest.raises(SettingError, match="needs a default"):
        decorate(lambda truth, predicted, power: 0)
    with pytest.raises(SettingError, match="does not accept sample weights"):
        kd.score(decorate(lambda truth, predicted: 0), [1, 2], [1, 2], weight=[1, 2])
    with pytest.raises(PluginError, match="must return a number"):
        kd.score(decorate(lambda truth, predicted: truth), [1, 2], [1, 2])
    with pytest.warns(kd.KodachiWarning, match="returned NaN"):
        kd.score(decorate(lambda truth, predicted: math.nan), [1], [1])


def test_score_validates_input_of_custom_metric():
    max_prediction = kd.metric("values", better="lower")(
        lambda truth, predicted: np.nanmax(predicted)
    )
    with pytest.raises(DataError, match="missing"):
        kd.score(max_prediction, [1, 2], [1, math.nan])
