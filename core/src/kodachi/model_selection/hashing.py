"""Content hashes of components and of data columns. Run directories store both.

A component's hash covers its parameters and the code that its author can edit, so it distinguishes
components that have the same description. Library functions and classes, including kodachi's, are
hashed by name only, so upgrading a library changes no hash.
"""

import dis
import functools
import hashlib
import importlib.util
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import distributions, entry_points
from pathlib import Path
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from kodachi.compiling import Kernel
from kodachi.compiling import fingerprint as references
from kodachi.data.columns import Column, infer_column_kind
from kodachi.data.encoding import encode_column
from kodachi.data.frames import get_column
from kodachi.plugins import registry
from kodachi.plugins.hooks import ENTRY_POINT_GROUP
from kodachi.settings import get_default_params, get_params

_SITE_DIRECTORY_NAMES = frozenset(("site-packages", "dist-packages"))
_SLOT_DESCRIPTOR_TYPES = (MemberDescriptorType, GetSetDescriptorType)
_HASH_HEX_DIGITS = 32
_PICKLE_PROTOCOL = 4
_FLOAT64_INTEGER_LIMIT = 2**53


def hash_component(component: object) -> str:
    """Return a hash of the parameters and user code of `component`, equal in every process."""
    return _ObjectHasher().hash_value(component)


def hash_columns(frame: pl.DataFrame, ignore: Collection[str]) -> dict[str, str]:
    """Return the SHA-256 of each column not in `ignore`, as docs/run-folders.md specifies it."""
    names = [name for name in frame.columns if name not in ignore]
    return {name: _hash_column(name, get_column(frame, name)) for name in names}


def _hash_column(name: str, values: pl.Series) -> str:
    kind = infer_column_kind(name, values.dtype) if values.null_count() < len(values) else "empty"
    digest = hashlib.sha256(kind.encode())
    if kind == "category":
        strings = values.cast(pl.String)
        byte_lengths = strings.str.len_bytes().cast(pl.Int64).fill_null(-1)
        digest.update(byte_lengths.to_numpy().astype("<i8").data)
        digest.update(strings.str.join("").item().encode())
    else:
        column = Column(name, kind, time_zone=getattr(values.dtype, "time_zone", None))
        numbers = encode_column(values, column).astype(np.float64)
        is_missing = np.isnan(numbers)
        digest.update(is_missing.data)
        digest.update((numbers[~is_missing] + 0.0).astype("<f8").data)  # adding 0 turns -0 into 0
        if values.dtype.is_integer() and (np.abs(numbers) >= _FLOAT64_INTEGER_LIMIT).any():
            digest.update(values.cast(pl.String).str.join(",").item().encode())
    return digest.hexdigest()


class _ObjectHasher:
    """Hashes an object graph recursively, with memoization and cycle detection."""

    def __init__(self) -> None:
        # Keyed by `id`. Holding the object prevents the reuse of its id.
        self._memo: dict[int, tuple[object, str]] = {}

    def hash_value(self, value: object) -> str:
        """Return the literal of a scalar, or the hash of the dependencies of any other value."""
        value = value.function if isinstance(value, Kernel) else references.unwrap_dispatcher(value)
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, int | float | complex | str):
            return ascii(value)
        if id(value) not in self._memo:
            self._memo[id(value)] = value, "cycle"
            content = "\0".join(map(self.hash_value, self._list_dependencies(value)))
            self._memo[id(value)] = value, _hash_bytes(content.encode())
        return self._memo[id(value)][1]

    def _list_dependencies(self, value: Any) -> Iterable[object]:
        match value:
            case tuple() | list():
                return tuple(value)
            case set() | frozenset():
                return "set", *sorted(map(self.hash_value, value))
            case dict() if type(value) is dict:
                return "dict", *value.items()
            case bytes():
                return "bytes", _hash_bytes(value)
            case np.ndarray() if not value.dtype.hasobject:
                return str(value.dtype), value.shape, value.tobytes()
            case CodeType():
                return value.co_code, value.co_names, value.co_consts
            case ModuleType():
                return "module", value.__name__
            case FunctionType():
                return _iter_function_dependencies(value)
            case type() if not _is_library_module(value.__module__):
                return value.__qualname__, value.__bases__, _get_class_members(value)
            case type():
                return (_get_stored_name(value),)
        state = self._iter_params(value) if get_default_params(value) else _get_pickle_state(value)
        return type(value), *state

    def _iter_params(self, component: object) -> Iterator[object]:
        """Skip a library component's defaults, so that adding a parameter changes no hash."""
        is_library = _is_library_module(type(component).__module__)
        defaults = get_default_params(component) if is_library else {}
        for name, value in get_params(component).items():
            if name not in defaults or self.hash_value(value) != self.hash_value(defaults[name]):
                yield name, value, _find_third_party_components(value)


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_HASH_HEX_DIGITS]


def _get_stored_name(value: FunctionType | type) -> str:
    """Return the class's own `stored_name`, else its top-level package and qualified name."""
    derived_name = f"{value.__module__.partition('.')[0]}.{value.__qualname__}"
    return str(vars(value).get("stored_name", derived_name))


def _iter_function_dependencies(function: FunctionType) -> Iterator[object]:
    referenced_values = references.get_closure_references(function)
    if _is_library_module(function.__module__):
        yield _get_stored_name(function)
    else:
        yield function.__code__, function.__defaults__, function.__kwdefaults__
        referenced_values += references.get_global_references(function).values()
        referenced_values += _iter_local_imports(function, function.__code__)
    for value in referenced_values:
        yield value
        yield from _iter_module_attributes(function, value, ())


def _iter_module_attributes(
    function: FunctionType, value: object, ancestors: tuple[object, ...]
) -> Iterator[object]:
    """If `value` is a user's module, yield what `function` may read from it and its submodules."""
    if not isinstance(value, ModuleType) or _is_library_module(value.__name__):
        return
    attributes = references.get_attribute_references(function, value)
    yield attributes
    for attribute in attributes.values():
        if not any(attribute is ancestor for ancestor in ancestors):
            yield from _iter_module_attributes(function, attribute, (*ancestors, value))


def _iter_local_imports(function: FunctionType, code: CodeType) -> Iterator[object]:
    """Yield what the import statements inside `function` take from a user's modules."""
    module, level = None, 0
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_SMALL_INT":
            level = instruction.argval
        elif instruction.opname == "IMPORT_NAME":
            module = _import_user_module("." * level + instruction.argval, function)
            yield from [module] if module else []
        elif instruction.opname == "IMPORT_FROM" and module:
            name = instruction.argval
            is_attribute = hasattr(module, name)
            yield (
                getattr(module, name)
                if is_attribute
                else _import_user_module(f"{module.__name__}.{name}", function)
            )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_local_imports(function, constant)


def _import_user_module(name: str, importer: FunctionType) -> ModuleType | None:
    """Return None for a library, without importing it, and for a module that is unavailable."""
    with suppress(ImportError, ValueError):
        name = importlib.util.resolve_name(name, importer.__globals__.get("__package__"))
        package_name = name.partition(".")[0]
        spec = importlib.util.find_spec(package_name)
        is_installed = spec and spec.origin and _is_installed(spec.origin, package_name)
        is_plugin = any(each.name == package_name for each in _load_plugin_packages().values())
        if not (_is_library_module(name) or (is_installed and not is_plugin)):
            return importlib.import_module(name)
    return None


def _get_pickle_state(value: object) -> list[object]:
    """Return the items of `value.__reduce_ex__`, without pickling them."""
    try:
        reduced = value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception:  # noqa: BLE001 - a lock or an open file has no state that affects a fit
        return []
    items = [reduced] if isinstance(reduced, str) else reduced
    return [list(item) if isinstance(item, Iterator) else item for item in items]


def _get_class_members(cls: type) -> Mapping[str, object]:
    """Return the methods and constants, except those that attrs, dataclasses and abc generate."""
    members = {}
    for name, member in vars(cls).items():
        is_generated = name.startswith(("__", "_abc_")) and name != "__call__"
        if is_generated or isinstance(member, _SLOT_DESCRIPTOR_TYPES):
            continue
        if isinstance(member, property | functools.cached_property):
            member = getattr(member, "fget", getattr(member, "func", None))
        members[name] = getattr(member, "__func__", member)
    return dict(sorted(members.items()))


def _find_third_party_components(param_value: object) -> list[object]:
    """Return the third-party components to which `param_value` may refer by registered name."""
    values = param_value if isinstance(param_value, tuple | list) else [param_value]
    return [
        catalog[name]
        for value in values
        if isinstance(value, str)
        for name in dict.fromkeys([value, *re.findall(r"\w+", value)])  # a spec may nest names
        for catalog in registry().catalogs.values()
        if name in catalog and not _is_builtin_plugin(catalog.plugin_by_name[name])
    ]


class _PluginPackage(NamedTuple):
    name: str
    is_builtin: bool


@functools.cache
def _load_plugin_packages() -> dict[str, _PluginPackage]:
    """Return the top-level package of each plugin, by entry point name."""
    return {
        entry_point.name: _PluginPackage(
            name=entry_point.module.partition(".")[0],
            is_builtin=getattr(entry_point.dist, "name", "") == ENTRY_POINT_GROUP,
        )
        for entry_point in entry_points(group=ENTRY_POINT_GROUP)
    }


def _is_builtin_plugin(plugin_name: str) -> bool:
    package = _load_plugin_packages().get(plugin_name)
    return package is not None and package.is_builtin


def _is_library_module(module_name: str | None) -> bool:
    """Return whether the module is hashed by name. A third-party plugin is hashed by its code."""
    package_name = (module_name or "").partition(".")[0]
    for package in _load_plugin_packages().values():
        if package.name == package_name:
            return package.is_builtin
    if package_name == "__main__":
        return False
    # A namespace package has no file, but its modules do.
    module = sys.modules.get(module_name or "") or sys.modules.get(package_name)
    path = getattr(module, "__file__", None)
    return package_name in sys.stdlib_module_names or bool(
        path and _is_installed(path, package_name)
    )


@functools.cache
def _is_installed(file_name: str, package_name: str) -> bool:
    """Return whether an installer put the file there: in any site directory, or with `--target`."""
    path = Path(file_name)
    if _SITE_DIRECTORY_NAMES.intersection(path.parts):
        return True
    roots = [
        each.parent for each in (path, *path.parents) if each.name.partition(".")[0] == package_name
    ]
    return any(
        f"\n{path.relative_to(root).as_posix()}," in f"\n{distribution.read_text('RECORD')}"
        for root in roots
        for distribution in distributions(path=[str(root)])
    )
