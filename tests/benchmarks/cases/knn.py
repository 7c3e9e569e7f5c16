"""kNN: one fit and the prediction of the test rows, because peers divide that work differently."""

import dataclasses
import functools

import numpy as np
import polars as pl

import kodachi as kd
from benchmarks import external_peers
from benchmarks.external_peers import ExternalPeer
from benchmarks.harness import Case, Contender
from benchmarks.tables import generate_table, load_table
from kodachi.runtime import get_thread_count


def build_peer_matrices(table):
    """What we measure distance on: standardized numbers with the mean for missing, and one-hot."""
    from sklearn.preprocessing import OneHotEncoder

    train, test = table.build_train_matrix(), table.build_test_matrix()
    is_text = np.isin(table.features, list(table.categories))
    means, deviations = np.nanmean(train, axis=0), np.nanstd(train, axis=0)
    varies = ~is_text & (deviations > 0)
    parts = [[np.nan_to_num((m - means)[:, varies] / deviations[varies])] for m in (train, test)]
    if is_text.any():
        encoder = OneHotEncoder(sparse_output=False, handle_unknown="ignore").fit(train[:, is_text])
        for part, matrix in zip(parts, (train, test), strict=True):
            part.append(encoder.transform(matrix[:, is_text]))
    return [np.ascontiguousarray(np.hstack(part)) for part in parts]


def aggregate_neighbors(table, y, rows):
    """The vote of the rows that a bare search found."""
    if table.task == "regression":
        return y[rows].mean(axis=1)
    cells = np.arange(len(rows))[:, None] * len(table.classes) + y[rows]
    probabilities = (
        np.bincount(cells.ravel(), minlength=len(rows) * len(table.classes)) / rows.shape[1]
    )
    return probabilities.reshape(len(rows), -1)


def fit_and_predict(module, table, train, test, y, **params):
    if table.task == "regression":
        return module.KNeighborsRegressor(**params).fit(train, y).predict(test)
    return module.KNeighborsClassifier(**params).fit(train, y).predict_proba(test)


def prepare_scikit_learn(table, train, test, y, params):
    from sklearn import neighbors

    jobs = get_thread_count() if len(train) > 1000 else None  # on small tables threads only slow it
    return lambda: fit_and_predict(neighbors, table, train, test, y, n_jobs=jobs, **params)


def prepare_intelex(table, train, test, y, params):
    name = "KNeighborsRegressor" if table.task == "regression" else "KNeighborsClassifier"
    train, test = train.astype(np.float32), test.astype(np.float32)
    peer = ExternalPeer(external_peers.prepare_intelex, "neighbors", name, params, train, y)
    return lambda: peer.run().predict(test)


def prepare_faiss(table, train, test, y, params):
    import faiss

    train, test = train.astype(np.float32), test.astype(np.float32)

    def run_search():
        index = faiss.IndexFlatL2(train.shape[1])
        index.add(train)
        return aggregate_neighbors(table, y, index.search(test, params["n_neighbors"])[1])

    return run_search


def prepare_scipy_tree(table, train, test, y, params):
    from scipy.spatial import KDTree

    def run_search():
        tree = KDTree(train, balanced_tree=False, compact_nodes=False)  # its quickest build
        return aggregate_neighbors(
            table, y, tree.query(test, params["n_neighbors"], workers=get_thread_count())[1]
        )

    return run_search


PEERS = {
    "scikit-learn": prepare_scikit_learn,
    "FAISS flat": prepare_faiss,
    "scikit-learn-intelex": prepare_intelex,
    "SciPy": prepare_scipy_tree,
}
WIDE = {"scikit-learn": 5, "FAISS flat": 1.5, "scikit-learn-intelex": 1}
NARROW = {"scikit-learn": 1.5, "SciPy": 1.5}
NO_SLOWER = {"scikit-learn": 1}


def build_contenders(make_table, peers, n_queries, params):
    table = make_table()
    table = dataclasses.replace(table, test=table.test[:n_queries])
    model = kd.model("knn", **params)

    def run_ours():
        return kd.fit(model, table.train, table.target, task=table.task).outputs(table.test)

    inputs = table, *build_peer_matrices(table), table.train_y, params
    runs = {"kodachi": run_ours} | {peer: PEERS[peer](*inputs) for peer in peers}
    return {name: Contender(run_search, table.score_outputs) for name, run_search in runs.items()}


def make_case(name, make_table, target, n_queries=10_000, *, long=False, **params):
    params = {"n_neighbors": 5} | params
    return Case(
        name,
        functools.partial(build_contenders, make_table, target, n_queries, params),
        target,
        long,
    )


def build_fit_contenders(rows):
    from sklearn.neighbors import KNeighborsClassifier

    table, model = generate_table(rows), kd.model("knn")
    matrix, y = table.build_train_matrix(), table.train_y
    return {
        "kodachi": Contender(lambda: kd.fit(model, table.train, "y")),
        "scikit-learn": Contender(lambda: KNeighborsClassifier().fit(matrix, y)),
    }


def build_one_row_contenders(rows):
    from sklearn.neighbors import KNeighborsClassifier

    table = generate_table(rows)
    fitted, row = kd.fit("knn", table.train, "y"), table.test[:1]
    peer, peer_row = (
        KNeighborsClassifier().fit(table.build_train_matrix(), table.train_y),
        row.drop("y"),
    )
    peer_row = peer_row.to_numpy()
    return {
        "kodachi": Contender(lambda: fitted.predict_proba(row)),
        "scikit-learn": Contender(lambda: peer.predict_proba(peer_row)),
    }


def generate_identical_rows():
    """All but one training row are the same point."""
    table = generate_table(8000)
    is_first = pl.int_range(pl.len()) == 0
    same = [pl.when(is_first).then(name).otherwise(0.0).alias(name) for name in table.features]
    return dataclasses.replace(table, train=table.train.with_columns(same))


def list_cases():
    yield make_case("100k × 28", lambda: generate_table(100_000), WIDE)
    yield make_case(
        "100k × 28, regression, k=45", lambda: generate_table(100_000, 28, 0), WIDE, n_neighbors=45
    )
    yield make_case("10k × 28", lambda: generate_table(10_000), WIDE)
    yield make_case("1M × 28", lambda: generate_table(1_000_000), WIDE, 2000)
    for metric in ("manhattan", "cosine"):
        yield make_case(
            f"10k × 28, {metric}", lambda: generate_table(10_000), NO_SLOWER, metric=metric
        )
    for columns in (2, 4, 8):
        yield make_case(f"100k × {columns}", lambda c=columns: generate_table(100_000, c), NARROW)
    yield make_case("10k × 3", lambda: generate_table(10_000, 3), NARROW)
    yield make_case("1M × 3", lambda: generate_table(1_000_000, 3), NARROW, 100_000)
    yield make_case("1M × 8", lambda: generate_table(1_000_000, 8), NARROW, 100_000, long=True)
    yield make_case("california_housing", lambda: load_table("california_housing"), NARROW)
    for name in ("letter", "shuttle", "adult", "mnist_5k"):
        yield make_case(name, lambda name=name: load_table(name), NO_SLOWER, 3000)
    for rows in (150, 1000):
        yield make_case(f"{rows} × 4", lambda rows=rows: generate_table(rows, 4), NO_SLOWER)
        yield make_case(f"{rows} × 28", lambda rows=rows: generate_table(rows), NO_SLOWER)
        yield Case(f"fit alone, {rows} × 28", lambda rows=rows: build_fit_contenders(rows))
    yield Case("predict one row, 10k × 28", lambda: build_one_row_contenders(10_000))
    yield make_case("5k × 2,000", lambda: generate_table(5000, 2000), NO_SLOWER)
    yield make_case("20k × 28, 100 classes", lambda: generate_table(20_000, 28, 100), NO_SLOWER)
    for shape in ("categories", "nulls", "sorted", "ties"):
        yield make_case(
            f"20k × 28, {shape}", lambda s=shape: generate_table(20_000, shape=s), NO_SLOWER, 2000
        )
    yield make_case("8k × 28, identical rows", generate_identical_rows, NO_SLOWER)
