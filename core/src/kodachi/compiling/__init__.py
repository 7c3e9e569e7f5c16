"""Just-in-time compilation with Numba, behind a disk cache that tracks every dependency.

Importing this package, or a module of kernels, does not import Numba.
"""

from kodachi.compiling.blas import call_blas, get_blas_address
from kodachi.compiling.intrinsics import (
    CACHE_LINE_BYTES,
    allocate_stack_array,
    allocate_stack_floats,
    call_address,
    get_bit_length,
    get_kernel_address,
    intrinsic,
    load_element,
    prefetch,
    select_branchless,
    slice_unchecked,
    to_int64,
)
from kodachi.compiling.kernels import Kernel, compile_function, inline, kernel
from kodachi.compiling.parameterized import ParameterizedFunction
from kodachi.compiling.simd import (
    LANES,
    add_at,
    add_scaled,
    broadcast_scalar,
    count_below,
    exp,
    log,
    scale_to_fractions,
    use_widest_vectors,
)
from kodachi.compiling.tweedie import evaluate_tweedie

__all__ = [
    "CACHE_LINE_BYTES",
    "LANES",
    "Kernel",
    "ParameterizedFunction",
    "add_at",
    "add_scaled",
    "allocate_stack_array",
    "allocate_stack_floats",
    "broadcast_scalar",
    "call_address",
    "call_blas",
    "compile_function",
    "count_below",
    "evaluate_tweedie",
    "exp",
    "get_bit_length",
    "get_blas_address",
    "get_kernel_address",
    "inline",
    "intrinsic",
    "kernel",
    "load_element",
    "log",
    "prefetch",
    "scale_to_fractions",
    "select_branchless",
    "slice_unchecked",
    "to_int64",
    "use_widest_vectors",
]
