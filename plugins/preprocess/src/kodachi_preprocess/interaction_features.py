"""Arithmetic on pairs of numeric columns, category crosses and category counts."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple, Self

import attrs
import numpy as np

from kodachi.arrays import AnyArray, Floats, Indices
from kodachi.data import Column, Dataset, Features, Schema
from kodachi.graph import Expression, concatenate, count_edges, where
from kodachi.protocols import State
from kodachi.runtime import Context
from kodachi.settings import whole
from kodachi_preprocess.feature_generation import (
    AppendingTransformer,
    FeatureGenerator,
    Source,
    build_responses,
    count_category_codes,
    get_category_codes,
)
from kodachi_preprocess.interaction_search import (
    Residuals,
    bin_by_quantile,
    fit_main_effects,
    select_candidates,
)

_MAX_SEARCH_ROWS = 20_000
_MAX_SEARCH_CLASSES = 8
_MAX_NUMERIC_OPERANDS = 9
_MAX_CATEGORICAL_OPERANDS = 6
_MIN_COUNTED_CATEGORIES = 32
_MIN_CROSS_CATEGORY_ROWS = 3
_MAX_CROSS_CATEGORIES = 4_096
# Logarithms are measured from this fraction of (mean - minimum) below the minimum.
_LOG_OFFSET = 0.05
_MAX_Z_SCORE = 1e15  # keeps products finite in float32
_BLOCK_ROWS = 2**14


class _Operation(NamedTuple):
    name_format: str
    function: np.ufunc
    is_logarithmic: bool


# Model files store indices into this tuple.
_OPERATIONS = (
    _Operation("{} + {}", np.add, False),
    _Operation("{} - {}", np.subtract, False),
    _Operation("{} * {}", np.multiply, False),
    _Operation("log({} * {})", np.add, True),
    _Operation("log({} / {})", np.subtract, True),
)


@attrs.frozen(eq=False, slots=False)
class Arithmetic:
    """Operations on pairs of normalized columns, which do not depend on units or origins."""

    operands: Indices
    """Input column indices."""
    statistics: Floats
    """The minimum, mean and standard deviation of each operand, of shape (3, n_operands)."""
    terms: Indices
    """One row per generated column: an index into `_OPERATIONS` and two into `operands`."""

    def compute_values(self, features: Features, start: int, stop: int) -> AnyArray:
        """Return an array of shape (n_terms, stop - start)."""
        values = np.empty((len(self.terms), stop - start), np.float32)
        if not len(self.terms):
            return values
        numbers = np.array([features.get_stored_column(i)[start:stop] for i in self.operands])
        minimums, means, deviations = self.statistics[:, :, np.newaxis]
        with np.errstate(over="ignore"):
            z_scores = ((numbers - means) / deviations).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
            ratios = ((numbers - minimums) / (means - minimums)).clip(0, _MAX_Z_SCORE)
        logarithms = np.log(ratios + _LOG_OFFSET)
        for operation, (rows, left, right) in zip(_OPERATIONS, self._groups, strict=True):
            inputs = logarithms if operation.is_logarithmic else z_scores
            values[rows] = operation.function(inputs[left], inputs[right])
        return values

    def lower_values(self, inputs: Expression) -> list[Expression]:
        """Return the symbolic result of `compute_values`."""
        z_scores, logarithms = [], []
        for values, (minimum, mean, deviation) in zip(
            inputs[self.operands], self.statistics.T, strict=True
        ):
            z_scores.append(((values - mean) / deviation).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE))
            ratio = ((values - minimum) / (mean - minimum)).clip(0, _MAX_Z_SCORE)
            logarithms.append(np.log(ratio + _LOG_OFFSET))
        results = []
        for code, left, right in self.terms.tolist():
            operands = logarithms if _OPERATIONS[code].is_logarithmic else z_scores
            result = _OPERATIONS[code].function(operands[left], operands[right])
            results.append(result.round_to_float32())
        return results

    @functools.cached_property
    def _groups(self) -> list[tuple[Indices, Indices, Indices]]:
        """For each operation, the indices of its terms and of their left and right operands."""
        groups = (np.flatnonzero(self.terms[:, 0] == code) for code in range(len(_OPERATIONS)))
        return [(rows, self.terms[rows, 1], self.terms[rows, 2]) for rows in groups]


class Cross(NamedTuple):
    """A categorical column of the frequent pairs of two columns' values. Others are missing."""

    left: int
    right: int
    keys: Indices
    """The ascending `_compute_pair_keys` of the categories."""

    def compute_values(self, features: Features) -> AnyArray:
        keys = _compute_pair_keys(features, self.left, self.right)
        codes = self.keys[:-1].searchsorted(keys)
        return np.where(self.keys[codes] == keys, codes.astype(np.float32), np.float32(np.nan))

    def lower_values(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        """Return the symbolic result of `compute_values`."""
        left, right = (
            inputs[index].fill_missing(count_category_codes(columns[index]) - 1)
            for index in (self.left, self.right)
        )
        key = left * count_category_codes(columns[self.right]) + right
        code = count_edges(key, self.keys[1:])
        return where(code.lookup(self.keys).equals(key), code, np.nan)

    def build_column(self, columns: Sequence[Column]) -> Column:
        left, right = columns[self.left], columns[self.right]
        left_labels, right_labels = (
            (*(column.categories or ("False", "True")), "missing") for column in (left, right)
        )
        pairs = (divmod(key, len(right_labels)) for key in self.keys.tolist())
        # The prefix makes the categories distinct and sorted, whatever their text.
        categories = tuple(
            f"{code:04} {left_labels[left_code]} & {right_labels[right_code]}"
            for code, (left_code, right_code) in enumerate(pairs)
        )
        return Column(f"{left.name} & {right.name}", "category", categories)


@attrs.frozen(eq=False, slots=False)
class InteractionEncoder(AppendingTransformer):
    """A fitted `InteractionFeatures`."""

    kind: ClassVar[str] = "interaction_features"
    version: ClassVar[int] = 1

    arithmetic: Arithmetic = attrs.field(repr=False)
    crosses: tuple[Cross, ...] = attrs.field(repr=False)
    log_counts: dict[int, Floats] = attrs.field(repr=False)
    """By input column index, the value of each category code and then of a missing value."""

    def iter_generated_columns(self) -> Iterator[tuple[Column, Source]]:
        names = [column.name for column in self.input_columns]
        for code, *positions in self.arithmetic.terms.tolist():
            left, right = self.arithmetic.operands[positions].tolist()
            name = _OPERATIONS[code].name_format.format(names[left], names[right])
            yield Column(name), (left, right)
        for cross in self.crosses:
            yield cross.build_column(self.input_columns), (cross.left, cross.right)
        for index in self.log_counts:
            yield Column(f"log count of {names[index]}"), index

    def generate_values(self, features: Features, context: Context) -> list[AnyArray]:
        numbers = np.empty((len(self.arithmetic.terms), features.n_rows), np.float32)

        def fill_block(start: int, stop: int) -> None:
            numbers[:, start:stop] = self.arithmetic.compute_values(features, start, stop)

        context.map_blocks(fill_block, features.n_rows, _BLOCK_ROWS)
        return [
            *numbers,
            *(cross.compute_values(features) for cross in self.crosses),
            *(table[get_category_codes(features, i)] for i, table in self.log_counts.items()),
        ]

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        crosses = [cross.lower_values(inputs, columns) for cross in self.crosses]
        log_counts = [inputs[index].lookup(table) for index, table in self.log_counts.items()]
        return concatenate([inputs, *self.arithmetic.lower_values(inputs), *crosses, *log_counts])

    def to_state(self) -> State:
        pairs = [(cross.left, cross.right) for cross in self.crosses]
        arrays: dict[str, AnyArray] = {
            "operands": self.arithmetic.operands,
            "statistics": self.arithmetic.statistics,
            "terms": self.arithmetic.terms,
            "crosses": np.array(pairs, np.int64).reshape(-1, 2),
            "counted": np.array([*self.log_counts], np.int64),
            **{f"keys_{position}": cross.keys for position, cross in enumerate(self.crosses)},
            **{f"log_counts_{index}": table for index, table in self.log_counts.items()},
        }
        return State(self.kind, self.version, arrays=arrays)

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        columns = schema.columns
        operands = state.array("operands", np.int64, None)
        statistics = state.array("statistics", np.float64, 3, len(operands))
        terms = state.array("terms", np.int64, None, 3)
        pairs = state.array("crosses", np.int64, None, 2)
        counted = state.array("counted", np.int64, None).tolist()
        numeric, categorical = _find_operand_columns(columns)
        state.require(
            {*operands} <= numeric and {*pairs.flat, *counted} <= categorical,
            "it refers to a column of the wrong type",
        )
        state.require(_is_scalable(statistics).all(), "'statistics' has an invalid scale")
        is_in_range = (terms >= 0) & (terms < [len(_OPERATIONS), len(operands), len(operands)])
        state.require(is_in_range.all(), "'terms' has an index that is out of range")
        sizes = [count_category_codes(column) for column in columns]
        crosses = []
        for position, (left, right) in enumerate(pairs.tolist()):
            keys = state.array(f"keys_{position}", np.int64, None)
            bounds = np.array([-1, *keys, sizes[left] * sizes[right]])
            state.require(
                len(keys) and (bounds[:-1] < bounds[1:]).all(),
                f"'keys_{position}' is empty, unsorted or out of range",
            )
            crosses.append(Cross(left, right, keys))
        log_counts = {i: state.array(f"log_counts_{i}", np.float64, sizes[i]) for i in counted}
        return cls(columns, Arithmetic(operands, statistics, terms), tuple(crosses), log_counts)


@attrs.frozen(kw_only=True)
class InteractionFeatures(FeatureGenerator):
    """Append arithmetic on numeric columns, crosses of categorical columns, and category counts.

    The candidates are the sums, differences, products and ratios of the most important numeric
    columns, and the crosses of the most important categorical ones. Those that best fit the
    residuals of an additive model are selected. Columns with many categories get their counts.

    Args:
        max_interactions: The maximum number of arithmetic and crossed columns.

    Examples:
        >>> from kodachi_preprocess import InteractionFeatures
        >>> a, b = np.random.default_rng(0).normal(size=(2, 500))
        >>> frame = pl.DataFrame({"a": a, "b": b, "y": a * b})
        >>> model = kd.pipeline(InteractionFeatures(max_interactions=1), "linear")
        >>> kd.fit(model, frame, target="y").predictor.transformers[0].columns[-1].name
        'a * b'
    """

    stored_name: ClassVar[str] = "kodachi_preprocess.InteractionFeatures"
    max_interactions: int = attrs.field(default=32, validator=whole(0))

    def _fit(self, data: Dataset, context: Context) -> tuple[InteractionEncoder, list[AnyArray]]:
        features, sample = data.features, data
        if data.n_rows > _MAX_SEARCH_ROWS:
            rows = context.rng().choice(data.n_rows, _MAX_SEARCH_ROWS, replace=False)
            sample = data.take(np.sort(rows))
        arithmetic, pairs = _search_interactions(sample, self.max_interactions, context)
        crosses = context.map(lambda pair: _fit_cross(features, *pair), pairs)
        encoder = InteractionEncoder(
            features.columns,
            arithmetic,
            tuple(cross for cross in crosses if len(cross.keys)),
            _compute_log_counts(features),
        )
        return encoder, encoder.generate_values(features, context)


def _find_operand_columns(columns: Sequence[Column]) -> tuple[set[int], set[int]]:
    """Return the indices of the numeric columns and those of the categorical ones."""
    return (
        {index for index, column in enumerate(columns) if column.kind in ("number", "duration")},
        {index for index, column in enumerate(columns) if column.kind in ("category", "boolean")},
    )


def _search_interactions(
    data: Dataset, max_count: int, context: Context
) -> tuple[Arithmetic, list[tuple[int, int]]]:
    """Return the selected arithmetic, and the pairs of columns to cross."""
    features = data.features
    numeric, categorical = _find_operand_columns(features.columns)

    def bin_column(index: int) -> Indices:
        if index in categorical:
            return get_category_codes(features, index)
        return bin_by_quantile(features.get_stored_column(index))

    residuals = Residuals(build_responses(data, _MAX_SEARCH_CLASSES), data.mass)
    binned = context.map(bin_column, range(features.n_columns))
    ranking = np.argsort(-fit_main_effects(residuals, binned, context), kind="stable").tolist()
    arithmetic = _enumerate_arithmetic(data, [index for index in ranking if index in numeric])
    crossed = [index for index in ranking if index in categorical][:_MAX_CATEGORICAL_OPERANDS]
    pairs = list(itertools.combinations(sorted(crossed), 2))
    candidates = [
        *(np.unique_inverse(_compute_pair_keys(features, *pair))[1] for pair in pairs),
        *context.map(bin_by_quantile, arithmetic.compute_values(features, 0, data.n_rows)),
    ]
    is_selected = np.zeros(len(candidates), np.bool_)
    is_selected[select_candidates(residuals, candidates, max_count, context)] = True
    return (
        attrs.evolve(arithmetic, terms=arithmetic.terms[is_selected[len(pairs) :]]),
        list(itertools.compress(pairs, is_selected)),
    )


def _enumerate_arithmetic(data: Dataset, ranking: Sequence[int]) -> Arithmetic:
    """Return every operation on every pair of the first non-constant columns in `ranking`."""
    described = ((i, _compute_statistics(data.features.column(i), data.mass)) for i in ranking)
    scalable = (item for item in described if _is_scalable(item[1]))
    statistics = dict(sorted(itertools.islice(scalable, _MAX_NUMERIC_OPERANDS)))
    pairs = itertools.combinations(range(len(statistics)), 2)
    terms = [(code, *pair) for pair in pairs for code in range(len(_OPERATIONS))]
    return Arithmetic(
        np.array([*statistics], np.int64),
        np.array([*statistics.values()]).reshape(-1, 3).T.copy(),
        np.array(terms, np.int64).reshape(-1, 3),
    )


def _compute_statistics(values: Floats, weights: Floats) -> Floats:
    """Return the minimum, mean and standard deviation of the finite values."""
    is_finite = np.isfinite(values)
    values, weights = values[is_finite], weights[is_finite]
    if not len(values) or values.min() == values.max():
        return np.zeros(3)
    magnitude = np.abs(values).max()
    scaled = values / magnitude  # so that squares neither overflow nor underflow
    mean = np.average(scaled, weights=weights)
    deviation = np.sqrt(np.average((scaled - mean) ** 2, weights=weights))
    return np.array([values.min(), mean * magnitude, deviation * magnitude])


def _is_scalable(statistics: Floats) -> AnyArray:
    minimums, means, deviations = statistics
    with np.errstate(over="ignore", invalid="ignore"):
        divisors = np.array([means - minimums, deviations])
    return np.asarray((np.isfinite(divisors) & (divisors > 0)).all(axis=0))


def _compute_pair_keys(features: Features, left: int, right: int) -> Indices:
    stride = count_category_codes(features.columns[right])
    return get_category_codes(features, left) * stride + get_category_codes(features, right)


def _fit_cross(features: Features, left: int, right: int) -> Cross:
    keys, counts = np.unique(_compute_pair_keys(features, left, right), return_counts=True)
    frequent = np.sort(np.argsort(-counts, kind="stable")[:_MAX_CROSS_CATEGORIES])
    return Cross(left, right, keys[frequent[counts[frequent] >= _MIN_CROSS_CATEGORY_ROWS]])


def _compute_log_counts(features: Features) -> dict[int, Floats]:
    """Return the log row count of each category, for the columns with many categories."""
    log_counts = {}
    for index, column in enumerate(features.columns):
        if len(column.categories) < _MIN_COUNTED_CATEGORIES:
            continue
        codes = get_category_codes(features, index)
        counts = np.bincount(codes, minlength=count_category_codes(column))
        if np.count_nonzero(counts[:-1]) >= _MIN_COUNTED_CATEGORIES:
            # A category that only other folds have must equal an unseen one, which is missing.
            log_counts[index] = np.log(np.where(counts > 0, counts, max(counts[-1], 1)))
    return log_counts
