"""Classification, ranking, probabilistic and regression metrics."""

from collections.abc import Callable, Mapping
from functools import partial

from kodachi import Metric, hookimpl
from kodachi_metrics.classification import (
    F1,
    Accuracy,
    BalancedAccuracy,
    FBeta,
    MatthewsCorrelation,
    Precision,
    Recall,
    Specificity,
)
from kodachi_metrics.ranking import AveragePrecision, RocAuc
from kodachi_metrics.regression import (
    MAE,
    MAPE,
    MSE,
    R2,
    RMSE,
    GammaDeviance,
    Pinball,
    PoissonDeviance,
    TweedieDeviance,
)
from kodachi_metrics.scoring_rules import Brier, LogLoss

__all__ = [
    "F1",
    "MAE",
    "MAPE",
    "MSE",
    "R2",
    "RMSE",
    "Accuracy",
    "AveragePrecision",
    "BalancedAccuracy",
    "Brier",
    "FBeta",
    "GammaDeviance",
    "LogLoss",
    "MatthewsCorrelation",
    "Pinball",
    "PoissonDeviance",
    "Precision",
    "Recall",
    "RocAuc",
    "Specificity",
    "TweedieDeviance",
]

_METRICS: dict[str, Callable[..., Metric]] = {
    "accuracy": Accuracy,
    "balanced_accuracy": BalancedAccuracy,
    "precision": Precision,
    "recall": Recall,
    "specificity": Specificity,
    "f1": F1,
    "fbeta": FBeta,
    "matthews_corrcoef": MatthewsCorrelation,
    "roc_auc": RocAuc,
    "average_precision": AveragePrecision,
    "log_loss": LogLoss,
    "brier": Brier,
    "mse": MSE,
    "rmse": RMSE,
    "mae": MAE,
    "mape": MAPE,
    "r2": R2,
    "pinball": Pinball,
    "poisson_deviance": PoissonDeviance,
    "gamma_deviance": GammaDeviance,
    "tweedie_deviance": TweedieDeviance,
}
_ALIASES = {
    "mcc": "matthews_corrcoef",
    "brier_loss": "brier",
    "brier_score_loss": "brier",
    "mean_squared_error": "mse",
    "root_mean_squared_error": "rmse",
    "mean_absolute_error": "mae",
    "mean_absolute_percentage_error": "mape",
    "mean_pinball_loss": "pinball",
    "mean_poisson_deviance": "poisson_deviance",
    "mean_gamma_deviance": "gamma_deviance",
    "mean_tweedie_deviance": "tweedie_deviance",
}


@hookimpl
def kodachi_metrics() -> Mapping[str, Callable[..., Metric]]:
    # Aliases are partials, so that `describe_component` finds each class under one name only.
    aliases = {alias: partial(_METRICS[name]) for alias, name in _ALIASES.items()}
    averaged = {
        f"{name}_{average}": partial(_METRICS[name], average=average)
        for name in ("precision", "recall", "f1")
        for average in ("macro", "micro", "weighted")
    }
    return {**_METRICS, **aliases, **averaged}
