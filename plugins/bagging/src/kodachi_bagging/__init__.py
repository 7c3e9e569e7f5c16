"""Bagging of any model, random forests and extremely randomized trees."""

from collections.abc import Callable, Mapping

import kodachi as kd
from kodachi_bagging.bagging import Bagging
from kodachi_bagging.forests import ExtraTrees, RandomForest
from kodachi_bagging.out_of_bag import OutOfBag
from kodachi_bagging.predictors import BaggedPredictor, ForestPredictor

__all__ = [
    "BaggedPredictor",
    "Bagging",
    "ExtraTrees",
    "ForestPredictor",
    "OutOfBag",
    "RandomForest",
]


@kd.hookimpl
def kodachi_models() -> Mapping[str, Callable[..., kd.Model[kd.Predictor]]]:
    return {"bagging": Bagging, "forest": RandomForest, "extra_trees": ExtraTrees}


@kd.hookimpl
def kodachi_savables() -> Mapping[str, type[kd.Savable]]:
    return {BaggedPredictor.kind: BaggedPredictor, ForestPredictor.kind: ForestPredictor}
