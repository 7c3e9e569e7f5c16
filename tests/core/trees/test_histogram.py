import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kodachi.arrays import as_read_only
from kodachi.compiling import kernel
from kodachi.runtime import Context
from kodachi.trees import (
    CELLS_PER_COLUMN,
    add_rows,
    arrange_in_panels,
    cumulate,
    partition_by_bin,
)


@kernel
def build_cumulative_histograms(panels, rows, gradients, histograms):
    width = panels.shape[2]
    for panel in range(len(panels)):
        add_rows(panels[panel], 0, rows, gradients, histograms[panel * width : (panel + 1) * width])
    for column in range(len(histograms)):
        cumulate(histograms[column])


@kernel
def run_partition(rows, bins, goes_left, scratch):
    return partition_by_bin(rows, bins, goes_left, scratch)


@given(st.integers(1, 700), st.integers(1, 70), st.integers(0, 99))
def test_add_rows_matches_bincount(n_rows, n_columns, seed):
    rng = np.random.default_rng(seed)
    by_column = rng.integers(0, 256, (n_columns + 2, n_rows), np.uint8)
    columns = rng.permutation(n_columns + 2)[:n_columns]
    rows = np.flatnonzero(rng.random(n_rows) < 0.6).astype(np.uint32)
    gradients = rng.integers(-1000, 1000, n_rows)
    actual = np.zeros((n_columns, CELLS_PER_COLUMN), np.int64)
    build_cumulative_histograms(
        arrange_in_panels(by_column, columns, Context()), rows, gradients, actual
    )
    expected = [np.bincount(by_column[c, rows], gradients[rows], 256).cumsum() for c in columns]
    np.testing.assert_array_equal(actual[:, :256], expected)


def test_add_rows_handles_every_panel_width():
    rng = np.random.default_rng(0)
    rows, gradients = np.arange(50, dtype=np.uint32), rng.integers(-1000, 1000, 50)
    for width in range(1, 70):
        panel = rng.integers(0, 256, (50, width), np.uint8)
        actual = np.zeros((width, CELLS_PER_COLUMN), np.int64)
        build_cumulative_histograms(as_read_only(panel[np.newaxis]), rows, gradients, actual)
        expected = [np.bincount(bins, gradients, 256).cumsum() for bins in panel.T]
        np.testing.assert_array_equal(actual[:, :256], expected)


@given(st.integers(0, 200), st.integers(0, 99))
def test_partition_by_bin_is_stable(n_rows, seed):
    rng = np.random.default_rng(seed)
    bins, goes_left = rng.integers(0, 256, 200, np.uint8), rng.integers(0, 2, 256, np.uint8)
    rows = rng.permutation(200)[:n_rows].astype(np.uint32)
    is_left = goes_left[bins[rows]] == 1
    expected = np.r_[rows[is_left], rows[~is_left]]
    assert run_partition(rows, bins, goes_left, np.empty_like(rows)) == is_left.sum()
    np.testing.assert_array_equal(rows, expected)
