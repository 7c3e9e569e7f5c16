"""Validation of a predictor's outputs, and their conversion to classes and metric inputs."""

import numpy as np

from kodachi.arrays import AnyArray, Codes, Floats
from kodachi.data import Features, Target
from kodachi.errors import PluginError
from kodachi.protocols import IntervalPredictor, Needs, Outcomes, Predictor
from kodachi.runtime import Context

BOUND_NAMES = ("lower", "upper")


def predict_outputs(
    predictor: Predictor, features: Features, target: Target, context: Context
) -> Floats:
    """Return the outputs, with their shape validated. The predictor is not called on zero rows."""
    shape = (features.n_rows, target.n_outputs)
    outputs = predictor.predict(features, context) if features.n_rows else np.empty(shape)
    if getattr(outputs, "shape", None) != shape:
        raise PluginError(
            f"{type(predictor).__name__}.predict must return an array of rows by outputs, {shape}; "
            f"got {getattr(outputs, 'shape', type(outputs).__name__)}."
        )
    return outputs


def predict_bounds(
    predictor: IntervalPredictor, features: Features, exposure: Floats | None, context: Context
) -> Floats:
    """Return the bounds of each row's prediction interval, scaled by any exposure."""
    shape = (features.n_rows, len(BOUND_NAMES))
    bounds = predictor.predict_interval(features, context) if features.n_rows else np.empty(shape)
    if getattr(bounds, "shape", None) != shape:
        raise PluginError(
            f"{type(predictor).__name__}.predict_interval must return an array of shape {shape}; "
            f"got {getattr(bounds, 'shape', type(bounds).__name__)}."
        )
    return scale_bounds(bounds, exposure)


def scale_bounds(bounds: Floats, exposure: Floats | None) -> Floats:
    """Return the totals for bounds on a rate. Unlike a prediction, a bound may be exactly 0."""
    return bounds if exposure is None else np.maximum(bounds, 0) * exposure[:, np.newaxis]


def choose_classes(probabilities: Floats, target: Target, threshold: float | None) -> Codes:
    """Return class codes for probabilities along the last axis. Ties go to the first class."""
    codes: Codes
    if threshold is None or target.positive is None:
        codes = probabilities.argmax(axis=-1).astype(np.int32)
    else:
        is_positive = probabilities[..., target.positive] >= threshold
        codes = (is_positive if target.positive else ~is_positive).astype(np.int32)
    return codes


def as_outcomes(
    target: Target,
    truth: AnyArray,
    outputs: Floats,
    weights: Floats | None,
    needs: Needs,
    threshold: float | None = None,
) -> Outcomes:
    """Return the encoded `truth` and the `outputs` in the form that a metric `needs`."""
    predicted: AnyArray = outputs
    if needs != "probabilities":
        predicted = choose_classes(outputs, target, threshold) if target.classes else outputs[:, 0]
    classes = target.classes
    return Outcomes(truth, predicted, weights, len(classes), target.positive, classes)
