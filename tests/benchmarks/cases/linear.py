"""Logistic, linear and generalized linear models, and the transforms.

Peers get their best input, untimed: already imputed and standardized, with categories as sparse
one-hot columns. Both sides then minimise the same objective, each to its default tolerance.
"""

import functools
import warnings

import numpy as np
import polars as pl
from scipy import sparse
from sklearn import feature_selection, impute, linear_model, metrics, preprocessing

import kodachi as kd
from benchmarks.external_peers import ExternalPeer, prepare_glum, prepare_intelex
from benchmarks.harness import Case, Contender
from benchmarks.tables import Table, generate_table, load_table

SIZES = {"150": 150, "10k": 10_000, "1M": 1_000_000}
SHAPES = {
    "5k × 2,000": {"rows": 5_000, "columns": 2_000},
    "100k, mostly categories": {"rows": 100_000, "shape": "categories"},
    "100k, mostly nulls": {"rows": 100_000, "shape": "nulls"},
    "100k, sorted": {"rows": 100_000, "shape": "sorted"},
    "100k, heavy ties": {"rows": 100_000, "shape": "ties"},
}


def build_design_matrices(table):
    """The training and test matrices that a peer is given."""
    train, test = table.build_train_matrix(), table.build_test_matrix()
    is_text = np.array([name in table.categories for name in table.features])
    scaler = preprocessing.StandardScaler().fit(train[:, ~is_text])
    numbers = [np.nan_to_num(scaler.transform(x[:, ~is_text]), copy=False) for x in (train, test)]
    if not is_text.any():
        return [np.ascontiguousarray(x) for x in numbers]
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore").fit(train[:, is_text])
    return [
        sparse.hstack([x, encoder.transform(codes[:, is_text])], "csr")
        for x, codes in zip(numbers, (train, test), strict=True)
    ]


def make_scikit_learn_peer(table, l1=0, l2=1):
    if table.task == "classification" and l1:
        return linear_model.LogisticRegression(alpha=l1, l1_ratio=1, solver="liblinear")
    if table.task == "classification":
        # Its default of 100 iterations would stop it short of the optimum that we reach.
        return linear_model.LogisticRegression(alpha=l2, max_iter=1_000)
    if l1:
        return linear_model.Lasso(l1 / table.train.height)
    return linear_model.Ridge(l2) if l2 else linear_model.LinearRegression()


def iter_specialized_fits(train, y, l2=1):
    """Yield the name and the fit of each other peer for two classes."""
    params = {"C": 1 / l2 if l2 else np.inf}
    peer = ExternalPeer(prepare_intelex, "linear_model", "LogisticRegression", params, train, y)
    yield "intelex", peer.run
    params = {"family": "binomial", "alpha": l2 / len(y)}
    yield "glum", ExternalPeer(prepare_glum, train, y, params).run


def fit_ours(table, **penalties):
    model = kd.model("linear" if table.task == "regression" else "logistic", **penalties)
    return kd.fit(model, table.train, table.target, task=table.task)


def build_fit_contenders(make_table, *, all_peers=False, **penalties):
    table = make_table()
    (train, test), y = build_design_matrices(table), table.train_y

    def score_ours(fitted):
        with warnings.catch_warnings(action="ignore", category=kd.KodachiWarning):
            return table.score_fitted(fitted)  # test rows may have unseen categories

    def score_peer(peer):
        values = getattr(peer, "predict_proba", peer.predict)(test)
        is_positive_probability = table.task == "classification" and values.ndim == 1
        return table.score_outputs(np.c_[1 - values, values] if is_positive_probability else values)

    peer = make_scikit_learn_peer(table, **penalties)
    fits = {"scikit-learn": functools.partial(peer.fit, train, y)}
    fits.update(iter_specialized_fits(train, y, **penalties) if all_peers else {})
    return {"kodachi": Contender(lambda: fit_ours(table, **penalties), score_ours)} | {
        name: Contender(fit, score_peer) for name, fit in fits.items()
    }


def generate_claims_table(family):
    """1M rows of independent numeric columns, which suit a peer's L-BFGS best."""
    table, rng = generate_table(1_000_000, classes=0), np.random.default_rng(0)

    def draw_target(frame):
        means = np.exp(0.6 * frame["y"].to_numpy() / table.train_y.std() - 1.5)
        counts = rng.poisson(means)
        amounts = rng.gamma(2, means) if family == "gamma" else rng.gamma(2 * counts, 0.5)
        return frame.with_columns(y=pl.Series(counts if family == "poisson" else amounts))

    return Table(draw_target(table.train), draw_target(table.test), "y", "regression")


def load_motor_table():
    """1M rows resampled from real policies, without their 583 postcodes."""
    table = load_table("be_mtpl97")
    train = table.train.drop("postcode").sample(1_000_000, with_replacement=True, seed=0)
    return Table(train, table.test.drop("postcode"), table.target, table.task)


def build_glm_contenders(make_table, family, l2=0):
    """With `l2=0`, only our fit includes standard errors. The loss is the test deviance."""
    table, model = make_table(), kd.model("glm", family=family, l2=l2)
    (train, test), y = build_design_matrices(table), table.train_y.astype(float)
    power, make_peer = {
        "poisson": (1, linear_model.PoissonRegressor),
        "gamma": (2, linear_model.GammaRegressor),
        "tweedie": (1.5, functools.partial(linear_model.TweedieRegressor, power=1.5)),
    }[family]

    def make_contender(fit, rows):
        truth = table.test[table.target]
        return Contender(
            fit,
            lambda fitted: metrics.mean_tweedie_deviance(truth, fitted.predict(rows), power=power),
        )

    fit = functools.partial(kd.fit, model, table.train, table.target)
    contenders = {"kodachi": make_contender(fit, table.test)}
    for solver in ("lbfgs", "newton-cholesky"):
        fit = functools.partial(make_peer(alpha=l2 / len(y), solver=solver).fit, train, y)
        contenders[f"scikit-learn {solver}"] = make_contender(fit, test)
    params = {"family": "tweedie (1.5)" if family == "tweedie" else family, "link": "log"}
    glum = ExternalPeer(prepare_glum, train, y, params | {"alpha": l2 / len(y)})
    return contenders | {"glum": make_contender(glum.run, test)}


def build_predict_contenders(make_table):
    table = make_table()
    train, _ = build_design_matrices(table)
    fitted, peer = fit_ours(table), make_scikit_learn_peer(table).fit(train, table.train_y)
    method = "predict" if table.task == "regression" else "predict_proba"
    return {
        "kodachi": Contender(lambda: getattr(fitted, method)(table.train)),
        "scikit-learn": Contender(lambda: getattr(peer, method)(train)),
    }


def build_transform_contenders(name, rows):
    """A pipeline that ends in the baseline, against the peer's `fit_transform`."""
    peer, shape = {
        "standardize": (preprocessing.StandardScaler(), "numeric"),
        "impute": (impute.SimpleImputer(), "nulls"),
        "one_hot": (preprocessing.OneHotEncoder(sparse_output=False, dtype=np.float32), "ties"),
        "select_top": (feature_selection.SelectKBest(), "numeric"),
    }[name]
    table = generate_table(rows, 8 if name == "one_hot" else 28, shape=shape)
    frame, matrix, y = table.train, table.build_train_matrix(), table.train_y
    if name == "one_hot":
        frame = frame.cast(dict.fromkeys(table.features, str))
    model = kd.pipeline(name, "baseline")
    return {
        "kodachi": Contender(lambda: kd.fit(model, frame, table.target)),
        "scikit-learn": Contender(lambda: peer.fit_transform(matrix, y)),
    }


def list_cases():
    def make_case(name, work, *arguments, target=1.0, long=False, **params):
        return Case(name, functools.partial(work, *arguments, **params), target, long)

    def make_table_factory(*arguments, **params):
        return functools.partial(generate_table, *arguments, **params)

    million = make_table_factory(1_000_000)
    yield make_case(
        "logistic fit, 1M × 28", build_fit_contenders, million, all_peers=True, target=2
    )
    name = "logistic fit with standard errors, 1M × 28"
    yield make_case(name, build_fit_contenders, million, all_peers=True, l2=0, long=True)
    name = "glm fit, poisson, 1M rows of be_mtpl97"
    yield make_case(name, build_glm_contenders, load_motor_table, "poisson", l2=1, target=2)
    for family in ("poisson", "gamma", "tweedie"):
        name = f"glm fit with standard errors, {family}, 1M × 28"
        make = functools.partial(generate_claims_table, family)
        equal_work_name = f"glm fit, {family}, 1M × 28"
        yield make_case(equal_work_name, build_glm_contenders, make, family, l2=1, target=2)
        yield make_case(
            name, build_glm_contenders, make, family, target=2, long=family != "poisson"
        )
    yield make_case(
        "logistic fit, 10k, 100 classes",
        build_fit_contenders,
        make_table_factory(10_000, classes=100),
    )
    yield make_case(
        "logistic predict, 10k, 100 classes",
        build_predict_contenders,
        make_table_factory(10_000, classes=100),
        long=True,
    )
    for model, classes in (("logistic", 2), ("linear", 0)):
        for size, rows in SIZES.items():
            make, is_usual = make_table_factory(rows, classes=classes), size == "10k"
            if (model, size) != ("logistic", "1M"):
                yield make_case(f"{model} fit, {size} × 28", build_fit_contenders, make)
            yield make_case(
                f"{model} predict, {size} × 28",
                build_predict_contenders,
                make,
                long=not classes and not is_usual,
            )
            name = f"{model} fit with L1, {size} × 28"
            yield make_case(
                name,
                build_fit_contenders,
                make,
                l1=rows**0.5,
                l2=0,
                long=not (classes and is_usual),
            )
            if not classes:
                yield make_case(
                    f"least squares fit, {size} × 28", build_fit_contenders, make, l2=0, long=True
                )
        for shape, params in SHAPES.items():
            make = make_table_factory(**params, classes=classes)
            yield make_case(f"{model} fit, {shape}", build_fit_contenders, make, long=not classes)
            yield make_case(f"{model} predict, {shape}", build_predict_contenders, make, long=True)
    for name in ("adult", "letter", "shuttle", "mnist_5k", "diamonds", "flights"):
        model = "linear" if name in ("diamonds", "flights") else "logistic"
        long = name != "adult"
        yield make_case(
            f"{model} fit, {name}",
            build_fit_contenders,
            functools.partial(load_table, name),
            long=long,
        )
    for name in ("standardize", "impute", "one_hot", "select_top"):
        for size, rows in SIZES.items():
            yield make_case(
                f"{name}, {size} rows", build_transform_contenders, name, rows, long=size != "10k"
            )
