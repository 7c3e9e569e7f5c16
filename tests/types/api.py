"""For mypy alone. It reports an `ignore` that is not needed, so each one asserts an error."""

from collections.abc import Callable, Mapping
from typing import Any, assert_type

import polars as pl

import kodachi as kd
import kodachi_sklearn
from kodachi.arrays import Floats
from kodachi.protocols import NO_SPLIT, Node, Search, Split
from kodachi_bagging import RandomForest
from kodachi_cart import DecisionTree, Histogram, TreePredictor

frame = pl.DataFrame()

# The type of the predictor follows from that of the model.
fitted = kd.fit(DecisionTree(max_depth=3), frame, target="y")
assert_type(fitted, kd.Fitted[TreePredictor])
assert_type(fitted.predictor.n_leaves, int)
assert_type(fitted.with_threshold(0.3).predictor, TreePredictor)
assert_type(fitted.predict(frame), pl.Series)
assert_type(fitted.predict_proba(frame), pl.DataFrame)
assert_type(kd.grid(RandomForest(), max_depth=[2, 4]), list[RandomForest])
assert_type(kd.load("model.kodachi"), kd.Fitted[Any])
_ = fitted.predictor.coefficients  # type: ignore[attr-defined]

# Invalid arguments.
RandomForest(n_estimators="many")  # type: ignore[arg-type]
RandomForest(n_trees=10)  # type: ignore[call-arg]
DecisionTree(impurity=Histogram())  # type: ignore[arg-type]
DecisionTree().max_depth = 3  # type: ignore[misc]
DecisionTree().predict(frame)  # type: ignore[attr-defined]
kd.fit(DecisionTree(), frame, target="y", task="ranking")  # type: ignore[arg-type]
kd.fit(DecisionTree(), [[1.0]], target="y")  # type: ignore[arg-type]
kd.metric("values", better="up")  # type: ignore[arg-type]
_ = kd.no_such_name  # type: ignore[attr-defined]
_ = kodachi_sklearn.Classifier  # type: ignore[attr-defined]


# Third-party components need no base class.
class CustomPredictor:
    def predict(self, features: kd.Features, context: kd.Context) -> Floats:
        raise NotImplementedError


class CustomModel:
    tasks: tuple[kd.Task, ...] = ("regression",)

    def fit(self, data: kd.Dataset, context: kd.Context) -> CustomPredictor:
        return CustomPredictor()


@kd.impurity("classification")
def error_rate(probabilities: Floats) -> float:
    return 1.0 - float(probabilities.max())


assert_type(kd.fit(CustomModel(), frame, target="y").predictor, CustomPredictor)
DecisionTree(impurity=error_rate, splitter=Histogram())


# Invalid plugins.
class TakesNoContext:
    tasks: tuple[kd.Task, ...] = ("regression",)

    def fit(self, data: kd.Dataset) -> CustomPredictor:
        return CustomPredictor()


class ReturnsNoPredictor:
    tasks: tuple[kd.Task, ...] = ("regression",)

    def fit(self, data: kd.Dataset, context: kd.Context) -> None: ...


class HasNoDirection:
    def score(self, outcomes: object) -> float:
        return 0.0


@kd.hookimpl
def kodachi_models() -> Mapping[str, Callable[..., kd.Model[kd.Predictor]]]:
    return {
        "right": CustomModel,
        "no_context": TakesNoContext,  # type: ignore[dict-item]
        "no_predictor": ReturnsNoPredictor,  # type: ignore[dict-item]
    }


@kd.hookimpl
def kodachi_metrics() -> Mapping[str, Callable[..., kd.Metric]]:
    return {"no_direction": HasNoDirection}  # type: ignore[dict-item]


@kd.impurity("classification")  # type: ignore[arg-type]
def return_text(probabilities: Floats) -> str:
    return "pure"


def takes_no_columns(state: object, node: Node) -> Split:
    return NO_SPLIT


Search(takes_no_columns)  # type: ignore[arg-type]
