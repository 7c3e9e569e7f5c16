"""Registration of core's built-in components, through the same hooks as any plugin."""

from collections.abc import Callable, Mapping

from kodachi.fitting.baseline import Baseline, Constant
from kodachi.plugins import hookimpl
from kodachi.protocols import Model, Predictor, Resampler, Savable
from kodachi.resampling import Grouped, Holdout, KFold, Repeated, Stratified, TimeOrdered


@hookimpl
def kodachi_models() -> Mapping[str, Callable[..., Model[Predictor]]]:
    return {"baseline": Baseline}


@hookimpl
def kodachi_savables() -> Mapping[str, type[Savable]]:
    return {Constant.kind: Constant}


@hookimpl
def kodachi_resamplers() -> Mapping[str, Callable[..., Resampler]]:
    return {
        "holdout": Holdout,
        "kfold": KFold,
        "stratified": Stratified,
        "grouped": Grouped,
        "repeated": Repeated,
        "time_ordered": TimeOrdered,
    }
