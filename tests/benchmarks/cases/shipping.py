"""Explaining rows, and saving and loading models."""

import functools
import pickle
import tempfile
from pathlib import Path

import numpy as np

import kodachi as kd
from benchmarks.harness import Case, Contender
from benchmarks.tables import generate_table, load_table
from kodachi.runtime import get_thread_count


def build_explain_contenders(make_table, n_rows, n_rounds=100, n_leaves=31):
    """Both sides explain trees of the same number and size, fitted on the same rows."""
    import lightgbm

    table = make_table()
    params = {"n_estimators": n_rounds, "learning_rate": 0.1, "min_samples_leaf": 2}
    model = kd.model("boosting", max_leaf_nodes=n_leaves, **params)
    fitted = kd.fit(model, table.train, target=table.target, task=table.task)
    kind = lightgbm.LGBMRegressor if table.task == "regression" else lightgbm.LGBMClassifier
    categories = [table.features.index(name) for name in table.categories]
    peer = kind(num_leaves=n_leaves, n_jobs=get_thread_count(), verbose=-1, **params)
    peer.fit(table.build_train_matrix(), table.train_y, categorical_feature=categories)
    frame, matrix = table.train[:n_rows], table.build_train_matrix()[:n_rows]
    return {
        "kodachi": Contender(lambda: fitted.explain(frame)),
        "LightGBM": Contender(lambda: peer.booster_.predict(matrix, pred_contrib=True)),
    }


@functools.cache
def fit_forests():
    from sklearn.ensemble import RandomForestClassifier

    table = generate_table(10_000)
    peer = RandomForestClassifier(100, n_jobs=get_thread_count())
    return (
        kd.fit(kd.model("forest", n_estimators=100), table.train, target=table.target),
        peer.fit(table.build_train_matrix(np.float32), table.train_y),
    )


@functools.cache
def fit_boosters():
    import lightgbm

    table = generate_table(10_000)
    model = kd.model("boosting", n_estimators=500, max_leaf_nodes=31)
    peer = lightgbm.LGBMClassifier(n_estimators=500, n_jobs=get_thread_count(), verbose=-1)
    return (
        kd.fit(model, table.train, target=table.target),
        peer.fit(table.build_train_matrix(), table.train_y),
    )


def build_file_contenders(make_models, peer_name, operation):
    """The peer is pickled, so it is neither synced to the disk, checksummed nor validated."""
    fitted, peer = make_models()
    directory = tempfile.TemporaryDirectory()  # removed once the functions that hold it are gone
    runs = {
        "save": (
            lambda: fitted.save(Path(directory.name, "ours")),
            lambda: Path(directory.name, "peer").write_bytes(pickle.dumps(peer)),
        ),
        "load": (
            lambda: kd.load(Path(directory.name, "ours")),
            lambda: pickle.loads(Path(directory.name, "peer").read_bytes()),
        ),
    }
    for save in runs["save"]:
        save()
    return dict(zip(("kodachi", peer_name), map(Contender, runs[operation]), strict=True))


def list_cases():
    def make_explain_case(name, make_table, *sizes, long=False):
        return Case(
            f"explain {name}",
            functools.partial(build_explain_contenders, make_table, *sizes),
            long=long,
        )

    def make_table_factory(*arguments, **keywords):
        return functools.partial(generate_table, *arguments, **keywords)

    yield make_explain_case("1 row of 28 columns", make_table_factory(10_000), 1)
    yield make_explain_case("150 × 28", make_table_factory(10_000), 150)
    yield make_explain_case("5k × 28", make_table_factory(10_000), 5_000)
    yield make_explain_case("2k rows of adult", lambda: load_table("adult"), 2_000)
    yield make_explain_case("500 rows of letter, 26 classes", lambda: load_table("letter"), 500, 10)
    yield make_explain_case(
        "300 rows, trees of 1,000 leaves", make_table_factory(10_000, classes=0), 300, 10, 1_000
    )
    yield make_explain_case("500 × 2,000", make_table_factory(2_000, 2_000), 500, 30, long=True)
    yield make_explain_case(
        "200 rows, 100 classes", make_table_factory(5_000, classes=100), 200, 5, long=True
    )
    for shape in ("categories", "nulls", "ties"):
        yield make_explain_case(
            f"2k × 28, {shape}", make_table_factory(10_000, shape=shape), 2_000, long=True
        )
    for operation in ("save", "load"):
        yield Case(
            f"{operation} a forest of 100 trees",
            functools.partial(build_file_contenders, fit_forests, "scikit-learn", operation),
        )
        yield Case(
            f"{operation} 500 boosted trees",
            functools.partial(build_file_contenders, fit_boosters, "LightGBM", operation),
        )
