"""Selects and builds the search index. All indexes return the same rows."""

from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from kodachi.arrays import Codes, Indices
from kodachi.compiling import inline, kernel
from kodachi.runtime import Context
from kodachi_knn.brute_force import BruteForceIndex
from kodachi_knn.distance import Points
from kodachi_knn.kd_tree import KDTreeIndex
from kodachi_knn.top_k import NeighborHeaps

type Algorithm = Literal["auto", "brute", "kd_tree"]

_KD_TREE_BASE_ROWS = 500  # the break-even row count, which doubles with each dimension
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio


class NeighborIndex(Protocol):
    def search(self, queries: Points, k: int, context: Context) -> NeighborHeaps:
        """Return the `k` nearest rows of each query, nearest first."""
        ...


def build_index(
    train: Points, max_neighbors: int, algorithm: Algorithm, context: Context
) -> NeighborIndex:
    rows = drop_excess_duplicates(train, max_neighbors)
    n_numeric, n_categorical = train.numeric.shape[1], train.codes.shape[1]
    if algorithm == "auto":
        algorithm = "kd_tree" if is_kd_tree_faster(len(rows), n_numeric, n_categorical) else "brute"
    index_class = KDTreeIndex if algorithm == "kd_tree" and n_numeric else BruteForceIndex
    return index_class.build(train, rows, context)


def is_kd_tree_faster(n_rows: int, n_numeric: int, n_categorical: int) -> bool:
    """Return whether a k-d tree beats brute force in its worst case, independent columns."""
    return n_numeric > 0 and n_rows >= _KD_TREE_BASE_ROWS << (n_numeric + 2 * n_categorical)


def drop_excess_duplicates(points: Points, k: int) -> Indices:
    """Return the indices of the rows that are preceded by fewer than `k` identical rows.

    Identical rows tie for every query, and ties are broken by row index, so later copies are never
    neighbors. Dropping them keeps a table with many duplicates as fast to search as any other.
    """
    hash_table = np.zeros(2 << points.n_rows.bit_length(), np.int32)
    copy_counts, selected = np.zeros(points.n_rows, np.int32), np.empty(points.n_rows, np.int64)
    bits, hashes = points.numeric.view(np.uint64), np.empty(points.n_rows, np.uint32)
    return selected[: _select_rows(points, bits, k, hashes, hash_table, copy_counts, selected)]


@inline
def _update_hash(state: np.uint64, value: np.uint64) -> np.uint64:
    product = (state ^ value ^ (value >> np.uint64(32))) * _HASH_MULTIPLIER
    return product ^ (product >> np.uint64(29))


@inline
def _is_duplicate(points: Points, row: int, other: int) -> bool:
    n_differences = 0
    for column in range(points.numeric.shape[1]):
        n_differences += points.numeric[row, column] != points.numeric[other, column]
    for column in range(points.codes.shape[1]):
        n_differences += points.codes[row, column] != points.codes[other, column]
    return n_differences == 0


@kernel(allocates=False)
def _select_rows(
    points: Points,
    bits: NDArray[np.uint64],
    k: int,
    hashes: NDArray[np.uint32],
    hash_table: Codes,
    copy_counts: Codes,
    selected: Indices,
) -> int:
    """Fill `selected` and return its length.

    `hash_table` uses linear probing, and stores the row index + 1 of each first occurrence.
    """
    for row in range(len(hashes)):
        state = _HASH_MULTIPLIER
        for column in range(bits.shape[1]):
            state = _update_hash(state, bits[row, column])
        for column in range(points.codes.shape[1]):
            state = _update_hash(state, np.uint64(points.codes[row, column]))
        hashes[row] = state >> np.uint64(16)
    n_selected, slot_mask = 0, len(hash_table) - 1
    for row in range(len(hashes)):
        slot, first_row = np.int64(hashes[row]) & slot_mask, row
        while hash_table[slot]:
            other = hash_table[slot] - 1
            if hashes[other] == hashes[row] and _is_duplicate(points, row, other):
                first_row = other
                break
            slot = (slot + 1) & slot_mask
        hash_table[slot] = first_row + 1
        copy_counts[first_row] += 1
        selected[n_selected] = row
        n_selected += copy_counts[first_row] <= k
    return n_selected
