"""Encoded feature columns, and zero-copy access to them from kernels."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from kodachi.arrays import AnyArray, Booleans, Floats, Indices, as_read_only
from kodachi.compiling import CACHE_LINE_BYTES, inline, load_element, prefetch
from kodachi.data.columns import Column
from kodachi.errors import DataError, format_unknown_name
from kodachi.runtime.forking import raise_if_forked


class ColumnTable(NamedTuple):
    """Pointers to feature columns, for kernels. Valid only while its `Features` is alive.

    Args:
        addresses: The memory address of each column.
        is_float32: Whether each column is float32 rather than float64.

    Examples:
        >>> from kodachi.data import Column
        >>> kd.Features([Column("x")], [np.zeros(3)]).table.is_float32
        array([False])
    """

    addresses: NDArray[np.uint64]
    is_float32: Booleans


class Features:
    """Immutable float columns, with NaN for missing values.

    Columns are stored separately, so that a frame's float columns need no copy.

    Args:
        columns: The description of each column.
        values: One array per column, or a matrix of shape (n_columns, n_rows).
        n_rows: The number of rows. Required only if there are no columns.
        raw_columns: The strings that the encoding loses, by column index: those of a text or
            identifier column, and a categorical column's unseen values (null in its other rows).

    Examples:
        >>> from kodachi.data import Column
        >>> kd.Features([Column("x")], [np.array([1.0, np.nan])]).column(0)
        array([ 1., nan])
    """

    def __init__(
        self,
        columns: Sequence[Column],
        values: Sequence[AnyArray] | AnyArray,
        n_rows: int | None = None,
        raw_columns: Mapping[int, pl.Series] | None = None,
    ) -> None:
        self.columns = tuple(columns)
        self.raw_columns = raw_columns or {}
        self.n_rows = len(values[0]) if n_rows is None else n_rows
        self._matrix: AnyArray | None = None
        if isinstance(values, np.ndarray):  # one conversion is faster than one per column
            self._matrix = _to_storage_dtype(values)
            self._values: list[AnyArray] = list(self._matrix)
            has_valid_shape = values.shape == (len(self.columns), self.n_rows)
        else:
            self._values = [_to_storage_dtype(array) for array in values]
            has_valid_shape = [array.shape for array in self._values] == [(self.n_rows,)] * len(
                self.columns
            )
        if not has_valid_shape or any(len(raw) != self.n_rows for raw in self.raw_columns.values()):
            raise DataError("Features need one array per column, all of the same length.")
        self._cache: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Drop the cache: it may hold addresses, which are invalid in another process.
        return Features, (self.columns, self._values, self.n_rows, self.raw_columns)

    @property
    def n_columns(self) -> int:
        """The number of columns."""
        return len(self.columns)

    def get_stored_column(self, index: int) -> AnyArray:
        """Return one column without a copy: float64, or float32 if that is lossless.

        Args:
            index: The column index.
        """
        return self._values[index]

    def column(self, index: int) -> Floats:
        """Return one column as read-only float64.

        Args:
            index: The column index.
        """
        return as_read_only(np.asarray(self._values[index], np.float64))

    def get_raw_column(self, index: int) -> pl.Series:
        """Return one column in its `Column.dtype`, with null for missing values.

        Text, identifiers and categories are strings, including those that were unseen at fit.
        Timestamps are in the time zone that the column had at fit.

        Args:
            index: The column index.
        """
        column, raw = self.columns[index], self.raw_columns.get(index)
        if column.time_zone:
            raise_if_forked()  # Polars converts time zones on its threads
        if raw is None:
            return column.decode(self._values[index])
        if column.is_category:
            raw = raw.zip_with(raw.is_not_null(), column.decode(self._values[index]))
        return raw.alias(column.name)

    def index(self, name: str) -> int:
        """Return the index of a column.

        Args:
            name: The column's name.

        Raises:
            DataError: If there is no such column.
        """
        names = [column.name for column in self.columns]
        if name not in names:
            raise DataError(format_unknown_name("column", name, names))
        return names.index(name)

    def matrix(self) -> Floats:
        """Return a new float64 array of shape (n_rows, n_columns)."""
        values = self._values if self._matrix is None else self._matrix
        return np.array(values, np.float64).reshape(self.n_columns, self.n_rows).T

    def take(self, rows: Indices) -> Features:
        """Return a copy of some rows.

        Args:
            rows: The row indices.
        """
        raw_columns = {index: raw.gather(rows) for index, raw in self.raw_columns.items()}
        if self._matrix is not None:
            return Features(self.columns, self._matrix.take(rows, axis=1), len(rows), raw_columns)
        values = [column_values[rows] for column_values in self._values]
        return Features(self.columns, values, len(rows), raw_columns)

    def select(self, indices: Sequence[int]) -> Features:
        """Return some columns, without a copy.

        Args:
            indices: The column indices.
        """
        columns = [self.columns[index] for index in indices]
        raw_columns = {
            new_index: self.raw_columns[index]
            for new_index, index in enumerate(indices)
            if index in self.raw_columns
        }
        return Features(
            columns, [self._values[index] for index in indices], self.n_rows, raw_columns
        )

    def shared[ResultT](self, key: Hashable, compute: Callable[[], ResultT]) -> ResultT:
        """Return `compute()`, memoized for all trees and candidates that use these features.

        Args:
            key: The cache key.
            compute: A function of the features and `key` only, never of target, weights or counts.
        """
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._cache:
                self._cache[key] = compute()
        result: ResultT = self._cache[key]
        return result

    @property
    def table(self) -> ColumnTable:
        """Pointers to the columns, for `read_cell`, `copy_column` and `copy_tile`."""
        return self.shared(ColumnTable, self._build_table)

    def _build_table(self) -> ColumnTable:
        if (matrix := self._matrix) is None:
            return ColumnTable(
                np.array([values.ctypes.data for values in self._values], np.uint64),
                np.array([values.itemsize == 4 for values in self._values], np.bool_),
            )
        offsets = np.arange(len(matrix), dtype=np.uint64) * (self.n_rows * matrix.itemsize)
        return ColumnTable(offsets + matrix.ctypes.data, np.full(len(matrix), matrix.itemsize == 4))


def _to_storage_dtype(array: AnyArray) -> AnyArray:
    return as_read_only(array if array.dtype == np.float32 else np.asarray(array, np.float64))


@inline
def read_cell(table: ColumnTable, column: int, row: int) -> float:
    """Return one feature value as float64. For use in kernels.

    Args:
        table: The feature columns.
        column: The column index.
        row: The row index.

    Examples:
        >>> from kodachi.compiling import kernel
        >>> from kodachi.data import read_cell
        >>> @kernel
        ... def read_first_value(table):
        ...     return read_cell(table, 0, 0)
    """
    if table.is_float32[column]:
        return np.float64(load_element(table.addresses[column], np.int64(row), np.float32))
    return np.float64(load_element(table.addresses[column], np.int64(row), np.float64))


@inline
def read_value_at(address: np.uint64, is_float32: bool, row: int) -> float:
    """Like `read_cell`, with the column lookup hoisted so that the caller's loop vectorizes."""
    if is_float32:
        return np.float64(load_element(address, np.int64(row), np.float32))
    return np.float64(load_element(address, np.int64(row), np.float64))


@inline
def prefetch_rows(table: ColumnTable, column: int, start: int, count: int) -> None:
    """Prefetch `count` rows of one column, starting at row `start`."""
    item_bytes = 4 if table.is_float32[column] else 8
    for line in range((count * item_bytes + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES):
        prefetch(table.addresses[column], start * item_bytes + line * CACHE_LINE_BYTES)


@inline
def copy_column(table: ColumnTable, column: int, start: int, count: int, out: AnyArray) -> None:
    """Copy consecutive rows of one column. For use in kernels.

    Args:
        table: The feature columns.
        column: The column index.
        start: The first row index.
        count: The number of rows.
        out: Receives the values in `out[:count]`.

    Examples:
        >>> from kodachi.compiling import kernel
        >>> from kodachi.data import copy_column
        >>> @kernel
        ... def copy_first_column(table, out):
        ...     copy_column(table, 0, 0, len(out), out)
    """
    address = table.addresses[column]
    if table.is_float32[column]:
        for offset in range(count):
            out[offset] = load_element(address, start + offset, np.float32)
    else:
        for offset in range(count):
            out[offset] = load_element(address, start + offset, np.float64)


@inline
def copy_tile(table: ColumnTable, start: int, count: int, tile: AnyArray) -> None:
    """Copy consecutive rows of every column. For use in kernels.

    Args:
        table: The feature columns.
        start: The first row index.
        count: The number of rows.
        tile: Receives the values in `tile[:n_columns, :count]`.

    Examples:
        >>> from kodachi.compiling import kernel
        >>> from kodachi.data import copy_tile
        >>> @kernel
        ... def copy_first_rows(table, tile):
        ...     copy_tile(table, 0, tile.shape[1], tile)
    """
    for column in range(len(table.addresses)):
        copy_column(table, column, start, count, tile[column])
