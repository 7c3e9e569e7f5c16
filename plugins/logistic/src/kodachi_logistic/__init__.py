"""Logistic, linear and generalized linear models, with regularization and standard errors."""

from collections.abc import Callable, Mapping

import kodachi as kd
from kodachi_logistic.glm import GLM, GLMFit
from kodachi_logistic.models import Linear, Logistic
from kodachi_logistic.predictors import LinearFit, LogisticFit

__all__ = ["GLM", "GLMFit", "Linear", "LinearFit", "Logistic", "LogisticFit"]


@kd.hookimpl
def kodachi_models() -> Mapping[str, Callable[..., kd.Model[kd.Predictor]]]:
    return {"logistic": Logistic, "linear": Linear, "glm": GLM}


@kd.hookimpl
def kodachi_savables() -> Mapping[str, type[kd.Savable]]:
    return {LogisticFit.kind: LogisticFit, LinearFit.kind: LinearFit, GLMFit.kind: GLMFit}
