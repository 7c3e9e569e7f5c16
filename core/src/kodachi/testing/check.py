"""A single conformance check, its result, and the assertions that checks use."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, NoReturn
from unittest import SkipTest

import attrs
import numpy as np

from kodachi.arrays import AnyArray
from kodachi.compiling.error_translation import get_builtin_packages
from kodachi.errors import DataError, KodachiError, SettingError, capture_warnings


class ConformanceError(KodachiError, AssertionError):
    """A component violates its protocol. The message gives the violation and the fix.

    Examples:
        >>> from kodachi.testing import ConformanceError
        >>> issubclass(ConformanceError, AssertionError)
        True
    """


class Verdict(NamedTuple):
    """The result of running a check.

    Args:
        outcome: "passed", "failed" or "skipped".
        message: The reason for a failure or a skip.

    Examples:
        >>> from kodachi.testing import checks_for
        >>> check = checks_for(kd.model("baseline"))[0]
        >>> check.verdict()
        Verdict(outcome='passed', message='')
    """

    outcome: Literal["passed", "failed", "skipped"]
    message: str = ""


@attrs.frozen(eq=False)
class Check:
    """One conformance check of one component.

    Calling it raises `ConformanceError` on failure, or `SkipTest` if it does not apply.

    Args:
        part: The description of the component.
        name: The name of the check, as `skip` takes it.
        run: The function that performs the check.

    Examples:
        >>> from kodachi.testing import checks_for
        >>> check = checks_for(kd.model("baseline"))[0]
        >>> check()
        >>> str(check)
        'baseline-picklable'
    """

    part: str
    name: str
    _run: Callable[[], None] = attrs.field(repr=False)

    def __call__(self) -> None:
        try:
            with capture_warnings(), np.errstate(all="ignore"):
                self._run()
        except SkipTest:
            raise
        except Exception as error:
            message = " ".join([_describe_error(error), *getattr(error, "__notes__", ())])
            raise ConformanceError(message) from error

    def __str__(self) -> str:
        return f"{self.part}-{self.name}"

    def verdict(self) -> Verdict:
        """Return the result of running the check, instead of raising."""
        try:
            self()
        except ConformanceError as failure:
            return Verdict("failed", str(failure))
        except SkipTest as reason:
            return Verdict("skipped", str(reason))
        return Verdict("passed")


def require(condition: object, problem: str, remedy: str) -> None:
    """Raise `ConformanceError` with `problem` and `remedy` unless `condition` holds."""
    if not condition:
        fail(problem, remedy)


def fail(problem: str, remedy: str) -> NoReturn:
    raise ConformanceError(f"{problem}. {remedy}.")


def is_close(actual: AnyArray | float, expected: AnyArray | float) -> bool:
    """Compare up to rounding error. The tolerances assume values near 1, as in `make_dataset`."""
    same_shape = np.shape(actual) == np.shape(expected)
    return same_shape and np.allclose(actual, expected, rtol=1e-6, atol=1e-9, equal_nan=True)


def is_identical(actual: AnyArray, expected: AnyArray) -> bool:
    return np.array_equal(actual, expected, equal_nan=True)


@contextmanager
def skip_if_rejected() -> Iterator[None]:
    """Skip the check if the component rejects the input with `DataError` or `SettingError`."""
    try:
        yield
    except (DataError, SettingError) as rejection:
        raise SkipTest(f"The component rejects this input: {rejection}") from None


def _describe_error(error: Exception) -> str:
    """Return the error's message and, for a foreign error, its location in the component's code."""
    if isinstance(error, KodachiError):
        return str(error)
    frames = [
        (frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    # The first external package is the component's. Deeper ones are libraries that it calls.
    packages = [package for package, _, _ in frames]
    internal_packages = get_builtin_packages() | sys.stdlib_module_names - {"__main__"}
    author_package = next(
        (package for package in packages if package not in internal_packages), packages[-1]
    )
    _, filename, line = [entry for entry in frames if entry[0] == author_package][-1]
    message = f"The component raised {error!r} at {filename}, line {line}."
    if "read-only" in str(error):
        return f"{message} Inputs are shared and read-only: work on a copy."
    return message
