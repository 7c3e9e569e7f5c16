"""The inferred task, classes and positive class."""

import json

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.data.label_inference import infer_task
from kodachi.data.target import infer_target


def repeat_values(frequencies):
    return pl.Series(np.repeat(list(frequencies), list(frequencies.values())))


@pytest.mark.parametrize("mean", [0.6, 1, 2, 3, 5])
@pytest.mark.parametrize("dtype", [pl.Int64, pl.Float64])
def test_infer_task_treats_poisson_counts_as_regression(mean, dtype):
    for seed in range(20):
        counts = np.random.default_rng(seed).poisson(mean, 500)
        assert infer_task(pl.Series(counts).cast(dtype)) == "regression"


@pytest.mark.parametrize("row_count", [60, 200, 2_000])
def test_infer_task_treats_digits_as_classes(row_count):
    for seed in range(50):
        digits = np.random.default_rng(seed).integers(10, size=row_count)
        assert infer_task(pl.Series(digits)) == "classification"


@pytest.mark.parametrize(
    ("frequencies", "task"),
    [
        (dict.fromkeys([0, 50, 100, 250, 1000], 20), "regression"),
        (dict.fromkeys([5, 20, 100], 20), "regression"),
        (dict.fromkeys([10, 20, 30], 20), "classification"),
        (dict.fromkeys([1, 2, 3, 5, 6, 7], 20), "classification"),
        (dict.fromkeys([1, 2], 20), "classification"),
        ({0: 90, 1: 9, 2: 1}, "classification"),
        ({0: 500, 1: 500, 2: 500, 3: 3}, "classification"),
        ({0: 900, 1: 25, 2: 25, 3: 25, 4: 25}, "classification"),
    ],
)
@pytest.mark.parametrize("dtype", [pl.Int64, pl.Float64])
def test_infer_task_distinguishes_amounts_from_codes(frequencies, task, dtype):
    assert infer_task(repeat_values(frequencies).cast(dtype)) == task


def test_infer_task_uses_target_name():
    assert infer_task(repeat_values({0: 90, 1: 9, 2: 1}), "claim_count") == "regression"
    assert infer_task(repeat_values({200: 90, 404: 9, 500: 5}), "status") == "classification"


def test_fit_lets_single_task_model_decide_ambiguous_target():
    frame = pl.DataFrame({"x": range(30), "y": [1.0, 2.0, 3.0] * 10})
    assert kd.fit("linear", frame, "y").task == "regression"
    assert kd.fit("logistic", frame.with_columns(pl.col("y") ** 4), "y").task == "classification"


def test_fit_treats_float_labels_with_nan_as_classes():
    frame = pl.DataFrame({"x": range(31), "y": [0.0, 1.0, 2.0] * 10 + [np.nan]})
    with pytest.warns(kd.KodachiWarning, match="Left out 1"):
        assert kd.fit("baseline", frame, "y").classes == (0, 1, 2)


@pytest.mark.parametrize(
    ("frequencies", "positive"),
    [
        ({"fraud": 12, "legit": 88}, "fraud"),
        ({"a": 50, "b": 50}, "b"),
        ({1: 10, 2: 90}, 1),
        ({0: 10, 1: 90}, 1),
        ({-1.0: 10, 1.0: 90}, 1),
        ({False: 10, True: 90}, True),
        ({"no": 10, "Yes": 90}, "Yes"),
        ({"not fraud": 10, "fraud": 90}, "fraud"),
    ],
)
def test_positive_class_is_conventional_or_rarer(frequencies, positive):
    target = infer_target("y", repeat_values(frequencies))
    assert target.classes[target.positive] == positive


@pytest.mark.parametrize(
    ("frequencies", "classes", "codes"),
    [
        ({"Yes": 2, "yes": 1, "No": 1}, ("No", "Yes"), [1, 1, 1, 0]),
        ({"Y": 1, "y": 2, "N": 1, "N ": 1}, ("N", "y"), [1, 1, 1, 0, 0]),
        ({"cat": 2, "Cat ": 1, "dog": 1, "eel": 1}, ("cat", "dog", "eel"), [0, 0, 0, 1, 2]),
        ({"AA": 2, "Aa": 1, "aa": 1}, ("AA", "Aa", "aa"), [0, 0, 1, 2]),
    ],
)
def test_target_merges_label_spellings(frequencies, classes, codes):
    values = repeat_values(frequencies)
    target = infer_target("y", values)
    assert target.classes == classes
    assert target.encode(values).tolist() == codes
    assert target.find_unknown_labels(values.append(pl.Series(["other"]))) == ["other"]


def test_inference_matches_real_tables(data_directory):
    positives = {}
    for table in json.loads((data_directory / "datasets.json").read_text()):
        values = pl.read_parquet(
            data_directory / table["file"], columns=[table["target"]]
        ).to_series()
        target = infer_target("y", values.drop_nulls())
        assert (target.task == "regression") == (table["task"] == "regression"), table["name"]
        if target.positive is not None:
            positives[table["name"]] = target.classes[target.positive]
    expected = {"adult": ">50K", "sms_spam": "spam", "smarket": "Up", "amazon_employee_access": 1}
    assert expected.items() <= positives.items()
