"""Scores, confusion counts and curves. The metrics themselves are in `kodachi_metrics`."""

from kodachi.scoring.counts import (
    ClassCounts,
    ThresholdCounts,
    class_counts,
    confusion_counts,
    threshold_counts,
)
from kodachi.scoring.curves import (
    calibration_curve,
    confusion_matrix,
    precision_recall_curve,
    roc_curve,
)
from kodachi.scoring.function_metric import FunctionMetric, metric
from kodachi.scoring.inputs import validate_probabilities
from kodachi.scoring.scores import score, score_by, score_outcomes

__all__ = [
    "ClassCounts",
    "FunctionMetric",
    "ThresholdCounts",
    "calibration_curve",
    "class_counts",
    "confusion_counts",
    "confusion_matrix",
    "metric",
    "precision_recall_curve",
    "roc_curve",
    "score",
    "score_by",
    "score_outcomes",
    "threshold_counts",
    "validate_probabilities",
]
