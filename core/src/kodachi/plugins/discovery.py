"""The plugin registry, and the process-wide instance with its entry points and plugin files."""

import functools
import linecache
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Mapping
from importlib import metadata
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from kodachi.compiling import ParameterizedFunction
from kodachi.errors import PluginError, SettingError, format_unknown_name, warn
from kodachi.plugins.catalog import Catalog, PluginFailure, UnavailablePlugins
from kodachi.plugins.hooks import ENTRY_POINT_GROUP, HookSpecs
from kodachi.protocols import (
    Exporter,
    Impurity,
    Loss,
    Metric,
    Model,
    Predictor,
    Resampler,
    Savable,
    Splitter,
    Transform,
)
from kodachi.runtime.worker import worker_initializers

_CORE_PLUGIN = "core"

_global_registry: Registry | None = None
_global_registry_lock = threading.Lock()
_loaded_sources: dict[str, bytes] = {}


class Registry:
    """The registered components, in one `Catalog` per protocol.

    Plugins are loaded one at a time, so a broken plugin does not affect the others.

    Args:
        entry_points: The plugins that `load` imports.
        blocked: The names of excluded plugins, for error messages.

    Attributes:
        failures: The plugins that failed to load, with the reasons.
        origins: The distribution and version, or the file path, of each loaded plugin.

    Examples:
        >>> kd.registry().models.plugin_by_name["baseline"]
        'core'
    """

    def __init__(
        self, entry_points: Iterable[metadata.EntryPoint] = (), blocked: Iterable[str] = ()
    ) -> None:
        self.failures: list[PluginFailure] = []
        self.blocked = sorted(blocked)
        self.origins: dict[str, str] = {}
        unavailable = UnavailablePlugins(self.failures, self.blocked)
        adapters = Catalog[Any]("adapter", Model, unavailable)
        self.models = Catalog[Model[Predictor]]("model", Model, unavailable, adapters)
        self.impurities = Catalog[Impurity]("impurity", Impurity, unavailable)
        self.splitters = Catalog[Splitter]("splitter", Splitter, unavailable)
        self.losses = Catalog[Loss]("loss", Loss, unavailable)
        self.metrics = Catalog[Metric]("metric", Metric, unavailable)
        self.resamplers = Catalog[Resampler]("resampler", Resampler, unavailable)
        self.transforms = Catalog[Transform]("transform", Transform, unavailable)
        self.savables = Catalog[Savable]("saved kind", Savable, unavailable)
        self.exporters = Catalog[Exporter]("exporter", Exporter, unavailable)
        self.adapters = adapters
        self._manager = pluggy.PluginManager(ENTRY_POINT_GROUP)
        self._manager.add_hookspecs(HookSpecs)
        # Built-in plugins load first, so that a third-party plugin cannot shadow their names.
        self._pending = sorted(entry_points, key=lambda entry: (not _is_builtin(entry), entry.name))
        self._lock = threading.RLock()

    @property
    def catalogs(self) -> dict[str, Catalog[Any]]:
        """The catalogs, keyed by hook name without the `kodachi_` prefix."""
        return {key: value for key, value in vars(self).items() if isinstance(value, Catalog)}

    def list_components(self, plugin: str) -> dict[str, list[str]]:
        """Return the component names that a plugin registered, keyed like `catalogs`.

        Args:
            plugin: The plugin name. Catalogs to which it added nothing are omitted.
        """
        names_by_catalog = {
            key: [name for name in catalog if catalog.plugin_by_name[name] == plugin]
            for key, catalog in self.catalogs.items()
        }
        return {key: names for key, names in names_by_catalog.items() if names}

    def load(self) -> list[PluginFailure]:
        """Import and register the pending entry points.

        A plugin that uses the registry during its own import has not defined its hooks yet. It
        stays pending until a later call, and sees all other plugins in the meantime.

        Returns:
            The failures of this call.
        """
        with self._lock:
            if not (pending := list(self._pending)):
                return []
        importing = _find_importing_packages()
        ready = [entry for entry in pending if entry.module.partition(".")[0] not in importing]
        return [failure for entry in ready for failure in self._load_entry_point(entry)]

    def register(
        self, plugin: object, name: str, origin: str = "this process"
    ) -> list[PluginFailure]:
        """Register the components of a plugin.

        Args:
            plugin: A module or object with hooks marked `@kodachi.hookimpl`. If a module has no
                hook for impurities, losses or metrics, its public decorated functions are
                registered under their own names.
            name: The plugin name.
            origin: The plugin's distribution or file path, for messages.

        Returns:
            The failures of this call.
        """
        with self._lock:
            if name in self.origins:
                reason = f"{self.origins[name]} has a plugin of the same name"
                return self._record_failures(name, [reason])
            try:
                self._manager.register(plugin, name)
            except pluggy.PluginValidationError as error:
                self._manager.unregister(name=name)
                return self._record_failures(name, [" ".join(str(error).split())])
            except ValueError:
                reason = f"it is already registered as {self._manager.get_name(plugin)!r}"
                return self._record_failures(name, [reason])
            self.origins[name] = origin
            hooks = [hook.name for hook in self._manager.get_hookcallers(plugin) or ()]
            reasons = [reason for hook in hooks for reason in self._call_hook(hook, plugin, name)]
            for hook, catalog in self._get_catalogs_by_hook().items():
                if hook in hooks:
                    continue
                if hook in dir(plugin):
                    reasons.append(f"{hook} is not marked with @kodachi.hookimpl")
                reasons += catalog.add_all(
                    _find_decorated_functions(plugin, catalog.protocol), name
                )
            return self._record_failures(name, reasons)

    def unregister(self, name: str) -> None:
        """Remove a plugin with its components and failures.

        Args:
            name: The plugin name. An unknown name is ignored.
        """
        with self._lock:
            if self.origins.pop(name, None) is not None:
                self._manager.unregister(name=name)
            self.failures[:] = [failure for failure in self.failures if failure.plugin != name]
            for catalog in self.catalogs.values():
                catalog.remove_all(name)

    def _load_entry_point(self, entry: metadata.EntryPoint) -> list[PluginFailure]:
        # Import without the lock: another thread may hold the import lock and wait for this one.
        try:
            plugin = entry.load()
        except (Exception, SystemExit) as error:  # noqa: BLE001 - recorded and reported
            plugin = error
        with self._lock:
            if not any(entry is pending for pending in self._pending):
                return []
            self._pending = [pending for pending in self._pending if pending is not entry]
            if isinstance(plugin, BaseException):
                reason = f"importing {entry.value} raised {plugin!r}"
                return self._record_failures(entry.name, [reason])
            origin = " ".join(_read_name_and_version(entry.dist)) if entry.dist else entry.value
            return self.register(plugin, entry.name, origin)

    def _get_catalogs_by_hook(self) -> dict[str, Catalog[Any]]:
        return {f"{ENTRY_POINT_GROUP}_{key}": catalog for key, catalog in self.catalogs.items()}

    def _call_hook(self, hook: str, plugin: object, name: str) -> list[str]:
        """Register the factories that one hook returns, and return the reasons for rejections."""
        catalogs = self._get_catalogs_by_hook()
        if hook not in catalogs:
            return [format_unknown_name("hook", hook, catalogs).removesuffix(".")]
        other_plugins = self._manager.get_plugins() - {plugin}
        try:
            (factories,) = self._manager.subset_hook_caller(hook, other_plugins)() or [None]
        except (Exception, SystemExit) as error:  # noqa: BLE001 - recorded and reported
            return [f"{hook} raised {error!r}"]
        if not isinstance(factories, Mapping):
            return [f"{hook} must return a mapping from names to factories; got {factories!r}"]
        return catalogs[hook].add_all(factories, name)

    def _record_failures(self, plugin: str, reasons: Iterable[str]) -> list[PluginFailure]:
        failures = [PluginFailure(plugin, reason) for reason in reasons]
        self.failures += failures
        return failures


@functools.cache  # each access parses the metadata file again, which slows start-up
def _read_name_and_version(distribution: metadata.Distribution) -> tuple[str, str]:
    fields = distribution.metadata
    return fields["Name"], fields["Version"]


def _is_builtin(entry: metadata.EntryPoint) -> bool:
    return entry.dist is not None and _read_name_and_version(entry.dist)[0] == ENTRY_POINT_GROUP


def _find_importing_packages() -> set[str]:
    """Return the top-level packages that have a module body on this thread's call stack."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    namespaces = [frame.f_globals for frame in frames if frame.f_code.co_name == "<module>"]
    return {namespace.get("__name__", "").partition(".")[0] for namespace in namespaces}


def _find_decorated_functions(plugin: object, protocol: type) -> dict[str, ParameterizedFunction]:
    """Return a module's public decorated functions, except those imported from other packages."""
    if not isinstance(plugin, ModuleType):
        return {}
    package = plugin.__name__.partition(".")[0]
    return {
        name: value
        for name, value in vars(plugin).items()
        if isinstance(value, ParameterizedFunction)
        and isinstance(value, protocol)
        and not name.startswith("_")
        and value.function.__module__.partition(".")[0] == package
    }


def registry() -> Registry:
    """Return the process-wide registry. The first call loads the installed plugins.

    Examples:
        >>> "forest" in kd.registry().models
        True
    """
    global _global_registry
    with _global_registry_lock:
        current = _global_registry = _global_registry or _create_registry((), None)
    for plugin, reason in current.load():
        warn(f"Plugin {plugin!r} failed: {reason}.")
    return current


def configure(
    *,
    files: Iterable[str | os.PathLike[str]] = (),
    block: Iterable[str] = (),
    autoload: bool | None = None,
) -> None:
    """Replace the process-wide registry with a new one.

    Args:
        files: Plugin files to load, as with `load_file`.
        block: Plugins that are never imported, in addition to those in `KODACHI_BLOCK`.
        autoload: Whether to load installed third-party plugins. Defaults to true, unless
            `KODACHI_AUTOLOAD=0`.

    Raises:
        SettingError: If a blocked name is `core` or is not installed.

    Examples:
        >>> from kodachi.plugins import configure
        >>> configure(block=["knn"])
        >>> "knn" in kd.registry().models
        False
        >>> configure()
    """
    global _global_registry
    with _global_registry_lock:
        _global_registry = _create_registry([block] if isinstance(block, str) else block, autoload)
        _loaded_sources.clear()
        worker_initializers.clear()
    for path in files:
        load_file(path)


def _create_registry(block: Iterable[str], autoload: bool | None) -> Registry:
    installed = metadata.entry_points(group=ENTRY_POINT_GROUP)
    blocked = {*block, *os.environ.get("KODACHI_BLOCK", "").replace(",", " ").split()}
    blockable = sorted(installed.names - {_CORE_PLUGIN})
    for name in blocked.difference(blockable):
        raise SettingError(format_unknown_name("blockable plugin", name, blockable))
    enabled = list(installed)
    if not (_read_autoload_variable() if autoload is None else autoload):
        enabled = [entry for entry in installed if _is_builtin(entry)]
        blocked |= installed.names - {entry.name for entry in enabled}
    return Registry([entry for entry in enabled if entry.name not in blocked], blocked)


def _read_autoload_variable() -> bool:
    value = os.environ.get("KODACHI_AUTOLOAD") or "1"
    if value not in ("0", "1"):
        raise SettingError(f"KODACHI_AUTOLOAD is {value!r}. Set it to 0 or 1, or unset it.")
    return value == "1"


def load_file(path: str | os.PathLike[str]) -> str:
    """Execute a Python file and register its components.

    Reloading an edited file replaces its components. Workers receive the source with each job.

    Args:
        path: The plugin file.

    Returns:
        The plugin name, which is the file name.

    Raises:
        PluginError: If the file cannot be read or executed, or has no valid component.

    Examples:
        >>> from pathlib import Path
        >>> from kodachi.plugins import configure, load_file
        >>> _ = Path("custom.py").write_text('''
        ... import kodachi as kd
        ... @kd.metric("values", better="lower")
        ... def largest_error(truth, predicted):
        ...     return abs(truth - predicted).max()
        ... ''')
        >>> load_file("custom.py")
        'custom.py'
        >>> configure()  # unloads it
    """
    file = Path(path).resolve()
    try:
        source = file.read_bytes()
    except OSError as error:
        raise PluginError(f"Cannot read the plugin file {path}: {error.strerror}.") from None
    if (origin := registry().origins.get(file.name, str(file))) != str(file):
        raise PluginError(f"The plugin files {origin} and {file} have the same name. Rename one.")
    _load_source(file.name, str(file), source)
    worker_initializers[file.name] = functools.partial(_load_source, file.name, str(file), source)
    return file.name


def _load_source(name: str, filename: str, source: bytes) -> None:
    if _loaded_sources.get(name) == source:
        return
    current = registry()
    _loaded_sources.pop(name, None)
    current.unregister(name)
    failures = current.register(_execute_source(name, filename, source), name, filename)
    reasons = [failure.reason for failure in failures]
    if not reasons and not current.list_components(name):
        reasons = [
            "it defines no component. Decorate a function with @kodachi.impurity, @kodachi.loss "
            "or @kodachi.metric, or return classes from a hook marked with @kodachi.hookimpl"
        ]
    if reasons:
        current.unregister(name)
        raise PluginError(f"Cannot load {filename}: {'; '.join(reasons)}.")
    _loaded_sources[name] = source


def _execute_source(name: str, filename: str, source: bytes) -> ModuleType:
    # The prefix prevents a file such as random.py from shadowing the module of that name.
    module = ModuleType("kodachi_file_" + re.sub(r"\W", "_", name.removesuffix(".py")))
    module.__file__ = filename
    sys.modules[module.__name__] = module
    try:
        code = compile(source, filename, "exec")
        # Tracebacks quote the executed source, even after an edit or on a worker without the file.
        lines = decode_source(source).splitlines(keepends=True)
        linecache.cache[filename] = (len(source), None, lines, filename)
        exec(code, vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == filename]
        location = f"{filename}, line {line_numbers[-1]}" if line_numbers else filename
        raise PluginError(f"Cannot load {location}: {type(error).__name__}: {error}") from error
    return module
