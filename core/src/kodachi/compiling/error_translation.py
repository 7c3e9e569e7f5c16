"""Translates Numba's nested errors into a short `CompileError` that quotes the user's line."""

import functools
import linecache
import re
import textwrap
from collections.abc import Iterator
from importlib.metadata import distribution
from types import FunctionType
from typing import Any, NamedTuple

lazy from numba.core.errors import ForceLiteralArg, NumbaError, UnsupportedBytecodeError

from kodachi.compiling.fingerprint import get_closure_references
from kodachi.errors import CompileError

_MAX_REASON_LENGTH = 300
_NOISE_PATTERN = re.compile(r"Failed in \w+ mode pipeline \(step: [^)]*\)|\x1b\[[0-9;]*m")
_DETAIL_PATTERN = re.compile(r'There are \d+ candidate|File "|During: |\. Raised from |Return of: ')
_MODULE_TYPE_PATTERN = re.compile(r"type Module\(<module ('[\w.]+')[^>]*>\)")
_SUPPORTED_FEATURES = (
    "A compiled function can use numbers, tuples, NumPy arrays, loops, `math`, much of NumPy, "
    "and other functions that do the same."
)


class _CompileFailure(NamedTuple):
    compiler: ErrorTranslatingCompiler
    error: Exception


# Numba's global compiler lock guards both lists.
_compiler_stack: list[ErrorTranslatingCompiler] = []
_failures: list[_CompileFailure] = []


class ErrorTranslatingCompiler:
    """A proxy for a dispatcher's compiler. Calls to already compiled code never reach it."""

    def __init__(self, compiler: Any, package: str) -> None:
        self._compiler = compiler
        self.function: FunctionType = compiler.py_func
        self.package = package

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiler, name)

    def compile(self, argument_types: Any, return_type: Any) -> Any:
        _compiler_stack.append(self)
        try:
            return self._compiler.compile(argument_types, return_type)
        except ForceLiteralArg:  # a request to retry with literal types, not a failure
            raise
        except (NumbaError, UnsupportedBytecodeError) as error:
            _failures.append(_CompileFailure(self, error))
            if len(_compiler_stack) > 1:  # the caller may still succeed with other argument types
                raise
            raise CompileError(_explain_failures(_failures)) from None
        finally:
            _compiler_stack.pop()
            if not _compiler_stack:
                _failures.clear()

    def iter_callees(self) -> Iterator[ErrorTranslatingCompiler]:
        """Yield the compilers of the function's transitive callees once each, depth first."""
        visited: set[ErrorTranslatingCompiler] = set()

        def visit_callees(function: FunctionType) -> Iterator[ErrorTranslatingCompiler]:
            for value in (*get_closure_references(function), *function.__globals__.values()):
                callee = getattr(value, "_compiler", None)
                if isinstance(callee, ErrorTranslatingCompiler) and callee not in visited:
                    visited.add(callee)
                    yield callee
                    yield from visit_callees(callee.function)

        return visit_callees(self.function)


@functools.cache
def get_builtin_packages() -> set[str]:
    """Return the packages of core and the built-in plugins, whose lines a user cannot fix."""
    entry_points = distribution("kodachi").entry_points
    return {entry_point.module.partition(".")[0] for entry_point in entry_points}


def format_compile_error(function: FunctionType, reason: str, line: int | None = None) -> str:
    """Return a message that quotes `line`, by default the first line of `function`."""
    filename, line = function.__code__.co_filename, line or function.__code__.co_firstlineno
    source = linecache.getline(filename, line).strip()
    quote = f"    {source}\n" if source else ""
    return f"Cannot compile {function.__name__}, at {filename}, line {line}:\n{quote}{reason}"


def _explain_failures(failures: list[_CompileFailure]) -> str:
    """Return the message for `failures`, ordered from callee to caller.

    They include attempts that Numba recovered from, which the outermost error does not quote.
    """
    outermost_message = _flatten_message(failures[-1].error)
    causes = [
        failure for failure in failures if _flatten_message(failure.error) in outermost_message
    ]
    root_cause = causes[0]
    reason = _extract_reason(root_cause.error)
    external = [cause for cause in causes if cause.compiler.package not in get_builtin_packages()]
    if external:
        # The outermost external package is the user's. Any below it is a third-party library.
        user_package = external[-1].compiler.package
        failure = next(cause for cause in external if cause.compiler.package == user_package)
        if failure is not root_cause:
            reason = f"It calls code in {root_cause.compiler.package}, which cannot be compiled."
        reason = f"{reason} {_SUPPORTED_FEATURES}"
        return format_compile_error(failure.compiler.function, reason, _find_line_number(failure))
    for callee in root_cause.compiler.iter_callees():
        if callee.package not in get_builtin_packages():
            reason = f"Check its parameters and its return type. {reason}"
            return format_compile_error(callee.function, reason)
    return format_compile_error(root_cause.compiler.function, reason, _find_line_number(root_cause))


def _flatten_message(error: Exception) -> str:
    return " ".join(_NOISE_PATTERN.sub("", str(error)).split())


def _extract_reason(error: Exception) -> str:
    summary = _DETAIL_PATTERN.split(_flatten_message(error))[0].replace(">>> ", "").rstrip(" .")
    summary = _MODULE_TYPE_PATTERN.sub(r"the Numba-supported subset of \1", summary)
    return textwrap.shorten(summary, _MAX_REASON_LENGTH) + "."


def _find_line_number(failure: _CompileFailure) -> int | None:
    filename = failure.compiler.function.__code__.co_filename
    location = getattr(failure.error, "loc", None)
    if location is not None and location.filename == filename and location.line:
        return int(location.line)
    match = re.search(rf"{re.escape(filename)} \((\d+)", str(failure.error))
    return int(match[1]) if match else None
