import os
import pickle
import signal
import subprocess
import sys
import time

import attrs
import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import SettingError
from kodachi_cart import DecisionTree, Histogram
from support.third_party import are_trees_equal, build_dataset, make_mixed_frame

SPLITTERS = ["exhaustive", "histogram", "random"]
INF, NAN = float("inf"), float("nan")


def fit(frame, task=None, **params):
    return kd.fit(DecisionTree(**params), pl.DataFrame(frame), target="y", task=task)


@pytest.mark.parametrize("splitter", SPLITTERS)
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([1_700_000_000, 1_700_000_001], [0.0, 1.0]),
        ([0.0, 1e-8], [0.0, 1.0]),
        ([1.0, np.nextafter(1.0, 2.0)], [0.0, 1.0]),
        ([-1.7e308, 1.7e308], [0.0, 1.0]),
        ([0.0, 1.0], [1e9, 1e9 + 1]),
        ([0.0, 1.0], [0.0, 1e-9]),
        ([-INF, 0.0, INF, NAN], [0.0, 1.0, 2.0, 3.0]),
        ([1.0, NAN], [0.0, 1.0]),
        (["a", None], [0.0, 1.0]),
        ([0.0, 1.0, 2.0], [1.0, 1.5, 1e12]),
    ],
    ids=str,
)
def test_tree_separates_close_and_extreme_values(splitter, x, y):
    fitted = fit({"x": x * 50, "y": y * 50}, "regression", splitter=splitter)
    assert fitted.predict(pl.DataFrame({"x": x})).to_list() == pytest.approx(y, rel=1e-14, abs=0)


@pytest.mark.parametrize("n_rows", [100, 2_000])
def test_tree_treats_signed_zeros_as_equal(n_rows):
    assert fit({"x": [0.0, -0.0] * n_rows, "y": [0, 1] * n_rows}).predictor.n_leaves == 1


@pytest.mark.parametrize("splitter", SPLITTERS)
@pytest.mark.parametrize("x", [[0.0, 1.0], ["a", "b"]])
@pytest.mark.parametrize("heavier", [0, 1])
def test_unseen_missing_value_follows_heavier_child(splitter, x, heavier):
    weights = [5.0, 1.0] if heavier == 0 else [1.0, 5.0]
    frame = pl.DataFrame({"x": x * 5, "y": [0, 1] * 5, "w": weights * 5})
    fitted = kd.fit(DecisionTree(splitter=splitter), frame, target="y", weight="w")
    assert fitted.predict_row({"x": None}) == heavier


@pytest.mark.parametrize("splitter", SPLITTERS)
def test_tree_predicts_mean_for_constant_columns(splitter):
    frame = pl.DataFrame({"a": [1.0] * 4, "b": [None] * 4, "c": ["k"] * 4, "y": [1.5, 2, 3, 5.5]})
    assert fit(frame, splitter=splitter).predict(frame).to_list() == [3.0] * 4


def test_tree_learns_xor_through_zero_gain_split():
    frame = pl.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "y": [0, 1, 1, 0]})
    fitted = fit(frame)
    assert fitted.predictor.depth == 2
    assert fitted.predict(frame).equals(frame["y"])


@pytest.mark.parametrize("splitter", SPLITTERS)
def test_feature_sampling_continues_until_splittable_column(splitter):
    frame = pl.DataFrame({"x": [0, 1] * 50, "y": [0, 1] * 50})
    frame = frame.with_columns(**{f"c{index}": 7 for index in range(20)})
    assert fit(frame, max_features=1, splitter=splitter).predict(frame).equals(frame["y"])


@pytest.mark.parametrize("splitter", ["exhaustive", "histogram"])
@pytest.mark.parametrize("n_categories", [300, 4_000])
def test_categorical_split_handles_high_cardinality(splitter, n_categories):
    y = np.random.default_rng(0).integers(2, size=n_categories).tolist()
    frame = pl.DataFrame({"x": [f"k{code}" for code in range(n_categories)] * 2, "y": y * 2})
    fitted = fit(frame, splitter=splitter)
    assert fitted.predictor.n_leaves == 2
    assert fitted.predict(frame).equals(frame["y"])


@pytest.mark.parametrize("splitter", SPLITTERS)
def test_leaves_match_training_partition(splitter):
    frame = make_mixed_frame(3_000).with_columns(many=(pl.int_range(3_000) % 900).cast(pl.String))
    fitted = fit(frame, splitter=splitter)
    trees = fitted.predictor.trees
    leaf_counts = np.bincount(trees.leaves(fitted.encode(frame)), minlength=trees.n_nodes)
    assert (leaf_counts == trees.mass * (trees.left == 0)).all()
    assert fitted.predict(frame).equals(frame["y"])


def test_histogram_splitter_resolves_values_beside_frequent_one():
    x = np.concatenate([np.zeros(19_700), np.arange(1, 301)])
    frame = pl.DataFrame({"x": x, "y": x > 100})
    assert (fit(frame, splitter="histogram").predict(frame) != frame["y"]).sum() <= 1


def test_histogram_splitter_is_exact_up_to_max_bins():
    frame = make_mixed_frame(2_000).with_columns(pl.selectors.float().round(1))
    exact, binned = (fit(frame, splitter=name).predictor.trees for name in SPLITTERS[:2])
    assert np.array_equal(exact.mass, binned.mass)
    coarse = fit(frame.select("a", "y"), splitter=Histogram(max_bins=4)).predictor.trees
    assert len(set(coarse.threshold[(coarse.left > 0) & (coarse.threshold < INF)])) == 3


def test_random_splitter_draws_uniform_thresholds():
    data = build_dataset(pl.DataFrame({"x": [10.0, 11.0, 20.0], "y": [0.5, 1.5, 2.5]}))
    stump = DecisionTree(splitter="random", max_depth=1)
    thresholds = [stump.fit(data, kd.Context(seed)).trees.threshold[0] for seed in range(400)]
    assert np.quantile(thresholds, [0, 0.25, 0.5, 1]) == pytest.approx([10, 12.5, 15, 20], abs=0.7)


@pytest.mark.parametrize(
    ("max_features", "fraction"),
    [(1, 1 / 8), (0.5, 4 / 8), ("sqrt", 2 / 8), ("log2", 3 / 8), (99, 1)],
)
def test_max_features_sets_sampling_probability(max_features, fraction):
    x = np.random.default_rng(0).normal(size=(40, 8))
    data = build_dataset(pl.DataFrame(x).with_columns(y=x[:, 5] > 0))
    stump = DecisionTree(max_features=max_features, max_depth=1)
    columns = [stump.fit(data, kd.Context(seed)).trees.column[0] for seed in range(300)]
    assert np.mean(np.array(columns) == 5) == pytest.approx(fraction, abs=0.08)


@pytest.mark.parametrize("splitter", SPLITTERS)
@pytest.mark.parametrize(
    "params", [{}, {"max_depth": 3}, {"max_features": 2, "ccp_alpha": 1e-4}], ids=str
)
def test_tree_is_deterministic_across_threads(splitter, params):
    frame = make_mixed_frame(12_000, regression=True)
    model = DecisionTree(splitter=splitter, **params)
    one, *others = (model.fit(build_dataset(frame), kd.Context(3, n)).trees for n in (1, 2, 8))
    assert all(are_trees_equal(one, other) for other in others)


def test_counts_equal_repeated_rows():
    data = build_dataset(make_mixed_frame(600, regression=True))
    counts = np.random.default_rng(0).poisson(1, 600).astype(np.int32)
    copies = data.take(np.repeat(np.arange(600), counts))
    model, context = DecisionTree(max_depth=3), kd.Context()
    counted, copied = (
        model.fit(attrs.evolve(data, counts=counts), context),
        model.fit(copies, context),
    )
    np.testing.assert_allclose(
        counted.predict(copies.features, context), copied.predict(copies.features, context)
    )


def test_tree_depth_exceeds_recursion_limit():
    frame = pl.DataFrame({"x": range(3_000), "y": [0, 1] * 1_500})
    fitted = pickle.loads(pickle.dumps(fit(frame, ccp_alpha=1e-12)))
    assert fitted.predictor.depth == 2_999 > sys.getrecursionlimit()
    assert fitted.predict(frame).equals(frame["y"])


def test_loaded_tree_prints_original_names(penguins, tmp_path):
    fitted = kd.fit(DecisionTree(max_depth=2), penguins, target="species")
    fitted.save(tmp_path / "tree.kodachi")
    text = str(kd.load(tmp_path / "tree.kodachi").predictor)
    assert text == str(fitted.predictor)
    assert "flipper_length_mm ≤ 206.5" in text
    assert "Gentoo" in text


@pytest.mark.parametrize(
    "params",
    [
        {"max_depth": 0},
        {"min_samples_split": 1},
        {"min_samples_leaf": 0.5},
        {"max_leaf_nodes": 1},
        {"ccp_alpha": -1.0},
        {"min_impurity_decrease": NAN},
        {"max_features": 1.5},
        {"max_features": True},
        {"impurity": "ginni"},
        {"splitter": "best"},
    ],
    ids=str,
)
def test_tree_rejects_invalid_parameter(params):
    with pytest.raises(SettingError, match=next(iter(params))):
        DecisionTree(**params)


LONG_FIT = """
import signal, polars as pl, kodachi as kd
frame = pl.DataFrame({{"x": range(400_000), "y": [0, 1] * 200_000}})
kd.fit("{0}", frame.head(100), target="y")
print("fitting", flush=True)
signal.alarm(60)
try:
    kd.fit(kd.model("{0}", **{1}), frame, target="y")
except KeyboardInterrupt:
    print("stopped", flush=True)
"""


@pytest.mark.skipif(os.name != "posix", reason="it sends a POSIX signal")
@pytest.mark.parametrize(
    ("name", "params"), [("tree", {"max_leaf_nodes": 10**6}), ("forest", {"bootstrap": False})]
)
def test_sigint_cancels_long_fit(name, params):
    command = [sys.executable, "-c", LONG_FIT.format(name, params)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "fitting\n"
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            signal_time = time.monotonic()
            assert process.stdout.readline() == "stopped\n"
            assert time.monotonic() - signal_time < 1
            assert process.wait(20) == 0  # so the kernels have returned too
        finally:
            process.kill()


def test_smoothing_matches_naive_shrinkage(penguins):
    def fit_tree(**params):
        return kd.fit(kd.model("tree", **params), penguins, "species").predictor.trees

    raw, smooth = fit_tree(), fit_tree(smoothing=7)
    expected = raw.value.copy()
    for parent in np.flatnonzero(raw.left):
        for child in (raw.left[parent], raw.left[parent] + 1):
            step = (raw.value[child] - raw.value[parent]) / (1 + 7 / raw.mass[parent])
            expected[child] = expected[parent] + step
    np.testing.assert_allclose(smooth.value, expected, atol=1e-14)


@pytest.mark.parametrize(("penalty", "root"), [(0, "code"), (1, "x")])
def test_category_penalty_offsets_gain_on_noise(penalty, root):
    frame = pl.DataFrame({"code": [f"c{min(row, 35)}" for row in range(40)], "x": np.arange(40.0)})
    frame = frame.with_columns(y=(pl.col("x") >= 20) ^ (pl.col("x") == 3))
    fitted = kd.fit(kd.model("tree", max_depth=1, category_penalty=penalty), frame, "y")
    assert frame.columns[fitted.predictor.trees.column[0]] == root


def test_candidates_ignore_high_cardinality_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(size=2_000)
    frame = pl.DataFrame({"x": x, "code": rng.integers(500, size=2_000).astype(str)})
    frame = frame.with_columns(y=0.5 * x + rng.normal(size=2_000))
    for model in DecisionTree().candidates(build_dataset(frame)):
        assert kd.fit(model, frame, "y").predictor.nodes()["column"][0] == "x"
