"""Train/test splits and cross-validation. Every resampler respects groups and time order."""

from kodachi.protocols import Fold, Rows
from kodachi.resampling.folds import Grouped, KFold, Repeated, Stratified, TimeOrdered
from kodachi.resampling.holdout import Holdout
from kodachi.resampling.inner_folds import make_folds
from kodachi.resampling.validation import split_with_validation

__all__ = [
    "Fold",
    "Grouped",
    "Holdout",
    "KFold",
    "Repeated",
    "Rows",
    "Stratified",
    "TimeOrdered",
    "make_folds",
    "split_with_validation",
]
