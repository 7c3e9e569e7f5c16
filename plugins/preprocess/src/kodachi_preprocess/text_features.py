"""Dense features of free text and of categories with many spellings."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple, Self

import attrs
import numpy as np
lazy from scipy import sparse

from kodachi.arrays import AnyArray, Indices
from kodachi.data import Column, Dataset, Features, Schema
from kodachi.errors import ExportError, format_names
from kodachi.graph import Expression
from kodachi.protocols import State
from kodachi.runtime import Context
from kodachi.settings import whole
from kodachi_preprocess.datetime_features import HOURS_BY_DAY_TYPE
from kodachi_preprocess.feature_generation import (
    AppendingTransformer,
    FeatureGenerator,
    Source,
    build_responses,
    get_category_codes,
)
from kodachi_preprocess.ngrams import (
    BUCKET_COUNT,
    STATISTIC_NAMES,
    Vocabulary,
    compute_statistics,
    count_terms,
)
from kodachi_preprocess.sparse_models import (
    compute_singular_vectors,
    cross_fit_ridge,
    split_for_cross_fitting,
)

# Spelling adds information only for categories with too few rows to be estimated on their own.
_MIN_RARE_CATEGORIES, _MAX_RARE_CATEGORY_ROWS = 30, 20
# Categories with fewer bytes of letters on average are codes, whose spelling means little.
_MIN_LETTER_BYTES = 4
_MAX_SAMPLED_CATEGORIES = 1_000
_MAX_SCORED_CLASSES = 32
_MAX_COMPONENTS = 1_000
_BLOCK_DOCUMENTS = 512


class TextProjection(NamedTuple):
    """A linear map from one column's TF-IDF vectors to its scores, then its SVD components."""

    vocabulary: Vocabulary
    coefficients: AnyArray
    score_count: int

    def compute_values(self, documents: Sequence[str]) -> AnyArray:
        projected = self.vocabulary.vectorize(count_terms(documents)) @ self.coefficients
        return np.hstack([projected, compute_statistics(documents)])

    def get_suffixes(self) -> list[str]:
        component_count = self.coefficients.shape[1] - self.score_count
        return [
            *(f"score {index}" for index in range(self.score_count)),
            *(f"component {index}" for index in range(component_count)),
            *STATISTIC_NAMES,
        ]


@attrs.frozen(eq=False, slots=False)
class TextEncoder(AppendingTransformer):
    """A fitted `TextFeatures`."""

    kind: ClassVar[str] = "text_features"
    version: ClassVar[int] = 1

    projections: dict[int, TextProjection] = attrs.field(repr=False)
    """By input column index."""

    def iter_generated_columns(self) -> Iterator[tuple[Column, Source]]:
        for index, projection in self.projections.items():
            for suffix in projection.get_suffixes():
                yield Column(f"{self.input_columns[index].name} {suffix}"), index

    def generate_values(self, features: Features, context: Context) -> list[AnyArray]:
        values: list[AnyArray] = []
        for index, projection in self.projections.items():
            documents, codes = _factorize_strings(features, index)
            blocks = context.map(projection.compute_values, _split_into_blocks(documents))
            width = projection.coefficients.shape[1] + len(STATISTIC_NAMES)
            values.extend(_expand_to_rows(blocks, codes, width))
        return values

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        if self.projections:
            names = format_names([columns[index].name for index in self.projections])
            raise ExportError(
                f"The component 'text_features' cannot be exported, and it reads {names}. Fit "
                "without it, as plain 'boosting' does, or exclude those columns with `ignore`."
            )
        return inputs

    def to_state(self) -> State:
        sources = [(index, item.score_count) for index, item in self.projections.items()]
        arrays: dict[str, AnyArray] = {"sources": np.array(sources, np.int64).reshape(-1, 2)}
        for index, (vocabulary, coefficients, _) in self.projections.items():
            arrays[f"buckets_{index}"] = vocabulary.buckets
            arrays[f"idf_{index}"] = vocabulary.idf
            arrays[f"coefficients_{index}"] = coefficients
        return State(self.kind, self.version, arrays=arrays)

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        projections = {}
        for index, score_count in state.array("sources", np.int64, None, 2).tolist():
            state.require(
                0 <= index < len(schema.columns)
                and schema.columns[index].kind in ("text", "category"),
                "'sources' refers to a column that is neither text nor categorical",
            )
            buckets = state.array(f"buckets_{index}", np.int32, None)
            idf = state.array(f"idf_{index}", np.float32, len(buckets))
            coefficients = state.array(f"coefficients_{index}", np.float32, len(buckets), None)
            state.require(
                ((buckets >= 0) & (buckets < BUCKET_COUNT) & (idf >= 1)).all(),
                f"'buckets_{index}' or 'idf_{index}' has a value that is out of range",
            )
            state.require(
                0 <= score_count <= coefficients.shape[1] <= _MAX_SCORED_CLASSES + _MAX_COMPONENTS,
                f"'coefficients_{index}' has an invalid number of columns",
            )
            projections[index] = TextProjection(Vocabulary(buckets, idf), coefficients, score_count)
        return cls(schema.columns, projections)


@attrs.frozen(kw_only=True)
class TextFeatures(FeatureGenerator):
    """Append dense features of the word and character n-grams of each text column.

    They are the scores of a ridge regression of the target on the TF-IDF vectors, a truncated SVD
    of those vectors, and the length and character class fractions. In a pipeline, the scores of the
    training rows are cross-fitted. A categorical column counts as text if it has 30 or more
    categories of at most 20 rows each, and they are words rather than codes.

    Args:
        n_components: The maximum number of SVD components for each column.

    Examples:
        >>> from kodachi_preprocess import TextFeatures
        >>> notes = [f"order {n} arrived {'late' if n % 2 else 'on time'}" for n in range(100)]
        >>> frame = pl.DataFrame({"note": notes, "refund": [n % 2 == 1 for n in range(100)]})
        >>> fitted = kd.fit(kd.pipeline(TextFeatures(), "logistic"), frame, target="refund")
        >>> fitted.predict_row({"note": "my order arrived late"})
        True
    """

    stored_name: ClassVar[str] = "kodachi_preprocess.TextFeatures"
    n_components: int = attrs.field(default=24, validator=whole(0, at_most=_MAX_COMPONENTS))

    def _fit(self, data: Dataset, context: Context) -> tuple[TextEncoder, list[AnyArray]]:
        features = data.features
        indices = [index for index in range(features.n_columns) if _has_text(features, index)]
        results = context.map(lambda index: self._fit_column(data, index, context), indices)
        projections = {index: result[0] for index, result in zip(indices, results, strict=True)}
        values = [column_values for _, matrix in results for column_values in matrix]
        return TextEncoder(features.columns, projections), values

    def _fit_column(
        self, data: Dataset, index: int, context: Context
    ) -> tuple[TextProjection, AnyArray]:
        documents, codes = _factorize_strings(data.features, index)
        blocks = _split_into_blocks(documents)
        vocabulary, matrix = _fit_tf_idf(blocks, context)
        statistics = np.vstack(context.map(compute_statistics, blocks))
        if not len(vocabulary.buckets):
            projection = TextProjection(vocabulary, np.empty((0, 0), np.float32), 0)
            return projection, _expand_to_rows([statistics], codes, statistics.shape[1])
        is_present = codes >= 0
        coefficients, scores = cross_fit_ridge(
            matrix,
            np.maximum(codes, 0),
            build_responses(data, _MAX_SCORED_CLASSES),
            data.mass * is_present,
            split_for_cross_fitting(data, context.rng()),
            context,
        )
        scores[:, ~is_present] = np.nan
        components = compute_singular_vectors(matrix, self.n_components, context)
        unsupervised = np.hstack([matrix @ components, statistics])
        return (
            TextProjection(vocabulary, np.hstack([coefficients, components]), len(scores)),
            np.vstack([scores, _expand_to_rows([unsupervised], codes, unsupervised.shape[1])]),
        )


def _has_text(features: Features, index: int) -> bool:
    column = features.columns[index]
    if column.kind == "text":
        return features.get_raw_column(index).count() > 0
    # The names of generated categories say nothing that their calendar fields do not.
    if len(column.categories) < _MIN_RARE_CATEGORIES or column.categories == HOURS_BY_DAY_TYPE:
        return False
    counts = np.bincount(get_category_codes(features, index))[: len(column.categories)]
    rare = np.flatnonzero((counts > 0) & (counts <= _MAX_RARE_CATEGORY_ROWS))
    sample = rare[:: len(rare) // _MAX_SAMPLED_CATEGORIES + 1]
    letters = "".join(filter(str.isalpha, "".join(column.categories[code] for code in sample)))
    has_words = len(letters.encode()) >= _MIN_LETTER_BYTES * len(sample)
    return len(rare) >= _MIN_RARE_CATEGORIES and has_words


def _factorize_strings(features: Features, index: int) -> tuple[list[str], Indices]:
    """Return a column's distinct strings, and each row's index into them, or -1 if missing."""
    categories = features.columns[index].categories
    if categories and index not in features.raw_columns:  # no unseen value: skip decoding
        distinct, inverse = np.unique_inverse(get_category_codes(features, index))
        strings = [categories[code] for code in distinct.tolist() if code < len(categories)]
        return strings, np.where(inverse < len(strings), inverse, -1)
    codes_by_string: dict[str, int] = {}
    codes = [
        -1 if string is None else codes_by_string.setdefault(string, len(codes_by_string))
        for string in features.get_raw_column(index).to_list()
    ]
    return list(codes_by_string), np.array(codes, np.intp)


def _split_into_blocks(documents: list[str]) -> list[list[str]]:
    starts = range(0, len(documents), _BLOCK_DOCUMENTS)
    return [documents[start : start + _BLOCK_DOCUMENTS] for start in starts]


def _fit_tf_idf(
    blocks: Sequence[list[str]], context: Context
) -> tuple[Vocabulary, sparse.csr_array]:
    counts = context.map(count_terms, blocks)
    vocabulary = Vocabulary.from_counts(counts)
    return vocabulary, sparse.vstack(context.map(vocabulary.vectorize, counts), format="csr")


def _expand_to_rows(blocks: Sequence[AnyArray], codes: Indices, width: int) -> AnyArray:
    """Return the documents' values with shape (`width`, n_rows). The code -1 selects NaN."""
    values = np.vstack([*blocks, np.full((1, width), np.nan, np.float32)])
    return values.T.take(codes, axis=1)
