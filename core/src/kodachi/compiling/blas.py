"""Direct BLAS calls from kernels, where `np.dot` can neither read submatrices nor accumulate."""

import functools
from typing import Any

lazy from llvmlite import ir
lazy from numba import types
lazy from numba.core import cgutils
lazy from numba.extending import get_cython_function_address

from kodachi.compiling.intrinsics import intrinsic


@functools.cache
def get_blas_address(name: str) -> int:
    """Return the address of a routine in SciPy's BLAS, for `call_blas`.

    It is valid in this process only, so a kernel must take it as an argument to stay cacheable.

    Args:
        name: The routine's name, such as "dgemm".

    Examples:
        >>> from kodachi.compiling import get_blas_address
        >>> get_blas_address("sgemm") > 0
        True
    """
    return int(get_cython_function_address("scipy.linalg.cython_blas", name))


@intrinsic
def call_blas(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call a BLAS subroutine, passing each argument by reference.

    Args:
        address: The result of `get_blas_address`.
        arguments: A tuple of integers, character codes, and floats and arrays of the routine's
            precision.

    Returns:
        None.

    Examples:
        >>> from kodachi.compiling import call_blas, get_blas_address, kernel
        >>> double = kernel(lambda dscal, x: call_blas(dscal, (len(x), 2.0, x, 1)))
        >>> values = np.ones(2)
        >>> double(get_blas_address("dscal"), values)
        >>> values
        array([2., 2.])
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = []
        unpacked = cgutils.unpack_tuple(builder, values[1])
        for numba_type, value in zip(arguments, unpacked, strict=True):
            if isinstance(numba_type, types.Array):
                pointers.append(context.make_array(numba_type)(context, builder, value).data)
                continue
            is_integer = isinstance(numba_type, types.Integer)
            scalar = builder.trunc(value, ir.IntType(32)) if is_integer else value
            pointers.append(cgutils.alloca_once_value(builder, scalar))
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), pointers)

    return types.void(address, arguments), generate_code
