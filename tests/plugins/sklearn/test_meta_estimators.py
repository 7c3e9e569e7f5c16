"""Meta-estimators, weights and raw frames, compared with scikit-learn used directly."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from sklearn import clone, config_context
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import kodachi as kd
from kodachi_sklearn import KodachiClassifier, SklearnModel

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 1))
Y = 1 + (X[:, 0] + RNG.normal(size=80) > 0)
WEIGHTS = np.where(Y == 1, 5.0, 1.0) / np.where(Y == 1, 5.0, 1.0).mean()
FRAME = pl.DataFrame({"x": X[:, 0], "y": Y, "w": WEIGHTS})
MEMBERS = [("linear", LogisticRegression()), ("bayes", GaussianNB())]


def assert_same_probabilities(fitted, reference):
    np.testing.assert_allclose(fitted.outputs(FRAME), reference.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(class_weight={1: 10}),
        make_pipeline(LogisticRegression(class_weight={2: 3, 1: 1})),
        GridSearchCV(LogisticRegression(), {"class_weight": [{1: 10}, {1: 20}]}, cv=2),
        StackingClassifier(MEMBERS, cv=2),
    ],
)
def test_wrapped_estimator_matches_direct_fit(estimator):
    assert_same_probabilities(kd.fit(estimator, FRAME, "y", ignore="w"), clone(estimator).fit(X, Y))


@pytest.mark.parametrize("has_routing", [False, True])
@pytest.mark.parametrize(
    "estimator",
    [
        GridSearchCV(LogisticRegression(), {"C": [0.1, 1]}, cv=2),
        VotingClassifier(MEMBERS, voting="soft"),
        StackingClassifier(MEMBERS, cv=2),
    ],
)
def test_meta_estimator_receives_sample_weights(estimator, has_routing):
    reference = clone(estimator).fit(X, Y, sample_weight=WEIGHTS)
    with config_context(enable_metadata_routing=has_routing):
        assert_same_probabilities(kd.fit(estimator, FRAME, "y", weight="w"), reference)


def test_routed_weights_follow_requests():
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(LogisticRegression().set_fit_request(sample_weight=True))
        reference = clone(pipeline).fit(X, Y, sample_weight=WEIGHTS)
        assert_same_probabilities(kd.fit(pipeline, FRAME, "y", weight="w"), reference)


def test_kodachi_classifier_receives_weights_inside_stacking():
    stack = StackingClassifier([("baseline", KodachiClassifier("baseline"))], cv=2)
    member = stack.fit(X, Y, sample_weight=WEIGHTS).estimators_[0]
    assert member.predict_proba(X)[0, 0] == pytest.approx(np.average(Y == 1, weights=WEIGHTS))


def test_classifier_without_probabilities_keeps_its_ranking():
    reference = RidgeClassifier().fit(X, Y)
    with pytest.warns(kd.KodachiWarning, match="uncalibrated"):
        fitted = kd.fit(RidgeClassifier(), FRAME, "y", ignore="w")
    assert fitted.predict(FRAME).to_list() == reference.predict(X).tolist()
    expected = roc_auc_score(Y, reference.decision_function(X))
    assert kd.score("roc_auc", Y, fitted.predict_proba(FRAME)) == pytest.approx(expected)


def test_frame_input_has_raw_text_and_timestamps():
    frame = pl.DataFrame(
        {
            "note": [f"note number {index}" for index in range(30)],
            "when": [dt.datetime(2024, 1, 1 + index, 10) for index in range(30)],
        }
    ).with_columns(pl.col("when").dt.replace_time_zone("Asia/Tokyo"))
    received = []
    spy = FunctionTransformer(lambda table: received.append(table) or np.zeros((len(table), 1)))
    model = SklearnModel(make_pipeline(spy, DummyRegressor()), inputs="frame")
    kd.fit(model, frame[:25].with_columns(y=np.linspace(0, 1, 25)), "y").predict(frame[25:])
    assert pl.concat(received).equals(frame)
