"""Calibrated class probabilities and conformal prediction intervals, for any registered model."""

from collections.abc import Callable, Mapping

import kodachi as kd
from kodachi_calibration.calibrated import Calibrated, CalibratedPredictor
from kodachi_calibration.conformal import Conformal
from kodachi_calibration.conformal_predictor import ConformalPredictor

__all__ = ["Calibrated", "CalibratedPredictor", "Conformal", "ConformalPredictor"]


@kd.hookimpl
def kodachi_models() -> Mapping[str, Callable[..., kd.Model[kd.Predictor]]]:
    return {"calibrated": Calibrated, "conformal": Conformal}


@kd.hookimpl
def kodachi_savables() -> Mapping[str, type[kd.Savable]]:
    return {
        CalibratedPredictor.kind: CalibratedPredictor,
        ConformalPredictor.kind: ConformalPredictor,
    }
