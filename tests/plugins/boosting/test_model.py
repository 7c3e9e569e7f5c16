"""Parameters, losses, early stopping, base models and predictors."""

import math
import pickle

import attrs
import numpy as np
import polars as pl
import pytest
from scipy.special import huber, log_softmax
from sklearn import metrics
from sklearn.datasets import make_friedman1
from sklearn.ensemble import GradientBoostingRegressor

import kodachi as kd
from kodachi.data import Column, Dataset, Features, Target
from kodachi.errors import DataError, ModelFileError, SettingError
from kodachi.plugins import dump, restore
from kodachi.protocols import Explainable, Predictor, evaluate_loss
from kodachi_boosting import GradientBoosting, Huber, Quantile


@pytest.fixture(scope="module")
def friedman():
    x, y = make_friedman1(400, 6, noise=1, random_state=0)
    return pl.DataFrame(x.astype(np.float32)).with_columns(y=y)


@pytest.fixture(scope="module")
def shops():
    """Three classes that depend on a number and on 400 categories."""
    rng = np.random.default_rng(0)
    shop, x = rng.integers(0, 400, 3000), rng.normal(size=3000)
    frame = pl.DataFrame({"shop": shop.astype(str), "x": x, "y": (shop + (x > 0)) % 3})
    return frame.with_columns(shop=pl.when(pl.col("x") < 2).then("shop"))


def evaluate_named_loss(name, y, scores):
    loss = kd.registry().losses.resolve(name)
    return evaluate_loss(loss, loss.parameters_for(y, np.ones(len(y))), y, scores)


REFERENCES = {
    "squared": lambda y, s: metrics.mean_squared_error(y, s[0]) / 2,
    "absolute": lambda y, s: metrics.mean_absolute_error(y, s[0]),
    Quantile(quantile=0.8): lambda y, s: metrics.mean_pinball_loss(y, s[0], alpha=0.8),
    Huber(delta=0.7): lambda y, s: huber(0.7, y - s[0]).mean(),
    "poisson": lambda y, s: metrics.mean_poisson_deviance(y, np.exp(s[0])) / 2,
    "gamma": lambda y, s: metrics.mean_gamma_deviance(y, np.exp(s[0])) / 2,
    "tweedie": lambda y, s: metrics.mean_tweedie_deviance(y, np.exp(s[0]), power=1.5) / 2,
    "log_loss": lambda y, s: metrics.log_loss(y, 1 / (1 + np.exp(-s[0]))),
    "softmax": lambda y, s: -log_softmax(s, axis=0)[y.astype(int), np.arange(len(y))].mean(),
}


@pytest.mark.parametrize("loss", REFERENCES, ids=str)
def test_loss_matches_reference_and_finite_differences(loss):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2 if loss == "log_loss" else 3, 101).astype(float) + (loss == "gamma")
    scores = 3 * rng.normal(size=(3 if loss == "softmax" else 1, 101))
    actual = evaluate_named_loss(loss, y, scores)
    assert actual.value.mean() == pytest.approx(REFERENCES[loss](y, scores), rel=1e-9)
    for output, perturbation in enumerate(np.eye(len(scores))[:, :, np.newaxis] * 1e-5):
        above, below = (
            evaluate_named_loss(loss, y, scores + perturbation),
            evaluate_named_loss(loss, y, scores - perturbation),
        )
        gradient = (above.value - below.value) / 2e-5
        np.testing.assert_allclose(actual.gradient[output], gradient, rtol=1e-5, atol=1e-6)
        if loss in ("squared", "poisson", "gamma", "tweedie", "log_loss", "softmax"):
            hessian = (above.gradient - below.gradient)[output] / 2e-5
            np.testing.assert_allclose(actual.hessian[output], hessian, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("base", [None, "linear"])
def test_quantile_loss_has_nominal_coverage(base):
    rng = np.random.default_rng(0)
    x = rng.random(4000)
    frame = pl.DataFrame({"x": x, "y": 3 * x + rng.normal(size=4000)})
    model = GradientBoosting(loss=Quantile(quantile=0.9), base=base, learning_rate=0.3)
    actual = kd.fit(model, frame[:2000], "y").predict(frame[2000:])
    assert (frame[2000:]["y"] < actual).mean() == pytest.approx(0.9, abs=0.03)
    assert np.corrcoef(actual, x[2000:])[0, 1] > 0.9


def test_custom_loss_predicts_probabilities_and_saves_without_code(penguins, tmp_path):
    @kd.loss("classification")
    def weighted_log_loss(y, score, cost=1.0):
        p, weight = 1 / (1 + math.exp(-score)), cost if y else 1.0
        return -weight * math.log(p if y else 1 - p), weight * (p - y), weight * p * (1 - p)

    frame = penguins.drop_nulls("sex")

    def fit_with_loss(loss):
        return kd.fit(GradientBoosting(loss=loss, n_estimators=10), frame, "sex")

    np.testing.assert_allclose(
        fit_with_loss(weighted_log_loss).outputs(frame),
        fit_with_loss(None).outputs(frame),
        atol=1e-6,
    )
    fitted = fit_with_loss(weighted_log_loss(cost=4.0))
    odds = 4 * (frame["sex"] == "male").sum() / (frame["sex"] == "female").sum()
    assert fitted.predictor.init_score[0] == pytest.approx(math.log(odds), abs=1e-4)
    fitted.save(tmp_path / "model.kodachi")
    assert (
        kd.load(tmp_path / "model.kodachi").predict_proba(frame).equals(fitted.predict_proba(frame))
    )


def test_custom_softmax_matches_builtin(penguins):
    @kd.loss("classification", link="softmax")
    def cross_entropy(label, scores, gradient, hessian):
        total = 0.0
        for score in scores:
            total += math.exp(score)
        for index in range(len(scores)):
            probability = math.exp(scores[index]) / total
            gradient[index], hessian[index] = (
                probability - (index == label),
                probability * (1 - probability),
            )
        return math.log(total) - scores[label]

    builtin, custom = (
        kd.fit(GradientBoosting(loss=loss, n_estimators=5), penguins, "species").outputs(penguins)
        for loss in (None, cross_entropy)
    )
    np.testing.assert_allclose(builtin, custom, atol=1e-6)


@pytest.mark.parametrize(("init", "reference_init"), [("constant", None), ("zero", "zero")])
def test_tree_base_matches_scikit_learn(friedman, init, reference_init):
    base = kd.model("tree", max_depth=3, min_samples_leaf=10)
    fitted = kd.fit(GradientBoosting(base=base, n_estimators=30, init=init), friedman, "y")
    x = friedman.drop("y").to_numpy()
    reference = GradientBoostingRegressor(n_estimators=30, min_samples_leaf=10, init=reference_init)
    expected = reference.fit(x, friedman["y"]).predict(x)
    np.testing.assert_allclose(fitted.predict(friedman), expected, rtol=1e-9)


def test_generic_booster_classifies_stops_early_and_explains(penguins):
    model = GradientBoosting(base=kd.model("tree", max_depth=2), learning_rate=0.6, subsample=0.7)
    fitted = kd.fit(model, penguins, "species")
    assert (fitted.predict(penguins) == penguins["species"]).mean() > 0.98
    assert len(fitted.predictor.members) == 3 * fitted.predictor.n_rounds
    assert isinstance(fitted.predictor, Explainable)
    other = kd.fit(GradientBoosting(base="knn", n_estimators=1), penguins, "species")
    assert not isinstance(other.predictor, Explainable)


@pytest.mark.parametrize("base", [None, "tree"])
def test_predict_matches_rows_restored_copies_and_contributions(shops, base):
    fitted = kd.fit(GradientBoosting(n_estimators=15, base=base), shops, "y")
    sample = pl.concat([shops[:20], shops.filter(pl.col("shop").is_null())[:2]])
    expected, features = fitted.outputs(sample), fitted.encode(sample)
    assert (expected.argmax(axis=1) == sample["y"].to_numpy()).mean() > 0.6
    rows = [list(fitted.predict_proba_row(row).values()) for row in sample.iter_rows(named=True)]
    np.testing.assert_array_equal(rows, expected)
    restored = restore(dump(fitted.predictor), fitted.schema, Predictor)
    for copy in (restored, pickle.loads(pickle.dumps(fitted.predictor))):
        np.testing.assert_array_equal(copy.predict(features, kd.Context()), expected)
        assert copy.curve.equals(fitted.predictor.curve)
    contributions = fitted.predictor.contributions(features, kd.Context())
    assert contributions.values.shape == (22, 3, 2)
    sums = contributions.values.sum(axis=2) + contributions.base
    np.testing.assert_allclose(np.exp(log_softmax(sums, axis=1)), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("start", lambda array: array[:2]),
        ("start", lambda array: array * np.nan),
        ("statistic_sources", lambda array: array + 1),
        ("statistic_means", lambda array: array[1:]),
        ("column", lambda array: array * 9),
        ("losses", np.ravel),
    ],
)
def test_restore_rejects_corrupt_state(shops, name, corrupt):
    fitted = kd.fit(GradientBoosting(n_estimators=2), shops, "y")
    state = dump(fitted.predictor)
    state = attrs.evolve(state, arrays={**state.arrays, name: corrupt(state.arrays[name])})
    with pytest.raises(ModelFileError, match="damaged"):
        restore(state, fitted.schema, Predictor)


def test_early_stopping_runs_past_best_round(friedman):
    predictor = kd.fit("boosting", friedman, "y").predictor
    held_out = predictor.curve["held_out"].drop_nulls()
    assert held_out.min() < 0.15 * held_out[0]
    assert held_out.arg_min() <= predictor.n_rounds <= 1.5 * held_out.arg_min()
    assert predictor.trees.n_trees == predictor.n_rounds


@pytest.mark.parametrize("role", ["group", "time"])
def test_early_stopping_respects_groups_and_time(role):
    """A visit's rows are duplicates, so memorizing helps only if a split separates them."""
    rng = np.random.default_rng(0)
    visits = pl.DataFrame({"visit": range(300), "x": rng.random(300), "y": rng.normal(size=300)})
    frame = pl.concat([visits] * 8)
    model = GradientBoosting(learning_rate=0.5, max_leaf_nodes=60)
    grouped_loss = kd.fit(model, frame, "y", **{role: "visit"}).predictor.curve["held_out"]
    leaked_loss = kd.fit(model, frame, "y", ignore=["visit"]).predictor.curve["held_out"]
    assert grouped_loss.min() > 0.9 * grouped_loss[0]
    assert leaked_loss.min() < 0.6 * leaked_loss[0]


def test_fit_handles_zero_counts_and_absent_classes():
    x = np.arange(200.0)
    target = Target("y", "classification", ("a", "b", "c"), pl.String())
    y = np.where(x % 2, 2, x >= 100).astype(np.int32)
    data = Dataset(Features([Column("x")], [x]), target, y, counts=(y != 2).astype(np.int32))
    actual = GradientBoosting().fit(data, kd.Context()).predict(data.features, kd.Context())
    np.testing.assert_array_equal(actual.argmax(axis=1)[::2], y[::2])
    assert actual[:, 2].max() < 1e-3


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"loss": "sqared"}, "Did you mean 'squared'"),
        ({"n_estimators": 0}, "n_estimators"),
        ({"max_features": 1.5}, "max_features"),
        ({"monotonic_cst": {"x": 2}}, "monotonic_cst"),
        ({"base": "tree", "max_depth": 3}, "set it on the base"),
        ({"base": "logistic"}, "does not support regression"),
    ],
)
def test_constructor_rejects_invalid_params(params, message):
    with pytest.raises(SettingError, match=message):
        GradientBoosting(**params)


@pytest.mark.parametrize(
    ("params", "target", "message"),
    [
        ({"loss": "log_loss"}, "y", "two classes"),
        ({"loss": "huber"}, "y", "does not .* classification"),
        ({"monotonic_cst": {"x": 1}}, "y", "one score"),
        ({"monotonic_cst": {"shop": 1}}, "x", "no order"),
        ({"monotonic_cst": {"shp": 1}}, "x", "Did you mean 'shop'"),
        ({"loss": "poisson"}, "x", "non-negative target"),
        ({"learning_rate": 1e100, "n_estimators": 9}, "x", "not finite"),
    ],
)
def test_fit_rejects_params_incompatible_with_data(shops, params, target, message):
    task = "classification" if target == "y" else "regression"
    with pytest.raises((SettingError, DataError), match=message):
        kd.fit(GradientBoosting(**params), shops, target, task=task)


@pytest.mark.parametrize(("max_features", "count"), [(0.5, 3), (0.6, 3), ("sqrt", 2), ("log2", 2)])
@pytest.mark.parametrize(("name", "params"), [("boosting", {"n_estimators": 3}), ("tree", {})])
def test_max_features_has_one_meaning(friedman, name, params, max_features, count):
    models = (kd.model(name, max_features=value, **params) for value in (max_features, count))
    actual, expected = (kd.fit(model, friedman, "y").predictor.trees.column for model in models)
    np.testing.assert_array_equal(actual, expected)
