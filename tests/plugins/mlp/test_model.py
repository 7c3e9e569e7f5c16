import attrs
import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.data import Column, Target
from kodachi.errors import LimitError, ModelFileError
from kodachi_mlp import MLP, MLPPredictor
from kodachi_mlp.training import split_validation_rows

SMALL = MLP(width=32, depth=2, n_networks=2)


def make_frame(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, n_rows))
    level, is_missing = rng.integers(0, 12, n_rows), rng.random(n_rows) < 0.2
    return pl.DataFrame(
        {
            "a": a,
            "b": np.where(is_missing, np.nan, b),
            "level": level.astype(str),
            "y": np.sin(2 * a) + np.where(is_missing, 2, a * b) + level % 3,
        }
    )


def compute_rmse(fitted, frame):
    return np.sqrt(((fitted.predict(frame) - frame["y"]) ** 2).mean())


@pytest.fixture(scope="module")
def fitted():
    return kd.fit(SMALL, make_frame(1500), "y")


def test_fit_learns_interactions_categories_and_missingness(fitted):
    test = make_frame(500, seed=1)
    assert compute_rmse(fitted, test) < 0.2 * test["y"].std()


def test_predict_matches_documented_steps(fitted):
    frame, predictor = make_frame(50, seed=2), fitted.predictor
    encoding, positions = predictor.encoding, []
    for name, (unit, center, scale), knots in zip(
        "ab", encoding.scaling, encoding.knots, strict=True
    ):
        z = (frame[name].to_numpy() * unit - center) / scale
        position = np.interp(z / np.sqrt(1 + (z / 3) ** 2), knots, np.arange(len(knots)))
        positions.append(np.nan_to_num(position, nan=len(knots)))
    codes = [fitted.schema.columns[2].codes[level] for level in frame["level"]]
    positions.append(encoding.category_positions[codes])
    outputs = []
    for network in range(2):
        tables = predictor.get_embedding_tables(network)
        x = np.column_stack(
            [
                np.interp(positions[column], np.arange(len(table)), table)
                for column, table in zip(predictor.layout.input_columns, tables, strict=True)
            ]
        )
        for weights, bias in predictor.get_layers(network):
            scores = x @ weights + bias
            x = scores * (1 + scores / np.sqrt(scores**2 + 2)) / 2
        outputs.append(scores)
    mean, scale, minimum, maximum = predictor.target_scaling
    expected = np.clip(mean + scale * np.mean(outputs, axis=0), minimum, maximum)
    np.testing.assert_allclose(fitted.outputs(frame), expected, atol=1e-4)


def test_predict_saturates_for_extreme_values(fitted):
    frame = pl.DataFrame({"a": [1e30, 1e308, np.inf], "b": 0.0, "level": "1"})
    assert np.ptp(fitted.outputs(frame)) == 0


@pytest.mark.parametrize("column", ["a", "y"])
def test_fit_tolerates_one_extreme_outlier(column):
    frame, test = make_frame(1500), make_frame(500, seed=1)
    frame[7, column] = 1e12
    assert compute_rmse(kd.fit(SMALL, frame, "y"), test) < 0.6 * test["y"].std()


def test_fit_estimates_mean_of_skewed_target():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 4000)
    frame = pl.DataFrame({"x": x, "y": rng.lognormal(2 * x, 1.2)})
    predicted = kd.fit(SMALL, frame, "y").predict(pl.DataFrame({"x": [1]}))
    assert predicted[0] == pytest.approx(frame.filter(x=1)["y"].mean(), rel=0.15)


def test_fit_stays_near_prior_on_noise():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(rng.normal(size=(1300, 20))).with_columns(y=rng.integers(0, 2, 1300))
    loss, prior_loss = (
        kd.score(
            "log_loss", frame["y"][300:], kd.fit(name, frame[:300], "y").predict_proba(frame[300:])
        )
        for name in ("mlp", "baseline")
    )
    assert loss < 1.03 * prior_loss


def test_fit_bounds_embedding_table_of_large_column():
    codes = np.arange(60_000) % 20_000
    frame = pl.DataFrame({"x": codes.astype(str), "y": codes % 2})
    predictor = kd.fit(attrs.evolve(SMALL, epochs=1), frame, "y").predictor
    assert len(predictor.get_embedding_tables(0)[0]) == 2**13 + 2


def test_fit_rejects_too_many_parameters():
    with pytest.raises(LimitError, match="`width`"):
        kd.fit(MLP(width=4096, depth=16, n_networks=2), make_frame(50), "y")


def test_split_validation_rows_respects_groups_and_time():
    index = np.arange(200)
    data = kd.Dataset(kd.Features([Column("x")], [index * 1.0]), Target("y"), index * 1.0)
    train, held_out = split_validation_rows(attrs.evolve(data, groups=index % 20), 0.1, seed=0)
    assert set(train % 20).isdisjoint(held_out % 20)
    _, held_out = split_validation_rows(attrs.evolve(data, time=199 - index), 0.1, seed=0)
    assert held_out.tolist() == list(range(20))
    train, _ = split_validation_rows(attrs.evolve(data, groups=index * 0), 0.1, seed=0)
    assert len(train) == 200


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("numeric_columns", 3),
        ("categorical_columns", 0),
        ("category_offsets", -1),
        ("category_positions", -1),
        ("category_positions", 500),
        ("scaling", 0),
        ("knots", np.nan),
        ("embedding_sizes", 2**62),
        ("hidden_sizes", 33),
        ("networks", np.inf),
        ("target_scaling", np.nan),
    ],
)
def test_from_state_rejects_invalid_value(fitted, name, value):
    state = fitted.predictor.to_state()
    array = state.arrays[name].copy()
    array.flat[0] = value
    corrupt = attrs.evolve(state, arrays={**state.arrays, name: array})
    with pytest.raises(ModelFileError):
        MLPPredictor.from_state(corrupt, fitted.schema)
