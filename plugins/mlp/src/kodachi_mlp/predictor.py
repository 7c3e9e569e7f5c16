"""The fitted networks: prediction and serialization."""

import functools
from collections.abc import Sequence
from typing import ClassVar, Self

import attrs
import numpy as np

from kodachi.arrays import AnyArray, Floats, Indices, as_read_only
from kodachi.data import Column, ColumnTable, Features, Schema
from kodachi.graph import Expression
from kodachi.protocols import State
from kodachi.runtime import Context
from kodachi_mlp.encoding import (
    Float32s,
    InputEncoding,
    count_positions,
    encode_rows,
    restore_encoding,
)
from kodachi_mlp.lowering import lower_networks
from kodachi_mlp.network import (
    NetworkLayout,
    build_layout,
    compute_scores,
    get_embedding_tables,
    get_layers,
)

_BLOCK_MULTIPLICATIONS = 2**26
_MAX_BLOCK_ROWS = 1024


@attrs.frozen(eq=False, slots=False, repr=False)
class MLPPredictor:
    """A fitted `MLP`: the mean prediction of networks that share one input encoding.

    Args:
        encoding: Maps each cell to a position in its column's embedding tables.
        layout: The layer sizes, and the offsets into each parameter vector.
        networks: One float32 parameter vector per network.
        target_scaling: For regression, the target's (mean, scale, minimum, maximum): the prediction
            is `mean + scale * output`, clipped to that range. Empty for classification.

    Examples:
        >>> model = kd.model("mlp", width=16, depth=1, n_networks=2)
        >>> predictor = kd.fit(model, penguins, target="species").predictor
        >>> len(predictor.networks), predictor.get_layers(0)[-1][0].shape
        (2, (16, 3))
    """

    kind: ClassVar[str] = "mlp"
    version: ClassVar[int] = 1

    encoding: InputEncoding
    layout: NetworkLayout
    networks: Float32s
    target_scaling: Floats

    def __repr__(self) -> str:
        sizes = " × ".join(map(str, self.layout.layer_sizes))
        return f"<MLPPredictor: {len(self.networks)} of {sizes} units>"

    def get_embedding_tables(self, network: int) -> list[Float32s]:
        """Return the table of each network input, whose column is in `layout.input_columns`.

        Args:
            network: The index of the network.
        """
        return get_embedding_tables(self.layout, as_read_only(self.networks[network]))

    def get_layers(self, network: int) -> list[tuple[Float32s, Float32s]]:
        """Return each affine layer's weights, of shape (n_inputs, n_outputs), and bias.

        Args:
            network: The index of the network.
        """
        return get_layers(self.layout, as_read_only(self.networks[network]))

    def predict(self, features: Features, context: Context) -> Floats:
        outputs, table = np.empty((features.n_rows, self.layout.layer_sizes[-1])), features.table

        def predict_block(start: int, stop: int) -> None:
            outputs[start:stop] = self._predict_rows(table, start, stop - start)

        row_multiplications = len(self.networks) * int(self.layout.layer_offsets[-1])
        block_rows = min(_BLOCK_MULTIPLICATIONS // row_multiplications + 1, _MAX_BLOCK_ROWS)
        context.map_blocks(predict_block, features.n_rows, block_rows)
        return outputs

    def predict_row(self, values: Floats) -> Floats:
        values = np.ascontiguousarray(values, np.float64)
        addresses = np.arange(0, values.nbytes, 8, dtype=np.uint64) + values.ctypes.data
        table = ColumnTable(addresses, np.zeros(len(values), np.bool_))
        return self._predict_rows(table, 0, 1).ravel()

    @functools.cached_property
    def _embedding_sizes(self) -> Indices:
        return np.bincount(self.layout.input_columns)

    def _predict_rows(self, table: ColumnTable, start: int, n_rows: int) -> Floats:
        sizes = self.layout.layer_sizes
        positions = np.empty((n_rows, len(self._embedding_sizes)), np.float32)
        encode_rows(self.encoding, table, start, positions)
        scores = np.empty((len(self.networks), n_rows, sizes[-1]))
        scratch = np.empty((2, sizes.max()), np.float32)
        compute_scores(self.layout, as_read_only(self.networks), positions, scratch, scores)
        if not len(self.target_scaling):
            scores = np.exp(scores - scores.max(axis=2, keepdims=True))
            scores /= scores.sum(axis=2, keepdims=True)
        # `np.mean` would change its summation order when there is one row and one output.
        outputs: Floats = functools.reduce(np.add, scores) / len(scores)
        if len(self.target_scaling):
            mean, scale, minimum, maximum = self.target_scaling
            outputs = np.clip(mean + scale * outputs, minimum, maximum)
        return outputs

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        scores = lower_networks(inputs, self.encoding, self.layout, self.networks)
        if not len(self.target_scaling):
            scores = [network_scores.softmax() for network_scores in scores]
        outputs = sum(scores[1:], scores[0]) / len(scores)
        if len(self.target_scaling):
            mean, scale, minimum, maximum = self.target_scaling.tolist()
            outputs = (mean + scale * outputs).clip(minimum, maximum)
        return outputs.mark_inexact(self.kind)

    def to_state(self) -> State:
        arrays: dict[str, AnyArray] = {
            **self.encoding._asdict(),
            "embedding_sizes": self._embedding_sizes,
            "hidden_sizes": self.layout.layer_sizes[1:-1],
            "networks": self.networks,
            "target_scaling": self.target_scaling,
        }
        return State(self.kind, self.version, arrays=arrays)

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        encoding = restore_encoding(state, schema.columns)
        table_lengths = count_positions(encoding)
        embedding_sizes = state.array("embedding_sizes", np.int64, len(table_lengths))
        hidden_sizes = state.array("hidden_sizes", np.int64, None)
        networks = state.array("networks", np.float32, None, None)
        n_parameters = networks.shape[1]
        state.require(len(networks) and n_parameters < 2**31, "'networks' has an invalid shape")
        state.require(np.isfinite(networks).all(), "a parameter is not finite")
        sizes = [*embedding_sizes.tolist(), *hidden_sizes.tolist()]
        state.require(
            min(sizes, default=1) > 0 and sum(sizes) < n_parameters, "a layer size is out of range"
        )
        n_classes = len(schema.target.classes)
        layout = build_layout(encoding, embedding_sizes, [*hidden_sizes.tolist(), n_classes or 1])
        state.require(layout.n_parameters == n_parameters, "the layer sizes do not fit 'networks'")
        target_scaling = state.array("target_scaling", np.float64, 0 if n_classes else 4)
        state.require(np.isfinite(target_scaling).all(), "the target's scaling is not finite")
        return cls(encoding, layout, networks, target_scaling)
