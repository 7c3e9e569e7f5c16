"""Default settings on the public data sets. Each case's `loss` is a geometric mean of ratios."""

import functools
import json
import time

import numpy as np

import kodachi as kd
from benchmarks.external_peers import ExternalPeer, prepare_catboost
from benchmarks.harness import Case, Contender
from benchmarks.tables import find_data_directory, load_table
from kodachi.runtime import get_thread_count

MIN_LOG_LOSS = 0.01


def load_peer_scores():
    return json.loads((find_data_directory() / "peer_scores.json").read_text())["scores"]


def fit_default(model, table):
    return kd.fit(model, table.train, table.target, task=table.task)


def compute_loss_ratio(model, peers, name):
    """Our loss over the first peer's stored one, on the splits that those were measured on."""
    first = load_table(name)
    seeds = range(3 if first.train.height + first.test.height < 10_000 else 1)
    tables = [load_table(name, seed) for seed in seeds]
    min_loss = 0 if first.task == "regression" else MIN_LOG_LOSS
    loss = max(
        np.mean([table.score_fitted(fit_default(model, table)) for table in tables]), min_loss
    )
    ratios = {peer: loss / max(load_peer_scores()[name][peer]["loss"], min_loss) for peer in peers}
    print(f"    {name:<20}", *(f"{ratio:.3f} × {peer}" for peer, ratio in ratios.items()))
    return ratios[peers[0]]


def compute_time_ratio(name):
    """CatBoost's time over boosting's. None with many classes, where it takes many minutes."""
    table = load_table(name)
    if table.task == "classification" and len(table.classes) > 2:
        return None
    categorical_indices = [table.features.index(name) for name in table.categories]
    inputs = table.build_train_matrix(), table.train_y, table.task, categorical_indices
    peer = ExternalPeer(prepare_catboost, *inputs, get_thread_count())
    kd.fit("boosting", table.train[:5000], table.target, task=table.task)  # it may compile
    our_seconds = time_call(fit_default, "boosting", table)
    peer_seconds = time_call(peer.run)
    print(f"    {name:<20}{our_seconds:8.3f} s against {peer_seconds:8.3f} s", flush=True)
    return peer_seconds / our_seconds


def time_call(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def build_mean_contender(ratio, *arguments):
    names = list(load_peer_scores())

    @functools.cache  # the harness runs ours twice, first to warm up
    def compute_mean():
        ratios = [ratio(*arguments, name) for name in names]
        return np.exp(np.mean(np.log([result for result in ratios if result is not None])))

    return {"kodachi": Contender(compute_mean, float)}


def list_cases():
    means = {
        "boosting's loss over CatBoost's": (
            compute_loss_ratio,
            "boosting",
            ("catboost", "lightgbm"),
        ),
        "the forest's loss over scikit-learn's": (
            compute_loss_ratio,
            "forest",
            ("sklearn_forest",),
        ),
        "CatBoost's time over boosting's": (compute_time_ratio,),
    }
    for name, arguments in means.items():
        yield Case(name, functools.partial(build_mean_contender, *arguments), long=True)
