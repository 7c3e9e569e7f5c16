"""scikit-learn both ways: kodachi's models as its estimators, and its estimators as models.

scikit-learn is an extra, so it is imported only when one of these is used.
"""

import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import kodachi as kd
from kodachi_sklearn.model import SklearnModel, SklearnPredictor, adapt_estimator, require_sklearn

if TYPE_CHECKING:
    from kodachi_sklearn.estimators import KodachiClassifier, KodachiRegressor

__all__ = ["KodachiClassifier", "KodachiRegressor", "SklearnModel", "SklearnPredictor"]


@kd.hookimpl
def kodachi_adapters() -> Mapping[str, Callable[[Any], kd.Model[kd.Predictor] | None]]:
    return {"sklearn": adapt_estimator}


if not TYPE_CHECKING:  # so that a type checker still rejects a misspelled name

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        require_sklearn()
        return getattr(importlib.import_module("kodachi_sklearn.estimators"), name)
