from typing import ClassVar

import attrs
import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import DataError, PluginError, SettingError
from kodachi.fitting import shap_values
from kodachi.protocols import Contributions
from support.tree_samples import compute_shapley_values


@attrs.frozen
class Formula:
    """A third-party model that is its own predictor and is not `Explainable`."""

    tasks: ClassVar = ("classification", "regression")
    outputs: object

    def fit(self, data, context):
        return self

    def predict(self, features, context):
        return np.column_stack(self.outputs(*features.matrix().T))


@attrs.frozen
class Exact(Formula):
    compute_contributions: object = None

    def contributions(self, features, context):
        return self.compute_contributions(features.matrix())


def make_frame(y, n_rows=40):
    values = np.random.default_rng(0).random((3, n_rows))
    return pl.DataFrame(dict(zip("abc", values, strict=True)) | {"y": np.resize(y, n_rows)})


def predict_three_classes(a, b, c):
    scores = np.exp([a * b * c, b, 2 * c - 0.5])
    return list(scores / scores.sum(axis=0))


def test_sampled_shap_is_exact_for_pairwise_interactions():
    def predict_pairwise(a, b, c):
        return [a * b + np.sin(3 * c) * b]

    frame = make_frame(np.arange(40) / 7)
    rows = frame.drop("y").to_numpy()
    explained = kd.fit(Formula(predict_pairwise), frame, "y").explain(
        frame[:4], background=frame[30:]
    )

    assert explained.columns == ["a", "b", "c", "base (value)"]
    for row, actual in zip(rows, explained.rows(), strict=False):

        def evaluate_coalition(coalition, row=row):
            return predict_pairwise(*np.where(np.isin(range(3), coalition), row, rows[30:]).T)[
                0
            ].mean()

        assert actual == pytest.approx(
            [*compute_shapley_values(evaluate_coalition, 3), evaluate_coalition(())]
        )


def test_explain_sums_to_class_probability():
    frame = make_frame(["p", "q", "r"])
    fitted = kd.fit(Formula(predict_three_classes), frame, "y")
    probabilities = fitted.predict_proba(frame)

    assert fitted.predict(frame).n_unique() > 1
    assert np.allclose(fitted.explain(frame).sum_horizontal(), probabilities.max_horizontal())
    assert np.allclose(fitted.explain(frame, label="q").sum_horizontal(), probabilities["q"])


def test_explain_is_independent_of_batch_and_block_size(monkeypatch):
    frame = make_frame(["p", "q", "r"])
    fitted = kd.fit(Formula(predict_three_classes), frame, "y")
    expected = fitted.explain(frame)
    monkeypatch.setattr(shap_values, "_MAX_BLOCK_CELLS", 100)
    monkeypatch.setattr(shap_values, "_MAX_SAMPLING_BATCH_CELLS", 70)

    assert fitted.explain(frame).equals(expected)
    assert fitted.explain(frame[5]).equals(expected[5])
    assert fitted.explain(frame[:0]).schema == expected.schema
    assert not fitted.explain(frame, seed=1).equals(expected)


def test_explain_gives_zero_to_unused_column():
    frame = make_frame(np.arange(40) / 7)
    explained = kd.fit(Formula(lambda a, b, c: [a * c]), frame, "y").explain(frame)

    assert (explained["b"] == 0).all()
    assert (explained["a"] != 0).all()


def test_default_background_is_weighted_and_has_no_training_row():
    frame = make_frame(np.arange(2_000) / 7, 2_000).with_columns(w=(pl.col("a") > 0.5) * 99 + 1)
    fitted = kd.fit(Formula(lambda a, b, c: [a]), frame, "y", weight="w")

    assert fitted.explain(frame[0])["base (value)"][0] == pytest.approx(0.745, abs=0.02)
    assert (np.diff(fitted.quantiles) >= 0).all()
    assert not set(map(tuple, fitted.quantiles.T)) & set(frame.select("a", "b", "c").rows())


@pytest.mark.parametrize(
    ("scale", "positive", "expected"),
    [("log odds", 1, [1, 0.25]), ("log odds", 0, [-1, -0.25]), ("probability", 0, [-1, 0.75])],
)
def test_explain_expands_single_output_to_binary_classes(scale, positive, expected):
    def compute_contributions(rows):
        return Contributions(np.ones((len(rows), 1, 3)), np.array([0.25]), scale)

    frame = make_frame([0, 1])
    fitted = kd.fit(Exact(None, compute_contributions), frame, "y", positive=positive)

    assert fitted.quantiles is None
    assert list(fitted.explain(frame).select("c", f"base ({scale})").row(0)) == expected


def test_explain_base_name_avoids_column_names():
    names = ["base (value)", "^.*$", "base (value)_"]
    frame = make_frame(np.arange(40) / 7).rename(dict(zip("abc", names, strict=True)))

    assert kd.fit("baseline", frame, "y").explain(frame).columns == [*names, "base (value)__"]


def test_explain_rejects_invalid_input():
    frame = make_frame(np.arange(40) / 7)
    fitted = kd.fit("baseline", frame, "y")
    with pytest.raises(SettingError, match="regression"):
        fitted.explain(frame, label=1)
    with pytest.raises(DataError, match="background"):
        fitted.explain(frame, background=frame[:0])
    wrong_shape_model = Exact(None, lambda rows: Contributions(rows, np.zeros(1), "value"))
    with pytest.raises(PluginError, match=r"Exact\.contributions"):
        kd.fit(wrong_shape_model, frame, "y").explain(frame)


def test_sampled_explain_of_wide_table_sums_to_prediction():
    values = np.random.default_rng(0).standard_normal((60, 400))
    frame = pl.DataFrame(values).with_columns(y=values[:, 0])
    fitted = kd.fit("knn", frame, "y")
    sums = fitted.explain(frame[:2]).sum_horizontal()
    assert sums.to_numpy() == pytest.approx(fitted.predict(frame[:2]).to_numpy())
