"""Computes a kernel's cache key: a hash of everything that determines its machine code.

Numba compiles globals in as constants and links callees, but keys its own cache on one source file.
The fingerprint follows every reference and hashes bytecode, so it needs no source file.
"""

import abc
import dis
import enum
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any

import numpy as np

_NUMBA_SUPPORTED_PACKAGES = {"numpy", "numba", "llvmlite", *sys.stdlib_module_names} - {"__main__"}
_MAX_CACHED_CODE_OBJECTS = 4096


class Compilable(abc.ABC):
    """An object that kernels can call: a kernel or an intrinsic."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """The hash of its code and of everything that the code references."""

    @property
    @abc.abstractmethod
    def numba_object(self) -> Any:
        """The object that replaces it in the globals of a function that Numba compiles."""


def needs_compilation(value: object) -> bool:
    """Return whether `value` is a function or module that Numba has no implementation of."""
    if not isinstance(value, FunctionType | ModuleType):
        return False
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return (module or "").partition(".")[0] not in _NUMBA_SUPPORTED_PACKAGES


def unwrap_dispatcher(value: object) -> object:
    """Return the Python function of a `numba.njit` dispatcher, and any other `value` unchanged."""
    return getattr(value, "py_func", value) if type(value).__module__.startswith("numba") else value


def get_global_references(function: FunctionType) -> dict[str, object]:
    """Return the globals that `function` reads, by name, with lazy imports resolved.

    A lazy import that fails is omitted like an undefined name, since the code may never read it.
    """
    namespace = function.__globals__
    references = {}
    for name in _list_operand_names(function.__code__, "LOAD_GLOBAL"):
        if name in namespace:
            with suppress(ImportError):
                references[name] = _read_global(namespace, name)
    return references


def _read_global(namespace: dict[str, Any], name: str) -> object:
    # Unlike `LazyImportType.resolve`, evaluating the name also rebinds it, so it is imported once.
    return eval(name, namespace) if type(namespace[name]) is LazyImportType else namespace[name]


def get_closure_references(function: FunctionType) -> list[object]:
    """Return the values of the free variables of `function`."""
    return [cell.cell_contents for cell in function.__closure__ or ()]


def get_attribute_references(function: FunctionType, module: ModuleType) -> dict[str, object]:
    """Return the attributes of `module` that `function` may read, by name."""
    references = {}
    for name in _list_operand_names(function.__code__, "LOAD_ATTR"):
        with suppress(AttributeError, ImportError):  # `getattr` resolves a lazy import
            references[name] = getattr(module, name)
    return references


@functools.lru_cache(maxsize=_MAX_CACHED_CODE_OBJECTS)
def _list_operand_names(code: CodeType, opname: str) -> tuple[str, ...]:
    """Return the sorted operands of the `opname` instructions in `code` and its nested code."""
    instructions = dis.get_instructions(code)
    names = {instruction.argval for instruction in instructions if instruction.opname == opname}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.update(_list_operand_names(constant, opname))
    return tuple(sorted(names))


def compute_fingerprint(function: FunctionType, options: str = "") -> str:
    """Return the SHA-256 of `function`, its transitive references and its compiler `options`."""
    tokens = [*_iter_tokens(function, function, ()), options]
    return hashlib.sha256("\0".join(tokens).encode()).hexdigest()


def _iter_tokens(
    value: object, referrer: FunctionType, ancestors: tuple[object, ...]
) -> Iterator[str]:
    """Yield strings that change whenever `value`, as used by `referrer`, changes."""
    value = unwrap_dispatcher(value)
    if isinstance(value, Compilable):
        yield value.fingerprint
    elif any(value is ancestor for ancestor in ancestors):
        yield "cycle"
    elif isinstance(value, FunctionType) and needs_compilation(value):
        references = get_global_references(value).items(), get_closure_references(value)
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).items()
        for dependency in (value.__code__, defaults, *map(tuple, references)):
            yield from _iter_tokens(dependency, value, (*ancestors, value))
    elif isinstance(value, ModuleType) and needs_compilation(value):
        attributes = tuple(get_attribute_references(referrer, value).items())
        yield from _iter_tokens(attributes, referrer, (*ancestors, value))
    elif definition := _get_numba_definition(value):
        yield from _iter_tokens(definition, referrer, (*ancestors, value))
    elif isinstance(value, CodeType):
        yield _describe_code(value)
    elif isinstance(value, tuple):
        yield f"{_describe_constant(type(value))} of {len(value)}"
        for item in value:
            yield from _iter_tokens(item, referrer, ancestors)
    else:
        yield _describe_constant(value)


def _get_numba_definition(value: Any) -> tuple[object, ...]:
    """Return the functions and declared types behind a Numba decorator's result, if it is one."""
    if not type(value).__module__.startswith("numba"):
        return ()
    if class_type := getattr(value, "class_type", None):  # @jitclass
        accessors = [tuple(pair.values()) for pair in class_type.jit_props.values()]
        methods = class_type.jit_methods | class_type.jit_static_methods
        return repr(class_type.struct), *methods.items(), *class_type.jit_props, *accessors
    if builder := getattr(value, "gufunc_builder", None):  # @guvectorize
        return builder.py_func, builder.signature, repr(value._frozen and value.types)
    if hasattr(value, "ufunc"):  # @vectorize, which is frozen if it declares its signatures
        options = sorted(value.targetoptions.items())
        return value._dispatcher.py_func, repr(options), repr(value._frozen and value.types)
    return (value.__wrapped__,) if hasattr(value, "__wrapped__") else ()  # @intrinsic


@functools.lru_cache(maxsize=_MAX_CACHED_CODE_OBJECTS)
def _describe_code(code: CodeType) -> str:
    constants = [
        _describe_code(constant) if isinstance(constant, CodeType) else _describe_constant(constant)
        for constant in code.co_consts
    ]
    return repr((code.co_code, code.co_names, code.co_varnames, code.co_argcount, constants))


def _describe_constant(value: object) -> str:
    if isinstance(value, str | int | float | None):
        return repr(value)
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, frozenset):
        return repr(sorted(map(repr, value)))
    if isinstance(value, enum.EnumType):
        return repr(value.__members__)
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, type) or inspect.isroutine(value):
        return f"{value.__module__}.{value.__qualname__}{getattr(value, '_fields', '')}"
    return repr(value)
