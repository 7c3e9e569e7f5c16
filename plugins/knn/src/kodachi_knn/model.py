"""k-nearest neighbors: hyperparameters and training."""

from collections.abc import Hashable, Sequence
from typing import ClassVar, Self, get_args

import attrs
import numpy as np

from kodachi.arrays import Floats, as_read_only
from kodachi.data import Dataset, Features, Scaling, Task
from kodachi.errors import SettingError
from kodachi.protocols import SearchSpace
from kodachi.runtime import Context
from kodachi.settings import flag, one_of, whole
from kodachi_knn.distance import Metric
from kodachi_knn.index import Algorithm, is_kd_tree_faster
from kodachi_knn.predictor import KNeighborsPredictor, TrainingTargets, VotingParams, Weighting

_DEFAULT_NEIGHBOR_COUNTS = (5, 15, 45)
_MAX_BRUTE_FORCE_OPERATIONS = 4e11  # in the default comparison
_MIN_ROWS_PER_NEIGHBOR = 3


@attrs.frozen(kw_only=True)
class KNeighbors:
    """Exact k-nearest neighbors classification and regression.

    Predicts the class frequencies or the mean target of a row's nearest training rows.

    Args:
        n_neighbors: The number of neighbors, at most the number of training rows.
        weights: `"uniform"`, or `"distance"` to weight each neighbor by its inverse distance.
        metric: `"euclidean"`, `"manhattan"` or `"cosine"`.
        standardize: Whether to scale numeric columns to mean 0 and standard deviation 1.
        algorithm: The search index: `"auto"`, `"brute"` or `"kd_tree"`. It affects only speed.

    Examples:
        >>> from kodachi_knn import KNeighbors
        >>> fitted = kd.fit(KNeighbors(n_neighbors=7), penguins, target="species")
        >>> fitted.predict(penguins.head(1)).to_list()
        ['Adelie']
    """

    stored_name: ClassVar[str] = "kodachi_knn.KNeighbors"
    tasks: ClassVar[tuple[Task, ...]] = ("classification", "regression")

    n_neighbors: int = attrs.field(default=5, validator=whole(1))
    weights: Weighting = attrs.field(
        default="uniform", validator=one_of(*get_args(Weighting.__value__))
    )
    metric: Metric = attrs.field(default="euclidean", validator=one_of(*get_args(Metric.__value__)))
    standardize: bool = attrs.field(default=True, validator=flag)
    algorithm: Algorithm = attrs.field(
        default="auto", validator=one_of(*get_args(Algorithm.__value__))
    )

    def fit(self, data: Dataset, context: Context) -> KNeighborsPredictor:
        if data.row_indices is None:
            data = attrs.evolve(data, row_indices=np.arange(data.n_rows))
        in_bag = data.drawn()
        assert in_bag.row_indices is not None
        targets = TrainingTargets(
            as_read_only(np.asarray(in_bag.y, np.float64)),
            as_read_only(np.ones(in_bag.n_rows) if in_bag.weights is None else in_bag.weights),
            as_read_only(
                np.ones(in_bag.n_rows, np.int32) if in_bag.counts is None else in_bag.counts
            ),
        )
        if self.n_neighbors > (n_rows := targets.counts.sum()):
            raise SettingError(
                f"n_neighbors is {self.n_neighbors:,}, but there are only {n_rows:,} training "
                "rows. Decrease it, or add training rows."
            )
        scaling = Scaling.learn(in_bag.features, in_bag.mass, context, standardize=self.standardize)
        return KNeighborsPredictor(
            scaling,
            scaling.matrix(in_bag.features, context),
            targets,
            in_bag.row_indices,
            data.target.n_outputs,
            self._voting_params,
            self.metric,
            self.algorithm,
        )

    def work_key(self) -> Hashable:
        return self.metric, self.standardize, self.algorithm

    def predict_together(
        self, variants: Sequence[Self], data: Dataset, queries: Sequence[Features], context: Context
    ) -> Sequence[Sequence[Floats]]:
        """Predict for all `variants` from one search with the largest `n_neighbors`."""
        predictor = max(variants, key=lambda variant: variant.n_neighbors).fit(data, context)
        voting_params = [variant._voting_params for variant in variants]
        outputs_by_query = [
            predictor.predict_variants(
                voting_params, predictor.scaling.matrix(features, context), context
            )
            for features in queries
        ]
        return [[outputs[index] for outputs in outputs_by_query] for index in range(len(variants))]

    def get_search_space(self, data: Dataset) -> SearchSpace:
        return {
            "n_neighbors": (1, max(1, min(100, data.n_rows // 4)), "log"),
            "weights": ["uniform", "distance"],
            "metric": ["euclidean", "manhattan"],
        }

    def complexity(self) -> tuple[float, ...]:
        """Rank a model with more neighbors as simpler, because it is smoother."""
        return 3, -self.n_neighbors, self.weights == "distance"

    def candidates(self, data: Dataset) -> Sequence[Self]:
        """Return the default grid, or nothing if a quadratic brute-force search is too slow."""
        n_categorical = sum(column.is_category for column in data.features.columns)
        n_numeric = data.features.n_columns - n_categorical
        is_too_slow = data.n_rows**2 * (n_numeric + 2 * n_categorical) > _MAX_BRUTE_FORCE_OPERATIONS
        if is_too_slow and not is_kd_tree_faster(data.n_rows, n_numeric, n_categorical):
            return []
        neighbor_counts = [
            k for k in _DEFAULT_NEIGHBOR_COUNTS if _MIN_ROWS_PER_NEIGHBOR * k <= data.n_rows
        ] or [1]
        return [attrs.evolve(self, n_neighbors=k) for k in neighbor_counts]

    @property
    def _voting_params(self) -> VotingParams:
        return VotingParams(int(self.n_neighbors), self.weights)
