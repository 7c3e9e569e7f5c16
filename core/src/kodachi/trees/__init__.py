"""Building blocks for tree plugins: binning, histograms, split search and fitted trees."""

from kodachi.trees.binning import (
    MAX_BINS,
    MISSING_BIN,
    Bins,
    FeatureRanks,
    bin_features,
    binned,
    ranked,
)
from kodachi.trees.ensemble import SingleTreePredictor, TreeConcatenator, Trees, concatenate_trees
from kodachi.trees.histogram import (
    CELLS_PER_COLUMN,
    PackedGradients,
    RowIndices,
    add_rows,
    arrange_in_panels,
    cumulate,
    partition_by_bin,
)
from kodachi.trees.impurity_decorator import declare_gini, impurity
from kodachi.trees.node_factory import (
    NodeBuffers,
    NodeFactory,
    allocate_scratch,
    create_node,
    has_constant_target,
    partition_node,
)
from kodachi.trees.rendering import TreeDiagram
from kodachi.trees.sparse_values import SparseValues
from kodachi.trees.split_search import (
    assign_children,
    read_values,
    try_all_cuts,
    try_threshold,
    uniform,
)
from kodachi.trees.tree_arrays import LEAF

__all__ = [
    "CELLS_PER_COLUMN",
    "LEAF",
    "MAX_BINS",
    "MISSING_BIN",
    "Bins",
    "FeatureRanks",
    "NodeBuffers",
    "NodeFactory",
    "PackedGradients",
    "RowIndices",
    "SingleTreePredictor",
    "SparseValues",
    "TreeConcatenator",
    "TreeDiagram",
    "Trees",
    "add_rows",
    "allocate_scratch",
    "arrange_in_panels",
    "assign_children",
    "bin_features",
    "binned",
    "concatenate_trees",
    "create_node",
    "cumulate",
    "declare_gini",
    "has_constant_target",
    "impurity",
    "partition_by_bin",
    "partition_node",
    "ranked",
    "read_values",
    "try_all_cuts",
    "try_threshold",
    "uniform",
]
