"""Generates a new plugin distribution from the files in `templates`."""

import ast
import builtins
import keyword
import re
from importlib import metadata, resources
from pathlib import Path
from string import Template

from kodachi.errors import SettingError
from kodachi.plugins import registry

_NAME_PATTERN = re.compile(
    r"(?:kodachi[-_])?([a-z][a-z0-9]*(?:[-_][a-z0-9]+)*)", re.IGNORECASE | re.ASCII
)
_MAX_NAME_LENGTH = 30


def write_plugin(parent: Path, name: str, kind: str) -> str:
    """Create the project `parent / name` with one component of `kind`, and return its name."""
    if not (match := _NAME_PATTERN.fullmatch(name)):
        raise SettingError(
            f"A plugin cannot be called {name!r}. Use ASCII letters, digits, hyphens and "
            "underscores, starting with a letter."
        )
    if len(match[1]) > _MAX_NAME_LENGTH:
        raise SettingError(
            f"A plugin cannot be called {name!r}. Use at most {_MAX_NAME_LENGTH} characters."
        )
    component_name = match[1].lower().replace("-", "_")
    catalog_key, catalog = next(
        item for item in registry().catalogs.items() if item[1].component_type == kind
    )
    substitutions = {
        "name": component_name,
        "Name": component_name.title().replace("_", ""),
        "distribution": f"kodachi-{component_name.replace('_', '-')}",
        "kind": kind,
        "catalog": catalog_key,
        "version": metadata.version("kodachi"),
    }
    if component_name in catalog or component_name in registry().origins:
        raise SettingError(
            f"The name {component_name!r} is taken by an installed plugin. Choose another."
        )
    if {component_name, substitutions["Name"]} & _find_reserved_names(kind):
        raise SettingError(
            f"The name {component_name!r} is taken by a Python keyword, builtin or import. "
            "Choose another."
        )
    project_directory = parent / name
    if project_directory.exists():
        raise SettingError(
            f"{project_directory} already exists. Choose another name, or remove it."
        )
    files = {
        "pyproject.toml": _load_template("pyproject.toml"),
        "README.md": _load_template("README.md"),
        f"src/kodachi_{component_name}/__init__.py": _load_template(f"{kind}.py"),
        f"src/kodachi_{component_name}/py.typed": Template(""),
        f"tests/test_{component_name}.py": _load_template("test.py"),
    }
    for path, template in files.items():
        (project_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (project_directory / path).write_text(template.substitute(substitutions), encoding="utf-8")
    return component_name


def _load_template(name: str) -> Template:
    file = resources.files(__name__) / "templates" / f"{name}.template"
    return Template(file.read_text(encoding="utf-8"))


def _find_reserved_names(kind: str) -> set[str]:
    """Return the keywords, and the names that the component would shadow in its own module."""
    source = _load_template(f"{kind}.py").safe_substitute(name="_", Name="_")
    nodes = list(ast.walk(ast.parse(source)))
    imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    return imported | used.intersection(dir(builtins)) | set(keyword.kwlist)
