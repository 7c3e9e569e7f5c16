"""The training of one network: initialization, the learning-rate schedule and early stopping."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kodachi.arrays import Floats, Indices
from kodachi.data import Dataset
from kodachi.errors import DataError
from kodachi.resampling import Fold, Holdout, Rows
from kodachi.runtime import Context
from kodachi_mlp.encoding import CLIP_BOUND, MAX_KNOTS, Float32s
from kodachi_mlp.kernels import N_BASIS_FUNCTIONS, Schedule, TrainingRows, Workspace, run_batches
from kodachi_mlp.network import NetworkLayout, get_layers

_MAX_VALIDATION_ROWS = 10_000
_MIN_ROWS_TO_SPLIT = 20
_MAX_CHECKPOINTS = 40
_EARLY_STOPPING_FRACTION = 0.3
_WARMUP_FRACTION = 0.05
_AVERAGING_FRACTION = 0.03
_N_MASK_OFFSETS = 2**14
# Adam's step does not depend on the gradient's scale, so an amplitude acts as a learning rate.
_LINEAR_AMPLITUDE = 2.0
_COEFFICIENT_STD = 0.1
_CATEGORY_STD = 0.1


class TrainingConfig(NamedTuple):
    """The hyperparameters of one network, with every default resolved."""

    n_steps: int
    learning_rate: float
    weight_decay: float
    dropout: float
    initial_scores: Floats
    """The best constant output, which initializes the last bias."""

    @property
    def n_checkpoints(self) -> int:
        return min(self.n_steps, _MAX_CHECKPOINTS)


def build_basis(knots: Floats) -> Float32s:
    """Return each numeric column's basis functions at its knots and for a missing value.

    They are the clipped z-score, a missing-value indicator, and cosines of the knot's rank whose
    amplitude decreases with the frequency.
    """
    basis = np.zeros((len(knots), MAX_KNOTS + 1, N_BASIS_FUNCTIONS), np.float32)
    basis[:, :MAX_KNOTS, 0] = _LINEAR_AMPLITUDE * knots
    basis[:, MAX_KNOTS, 1] = _LINEAR_AMPLITUDE
    n_inner_knots = (np.abs(knots) < CLIP_BOUND).sum(axis=1, keepdims=True)
    ranks = np.clip((np.arange(MAX_KNOTS) - 0.5) / n_inner_knots, 0, 1)
    for frequency in range(1, N_BASIS_FUNCTIONS - 1):
        amplitude = (frequency < n_inner_knots) / frequency**2
        basis[:, :MAX_KNOTS, 1 + frequency] = amplitude * np.cos(np.pi * frequency * ranks)
    return basis


def initialize_parameters(
    layout: NetworkLayout, n_numeric_inputs: int, initial_scores: Floats, rng: np.random.Generator
) -> Float32s:
    """Return a parameter vector and basis coefficients that predict `initial_scores`."""
    parameters = np.zeros(layout.n_parameters + n_numeric_inputs * N_BASIS_FUNCTIONS, np.float32)
    *hidden_layers, (_, output_bias) = get_layers(layout, parameters)
    for weights, _ in hidden_layers:
        weights[:] = rng.normal(0, 1 / math.sqrt(len(weights)), weights.shape)
    output_bias[:] = initial_scores
    category_tables = parameters[layout.table_offsets[n_numeric_inputs] : layout.table_offsets[-1]]
    category_tables[:] = rng.normal(0, _CATEGORY_STD, len(category_tables))
    coefficients = parameters[layout.n_parameters :].reshape(-1, N_BASIS_FUNCTIONS)
    coefficients[:, 2:] = rng.normal(0, _COEFFICIENT_STD, coefficients[:, 2:].shape)
    _, first_inputs = np.unique(layout.input_columns[:n_numeric_inputs], return_index=True)
    coefficients[first_inputs] = 0
    coefficients[first_inputs, 0] = 1 / _LINEAR_AMPLITUDE
    return parameters


def allocate_workspace(
    layout: NetworkLayout,
    parameters: Float32s,
    batch_size: int,
    dropout: float,
    rng: np.random.Generator,
) -> Workspace:
    """Return the buffers for training from `parameters`."""
    shape = len(layout.layer_sizes), batch_size * int(layout.layer_sizes.max())
    n_masks = batch_size * int(layout.layer_sizes[1:].max()) + _N_MASK_OFFSETS
    return Workspace(
        gradient=np.zeros_like(parameters),
        first_moment=np.zeros_like(parameters),
        second_moment=np.zeros_like(parameters),
        average=parameters.copy(),
        activations=np.empty(shape, np.float32),
        slopes=np.empty(shape, np.float32),
        deltas=np.empty(shape, np.float32),
        dropout_masks=((rng.random(n_masks) >= dropout) / (1 - dropout)).astype(np.float32),
    )


def split_validation_rows(data: Dataset, fraction: float, seed: int) -> Fold:
    """Return the training and validation rows. Both are all rows if no split is possible."""
    all_rows = np.arange(data.n_rows)
    if not fraction or data.n_rows < _MIN_ROWS_TO_SPLIT:
        return Fold(all_rows, all_rows)
    classes = data.y if data.task == "classification" else None
    holdout = Holdout(min(fraction, _MAX_VALIDATION_ROWS / data.n_rows))
    try:
        return holdout.split(Rows(data.n_rows, classes, data.groups, data.time), seed)[0]
    except DataError:  # there is only one group or one timestamp
        return Fold(all_rows, all_rows)


def train_network(
    layout: NetworkLayout,
    data: TrainingRows,
    fold: Fold,
    config: TrainingConfig,
    context: Context,
    advance: Callable[[int], None],
) -> Float32s:
    """Return the averaged parameters at the checkpoint with the lowest validation loss."""
    rng = context.rng()
    parameters = initialize_parameters(layout, data.n_numeric_inputs, config.initial_scores, rng)
    workspace = allocate_workspace(layout, parameters, data.batch_size, config.dropout, rng)
    evaluation = workspace._replace(dropout_masks=np.ones_like(workspace.dropout_masks))
    averaging_rate = min(1.0, 1 / (_AVERAGING_FRACTION * config.n_steps))
    no_training = Schedule(np.zeros(0), 0, float(config.weight_decay), averaging_rate)

    def compute_validation_loss() -> float:
        return run_batches(layout, data, fold.held_out, workspace.average, evaluation, no_training)

    best_loss, best_checkpoint = compute_validation_loss(), 0
    best_parameters = workspace.average[: layout.n_parameters].copy()
    sampler = _RowSampler(fold.train, rng)
    for checkpoint in range(1, config.n_checkpoints + 1):
        start = (checkpoint - 1) * config.n_steps // config.n_checkpoints
        stop = checkpoint * config.n_steps // config.n_checkpoints
        learning_rates = _compute_learning_rates(np.arange(start, stop), config)
        schedule = no_training._replace(learning_rates=learning_rates, first_step=start)
        rows = sampler.draw_rows((stop - start) * data.batch_size)
        run_batches(layout, data, rows, parameters, workspace, schedule)
        loss = compute_validation_loss()
        context.raise_if_cancelled()
        advance(1)
        if loss < best_loss:
            best_loss, best_checkpoint = loss, checkpoint
            best_parameters = workspace.average[: layout.n_parameters].copy()
        elif checkpoint - best_checkpoint > _EARLY_STOPPING_FRACTION * config.n_checkpoints:
            advance(config.n_checkpoints - checkpoint)
            break
    return best_parameters


def _compute_learning_rates(steps: Indices, config: TrainingConfig) -> Floats:
    """Return the rates of a linear warmup followed by cosine decay."""
    progress = (steps + 0.5) / config.n_steps
    warmup = np.minimum(progress / _WARMUP_FRACTION, 1)
    rates: Floats = config.learning_rate * warmup * (1 + np.cos(np.pi * progress)) / 2
    return rates


class _RowSampler:
    """Draws rows from consecutive shuffled epochs."""

    def __init__(self, rows: Indices, rng: np.random.Generator) -> None:
        self._rows, self._rng, self._pending = rows, rng, rows[:0]

    def draw_rows(self, count: int) -> Indices:
        n_epochs = math.ceil((count - len(self._pending)) / len(self._rows))
        epochs = [self._rng.permutation(self._rows) for _ in range(n_epochs)]
        drawn, self._pending = np.split(np.concatenate([self._pending, *epochs]), [count])
        return drawn
