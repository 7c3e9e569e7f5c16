"""Component lookup by name: pluggy hooks, the typed registry, specs and saved states."""

from kodachi.plugins.candidates import suggest_candidates
from kodachi.plugins.catalog import Catalog
from kodachi.plugins.discovery import Registry, configure, load_file, registry
from kodachi.plugins.hooks import hookimpl
from kodachi.plugins.param_paths import (
    get_nested_search_space,
    iter_param_paths,
    replace_param_paths,
)
from kodachi.plugins.spec import describe_component, parse_spec, resolve_component
from kodachi.plugins.state import dump, restore

__all__ = [
    "Catalog",
    "Registry",
    "configure",
    "describe_component",
    "dump",
    "get_nested_search_space",
    "hookimpl",
    "iter_param_paths",
    "load_file",
    "parse_spec",
    "registry",
    "replace_param_paths",
    "resolve_component",
    "restore",
    "suggest_candidates",
]
