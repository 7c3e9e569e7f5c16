"""Exports equal `predict` on public tables, with missing values and unseen categories."""

import functools

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from benchmarks.tables import load_table

MODELS = {
    "boosting": kd.pipeline("datetime_features", kd.model("boosting", n_estimators=20)),
    "forest": kd.model("forest", n_estimators=3),
    "linear": None,
}


def corrupt_values(frame, seed=0):
    """Return `frame` with about 5% of its cells missing, and 5% of its strings unseen."""
    rng = np.random.default_rng(seed)

    def corrupt(values):
        draws = pl.Series(rng.random(len(values)))
        if values.dtype == pl.String:
            values = values.set(draws > 0.95, "unseen")
        return values.set(draws < 0.05, None)

    return pl.DataFrame([corrupt(values) for values in frame])


@pytest.fixture(scope="module")
def fit_table(data_directory):
    @functools.cache
    def fit(name, model):
        table = load_table(name)
        model = MODELS[model] or ("linear" if table.task == "regression" else "logistic")
        fitted = kd.fit(model, table.train.head(3_000), table.target, task=table.task)
        return fitted, corrupt_values(table.test.head(300).drop(table.target))

    return fit


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", ["adult", "diamonds", "bike_sharing", "letter"])
def test_export_matches_predict_on_public_table(engine, fit_table, name, model):
    engine.assert_matches(*fit_table(name, model))
