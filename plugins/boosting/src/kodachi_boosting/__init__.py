"""Gradient boosting, and the losses that it minimizes."""

from collections.abc import Callable, Mapping

from kodachi import hookimpl
from kodachi.protocols import Loss, Model, Predictor, Savable
from kodachi_boosting import losses
from kodachi_boosting.losses import Gamma, Huber, Poisson, Quantile, Softmax, Squared, Tweedie
from kodachi_boosting.model import GradientBoosting
from kodachi_boosting.predictors import BoostedMembers, BoostedTrees

__all__ = [
    "BoostedMembers",
    "BoostedTrees",
    "Gamma",
    "GradientBoosting",
    "Huber",
    "Poisson",
    "Quantile",
    "Softmax",
    "Squared",
    "Tweedie",
]


@hookimpl
def kodachi_models() -> Mapping[str, Callable[..., Model[Predictor]]]:
    return {"boosting": GradientBoosting}


@hookimpl
def kodachi_losses() -> Mapping[str, Callable[..., Loss]]:
    return {
        "squared": Squared,
        "absolute": losses.absolute,
        "huber": Huber,
        "quantile": Quantile,
        "poisson": Poisson,
        "gamma": Gamma,
        "tweedie": Tweedie,
        "log_loss": losses.log_loss,
        "softmax": Softmax,
    }


@hookimpl
def kodachi_savables() -> Mapping[str, type[Savable]]:
    return {BoostedTrees.kind: BoostedTrees, BoostedMembers.kind: BoostedMembers}
