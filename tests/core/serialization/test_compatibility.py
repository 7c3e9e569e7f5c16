"""Model files of every kind: loaded in a new process, from earlier releases, and mutated."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from support import model_files

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("*/*.kodachi"))
each_fixture = pytest.mark.parametrize("path", FIXTURES, ids=lambda p: f"{p.parent.name}/{p.stem}")


def run_python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert process.returncode == 0, process.stderr[-3_000:]
    return process.stdout


@each_fixture
def test_released_fixture_predictions_are_unchanged(path):
    expected = json.loads((path.parent / "expected.json").read_text())[path.stem]
    fitted, rows = kd.load(path), pl.read_parquet(path.parent / "rows.parquet")
    predicted = fitted.predict(rows)

    # Another processor may round differently.
    np.testing.assert_allclose(fitted.outputs(rows), expected["outputs"], rtol=1e-10)
    assert predicted.to_list() == pytest.approx(expected["predicted"])
    assert str(predicted.dtype) == expected["dtype"]


@each_fixture
def test_loaded_model_shap_values_sum_to_outputs(path):
    fitted, rows = kd.load(path), pl.read_parquet(path.parent / "rows.parquet")
    explained = [fitted.explain(rows, label=label) for label in fitted.classes or [None]]
    sums = np.column_stack([frame.sum_horizontal() for frame in explained])
    inverse_links = {
        "base (log odds)": lambda: 1 / (1 + np.exp(-sums)),
        "base (log value)": lambda: np.exp(sums),
        "base (softmax score)": lambda: np.exp(sums) / np.exp(sums).sum(axis=1, keepdims=True),
    }
    predicted = inverse_links.get(explained[0].columns[-1], lambda: sums)()

    assert explained[0].columns[:-1] == [column.name for column in fitted.schema.columns]
    np.testing.assert_allclose(predicted, fitted.outputs(rows), rtol=1e-9, atol=1e-12)


def test_every_savable_has_current_fixture():
    pending = [model_files.read_model_file(path)[0]["predictor"] for path in FIXTURES]
    stored_kinds = set()
    for state in pending:
        stored_kinds.add((state["kind"], state["version"]))
        pending += state["parts"]
    savables = kd.registry().savables
    built_in = [
        component for component in savables.values() if component.__module__.startswith("kodachi")
    ]

    assert {(component.kind, component.version) for component in built_in} <= stored_kinds


FIT_WITH_CUSTOM_COMPONENTS = """
import math, sys
import numpy as np, polars as pl, kodachi as kd

@kd.impurity("classification")
def tsallis(probabilities, q=1.5):
    total = 0.0
    for probability in probabilities:
        total += probability**q
    return (1.0 - total) / (q - 1.0)

@kd.loss("classification")
def asymmetric(y, score, cost=1.0):
    p, weight = 1 / (1 + math.exp(-score)), cost if y else 1.0
    return -weight * math.log(p if y else 1 - p), weight * (p - y), weight * p * (1 - p)

frame = pl.read_parquet(f"{sys.argv[1]}/frame.parquet")
for name, model in {
    "impurity": kd.model("forest", impurity=tsallis(q=2.5), n_estimators=9),
    "loss": kd.model("boosting", loss=asymmetric(cost=3.0), n_estimators=9),
}.items():
    fitted = kd.fit(model, frame, target="sex")
    fitted.save(f"{sys.argv[1]}/{name}.kodachi")
    np.save(f"{sys.argv[1]}/{name}.npy", fitted.outputs(frame))
"""


def test_loaded_model_needs_no_custom_impurity_or_loss(tmp_path, penguins):
    frame = penguins.drop_nulls("sex")
    frame.write_parquet(tmp_path / "frame.parquet")
    run_python("-c", FIT_WITH_CUSTOM_COMPONENTS, tmp_path)

    for name, component in (("impurity", "tsallis(q=2.5)"), ("loss", "asymmetric(cost=3.0)")):
        fitted = kd.load(tmp_path / f"{name}.kodachi")
        assert component in fitted.description
        assert np.array_equal(fitted.outputs(frame), np.load(tmp_path / f"{name}.npy"))


PREDICT_EACH_FILE = """
import pathlib, sys
import numpy as np, polars as pl, kodachi as kd

directory = pathlib.Path(sys.argv[1])
for path in directory.glob("*.kodachi"):
    np.save(path.with_suffix(".npy"), kd.load(path).outputs(pl.read_parquet(directory / "frame")))
"""


def test_loaded_model_is_bit_identical_in_new_process(tmp_path, penguins):
    frame, expected = penguins.drop_nulls("body_mass_g"), {}
    frame.write_parquet(tmp_path / "frame")
    for name in kd.registry().models.keys() - {"sklearn"}:
        for task in (model := kd.model(name)).tasks:
            fitted = kd.fit(model, frame, "body_mass_g" if task == "regression" else "species")
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                fitted.save(tmp_path / f"{name}-{task}.kodachi")
            assert any("training rows" in str(warning.message) for warning in caught) == (
                name == "knn"
            )
            expected[f"{name}-{task}"] = fitted.outputs(frame)
    run_python("-c", PREDICT_EACH_FILE, tmp_path)

    for name, outputs in expected.items():
        assert np.array_equal(np.load(tmp_path / f"{name}.npy"), outputs), name


def test_mutated_files_are_rejected_or_usable(tmp_path):
    """Bounds checking is on, so that an out-of-range index fails even if it would not crash."""
    count = int(os.environ.get("KODACHI_MUTATIONS", 250))
    stdout = run_python(
        model_files.__file__, count, 0, tmp_path / "mutant", *FIXTURES, NUMBA_BOUNDSCHECK="1"
    )

    outcome_counts = json.loads(stdout)
    assert len(outcome_counts) == len(FIXTURES) > 0
    for path, counts in outcome_counts.items():
        assert min(counts["rejected"], counts["accepted"]) > count / 20, path
