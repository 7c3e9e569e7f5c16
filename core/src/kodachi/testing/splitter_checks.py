"""Conformance checks for a `Splitter`, which run inside the built-in tree."""

from kodachi.protocols import Splitter
from kodachi.runtime import Context
from kodachi.settings import replace_params
from kodachi.testing import model_checks
from kodachi.testing.check import require
from kodachi.testing.estimator_checks import EstimatorAdapter
from kodachi.testing.model_checks import make_host_estimator

_N_SEEDS = 12
_TREE_CHECK_NAMES = (
    "learns",
    "keeps_input",
    "repeatable",
    "threads",
    "undrawn_rows",
    "awkward_data",
    "column_order",
)


def make_host_tree(splitter: Splitter) -> EstimatorAdapter:
    return make_host_estimator("tree", splitter=splitter, min_samples_leaf=3)


def check_candidate_columns(tree: EstimatorAdapter) -> None:
    """With one random candidate column per node, the root's column must vary with the seed."""
    data = tree.cases[-1].data
    stump = replace_params(tree.component, {"max_depth": 1, "max_features": 1})
    root_columns = {int(stump.fit(data, Context(seed)).trees.column[0]) for seed in range(_N_SEEDS)}
    require(
        len(root_columns) > 1,
        "The splitter uses a column outside `columns`, which correlates a forest's trees",
        "Search only `columns`",
    )


CHECKS = {
    **{name: model_checks.CHECKS[name] for name in _TREE_CHECK_NAMES},
    "given_columns": check_candidate_columns,
}
