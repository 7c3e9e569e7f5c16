"""The kernels that are specialized for a split criterion, whose functions they inline.

All other code calls them by address, so a new impurity recompiles nothing else.

| term | meaning |
|---|---|
| record | a row's sample weight and target |
| bucket | the totals of the rows in a range of ranks: criterion sums, weight sum, row count |
| remainder | the totals of the rows that a search skips, which is the node's minus all others |
| cost | weight sum times impurity |
| sweep | a scan that moves rows or buckets to the left child in order and scores each split |
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import attrs
import numpy as np

from kodachi.arrays import AnyArray, Codes, Floats
from kodachi.compiling import (
    Kernel,
    add_at,
    add_scaled,
    allocate_stack_floats,
    compile_function,
    get_kernel_address,
    inline,
    select_branchless,
    slice_unchecked,
    to_int64,
)
from kodachi.errors import PluginError
from kodachi.protocols import Criterion, Totals
from kodachi.trees.radix_sort import SortKeys, UInt32Array, get_key_position, get_key_rank

ROW_RECORD = np.dtype([("weight", np.float64), ("target", np.float64)], align=True)
BUCKET_EXTRA_CELLS = 2
MIN_BUCKET_CELLS = 2**16
"""The minimum bucket capacity of a thread. Algorithm choices use this constant and not the
actual capacity, so that results do not depend on the thread count.
"""
BUCKET_POSITION_OFFSET = 2**31
"""A sort key's position refers to a bucket from this value up, and to a row below it."""

_VECTOR_FLOATS = 8
_BUCKET_COPIES = 4
_NAN_IMPURITY_MESSAGE = (
    "The impurity returned NaN. It must be finite in every node, including where a class "
    "fraction is 0."
)


# These flags allow SIMD sums over classes. None of them assumes finite values.
FASTMATH = ("reassoc", "contract", "nsz")
_MAX_CLASSES_IN_REGISTERS = 32

gini_functions: weakref.WeakSet[Any] = weakref.WeakSet()
"""The functions that are declared to compute the Gini impurity."""


class NodeStatistics(NamedTuple):
    """The statistics of one node's rows."""

    records: AnyArray
    rows: UInt32Array
    auxiliary: Floats
    parameters: Floats
    buckets: Floats
    """Contiguous buckets. The first holds the totals of the whole node."""
    min_samples_leaf: int
    center: float
    cost: float


def make_sum_node(width: int, centered: bool, add: Any, impurity: Any) -> Callable[..., Any]:
    def sum_node(statistics: NodeStatistics) -> tuple[float, float]:
        """Write the node's totals to the first bucket, and return its center and cost."""
        center = weight = 0.0
        if centered:
            for position in range(len(statistics.records)):
                record = statistics.records[position]
                weight += record.weight
                center += record.weight * record.target
            center /= weight
        sums, weight = allocate_stack_floats(width), 0.0
        for position in range(len(statistics.records)):
            record = statistics.records[position]
            weight += record.weight
            add(
                sums,
                record.weight,
                record.target - center,
                statistics.auxiliary[statistics.rows[position]],
            )
        add_scaled(statistics.buckets, sums, sums, 0.0, width)
        statistics.buckets[width] = weight
        return center, np.float64(
            weight * impurity(statistics.parameters, Totals(sums, weight, center))
        )

    return sum_node


def make_fill_buckets(width: int, centered: bool, add: Any) -> Callable[..., Any]:
    stride, n_sums = width + BUCKET_EXTRA_CELLS, width + 1

    def fill_buckets(
        statistics: NodeStatistics,
        ranks: UInt32Array,
        positions: UInt32Array,
        max_rank: int,
        shift: int,
        nonempty: UInt32Array,
    ) -> int:
        """Accumulate rows into buckets, list the nonempty ones, and return their count.

        If `ranks` omits rows, `positions` lists the others, and bucket 0 gets the remainder.
        """
        n_omitted = len(statistics.records) - len(ranks)
        n_buckets, center = (
            get_bucket_index(max_rank, shift) + 1,
            statistics.center if centered else 0.0,
        )
        size = n_buckets * stride
        # With few buckets, consecutive rows use different copies, which breaks the store-to-load
        # dependency between their additions.
        uses_copies = _BUCKET_COPIES * size <= min(len(ranks), MIN_BUCKET_CELLS // 2)
        last_copy = _BUCKET_COPIES - 1 if uses_copies else 0
        buckets = slice_unchecked(statistics.buckets, stride, (last_copy + 1) * size)
        for cell in range(len(buckets)):
            buckets[cell] = 0.0
        for index in range(len(ranks)):
            position = positions[index] if n_omitted else np.uint32(index)
            record, auxiliary = (
                statistics.records[position],
                statistics.auxiliary[statistics.rows[position]],
            )
            offset = (index & last_copy) * size + get_bucket_index(ranks[index], shift) * stride
            bucket = slice_unchecked(buckets, offset, stride)
            # A narrow bucket is updated with one SIMD instruction.
            cells = allocate_stack_floats(_VECTOR_FLOATS) if stride <= _VECTOR_FLOATS else bucket
            add(slice_unchecked(cells, 0, width), record.weight, record.target - center, auxiliary)
            if stride <= _VECTOR_FLOATS:
                cells[width], cells[width + 1] = record.weight, 1.0
                add_scaled(bucket, bucket, cells, 1.0, stride)
            else:
                extra_cells = slice_unchecked(bucket, width, BUCKET_EXTRA_CELLS)
                increments = allocate_stack_floats(BUCKET_EXTRA_CELLS)
                increments[0], increments[1] = record.weight, 1.0
                add_scaled(extra_cells, extra_cells, increments, 1.0, BUCKET_EXTRA_CELLS)
        for copy in range(1, last_copy + 1):
            copy_cells = slice_unchecked(buckets, copy * size, size)
            for cell in range(size):
                buckets[cell] += copy_cells[cell]
        buckets[width + 1] += n_omitted
        n_nonempty = np.uint64(0)
        for bucket_index in range(n_buckets):
            nonempty[n_nonempty] = bucket_index
            n_nonempty += np.uint64(buckets[np.uint64(bucket_index * stride + width + 1)] > 0.0)
        if n_omitted:
            remainder = allocate_stack_floats(n_sums)
            for index in range(1, to_int64(n_nonempty)):
                bucket = slice_unchecked(buckets, nonempty[np.uint64(index)] * stride, stride)
                add_scaled(remainder, remainder, bucket, -1.0, n_sums)
            add_scaled(buckets, statistics.buckets, remainder, 1.0, n_sums)
        return to_int64(n_nonempty)

    return fill_buckets


@inline
def get_bucket_index(rank: int | np.uint32, shift: int) -> int:
    """Return 0 for a missing value. Every other bucket covers `2 ** shift` ranks."""
    return ((to_int64(rank) - 1) >> (shift & 63)) + 1


def make_order_buckets(width: int, order: Any) -> Callable[..., Any]:
    stride = width + BUCKET_EXTRA_CELLS

    def order_buckets(
        statistics: NodeStatistics, nonempty: UInt32Array, sort_values: Floats
    ) -> int:
        buckets = statistics.buckets
        node = Totals(slice_unchecked(buckets, 0, width), buckets[width], statistics.center)
        for index in range(len(nonempty)):
            bucket = slice_unchecked(buckets, (nonempty[index] + 1) * stride, stride)
            category = Totals(slice_unchecked(bucket, 0, width), bucket[width], statistics.center)
            sort_values[index] = order(statistics.parameters, category, node)
        return 0

    return order_buckets


def make_add_class(width: int) -> Callable[..., Any]:
    def add_class(sums: Floats, weight: float, target: float, auxiliary: Floats) -> None:
        """Store a whole vector: the sweep's vector load would stall after a scalar store."""
        add_at(sums, sums, target, weight, width)

    return add_class


def make_sweep(
    width: int, centered: bool, has_gain: bool, add: Any, admits: Any, impurity: Any, gain: Any
) -> Callable[..., Any]:
    stride = width + BUCKET_EXTRA_CELLS

    def sweep(statistics: NodeStatistics, keys: SortKeys, best_gain: float) -> tuple[float, int]:
        """Return the best gain above `best_gain` and the index of its last left key, or -1.

        Keys of equal rank stay in one child. Rows without a key stay in the right child.
        """
        buckets, parameters, center = (
            statistics.buckets,
            statistics.parameters,
            statistics.center if centered else 0.0,
        )
        left_sums, right_sums = allocate_stack_floats(width), allocate_stack_floats(width)
        left_weight, n_left, best_index = 0.0, 0, -1
        for index in range(len(keys)):
            position = get_key_position(keys[index])
            if position >= BUCKET_POSITION_OFFSET:
                bucket = slice_unchecked(
                    buckets, (position - BUCKET_POSITION_OFFSET + 1) * stride, stride
                )
                add_scaled(left_sums, left_sums, bucket, 1.0, width)
                left_weight += bucket[width]
                n_left += int(bucket[width + 1])
            else:
                record = statistics.records[position]
                add(
                    left_sums,
                    record.weight,
                    record.target - center,
                    statistics.auxiliary[statistics.rows[position]],
                )
                left_weight += record.weight
                n_left += 1
            if index + 1 < len(keys) and get_key_rank(keys[index + 1]) == get_key_rank(keys[index]):
                continue
            if n_left < statistics.min_samples_leaf:
                continue
            if len(statistics.records) - n_left < statistics.min_samples_leaf:
                break
            add_scaled(right_sums, buckets, left_sums, -1.0, width)
            left = Totals(left_sums, left_weight, center)
            right = Totals(right_sums, buckets[width] - left_weight, center)
            if not (left.mass > 0.0 and right.mass > 0.0):  # a difference can round to 0
                continue
            if not (admits(parameters, left) and admits(parameters, right)):
                continue
            if has_gain:
                split_gain = np.float64(gain(parameters, left, right))
            else:
                left_cost = left.mass * impurity(parameters, left)
                split_gain = statistics.cost - (
                    left_cost + right.mass * impurity(parameters, right)
                )
            if not split_gain <= best_gain:
                if np.isnan(split_gain):
                    raise PluginError(_NAN_IMPURITY_MESSAGE)
                best_gain, best_index = split_gain, index
        return best_gain, best_index

    return sweep


def make_gini_sweep(width: int) -> Callable[..., Any]:
    stride = width + BUCKET_EXTRA_CELLS

    @inline(fastmath=FASTMATH)
    def compute_dot(first: Floats, second: Floats) -> float:
        total = 0.0
        for code in range(width):
            total += first[code] * second[code]
        return total

    def sweep(statistics: NodeStatistics, keys: SortKeys, best_gain: float) -> tuple[float, int]:
        """Sweep like `make_sweep`, in a time per row that is independent of the class count.

        A child's Gini cost is `w - squares / w`, where `squares` sums its squared class weights.
        The right child's follows from the left's and from the dot product of left and node.
        """
        totals, left_sums = statistics.buckets, allocate_stack_floats(width)
        node_weight, node_squares = totals[width], compute_dot(totals, totals)
        min_left = statistics.min_samples_leaf
        max_left = len(statistics.records) - min_left
        left_weight, left_squares, product, n_left, best_index = 0.0, 0.0, 0.0, 0, -1
        for index in range(len(keys)):
            position = get_key_position(keys[index])
            if position >= BUCKET_POSITION_OFFSET:
                bucket = slice_unchecked(
                    totals, (position - BUCKET_POSITION_OFFSET + 1) * stride, stride
                )
                add_scaled(left_sums, left_sums, bucket, 1.0, width)
                left_squares = compute_dot(left_sums, left_sums)
                product = compute_dot(left_sums, totals)
                left_weight += bucket[width]
                n_left += int(bucket[width + 1])
            else:
                record = statistics.records[position]
                code, weight = np.uint32(record.target), record.weight
                left_squares += weight * (2.0 * left_sums[code] + weight)
                left_sums[code] += weight
                product += weight * totals[code]
                left_weight += weight
                n_left += 1
            right_weight = node_weight - left_weight
            # The limits bound the rounding error of a child that is a difference of large sums.
            purity = min(left_squares / left_weight, left_weight) + min(
                (node_squares - 2.0 * product + left_squares) / right_weight, right_weight
            )
            split_gain = purity - node_squares / node_weight
            next_key = keys[np.uint64(min(index + 1, len(keys) - 1))]
            is_boundary = (get_key_rank(next_key) != get_key_rank(keys[index])) | (
                index + 1 == len(keys)
            )
            is_allowed = (min_left <= n_left) & (n_left <= max_left)
            has_weight = (left_weight > 0.0) & (right_weight > 0.0)
            is_better = is_boundary & is_allowed & has_weight & (split_gain > best_gain)
            best_gain = select_branchless(is_better, split_gain, best_gain)
            best_index = select_branchless(is_better, index, best_index)
        return best_gain, best_index

    return sweep


def make_write_values(width: int, add: Any, value: Any) -> Callable[..., Any]:
    def write_values(
        statistics: NodeStatistics,
        left: Codes,
        row_ranges: tuple[UInt32Array, UInt32Array],
        table: Floats,
        weight: Floats,
        n_outputs: int,
    ) -> int:
        """Write each node's weight sum and value to the zero-initialized output arrays."""
        for node in range(len(left) - 1, -1, -1):
            cells = table[node]
            if left[node] > 0:
                add_scaled(cells, table[left[node]], table[left[node] + 1], 1.0, width)
                weight[node] = weight[left[node]] + weight[left[node] + 1]
                continue
            for position in range(row_ranges[0][node], row_ranges[1][node]):
                record, auxiliary = (
                    statistics.records[position],
                    statistics.auxiliary[statistics.rows[position]],
                )
                add(slice_unchecked(cells, 0, width), record.weight, record.target, auxiliary)
                weight[node] += record.weight
        sums = allocate_stack_floats(width)
        for node in range(len(left)):
            cells = table[node]
            for statistic in range(width):
                sums[statistic] = cells[statistic]
            value(
                statistics.parameters,
                Totals(sums, weight[node], 0.0),
                slice_unchecked(cells, 0, n_outputs),
            )
        return 0

    return write_values


def make_min_impurity(
    width: int, centered: bool, counts_classes: bool, add: Any, impurity: Any
) -> Callable[..., Any]:
    def min_impurity(statistics: NodeStatistics) -> float:
        """Return the minimum impurity of one row, a lower bound for any set by concavity."""
        minimum = np.inf
        for index in range(width if counts_classes else len(statistics.records)):
            sums, center = allocate_stack_floats(width), 0.0
            if counts_classes:
                sums[index] = 1.0
            else:
                target = statistics.records[index].target
                center = target if centered else 0.0
                add(sums, 1.0, target - center, statistics.auxiliary[statistics.rows[index]])
            minimum = min(
                minimum, np.float64(impurity(statistics.parameters, Totals(sums, 1.0, center)))
            )
        return minimum

    return min_impurity


def make_bound_buckets(
    width: int, counts_classes: bool, admits: Any, impurity: Any
) -> Callable[..., Any]:
    stride, has_two_classes = width + BUCKET_EXTRA_CELLS, counts_classes and width == 2

    @inline
    def compute_cost(parameters: Floats, side: Totals) -> float:
        return np.float64(side.mass * impurity(parameters, side)) if side.mass > 0.0 else 0.0

    def bound_buckets(
        statistics: NodeStatistics, nonempty: UInt32Array, min_impurity: float, bounds: Floats
    ) -> float:
        """Raise `bounds` to an upper bound on the gain of any split inside each bucket.

        Returns the best gain at a bucket boundary. Both bounds follow from concavity. A split costs
        at least the rows before the bucket, plus those after it, plus its own rows taken singly.
        With two classes, the tighter bound is the cheapest of four corners: before the bucket,
        after it, and after either one of its classes.
        """
        buckets, parameters, center = statistics.buckets, statistics.parameters, statistics.center
        left_sums, right_sums, corner = (
            allocate_stack_floats(width),
            allocate_stack_floats(width),
            allocate_stack_floats(2),
        )
        left_weight, n_left, best = 0.0, 0, -np.inf
        left_cost, right_cost = 0.0, statistics.cost
        for index in range(len(nonempty)):
            bucket = slice_unchecked(buckets, (nonempty[index] + 1) * stride, stride)
            min_cost = left_cost + (right_cost if has_two_classes else bucket[width] * min_impurity)
            for code in range(2 if has_two_classes else 0):
                corner[0], corner[1] = left_sums[0], left_sums[1]
                corner[code] += bucket[code]
                add_scaled(right_sums, buckets, corner, -1.0, 2)
                weight = left_weight + bucket[code]
                corner_cost = compute_cost(parameters, Totals(corner, weight, center))
                complement = Totals(right_sums, buckets[width] - weight, center)
                min_cost = min(min_cost, corner_cost + compute_cost(parameters, complement))
            add_scaled(left_sums, left_sums, bucket, 1.0, width)
            add_scaled(right_sums, buckets, left_sums, -1.0, width)
            left_weight += bucket[width]
            n_left += int(bucket[width + 1])
            n_right = len(statistics.records) - n_left
            left = Totals(left_sums, left_weight, center)
            right = Totals(right_sums, buckets[width] - left_weight if n_right else 0.0, center)
            left_cost, right_cost = compute_cost(parameters, left), compute_cost(parameters, right)
            split_gain = statistics.cost - (left_cost + right_cost)
            if np.isnan(split_gain):
                raise PluginError(_NAN_IMPURITY_MESSAGE)
            min_cost += 0.0 if has_two_classes else right_cost
            bounds[index] = max(bounds[index], statistics.cost - min_cost, split_gain)
            has_weight = left.mass > 0.0 and right.mass > 0.0
            is_allowed = has_weight and min(n_left, n_right) >= statistics.min_samples_leaf
            if is_allowed and admits(parameters, left) and admits(parameters, right):
                best = max(best, split_gain)
        return best

    return bound_buckets


class CriterionKernels(NamedTuple):
    """The addresses of the kernels that are compiled for one criterion."""

    sum_node: int
    fill_buckets: int
    order_buckets: int
    sweep: int
    write_values: int
    """0 if the values are sparse."""
    min_impurity: int
    bound_buckets: int


def has_incremental_sweep(criterion: Criterion) -> bool:
    """Return whether `criterion` is plain Gini on more classes than the generic sweep suits."""
    admits_any_child = criterion.admits is attrs.fields(Criterion).admits.default
    is_gini = criterion.counts_classes and criterion.impurity in gini_functions
    return is_gini and admits_any_child and not criterion.centred and criterion.width > 2


def compile_criterion(criterion: Criterion, is_sparse: bool = False) -> CriterionKernels:
    """Return the kernels of `criterion`. Its parameter values do not affect compilation."""
    required = (criterion.add, criterion.value, criterion.order, criterion.admits)
    functions: list[Any] = [
        *required,
        criterion.impurity or _return_no_impurity,
        criterion.gain or _return_no_gain,
    ]
    kernels = [compile_function(function, fastmath=FASTMATH, inline=True) for function in functions]
    return _compile_kernels(
        int(criterion.width),
        criterion.centred,
        criterion.counts_classes,
        has_incremental_sweep(criterion),
        is_sparse,
        *kernels,
    )


@inline
def _return_no_impurity(parameters: Floats, node: Totals) -> float:
    return -np.inf


@inline
def _return_no_gain(parameters: Floats, left: Totals, right: Totals) -> float:
    return 0.0


@functools.cache
def _compile_kernels(
    width: int,
    centered: bool,
    counts_classes: bool,
    is_incremental: bool,
    is_sparse: bool,
    *functions: Any,
) -> CriterionKernels:
    add, value, order, admits, impurity, gain = functions
    integers, floats, table = np.zeros(0, np.uint32), np.zeros(0), np.zeros((0, 0))
    keys, codes = np.zeros(0, np.uint64), np.zeros(0, np.int32)
    statistics = NodeStatistics(
        np.zeros(0, ROW_RECORD), integers, table, floats, floats, 0, 0.0, 0.0
    )

    def compile_address(function: Callable[..., Any], *examples: object) -> int:
        kernel = compile_function(function, fastmath=("nsz",), allocates=False, inline=True)
        return get_kernel_address(cast("Kernel", kernel), statistics, *examples)

    has_gain = gain is not _return_no_gain
    uses_simd = counts_classes and not centered and 2 < width <= _MAX_CLASSES_IN_REGISTERS
    sweep_add = inline(make_add_class(width)) if uses_simd else add
    sweep = (
        make_gini_sweep(width)
        if is_incremental
        else make_sweep(width, centered, has_gain, sweep_add, admits, impurity, gain)
    )
    return CriterionKernels(
        compile_address(make_sum_node(width, centered, add, impurity)),
        compile_address(
            make_fill_buckets(width, centered, add), integers, integers, 0, 0, integers
        ),
        compile_address(make_order_buckets(width, order), integers, floats),
        compile_address(sweep, keys, 0.0),
        0
        if is_sparse
        else compile_address(
            make_write_values(width, add, value), codes, (integers, integers), table, floats, 0
        ),
        compile_address(make_min_impurity(width, centered, counts_classes, add, impurity)),
        compile_address(
            make_bound_buckets(width, counts_classes, admits, impurity), integers, 0.0, floats
        ),
    )
