"""The registered component factories of one protocol."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kodachi.errors import PluginError, SettingError, format_names
from kodachi.plugins.messages import (
    describe_nonconforming_object,
    format_unknown_component,
    format_unknown_parameter,
    get_protocol_members,
)
from kodachi.runtime.worker import current_worker


class PluginFailure(NamedTuple):
    plugin: str
    reason: str


class UnavailablePlugins(NamedTuple):
    """The failed and blocked plugins, which may explain why a name is unknown."""

    failures: Sequence[PluginFailure]
    blocked: Sequence[str]

    def __str__(self) -> str:
        failed = "".join(f" Plugin {name!r} failed: {reason}." for name, reason in self.failures)
        return failed + (f" Blocked plugins: {format_names(self.blocked)}." if self.blocked else "")


class Catalog[ComponentT](Mapping[str, Callable[..., ComponentT]]):
    """A mapping from names to factories, whose results are checked against a protocol.

    Args:
        component_type: The component type as messages name it, such as "model".
        protocol: The runtime-checkable protocol that each component implements.
        unavailable: The failed and blocked plugins, for error messages.
        adapters: Functions that convert a third-party object to a component, or return None.

    Attributes:
        plugin_by_name: The name of the plugin that registered each factory.

    Examples:
        >>> kd.registry().models.make("tree", max_depth=3).max_depth
        3
    """

    def __init__(
        self,
        component_type: str,
        protocol: type,
        unavailable: UnavailablePlugins,
        adapters: Mapping[str, Callable[..., ComponentT | None]] | None = None,
    ) -> None:
        self.component_type = component_type
        self.protocol = protocol
        self.plugin_by_name: dict[str, str] = {}
        self._factories: dict[str, Callable[..., ComponentT]] = {}
        self._unavailable = unavailable
        self._conforming_types: set[type] = set()
        self._adapters = {} if adapters is None else adapters

    def __getitem__(self, name: str) -> Callable[..., ComponentT]:
        return self._factories[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._factories))

    def __len__(self) -> int:
        return len(self._factories)

    def add_all(self, factories: Mapping[Any, Any], plugin: str) -> list[str]:
        """Register a plugin's valid factories.

        Args:
            factories: The factories by name.
            plugin: The plugin name.

        Returns:
            The reason for each rejected factory.
        """
        reasons = []
        for name, factory in factories.items():
            if reason := self._find_rejection_reason(name, factory):
                reasons.append(f"its {self.component_type} {name!r} {reason}")
            else:
                self._factories[name] = factory
                self.plugin_by_name[name] = plugin
        return reasons

    def remove_all(self, plugin: str) -> None:
        """Remove a plugin's factories.

        Args:
            plugin: The plugin name.
        """
        for name in [name for name, owner in self.plugin_by_name.items() if owner == plugin]:
            del self._factories[name], self.plugin_by_name[name]

    def make(self, name: str, /, **params: object) -> ComponentT:
        """Return a new component.

        Args:
            name: The registered name.
            **params: The component's parameters.

        Raises:
            SettingError: If the name or a parameter is unknown.
            PluginError: If the factory's result does not implement the protocol.
        """
        factory = self._get_factory(name)
        try:
            component = factory(**params)
        except TypeError:
            _check_call_signature(name, factory, params)
            raise
        if not self._is_conforming(component):
            description = describe_nonconforming_object(
                self.component_type, self.protocol, component
            )
            raise PluginError(
                f"The {self.component_type} {name!r} of plugin "
                f"{self.plugin_by_name[name]!r} does not implement "
                f"{self.protocol.__name__}: it is {description}."
            )
        return component

    def resolve(self, component: str | ComponentT) -> ComponentT:
        """Return the component that an argument denotes.

        Args:
            component: A component, a registered name, or an object that an adapter accepts.

        Raises:
            SettingError: If `component` is none of these.
        """
        if isinstance(component, str):
            return self.make(component)
        if isinstance(component, type):
            raise SettingError(
                f"The {self.component_type} is the class {component.__name__}, not an instance. "
                "Add parentheses to instantiate it."
            )
        if self._is_conforming(component):
            return component
        for adapter in self._adapters.values():
            if (adapted := adapter(component)) is not None:
                return adapted
        description = describe_nonconforming_object(self.component_type, self.protocol, component)
        raise SettingError(
            f"Expected a registered {self.component_type} name, or an object that implements "
            f"{self.protocol.__name__}; got {description}."
        )

    def _get_factory(self, name: str) -> Callable[..., ComponentT]:
        if not isinstance(name, str):
            raise SettingError(
                f"The {self.component_type} name must be a str; got {type(name).__name__}."
            )
        if name in self:
            return self[name]
        if worker := current_worker.get():
            raise PluginError(
                f"Worker {worker} has no {self.component_type} {name!r}. "
                f"Install its plugin on every worker.{self._unavailable}"
            )
        raise SettingError(
            f"{format_unknown_component(self.component_type, name, self)}{self._unavailable}"
        )

    def _is_conforming(self, component: object) -> bool:
        # Cached by type: the protocol check is slow, and an ensemble runs it for each estimator.
        if type(component) not in self._conforming_types and isinstance(component, self.protocol):
            self._conforming_types.add(type(component))
        return type(component) in self._conforming_types

    def _find_rejection_reason(self, name: object, factory: object) -> str | None:
        if not isinstance(name, str):
            return "must have a str as its name"
        if not callable(factory):
            return f"must be a class or function; got {type(factory).__name__}"
        if name in self:
            return f"is already registered by plugin {self.plugin_by_name[name]!r}"
        for member in get_protocol_members(self.protocol) if isinstance(factory, type) else ():
            if inspect.isroutine(getattr(self.protocol, member)) and not hasattr(factory, member):
                return f"has no method {member!r}"
        return None


def _check_call_signature(
    name: str, factory: Callable[..., object], params: Mapping[str, object]
) -> None:
    """Raise `SettingError` if `params` do not match the signature of `factory`."""
    signature = inspect.signature(factory, annotation_format=Format.STRING)
    try:
        signature.bind(**params)
    except TypeError as error:
        for parameter in sorted(params.keys() - signature.parameters.keys()):
            message = format_unknown_parameter(name, parameter, signature.parameters)
            raise SettingError(message) from None
        raise SettingError(f"Cannot create {name!r}: {error}.") from None
