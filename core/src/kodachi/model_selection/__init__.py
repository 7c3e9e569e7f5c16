"""Model selection on the training set, and one evaluation of the result on the test set."""

from kodachi.model_selection.data_checks import Finding
from kodachi.model_selection.final_result import Final
from kodachi.model_selection.leaderboard import Board
from kodachi.model_selection.records import HoldoutEvaluation, Threshold
from kodachi.model_selection.study import Study
from kodachi.model_selection.thresholds import (
    BestFBeta,
    LowestCost,
    PrecisionAtLeast,
    RecallAtLeast,
    ThresholdRule,
)

__all__ = [
    "BestFBeta",
    "Board",
    "Final",
    "Finding",
    "HoldoutEvaluation",
    "LowestCost",
    "PrecisionAtLeast",
    "RecallAtLeast",
    "Study",
    "Threshold",
    "ThresholdRule",
]
