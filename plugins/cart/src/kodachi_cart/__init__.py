"""CART decision trees and their splitters."""

from collections.abc import Callable, Mapping

import kodachi as kd
from kodachi_cart.feature_sampling import Sampled
from kodachi_cart.splitters import Exhaustive, Histogram, Random
from kodachi_cart.tree import DecisionTree, TreePredictor

__all__ = ["DecisionTree", "Exhaustive", "Histogram", "Random", "Sampled", "TreePredictor"]


@kd.hookimpl
def kodachi_models() -> Mapping[str, Callable[..., kd.Model[kd.Predictor]]]:
    return {"tree": DecisionTree}


@kd.hookimpl
def kodachi_splitters() -> Mapping[str, Callable[..., kd.Splitter]]:
    return {"exhaustive": Exhaustive, "histogram": Histogram, "random": Random, "sampled": Sampled}


@kd.hookimpl
def kodachi_savables() -> Mapping[str, type[kd.Savable]]:
    return {TreePredictor.kind: TreePredictor}
