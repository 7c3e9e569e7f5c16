"""Type aliases for the arrays that cross protocol boundaries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Codes = NDArray[np.int32]
type Indices = NDArray[np.int64]
type Booleans = NDArray[np.bool_]
type Bytes = NDArray[np.uint8]
type AnyArray = NDArray[Any]


def as_read_only[ScalarT: np.generic](array: NDArray[ScalarT]) -> NDArray[ScalarT]:
    """Return a C-contiguous, read-only view of an array.

    Numba compiles separate specializations for writable and read-only arrays, so a kernel argument
    that is sometimes read-only should always be.

    Args:
        array: The array, which is copied only if it is not contiguous.

    Examples:
        >>> from kodachi.arrays import as_read_only
        >>> as_read_only(np.zeros(2)).flags.writeable
        False
    """
    view = np.ascontiguousarray(array)
    if view.flags.writeable:
        view = view.view()
        view.setflags(write=False)
    return view
