"""Accumulates the nodes and initializers of an ONNX graph."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from kodachi.errors import ExportError

ML_DOMAIN = "ai.onnx.ml"
_ML_OPERATORS = ("LabelEncoder", "TreeEnsemble")
_MAX_BYTES = onnx.checker.MAXIMUM_PROTOBUF - 2**24  # leaves room for the inputs and metadata


class OnnxBuilder:
    """Names each value, and emits identical nodes once, since ensemble members repeat them."""

    def __init__(self, names: Iterator[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._names = names
        self._names_by_digest: dict[bytes, str] = {}
        self._byte_count = 0

    @classmethod
    def from_reserved_names(cls, reserved_names: Iterable[str]) -> OnnxBuilder:
        names = (f"_{index}" for index in itertools.count())
        return cls(itertools.filterfalse(set(reserved_names).__contains__, names))

    def make_branch(self) -> OnnxBuilder:
        """Return a builder for a subgraph, whose names must differ from the outer graph's."""
        return OnnxBuilder(self._names)

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Return the name of the node's output. An array attribute becomes a tensor."""
        attributes = {
            name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            for name, value in attributes.items()
        }
        domain = ML_DOMAIN if operator in _ML_OPERATORS else None
        node = helper.make_node(operator, inputs, [], domain=domain, **attributes)
        name, is_new = self._intern(node.SerializeToString())
        if is_new:
            node.output.append(name)
            self.nodes.append(node)
        return name

    def add_constant(self, values: ArrayLike, dtype: DTypeLike = np.float64) -> str:
        tensor = numpy_helper.from_array(np.asarray(values, dtype))
        tensor.name, is_new = self._intern(tensor.SerializeToString())
        if is_new:
            self.initializers.append(tensor)
        return tensor.name

    def add_indices(self, *indices: int) -> str:
        return self.add_constant(indices, np.int64)

    def add_cast(self, value: str, dtype: DTypeLike) -> str:
        return self.add_node("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _intern(self, content: bytes) -> tuple[str, bool]:
        """Return the name for a serialized node or tensor, and whether it is the first use."""
        digest = hashlib.blake2b(content).digest()
        if digest in self._names_by_digest:
            return self._names_by_digest[digest], False
        self._byte_count += len(content)
        if self._byte_count > _MAX_BYTES:
            raise ExportError(
                "The model exceeds ONNX's file size limit of 2 GiB. Use fewer or smaller trees."
            )
        self._names_by_digest[digest] = name = next(self._names)
        return name, True
