"""Trees and forests. Both sides grow full trees, and neither scores out of bag."""

from functools import partial

import numpy as np

import kodachi as kd
from benchmarks.external_peers import ExternalPeer, prepare_intelex
from benchmarks.harness import Case, Contender
from benchmarks.tables import generate_table, load_table
from kodachi.runtime import get_thread_count
from support.third_party import ExactSplitter, own_gini


def make_our_contender(table, name, **params):
    model = kd.model(name, **params)
    fit = partial(kd.fit, model, table.train, target=table.target, task=table.task)
    return Contender(fit, table.score_fitted)


def make_peer_contender(table, module, family, order="F", **params):
    kind = getattr(module, family + ("Regressor" if table.task == "regression" else "Classifier"))
    matrix, y = table.build_train_matrix(np.float32, order), table.train_y
    return Contender(lambda: kind(random_state=0, **params).fit(matrix, y), table.score_peer)


def build_tree_contenders(make_table, **params):
    import sklearn.tree

    table = make_table()
    peer_params = {"criterion" if name == "impurity" else name: v for name, v in params.items()}
    return {
        "kodachi": make_our_contender(table, "tree", **params),
        "scikit-learn": make_peer_contender(table, sklearn.tree, "DecisionTree", **peer_params),
    }


def build_forest_contenders(make_table, n_estimators, name="forest", family="RandomForest"):
    import sklearn.ensemble

    table = make_table()
    jobs = get_thread_count() if table.train.height > 1_000 else 1  # its threads slow small fits
    return {
        "kodachi": make_our_contender(table, name, n_estimators=n_estimators, oob_score=False),
        "scikit-learn": make_peer_contender(
            table, sklearn.ensemble, family, n_estimators=n_estimators, n_jobs=jobs
        ),
    }


def build_forest_predict_contenders(make_table):
    table = make_table()
    fitted, estimator = (side.run() for side in build_forest_contenders(lambda: table, 30).values())
    frame, matrix = table.train.drop(table.target), table.build_train_matrix(np.float32)
    method = "predict" if table.task == "regression" else "predict_proba"
    return {
        "kodachi": Contender(partial(getattr(fitted, method), frame)),
        "scikit-learn": Contender(partial(getattr(estimator, method), matrix)),
    }


def build_histogram_forest_contenders(make_table, n_estimators):
    table = make_table()
    size = {"n_estimators": n_estimators}
    name = "RandomForestRegressor" if table.task == "regression" else "RandomForestClassifier"
    params = {"n_jobs": get_thread_count(), "random_state": 0, **size}
    matrix = table.build_train_matrix(np.float32, "F")
    peer = ExternalPeer(prepare_intelex, "ensemble", name, params, matrix, table.train_y)
    return {
        "kodachi": make_our_contender(
            table, "forest", splitter="histogram", oob_score=False, **size
        ),
        "intelex": Contender(peer.run, table.score_peer),
    }


def build_plugin_contenders(make_table, **params):
    table = make_table()
    return {
        "kodachi": make_our_contender(table, "tree", **params),
        "built-in": make_our_contender(table, "tree"),
    }


def make_table_factory(*arguments, **keywords):
    return partial(generate_table, *arguments, **keywords)


SHAPES = {
    "10k × 28": make_table_factory(10_000),
    "30k × 28, regression": make_table_factory(30_000, classes=0),
    "30k × 28, 10 classes": make_table_factory(30_000, classes=10),
    "10k × 28, 100 classes": make_table_factory(10_000, classes=100),
    "2k × 2,000": make_table_factory(2_000, 2_000),
    **{
        f"30k × 28, {s}": make_table_factory(30_000, shape=s)
        for s in ("categories", "nulls", "sorted", "ties")
    },
    **{name: partial(load_table, name) for name in ("adult", "flights", "letter", "mnist_5k")},
}


def list_cases():
    for label, table in {
        "150 × 28": make_table_factory(150),
        "1k × 28": make_table_factory(1_000),
    }.items():
        yield Case(f"tree fit, {label}", partial(build_tree_contenders, table))
        yield Case(f"forest fit, {label}, 100 trees", partial(build_forest_contenders, table, 100))
    large, huge = make_table_factory(100_000), make_table_factory(1_000_000)
    yield Case("tree fit, 100k × 28", partial(build_tree_contenders, large), 6)
    yield Case(
        "tree fit, 1M × 8", partial(build_tree_contenders, make_table_factory(1_000_000, 8)), 6
    )
    yield Case("tree fit, 1M × 28", partial(build_tree_contenders, huge), 6, long=True)
    yield Case(
        "tree fit, 30k × 28, entropy",
        partial(build_tree_contenders, make_table_factory(30_000), impurity="entropy"),
        6,
    )
    yield Case("forest fit, 100k × 28, 20 trees", partial(build_forest_contenders, large, 20), 5)
    yield Case(
        "forest fit, 1M × 28, 10 trees", partial(build_forest_contenders, huge, 10), 5, long=True
    )
    yield Case(
        "histogram forest fit, 100k × 28, 50 trees",
        partial(build_histogram_forest_contenders, large, 50),
        2,
    )
    yield Case(
        "histogram forest fit, 1M × 28, 10 trees",
        partial(build_histogram_forest_contenders, huge, 10),
        2,
        long=True,
    )
    name = "histogram forest fit, 10M × 28, 4 trees"
    yield Case(
        name,
        partial(build_histogram_forest_contenders, make_table_factory(10_000_000), 4),
        2,
        long=True,
    )
    for label, table in SHAPES.items():
        trees = 10 if "regression" in label or label == "flights" else 30
        yield Case(f"tree fit, {label}", partial(build_tree_contenders, table), 6)
        yield Case(
            f"forest fit, {label}, {trees} trees", partial(build_forest_contenders, table, trees), 5
        )
        if "nulls" not in label and label not in ("adult", "flights"):  # intelex takes no NaN
            name = f"histogram forest fit, {label}, {trees} trees"
            yield Case(
                name,
                partial(build_histogram_forest_contenders, table, trees),
                2,
                long="k ×" in label[:5] and "regression" not in label,
            )
    for label in ("30k × 28, regression", "30k × 28, sorted", "adult", "letter"):
        yield Case(
            f"forest predict, {label}", partial(build_forest_predict_contenders, SHAPES[label]), 4
        )
    extra_trees = partial(
        build_forest_contenders, make_table_factory(30_000), 30, "extra_trees", "ExtraTrees"
    )
    yield Case("extra trees fit, 30k × 28, 30 trees", extra_trees)
    yield Case(
        "tree fit, a user's impurity",
        partial(build_plugin_contenders, make_table_factory(30_000), impurity=own_gini),
        0.8,
    )
    yield Case(
        "tree fit, a third-party splitter",
        partial(build_plugin_contenders, make_table_factory(30_000), splitter=ExactSplitter()),
        0.5,
    )
