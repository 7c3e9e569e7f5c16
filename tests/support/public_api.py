"""Lists the public classes and functions: those that the API reference shows."""

import importlib
import inspect
from importlib.metadata import distribution

from kodachi.compiling import Kernel

CORE_MODULES = (
    *("arrays", "compiling", "data", "errors", "graph", "limits", "model_selection", "plugins"),
    *("protocols", "reporting.plots", "resampling", "runtime", "scoring", "settings"),
    *("testing", "text", "trees"),
)


def list_public_modules():
    entry_points = distribution("kodachi").entry_points.select(group="kodachi")
    plugins = sorted(point.module for point in entry_points if point.name != "core")
    return ["kodachi", *(f"kodachi.{name}" for name in CORE_MODULES), *plugins]


def collect_public_objects():
    """Return each public class and function once, by the first dotted name that exports it."""
    objects = {}
    for module in map(importlib.import_module, list_public_modules()):
        for name in getattr(module, "__all__", None) or _list_defined_names(module):
            value = _unwrap_function(getattr(module, name))
            is_documented = inspect.isclass(value) or inspect.isfunction(value)
            if is_documented and value.__module__.startswith("kodachi"):
                objects.setdefault(value, f"{module.__name__}.{name}")
    return {name: value for value, name in objects.items()}


def _list_defined_names(module):
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]


def _unwrap_function(value):
    """Return the Python function of a kernel, an intrinsic or a decorated component."""
    if inspect.isclass(value):
        return value
    if isinstance(value, Kernel):
        return value.function
    return inspect.unwrap(getattr(value, "function", getattr(value, "_definition", value)))
