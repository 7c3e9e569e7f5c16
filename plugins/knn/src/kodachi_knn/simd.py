"""Portable SIMD operations that both indexes use and that LLVM does not derive from loops."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
lazy from llvmlite import ir
lazy from numba import types

from kodachi.arrays import AnyArray
from kodachi.compiling import CACHE_LINE_BYTES, broadcast_scalar, intrinsic


def allocate_aligned(shape: tuple[int, ...], dtype: type[np.floating[Any]]) -> AnyArray:
    """Return zeros aligned to a cache line, so that no vector load spans two lines."""
    n_bytes = np.dtype(dtype).itemsize * math.prod(shape)
    buffer = np.zeros(n_bytes + CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[start : start + n_bytes].view(dtype).reshape(shape)


def emit_vector_pointer(builder: Any, data: Any, offset: Any, n_lanes: int) -> Any:
    """Emit a pointer to `data[offset:offset + n_lanes]` as one vector."""
    vector_type = ir.VectorType(data.type.pointee, n_lanes)
    return builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer())


def make_threshold_mask(n_lanes: int) -> Callable[[AnyArray, float], np.uint64]:
    """Return an intrinsic `f(values, threshold)` that compares the first `n_lanes` values.

    Bit `i` of its result is set unless `values[i] > threshold`, so it is set for NaN.
    """

    @intrinsic
    def compute_mask(typing_context: Any, values: Any, threshold: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data = context.make_array(values)(context, builder, arguments[0]).data
            pointer = emit_vector_pointer(builder, data, ir.IntType(64)(0), n_lanes)
            vector = builder.load(pointer, align=4)
            thresholds = broadcast_scalar(builder, arguments[1], n_lanes)
            flags = builder.fcmp_unordered("<=", vector, thresholds)
            return builder.zext(builder.bitcast(flags, ir.IntType(n_lanes)), ir.IntType(64))

        return types.uint64(values, values.dtype), generate_code

    return compute_mask


@intrinsic
def pop_lowest_bit(typing_context: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of `mask`, and `mask` with that bit cleared."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (value,) = arguments
        index = builder.cttz(value, context.get_constant(types.boolean, True))
        remaining = builder.and_(value, builder.sub(value, value.type(1)))
        return context.make_tuple(builder, signature.return_type, [index, remaining])

    return types.Tuple([types.int64, types.uint64])(types.uint64), generate_code
