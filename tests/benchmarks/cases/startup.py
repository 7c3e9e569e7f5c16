"""New processes. An empty cache has the wheel's kernels, unless the case compiles everything."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import polars as pl
lazy import lightgbm

import kodachi as kd
from benchmarks.harness import Case, Contender

PENGUINS = Path(__file__).parents[3] / "examples" / "data" / "penguins.csv"
COMMAND = Path(sys.executable).with_name("kodachi")
COMPARE_COMMAND = (COMMAND, "compare", PENGUINS, "--target=species", "--finalize")
KODACHI_SCRIPT = """
import sys, kodachi as kd
frame = kd.read(sys.argv[1])
kd.fit(sys.argv[2], frame, target="species").predict(frame)
"""
PEER_SCRIPT = """
import sys, pandas
from sklearn.tree import DecisionTreeClassifier
frame = pandas.read_csv(sys.argv[1])
features = pandas.get_dummies(frame.drop(columns="species"))
DecisionTreeClassifier().fit(features, frame["species"]).predict(features)
"""
KODACHI_ROW_SCRIPT = """
import sys, kodachi as kd
model = kd.load(sys.argv[1])
model.predict_row({column.name: None for column in model.schema.columns})
"""
LIGHTGBM_ROW_SCRIPT = """
import sys, lightgbm, numpy
model = lightgbm.Booster(model_file=sys.argv[1])
model.predict(numpy.full((1, model.num_feature()), numpy.nan))
"""
FIRST_RUN_TARGET = 1 / 1.3


def make_process_contender(*arguments, empty_cache=False, packaged_kernels=True):
    def run_process():
        with tempfile.TemporaryDirectory() as empty_directory:
            environment = os.environ | {"KODACHI_PACKAGED_KERNELS": str(int(packaged_kernels))}
            if empty_cache:
                environment["KODACHI_CACHE"] = empty_directory
            subprocess.run(
                arguments, cwd=empty_directory, env=environment, check=True, capture_output=True
            )

    return Contender(run_process)


def build_single_contender(*arguments, **options):
    return {"kodachi": make_process_contender(*arguments, **options)}


def build_first_run_contenders():
    return {
        "kodachi": make_process_contender(*COMPARE_COMMAND, empty_cache=True),
        "second run": make_process_contender(*COMPARE_COMMAND),
    }


def build_row_prediction_contenders():
    directory = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, directory)
    frame = kd.read(PENGUINS)
    fitted = kd.fit("boosting(n_estimators=100)", frame, target="species")
    fitted.save(directory / "kodachi")
    codes = frame.select(pl.all().rank("dense") - 1)
    dataset = lightgbm.Dataset(codes.drop("species").to_numpy(), codes["species"].to_numpy())
    params = {"objective": "multiclass", "num_class": len(fitted.classes), "verbose": -1}
    lightgbm.train(params, dataset, 100).save_model(directory / "LightGBM")
    return {
        name: make_process_contender(
            sys.executable, "-c", script, directory / name, empty_cache=True
        )
        for name, script in (("kodachi", KODACHI_ROW_SCRIPT), ("LightGBM", LIGHTGBM_ROW_SCRIPT))
    }


def build_warm_fit_contenders():
    return {
        "kodachi": make_process_contender(sys.executable, "-c", KODACHI_SCRIPT, PENGUINS, "tree"),
        "scikit-learn": make_process_contender(sys.executable, "-c", PEER_SCRIPT, PENGUINS),
    }


def list_cases():
    yield Case("kodachi --help", partial(build_single_contender, COMMAND, "--help"))
    yield Case("a new process fits a tree to penguins", build_warm_fit_contenders)
    yield Case("a new process loads a model and predicts a row", build_row_prediction_contenders)
    yield Case(
        "the default comparison on penguins", partial(build_single_contender, *COMPARE_COMMAND)
    )
    yield Case("first run, the default comparison", build_first_run_contenders, FIRST_RUN_TARGET)
    compile_all = partial(build_single_contender, empty_cache=True, packaged_kernels=False)
    for model in ("tree", "forest", "boosting", "logistic", "knn"):
        fit = partial(compile_all, sys.executable, "-c", KODACHI_SCRIPT, PENGUINS, model)
        yield Case(f"compiling on demand, {model}", fit, long=model != "tree")
    yield Case("kodachi compile", partial(compile_all, COMMAND, "compile"), long=True)
