"""Boosting: fits of equal work, and prediction."""

import functools

import numpy as np

import kodachi as kd
from benchmarks.external_peers import ExternalPeer, prepare_ydf_prediction
from benchmarks.harness import Case, Contender
from benchmarks.tables import generate_table, load_table
from kodachi.runtime import get_thread_count


def fit_ours(table, rounds=100):
    model = kd.model(
        "boosting", n_estimators=rounds, learning_rate=0.1, max_leaf_nodes=31, min_samples_leaf=20
    )
    return kd.fit(model, table.train, table.target, task=table.task)


def build_peer_fits(table, rounds=100):
    """The same rounds, leaves, rate and L2, each from a float32 matrix."""
    import lightgbm
    import xgboost
    from sklearn import ensemble

    kind = "Regressor" if table.task == "regression" else "Classifier"
    matrix, y = table.build_train_matrix(np.float32), table.train_y
    is_category = np.array([name in table.categories for name in table.features])
    fits_in_bins = [len(table.categories[n].categories) <= 255 for n in table.categories]
    shared = {"n_estimators": rounds, "learning_rate": 0.1, "reg_lambda": 1.0}
    shared["n_jobs"] = get_thread_count()

    def fit_lightgbm():
        model = getattr(lightgbm, f"LGBM{kind}")(verbose=-1, **shared)
        return model.fit(matrix, y, categorical_feature=np.flatnonzero(is_category).tolist())

    def fit_xgboost():
        types = ["c" if flag else "q" for flag in is_category] if is_category.any() else None
        shape = {"max_leaves": 31, "max_depth": 0, "grow_policy": "lossguide"}
        model = getattr(xgboost, f"XGB{kind}")(
            feature_types=types, enable_categorical=bool(types), **shape, **shared
        )
        return model.fit(matrix, y)

    def fit_scikit_learn():
        as_category = is_category.copy()
        as_category[is_category] = fits_in_bins  # it refuses more, so those stay numbers
        model = getattr(ensemble, f"HistGradientBoosting{kind}")(
            max_iter=rounds,
            l2_regularization=1.0,
            early_stopping=False,
            categorical_features=as_category,
        )
        return model.fit(matrix, y)

    return {"LightGBM": fit_lightgbm, "XGBoost": fit_xgboost, "scikit-learn": fit_scikit_learn}


def build_fit_contenders(table, rounds=100):
    peers = {n: Contender(f, table.score_peer) for n, f in build_peer_fits(table, rounds).items()}
    return {"kodachi": Contender(lambda: fit_ours(table, rounds), table.score_fitted), **peers}


def build_default_fit_contenders(table):
    from sklearn.ensemble import HistGradientBoostingClassifier as Peer

    matrix, y = table.build_train_matrix(), table.train_y
    return {
        "kodachi": Contender(lambda: fit_default(table), table.score_fitted),
        "scikit-learn": Contender(lambda: Peer().fit(matrix, y), table.score_peer),
    }


def build_vector_leaf_contenders(table):
    def fit_tree_per_class():
        return fit_default(table, vector_leaves=False)

    return {
        "kodachi": Contender(lambda: fit_default(table), table.score_fitted),
        "a tree per class": Contender(fit_tree_per_class, table.score_fitted),
    }


def fit_default(table, **params):
    return kd.fit(kd.model("boosting", **params), table.train, table.target, task=table.task)


@functools.cache
def fit_all_models():
    table = generate_table(100_000)
    return table, fit_ours(table), {name: fit() for name, fit in build_peer_fits(table).items()}


def build_predict_contenders(n_rows):
    table, fitted, peers = fit_all_models()
    frame, matrix = table.train[:n_rows].drop("y"), table.build_train_matrix(np.float32)[:n_rows]
    contenders = {"kodachi": Contender(lambda: fitted.predict_proba(frame))}
    for name, peer in peers.items():
        contenders[name] = Contender(functools.partial(peer.predict_proba, matrix))
    return contenders


def build_ydf_contenders():
    table, fitted, _ = fit_all_models()
    columns = {name: table.train[name].to_numpy().astype(np.float32) for name in table.features}
    peer = ExternalPeer(prepare_ydf_prediction, columns, table.train_y, get_thread_count())
    return {
        "kodachi": Contender(lambda: fitted.predict_proba(table.train)),
        "YDF": Contender(peer.run),
    }


def build_predict_row_contenders():
    table, fitted, peers = fit_all_models()
    row, matrix = table.test.row(0, named=True), table.build_test_matrix()[:1]
    booster = peers["LightGBM"].booster_
    return {
        "kodachi": Contender(lambda: fitted.predict_row(row)),
        "LightGBM": Contender(lambda: booster.predict(matrix)),
    }


def list_cases():
    def make_fit_case(name, target, *shape, rounds=100, long=False, **options):
        return Case(
            f"fit, {name}",
            lambda: build_fit_contenders(generate_table(*shape, **options), rounds),
            target,
            long,
        )

    yield make_fit_case("1M × 28", 3, 1_000_000)
    yield make_fit_case("100k × 28", 3, 100_000)
    yield make_fit_case("10k × 28", 2.5, 10_000)
    yield make_fit_case("1,000 × 28", {"scikit-learn": 1}, 1_000)
    yield make_fit_case("150 × 28", {"scikit-learn": 1}, 150)
    yield make_fit_case("regression, 100k × 28", 3, 100_000, 28, 0)
    yield make_fit_case("regression, 10k × 28", 2.5, 10_000, 28, 0)
    yield make_fit_case("5 classes, 100k × 28, 30 rounds", 2, 100_000, 28, 5, rounds=30)
    yield make_fit_case("100 classes, 10k × 28, 5 rounds", 1.5, 10_000, 28, 100, rounds=5)
    yield make_fit_case("10k × 2,000, 10 rounds", 1.5, 10_000, 2_000, rounds=10)
    for shape in ("categories", "nulls", "sorted", "ties"):
        yield make_fit_case(f"{shape}, 100k × 28", 2, 100_000, shape=shape)
    yield Case("fit, adult", lambda: build_fit_contenders(load_table("adult")), 1.5)
    yield Case("fit, flights", lambda: build_fit_contenders(load_table("flights")), 2)
    yield Case(
        "fit, mnist_5k, 20 rounds", lambda: build_fit_contenders(load_table("mnist_5k"), 20), 1.5
    )
    for n_rows in (150, 1_000):
        yield Case(
            f"default fit, {n_rows:,} × 28",
            lambda n=n_rows: build_default_fit_contenders(generate_table(n)),
        )
    yield Case(
        "default fit, 32 classes, 1,400 × 58",
        lambda: build_vector_leaf_contenders(generate_table(1_400, 58, 32)),
        5,
    )
    yield Case("predict, 100k rows", lambda: build_predict_contenders(100_000), 2.5)
    yield Case("predict, 100k rows, against YDF", build_ydf_contenders, 2.5)
    yield Case("predict, 150 rows", lambda: build_predict_contenders(150), {"scikit-learn": 1})
    yield Case("predict, a one-row frame", lambda: build_predict_contenders(1), 3)
    yield Case("predict_row", build_predict_row_contenders, 2)
    yield make_fit_case("regression, 1M × 28", 3, 1_000_000, 28, 0, long=True)
    yield make_fit_case("10M × 28", 2.5, 10_000_000, long=True)
