"""A splitter, an impurity, a model and a metric from outside kodachi."""

from collections.abc import Callable, Mapping

import kodachi as kd
from kodachi_example.bayes import NaiveBayes, NaiveBayesPredictor
from kodachi_example.even import Even
from kodachi_example.metric import precision_times_recall
from kodachi_example.uplift import Uplift

# A decorated function, such as the metric, is registered without a hook.
__all__ = ["Even", "NaiveBayes", "NaiveBayesPredictor", "Uplift", "precision_times_recall"]


@kd.hookimpl
def kodachi_splitters() -> Mapping[str, Callable[..., kd.Splitter]]:
    return {"even": Even}


@kd.hookimpl
def kodachi_impurities() -> Mapping[str, Callable[..., kd.Impurity]]:
    return {"uplift": Uplift}


@kd.hookimpl
def kodachi_models() -> Mapping[str, Callable[..., kd.Model[kd.Predictor]]]:
    return {"naive_bayes": NaiveBayes}


@kd.hookimpl
def kodachi_savables() -> Mapping[str, type[kd.Savable]]:
    return {NaiveBayesPredictor.kind: NaiveBayesPredictor}
