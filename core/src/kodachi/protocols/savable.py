"""The Savable protocol: pickle-free serialization of predictors and transformers."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol, Self, runtime_checkable

import attrs
import numpy as np
from numpy.typing import NDArray

from kodachi.arrays import AnyArray
from kodachi.data import Schema
from kodachi.errors import ModelFileError

type Json = bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None


@attrs.frozen(eq=False)
class State:
    """A serialized predictor or transformer. It is untrusted until `from_state` validates it.

    Args:
        kind: The name under which its class is registered.
        version: The format version.
        data: JSON values by name.
        arrays: NumPy arrays by name.
        parts: Nested states, created by `kodachi.plugins.dump` and read by `restore`.

    Examples:
        >>> state = kd.State("example", 1, data={"depth": 3}, arrays={"mean": np.zeros(2)})
        >>> state.value("depth", int), state.array("mean", np.float64, 2)
        (3, array([0., 0.]))
    """

    kind: str
    version: int
    data: Mapping[str, Json] = attrs.field(factory=dict)
    arrays: Mapping[str, AnyArray] = attrs.field(factory=dict)
    parts: Sequence[State] = ()

    def require(self, condition: object, reason: str) -> None:
        """Raise `ModelFileError` unless a condition holds.

        Args:
            condition: Truthy if the state is valid.
            reason: A clause that describes the violation.
        """
        if not condition:
            raise ModelFileError(f"The saved {self.kind!r} is damaged: {reason}.")

    def value[ValueT](self, name: str, value_type: type[ValueT]) -> ValueT:
        """Return an item of `data`, or raise `ModelFileError` if it is missing or mistyped.

        Args:
            name: The key.
            value_type: The exact type that the value must have.
        """
        value = self.data.get(name)
        self.require(type(value) is value_type, f"{name!r} must have type {value_type.__name__}")
        assert isinstance(value, value_type)
        return value

    def array[ScalarT: np.generic](
        self, name: str, dtype: type[ScalarT], *shape: int | None
    ) -> NDArray[ScalarT]:
        """Return a contiguous array, or raise `ModelFileError` if it is missing or mismatched.

        Args:
            name: The key in `arrays`.
            dtype: The required dtype.
            *shape: The required length of each axis. None allows any length.
        """
        self.require(name in self.arrays, f"the array {name!r} is missing")
        array = self.arrays[name]
        has_shape = array.ndim == len(shape) and all(
            expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
        )
        self.require(has_shape, f"{name!r} has shape {array.shape}, expected {shape}")
        self.require(array.dtype == dtype, f"{name!r} must have dtype {dtype.__name__}")
        return np.ascontiguousarray(array)


@runtime_checkable
class Savable(Protocol):
    """A predictor or transformer that a model file can store. Register it in `kodachi_savables`.

    Examples:
        >>> predictor = kd.fit("baseline", penguins, target="species").predictor
        >>> predictor.to_state().kind in kd.registry().savables
        True
    """

    kind: ClassVar[str]
    version: ClassVar[int]
    """The format version that `to_state` writes. `from_state` also receives earlier ones."""

    def to_state(self) -> State:
        """Return the object as JSON values and arrays."""
        ...

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        """Return the restored object, after validating every index and loop bound of its kernels.

        Args:
            state: The untrusted state.
            schema: The schema of the object's input.
        """
        ...
