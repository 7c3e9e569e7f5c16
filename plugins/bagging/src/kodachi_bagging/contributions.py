"""Converts feature contributions from a link's scale to the scale of the predictions.

Members are averaged after their inverse links, so their contributions add up only on that scale.
Each step multiplies by the secant slope between the base value and the row's score, as DeepLIFT's
rescale rule does, which keeps every sum exact.
"""

import numpy as np

from kodachi.arrays import Floats
from kodachi.data import Target
from kodachi.protocols import Contributions


def convert_to_output_scale(contributions: Contributions, target: Target) -> Contributions:
    """Return `contributions` to the predicted value, or to the probability of every class."""
    values, base, scale = contributions
    if values.shape[1] < target.n_outputs:  # binary classification with only the second class
        sign = -1.0 if scale == "probability" else 0.0
        values = np.concatenate([sign * values, values], axis=1)
        base = np.concatenate([sign * (base - 1.0), base])
    if scale in ("value", "probability"):
        return Contributions(values, base, scale)
    if scale != "log value":
        values, base = _apply_log_softmax(values, base)
    slopes = _compute_exp_secant(base, base + values.sum(axis=2))
    scale = "probability" if target.classes else "value"
    return Contributions(values * slopes[:, :, np.newaxis], np.exp(base), scale)


def _apply_log_softmax(values: Floats, base: Floats) -> tuple[Floats, Floats]:
    """Subtract from softmax contributions each column's contribution to the log-sum-exp."""
    scores = base + values.sum(axis=2)
    base_normalizer = np.logaddexp.reduce(base)
    row_normalizers = np.logaddexp.reduce(scores, axis=1, keepdims=True)
    shift = np.maximum(base_normalizer, row_normalizers)  # prevents overflow
    weights = _compute_exp_secant(base - shift, scores - shift)
    weights /= _compute_exp_secant(base_normalizer - shift, row_normalizers - shift)
    normalizer_values = (weights[:, :, np.newaxis] * values).sum(axis=1, keepdims=True)
    return values - normalizer_values, base - base_normalizer


def _compute_exp_secant(start: Floats, stop: Floats) -> Floats:
    """Return (e^stop − e^start) / (stop − start), or its limit where they are equal."""
    distance = np.maximum(np.abs(stop - start), np.finfo(np.float64).tiny)
    slopes: Floats = np.exp(np.maximum(start, stop)) * (-np.expm1(-distance) / distance)
    return slopes
