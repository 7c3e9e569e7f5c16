"""A 10-fold comparison of five kinds of model, from the raw frame or file to the mean scores.

The peer is `cross_val_score` with one process for each core, which is its quickest form. It encodes
inside each fold, as it must to be honest, and computes no training score. Both sides have the
same folds and settings, and the loss shown is the best model's.
"""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import kodachi as kd
from benchmarks.comparison_peer import compute_mean_losses
from benchmarks.harness import Case, Contender
from benchmarks.tables import generate_table, load_table
from kodachi.runtime import get_thread_count


def list_model_specs(task):
    return [
        "logistic" if task == "classification" else "linear(l2=1)",
        "tree(min_samples_leaf=20)",
        "forest(min_samples_leaf=5, max_features='sqrt')",
        "boosting(n_estimators=100, learning_rate=0.1, max_leaf_nodes=31, min_samples_leaf=20, "
        "subsample=1.0, max_features=1.0, l2=0)",
        "knn(n_neighbors=45)",
    ]


def get_metric_name(task):
    return "log_loss" if task == "classification" else "rmse"


def get_best_loss(leaderboard):
    for row in leaderboard:
        assert not row["error"], row  # a model that failed would have taken no time
    return leaderboard[0]["mean"]


def compute_fold_indices(table):
    """Our split, so that the peer's loss is on the same rows. A test row is in fold -1."""
    numbered = table.train.with_row_index("row number")
    study = kd.Study(numbered, table.target, task=table.task, ignore="row number")
    folds = np.full(numbered.height, -1)
    for number, fold in enumerate(study.folds):
        folds[study.train["row number"][fold.held_out]] = number
    return folds


@functools.cache
def start_peer_workers():
    """Start its worker processes, which import their libraries, before anything is timed."""
    small, cores = generate_table(100, 4).train, get_thread_count()
    compute_mean_losses(small, "y", "classification", np.arange(100) % (cores + 1), cores)


def build_api_contenders(table):
    folds = compute_fold_indices(table)
    start_peer_workers()

    def run_ours():
        study = kd.Study(table.train, table.target, task=table.task)
        return get_best_loss(
            study.compare(
                list_model_specs(table.task), get_metric_name(table.task)
            ).table.to_dicts()
        )

    def run_peer():
        return min(
            compute_mean_losses(table.train, table.target, table.task, folds, get_thread_count())
        )

    return {"kodachi": Contender(run_ours, float), "scikit-learn": Contender(run_peer, float)}


def build_cli_contenders(table):
    scratch = tempfile.TemporaryDirectory()
    file = Path(scratch.name) / "table.csv"
    table.train.write_csv(file)
    np.save(file.with_suffix(".npy"), compute_fold_indices(table))

    def run_ours():
        models = [word for model in list_model_specs(table.task) for word in ("--model", model)]
        with tempfile.TemporaryDirectory(dir=scratch.name) as directory:
            params = ["--target", table.target, "--task", table.task, "--out", f"{directory}/run"]
            command = [Path(sys.executable).with_name("kodachi"), "compare", file, *params]
            output = subprocess.check_output(
                [*command, *models, "--metric", get_metric_name(table.task), "--json"]
            )
        return get_best_loss(json.loads(output)["leaderboard"])

    def run_peer():
        script = Path(__file__).parents[1] / "comparison_peer.py"
        arguments = [
            file,
            table.target,
            table.task,
            file.with_suffix(".npy"),
            str(get_thread_count()),
        ]
        return float(subprocess.check_output([sys.executable, "-P", script, *arguments]))

    return {"kodachi": Contender(run_ours, float), "scikit-learn": Contender(run_peer, float)}


def list_cases():
    tables = {
        "150 × 4": (lambda: generate_table(150, 4), False),
        "10k × 28": (lambda: generate_table(10_000), False),
        "california_housing": (lambda: load_table("california_housing"), False),
        "adult": (lambda: load_table("adult"), True),
        "satellite": (lambda: load_table("satellite"), True),
        "10k × 28, mostly categories": (lambda: generate_table(10_000, shape="categories"), True),
        "100k × 28": (lambda: generate_table(100_000), True),
    }
    for name, (make, long) in tables.items():
        yield Case(f"comparison, {name}", lambda make=make: build_api_contenders(make()), 4, long)
    yield Case("comparison by CLI, adult", lambda: build_cli_contenders(load_table("adult")), 4)
