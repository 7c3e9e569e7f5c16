"""kodachi's exception classes, warning capture, and helpers that format error messages."""

import difflib
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import Context, ContextVar, copy_context
from types import FrameType
from typing import Any, NamedTuple

_MAX_LISTED_NAMES = 30

type _WarningSink = ContextVar[list[str] | None]

# Separate sinks, so that a nested capture of kodachi's warnings leaves the other capture active.
_kodachi_sink: _WarningSink = ContextVar("kodachi_warning_sink", default=None)
_third_party_sink: _WarningSink = ContextVar("third_party_warning_sink", default=None)

# Besides kodachi and its plugins, these have frames between a user's call and a warning.
_INTERMEDIATE_PACKAGES = sys.stdlib_module_names | {"kodachi", "attr", "cattrs", "pluggy"}


class _CallSite(NamedTuple):
    filename: str
    line_number: int
    namespace: dict[str, Any]


_inherited_call_site: ContextVar[_CallSite | None] = ContextVar("call_site", default=None)


class KodachiError(Exception):
    """Base class of every error that kodachi raises. The message names the cause and the remedy.

    Examples:
        >>> try:
        ...     kd.model("no_such_model")
        ... except kd.errors.KodachiError as error:
        ...     print(type(error).__name__)
        SettingError
    """


class DataError(KodachiError, ValueError):
    """A frame or a column is invalid for the requested operation.

    Examples:
        >>> kd.fit("baseline", penguins, target="weight")
        Traceback (most recent call last):
        kodachi.errors.DataError: ...
    """


class ReadError(DataError):
    """A file cannot be parsed as a table, or its format is ambiguous.

    Examples:
        >>> kd.read("no_such_file.csv")
        Traceback (most recent call last):
        kodachi.errors.ReadError: ...
    """


class SettingError(KodachiError, ValueError):
    """A parameter is unknown, out of range or incompatible with another parameter.

    Examples:
        >>> kd.model("tree", max_depth=-1)
        Traceback (most recent call last):
        kodachi.errors.SettingError: ...
    """


class LimitError(KodachiError, ValueError):
    """An input exceeds one of the limits in `kodachi.limits`.

    Examples:
        >>> kd.Study(penguins, "sex").compare(["baseline"] * 1_000_000)
        Traceback (most recent call last):
        kodachi.errors.LimitError: ...
    """


class PluginError(KodachiError):
    """A plugin is missing or violates its protocol.

    Examples:
        >>> raise kd.errors.PluginError("`predict` returned 3 rows; expected 4.")
        Traceback (most recent call last):
        kodachi.errors.PluginError: `predict` returned 3 rows; expected 4.
    """


class CompileError(PluginError):
    """A function uses a feature that Numba cannot compile.

    Examples:
        >>> issubclass(kd.errors.CompileError, kd.errors.PluginError)
        True
    """


class ModelFileError(KodachiError):
    """A model cannot be saved, or a model file is corrupt or has a newer format version.

    Examples:
        >>> kd.load("examples/data/penguins.csv")
        Traceback (most recent call last):
        kodachi.errors.ModelFileError: ...
    """


class ExportError(KodachiError):
    """A model has a component that cannot be exported, or exceeds a limit of the format.

    Examples:
        >>> kd.fit("knn", penguins, target="species").export("penguins.onnx")
        Traceback (most recent call last):
        kodachi.errors.ExportError: ...
    """


class StudyError(KodachiError):
    """An operation would bias or invalidate a study's scores, or its run directory is unusable.

    Examples:
        >>> kd.Study(penguins, "sex", cv=None).compare()
        Traceback (most recent call last):
        kodachi.errors.StudyError: ...
    """


class UndefinedScoreError(KodachiError):
    """A metric is undefined for its input. The caller gets NaN and a warning with the message.

    Examples:
        >>> @kd.metric("values", better="lower")
        ... def relative_error(truth, predicted):
        ...     if not truth.all():
        ...         raise kd.errors.UndefinedScoreError("a target value is 0")
        ...     return np.abs(predicted / truth - 1).mean()
    """


class ClusterError(KodachiError):
    """A job cannot be sent to an executor's workers, or the workers cannot complete it.

    Examples:
        >>> issubclass(kd.errors.ClusterError, kd.errors.KodachiError)
        True
    """


class ForkError(KodachiError, RuntimeError):
    """A forked process needs Polars' threads, which exist only in its parent process.

    Examples:
        >>> issubclass(kd.errors.ForkError, kd.errors.KodachiError)
        True
    """


class CancelledError(KodachiError):
    """The operation was canceled, by Ctrl-C or by a time budget.

    Examples:
        >>> context = kd.Context()
        >>> context.cancel()
        >>> context.raise_if_cancelled()
        Traceback (most recent call last):
        kodachi.errors.CancelledError: ...
    """


class KodachiWarning(UserWarning):
    """Category of every warning that kodachi emits, such as a count of dropped rows.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=kd.errors.KodachiWarning):
        ...     kd.errors.warn("This warning is not displayed.")
    """


def warn(message: str) -> None:
    """Emit a `KodachiWarning`, or append it to the innermost active `capture_warnings` list.

    The warning is attributed to the line that called kodachi, also from a worker thread.

    Args:
        message: The warning text.

    Examples:
        >>> with kd.errors.capture_warnings() as messages:
        ...     kd.errors.warn("Dropped 3 rows.")
        >>> messages
        ['Dropped 3 rows.']
    """
    if (messages := _kodachi_sink.get()) is not None:
        messages.append(message)
    elif (call_site := _find_call_site()) is None:
        warnings.warn(message, KodachiWarning, stacklevel=2)
    else:
        # Unlike `skip_file_prefixes`, this can name a frame of another thread.
        filename, line_number, namespace = call_site
        module = namespace.get("__name__", "<string>")
        registry = namespace.setdefault("__warningregistry__", {})
        warnings.warn_explicit(message, KodachiWarning, filename, line_number, module, registry)


def _find_call_site() -> _CallSite | None:
    """Return the innermost line of user code, in this thread or the one that submitted its work."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _INTERMEDIATE_PACKAGES and not package.startswith("kodachi_"):
            return _CallSite(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
        frame = frame.f_back
    return _inherited_call_site.get()


def copy_caller_context() -> Context:
    """Return the context variables with which another thread's warnings act as this thread's.

    Examples:
        >>> from concurrent.futures import ThreadPoolExecutor
        >>> with kd.errors.capture_warnings() as messages, ThreadPoolExecutor() as pool:
        ...     context = kd.errors.copy_caller_context()
        ...     pool.submit(context.run, kd.errors.warn, "Dropped 3 rows.").result()
        >>> messages
        ['Dropped 3 rows.']
    """
    with _inherited_call_site.set(_find_call_site()):
        return copy_context()


@contextmanager
def capture_warnings(*, include_third_party: bool = False) -> Iterator[list[str]]:
    """Collect the warnings of the current context instead of displaying them.

    The capture is thread-safe. It covers the calling thread and the jobs that it submits to
    kodachi's thread pool.

    Args:
        include_third_party: Whether to collect what any library passes to `warnings.warn`, in
            addition to the messages of `warn`.

    Yields:
        The list to which the messages are appended.

    Examples:
        >>> with kd.errors.capture_warnings() as messages:
        ...     _ = kd.Study(kd.read("examples/data/penguins.csv"), "sex")
        >>> len(messages)
        1
    """
    messages: list[str] = []
    with (
        _kodachi_sink.set(messages),
        _showwarning_hook.redirect_to(messages) if include_third_party else nullcontext(),
    ):
        yield messages


class _ShowwarningHook:
    """A reference-counted replacement for the process-wide `warnings.showwarning`.

    `warnings.catch_warnings` is not thread-safe: overlapping threads restore each other's state.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._original_hook = warnings.showwarning

    @contextmanager
    def redirect_to(self, messages: list[str]) -> Iterator[None]:
        """Append the current context's warnings to `messages`; other contexts are unaffected."""
        with self._lock:
            if self._reference_count == 0 and warnings.showwarning != self._show_warning:
                self._original_hook, warnings.showwarning = warnings.showwarning, self._show_warning
            self._reference_count += 1
        try:
            with _third_party_sink.set(messages):
                yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if self._reference_count == 0:
                    warnings.showwarning = self._original_hook

    def _show_warning(self, message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if (messages := _third_party_sink.get()) is None:
            self._original_hook(message, *args, **kwargs)
        else:
            messages.append(" ".join(str(message).split()))


_showwarning_hook = _ShowwarningHook()


def format_unknown_name(noun: str, name: str, known_names: Iterable[str]) -> str:
    """Return the error message for a failed lookup, with the closest match and the valid names.

    Args:
        noun: The kind of object that was looked up, such as "column".
        name: The name that was not found.
        known_names: The valid names.

    Examples:
        >>> kd.errors.format_unknown_name("column", "yaer", ["year", "sex"])
        "There is no column 'yaer'. Did you mean 'year'? Known: 'year', 'sex'."
    """
    names = list(known_names)
    names_by_casefold = {known_name.casefold(): known_name for known_name in names}
    matches = difflib.get_close_matches(str(name).casefold(), names_by_casefold, n=1)
    hint = f" Did you mean {names_by_casefold[matches[0]]!r}?" if matches else ""
    return f"There is no {noun} {name!r}.{hint} Known: {format_names(names) or 'none'}."


def format_names(names: Iterable[object]) -> str:
    """Return the comma-separated `repr` of each name, truncated after 30 names.

    Args:
        names: The names or labels to list.

    Examples:
        >>> kd.errors.format_names(["year", "sex"])
        "'year', 'sex'"
    """
    quoted_names = [repr(name) for name in names]
    n_omitted = len(quoted_names) - _MAX_LISTED_NAMES
    suffix = f" and {n_omitted:,} more" if n_omitted > 0 else ""
    return ", ".join(quoted_names[:_MAX_LISTED_NAMES]) + suffix
