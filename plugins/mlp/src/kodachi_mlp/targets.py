"""The targets in the form that the training kernel takes."""

import math
from typing import NamedTuple

import numpy as np

from kodachi.arrays import Floats
from kodachi.data import Dataset
from kodachi_mlp.encoding import Float32s

_ABSENT_CLASS_SCORE = -1e4  # gives a class without training rows a probability of 0
_TAIL_FRACTION = 0.01
_MAX_TAIL_RATIO = 10.0


class EncodedTargets(NamedTuple):
    values: Float32s
    """Class codes, or standardized values."""
    initial_scores: Floats
    """The outputs of the best constant predictor."""
    scaling: Floats
    """See `MLPPredictor.target_scaling`."""
    is_constant: bool


def encode_targets(data: Dataset) -> EncodedTargets:
    """Return the targets of rows that all have a positive weight."""
    is_constant = bool((data.y == data.y[0]).all())
    if data.task == "classification":
        priors = np.bincount(data.y, data.mass, len(data.target.classes)) / data.mass.sum()
        scores = np.log(priors, out=np.full(len(priors), _ABSENT_CLASS_SCORE), where=priors > 0)
        return EncodedTargets(data.y.astype(np.float32), scores, np.zeros(0), is_constant)
    # Dividing by a power of two is exact, and keeps the squares finite.
    exponent = math.frexp(np.abs(data.y).max())[1]
    values = _winsorize(np.ldexp(data.y, -exponent))
    mean = np.average(values, weights=data.mass)
    scale = math.sqrt(np.average((values - mean) ** 2, weights=data.mass))
    scaling = np.ldexp([mean, scale, values.min(), values.max()], exponent)
    standardized = ((values - mean) / (scale or 1.0)).astype(np.float32)
    return EncodedTargets(standardized, np.zeros(1), scaling, is_constant)


def _winsorize(values: Floats) -> Floats:
    """Clip extreme outliers, beside which the other rows would have no effect on the loss."""
    lower = np.quantile(values, _TAIL_FRACTION, method="higher")
    upper = np.quantile(values, 1 - _TAIL_FRACTION, method="lower")
    margin = _MAX_TAIL_RATIO * (upper - lower)
    return np.clip(values, lower - margin, upper + margin) if margin > 0 else values
