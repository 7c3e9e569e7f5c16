import attrs
import numpy as np
import polars as pl
import pytest
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.isotonic import IsotonicRegression

import kodachi as kd
from kodachi.errors import DataError, ModelFileError, SettingError
from kodachi.model_selection import RecallAtLeast
from kodachi_calibration import CalibratedPredictor
from kodachi_calibration.calibrators import (
    PROBABILITY_OFFSET,
    IsotonicCalibrator,
    SigmoidCalibrator,
    TemperatureCalibrator,
)

METHODS = ["temperature", "sigmoid", "isotonic"]


class ScoreClassifier(ClassifierMixin, BaseEstimator):
    """Returns its input as the decision function."""

    def fit(self, scores, y):
        self.classes_ = np.unique(y)
        return self

    def decision_function(self, scores):
        return scores[:, 1] if scores.shape[1] == 2 else scores

    def predict(self, scores):
        return scores.argmax(axis=1)


def make_overconfident_outputs(n_classes, n_rows=2_000):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(n_rows, n_classes))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return softmax(2 * logits, axis=1), y, rng.uniform(0.5, 1.5, n_rows)


def predict_with_sklearn(method, scores, y, sample_weight):
    estimator = FrozenEstimator(ScoreClassifier().fit(scores, y))
    calibrated = CalibratedClassifierCV(estimator, method=method)
    return calibrated.fit(scores, y, sample_weight=sample_weight).predict_proba(scores)


def make_frame(n_rows, seed=0, n_classes=2):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, 3))
    y = (1.5 * x[:, :n_classes] + rng.gumbel(size=(n_rows, n_classes))).argmax(axis=1)
    return pl.DataFrame(x, list("abc")).with_columns(y=y)


def compute_log_loss(fitted, frame):
    return kd.score("log_loss", frame["y"], fitted.predict_proba(frame))


@pytest.mark.filterwarnings("ignore:Since FrozenEstimator")
@pytest.mark.parametrize("n_classes", [2, 4])
def test_sigmoid_matches_sklearn(n_classes):
    probabilities, y, weights = make_overconfident_outputs(n_classes)
    log_odds = np.log(
        (probabilities + PROBABILITY_OFFSET) / (1 - probabilities + PROBABILITY_OFFSET)
    )
    np.testing.assert_allclose(
        SigmoidCalibrator.fit(probabilities, y, weights).transform(probabilities),
        predict_with_sklearn("sigmoid", log_odds, y, weights),
        atol=1e-5,
    )


@pytest.mark.filterwarnings("ignore:Since FrozenEstimator")
def test_temperature_matches_sklearn():
    probabilities, y, weights = make_overconfident_outputs(4)
    logits = np.log(probabilities + PROBABILITY_OFFSET)
    np.testing.assert_allclose(
        TemperatureCalibrator.fit(probabilities, y, weights).transform(probabilities),
        predict_with_sklearn("temperature", logits, y, weights),
        atol=1e-3,  # the label smoothing
    )


@pytest.mark.parametrize("decimals", [1, 15])
def test_isotonic_knots_are_centers_of_sklearn_steps(decimals):
    probabilities, y, weights = make_overconfident_outputs(2)
    probabilities = probabilities.round(decimals)
    scores = probabilities[:, 1]
    steps = IsotonicRegression().fit(scores, y, weights).predict(scores).round(12)
    levels, codes = np.unique(steps, return_inverse=True)
    low, high = 1 / (weights[y == 0].sum() + 2), 1 - 1 / (weights[y == 1].sum() + 2)
    ((knots, values),) = IsotonicCalibrator.fit(probabilities, y, weights).tables
    np.testing.assert_allclose(values, low + (high - low) * levels, atol=1e-10)
    np.testing.assert_allclose(
        knots, np.bincount(codes, weights * scores) / np.bincount(codes, weights)
    )


def test_sigmoid_does_not_reverse_ranking():
    scores = expit(np.linspace(-3, 3, 100))
    probabilities = np.column_stack([1 - scores, scores])
    calibrator = SigmoidCalibrator.fit(probabilities, (scores < 0.5).astype(int), np.ones(100))
    assert calibrator.slopes.tolist() == [0]


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("method", ["auto", *METHODS])
def test_calibrated_improves_overconfident_tree(method, n_classes, tmp_path):
    train, test = make_frame(1_500, 0, n_classes), make_frame(3_000, 1, n_classes)
    tree = kd.model("tree", min_samples_leaf=8)
    fitted = kd.fit(kd.model("calibrated", model=tree, method=method), train, "y")
    assert compute_log_loss(fitted, test) < 0.7 * compute_log_loss(kd.fit(tree, train, "y"), test)
    fitted.save(tmp_path / "model.kodachi")
    loaded = kd.load(tmp_path / "model.kodachi")
    np.testing.assert_array_equal(loaded.outputs(test), fitted.outputs(test))
    for index, outputs in enumerate(fitted.outputs(test[:20]).tolist()):
        assert list(loaded.predict_proba_row(test.row(index, named=True)).values()) == outputs


@pytest.mark.parametrize("seed", range(4))
def test_auto_does_not_harm_calibrated_model(seed):
    train, test = make_frame(400, seed), make_frame(5_000, 99)
    plain, calibrated = (
        compute_log_loss(kd.fit(model, train, "y"), test)
        for model in ("logistic", "calibrated(model='logistic')")
    )
    assert calibrated < 1.01 * plain


def test_auto_removes_zero_probability_after_one_error():
    frame = pl.DataFrame({"x": [0] * 100 + [1] * 100, "y": [1] + [0] * 99 + [1] * 100})
    assert kd.fit("calibrated(model='tree')", frame, "y").outputs(frame).min() > 0


def test_calibration_folds_keep_groups_intact():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"x": rng.random(200), "y": rng.integers(0, 2, 200), "id": range(200)})
    model = kd.model("calibrated", model="tree")
    fitted = kd.fit(model, pl.concat([frame] * 5), "y", group="id")
    assert np.abs(fitted.outputs(frame) - 0.5).max() < 0.15


def test_explain_sums_to_calibrated_probability():
    frame = make_frame(500)
    fitted = kd.fit("calibrated(model='tree', method='sigmoid')", frame, "y")
    np.testing.assert_allclose(
        fitted.explain(frame[:5]).sum_horizontal(), fitted.outputs(frame[:5])[:, 1]
    )


@pytest.mark.parametrize("method", METHODS)
def test_calibrated_combines_with_threshold(method):
    model = kd.model("calibrated", model="logistic", method=method)
    study = kd.Study(make_frame(3_000), "y", cv=3)
    fitted, test = study.finalize(model, threshold=RecallAtLeast(0.9)).fitted, make_frame(5_000, 1)
    assert 0.89 < kd.score("recall", test["y"], fitted.predict(test)) < 0.95


def test_calibrated_rejects_regressor():
    with pytest.raises(SettingError, match="`model` must support classification"):
        kd.model("calibrated", model="linear")


def test_explicit_method_requires_split():
    frame = make_frame(50).with_columns(id=1)
    assert kd.fit("calibrated(model='tree')", frame, "y", group="id").predictor.method == "identity"
    with pytest.raises(DataError, match="needs held-out rows"):
        kd.fit("calibrated(model='tree', method='sigmoid')", frame, "y", group="id")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [np.nan, -1e9])
def test_from_state_rejects_invalid_parameters(method, value):
    fitted = kd.fit(kd.model("calibrated", model="tree", method=method), make_frame(100), "y")
    state = fitted.predictor.to_state()
    for name, array in state.arrays.items():
        corrupt = attrs.evolve(state, arrays={**state.arrays, name: np.full_like(array, value)})
        with pytest.raises(ModelFileError, match=name):
            CalibratedPredictor.from_state(corrupt, fitted.schema)
