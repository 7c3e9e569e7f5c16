"""The default positive class, and the class that a column of probabilities belongs to."""

import numpy as np
import polars as pl
import pytest

import kodachi as kd

TRUTH = ["fraud", "fraud", "legit", "legit", "legit"]
FRAUD = pl.Series([0.9, 0.3, 0.4, 0.2, 0.1])
OUTPUT = pl.DataFrame(
    {
        "id": range(5),
        "prediction": ["fraud", "fraud", "fraud", "legit", "legit"],
        "probability_fraud": FRAUD,
        "probability_legit": 1 - FRAUD,
    }
)


def test_label_metric_scores_rarer_class():
    assert kd.score("recall", TRUTH, ["fraud"] + ["legit"] * 4) == 0.5


def test_bare_probabilities_belong_to_greater_label():
    assert kd.score("roc_auc", TRUTH, (1 - FRAUD).to_numpy()) == pytest.approx(5 / 6)


@pytest.mark.parametrize(
    "prediction",
    [OUTPUT, OUTPUT["probability_fraud"], OUTPUT["probability_legit"], FRAUD.alias("fraud")],
)
def test_probability_names_identify_class(prediction):
    expected = -np.log([0.9, 0.3, 0.6, 0.8, 0.9]).mean()
    assert kd.score("log_loss", TRUTH, prediction) == pytest.approx(expected)
    assert kd.score("average_precision", TRUTH, prediction) == pytest.approx((1 + 2 / 3) / 2)


def test_label_metric_uses_prediction_column():
    assert kd.score("recall", TRUTH, OUTPUT) == 1


def test_score_merges_label_spellings():
    truth, yes = ["Yes", "yes", "yes", "No"], np.array([0.9, 0.8, 0.7, 0.1])
    assert kd.score("accuracy", truth, ["Yes", "Yes", "Yes", "No"]) == 1
    assert kd.score("roc_auc", truth, pl.DataFrame({"No": 1 - yes, "Yes": yes})) == 1
    assert kd.score("roc_auc", truth, yes) == 1
