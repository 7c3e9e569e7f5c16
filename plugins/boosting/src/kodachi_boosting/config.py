"""The resolved hyperparameters of one fit, and their defaults by table size."""

import attrs

from kodachi.data import Dataset
from kodachi.settings import MaxFeatures
from kodachi.trees import MAX_BINS

_MIN_MEDIUM_TABLE_ROWS, _MIN_LARGE_TABLE_ROWS = 10_000, 100_000
_MIN_ROWS_FOR_SINGLE_FOLD = 2_500
_MIN_CLASSES_FOR_VECTOR_LEAVES = 10


@attrs.frozen(kw_only=True)
class BoostingConfig:
    """The defaults are standard gradient boosting. `GradientBoosting` documents most fields."""

    n_rounds: int | None = None
    learning_rate: float = 0.1
    subsample: float = 1.0
    max_leaf_nodes: int = 31
    max_depth: int = 2**31 - 1
    min_samples_leaf: int = 20
    max_features: MaxFeatures = 1.0
    max_bins: int = MAX_BINS
    random_cuts: float = 0.0
    vector_leaves: bool = False
    l1: float = 0.0
    l2: float = 1.0
    is_l2_relative: bool = True
    """Whether, in regression, `l2` is a multiple of the mean Hessian and so has no units."""

    # Early stopping, which applies if `n_rounds` is None.
    n_folds: int = 1
    early_stopping_rounds: int = 20
    max_rounds: int = 1000
    refit_factor: float = 1.1
    """The rounds of the refit on all rows, as a multiple of the best round on 80% of them."""


def make_default_config(
    data: Dataset, n_rounds: int | None, has_outliers: bool, vector_leaves: bool | None
) -> BoostingConfig:
    """Return standard trees for a fixed `n_rounds`, else a low rate and randomized trees."""
    if n_rounds is None:
        config = _make_early_stopping_config(data.n_rows, max(data.features.n_columns, 1))
        n_classes = len(data.target.classes)
        if vector_leaves is None:
            vector_leaves = n_classes >= _MIN_CLASSES_FOR_VECTOR_LEAVES
        if vector_leaves and n_classes > 2:
            config = _enable_vector_leaves(config, data.n_rows)
    else:
        min_samples_leaf = min(max(data.n_rows // 20, 1), 20)
        config = BoostingConfig(n_rounds=n_rounds, min_samples_leaf=min_samples_leaf)
    if has_outliers:
        # A row in the same leaf as an outlier gets an outlying residual, so every tree must be
        # able to isolate the outlier.
        return attrs.evolve(config, min_samples_leaf=1, max_features=1.0, random_cuts=0.0)
    return config


def _enable_vector_leaves(config: BoostingConfig, n_rows: int) -> BoostingConfig:
    """A round follows one projection of the gradients, so more and larger steps are needed."""
    is_small = n_rows < _MIN_MEDIUM_TABLE_ROWS
    return attrs.evolve(
        config,
        vector_leaves=True,
        learning_rate=0.1 if is_small else 0.12,
        l2=0.3 if is_small else 0.5,
        max_rounds=6_000,
    )


def _make_early_stopping_config(n_rows: int, n_columns: int) -> BoostingConfig:
    is_small, is_large = n_rows < _MIN_MEDIUM_TABLE_ROWS, n_rows >= _MIN_LARGE_TABLE_ROWS
    return BoostingConfig(
        learning_rate=0.06 if is_small else 0.08,
        max_leaf_nodes=12 if is_small else 63 if is_large else 31,
        min_samples_leaf=20 if is_large else min(max(n_rows // 60, 1), 8),
        # A fraction is rounded down, so half a column more gives the nearest count.
        max_features=min(max(8 / n_columns, 0.2), 0.4) + 0.5 / n_columns,
        # With few rows and many columns, the split search over bins dominates the fit time.
        max_bins=min(max(n_rows // 64, 2048 // n_columns, 48), MAX_BINS),
        random_cuts=0.75 if is_small else 0.5,
        l2=0.3 if is_small else 1.0,
        n_folds=3 if n_rows < _MIN_ROWS_FOR_SINGLE_FOLD else 1,
        early_stopping_rounds=40,
        max_rounds=2_500,
        refit_factor=1.2 if is_small else 1.1,
    )
