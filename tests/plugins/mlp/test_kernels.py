"""The training kernel against a naive float64 NumPy network."""

import itertools

import numpy as np
import pytest

import kodachi as kd
from kodachi.compiling import get_blas_address
from kodachi.data import Column
from kodachi_mlp.encoding import encode_features, fit_encoding
from kodachi_mlp.kernels import N_BASIS_FUNCTIONS, Schedule, TrainingRows, run_batches
from kodachi_mlp.network import build_layout, get_embedding_tables, get_layers
from kodachi_mlp.training import allocate_workspace, build_basis

N_ROWS, N_NUMERIC_INPUTS = 40, 3
ALL_ROWS = np.arange(N_ROWS)


def build_problem(n_outputs):
    rng, context = np.random.default_rng(n_outputs), kd.Context()
    values = np.array([rng.normal(size=N_ROWS), rng.poisson(2, N_ROWS), rng.integers(0, 3, N_ROWS)])
    values[rng.random(values.shape) < 0.15] = np.nan
    features = kd.Features(
        [Column("a"), Column("b"), Column("c", "category", tuple("uvw"))], values
    )
    encoding = fit_encoding(features, context)
    layout = build_layout(encoding, np.array([2, 1, 2]), [7, 6, n_outputs])
    targets = rng.integers(0, n_outputs, N_ROWS) if n_outputs > 1 else rng.normal(size=N_ROWS)
    data = TrainingRows(
        encode_features(encoding, features, context),
        targets.astype(np.float32),
        rng.uniform(0.2, 2, N_ROWS).astype(np.float32),
        build_basis(encoding.knots),
        N_NUMERIC_INPUTS,
        N_ROWS,
        get_blas_address("sgemm"),
        context.stop_flag,
    )
    parameters = rng.normal(0, 0.5, layout.n_parameters + N_NUMERIC_INPUTS * N_BASIS_FUNCTIONS)
    return layout, data, parameters.astype(np.float32), rng


def compute_reference_loss(layout, data, parameters, dropout_mask=1.0):
    tables = get_embedding_tables(layout, parameters)
    coefficients = parameters[layout.n_parameters :].reshape(N_NUMERIC_INPUTS, -1)
    for index, column in enumerate(layout.input_columns[:N_NUMERIC_INPUTS]):
        tables[index] = data.basis[column] @ coefficients[index]
    x = np.column_stack(
        [
            np.interp(data.positions[:, column], np.arange(len(table)), table)
            for column, table in zip(layout.input_columns, tables, strict=True)
        ]
    )
    for weights, bias in get_layers(layout, parameters):
        scores = x @ weights + bias
        x = dropout_mask * scores * (1 + scores / np.sqrt(scores**2 + 2)) / 2
    if scores.shape[1] == 1:
        losses = (scores[:, 0] - data.targets) ** 2 / 2
    else:
        losses = np.log(np.exp(scores).sum(axis=1)) - scores[ALL_ROWS, data.targets.astype(int)]
    return np.mean(data.sample_weight * losses)


@pytest.mark.parametrize(("n_outputs", "mask"), list(itertools.product([1, 2, 5], [1.0, 1.25])))
def test_run_batches_gradient_matches_finite_differences(n_outputs, mask):
    layout, data, parameters, rng = build_problem(n_outputs)
    workspace = allocate_workspace(layout, parameters, N_ROWS, 0.0, rng)
    workspace.dropout_masks[:] = mask
    schedule = Schedule(np.zeros(1), 0, 0.0, 1.0)
    loss = run_batches(layout, data, ALL_ROWS, parameters, workspace, schedule) / N_ROWS

    def compute_loss(offset):
        return compute_reference_loss(layout, data, parameters.astype(np.float64) + offset, mask)

    assert loss == pytest.approx(compute_loss(0), rel=1e-5)
    steps = 1e-6 * np.eye(len(parameters))
    expected = np.array([compute_loss(step) - compute_loss(-step) for step in steps]) / 2e-6
    is_trained = np.ones(len(parameters), bool)
    is_trained[layout.table_offsets[0] : layout.table_offsets[N_NUMERIC_INPUTS]] = False
    np.testing.assert_allclose(
        workspace.gradient[is_trained], expected[is_trained], rtol=1e-3, atol=1e-5
    )


def test_run_batches_updates_match_adamw_with_moving_average():
    layout, data, parameters, rng = build_problem(3)
    workspace = allocate_workspace(layout, parameters, N_ROWS, 0.0, rng)
    layers = slice(layout.layer_offsets[-1])
    expected = average = parameters[layers].astype(np.float64)
    first = second = 0.0
    for step, rate in enumerate([0.01, 0.03, 0.02]):
        schedule = Schedule(np.array([rate]), step, 0.5, 0.25)
        run_batches(layout, data, ALL_ROWS, parameters, workspace, schedule)
        gradient = workspace.gradient[layers]
        first, second = 0.9 * first + 0.1 * gradient, 0.95 * second + 0.05 * gradient**2
        direction = first / (1 - 0.9 ** (step + 1)) / np.sqrt(second / (1 - 0.95 ** (step + 1)))
        expected = expected - rate * (direction + 0.5 * expected)
        average = 0.75 * average + 0.25 * expected
    np.testing.assert_allclose(parameters[layers], expected, atol=1e-4)
    np.testing.assert_allclose(workspace.average[layers], average, atol=1e-4)


def test_run_batches_stops_after_one_batch_when_cancelled():
    layout, data, parameters, rng = build_problem(1)
    workspace = allocate_workspace(layout, parameters, N_ROWS, 0.0, rng)
    arguments = np.tile(ALL_ROWS, 5), parameters, workspace, Schedule(np.zeros(0), 0, 0.0, 1.0)
    total_loss = run_batches(layout, data, *arguments)
    data.stop_flag[0] = 1
    assert run_batches(layout, data, *arguments) == pytest.approx(total_loss / 5)
