import datetime as dt

import numpy as np
import polars as pl
import pytest
from sklearn import inspection, linear_model

import kodachi as kd


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    strong, weak, noise = rng.normal(size=(3, 2000))
    y = 3 * strong + weak + rng.normal(size=2000)
    return pl.DataFrame({"noise": noise, "strong": strong, "weak": weak, "y": y})


def test_permutation_importance_matches_scikit_learn(frame):
    actual = kd.permutation_importance(kd.fit("linear", frame, "y"), frame, "r2", repeats=20)
    x, y = frame.select(*actual["column"]).to_numpy(), frame["y"].to_numpy()
    reference = linear_model.LinearRegression().fit(x, y)
    expected = inspection.permutation_importance(reference, x, y, n_repeats=20, random_state=0)
    assert actual["column"].to_list() == ["strong", "weak", "noise"]
    np.testing.assert_allclose(
        actual["importance"], expected.importances_mean, rtol=0.03, atol=1e-3
    )


def test_permutation_importance_is_positive_for_loss_metric(frame):
    table = kd.permutation_importance(kd.fit("linear", frame, "y"), frame, "mse", repeats=1)
    assert table["importance"][0] == pytest.approx(2 * 3**2, rel=0.1)
    assert table["std_error"].null_count() == 3


def test_permutation_importance_rejects_unknown_label(penguins):
    fitted = kd.fit("baseline", penguins.filter(pl.col("species") != "Gentoo"), "species")
    with pytest.raises(kd.KodachiError, match="holds 'Gentoo'"):
        kd.permutation_importance(fitted, penguins)


def test_partial_dependence_equals_mean_prediction(penguins):
    fitted = kd.fit("tree(max_depth=3)", penguins, "species")
    for column in ("flipper_length_mm", "island"):
        table = kd.partial_dependence(fitted, penguins, column, points=5)
        assert table.columns == [column, "P(Adelie)", "P(Chinstrap)", "P(Gentoo)"]
        assert table[column].dtype == penguins[column].dtype
        for value, *means in table.iter_rows():
            forced = penguins.with_columns(pl.lit(value).alias(column))
            np.testing.assert_allclose(means, fitted.predict_proba(forced).mean().row(0))


def test_partial_dependence_preserves_dates():
    days = [dt.date(2024, 1, 1), dt.date(2024, 6, 1)]
    frame = pl.DataFrame({"day": days * 20, "y": [1.5, 4.5] * 20})
    table = kd.partial_dependence(kd.fit("tree", frame, "y"), frame, "day")
    assert table.to_dict(as_series=False) == {"day": days, "mean y": [1.5, 4.5]}


def test_final_explanations_are_independent_of_test_set(frame):
    indexed = frame.with_row_index("row")
    study = kd.Study(indexed, "y", cv=None, ignore=["row"])
    is_training = pl.col("row").is_in(study.train["row"].implode())
    masked = indexed.with_columns(pl.when(is_training).then(pl.exclude("row", "y")))
    first = study.finalize("tree")
    second = kd.Study(masked, "y", cv=None, ignore=["row"]).finalize("tree")
    assert first.importance().equals(second.importance())
    assert first.partial_dependence("weak").equals(second.partial_dependence("weak"))
    # An unpruned tree also splits on noise, which only held-out rows reveal.
    assert abs(first.importance().row(by_predicate=pl.col("column") == "noise")[1]) < 0.1


@pytest.mark.parametrize("count", [{"max_rows": 0}, {"points": 1}, {"points": 2.5}])
def test_partial_dependence_rejects_invalid_count(penguins, count):
    fitted = kd.fit("baseline", penguins, "species")
    with pytest.raises(kd.KodachiError, match=f"{next(iter(count))} must be an integer"):
        kd.partial_dependence(fitted, penguins, "year", **count)


def test_max_columns_finds_informative_columns_of_wide_table():
    rng = np.random.default_rng(0)
    values, informative = rng.standard_normal((2000, 400)), [7, 150, 233, 399]
    frame = pl.DataFrame(values).with_columns(y=values[:, informative] @ [4.0, 3, 2, 1])
    fitted = kd.fit("linear", frame, "y")
    table = kd.permutation_importance(fitted, frame[:300], repeats=2, max_columns=10)
    assert table.height == 10
    assert table["column"][:4].to_list() == [f"column_{index}" for index in informative]
