"""The fitted k-nearest neighbors model: neighbor queries, voting and serialization."""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args

import attrs
import numpy as np
import polars as pl

from kodachi import Fitted
from kodachi.arrays import AnyArray, Codes, Floats, Indices, as_read_only
from kodachi.compiling import kernel
from kodachi.data import DesignMatrix, Features, FrameLike, Scaling, Schema
from kodachi.errors import SettingError, warn
from kodachi.protocols import State
from kodachi.runtime import Context
from kodachi_knn.distance import Metric, MetricSpace
from kodachi_knn.index import Algorithm, NeighborIndex, build_index

type Weighting = Literal["uniform", "distance"]

_NEIGHBORS_PER_BATCH = 2**21


class TrainingTargets(NamedTuple):
    y: Floats
    """Regression targets or class codes."""
    weights: Floats
    counts: Codes
    """Bootstrap counts. A row with a count of 2 is two of the k neighbors."""


class VotingParams(NamedTuple):
    n_neighbors: int
    weights: Weighting


@attrs.frozen(eq=False, slots=False, repr=False)
class KNeighborsPredictor:
    """A fitted `KNeighbors`: the training rows, and a search index that is built on first use.

    Args:
        scaling: The column statistics that convert features to coordinates.
        matrix: The coordinates of the training rows.
        targets: The targets, sample weights and bootstrap counts of the training rows.
        row_indices: The index of each training row in the table that was passed to `fit`.
        n_outputs: The number of classes, or 1 for regression.
        voting: `n_neighbors` and `weights`.
        metric: The distance metric.
        algorithm: The type of search index.

    Examples:
        >>> predictor = kd.fit("knn", penguins.head(100), target="sex").predictor
        >>> predictor.n_rows, predictor.metric
        (100, 'euclidean')
    """

    kind: ClassVar[str] = "knn"
    version: ClassVar[int] = 1

    scaling: Scaling
    matrix: DesignMatrix
    targets: TrainingTargets
    row_indices: Indices
    n_outputs: int
    voting: VotingParams
    metric: Metric
    algorithm: Algorithm
    _index_lock: threading.Lock = attrs.field(init=False, factory=threading.Lock)
    _index_by_k: dict[int, NeighborIndex] = attrs.field(init=False, factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        init_fields = (field for field in attrs.fields(type(self)) if field.init)
        return type(self), tuple(getattr(self, field.name) for field in init_fields)

    def __repr__(self) -> str:
        standardized = "standardized " if self.scaling.standardize else ""
        return (
            f"The {self.voting.n_neighbors:,} nearest of {self.n_rows:,} rows, with "
            f"{self.voting.weights} weights, by {self.metric} distance over "
            f"{len(self.scaling.numeric):,} {standardized}numeric and "
            f"{len(self.scaling.categorical):,} categorical columns"
        )

    @property
    def n_rows(self) -> int:
        """The number of stored training rows."""
        return len(self.row_indices)

    def predict(self, features: Features, context: Context) -> Floats:
        queries = self.scaling.matrix(features, context)
        return self.predict_variants([self.voting], queries, context)[0]

    def predict_row(self, values: Floats) -> Floats:
        return self.predict_variants([self.voting], self.scaling.row(values), Context())[0].ravel()

    def predict_variants(
        self, variants: Sequence[VotingParams], queries: DesignMatrix, context: Context
    ) -> list[Floats]:
        """Return the predictions for several voting parameters from a single search.

        Args:
            variants: The voting parameters. No `n_neighbors` may exceed that of `voting`.
            queries: The coordinates of the rows to predict.
            context: The thread pool and cancellation flag.
        """
        n_queries = len(queries.numbers)
        if not (self.scaling.deviations.any() or len(self.scaling.categorical)):
            return [np.tile(self._constant_prediction, (n_queries, 1)) for _ in variants]
        outputs = [np.zeros((n_queries, self.n_outputs)) for _ in variants]
        for start, rows, distances in self.iter_neighbors(
            queries, self.voting.n_neighbors, context
        ):
            for (k, weights), out in zip(variants, outputs, strict=True):
                _aggregate_votes(
                    self.targets, rows, distances, k, weights == "distance", out[start:]
                )
        return outputs

    def iter_neighbors(
        self, queries: DesignMatrix, k: int, context: Context
    ) -> Iterator[tuple[int, Indices, Floats]]:
        """Search in batches of bounded memory.

        Args:
            queries: The coordinates of the query rows.
            k: The number of neighbors, which is capped at `n_rows`.
            context: The thread pool and cancellation flag.

        Yields:
            The index of the batch's first query, and its neighbors' rows in `matrix` and their
            distances, both with shape (batch size, k) and nearest first.
        """
        k = min(k, self.n_rows)
        index, points = self._get_index(k, context), self._space.to_points(queries)
        batch_size = max(1, _NEIGHBORS_PER_BATCH // k)
        for start in range(0, points.n_rows, batch_size):
            nearest = index.search(points.slice_rows(start, start + batch_size), k, context)
            context.raise_if_cancelled()  # a cancelled search leaves invalid row indices
            yield start, nearest.rows, self._space.to_distances(nearest.distances)

    def to_state(self) -> State:
        warn(  # the text is constant, so a bagging ensemble warns only once
            "A saved kNN model contains its training rows and their targets. "
            "Share the file only with people who may access that data."
        )
        data = {
            "n_neighbors": self.voting.n_neighbors,
            "weights": self.voting.weights,
            "metric": self.metric,
            "algorithm": self.algorithm,
            "standardize": self.scaling.standardize,
        }
        arrays: dict[str, AnyArray] = {
            "numbers": self.matrix.numbers,
            "codes": self.matrix.codes,
            "y": self.targets.y,
            "weights": self.targets.weights,
            "counts": self.targets.counts,
            "rows": self.row_indices,
        }
        return State(self.kind, self.version, data, self.scaling.arrays() | arrays)

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        standardize = state.value("standardize", bool)
        scaling = Scaling.from_state(state, schema.columns, standardize=standardize)
        row_indices = state.array("rows", np.int64, None)
        n_rows = len(row_indices)
        # Copy, because the kernels are compiled for writable arrays.
        matrix = DesignMatrix(
            state.array("numbers", np.float64, n_rows, len(scaling.numeric)).copy(),
            state.array("codes", np.int32, n_rows, len(scaling.categorical)).copy(),
        )
        state.require(np.isfinite(matrix.numbers).all(), "a training value is not finite")
        targets = _restore_targets(state, n_rows, len(schema.target.classes))
        k = state.value("n_neighbors", int)
        voting = VotingParams(k, _read_literal(state, "weights", Weighting))
        state.require(1 <= k <= targets.counts.sum(), "n_neighbors is out of range")
        metric = _read_literal(state, "metric", Metric)
        algorithm = _read_literal(state, "algorithm", Algorithm)
        n_outputs = schema.target.n_outputs
        return cls(scaling, matrix, targets, row_indices, n_outputs, voting, metric, algorithm)

    @functools.cached_property
    def _space(self) -> MetricSpace:
        if self.scaling.standardize:
            return MetricSpace(self.metric)
        return MetricSpace.from_matrix(self.matrix, self.metric)

    @functools.cached_property
    def _constant_prediction(self) -> Floats:
        """The vote of all training rows, which are equidistant if every column is constant."""
        outputs, rows = np.zeros((1, self.n_outputs)), np.arange(self.n_rows)[np.newaxis]
        k = int(self.targets.counts.sum())
        _aggregate_votes(self.targets, rows, np.zeros(rows.shape), k, False, outputs)
        return outputs

    def _get_index(self, k: int, context: Context) -> NeighborIndex:
        """Return the cached index, building it on first use and again for a larger `k`."""
        with self._index_lock:
            if k > max(self._index_by_k, default=0):
                index = build_index(self._space.to_points(self.matrix), k, self.algorithm, context)
                self._index_by_k.clear()
                self._index_by_k[k] = index
            return self._index_by_k[max(self._index_by_k)]


def neighbours(
    fitted: Fitted[KNeighborsPredictor], frame: FrameLike, n_neighbors: int | None = None
) -> pl.DataFrame:
    """Find the nearest training rows of each row of `frame`, like scikit-learn's `kneighbors`.

    Args:
        fitted: A fitted `knn` model.
        frame: The query rows.
        n_neighbors: The number of neighbors per query. Defaults to the model's `n_neighbors`.

    Returns:
        One row per neighbor, with the columns `query` (the row index in `frame`), `rank` (1 is the
        nearest), `row` (the row index in the training table), `distance` and `target`.

    Raises:
        SettingError: If `fitted` is not a `knn` model, or `n_neighbors` is out of range.

    Examples:
        >>> from kodachi_knn import neighbours
        >>> train = pl.DataFrame({"x": [0, 4, 10], "y": ["a", "b", "b"]})
        >>> fitted = kd.fit(kd.model("knn", n_neighbors=2, standardize=False), train, target="y")
        >>> neighbours(fitted, pl.DataFrame({"x": [3]})).rows()
        [(0, 1, 1, 1.0, 'b'), (0, 2, 0, 3.0, 'a')]
    """
    predictor, target, context = fitted.predictor, fitted.schema.target, Context()
    if not isinstance(predictor, KNeighborsPredictor):
        raise SettingError(f"`fitted` must be a knn model; got {fitted.description}.")
    k = min(predictor.voting.n_neighbors, predictor.n_rows) if n_neighbors is None else n_neighbors
    if not (isinstance(k, int | np.integer) and 1 <= k <= predictor.n_rows):
        raise SettingError(
            f"n_neighbors must be from 1 to the {predictor.n_rows:,} training rows; got {k!r}."
        )
    features = fitted.encode(frame)
    rows, distances = np.empty((features.n_rows, k), np.int64), np.empty((features.n_rows, k))
    queries = predictor.scaling.matrix(features, context)
    for start, batch_rows, batch_distances in predictor.iter_neighbors(queries, int(k), context):
        batch = slice(start, start + len(batch_rows))
        rows[batch], distances[batch] = batch_rows, batch_distances
    y = predictor.targets.y[rows.ravel()]
    return pl.DataFrame(
        {
            "query": np.arange(features.n_rows).repeat(k),
            "rank": np.tile(np.arange(1, k + 1), features.n_rows),
            "row": predictor.row_indices[rows.ravel()],
            "distance": distances.ravel(),
            "target": target.decode(y.astype(np.int32)) if target.classes else y,
        }
    )


def _read_literal(state: State, key: str, literal_alias: Any) -> Any:
    value, choices = state.value(key, str), get_args(literal_alias.__value__)
    state.require(value in choices, f"{key!r} is not one of {choices}")
    return value


def _restore_targets(state: State, n_rows: int, n_classes: int) -> TrainingTargets:
    y, weights = (as_read_only(state.array(name, np.float64, n_rows)) for name in ("y", "weights"))
    counts = as_read_only(state.array("counts", np.int32, n_rows))
    is_valid = np.isin(y, np.arange(n_classes)) if n_classes else np.isfinite(y)
    state.require(is_valid.all(), "a target is invalid")
    state.require(
        ((weights > 0) & (weights <= 2 * n_rows)).all(), "a sample weight is out of range"
    )
    state.require((counts > 0).all(), "a bootstrap count is below 1")
    return TrainingTargets(y, weights, counts)


@kernel(allocates=False)
def _aggregate_votes(
    targets: TrainingTargets,
    rows: Indices,
    distances: Floats,
    k: int,
    weight_by_distance: bool,
    outputs: Floats,
) -> None:
    """Write each query's mean target or class probabilities to the zero-filled `outputs`.

    Distance weights are relative to the nearest distance, so exact matches get all the weight.
    """
    is_regression = outputs.shape[1] == 1
    for query in range(len(rows)):
        votes, weight_sum, n_remaining, min_distance = outputs[query], 0.0, k, distances[query, 0]
        for rank in range(min(k, rows.shape[1])):
            row, distance = rows[query, rank], distances[query, rank]
            n_copies = min(n_remaining, targets.counts[row])
            weight = n_copies * targets.weights[row]
            if weight_by_distance and distance > min_distance:
                weight *= min_distance / distance
            if is_regression:
                votes[0] += weight * targets.y[row]
            else:
                votes[np.uint64(targets.y[row])] += weight
            weight_sum, n_remaining = weight_sum + weight, n_remaining - n_copies
        for output in range(len(votes)):
            votes[output] /= weight_sum
        if not is_regression:
            _break_tie(votes, rows[query], targets.y)


@kernel(allocates=False)
def _break_tie(probabilities: Floats, rows: Indices, y: Floats) -> None:
    """Among the most probable classes, lower all but the nearest neighbor's by one ULP.

    Otherwise the argmax would depend on the class names.
    """
    max_probability, winner = 0.0, -1
    for probability in probabilities:
        max_probability = max(max_probability, probability)
    for row in rows:
        if probabilities[np.uint64(y[row])] == max_probability:
            winner = int(y[row])
            break
    for code in range(len(probabilities)):
        if probabilities[code] == max_probability and code != winner:
            probabilities[code] = np.nextafter(max_probability, 0.0)
