"""The `@kernel` and `@inline` decorators, and `compile_function` for user-defined functions."""

import functools
from collections.abc import Callable, Collection, Mapping
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, cast, overload

from kodachi.compiling.error_translation import format_compile_error, get_builtin_packages
from kodachi.compiling.fingerprint import (
    Compilable,
    compute_fingerprint,
    get_attribute_references,
    get_closure_references,
    get_global_references,
    needs_compilation,
    unwrap_dispatcher,
)
from kodachi.errors import CompileError
lazy from kodachi.compiling.dispatcher import create_dispatcher

# `error_model` removes the zero check from each division. The cfunc wrapper only adds compile time.
_DEFAULT_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_INLINE_OPTIONS = {"forceinline": True, "no_cpython_wrapper": True}

_kernels_by_fingerprint: dict[str, Kernel] = {}


class Kernel(Compilable):
    """A function that Numba compiles on its first call, from Python or from another kernel.

    The plain Python functions that it calls are compiled and inlined. Create one with `@kernel`,
    `@inline` or `compile_function`.

    Args:
        function: The Python function.
        options: Keyword arguments for `numba.njit`, including `fastmath`.

    Examples:
        >>> from kodachi.compiling import Kernel, kernel
        >>> square = kernel(lambda x: x * x)
        >>> isinstance(square, Kernel), square.function(3)
        (True, 9)
    """

    def __init__(self, function: FunctionType, options: Mapping[str, object]) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.package = (function.__module__ or "").partition(".")[0]
        self._options: dict[str, Any] = {**_DEFAULT_OPTIONS, **options}
        self._is_inline = "forceinline" in options

    @functools.cached_property
    def fingerprint(self) -> str:
        """The hash of the function, its references and the compiler options."""
        options = self._options | {"fastmath": sorted(self._options["fastmath"])}
        return compute_fingerprint(self.function, repr(sorted(options.items())))

    @functools.cached_property
    def numba_object(self) -> Any:
        """The Numba dispatcher."""
        dispatcher = self._create_dispatcher(self.fingerprint, not self._is_inline)
        return vars(self).setdefault("numba_object", dispatcher)  # racing threads must share one

    @functools.cached_property
    def addressable_dispatcher(self) -> Any:
        """A Numba dispatcher that has machine code, which an inline function otherwise lacks."""
        if not self._is_inline:
            return self.numba_object
        dispatcher = self._create_dispatcher(f"a{self.fingerprint}", emits_machine_code=True)
        return vars(self).setdefault("addressable_dispatcher", dispatcher)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_inline:
            name = self.function.__name__
            raise CompileError(
                f"{name} is an @inline function, which only a kernel can call. "
                f"Wrap the call in one: kernel(lambda *args: {name}(*args))."
            )
        return self.numba_object(*args, **kwargs)

    def _create_dispatcher(self, fingerprint: str, emits_machine_code: bool) -> Any:
        function = self._link_function()
        # Numba links by symbol name, which would collide for two closures loaded from the cache.
        function.__qualname__ = f"{function.__name__}_{fingerprint[:12]}"
        return create_dispatcher(
            function, self._options, fingerprint, self.package, emits_machine_code
        )

    def _link_function(self) -> FunctionType:
        """Return a copy of the function whose references are objects that Numba can compile."""
        source = self.function
        namespace = {
            name: self._link_reference(value)
            for name, value in get_global_references(source).items()
        }
        cells = tuple(
            CellType(self._link_reference(value)) for value in get_closure_references(source)
        )
        namespace["__name__"] = __name__  # a cached function's module must import in any process
        code, defaults = _convert_keyword_only_parameters(source)
        return FunctionType(code, namespace, source.__name__, defaults, cells)

    def _link_reference(self, value: object, ancestors: tuple[ModuleType, ...] = ()) -> object:
        value = unwrap_dispatcher(value)
        if value is self.function or value is self:
            raise CompileError(self._format_recursion_error())
        if isinstance(value, Compilable):
            return value.numba_object
        if not needs_compilation(value) or value in ancestors:
            return value
        if isinstance(value, ModuleType):
            proxy = ModuleType(value.__name__)
            for name, attribute in get_attribute_references(self.function, value).items():
                setattr(proxy, name, self._link_reference(attribute, (*ancestors, value)))
            return proxy
        callee = Kernel(cast("FunctionType", value), _build_options((), True, inline=True))
        try:
            return _deduplicate_kernel(callee).numba_object
        except (CompileError, RecursionError) as error:
            if self.package not in (callee.package, *get_builtin_packages()):
                return value  # a third-party callee: let Numba report the call site instead
            is_recursive = isinstance(error, RecursionError)
            message = self._format_recursion_error() if is_recursive else str(error)
            raise CompileError(message) from None

    def _format_recursion_error(self) -> str:
        reason = "Recursion is not supported. Rewrite the function as a loop."
        return format_compile_error(self.function, reason)


def _convert_keyword_only_parameters(
    function: FunctionType,
) -> tuple[CodeType, tuple[object, ...] | None]:
    """Return the code and defaults of `function` with keyword-only parameters made positional.

    Numba would otherwise bind a keyword-only parameter to another parameter's value.
    """
    code = function.__code__
    if code.co_flags & CO_VARKEYWORDS:
        reason = "`**kwargs` is not supported. Name each parameter."
        raise CompileError(format_compile_error(function, reason))
    if code.co_kwonlyargcount and code.co_flags & CO_VARARGS:
        reason = "Keyword-only parameters after `*args` are not supported. Name each parameter."
        raise CompileError(format_compile_error(function, reason))
    n_parameters = code.co_argcount + code.co_kwonlyargcount
    keyword_names = code.co_varnames[code.co_argcount : n_parameters]
    keyword_defaults = function.__kwdefaults__ or {}
    defaults = (*(function.__defaults__ or ()), *map(keyword_defaults.get, keyword_names))
    return code.replace(co_argcount=n_parameters, co_kwonlyargcount=0), defaults or None


def _deduplicate_kernel(candidate: Kernel) -> Kernel:
    """Return this process's first kernel with the fingerprint of `candidate`."""
    return _kernels_by_fingerprint.setdefault(candidate.fingerprint, candidate)


def _build_options(fastmath: Collection[str], allocates: bool, inline: bool) -> dict[str, object]:
    # Both are always explicit, because a callee would inherit them from its first caller.
    options: dict[str, object] = {"fastmath": frozenset(fastmath), "_nrt": allocates}
    return options | _INLINE_OPTIONS if inline else options


@overload
def kernel[FunctionT: Callable[..., Any]](function: FunctionT, /) -> FunctionT: ...
@overload
def kernel[FunctionT: Callable[..., Any]](
    *, fastmath: Collection[str] = (), allocates: bool = True
) -> Callable[[FunctionT], FunctionT]: ...
def kernel(
    function: Any = None, /, *, fastmath: Collection[str] = (), allocates: bool = True
) -> Any:
    """Mark a function to be compiled on its first call. It runs without the GIL.

    Args:
        function: The function to compile.
        fastmath: The names of the LLVM fast-math flags to enable, such as "contract".
        allocates: Whether the function may allocate arrays. False disables reference counting,
            which reduces both compile time and run time.

    Returns:
        The `Kernel`, or a decorator if `function` is omitted.

    Examples:
        >>> from kodachi.compiling import kernel
        >>> @kernel(allocates=False)
        ... def get_last(values):
        ...     return values[-1]
        >>> get_last(np.arange(3.0))
        2.0
    """
    decorate = functools.partial(Kernel, options=_build_options(fastmath, allocates, inline=False))
    return decorate if function is None else decorate(function)


@overload
def inline[FunctionT: Callable[..., Any]](function: FunctionT, /) -> FunctionT: ...
@overload
def inline[FunctionT: Callable[..., Any]](
    *, fastmath: Collection[str] = (), allocates: bool = False
) -> Callable[[FunctionT], FunctionT]: ...
def inline(
    function: Any = None, /, *, fastmath: Collection[str] = (), allocates: bool = False
) -> Any:
    """Mark a small function to be inlined into the kernels that call it. Python cannot call it.

    Args:
        function: The function to inline.
        fastmath: The names of the LLVM fast-math flags to enable.
        allocates: Whether the function may allocate arrays.

    Returns:
        The `Kernel`, or a decorator if `function` is omitted.

    Examples:
        >>> from kodachi.compiling import inline, kernel
        >>> square = inline(lambda x: x * x)
        >>> kernel(lambda x: square(x) + 1)(3)
        10
    """
    decorate = functools.partial(Kernel, options=_build_options(fastmath, allocates, inline=True))
    return decorate if function is None else decorate(function)


def compile_function[**ParamsT, ResultT](
    function: Callable[ParamsT, ResultT],
    *,
    fastmath: Collection[str] = (),
    allocates: bool = True,
    inline: bool = False,
) -> Callable[ParamsT, ResultT]:
    """Return the kernel for the current definition of `function` and of everything it references.

    To compile a plugin's function into a loop, close over it and compile the closure. A repeated
    call only computes a fingerprint, unless a definition has changed.

    Args:
        function: The function to compile. A `Kernel` is returned unchanged.
        fastmath: The names of the LLVM fast-math flags to enable.
        allocates: Whether the function may allocate arrays.
        inline: Whether the result is inlined into its callers, as with `@inline`.

    Examples:
        >>> from kodachi.compiling import compile_function
        >>> def square(x):
        ...     return x * x
        >>> compile_function(square) is compile_function(square)
        True
    """
    if isinstance(function, Kernel):
        return function
    source = cast("FunctionType", unwrap_dispatcher(function))
    return _deduplicate_kernel(Kernel(source, _build_options(fastmath, allocates, inline)))
