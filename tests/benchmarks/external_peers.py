"""Peers that have no build for this Python. They run in a subprocess, on an older one.

`KODACHI_PEER_PYTHON` names that interpreter. This file is also the subprocess's script, so it
imports nothing from kodachi. Each `prepare_*` function does the untimed work, and returns the call
to time and a function that predicts with the call's result.
"""

import importlib
import os
import pickle
import subprocess
import sys
import time


class ExternalPeer:
    """A subprocess that holds the result of `prepare(*arguments)`."""

    def __init__(self, prepare, *arguments):
        if not (python := os.environ.get("KODACHI_PEER_PYTHON")):
            raise ImportError("KODACHI_PEER_PYTHON is not set; `nox -s bench` sets it")
        self._process = subprocess.Popen(
            [python, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._send_request((prepare.__name__, arguments))

    def run(self):
        """Make the timed call, record its `cpu_seconds`, and return this object as its handle."""
        self.cpu_seconds = self._send_request(None)
        return self

    def predict(self, features):
        return self._send_request(features)

    predict_proba = predict  # the subprocess returns a classifier's probabilities

    def _send_request(self, request):
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


def prepare_catboost(matrix, y, task, categorical_indices, thread_count):
    import catboost
    import pandas as pd

    def to_frame(rows):
        frame = pd.DataFrame(rows)
        return frame.fillna(dict.fromkeys(categorical_indices, -1)).astype(
            dict.fromkeys(categorical_indices, int)
        )

    is_regression = task == "regression"
    model = (catboost.CatBoostRegressor if is_regression else catboost.CatBoostClassifier)(
        verbose=0,
        thread_count=thread_count,
        allow_writing_files=False,
        cat_features=categorical_indices,
    )
    frame, predict = to_frame(matrix), model.predict if is_regression else model.predict_proba
    return lambda: model.fit(frame, y), lambda rows: predict(to_frame(rows))


def prepare_intelex(module_name, class_name, params, matrix, y):
    model = getattr(importlib.import_module(f"sklearnex.{module_name}"), class_name)(**params)
    method_name = "predict" if class_name.endswith("Regressor") else "predict_proba"
    return lambda: model.fit(matrix, y), lambda rows: getattr(model, method_name)(rows)


def prepare_glum(matrix, y, params):
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(**params)
    return lambda: model.fit(matrix, y), model.predict


def prepare_ydf_prediction(columns, y, thread_count):
    import ydf

    model = ydf.GradientBoostedTreesLearner(
        label="y",
        num_trees=100,
        growing_strategy="BEST_FIRST_GLOBAL",
        max_num_nodes=31,
        max_depth=-1,
        validation_ratio=0.0,
        early_stopping="NONE",
        discretize_numerical_columns=True,
    ).train({**columns, "y": y}, verbose=0)
    return lambda: model.predict(columns, num_threads=thread_count), model.predict


def run_server():
    responses = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # a peer's own output must not reach the response pipe
    function_name, arguments = pickle.load(sys.stdin.buffer)
    run, predict = globals()[function_name](*arguments)
    pickle.dump(None, responses)
    while sys.stdin.buffer.peek(1):
        features = pickle.load(sys.stdin.buffer)
        if features is None:
            start_time = time.process_time()
            run()
            pickle.dump(time.process_time() - start_time, responses)
        else:
            pickle.dump(predict(features), responses)


if __name__ == "__main__":
    run_server()
