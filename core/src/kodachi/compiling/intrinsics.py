"""The `@intrinsic` decorator, and intrinsics for scalars, memory access and indirect calls.

An intrinsic emits LLVM IR for an operation that Numba does not expose. Only kernels can call one.
Vector instructions are in `kodachi.compiling.simd`.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, cast

import numpy as np
lazy from llvmlite import ir
lazy from numba import extending, typeof, types
lazy from numba.core import cgutils

from kodachi.compiling.fingerprint import Compilable, compute_fingerprint
from kodachi.compiling.kernels import Kernel, inline

CACHE_LINE_BYTES = 64

# The operands of `llvm.prefetch` after the address: read access, maximum locality, data cache.
_PREFETCH_HINTS = (0, 3, 1)


class Intrinsic(Compilable):
    """A Numba intrinsic that does not import Numba until a kernel uses it."""

    def __init__(self, definition: FunctionType) -> None:
        self._definition = definition

    @functools.cached_property
    def fingerprint(self) -> str:
        return compute_fingerprint(self._definition)

    @functools.cached_property
    def numba_object(self) -> Any:
        return extending.intrinsic(self._definition)


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define an intrinsic, like `numba.extending.intrinsic` but without importing Numba.

    Args:
        definition: Takes the typing context and the argument types, and returns a signature and
            a code generator. Its module should import Numba and llvmlite with `lazy import`.

    Returns:
        A function that only kernels can call.

    Examples:
        >>> from kodachi.compiling import intrinsic, kernel
        >>> @intrinsic
        ... def count_set_bits(typing_context, value):
        ...     return value(value), lambda context, builder, _, args: builder.ctpop(args[0])
        >>> kernel(lambda value: count_set_bits(value))(0b1011)
        3
    """
    return cast("Callable[..., Any]", Intrinsic(cast("FunctionType", definition)))


# Scalars


@inline
def to_int64(number: Any) -> int:
    """Convert to int64. Numba's `int` preserves uint64, and uint64 + int64 promotes to float64.

    Args:
        number: A signed or unsigned number.

    Returns:
        The number as a signed integer.

    Examples:
        >>> from kodachi.compiling import kernel, to_int64
        >>> kernel(lambda count: to_int64(count) - 5)(np.uint64(3))
        -2
    """
    return int(np.int64(number))


@intrinsic
def get_bit_length(typing_context: Any, number: Any) -> Any:
    """Return `int.bit_length`, computed with a count-leading-zeros instruction.

    Args:
        number: A non-negative integer.

    Examples:
        >>> from kodachi.compiling import get_bit_length, kernel
        >>> kernel(lambda number: get_bit_length(number))(255)
        8
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        leading_zeros = builder.ctlz(args[0], context.get_constant(types.boolean, False))
        return builder.sub(leading_zeros.type(64), leading_zeros)

    return types.int64(types.int64), generate_code


@intrinsic
def select_branchless(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if condition else if_false` as a conditional move, never a branch.

    Args:
        condition: A Boolean that the branch predictor would often mispredict.
        if_true: The result if `condition` is true.
        if_false: The result otherwise, cast to the type of `if_true`.

    Examples:
        >>> from kodachi.compiling import kernel, select_branchless
        >>> kernel(lambda a, b: select_branchless(a < b, a, b))(4, 2)
        2
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = builder.select(*args)
        result.set_metadata("unpredictable", builder.module.add_metadata([]))
        return result

    return if_true(types.boolean, if_true, if_true), generate_code


# Memory access


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Start loading an array element into the CPU cache.

    Args:
        array: A contiguous array, or an integer address, which is treated as a byte array.
        index: The flat index of the element. An out-of-range index is harmless.

    Returns:
        None.

    Examples:
        >>> from kodachi.compiling import kernel, prefetch
        >>> kernel(lambda values: prefetch(values, 16))(np.zeros(32))
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(array, types.Integer):
            data = builder.inttoptr(args[0], ir.IntType(8).as_pointer())
        else:
            data = context.make_array(array)(context, builder, args[0]).data
        emit_prefetch(builder, builder.gep(data, [args[1]]))
        return context.get_dummy_value()

    return types.void(array, types.int64), generate_code


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """Emit a prefetch of `pointer`, for use in an intrinsic's code generator."""
    address = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    operands = [address, *map(ir.IntType(32), _PREFETCH_HINTS)]
    function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
    builder.call(function, operands)


@intrinsic
def load_element(typing_context: Any, address: Any, index: Any, dtype: Any) -> Any:
    """Return an element of the array at a raw address, without bounds checking.

    Args:
        address: The integer address of element 0.
        index: The index of the element.
        dtype: The NumPy scalar type of the elements.

    Examples:
        >>> from kodachi.compiling import kernel, load_element
        >>> values = np.array([1.5, 2.5])
        >>> kernel(lambda address: load_element(address, 1, np.float64))(values.ctypes.data)
        2.5
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = builder.inttoptr(args[0], context.get_value_type(dtype.dtype).as_pointer())
        return builder.load(builder.gep(data, [args[1]]))

    return dtype.dtype(address, types.int64, dtype), generate_code


@intrinsic
def slice_unchecked(typing_context: Any, array: Any, start: Any, length: Any) -> Any:
    """Return the view `array[start:start + length]` without clamping the slice to the array.

    The end of the slice is checked only under `NUMBA_BOUNDSCHECK=1`.

    Args:
        array: A contiguous 1-D array. The view does not keep it alive.
        start: The index of the first element.
        length: The number of elements.

    Examples:
        >>> from kodachi.compiling import kernel, slice_unchecked
        >>> kernel(lambda values: slice_unchecked(values, 2, 3)[0])(np.arange(10))
        2
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = context.make_array(array)(context, builder, args[0])
        if context.enable_boundscheck:
            stop, limit = builder.add(*args[1:]), builder.add(source.nitems, args[1].type(1))
            cgutils.do_boundscheck(context, builder, stop, limit)
        view = context.make_array(array)(context, builder)
        context.populate_array(
            view,
            data=builder.gep(source.data, [args[1]]),
            shape=[args[2]],
            strides=source.strides,
            itemsize=source.itemsize,
            meminfo=None,
        )
        return view._getvalue()

    return array(array, types.int64, types.int64), generate_code


@intrinsic
def allocate_stack_array(typing_context: Any, length: Any, dtype: Any) -> Any:
    """Allocate a small uninitialized array on the calling function's stack.

    LLVM knows that no other array aliases it, so it can vectorize a loop that writes to it and
    gathers from other arrays.

    Args:
        length: The number of elements, a compile-time constant.
        dtype: The NumPy scalar type of the elements.

    Returns:
        A 1-D array that is valid until the calling function returns.

    Examples:
        >>> from kodachi.compiling import allocate_stack_array, kernel
        >>> kernel(lambda: len(allocate_stack_array(256, np.uint32)))()
        256
    """
    if not isinstance(length, types.IntegerLiteral):
        return None
    array_type = types.Array(dtype.dtype, 1, "C")

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = cgutils.alloca_once(
            builder, context.get_data_type(dtype.dtype), length.literal_value
        )
        return _build_array(context, builder, array_type, data, length.literal_value)

    return array_type(length, dtype), generate_code


@intrinsic
def allocate_stack_floats(typing_context: Any, length: Any) -> Any:
    """Allocate float64 zeros on the calling function's stack, aligned to a cache line.

    No other array aliases them, so LLVM keeps a short array in registers.

    Args:
        length: The number of elements, a compile-time constant.

    Returns:
        A 1-D array that is valid until the calling function returns.

    Examples:
        >>> from kodachi.compiling import allocate_stack_floats, kernel
        >>> kernel(lambda: allocate_stack_floats(4)[3])()
        0.0
    """
    if not isinstance(length, types.IntegerLiteral):
        return None
    array_type = types.float64[::1]

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        buffer_type = ir.ArrayType(ir.DoubleType(), length.literal_value)
        buffer = cgutils.alloca_once(builder, buffer_type)
        buffer.align = CACHE_LINE_BYTES
        builder.store(buffer_type(None), buffer)
        data = cgutils.gep(builder, buffer, 0, 0)
        return _build_array(context, builder, array_type, data, length.literal_value)

    return array_type(length), generate_code


def _build_array(context: Any, builder: Any, array_type: Any, data: Any, length: int) -> Any:
    """Emit a contiguous 1-D array that points to `data` and has no reference count."""
    array = context.make_array(array_type)(context, builder)
    item_bytes = context.get_abi_sizeof(context.get_data_type(array_type.dtype))
    size, stride = (context.get_constant(types.intp, value) for value in (length, item_bytes))
    context.populate_array(
        array, data=data, shape=[size], strides=[stride], itemsize=stride, meminfo=None
    )
    return array._getvalue()


# Indirect calls


def get_kernel_address(kernel: Kernel, *examples: object) -> int:
    """Compile a kernel and return its function pointer, for `call_address`.

    A caller that takes the pointer as an argument is compiled once for all callees.

    Args:
        kernel: The callee.
        *examples: Values with the types of the callee's arguments.

    Returns:
        The address of the machine code, valid in this process only.

    Examples:
        >>> from kodachi.compiling import get_kernel_address, kernel
        >>> get_kernel_address(kernel(lambda x: 2 * x), 0.0) > 0
        True
    """
    signature = tuple(map(typeof, examples))
    kernel.addressable_dispatcher.compile(signature)
    result = kernel.addressable_dispatcher.overloads[signature]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


@intrinsic
def call_address(typing_context: Any, address: Any, arguments: Any, result_like: Any) -> Any:
    """Call a kernel through its function pointer, and propagate its exceptions.

    Args:
        address: The result of `get_kernel_address`.
        arguments: A tuple with exactly the types that the callee was compiled for.
        result_like: A value with the callee's return type.

    Returns:
        The callee's result.

    Examples:
        >>> from kodachi.compiling import call_address, get_kernel_address, kernel
        >>> double = kernel(lambda x: 2 * x)
        >>> call = kernel(lambda address, x: call_address(address, (x,), 0.0))
        >>> call(get_kernel_address(double, 0.0), 1.5)
        3.0
    """
    result_type = types.unliteral(result_like)
    argument_types = [types.unliteral(argument) for argument in arguments]

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convention = context.call_conv
        pointer_type = convention.get_function_type(result_type, argument_types).as_pointer()
        callee = builder.inttoptr(args[0], pointer_type)
        status, result = convention.call_function(
            builder, callee, result_type, argument_types, cgutils.unpack_tuple(builder, args[1])
        )
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return result

    return result_type(address, arguments, result_like), generate_code
