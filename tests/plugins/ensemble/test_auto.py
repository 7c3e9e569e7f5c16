import datetime as dt

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.data import Column, Target
from kodachi.errors import CancelledError
from kodachi.resampling import KFold, Repeated, Rows, TimeOrdered
from kodachi_ensemble import Auto
from kodachi_ensemble.blending import blend_candidates
from kodachi_ensemble.cross_validation import DatasetValidator
from kodachi_ensemble.portfolio import Candidate, Portfolio
from kodachi_ensemble.racing import race_candidates
from kodachi_sklearn import KodachiRegressor
from support.study_models import FaultyModel, Ridge, make_table

N_ROWS = 200


def build_dataset(y):
    return kd.Dataset(kd.Features([Column("x")], [np.zeros(len(y))]), Target("y"), y)


def blend_outputs(outputs, y, folds):
    """Blend the fixed predictions `outputs`, of shape (n_models, n_rows)."""
    by_name = {
        str(index): [values[fold.held_out, np.newaxis] for fold in folds]
        for index, values in enumerate(outputs)
    }
    candidates = dict.fromkeys(by_name, Candidate(Ridge()))
    return blend_candidates(candidates, by_name, build_dataset(y), folds, kd.Context())


def test_blend_score_matches_baseline_on_noise():
    rng = np.random.default_rng(0)
    y, outputs = rng.standard_normal(N_ROWS), 0.3 * rng.standard_normal((60, N_ROWS))
    folds = KFold(5).split(Rows(N_ROWS), 0)
    blend = blend_outputs(outputs, y, folds)
    truth = np.concatenate([y[fold.held_out] for fold in folds])
    cross_fitted = np.concatenate(blend.predict_out_of_fold())[:, 0]
    in_sample = blend.combine_outputs([outputs[int(name), :, np.newaxis] for name in blend.weights])
    assert np.mean((in_sample[:, 0] - y) ** 2) < 0.95 * y.var()
    assert np.mean((cross_fitted - truth) ** 2) > y.var()


@pytest.mark.parametrize("resampler", [KFold(4), Repeated(KFold(3), 2), TimeOrdered(4)], ids=repr)
def test_blend_predicts_fold_from_its_training_rows_only(resampler):
    rng = np.random.default_rng(0)
    y = rng.standard_normal(N_ROWS)
    outputs, folds = y + rng.standard_normal((3, N_ROWS)), resampler.split(Rows(N_ROWS), 0)
    expected = blend_outputs(outputs, y, folds).predict_out_of_fold()
    for index, fold in enumerate(folds):
        changed = np.where(np.isin(np.arange(N_ROWS), fold.train), y, -y)
        actual = blend_outputs(outputs, changed, folds).predict_out_of_fold()
        assert np.array_equal(actual[index], expected[index])


class FixedValidator(DatasetValidator):
    """Its models are arrays of predictions, and its metric may prefer one of them."""

    preferred = None

    def predict_folds(self, models, fold_indices):
        return {
            name: [values[self.folds[index].held_out, np.newaxis] for index in fold_indices]
            for name, values in models.items()
        }

    def compute_loss(self, fold_index, outputs):
        if self.preferred is None:
            return np.nan
        return np.abs(outputs[:, 0] - self.preferred[self.folds[fold_index].held_out]).sum()


@pytest.mark.parametrize(
    ("budget", "preferred", "expected"),
    [
        (4, None, ["leader", "diverse"]),
        (1, None, ["leader"]),
        (4, "noise", ["leader", "diverse", "noise"]),
    ],
)
def test_race_keeps_leaders_and_diverse_candidates(budget, preferred, expected):
    y, first, second, third = np.random.default_rng(0).standard_normal((4, 4000))
    outputs = {
        "leader": y + 0.3 * first,
        "redundant": y + 0.4 * first + 0.1 * third,
        "diverse": y + 0.45 * second,
        "noise": np.roll(third, 1),
    }
    data, context = build_dataset(y), kd.Context()
    validator = FixedValidator(data, KFold(4).split(Rows(4000), 0), context)
    validator.preferred = outputs.get(preferred)
    portfolio = Portfolio({name: Candidate(values, 1) for name, values in outputs.items()}, budget)
    assert list(race_candidates(portfolio, data, validator, context)) == expected


def test_auto_works_wherever_a_model_does(penguins, tmp_path):
    frame = penguins.drop_nulls("sex").sample(fraction=1, shuffle=True, seed=0)
    kd.fit("auto", frame[::2], "sex").save(tmp_path / "model")
    fitted, rows = kd.load(tmp_path / "model"), frame[1::2]
    assert (fitted.predict(rows) == rows["sex"]).mean() > 0.85
    assert fitted.predict_row(rows.row(0, named=True)) == fitted.predict(rows)[0]
    explained = fitted.explain(rows[:3])
    assert explained.columns[:-1] == frame.drop("sex").columns
    np.testing.assert_allclose(explained.sum_horizontal(), fitted.outputs(rows[:3])[:, 1])


@pytest.mark.parametrize("time", [None, "day"])
def test_auto_predicts_weekends_from_date(time):
    days = pl.date_range(dt.date(2024, 1, 1), dt.date(2024, 12, 29), eager=True)
    expected = 100 + 50 * (days.dt.weekday() > 5).to_numpy()
    frame = pl.DataFrame({"day": days, "y": np.random.default_rng(0).normal(expected, 3)})
    fitted = kd.fit(Auto(preset="fast"), frame[:-7], "y", time=time)
    np.testing.assert_allclose(fitted.predict(frame[-7:]), expected[-7:], atol=5)


def test_auto_reads_text():
    notes = [f"order {n} of the week arrived {'late' if n % 2 else 'on time'}" for n in range(100)]
    frame = pl.DataFrame({"note": notes, "y": [n % 2 == 1 for n in range(100)]})
    fitted = kd.fit(Auto(preset="fast"), frame, "y")
    assert fitted.predict_row({"note": "order 777 of the week arrived late"})
    assert not fitted.predict_row({"note": "order 777 of the week arrived on time"})


def test_auto_stops_when_cancelled():
    context = kd.Context()

    class CancellingModel(Ridge):
        def fit(self, data, context):
            context.cancel()
            return super().fit(data, context)

    with pytest.raises(CancelledError):
        Auto(models=[CancellingModel()]).fit(build_dataset(np.arange(20.0)), context)


def test_auto_works_in_scikit_learn_adapter():
    frame = make_table(classes=0)
    matrix, y = frame.drop("y").to_numpy(), frame["y"].to_numpy()
    assert KodachiRegressor(Auto(preset="fast")).fit(matrix, y).score(matrix, y) > 0.75


def test_auto_skips_failed_candidates():
    fitted = kd.fit(Auto(models=[FaultyModel(), Ridge(), "linear"]), make_table(), "y")
    assert fitted.predictor.names == ("Ridge",)


def test_auto_raises_if_every_candidate_fails():
    with pytest.raises(ZeroDivisionError, match="injected"):
        kd.fit(Auto(models=[FaultyModel()]), make_table(), "y")


def test_auto_fits_table_that_cannot_be_split():
    frame = make_table(classes=0).with_columns(group=pl.lit(1))
    fitted = kd.fit(Auto(models=[Ridge(), "tree"]), frame, "y", group="group")
    assert fitted.predictor.table.rows() == [("Ridge", 1.0)]
