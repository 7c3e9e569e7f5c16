"""Every protocol that a plugin can implement. docs/protocols.md is their reference."""

from kodachi.protocols.export import (
    Exportable,
    ExportableInterval,
    Exporter,
    ModelGraph,
    build_graph,
)
from kodachi.protocols.impurity import Criterion, Impurity, Totals
from kodachi.protocols.intervals import CalibratesIntervals, IntervalPredictor
from kodachi.protocols.loss import (
    LINKS,
    Evaluator,
    FunctionLoss,
    Link,
    Loss,
    LossTile,
    evaluate_loss,
    loss,
)
from kodachi.protocols.metric import Better, Metric, Needs, Outcomes, Proportion
from kodachi.protocols.model import (
    Contributions,
    Explainable,
    HasComplexity,
    Model,
    Predictor,
    ReadsAuxiliary,
    RowPredictor,
    SharesWork,
    SuggestsCandidates,
)
from kodachi.protocols.resampler import Fold, Resampler, Rows
from kodachi.protocols.savable import Json, Savable, State
from kodachi.protocols.selection import Blend, CrossValidator, SelectsModels
from kodachi.protocols.splitter import HEAVIER, LEFT, NO_SPLIT, RIGHT, Node, Search, Split, Splitter
from kodachi.protocols.transform import CrossFits, Transform, Transformer, get_source_indices
from kodachi.protocols.tuning import Dimension, SearchSpace, Tunable

__all__ = [
    "HEAVIER",
    "LEFT",
    "LINKS",
    "NO_SPLIT",
    "RIGHT",
    "Better",
    "Blend",
    "CalibratesIntervals",
    "Contributions",
    "Criterion",
    "CrossFits",
    "CrossValidator",
    "Dimension",
    "Evaluator",
    "Explainable",
    "Exportable",
    "ExportableInterval",
    "Exporter",
    "Fold",
    "FunctionLoss",
    "HasComplexity",
    "Impurity",
    "IntervalPredictor",
    "Json",
    "Link",
    "Loss",
    "LossTile",
    "Metric",
    "Model",
    "ModelGraph",
    "Needs",
    "Node",
    "Outcomes",
    "Predictor",
    "Proportion",
    "ReadsAuxiliary",
    "Resampler",
    "RowPredictor",
    "Rows",
    "Savable",
    "Search",
    "SearchSpace",
    "SelectsModels",
    "SharesWork",
    "Split",
    "Splitter",
    "State",
    "SuggestsCandidates",
    "Totals",
    "Transform",
    "Transformer",
    "Tunable",
    "build_graph",
    "evaluate_loss",
    "get_source_indices",
    "loss",
]
