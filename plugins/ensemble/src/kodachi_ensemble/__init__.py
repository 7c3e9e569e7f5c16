"""Ensembles of any registered models, and automatic model selection."""

from collections.abc import Callable, Mapping

import kodachi as kd
from kodachi_ensemble.auto import Auto
from kodachi_ensemble.ensemble import Ensemble
from kodachi_ensemble.predictor import EnsemblePredictor

__all__ = ["Auto", "Ensemble", "EnsemblePredictor"]


@kd.hookimpl
def kodachi_models() -> Mapping[str, Callable[..., kd.Model[kd.Predictor]]]:
    return {"ensemble": Ensemble, "auto": Auto}


@kd.hookimpl
def kodachi_savables() -> Mapping[str, type[kd.Savable]]:
    return {EnsemblePredictor.kind: EnsemblePredictor}
