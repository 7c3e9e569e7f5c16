"""Branchless root-to-leaf traversal, for trees of any size.

| term | meaning |
|---|---|
| slot | a column that the trees read |
| key | a uint64 for a value: order-preserving for a number (0 if missing), or a category code |
| tile | the keys of a block of rows, of shape (n_rows, n_slots) |
| lane | one row in one tree; lanes advance in lockstep, so that their cache misses overlap |
| window | a bitset over 32 consecutive category codes, tested in one step |

If the trees list no category code above 62, a category's key is one-hot, and a split tests it
against a bitset in the same instructions as a threshold. Otherwise the key is the code, and a
missing value's is an unused code. A split whose categories span several windows then becomes a
radix trie of extra nodes, whose windows all link to the split's children.
"""

from typing import Any, NamedTuple

import numpy as np

from kodachi.arrays import AnyArray, Booleans, Codes, Floats, Indices, as_read_only
from kodachi.compiling import (
    CACHE_LINE_BYTES,
    allocate_stack_array,
    inline,
    kernel,
    prefetch,
    select_branchless,
    slice_unchecked,
)
from kodachi.data import ColumnTable, Features, copy_column, read_cell
from kodachi.trees.sparse_values import SparseValues
from kodachi.trees.tree_arrays import TreeArrays

type Unsigned = Any
"""Hot loops use unsigned indices, because Numba checks signed ones for wraparound."""

# `test` is a threshold's key, the bitset of one-hot keys that go left, or two 32-bit halves: a
# window's index and bitset, or a trie node's shift and mask. `link` holds the first child in its
# low half, then the flags and the slot. A leaf is its own first child, so further steps leave a
# finished row unchanged.
_NODE = np.dtype([("test", "u8"), ("link", "i8")], align=True)
_MISSING_RIGHT, _IS_WINDOW, _IS_TRIE, _IS_BITSET = 1 << 32, 1 << 33, 1 << 34, 1 << 35
_SLOT_SHIFT = 36
_UNLISTED_BIT = 63
_NUMBER, _CODE, _ONE_HOT = range(3)
_WINDOW_BITS, _INNER_TRIE_BITS = 5, 2
_NO_CODE = 2.0**31

_LANES = 256
_STEPS_PER_COMPACTION = 4
_FLOATS_PER_CACHE_LINE = CACHE_LINE_BYTES // 8
_TILE_CELLS = 1 << 18


class PackedTrees(NamedTuple):
    """Trees packed for traversal. Node indices are unchanged, and trie nodes are appended."""

    nodes: AnyArray
    columns: Indices
    """The column index of each slot, in ascending order."""
    key_kinds: Indices
    """Per slot, `_NUMBER`, `_CODE` or `_ONE_HOT`."""
    has_windows: bool
    starts: Indices
    first_output: Codes
    value: Floats
    """Has no columns if the trees have sparse values."""


def pack_trees(trees: TreeArrays) -> PackedTrees:
    has_categories = trees.category_starts[1:] > trees.category_starts[:-1]
    # Each column has two slot keys, numeric and categorical. Leaves take -2 and -1.
    slot_keys = 2 * trees.column + has_categories
    is_used = np.bincount(slot_keys + 2)[2:] > 0
    columns, is_categorical = np.divmod(np.flatnonzero(is_used), 2)
    has_windows = bool(trees.categories.max(initial=0) >= _UNLISTED_BIT)
    slots, n_used = np.cumsum(is_used) - 1, -1
    extra_capacity = 2 * len(trees.categories) * has_windows
    while n_used < 0:
        nodes = np.empty(trees.n_nodes + extra_capacity, _NODE)
        _pack_nodes(
            nodes, trees.starts, slot_keys, slots, trees.left, trees.threshold, trees.missing_left
        )
        n_used = (
            _pack_category_sets(nodes, trees.category_starts, trees.categories)
            if extra_capacity
            else len(nodes)
        )
        extra_capacity *= 2
    if not has_windows:
        _pack_bitsets(nodes, trees, np.flatnonzero(has_categories))
    is_sparse = isinstance(trees.stored_values, SparseValues)
    return PackedTrees(
        nodes[:n_used],
        columns,
        is_categorical * (_CODE if has_windows else _ONE_HOT),
        has_windows,
        trees.starts,
        trees.first_output,
        as_read_only(np.empty((trees.n_nodes, 0))) if is_sparse else trees.value,
    )


def _pack_bitsets(nodes: AnyArray, trees: TreeArrays, splits: Indices) -> None:
    bits = 1 << trees.categories.astype(np.uint64)
    listed = np.bitwise_or.reduceat(bits, trees.category_starts[splits])
    nodes["test"][splits] = np.where(trees.missing_left[splits], ~listed, listed)
    nodes["link"][splits] = nodes["link"][splits] & ~_MISSING_RIGHT | _IS_BITSET


@inline
def encode_key(value: float, kind: int) -> Unsigned:
    if kind == _ONE_HOT:
        bit = np.int64(value if (value >= 0) & (value < _UNLISTED_BIT) else _UNLISTED_BIT)
        return np.uint64(1 << bit)
    if kind == _CODE:
        return np.uint64(np.int64(value if (value >= 0) & (value < _NO_CODE) else _NO_CODE))
    bits = np.float64(value + 0.0).view(np.int64)  # adding 0 turns -0 into 0
    return np.uint64(bits ^ (bits >> 63 | -(2**63)) if value == value else 0)


@inline
def step_down(
    nodes: AnyArray, index: Unsigned, tile: AnyArray, offset: Unsigned, has_windows: bool
) -> Unsigned:
    """Return the next node for the row at flat `offset` in `tile`."""
    test, link = nodes[index]["test"], nodes[index]["link"]
    slot = np.uint64(link) >> np.uint64(_SLOT_SHIFT)
    key, missing_right = tile.flat[offset + slot], np.uint64(link & _MISSING_RIGHT != 0)
    # Subtracting 1 wraps a missing value's key from the minimum to the maximum.
    # A one-hot key increases a bitset only if it is not in it.
    bitset = test & np.uint64(link << 64 - _SLOT_SHIFT >> 63)
    child = np.uint64((key - missing_right | bitset) > test)
    if has_windows:
        upper, one = test >> np.uint64(32), np.uint64(1)
        bit = test >> (key & np.uint64((1 << _WINDOW_BITS) - 1))
        window_child = bit & np.uint64(key >> np.uint64(_WINDOW_BITS) == upper) ^ missing_right
        trie_child = key >> (upper & np.uint64(63)) & test
        child = select_branchless(link & _IS_WINDOW != 0, window_child & one, child)
        child = select_branchless(link & _IS_TRIE != 0, trie_child, child)
    return np.uint32(np.uint64(link) + child)


@inline
def find_child(packed: PackedTrees, index: Unsigned, tile: AnyArray, row: Unsigned) -> Unsigned:
    """Return the child that `row` goes to, skipping trie nodes."""
    offset = row * np.uint64(tile.shape[1])
    child = step_down(packed.nodes, index, tile, offset, packed.has_windows)
    while child >= len(packed.value):
        child = step_down(packed.nodes, child, tile, offset, True)
    return child


@kernel(allocates=False)
def _pack_nodes(
    nodes: AnyArray,
    starts: Indices,
    slot_keys: Codes,
    slots: Indices,
    left: Codes,
    threshold: Floats,
    missing_left: Booleans,
) -> None:
    for tree in range(len(starts) - 1):
        for index in range(starts[tree], starts[tree + 1]):
            node = nodes[index]
            if slot_keys[index] < 0:
                node.test, node.link = -1, index
            else:
                missing_right = not missing_left[index]
                node.test = encode_key(threshold[index], _NUMBER) - np.uint64(missing_right)
                slot, child = slots[slot_keys[index]], starts[tree] + left[index]
                node.link = slot << _SLOT_SHIFT | _MISSING_RIGHT * missing_right | child


@kernel(allocates=False)
def _pack_category_sets(nodes: AnyArray, category_starts: Indices, categories: Codes) -> int:
    """Insert every category code. Return the node count, or -1 if `nodes` is too short."""
    n_used = len(category_starts) - 1
    for index in range(len(category_starts) - 1):
        codes = categories[category_starts[index] : category_starts[index + 1]]
        if len(codes) == 0:
            continue
        nodes[index].test = 0
        nodes[index].link |= _IS_WINDOW
        # The trie's root has a child for each window that the category set can occupy.
        max_windows = min(len(codes), (codes[-1] >> _WINDOW_BITS) - (codes[0] >> _WINDOW_BITS) + 1)
        first_bits = 1
        while 1 << first_bits < max_windows:
            first_bits += 1
        for code in codes:
            n_used = _insert_code(nodes, index, code, first_bits, n_used)
            if n_used < 0:
                return n_used
    return n_used


@inline
def _insert_code(nodes: AnyArray, index: int, code: int, n_bits: int, n_used: int) -> int:
    """Descend the trie from `index`, replacing a window for other codes with a trie node."""
    shift, window = _WINDOW_BITS, code >> _WINDOW_BITS
    while True:
        node, mask = nodes[index], (1 << n_bits) - 1
        test: Unsigned = np.int64(node.test)
        if not node.link & _IS_TRIE:
            if test == 0 or test >> 32 == window:
                node.test = test | window << 32 | 1 << (code - (window << _WINDOW_BITS))
                return n_used
            if n_used + mask >= len(nodes):
                return -1
            for extra in range(n_used, n_used + mask + 1):
                nodes[extra].test, nodes[extra].link = 0, node.link
            nodes[n_used + (test >> 32 << _WINDOW_BITS >> shift & mask)].test = test
            node.test = shift << 32 | mask
            node.link = node.link >> _SLOT_SHIFT << _SLOT_SHIFT | _IS_TRIE | n_used
            n_used += mask + 1
        index = (node.link & 0xFFFF_FFFF) + (code >> shift & mask)
        shift, n_bits = shift + n_bits, _INNER_TRIE_BITS


def get_max_block_rows(packed: PackedTrees) -> int:
    """Return a row count that amortizes loading each tree, while the tile fits in the L3 cache."""
    return max(_LANES, _TILE_CELLS // max(len(packed.columns), 16))


def build_key_tile(packed: PackedTrees, features: Features, start: int, count: int) -> AnyArray:
    tile = _allocate_tile(packed, count)
    _encode_rows(packed, features.table, start, tile)
    return tile


def _allocate_tile(packed: PackedTrees, n_rows: int) -> AnyArray:
    """Allocate at least one slot, because a leaf reads slot 0."""
    return np.empty((n_rows, len(packed.columns) or 1), np.uint64)


def add_leaf_values(packed: PackedTrees, features: Features, start: int, sums: Floats) -> None:
    """Add each tree's leaf value to `sums`, whose first row is row `start` of `features`."""
    _add_leaf_values(packed, build_key_tile(packed, features, start, len(sums)), sums)


def add_row_leaf_values(packed: PackedTrees, values: Floats, sums: Floats) -> None:
    _add_row_leaf_values(packed, values.take(packed.columns), _allocate_tile(packed, 1), sums)


def find_leaves(packed: PackedTrees, tree: int, features: Features, rows: Indices) -> Indices:
    leaves = np.empty(len(rows), np.int64)
    _find_leaves(
        packed, tree, features.table, as_read_only(rows), _allocate_tile(packed, _LANES), leaves
    )
    return leaves


@kernel(allocates=False)
def _encode_rows(packed: PackedTrees, table: ColumnTable, start: int, tile: AnyArray) -> None:
    values = allocate_stack_array(_LANES, np.float64)
    for offset in range(0, len(tile), _LANES):
        keys = tile[offset : offset + _LANES]
        for slot in range(len(packed.columns)):
            kind = packed.key_kinds[slot]
            copy_column(table, packed.columns[slot], start + offset, len(keys), values)
            for row in range(len(keys)):
                keys[row, slot] = encode_key(values[row], kind)


@inline
def _advance_lanes(
    nodes: AnyArray,
    tile: AnyArray,
    offsets: AnyArray,
    current: AnyArray,
    previous: AnyArray,
    has_windows: bool,
) -> None:
    """Take one step per lane. A constant `has_windows=False` removes the window tests."""
    for position in range(len(offsets)):
        parent = current[position]
        child = step_down(nodes, parent, tile, np.uint64(offsets[position]), has_windows)
        previous[position], current[position] = parent, child
        prefetch(nodes, child)  # this also prevents vectorization into gathers, which are slower


@inline
def _descend_to_leaves(
    packed: PackedTrees,
    tile: AnyArray,
    first_row: int,
    row_stride: int,
    n_lanes: int,
    node_indices: AnyArray,
) -> None:
    """Advance the first `n_lanes` of `node_indices` to their leaves.

    Lane `i` reads row `first_row + i * row_stride` of `tile`.
    """
    lanes, offsets = (
        allocate_stack_array(_LANES, np.uint32),
        allocate_stack_array(_LANES, np.uint32),
    )
    current, previous = (
        allocate_stack_array(_LANES, np.uint32),
        allocate_stack_array(_LANES, np.uint32),
    )
    count = np.uint64(n_lanes)
    for lane in range(count):
        lanes[lane], current[lane] = lane, node_indices[lane]
    while count:
        active_offsets = slice_unchecked(offsets, 0, count)
        for position in range(count):
            offsets[position] = (first_row + lanes[position] * row_stride) * tile.shape[1]
        for _ in range(_STEPS_PER_COMPACTION):
            if packed.has_windows:
                _advance_lanes(packed.nodes, tile, active_offsets, current, previous, True)
            else:
                _advance_lanes(packed.nodes, tile, active_offsets, current, previous, False)
        # Compact the active lanes, dropping those that reached a leaf.
        n_active = np.uint64(0)
        for position in range(count):
            lane, index = lanes[position], current[position]
            node_indices[lane], lanes[n_active], current[n_active] = index, lane, index
            n_active += np.uint64(index != previous[position])
        count = n_active


@inline
def _add_leaf_value(packed: PackedTrees, tree: int, leaf: Unsigned, sums: Floats) -> None:
    first = np.uint64(packed.first_output[tree])
    if packed.value.shape[1] == 1:
        sums[first] += packed.value[leaf, 0]
    else:
        for output in range(packed.value.shape[1]):
            sums[first + np.uint64(output)] += packed.value[leaf, output]


@kernel(allocates=False)
def _add_leaf_values(packed: PackedTrees, tile: AnyArray, sums: Floats) -> None:
    node_indices = allocate_stack_array(_LANES, np.uint32)
    for tree in range(len(packed.first_output)):
        for start in range(0, len(sums), _LANES):
            count = min(_LANES, len(sums) - start)
            for lane in range(count):
                node_indices[lane] = packed.starts[tree]
            _descend_to_leaves(packed, tile, start, 1, count, node_indices)
            for output in range(0, packed.value.shape[1], _FLOATS_PER_CACHE_LINE):
                for lane in range(count):
                    prefetch(packed.value, node_indices[lane] * packed.value.shape[1] + output)
            for lane in range(count):
                _add_leaf_value(packed, tree, node_indices[lane], sums[np.uint64(start + lane)])


@kernel(allocates=False)
def _add_row_leaf_values(packed: PackedTrees, values: Floats, tile: AnyArray, sums: Floats) -> None:
    """Predict one row, with one lane per tree."""
    node_indices, n_trees = allocate_stack_array(_LANES, np.uint32), len(packed.first_output)
    for slot in range(len(values)):
        tile[0, slot] = encode_key(values[slot], packed.key_kinds[slot])
    for start in range(0, n_trees, _LANES):
        count = min(_LANES, n_trees - start)
        for lane in range(count):
            node_indices[lane] = packed.starts[start + lane]
        _descend_to_leaves(packed, tile, 0, 0, count, node_indices)
        for lane in range(count):
            _add_leaf_value(packed, start + lane, node_indices[lane], sums)


@kernel(allocates=False)
def _find_leaves(
    packed: PackedTrees,
    tree: int,
    table: ColumnTable,
    rows: Indices,
    tile: AnyArray,
    leaves: Indices,
) -> None:
    node_indices = allocate_stack_array(_LANES, np.uint32)
    for start in range(0, len(rows), _LANES):
        batch = rows[start : start + _LANES]
        for slot in range(len(packed.columns)):
            column, kind = packed.columns[slot], packed.key_kinds[slot]
            for lane in range(len(batch)):
                tile[lane, slot] = encode_key(read_cell(table, column, batch[lane]), kind)
        for lane in range(len(batch)):
            node_indices[lane] = packed.starts[tree]
        _descend_to_leaves(packed, tile, 0, 1, len(batch), node_indices)
        for lane in range(len(batch)):
            leaves[start + lane] = node_indices[lane]
