"""Base classes of the transforms that keep their input columns and append generated ones."""

import abc
import functools
import hashlib
import threading
from collections.abc import Iterable, Sequence

import attrs
import numpy as np

from kodachi.arrays import AnyArray, Floats, Indices
from kodachi.data import Column, Dataset, Features
from kodachi.runtime import Context

type Source = int | tuple[int, ...]


@attrs.frozen(eq=False, slots=False)
class AppendingTransformer(abc.ABC):
    """A fitted transform whose output is its input followed by generated columns."""

    input_columns: tuple[Column, ...] = attrs.field(repr=False)

    @abc.abstractmethod
    def iter_generated_columns(self) -> Iterable[tuple[Column, Source]]:
        """Yield each generated column with its source columns."""

    @abc.abstractmethod
    def generate_values(self, features: Features, context: Context) -> Sequence[AnyArray]:
        """Return one array for each generated column."""

    @functools.cached_property
    def columns(self) -> tuple[Column, ...]:
        columns, names = list(self.input_columns), {column.name for column in self.input_columns}
        for column, _ in self.iter_generated_columns():
            name = column.name
            while name in names:
                name += "_"
            names.add(name)
            columns.append(attrs.evolve(column, name=name))
        return tuple(columns)

    @functools.cached_property
    def sources(self) -> tuple[Source, ...]:
        generated = (source for _, source in self.iter_generated_columns())
        return (*range(len(self.input_columns)), *generated)

    def apply(self, features: Features, context: Context) -> Features:
        if len(self.columns) == features.n_columns:
            return features
        return self.append_values(features, self.generate_values(features, context))

    def append_values(self, features: Features, generated: Sequence[AnyArray]) -> Features:
        values = [*map(features.get_stored_column, range(features.n_columns)), *generated]
        return Features(self.columns, values, features.n_rows, features.raw_columns)


@attrs.define
class _LatestFit:
    """A one-entry cache, so that refits to changing targets do not accumulate in memory."""

    lock: threading.Lock = attrs.Factory(threading.Lock)
    digest: bytes = b""
    result: tuple[AppendingTransformer, Features | None] | None = None


class FeatureGenerator(abc.ABC):
    """A hashable transform whose fit is shared by all pipelines that train on the same rows."""

    @abc.abstractmethod
    def _fit(
        self, data: Dataset, context: Context
    ) -> tuple[AppendingTransformer, Sequence[AnyArray]]:
        """Return the transformer and the generated values of the training rows."""

    def learn(self, data: Dataset, context: Context) -> AppendingTransformer:
        return self._fit(data.drawn(), context)[0]

    def learn_and_apply(
        self, data: Dataset, context: Context
    ) -> tuple[AppendingTransformer, Features]:
        latest, digest = data.features.shared(self, _LatestFit), _hash_fit_inputs(data, context)
        with latest.lock:
            if latest.result is None or latest.digest != digest:
                latest.result, latest.digest = self._fit_in_bag(data, context), digest
            transformer, outputs = latest.result
        return transformer, outputs or data.features

    def _fit_in_bag(
        self, data: Dataset, context: Context
    ) -> tuple[AppendingTransformer, Features | None]:
        """Return None for unchanged features, which would be a reference cycle in their cache."""
        in_bag = data.drawn()
        transformer, values = self._fit(in_bag, context)
        if not values:
            return transformer, None
        if in_bag is not data:
            all_values = np.array(transformer.generate_values(data.features, context))
            all_values[:, data.mass > 0] = values
            values = list(all_values)
        return transformer, transformer.append_values(data.features, values)


def _hash_fit_inputs(data: Dataset, context: Context) -> bytes:
    """Return a digest of everything but the features that determines a fit."""
    digest = hashlib.sha256(repr((context.seed, data.task, data.target.n_outputs)).encode())
    for array in (data.y, data.mass, data.groups, data.time):
        digest.update(b"none" if array is None else hashlib.sha256(array.tobytes()).digest())
    return digest.digest()


def get_category_codes(features: Features, index: int) -> Indices:
    """Return the codes of a categorical or Boolean column. The last code is for missing values."""
    missing_code = count_category_codes(features.columns[index]) - 1
    codes: Indices = np.fmin(features.get_stored_column(index), missing_code).astype(np.intp)
    return codes


def count_category_codes(column: Column) -> int:
    """Return the number of codes of a categorical or Boolean column, with the missing code."""
    return (len(column.categories) if column.is_category else 2) + 1


def build_responses(data: Dataset, max_classes: int) -> Floats:
    """Return the target, or indicators of the most frequent classes, one response per row."""
    if data.task == "regression":
        # Dividing by a power of two is exact, and keeps sums of squares finite.
        scaled: Floats = np.ldexp(data.y, -np.frexp(np.abs(data.y).max())[1])
        return scaled[np.newaxis]
    if data.target.n_outputs <= 2:
        return data.y[np.newaxis].astype(np.float64)
    frequencies = np.bincount(data.y, data.mass, data.target.n_outputs)
    labels = np.sort(np.argsort(-frequencies, kind="stable")[:max_classes])
    indicators: Floats = (data.y == labels[:, np.newaxis]).astype(np.float64)
    return indicators
