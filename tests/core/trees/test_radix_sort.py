"""Tests the radix sort against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kodachi.compiling import kernel
from kodachi.trees.radix_sort import RADIX_COUNTER_COUNT, sort_ranks


@kernel(allocates=False)
def run_sort(ranks, max_rank, keys, scratch, counters):
    sort_ranks(ranks, max_rank, keys, scratch, counters)


@pytest.mark.parametrize("count", [1, 15, 16, 17, 128, 129, 5_000])
@given(bits=st.integers(0, 31))
def test_sort_ranks_is_stable(count, bits):
    ranks = np.random.default_rng(bits).integers(
        2**bits, size=count, endpoint=True, dtype=np.uint32
    )
    keys, scratch = np.empty((2, count), np.uint64)
    run_sort(ranks, 2**bits, keys, scratch, np.empty(RADIX_COUNTER_COUNT, np.uint32))
    assert np.array_equal(keys % 2**32, ranks.argsort(kind="stable"))
    assert np.array_equal(keys >> 32, np.sort(ranks))
