"""Builds a node's cumulative gradient histograms, and its sibling's by histogram subtraction."""

import numpy as np

from kodachi.arrays import AnyArray, Bytes
from kodachi.compiling import inline
from kodachi.trees import PackedGradients, add_rows, cumulate
from kodachi_boosting.parallel import StatePointer
from kodachi_boosting.workspace import IN_BAG, NO_NODE


@inline
def build_partial_histograms(pointer: StatePointer, shard: int) -> None:
    """Add one shard's rows of the current node to this worker's partial histograms."""
    state = pointer[0]
    data, workspace, worker = state.data, state.workspace, state.tree_group.worker_index
    arguments, partial = workspace.arguments[0], workspace.partial_histograms[worker]
    if workspace.partial_build_ids[worker] != arguments.build_id:
        workspace.partial_build_ids[worker] = arguments.build_id
        node = state.trees[arguments.tree, arguments.node]
        _clear_histograms(partial, data.columns, workspace.is_splittable[node.histogram_index])
    row_range = workspace.row_ranges[shard, arguments.node, IN_BAG]
    rows, panel_width = workspace.row_indices[row_range[0] : row_range[1]], data.panels.shape[2]
    for panel in range(len(data.panels)):
        histograms = partial[panel * panel_width : (panel + 1) * panel_width]
        add_rows(data.panels[panel], np.int64(0), rows, workspace.packed_gradients, histograms)


@inline
def finalize_histograms(pointer: StatePointer, block: int) -> None:
    """Compute the cumulative histograms of one column block, for the current node and its sibling.

    The node's come from the partial histograms if there are any, and otherwise from its rows. On
    entry, the sibling's histograms must hold those of the parent.
    """
    state = pointer[0]
    data, workspace, arguments = state.data, state.workspace, state.workspace.arguments[0]
    start, stop = workspace.block_offsets[block], workspace.block_offsets[block + 1]
    nodes, panel_width = state.trees[arguments.tree], data.panels.shape[2]
    histograms = workspace.histograms[nodes[arguments.node].histogram_index]
    is_splittable = workspace.is_splittable[nodes[arguments.node].histogram_index]
    panel, packed = data.panels[start // panel_width], workspace.packed_gradients
    _clear_histograms(histograms[start:stop], data.columns[start:stop], is_splittable[start:stop])
    for shard in range(0 if arguments.has_partial_histograms else len(workspace.row_ranges)):
        row_range = workspace.row_ranges[shard, arguments.node, IN_BAG]
        rows = workspace.row_indices[row_range[0] : row_range[1]]
        add_rows(panel, start % panel_width, rows, packed, histograms[start:stop])
    n_partials = len(workspace.partial_histograms) if arguments.has_partial_histograms else 0
    for column in range(start, stop):
        if not is_splittable[column]:
            continue
        histogram = histograms[column, : data.columns[column].n_bins]
        for worker in range(n_partials):
            if workspace.partial_build_ids[worker] == arguments.build_id:
                _add_histogram(histogram, workspace.partial_histograms[worker, column])
        cumulate(histogram)
        if arguments.sibling != NO_NODE:
            index = nodes[arguments.sibling].histogram_index
            _subtract_histogram(workspace.histograms[index, column, : len(histogram)], histogram)


@inline
def _clear_histograms(histograms: PackedGradients, columns: AnyArray, is_splittable: Bytes) -> None:
    for column in range(len(columns)):
        for index in range(columns[column].n_bins if is_splittable[column] else 0):
            histograms[column, index] = 0


@inline
def _add_histogram(histogram: PackedGradients, other: PackedGradients) -> None:
    for index in range(len(histogram)):
        histogram[index] += other[index]


@inline
def _subtract_histogram(histogram: PackedGradients, other: PackedGradients) -> None:
    for index in range(len(histogram)):
        histogram[index] -= other[index]
