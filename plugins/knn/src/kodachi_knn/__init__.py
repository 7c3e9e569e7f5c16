"""Exact k-nearest neighbors, for classification and regression."""

from collections.abc import Callable, Mapping

from kodachi import Model, Predictor, Savable, hookimpl
from kodachi_knn.model import KNeighbors
from kodachi_knn.predictor import KNeighborsPredictor, neighbours

__all__ = ["KNeighbors", "KNeighborsPredictor", "neighbours"]


@hookimpl
def kodachi_models() -> Mapping[str, Callable[..., Model[Predictor]]]:
    return {"knn": KNeighbors}


@hookimpl
def kodachi_savables() -> Mapping[str, type[Savable]]:
    return {KNeighborsPredictor.kind: KNeighborsPredictor}
