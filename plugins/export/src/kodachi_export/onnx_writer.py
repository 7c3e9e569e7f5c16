"""Translates a model's graph to ONNX."""

import json
from importlib import metadata

import numpy as np
import onnx
from onnx import helper

from kodachi.arrays import AnyArray
from kodachi.data import Target
from kodachi.errors import ExportError
from kodachi.graph import Expression, TreeTable, sort_topologically
from kodachi.protocols import ModelGraph
from kodachi_export.onnx_builder import ML_DOMAIN, OnnxBuilder
from kodachi_export.onnx_inputs import ROW_DIMENSION, declare_input, encode_input
from kodachi_export.onnx_trees import add_trees

# The oldest versions with float64 trees and regular expressions.
_OPSETS = (helper.make_opsetid("", 21), helper.make_opsetid(ML_DOMAIN, 5))
_IR_VERSION = 10
# Their sum is π to 32 digits, and the product of each with a small integer is exact or negligible.
_PI_TERMS = (float(np.float32(np.pi)), np.pi - float(np.float32(np.pi)), 1.2246467991473532e-16)
_FUNCTIONS: dict[np.ufunc, str] = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.exp: "Exp",
    np.log: "Log",
    np.sqrt: "Sqrt",
    np.floor: "Floor",
}
_PREDICATES: dict[np.ufunc, str] = {
    np.isnan: "IsNaN",
    np.equal: "Equal",
    np.less: "Less",
    np.less_equal: "LessOrEqual",
}


def serialize_model(graph: ModelGraph) -> bytes:
    """Return the content of an ONNX file."""
    outputs = {"prediction": graph.prediction}
    if graph.probabilities is not None:
        outputs["probabilities"] = graph.probabilities
    if graph.bounds is not None:
        outputs |= zip(("lower", "upper"), graph.bounds, strict=True)
    for column in graph.columns:
        if column.name in ("", *outputs):
            raise ExportError(
                f"An ONNX input cannot be named {column.name!r}, because names must be non-empty "
                "and differ from those of the outputs. Rename the column and refit."
            )
    translator = _Translator(graph)
    for node in sort_topologically(outputs.values()):
        translator.translate(node)
    declared_outputs = [translator.add_output(name, node) for name, node in outputs.items()]
    builder = translator.builder
    inputs = [declare_input(column) for column in graph.columns]
    model = helper.make_model(
        helper.make_graph(builder.nodes, "kodachi", inputs, declared_outputs, builder.initializers),
        ir_version=_IR_VERSION,
        opset_imports=_OPSETS,
        producer_name="kodachi",
        producer_version=metadata.version("kodachi"),
        doc_string=graph.description,
    )
    properties = {
        "classes": graph.target.classes,
        "column_kinds": {column.name: column.kind for column in graph.columns},
    }
    helper.set_model_props(model, {key: json.dumps(value) for key, value in properties.items()})
    content: bytes = model.SerializeToString()
    return content


class _Translator:
    """Gives each node a float64 tensor of shape (n_rows, width), or (1, width) if constant."""

    def __init__(self, graph: ModelGraph) -> None:
        self._graph = graph
        self.builder = OnnxBuilder.from_reserved_names(column.name for column in graph.columns)
        self._values: dict[Expression, str] = {}
        self._conditions: dict[Expression, str] = {}
        self._constants: set[Expression] = set()

    def translate(self, node: Expression) -> None:
        if node.operator == "ufunc" and node.data in _PREDICATES:
            operands = map(self._get_value, node.operands)
            self._conditions[node] = self.builder.add_node(_PREDICATES[node.data], *operands)
        else:
            self._values[node] = self._add_operation(node)
        has_rows = node.operator in ("input", "concatenate", "trees")
        if not has_rows and self._constants.issuperset(node.operands):
            self._constants.add(node)

    def add_output(self, name: str, node: Expression) -> onnx.ValueInfoProto:
        builder, value = self.builder, self._get_rows(node)
        element_type: int = onnx.TensorProto.DOUBLE
        shape: list[str | int] = [ROW_DIMENSION, node.width]
        if name != "probabilities":
            value, shape = builder.add_node("Squeeze", value, builder.add_indices(1)), shape[:1]
        if name == "prediction" and self._graph.target.classes:
            labels = _get_labels(self._graph.target)
            indices = builder.add_cast(value, np.int64)
            value = builder.add_node("Gather", builder.add_constant(labels, labels.dtype), indices)
            element_type = helper.np_dtype_to_tensor_dtype(labels.dtype)
        builder.nodes.append(helper.make_node("Identity", [value], [name]))
        return helper.make_tensor_value_info(name, element_type, shape)

    def _add_operation(self, node: Expression) -> str:  # noqa: C901 - one case per primitive
        builder, operands = self.builder, node.operands
        match node.operator:
            case "input":
                return encode_input(builder, self._graph.columns[node.data])
            case "constant":
                return builder.add_constant([node.data])
            case "concatenate":
                return builder.add_node("Concat", *map(self._get_rows, operands), axis=1)
            case "select":
                indices = builder.add_indices(node.data)
                return builder.add_node("Gather", self._get_value(operands[0]), indices, axis=1)
            case "ufunc" if node.data in (np.sin, np.cos):
                return self._add_sinusoid(self._get_value(operands[0]), node.data is np.cos)
            case "ufunc":
                return builder.add_node(_FUNCTIONS[node.data], *map(self._get_value, operands))
            case "where":
                branches = map(self._get_value, operands[1:])
                return builder.add_node("Where", self._get_condition(operands[0]), *branches)
            case "round_to_float32":
                rounded = builder.add_cast(self._get_value(operands[0]), np.float32)
                return builder.add_cast(rounded, np.float64)
            case "inexact":
                return self._get_value(operands[0])
            case "max":
                axes = builder.add_indices(1)
                return builder.add_node("ReduceMax", self._get_value(operands[0]), axes)
            case "argmax":
                indices = builder.add_node("ArgMax", self._get_value(operands[0]), axis=1)
                return builder.add_cast(indices, np.float64)
            case "matmul":
                weights = builder.add_constant(node.data)
                return builder.add_node("MatMul", self._get_value(operands[0]), weights)
            case "lookup":
                return self._add_lookup(self._get_value(operands[0]), node.data)
            case "trees":
                return self._add_trees(node)

    def _add_sinusoid(self, angle: str, is_cosine: bool) -> str:
        """Return the sine of the distance to the nearest zero, with its sign.

        onnxruntime rounds sin(π) to 0, and a tree can split between 0 and NumPy's 1.2e-16.
        """
        add_node, add_constant = self.builder.add_node, self.builder.add_constant
        phase = add_constant(0.5 * is_cosine)
        half_turns = add_node("Div", angle, add_constant(np.pi))
        index = add_node("Round", add_node("Add", half_turns, phase))
        for term in _PI_TERMS:
            zero = add_node("Mul", add_node("Sub", index, phase), add_constant(term))
            angle = add_node("Sub", angle, zero)
        parity = add_node("Abs", add_node("Mod", index, add_constant(2), fmod=1))
        sign = add_node("Sub", add_constant(1), add_node("Add", parity, parity))
        return add_node("Mul", sign, add_node("Sin", angle))

    def _add_lookup(self, codes: str, table: AnyArray) -> str:
        builder = self.builder
        is_missing, last_row = builder.add_node("IsNaN", codes), builder.add_constant(-1)
        indices = builder.add_cast(builder.add_node("Where", is_missing, last_row, codes), np.int64)
        return builder.add_node("GatherND", builder.add_constant(table), indices)

    def _add_trees(self, node: Expression) -> str:
        table: TreeTable = node.data
        if not len(table.roots):
            return self._expand_rows(self.builder.add_constant([table.base]))
        # A categorical split reads a shifted copy of its column, so that no code is 0.
        is_categorical = np.zeros(len(table.column), np.bool_)
        is_categorical[list(table.category_sets)] = True
        keys = 2 * table.column + is_categorical
        used_keys = np.unique(keys[table.column >= 0])
        features = [self._get_rows(node.operands[key // 2]) for key in used_keys]
        for index in np.flatnonzero(used_keys % 2):
            one = self.builder.add_constant(1)
            features[index] = self.builder.add_node("Add", features[index], one)
        features = features or [self._expand_rows(self.builder.add_constant([[0]]))]
        column = np.where(table.column >= 0, used_keys.searchsorted(keys), -1)
        matrix = self.builder.add_node("Concat", *features, axis=1)
        return add_trees(self.builder, table._replace(column=column), matrix)

    def _get_value(self, node: Expression) -> str:
        return self._values.get(node) or self.builder.add_cast(self._conditions[node], np.float64)

    def _get_condition(self, node: Expression) -> str:
        return self._conditions.get(node) or self.builder.add_cast(self._values[node], np.bool_)

    def _get_rows(self, node: Expression) -> str:
        """Return the node's value with one row per input row, even if it is constant."""
        value = self._get_value(node)
        return self._expand_rows(value) if node in self._constants else value

    def _expand_rows(self, value: str) -> str:
        builder = self.builder
        n_rows = builder.add_node("Shape", self._graph.columns[0].name)
        shape = builder.add_node("Concat", n_rows, builder.add_indices(1), axis=0)
        return builder.add_node("Expand", value, shape)


def _get_labels(target: Target) -> AnyArray:
    """Return the classes as bool, int64 or float64 if that is lossless, or else as strings."""
    labels = np.array(target.classes)
    is_lossless = labels.dtype in (np.bool_, np.int64) or type(target.classes[0]) is float
    return labels if is_lossless else np.array(list(map(str, target.classes)), object)
