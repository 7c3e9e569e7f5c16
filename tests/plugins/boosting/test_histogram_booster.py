"""Whole fits of the histogram booster, compared with naive references and scikit-learn."""

import threading
import time

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss

import kodachi as kd
from kodachi.data import Column, Dataset, Features, Target
from kodachi.errors import CancelledError
from kodachi.runtime import Context
from kodachi.trees import CELLS_PER_COLUMN
from kodachi_boosting import GradientBoosting, Quantile, histogram_booster
from kodachi_boosting.config import BoostingConfig
from kodachi_boosting.histogram_booster import HistogramBooster
from kodachi_boosting.losses import Squared
from kodachi_boosting.objective import TRAIN, BoostingObjective
from kodachi_boosting.workspace import IN_BAG


def make_frame(n_rows, n_columns=5, n_classes=0, *, n_levels=None, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, n_columns))
    if n_levels:
        x = np.round(np.clip(x, -2, 2) * n_levels / 4)
    signal = np.sin(x[:, 0]) + x[:, 1] / x[:, 1].std() * (x[:, 2] > 0) + rng.normal(size=n_rows) / 3
    if n_classes:
        signal = np.digitize(signal, np.quantile(signal, np.arange(1, n_classes) / n_classes))
    return pl.DataFrame(x, [f"x{index}" for index in range(n_columns)]).with_columns(y=signal)


def make_mixed_frame(n_rows, n_columns=5, n_classes=0):
    """Return a frame with missing values and low- and high-cardinality categorical columns."""
    rng = np.random.default_rng(1)
    return make_frame(n_rows, n_columns, n_classes).with_columns(
        x0=pl.when(pl.col("x3") < 1).then("x0"),
        x1=pl.when(pl.col("x4") < 1).then((pl.col("x1") * 3).cast(pl.Int8).cast(pl.String)),
        x2=(pl.col("x2") * 200).cast(pl.Int32).cast(pl.String),
        w=rng.uniform(0.2, 3, n_rows),
    )


def make_single_tree(**params):
    defaults = {"n_estimators": 1, "learning_rate": 1.0, "min_samples_leaf": 1, "l2": 0.0}
    return GradientBoosting(**(defaults | params))


@pytest.mark.parametrize(
    ("n_classes", "peer"),
    [(0, HistGradientBoostingRegressor), (2, HistGradientBoostingClassifier)],
)
def test_booster_matches_scikit_learn_with_exact_bins(n_classes, peer):
    frame = make_frame(4000, n_classes=n_classes, n_levels=30)
    frame = frame.with_columns(x0=pl.when(pl.col("x3") < 5).then("x0"))
    params = {"learning_rate": 0.2, "max_leaf_nodes": 9, "min_samples_leaf": 30, "max_depth": 5}
    fitted = kd.fit(GradientBoosting(n_estimators=8, l2=2.0, **params), frame, "y")
    x = frame.drop("y").to_numpy()
    reference = peer(max_iter=8, l2_regularization=2.0, **params).fit(x, frame["y"])
    expected = reference.predict_proba(x) if n_classes else reference.predict(x)[:, np.newaxis]
    np.testing.assert_allclose(fitted.outputs(frame), expected, atol=1e-5)


@given(st.integers(0, 999), st.integers(1, 12), st.sampled_from([0, 0.5]))
def test_stump_has_maximum_split_score(seed, min_samples_leaf, l1):
    rng = np.random.default_rng(seed)
    x = np.where(rng.random(60) < 0.2, np.nan, rng.integers(0, 6, 60))
    y, w = rng.normal(size=60) + (x % 3 == 1), rng.uniform(0.5, 1.5, 60)
    w /= w.mean()
    gradients = w * (np.average(y, weights=w) - y)

    def score_split(left):
        sides = (left, ~left)
        return sum(max(abs(gradients[s].sum()) - l1, 0) ** 2 / (w[s].sum() + 1) for s in sides)

    frame = pl.DataFrame({"x": x, "y": y, "w": w})
    model = make_single_tree(max_leaf_nodes=2, min_samples_leaf=min_samples_leaf, l1=l1, l2=1.0)
    predicted = kd.fit(model, frame, "y", weight="w").predict(frame).to_numpy()
    actual = predicted == predicted[0]
    assert min_samples_leaf <= actual.sum() <= 60 - min_samples_leaf
    splits = [(x <= edge) | (np.isnan(x) & left) for edge in range(6) for left in (False, True)]
    best = max(
        score_split(split)
        for split in splits
        if min_samples_leaf <= split.sum() <= 60 - min_samples_leaf
    )
    assert score_split(actual) == pytest.approx(best, rel=1e-4)


def test_categorical_split_finds_any_partition():
    codes = np.tile(np.arange(40), 20)
    frame = pl.DataFrame({"c": codes.astype(str), "y": np.isin(codes % 7, (1, 4, 5)) * 2.0})
    fitted = kd.fit(make_single_tree(max_leaf_nodes=2), frame, "y")
    np.testing.assert_allclose(fitted.predict(frame), frame["y"], atol=1e-6)


@pytest.mark.parametrize("n_classes", [0, 2, 4])
def test_exported_trees_reproduce_training_loss(n_classes):
    frame = make_mixed_frame(1500, n_classes=n_classes).drop("x2")
    model = GradientBoosting(n_estimators=12, subsample=0.6, max_features=2)
    fitted = kd.fit(model, frame, "y", weight="w")
    outputs, y = fitted.outputs(frame), frame["y"].to_numpy()
    row_losses = (
        -np.log(outputs[np.arange(len(y)), y]) if n_classes else (outputs[:, 0] - y) ** 2 / 2
    )
    curve = fitted.predictor.curve
    assert curve["train"][-1] == pytest.approx(np.average(row_losses, weights=frame["w"]), rel=1e-9)
    assert (curve.height, fitted.predictor.trees.n_trees) == (13, 12 * (4 if n_classes > 2 else 1))


def test_vector_leaves_equal_newton_steps():
    frame = make_mixed_frame(1500, n_classes=5).drop("x2")
    model = make_single_tree(vector_leaves=True, max_leaf_nodes=6, learning_rate=0.1, l2=2.0)
    fitted = kd.fit(model, frame, "y", weight="w", task="classification")
    weights, one_hot = (frame["w"] / frame["w"].mean()).to_numpy(), np.eye(5)[frame["y"]]
    prior, actual = np.average(one_hot, axis=0, weights=weights), fitted.outputs(frame)
    leaf_outputs, leaves = np.unique(actual, axis=0, return_inverse=True)
    assert len(leaf_outputs) == 6
    for leaf, outputs in enumerate(leaf_outputs):
        leaf_weights = weights * (leaves == leaf)
        hessians = leaf_weights.sum() * prior * (1 - prior)
        expected = prior * np.exp(0.1 * leaf_weights @ (one_hot - prior) / (hessians + 2))
        np.testing.assert_allclose(outputs, expected / expected.sum(), rtol=1e-5)
    loss = np.average(-np.log(actual[one_hot == 1]), weights=weights)
    assert fitted.predictor.curve["train"][-1] == pytest.approx(loss, rel=1e-9)


def test_many_classes_default_to_vector_leaves_without_higher_loss(tmp_path):
    frame = make_frame(2400, n_classes=14).with_columns(pl.format("c{}", "y").alias("y"))
    train, test = frame[:600], frame[600:]
    vector, scalar = (kd.fit(GradientBoosting(vector_leaves=v), train, "y") for v in (None, False))
    trees = vector.predictor.trees
    assert (trees.n_trees, trees.value.shape[1]) == (vector.predictor.n_rounds, 14)
    assert "%" not in trees.text(vector.schema)
    actual, expected = (log_loss(test["y"], fitted.outputs(test)) for fitted in (vector, scalar))
    assert actual < 1.01 * expected
    vector.save(tmp_path / "model.kodachi")
    loaded = kd.load(tmp_path / "model.kodachi")
    np.testing.assert_array_equal(loaded.outputs(test), vector.outputs(test))


@pytest.mark.parametrize("min_samples_leaf", [7, 300, 4500])
def test_min_samples_leaf_holds_when_counts_wrap(min_samples_leaf):
    frame = make_frame(20_000, n_classes=2)
    model = GradientBoosting(n_estimators=4, min_samples_leaf=min_samples_leaf, max_depth=4)
    trees = kd.fit(model, frame, "y").predictor.trees
    assert trees.mass.min() >= min_samples_leaf
    assert trees.n_leaves >= 4 * 3
    assert trees.depths.max() <= 4


@pytest.mark.parametrize("quantile", [0.1, 0.5])
def test_quantile_leaves_equal_weighted_quantiles(quantile):
    frame = make_mixed_frame(900).drop("x2")
    model = make_single_tree(
        loss=Quantile(quantile=quantile), max_leaf_nodes=5, min_samples_leaf=20
    )
    fitted = kd.fit(model, frame, "y", weight="w")
    leaves = frame.with_columns(leaf=fitted.predict(frame)).partition_by("leaf")
    assert len(leaves) == 5
    for leaf in leaves:
        expected = np.quantile(leaf["y"], quantile, weights=leaf["w"], method="inverted_cdf")
        assert leaf["leaf"][0] == pytest.approx(expected)


@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_monotonic_constraints_override_data(loss):
    frame = make_frame(2000)
    model = GradientBoosting(loss=loss, n_estimators=30, monotonic_cst={"x0": 1, "x1": -1})
    fitted = kd.fit(model, frame, "y")

    def compute_increments(name):
        rows = [frame[:50].with_columns(pl.lit(v).alias(name)) for v in np.linspace(-3, 3, 40)]
        return np.diff(fitted.predict(pl.concat(rows)).to_numpy().reshape(40, 50), axis=0)

    assert compute_increments("x0").min() >= 0
    assert compute_increments("x0").sum(axis=0).min() > 1
    assert compute_increments("x1").max() <= 0


def test_monotonic_constraint_applies_to_positive_class():
    frame = make_frame(600, n_classes=2)
    model = GradientBoosting(n_estimators=10, monotonic_cst={"x0": -1})
    fitted = kd.fit(model, frame, "y", positive=0)
    low, high = (fitted.predict_proba(frame.with_columns(x0=v))["0"] for v in (-1.5, 1.5))
    assert (high < low).all()


@pytest.mark.parametrize(
    ("shape", "params"),
    [
        ((30_000, 12, 2), {"n_estimators": 4, "subsample": 0.7, "max_features": 0.5}),
        ((30_000, 12, 0), {"n_estimators": 3, "loss": "absolute"}),
        ((3000, 70, 0), {"n_estimators": 3}),
        ((3000, 6, 9), {"n_estimators": 3}),
        ((12_000, 6, 13), {"n_estimators": 3, "vector_leaves": True, "subsample": 0.7}),
        ((900, 5, 3), {"learning_rate": 0.5}),
    ],
)
def test_fit_is_deterministic_across_thread_counts(shape, params, monkeypatch):
    frame, actual = make_mixed_frame(*shape), []
    for threads in (1, 2, 8):
        monkeypatch.setenv("KODACHI_THREADS", str(threads))
        fitted = kd.fit(GradientBoosting(**params), frame, "y", weight="w")
        actual.append((fitted.outputs(frame).tobytes(), fitted.predictor.losses.tobytes()))
    assert actual[0] == actual[1] == actual[2]


def make_dataset(n_rows, n_columns=5):
    frame = make_frame(n_rows, n_columns)
    columns = [Column(name) for name in frame.columns[:-1]]
    features = Features(columns, frame.drop("y").to_numpy().T)
    return Dataset(features, Target("y"), frame["y"].to_numpy())


@pytest.mark.parametrize(("n_columns", "threads"), [(5, 1), (12, 3), (40, 2)])
def test_leaf_histograms_equal_naive_sums(n_columns, threads):
    """Covers direct builds, merged partial histograms and histogram subtraction."""
    data = make_dataset(30_000, n_columns)
    objective = BoostingObjective.from_dataset(data, Squared(), has_zero_init=False)
    config = BoostingConfig(max_leaf_nodes=8, subsample=0.8)
    roles = np.full(data.n_rows, TRAIN, np.uint8)
    booster = HistogramBooster(data, objective, roles, {}, config, Context(threads=threads))
    booster.run_rounds(1, keep_estimators=False)

    state = booster.worker_states[0]
    workspace, nodes = state.workspace, state.trees[0]
    assert (workspace.arguments["build_id"][0] > 0) == (threads > 1)
    leaves = np.flatnonzero(nodes["left"][:-2] == 0)  # the last two leaves need no histograms
    assert len(leaves) == 6
    for leaf in leaves:
        ranges = workspace.row_ranges[:, leaf, IN_BAG]
        rows = np.concatenate([workspace.row_indices[start:stop] for start, stop in ranges])
        index = nodes["histogram_index"][leaf]
        assert len(rows) == nodes["n_rows"][leaf]
        assert workspace.is_splittable[index].any()
        for column in np.flatnonzero(workspace.is_splittable[index]):
            expected = np.zeros(state.data.columns["n_bins"][column], np.int64)
            np.add.at(
                expected, state.data.by_column[column, rows], workspace.packed_gradients[rows]
            )
            actual = workspace.histograms[index, column, : len(expected)]
            np.testing.assert_array_equal(actual, expected.cumsum())


@pytest.mark.parametrize("n_histograms", [0, 5])
@pytest.mark.parametrize("threads", [1, 2])
def test_histogram_eviction_does_not_change_result(n_histograms, threads, monkeypatch):
    frame = make_mixed_frame(8000, 20)
    frame[0, "y"] = 1e12  # so that nodes are requantized too
    monkeypatch.setenv("KODACHI_THREADS", str(threads))
    model = GradientBoosting(n_estimators=4, max_features=0.5, random_cuts=0.5, min_samples_leaf=60)
    expected = kd.fit(model, frame, "y", weight="w").outputs(frame)
    max_bytes = n_histograms * 20 * CELLS_PER_COLUMN * 8
    monkeypatch.setattr(histogram_booster, "_MAX_HISTOGRAM_BYTES", max_bytes)
    np.testing.assert_array_equal(kd.fit(model, frame, "y", weight="w").outputs(frame), expected)


def test_histogram_memory_is_bounded_on_wide_table():
    data = make_dataset(100, 5000)
    objective = BoostingObjective.from_dataset(data, Squared(), has_zero_init=False)
    config, roles = BoostingConfig(min_samples_leaf=1), np.full(data.n_rows, TRAIN, np.uint8)
    booster = HistogramBooster(data, objective, roles, {}, config, Context(threads=16))
    workspace = booster.worker_states[0].workspace
    assert workspace.histograms.nbytes + workspace.partial_histograms.nbytes <= 2**27


def test_nested_fits_finish_with_equal_results():
    data, context = make_dataset(20_000), Context(threads=3)
    model = GradientBoosting(n_estimators=5)
    actual = context.map(lambda _: model.fit(data, context).trees.value.tobytes(), range(5))
    assert len(set(actual)) == 1


def test_cancel_stops_long_fit():
    data, context = make_dataset(20_000), Context(threads=2)
    GradientBoosting(n_estimators=1).fit(data, context)
    cpu_seconds_at_cancel = []

    def cancel_fit():
        cpu_seconds_at_cancel.append(time.process_time())
        context.cancel()

    threading.Timer(0.1, cancel_fit).start()
    with pytest.raises(CancelledError):
        GradientBoosting(n_estimators=1_000_000).fit(data, context)
    assert time.process_time() - cpu_seconds_at_cancel[0] < 1  # CPU time ignores machine load


def test_loss_exception_propagates_from_any_thread():
    @kd.loss("regression")
    def raising_loss(y, score):
        if y == 123 and score != 0:
            raise ValueError("this row")
        return (score - y) ** 2 / 2, score - y, 1.0

    frame = make_frame(20_000)
    frame[19_999, "y"] = 123
    with pytest.raises(ValueError, match="this row"):
        kd.fit(GradientBoosting(loss=raising_loss, n_estimators=3, init="zero"), frame, "y")


def test_cardinality_penalty_prefers_weak_numeric_signal():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=4000), rng.integers(0, 250, 4000).astype(str)
    frame = pl.DataFrame({"x": x, "noise": noise, "y": 0.17 * np.sign(x) + rng.normal(size=4000)})
    assert kd.fit(make_single_tree(max_leaf_nodes=2), frame, "y").predictor.trees.column[0] == 0
