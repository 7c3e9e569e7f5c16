"""The built-in split criteria: gini, entropy, mse and poisson."""

from collections.abc import Callable, Mapping

import kodachi as kd
from kodachi_impurity.measures import entropy, gini, mse
from kodachi_impurity.poisson import Poisson

__all__ = ["Poisson", "entropy", "gini", "mse"]


@kd.hookimpl
def kodachi_impurities() -> Mapping[str, Callable[..., kd.Impurity]]:
    return {"gini": gini, "entropy": entropy, "mse": mse, "poisson": Poisson}
