"""The multilayer perceptron against scikit-learn's, whose time includes scaling the table."""

import kodachi as kd
from benchmarks.harness import Case, Contender
from benchmarks.tables import load_table


def build_contenders(name):
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.neural_network import MLPClassifier, MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    table = load_table(name)
    matrix, y = table.build_train_matrix("float32"), table.train_y.astype("float32")
    params = {"hidden_layer_sizes": (128, 128, 128), "early_stopping": True, "random_state": 0}
    if table.task == "regression":
        network = TransformedTargetRegressor(MLPRegressor(**params), transformer=StandardScaler())
    else:
        network = MLPClassifier(**params)
    peer = make_pipeline(StandardScaler(), network)
    return {
        "kodachi": Contender(
            lambda: kd.fit("mlp", table.train, table.target, task=table.task), table.score_fitted
        ),
        "scikit-learn": Contender(lambda: peer.fit(matrix, y), table.score_peer),
    }


def list_cases():
    yield Case("fit, kin8nm", lambda: build_contenders("kin8nm"), target=2)
