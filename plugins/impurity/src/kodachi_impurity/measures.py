"""The impurities that are defined with the `@impurity` decorator."""

import math

import kodachi as kd
from kodachi.arrays import Floats
from kodachi.trees import declare_gini


@kd.impurity("classification")
@declare_gini
def gini(fractions: Floats) -> float:
    """Return the Gini impurity, 1 − Σ p².

    Args:
        fractions: The weighted fraction of each class in the node.

    Examples:
        >>> model = kd.model("tree", impurity="gini")
    """
    total = 0.0
    for code in range(len(fractions)):  # Numba vectorizes only the indexed loop
        total += fractions[code] * fractions[code]
    return 1.0 - total


@kd.impurity("classification")
def entropy(fractions: Floats) -> float:
    """Return the Shannon entropy in bits, −Σ p log₂ p.

    Args:
        fractions: The weighted fraction of each class in the node.

    Examples:
        >>> model = kd.model("tree", impurity="entropy")
    """
    total = 0.0
    for fraction in fractions:
        if fraction > 0.0:
            total -= fraction * math.log2(fraction)
    return total


@kd.impurity("regression")
def mse(mean: float, variance: float) -> float:
    """Return the mean squared error of predicting the node's mean.

    Args:
        mean: The weighted mean of the node's targets.
        variance: Their weighted variance.

    Examples:
        >>> model = kd.model("tree", impurity="mse")
    """
    return variance
