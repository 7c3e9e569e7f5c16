from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import polars as pl
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.linear_model import LinearRegression

import kodachi as kd
from kodachi.errors import ModelFileError, SettingError
from kodachi.plugins import describe_component, dump, parse_spec, restore
from kodachi.testing import assert_conforms
from kodachi_ensemble import Ensemble
from kodachi_ensemble.out_of_fold import OutOfFold
from kodachi_ensemble.weights import fit_greedy_weights, fit_stack_weights
from support.study_models import FaultyModel, Ridge, drain_fit_log, make_table

METHODS = ["greedy", "mean", "stacking"]


def make_regression_predictions(n_rows=2000):
    """Two members with independent errors of variance 1 and 3, and one that is pure noise."""
    rng = np.random.default_rng(0)
    y = 5 * rng.standard_normal(n_rows)
    errors = rng.standard_normal((3, n_rows)) * np.sqrt([[1], [3], [25]])
    outputs = y * np.array([[1], [1], [0]]) + errors
    return OutOfFold(outputs[:, :, np.newaxis], y, rng.uniform(0.5, 1.5, n_rows))


def test_greedy_weights_approach_inverse_variance():
    weights = fit_greedy_weights(make_regression_predictions(), kd.Context())
    np.testing.assert_allclose(weights, [0.75, 0.25, 0], atol=0.05)


def test_regression_stack_matches_scikit_learn():
    predictions = make_regression_predictions()
    reference = LinearRegression(positive=True, fit_intercept=False)
    reference.fit(predictions.outputs[:, :, 0].T, predictions.y, predictions.sample_weight)
    stack = fit_stack_weights(predictions, np.zeros(1), kd.Context())
    np.testing.assert_allclose(stack.weights, reference.coef_, atol=1e-3)


def test_stack_gain_estimates_loss_without_member():
    predictions = make_regression_predictions()

    def fit_members(indices):
        members = predictions._replace(outputs=predictions.outputs[indices])
        stack = fit_stack_weights(members, np.zeros(1), kd.Context())
        residuals = stack.weights @ members.outputs[:, :, 0] - members.y
        return stack, np.sqrt(members.average_rows(residuals**2))

    stack, rmse = fit_members([0, 1])
    assert stack.gains[1] == pytest.approx(fit_members([0])[1] / rmse - 1, rel=0.25)


@pytest.mark.parametrize("role", ["exposure", "time"])
def test_stack_weight_sum_does_not_exceed_one(role):
    frame = make_table(classes=0).with_columns(pl.col("y") + 10, role=pl.int_range(200) / 1e3 + 1)
    model = Ensemble(models=["linear(l2=200)"], method="stacking")
    assert kd.fit(model, frame, "y").predictor.weights.sum() > 1.2
    assert kd.fit(model, frame, "y", **{role: "role"}).predictor.weights.sum() == 1


def test_classification_stack_matches_generic_optimizer():
    rng = np.random.default_rng(0)
    scores = 2 * rng.standard_normal((600, 3))
    y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    noisy_scores = scores * np.reshape([0.5, 0.3, -1], (3, 1, 1)) + rng.normal(0, 0.3, (3, 600, 3))
    outputs, prior = np.exp(log_softmax(noisy_scores, axis=2)), np.bincount(y) / 600
    offset = np.log(prior + 1e-5)

    def compute_loss(weights):
        combined = offset + np.tensordot(weights, np.log(outputs + 1e-5) - offset, 1)
        return weights @ weights / 2 - log_softmax(combined, axis=1)[np.arange(600), y].sum()

    expected = minimize(compute_loss, np.ones(3), bounds=[(0, None)] * 3).x
    weights = fit_stack_weights(OutOfFold(outputs, y, np.ones(600)), prior, kd.Context()).weights
    np.testing.assert_allclose(weights, expected, atol=1e-3)
    assert weights[2] == 0


@pytest.mark.parametrize("classes", [0, 3])
def test_mean_averages_members(classes):
    frame, models = make_table(classes=classes), [Ridge(), "tree(max_depth=2)"]
    expected = np.mean([kd.fit(model, frame, "y").outputs(frame) for model in models], axis=0)
    fitted = kd.fit(Ensemble(models=models, method="mean"), frame, "y")
    np.testing.assert_allclose(fitted.outputs(frame), expected)


@pytest.mark.parametrize("method", ["greedy", "stacking"])
def test_weights_ignore_member_that_memorizes(method):
    frame = make_table(400, classes=0)
    table = kd.fit(Ensemble(models=["tree", "linear"], method=method), frame, "y").predictor.table
    assert table.filter(model="linear")["weight"].item() > 0.8


def test_stack_predicts_prior_without_members(tmp_path):
    frame = make_table(shift=1.0)
    kd.fit(Ensemble(models=["tree"], method="stacking", weights=[0]), frame, "y").save(
        tmp_path / "model"
    )
    expected = kd.fit("baseline", frame, "y").outputs(frame)
    np.testing.assert_allclose(kd.load(tmp_path / "model").outputs(frame), expected, atol=1e-4)


@pytest.mark.parametrize("role", ["group", "time"])
def test_internal_folds_respect_groups_and_time(role):
    frame = make_table(120).with_columns(key=pl.int_range(pl.len()) // 6)
    drain_fit_log()
    kd.fit(Ensemble(models=[Ridge()]), frame, "y", **{role: "key"})
    *fold_fits, (_, refit) = drain_fit_log()
    assert (len(fold_fits), refit.n_rows) == (5, 120)
    for _, data in fold_fits:
        counts = np.bincount(data.groups if role == "group" else data.time)
        assert set(counts) <= ({0, 6} if role == "group" else {6})


def test_fit_is_identical_on_executor():
    frame, model = make_table(), Ensemble(models=[Ridge(), "tree(max_depth=3)"], method="stacking")
    with ThreadPoolExecutor(2) as executor:
        distributed = kd.fit(model, frame, "y", executor=executor)
    assert np.array_equal(distributed.outputs(frame), kd.fit(model, frame, "y").outputs(frame))


def test_fit_raises_error_of_member():
    with pytest.raises(ZeroDivisionError, match="injected"):
        kd.fit(Ensemble(models=[Ridge(), FaultyModel()]), make_table(), "y")


@pytest.mark.parametrize("method", METHODS)
def test_ensemble_conforms(method):
    assert_conforms(Ensemble(models=["tree(max_depth=3)", "knn"], method=method, cv=2))


def test_spec_round_trips():
    members = [kd.pipeline("impute", kd.model("tree", max_depth=2)), "logistic"]
    model = Ensemble(models=members, method="stacking", weights=[0.25, 1.5])
    assert parse_spec(kd.registry().models, describe_component(model)) == model


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"models": []}, "models must be a list"),
        ({"models": "tree"}, "models must be a list"),
        ({"models": ["tre"]}, "tree"),
        ({"models": ["linear", "logistic"]}, "mixes classifiers and regressors"),
        ({"method": "median"}, "method must be"),
        ({"weights": [1]}, "`weights` has length 1"),
        ({"weights": [1, -1]}, "weights must be"),
        ({"weights": [0, 0]}, "must not all be 0"),
    ],
)
def test_constructor_rejects_invalid_params(params, message):
    with pytest.raises(SettingError, match=message):
        Ensemble(**params)


@pytest.mark.parametrize(
    "data", [{"link": "log"}, {"link": "other"}, {"names": []}, {"names": [1]}], ids=str
)
def test_from_state_rejects_invalid_data(data):
    fitted = kd.fit(Ensemble(models=["linear"], method="mean"), make_table(classes=0), "y")
    state = dump(fitted.predictor)
    with pytest.raises(ModelFileError, match="damaged"):
        restore(attrs.evolve(state, data=state.data | data), fitted.schema, kd.Predictor)
