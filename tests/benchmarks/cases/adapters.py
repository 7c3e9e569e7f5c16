"""The scikit-learn adapter against scikit-learn's own estimators."""

import functools

from benchmarks.harness import Case, Contender
from benchmarks.tables import generate_table
from kodachi.runtime import get_thread_count

SIZES = {"150": 150, "10k": 10_000, "1M": 1_000_000}
BOOSTING = (
    "boosting(n_estimators=100, learning_rate=0.1, max_leaf_nodes=31, min_samples_leaf=20, "
    "subsample=1.0, max_features=1.0, l2=0.0)"
)


def build_estimators(name):
    """Ours, and scikit-learn's with the same work to do."""
    from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.tree import DecisionTreeClassifier

    from kodachi_sklearn import KodachiClassifier

    threads = get_thread_count()
    model, peer = {
        "tree": ("tree(max_depth=10)", DecisionTreeClassifier(max_depth=10, random_state=0)),
        "forest": (
            "forest(n_estimators=20, oob_score=False)",
            RandomForestClassifier(20, n_jobs=threads, random_state=0),
        ),
        "boosting": (BOOSTING, HistGradientBoostingClassifier(early_stopping=False)),
        "logistic": ("logistic", LogisticRegression()),
        "knn": ("knn(n_neighbors=15, standardize=False)", KNeighborsClassifier(15, n_jobs=threads)),
    }[name]
    return {"kodachi": KodachiClassifier(model), "scikit-learn": peer}


def build_fit_contenders(name, rows):
    table = generate_table(rows)
    matrix, y = table.build_train_matrix(), table.train_y
    return {
        library: Contender(functools.partial(estimator.fit, matrix, y), table.score_peer)
        for library, estimator in build_estimators(name).items()
    }


def build_predict_contenders(name, rows):
    """`rows` are predicted, by a model of at most 10,000."""
    table = generate_table(rows)
    matrix, y = table.build_train_matrix(), table.train_y
    fitted = {
        library: estimator.fit(matrix[:10_000], y[:10_000])
        for library, estimator in build_estimators(name).items()
    }
    return {
        library: Contender(functools.partial(estimator.predict_proba, matrix))
        for library, estimator in fitted.items()
    }


def list_cases():
    for name in ("tree", "forest", "boosting", "logistic", "knn"):
        for size, rows in SIZES.items():
            is_long = rows > 10_000 and name != "logistic"
            if name != "knn":  # its fit only stores the rows
                build = functools.partial(build_fit_contenders, name, rows)
                yield Case(f"adapter, {name} fit, {size} × 28", build, long=is_long)
            build = functools.partial(build_predict_contenders, name, rows)
            yield Case(f"adapter, {name} predict, {size} × 28", build, long=is_long)
