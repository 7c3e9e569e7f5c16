"""Stable sort of a node's rows by feature rank.

A sort key is a uint64 with the rank in its upper 32 bits and the row's position in its lower 32.
"""

import numpy as np
from numpy.typing import NDArray

from kodachi.compiling import LANES, count_below, get_bit_length, inline, kernel

type UInt32Array = NDArray[np.uint32]
type SortKeys = NDArray[np.uint64]

_MAX_DIGIT_BITS = 11
RADIX_COUNTER_COUNT = 2**_MAX_DIGIT_BITS
_POSITION_BITS = 7
_MAX_COUNTING_SORT_ROWS = 2**_POSITION_BITS
MAX_SHORT_RANK = 2 ** (32 - _POSITION_BITS) - 1
"""The maximum rank that fits in 32 bits together with a `_POSITION_BITS` position."""


@inline
def make_key(rank: int | np.uint32, position: int) -> np.uint64:
    return (np.uint64(rank) << np.uint64(32)) | np.uint64(position)


@inline
def get_key_rank(key: np.uint64) -> np.uint32:
    return np.uint32(key >> np.uint64(32))


@inline
def get_key_position(key: np.uint64) -> np.uint32:
    return np.uint32(key)


@inline
def sort_ranks(
    ranks: UInt32Array, max_rank: int, keys: SortKeys, scratch: SortKeys, counters: UInt32Array
) -> None:
    """Write the sorted keys of `ranks`, which are at most `max_rank`, to `keys`."""
    if len(ranks) <= _MAX_COUNTING_SORT_ROWS and max_rank <= MAX_SHORT_RANK:
        _sort_by_counting(ranks, keys, counters)
    else:
        _radix_sort(ranks, max_rank, keys, scratch, counters)


@inline
def _sort_by_counting(ranks: UInt32Array, keys: SortKeys, short_keys: UInt32Array) -> None:
    """Enumeration sort: a key's index is the count of smaller keys. Quadratic but branchless."""
    count = len(ranks)
    for lane in range(LANES):
        short_keys[np.uint64(count + lane)] = 0xFFFFFFFF
    for position in range(count):
        short_keys[position] = (ranks[position] << _POSITION_BITS) | position
    for position in range(count):
        destination, start = np.uint64(0), 0
        while start < count:
            destination += count_below(short_keys, start, short_keys[position])
            start += LANES
        keys[destination] = make_key(ranks[position], position)


@kernel(allocates=False)
def _radix_sort(
    ranks: UInt32Array, max_rank: int, keys: SortKeys, scratch: SortKeys, counters: UInt32Array
) -> None:
    """LSD radix sort, with narrower digits for fewer rows."""
    count, bits = len(ranks), get_bit_length(max_rank | 1)
    max_digit_bits = min(_MAX_DIGIT_BITS, get_bit_length(count) + 1)
    n_passes = (bits + max_digit_bits - 1) // max_digit_bits
    digit_bits = (bits + n_passes - 1) // n_passes
    mask = np.uint64((1 << digit_bits) - 1)
    if n_passes % 2:  # so that the last pass ends in `keys`
        keys, scratch = scratch, keys
    for position in range(count):
        keys[position] = make_key(ranks[position], position)
    for pass_index in range(n_passes):
        shift = np.uint64(32 + pass_index * digit_bits)
        for digit in range(1 << digit_bits):
            counters[digit] = 0
        for position in range(count):
            counters[(keys[position] >> shift) & mask] += 1
        offset = np.uint32(0)
        for digit in range(1 << digit_bits):
            counters[digit], offset = offset, np.uint32(offset + counters[digit])
        for position in range(count):
            key = keys[position]
            destination = counters[(key >> shift) & mask]
            counters[(key >> shift) & mask] = destination + 1
            scratch[destination] = key
        keys, scratch = scratch, keys
