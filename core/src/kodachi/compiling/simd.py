"""SIMD building blocks for kernels: vector intrinsics, and `exp` and `log` that vectorize."""

import math
from typing import Any

import numpy as np
lazy from llvmlite import ir
lazy from numba import types

from kodachi.compiling.intrinsics import intrinsic
from kodachi.compiling.kernels import inline

LANES = 16
"""The number of uint32 values in a 512-bit vector."""

_FLOAT64_LANE_COUNTS = (1, 2, 4, 8)

_FUSED_MULTIPLY_ADD = ("contract",)
_LN2 = math.log(2)
_MAX_EXP_ARGUMENT = 700.0
# Taylor coefficients, highest power first, for Horner's method.
_EXP_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(11, -1, -1))
_ATANH_COEFFICIENTS = tuple(2 / power for power in range(15, 0, -2))
_MANTISSA_BITS = 52
# Adding this rounds a float64 to an integer and leaves that integer in the low mantissa bits.
_ROUNDING_BIAS = 1.5 * 2**_MANTISSA_BITS
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


@intrinsic
def use_widest_vectors(typing_context: Any) -> Any:
    """Allow 512-bit vectors in the calling function. LLVM avoids them by default.

    Returns:
        None.

    Examples:
        >>> from kodachi.compiling import kernel, use_widest_vectors
        >>> kernel(lambda: use_widest_vectors())()
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        # llvmlite's `FunctionAttributes.add` accepts only attributes without a value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), generate_code


def broadcast_scalar(builder: Any, number: Any, lanes: int) -> Any:
    """Emit a splat, for use in an intrinsic's code generator.

    Args:
        builder: The llvmlite `IRBuilder`.
        number: The scalar IR value.
        lanes: The vector length.

    Returns:
        The IR vector with `number` in every lane.

    Examples:
        >>> from llvmlite import ir
        >>> from kodachi.compiling import broadcast_scalar
        >>> function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "example")
        >>> builder = ir.IRBuilder(function.append_basic_block())
        >>> print(broadcast_scalar(builder, ir.DoubleType()(1.0), 4).type)
        <4 x double>
    """
    int32 = ir.IntType(32)
    vector = builder.insert_element(ir.VectorType(number.type, lanes)(None), number, int32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(int32, lanes)(None))


@intrinsic
def count_below(typing_context: Any, keys: Any, start: Any, pivot: Any) -> Any:
    """Return how many of `keys[start:start + LANES]` are less than `pivot`, in one comparison.

    Args:
        keys: A contiguous uint32 array with at least `start + LANES` elements.
        start: The index of the first key.
        pivot: The value to compare with.

    Examples:
        >>> from kodachi.compiling import LANES, count_below, kernel
        >>> kernel(lambda keys: count_below(keys, 0, 5))(np.arange(LANES, dtype=np.uint32))
        5
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = ir.VectorType(ir.IntType(32), LANES)
        data = builder.gep(context.make_array(keys)(context, builder, args[0]).data, [args[1]])
        vector = builder.load(builder.bitcast(data, vector_type.as_pointer()), align=4)
        is_below = builder.icmp_unsigned("<", vector, broadcast_scalar(builder, args[2], LANES))
        bit_mask = builder.bitcast(is_below, ir.IntType(LANES))
        return builder.ctpop(builder.zext(bit_mask, ir.IntType(64)))

    return types.uint64(keys, types.int64, types.uint32), generate_code


@intrinsic
def add_scaled(typing_context: Any, out: Any, base: Any, step: Any, scale: Any, length: Any) -> Any:
    """Compute `out = base + step * scale` (AXPY) on contiguous float64 arrays.

    Args:
        out: The output array.
        base: The array to add to.
        step: The array to scale.
        scale: The scalar factor.
        length: The number of elements, a compile-time constant.

    Returns:
        None.

    Examples:
        >>> from kodachi.compiling import add_scaled, kernel
        >>> out = np.ones(2)
        >>> kernel(lambda out, step: add_scaled(out, out, step, 0.5, 2))(out, np.array([2.0, 4.0]))
        >>> out
        array([2., 3.])
    """

    def emit_operation(builder: Any, base: Any, step: Any, scale: Any, offset: int) -> Any:
        return builder.fadd(base, builder.fmul(step, scale))

    return _define_elementwise(emit_operation, out, (base, step), length)


@intrinsic
def add_at(typing_context: Any, out: Any, sums: Any, index: Any, amount: Any, length: Any) -> Any:
    """Compute `out = sums`, then `out[index] += amount`, as a masked add over the whole array.

    Args:
        out: The contiguous float64 output array.
        sums: The contiguous float64 input array, which may be `out`.
        index: The index of the element to increment.
        amount: The increment.
        length: The number of elements, a compile-time constant.

    Returns:
        None.

    Examples:
        >>> from kodachi.compiling import add_at, kernel
        >>> sums = np.zeros(3)
        >>> kernel(lambda sums: add_at(sums, sums, 1, 2.5, 3))(sums)
        >>> sums
        array([0. , 2.5, 0. ])
    """

    def emit_operation(builder: Any, sums: Any, index: Any, amount: Any, offset: int) -> Any:
        lane_indices = sums.type([float(offset + lane) for lane in range(sums.type.count)])
        mask = builder.fcmp_ordered("==", lane_indices, index)
        return builder.fadd(sums, builder.select(mask, amount, sums.type(None)))

    return _define_elementwise(emit_operation, out, (sums,), length, n_scalars=2)


@intrinsic
def scale_to_fractions(typing_context: Any, out: Any, sums: Any, scale: Any, length: Any) -> Any:
    """Compute `out = clip(sums * scale, 0, 1)` on contiguous float64 arrays.

    Args:
        out: The output array.
        sums: The input array.
        scale: The scalar factor.
        length: The number of elements, a compile-time constant.

    Returns:
        None.

    Examples:
        >>> from kodachi.compiling import kernel, scale_to_fractions
        >>> sums = np.array([-1.0, 1.0, 3.0])
        >>> kernel(lambda sums: scale_to_fractions(sums, sums, 0.5, 3))(sums)
        >>> sums
        array([0. , 0.5, 1. ])
    """

    def emit_operation(builder: Any, sums: Any, scale: Any, offset: int) -> Any:
        fractions = builder.fmul(sums, scale)
        for comparison, limit in ((">", 0.0), ("<", 1.0)):
            bound = fractions.type([limit] * fractions.type.count)
            is_in_range = builder.fcmp_ordered(comparison, fractions, bound)
            fractions = builder.select(is_in_range, fractions, bound)
        return fractions

    return _define_elementwise(emit_operation, out, (sums,), length)


def _define_elementwise(
    emit_operation: Any, out: Any, inputs: tuple[Any, ...], length: Any, n_scalars: int = 1
) -> Any:
    """Return the signature and code generator of `f(out, *inputs, *scalars, length)`.

    The vector instructions are explicit because Numba does not vectorize a loop that it unrolls.
    """
    if not isinstance(length, types.IntegerLiteral):
        return None

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        buffers = [
            context.make_array(array_type)(context, builder, array).data
            for array_type, array in zip((out, *inputs), args, strict=False)
        ]
        scalars = args[len(buffers) : -1]
        offset = 0
        while offset < length.literal_value:
            lanes = max(n for n in _FLOAT64_LANE_COUNTS if offset + n <= length.literal_value)
            pointer_type = ir.VectorType(ir.DoubleType(), lanes).as_pointer()
            destination, *sources = (
                builder.bitcast(builder.gep(buffer, [ir.IntType(64)(offset)]), pointer_type)
                for buffer in buffers
            )
            operands = [builder.load(source, align=8) for source in sources]
            operands += [broadcast_scalar(builder, scalar, lanes) for scalar in scalars]
            builder.store(emit_operation(builder, *operands, offset), destination, align=8)
            offset += lanes
        return context.get_dummy_value()

    return types.none(out, *inputs, *[types.float64] * n_scalars, length), generate_code


@inline(fastmath=_FUSED_MULTIPLY_ADD)
def exp(x: float) -> float:
    """Return e^x to about 1e-13, by range reduction: e^x = 2^k × e^remainder.

    Args:
        x: The exponent, which is clipped to ±700.

    Examples:
        >>> from kodachi.compiling import exp, kernel
        >>> round(kernel(lambda x: exp(x))(1.0), 10)
        2.7182818285
    """
    x = min(max(x, -_MAX_EXP_ARGUMENT), _MAX_EXP_ARGUMENT)
    biased = x * (1 / _LN2) + _ROUNDING_BIAS
    remainder = x - (biased - _ROUNDING_BIAS) * _LN2
    series = 0.0
    for index in range(len(_EXP_COEFFICIENTS)):
        series = series * remainder + _EXP_COEFFICIENTS[index]
    exponent = np.float64(biased).view(np.int64) << _MANTISSA_BITS
    return np.int64(np.float64(series).view(np.int64) + exponent).view(np.float64)


@inline(fastmath=_FUSED_MULTIPLY_ADD)
def log(x: float) -> float:
    """Return ln x to about 1e-13. For x = 2^k × m, ln x = k ln 2 + 2 atanh((m - 1) / (m + 1)).

    Args:
        x: A positive number.

    Examples:
        >>> from kodachi.compiling import kernel, log
        >>> round(kernel(lambda x: log(x))(10.0), 10)
        2.302585093
    """
    bits = np.float64(x).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = np.int64(bits - (exponent << _MANTISSA_BITS)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for index in range(len(_ATANH_COEFFICIENTS)):
        series = series * (ratio * ratio) + _ATANH_COEFFICIENTS[index]
    return np.int32(exponent) * _LN2 + ratio * series
