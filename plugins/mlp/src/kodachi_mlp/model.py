"""The multilayer perceptron: hyperparameters, and the defaults that depend on the table's size."""

import math
from typing import ClassVar

import attrs
import numpy as np

from kodachi.arrays import Indices
from kodachi.compiling import get_blas_address
from kodachi.data import Dataset, Task
from kodachi.errors import LimitError
from kodachi.protocols import SearchSpace
from kodachi.runtime import Context, limit_blas_threads
from kodachi.settings import real, whole
from kodachi_mlp.encoding import (
    Float32s,
    InputEncoding,
    count_positions,
    encode_features,
    fit_encoding,
)
from kodachi_mlp.kernels import TrainingRows
from kodachi_mlp.network import NetworkLayout, build_layout
from kodachi_mlp.predictor import MLPPredictor
from kodachi_mlp.targets import encode_targets
from kodachi_mlp.training import TrainingConfig, build_basis, split_validation_rows, train_network

_MAX_PARAMETERS = 2**28
_MAX_NUMERIC_EMBEDDING_SIZE, _MAX_CATEGORY_EMBEDDING_SIZE = 4, 8
_TARGET_INPUT_COUNT = 128
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 32, 512
_DEFAULT_EPOCHS = 50
_MIN_DEFAULT_STEPS = 200
_MAX_DEFAULT_NETWORKS, _DEFAULT_NETWORK_ROWS = 4, 4_000
_MAX_DEFAULT_MULTIPLICATIONS = 2e11  # in the forward passes of one network


@attrs.frozen(kw_only=True)
class MLP:
    """A multilayer perceptron with learned embeddings of numbers and categories.

    It minimizes the log loss or the squared error with AdamW, and keeps the moving average of the
    weights that has the lowest validation loss.

    Args:
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        epochs: The length of the learning-rate schedule, in passes over the rows. None chooses it
            from the table's size.
        n_networks: The number of networks to average, each with its own seed and validation rows.
            None gives 4 up to 1,000 rows, and fewer for more rows.
        learning_rate: The peak learning rate.
        weight_decay: AdamW's decoupled weight decay.
        dropout: The fraction of hidden units that are dropped for each training row.
        batch_size: The number of rows in each step. None chooses it from the row count.
        validation_fraction: The fraction of rows, up to 10,000, that are held out for early
            stopping. 0 trains on all rows.

    Examples:
        >>> from kodachi_mlp import MLP
        >>> fitted = kd.fit(MLP(width=32, depth=2), penguins, target="species")
        >>> fitted.predict(penguins.head(1)).to_list()
        ['Adelie']
    """

    stored_name: ClassVar[str] = "kodachi_mlp.MLP"
    tasks: ClassVar[tuple[Task, ...]] = ("classification", "regression")

    width: int = attrs.field(default=96, validator=whole(1, at_most=4_096))
    depth: int = attrs.field(default=3, validator=whole(1, at_most=16))
    epochs: int | None = attrs.field(
        default=None, validator=whole(1, at_most=100_000, or_none=True)
    )
    n_networks: int | None = attrs.field(
        default=None, validator=whole(1, at_most=256, or_none=True)
    )
    learning_rate: float = attrs.field(default=0.01, validator=real(above=0, at_most=1))
    weight_decay: float = attrs.field(default=0.15, validator=real(at_least=0))
    dropout: float = attrs.field(default=0.0, validator=real(at_least=0, below=1))
    batch_size: int | None = attrs.field(
        default=None, validator=whole(1, at_most=8_192, or_none=True)
    )
    validation_fraction: float = attrs.field(default=0.1, validator=real(at_least=0, below=1))

    def get_search_space(self, data: Dataset) -> SearchSpace:
        return {
            "width": (32, 256, "log"),
            "depth": (1, 4),
            "learning_rate": (0.002, 0.03, "log"),
            "weight_decay": (0.01, 1.0, "log"),
            "dropout": (0.0, 0.3),
        }

    def complexity(self) -> tuple[float, ...]:
        return (6, self.n_networks or 1, self.depth * self.width)

    def fit(self, data: Dataset, context: Context) -> MLPPredictor:
        data = data.drawn()
        targets = encode_targets(data)
        encoding = fit_encoding(
            data.features.select([]) if targets.is_constant else data.features, context
        )
        embedding_sizes = _choose_embedding_sizes(encoding)
        n_outputs = len(targets.initial_scores)
        if not len(embedding_sizes):
            layout = build_layout(encoding, embedding_sizes, [n_outputs])
            constant = np.array([[*targets.initial_scores, 0]], np.float32)
            return MLPPredictor(encoding, layout, constant, targets.scaling)

        layout = build_layout(encoding, embedding_sizes, [self.width] * self.depth + [n_outputs])
        n_networks = self.n_networks or _choose_network_count(data.n_rows)
        if (n_parameters := n_networks * layout.n_parameters) > _MAX_PARAMETERS:
            raise LimitError(
                f"This model would have {n_parameters:,} parameters; the limit is "
                f"{_MAX_PARAMETERS:,}. Lower `width` or `n_networks`, or drop columns."
            )
        batch_size = int(self.batch_size or _choose_batch_size(data.n_rows))
        rows = TrainingRows(
            encode_features(encoding, data.features, context),
            targets.values,
            (data.mass / data.mass.mean()).astype(np.float32),
            build_basis(encoding.knots),
            int(embedding_sizes[: len(encoding.knots)].sum()),
            batch_size,
            get_blas_address("sgemm"),
            context.stop_flag,
        )
        config = TrainingConfig(
            self._choose_step_count(data.n_rows, batch_size, layout),
            self.learning_rate,
            self.weight_decay,
            self.dropout,
            targets.initial_scores,
        )

        def fit_network(index: int) -> Float32s:
            child = context.child(index)
            fold = split_validation_rows(data, self.validation_fraction, child.seed)
            return train_network(layout, rows, fold, config, child.child(0), advance)

        n_checkpoints = n_networks * config.n_checkpoints
        with limit_blas_threads(), context.progress("checkpoints", n_checkpoints) as advance:
            networks = context.map(fit_network, range(n_networks))
        return MLPPredictor(encoding, layout, np.stack(networks), targets.scaling)

    def _choose_step_count(self, n_rows: int, batch_size: int, layout: NetworkLayout) -> int:
        if self.epochs:
            return math.ceil(self.epochs * n_rows / batch_size)
        max_samples = _MAX_DEFAULT_MULTIPLICATIONS / int(layout.layer_offsets[-1])
        n_samples = min(_DEFAULT_EPOCHS * n_rows, max_samples)
        return max(math.ceil(n_samples / batch_size), _MIN_DEFAULT_STEPS)


def _choose_network_count(n_rows: int) -> int:
    """Return more networks for a small table, where one validation set stops training noisily."""
    return min(max(_DEFAULT_NETWORK_ROWS // n_rows, 1), _MAX_DEFAULT_NETWORKS)


def _choose_batch_size(n_rows: int) -> int:
    """Return a power of two near the square root of `n_rows`."""
    return int(np.clip(2 ** math.ceil(math.log2(n_rows) / 2), _MIN_BATCH_SIZE, _MAX_BATCH_SIZE))


def _choose_embedding_sizes(encoding: InputEncoding) -> Indices:
    """Return the number of network inputs for each column: fewer if there are many columns."""
    sizes = np.minimum(count_positions(encoding) // 2, _MAX_CATEGORY_EMBEDDING_SIZE)
    n_knot_intervals = (np.diff(encoding.knots) > 0).sum(axis=1)
    max_size = np.clip(_TARGET_INPUT_COUNT // max(len(sizes), 1), 1, _MAX_NUMERIC_EMBEDDING_SIZE)
    sizes[: len(encoding.knots)] = np.minimum(n_knot_intervals - 2, max_size)
    return np.clip(sizes, 1, 2 * max_size)
