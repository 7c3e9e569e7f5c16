"""A function with keyword parameters: the base class of `@impurity`, `@loss` and `@metric`."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Never, Self

import attrs
import numpy as np
lazy from numba.core import cgutils

from kodachi.arrays import Floats
from kodachi.compiling.intrinsics import intrinsic
from kodachi.errors import SettingError, format_unknown_name

# Cached because an ensemble inspects the function once per estimator. Annotations are not
# evaluated, since their names may be imported only under `TYPE_CHECKING`.
_get_signature = functools.lru_cache(maxsize=256)(
    functools.partial(inspect.signature, annotation_format=Format.STRING)
)


@attrs.frozen(repr=False)
class ParameterizedFunction:
    """A function whose arguments with default values are its hyperparameters.

    Calling the object, as in `tsallis(q=2.0)`, returns a copy with those values. It is therefore
    both a component and the registry's factory for that component.

    Args:
        function: The wrapped function.
        changes: The `(name, value)` pairs that differ from the function's defaults.

    Examples:
        >>> from kodachi.compiling import ParameterizedFunction
        >>> def power(x, exponent=2.0):
        ...     return x**exponent
        >>> ParameterizedFunction(power)(exponent=3.0)
        power(exponent=3.0)
    """

    function: Callable[..., Any]
    changes: tuple[tuple[str, Any], ...] = attrs.field(default=(), kw_only=True)

    def __call__(self, *args: Never, **changes: object) -> Self:
        if args:
            raise SettingError(
                f"Calling {self.name} sets its parameters and accepts only keyword arguments. "
                f"To evaluate it, call {self.name}.function."
            )
        defaults = self._get_defaults()
        for name in changes.keys() - defaults.keys():
            raise SettingError(format_unknown_name(f"{self.name} parameter", name, defaults))
        values = self.keywords | changes
        overrides = [(name, value) for name, value in values.items() if value != defaults[name]]
        return attrs.evolve(self, changes=tuple(overrides))

    def __repr__(self) -> str:
        return self.label

    @property
    def name(self) -> str:
        """The name of the function."""
        return self.function.__name__

    @property
    def label(self) -> str:
        """The name with the non-default parameters, such as `tsallis(q=2.0)`."""
        changes = ", ".join(f"{name}={value!r}" for name, value in self.changes)
        return f"{self.name}({changes})" if changes else self.name

    @property
    def keywords(self) -> dict[str, Any]:
        """The value of every parameter, in signature order."""
        return self._get_defaults() | dict(self.changes)

    @property
    def parameters(self) -> Floats:
        """The parameter values as an array for `bind_parameters`, so new values never recompile."""
        for name, value in self.keywords.items():
            if not isinstance(value, Real):
                raise SettingError(
                    f"{self.name} parameter {name!r} must be a number; got {value!r}."
                )
        return np.array(list(self.keywords.values()), np.float64)

    def bind_parameters(self, variant: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """Return `call(parameters, *arguments)`, which passes an array as the hyperparameters.

        Args:
            variant: A replacement for `function`, such as one compiled with other options.
        """
        function, template = variant or self.function, (0.0,) * len(self.keywords)

        def call_function(parameters: Floats, *arguments: Any) -> Any:
            return function(*(arguments + _unpack_array(parameters, template)))

        return call_function

    def _get_defaults(self) -> dict[str, Any]:
        declared: Mapping[str, inspect.Parameter] = _get_signature(self.function).parameters
        return {
            name: parameter.default
            for name, parameter in declared.items()
            if parameter.default is not parameter.empty
        }


@intrinsic
def _unpack_array(typing_context: Any, array: Any, template: Any) -> Any:
    """Return the first `len(template)` elements of a contiguous array as a tuple."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        items = [builder.load(cgutils.gep(builder, data, index)) for index in range(len(template))]
        return context.make_tuple(builder, template, items)

    return template(array, template), generate_code
