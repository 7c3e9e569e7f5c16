"""A multilayer perceptron with learned column embeddings, on NumPy and BLAS."""

from collections.abc import Callable, Mapping

import kodachi as kd
from kodachi_mlp.model import MLP
from kodachi_mlp.predictor import MLPPredictor

__all__ = ["MLP", "MLPPredictor"]


@kd.hookimpl
def kodachi_models() -> Mapping[str, Callable[..., kd.Model[kd.Predictor]]]:
    return {"mlp": MLP}


@kd.hookimpl
def kodachi_savables() -> Mapping[str, type[kd.Savable]]:
    return {MLPPredictor.kind: MLPPredictor}
