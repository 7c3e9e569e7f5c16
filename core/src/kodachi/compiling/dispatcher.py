"""Creates Numba dispatchers with a content-addressed disk cache, through Numba's private API."""

import functools
import hashlib
import os
import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any, ClassVar

import llvmlite
import numba
from numba.core import sigutils
from numba.core.runtime import rtsys
from numba.np.numpy_support import numpy_version

from kodachi.compiling import cache
from kodachi.compiling.error_translation import ErrorTranslatingCompiler
from kodachi.compiling.pipeline import BitcodePipeline, MachineCodePipeline
from kodachi.compiling.targets import CpuTarget, get_portable_target
from kodachi.errors import SettingError
from kodachi.runtime.progress import format_progress, show_status

type _Pipeline = type[BitcodePipeline | MachineCodePipeline]

_CACHE_FORMAT_VERSION = 2
_CODE_GENERATION_SETTINGS = (
    "BOUNDSCHECK",
    "DEBUGINFO_DEFAULT",
    "LOOP_VECTORIZE",
    "OPT",
    "SLP_VECTORIZE",
)


def create_dispatcher(
    function: FunctionType,
    options: Mapping[str, object],
    fingerprint: str,
    package: str,
    emits_machine_code: bool,
) -> Any:
    """Return a dispatcher for `function` of `package`, cached under `fingerprint`."""
    if numba.config.DISABLE_JIT:
        raise SettingError(
            "NUMBA_DISABLE_JIT is set, but kodachi's kernels use intrinsics that run only when "
            "compiled. Unset it. To debug your own function, call its `.function` from Python."
        )
    njit_options = {
        name: set(value) if isinstance(value, frozenset) else value  # Numba rejects a frozenset
        for name, value in options.items()
    }
    pipeline = MachineCodePipeline if emits_machine_code else BitcodePipeline
    dispatcher = numba.njit(pipeline_class=pipeline, **njit_options)(function)
    dispatcher._cache = _DiskCache(function.__name__, fingerprint, pipeline)
    dispatcher._compiler = _ProgressReportingCompiler(dispatcher._compiler, package)
    return dispatcher


class _DiskCache:
    """Numba's cache interface, with one file per compiled signature and CPU target.

    Code for the host's CPU takes precedence over the packaged code. If the cache directory is not
    writable, each process compiles the kernels that are not packaged.
    """

    def __init__(self, name: str, fingerprint: str, pipeline: _Pipeline) -> None:
        self._name = name.strip("<>")
        self._fingerprint = fingerprint
        self._pipeline = pipeline
        self.cache_path = cache.get_cache_directory()

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        host, portable = _get_cpu_target(target_context), get_portable_target()
        payload = cache.read_entry(self.cache_path / self._get_file_name(signature, host))
        if payload is None and host.can_run(portable) and _uses_packaged_kernels():
            path = cache.PACKAGED_DIRECTORY / self._get_file_name(signature, portable)
            payload = cache.read_entry(path, check_permissions=False)  # as trusted as this module
        if payload is None:
            return None
        # Numba's own cache also registers every implementation here, which only compilation needs.
        rtsys.initialize(target_context)
        return self._pipeline.deserialize_result(payload, target_context)

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # it embeds addresses valid in this process only
            return
        file_name = self._get_file_name(signature, _get_cpu_target(result.target_context))
        with suppress(OSError):
            cache.write_entry(self.cache_path / file_name, self._pipeline.serialize_result(result))

    def _get_file_name(self, signature: Any, target: CpuTarget) -> str:
        argument_types, return_type = sigutils.normalize_signature(signature)
        types = [_describe_type(numba_type) for numba_type in (*argument_types, return_type)]
        key = (self._fingerprint, types, _describe_toolchain(), *target)
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        return f"{self._name}-{digest}{self._pipeline.file_suffix}"


def _uses_packaged_kernels() -> bool:
    return os.environ.get("KODACHI_PACKAGED_KERNELS") != "0"


def _get_cpu_target(target_context: Any) -> CpuTarget:
    _, name, features = target_context.codegen().magic_tuple()
    return CpuTarget(name, features)


@functools.cache
def _describe_toolchain() -> object:
    """Omit the patch versions of Python and NumPy, which change neither's binary interface."""
    python = sys.implementation.cache_tag, getattr(sys, "abiflags", "")
    libraries = numba.__version__, llvmlite.__version__, numpy_version
    settings = [repr(getattr(numba.config, name)) for name in _CODE_GENERATION_SETTINGS]
    return _CACHE_FORMAT_VERSION, sys.platform, platform.machine(), python, libraries, settings


def _describe_type(numba_type: Any) -> object:
    """Return a cache key for a type. Numba's name for a NamedTuple omits its field names."""
    if isinstance(numba_type, numba.types.BaseTuple):
        module = getattr(numba_type, "instance_class", tuple).__module__
        item_types = [_describe_type(item_type) for item_type in numba_type]
        return str(numba_type), module, getattr(numba_type, "fields", ()), item_types
    return str(numba_type)


class _ProgressReportingCompiler(ErrorTranslatingCompiler):
    """Displays how many functions of the outermost kernel are compiled."""

    # Numba's global compiler lock guards the state.
    _outermost: ClassVar[Any] = None
    _is_compiled: ClassVar[dict[ErrorTranslatingCompiler, bool]] = {}

    def compile(self, argument_types: Any, return_type: Any) -> Any:
        cls = _ProgressReportingCompiler
        if cls._outermost is None:
            cls._outermost = self
            cls._is_compiled = dict.fromkeys([self, *self.iter_callees()], False)
        label = f"Compiling {cls._outermost.function.__name__} (first use only)"
        show_status(format_progress(label, sum(cls._is_compiled.values()), len(cls._is_compiled)))
        try:
            return super().compile(argument_types, return_type)
        finally:
            cls._is_compiled[self] = True
            if cls._outermost is self:
                cls._outermost = None
                show_status("")
