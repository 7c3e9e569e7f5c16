"""The installed components, found by name, inside kodachi's own models and studies."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import kodachi as kd


@pytest.fixture
def trial() -> pl.DataFrame:
    """An offer that adds 2 to what the young spend, and nothing for others. Income is a decoy."""
    rng = np.random.default_rng(0)
    age, income = rng.uniform(20, 60, 4000), rng.normal(size=4000)
    treated = rng.random(4000) < 0.5
    spend = income + 2 * treated * (age < 40) + rng.normal(0, 0.5, 4000)
    return pl.DataFrame({"age": age, "income": income, "treated": treated, "spend": spend})


@pytest.fixture
def customers(trial: pl.DataFrame) -> pl.DataFrame:
    return trial.with_columns(big=pl.col("spend") > 1).drop("spend")


def test_uplift_forest_estimates_treatment_effect(trial: pl.DataFrame, tmp_path: Path) -> None:
    forest = kd.model("forest", splitter="even", impurity="uplift", max_depth=3, oob_score=False)
    fitted = kd.fit(forest, trial, target="spend")
    effects = fitted.predict(pl.DataFrame({"age": [25, 55], "income": [0.0, 0.0]}))
    assert effects.to_list() == pytest.approx([2, 0], abs=0.3)

    # The file holds only trees, so it needs no plugin.
    fitted.save(tmp_path / "uplift.kodachi")
    script = (
        "import sys, kodachi, kodachi.plugins; kodachi.plugins.configure(block=['example']);"
        "print(kodachi.load(sys.argv[1]).predict_row({'age': 25, 'income': 0.0}))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "uplift.kodachi"])
    assert float(printed) == effects[0]


def test_naive_bayes_supports_bagging_comparison_and_saving(
    customers: pl.DataFrame, tmp_path: Path
) -> None:
    bagged = kd.model("bagging", base="naive_bayes", n_estimators=5)
    study = kd.Study(customers, target="big", cv=3)
    board = study.compare([kd.model("naive_bayes"), bagged], metric="precision_times_recall")
    assert board.table["mean"].head(2).to_numpy().min() > 0.5

    fitted = study.finalize(bagged).fitted
    fitted.save(tmp_path / "bayes.kodachi")
    loaded = kd.load(tmp_path / "bayes.kodachi")
    assert loaded.predict_proba(customers).equals(fitted.predict_proba(customers))


def test_metric_equals_precision_times_recall() -> None:
    truth, predicted = pl.Series([1, 1, 1, 0, 0]), pl.Series([1, 0, 0, 1, 0])
    assert kd.score("precision_times_recall", truth, predicted) == pytest.approx(1 / 2 * 1 / 3)


def test_naive_bayes_exports_to_sql(customers: pl.DataFrame, tmp_path: Path) -> None:
    frame = customers.head(200).with_columns(pl.col("treated").cast(pl.String))
    fitted: kd.Fitted[kd.Predictor] = kd.fit("naive_bayes", frame, target="big")
    fitted.export(path := tmp_path / "bayes.sql", dialect="sqlite")
    rows = frame.drop("big").vstack(
        pl.DataFrame({"age": [None], "income": [0.0], "treated": [None]})
    )
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE rows (age, income, treated)")
        connection.executemany("INSERT INTO rows VALUES (?, ?, ?)", rows.iter_rows())
        results = np.array(connection.execute(path.read_text()).fetchall())
    np.testing.assert_allclose(results[:, 1:], fitted.outputs(rows), atol=1e-9)
