"""Top-k selection with max-heaps, ordered by distance and then by row index."""

from typing import NamedTuple, Self

import numpy as np

from kodachi.arrays import Floats, Indices
from kodachi.compiling import inline, kernel

_NO_ROW = np.iinfo(np.int64).max


class NeighborHeaps(NamedTuple):
    """One max-heap per query, in arrays of shape (n_queries, k), until `sort_heaps` is called."""

    distances: Floats
    """Reduced distances."""
    rows: Indices

    @classmethod
    def allocate(cls, n_queries: int, k: int) -> Self:
        return cls(np.full((n_queries, k), np.inf), np.full((n_queries, k), _NO_ROW))

    def slice_queries(self, start: int, stop: int) -> NeighborHeaps:
        return NeighborHeaps(self.distances[start:stop], self.rows[start:stop])


@inline
def _is_nearer(distance: float, row: int, other_distance: float, other_row: int) -> bool:
    return (distance < other_distance) | ((distance == other_distance) & (row < other_row))


@inline
def _replace_root(distances: Floats, rows: Indices, size: int, distance: float, row: int) -> None:
    """Replace the farthest of the first `size` entries and sift the new one down."""
    parent, child = np.uint64(0), np.uint64(1)
    while child < np.uint64(size):
        sibling = child + np.uint64(child + np.uint64(1) < np.uint64(size))
        is_nearer = _is_nearer(distances[child], rows[child], distances[sibling], rows[sibling])
        child += np.uint64(is_nearer)
        if not _is_nearer(distance, row, distances[child], rows[child]):
            break
        distances[parent], rows[parent] = distances[child], rows[child]
        parent, child = child, child + child + np.uint64(1)
    distances[parent], rows[parent] = distance, row


@inline
def push_neighbor(heaps: NeighborHeaps, query: int, distance: float, row: int) -> None:
    """Insert `row` if it is among the k nearest rows of `query` so far."""
    distances, rows = heaps.distances[query], heaps.rows[query]
    if _is_nearer(distance, row, distances[0], rows[0]):
        _replace_root(distances, rows, len(rows), distance, row)


@kernel(allocates=False)
def sort_heaps(heaps: NeighborHeaps) -> None:
    """Heapsort each query's entries in place, nearest first."""
    for query in range(len(heaps.rows)):
        distances, rows = heaps.distances[query], heaps.rows[query]
        for last in range(len(rows) - 1, 0, -1):
            distance, row = distances[last], rows[last]
            distances[last], rows[last] = distances[0], rows[0]
            _replace_root(distances, rows, last, distance, row)
