"""Component hashes distinguish models that have the same description."""

import importlib
import os
import subprocess
import sys
import textwrap
import threading

import attrs
import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

import kodachi as kd
from kodachi.errors import StudyError
from kodachi.model_selection.hashing import hash_component
from support.study_models import Ridge, make_table

CELL = """
import attrs
import kodachi as kd
from support.study_models import Ridge

POWER = 2.0

def apply_power(fraction):
    return fraction**POWER

@kd.impurity("classification")
def custom_gini(class_fractions, scale=1.0):
    total = 0.0
    for fraction in class_fractions:
        total += apply_power(fraction)
    return scale * (1.0 - total)

@attrs.frozen
class CustomRidge(Ridge):
    words = {"one", "two", "three"}

    @property
    def penalty(self):
        return 10.0

    def fit(self, data, context):
        return Ridge(self.penalty).fit(data, context)

tree = kd.model("tree", impurity=custom_gini)
"""


def run_cell(old="", new=""):
    scope = {"__name__": "__main__"}
    exec(CELL.replace(old, new), scope)
    return scope


@attrs.frozen
class RidgeWithPayload(Ridge):
    payload: object = None


@pytest.mark.parametrize(
    "edit", [("= 2.0", "= 3.0"), ("**POWER", "*POWER"), ("1.0 - ", "2.0 - "), ("=1.0", "=2.0")]
)
def test_hash_component_changes_with_code_and_globals(edit):
    assert hash_component(run_cell()["tree"]) == hash_component(run_cell()["tree"])
    assert hash_component(run_cell()["tree"]) != hash_component(run_cell(*edit)["tree"])


def test_hash_component_is_equal_across_processes():
    script = CELL + textwrap.dedent("""
        from kodachi.model_selection.hashing import hash_component
        models = [tree, CustomRidge(), kd.model("forest"), kd.pipeline("impute", "knn")]
        print(hash_component(models))
    """)
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", "\n" * seed + script],
            env=os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        for seed in (1, 2)
    }
    assert len(outputs) == 1


def test_hash_component_distinguishes_params_with_equal_repr():
    def make_closure(value):
        return lambda: value

    def make_payloads():
        long_array = np.zeros(5000)
        forests = [RandomForestClassifier(max_depth=depth) for depth in (3, 4)]
        return [
            long_array,
            long_array + (np.arange(5000) == 2500),
            make_closure(1),
            make_closure(2),
            *forests,
            np.log,
        ]

    first, second = (
        [hash_component(RidgeWithPayload(payload=payload)) for payload in make_payloads()]
        for _ in range(2)
    )
    assert first == second
    assert len(set(first)) == len(first)


def test_hash_component_handles_cycles_and_unpicklable_params():
    loop = [threading.Lock()]
    loop.append(loop)
    assert hash_component(RidgeWithPayload(payload=loop)) != hash_component(RidgeWithPayload())


def test_study_distinguishes_models_with_same_name():
    good, bad = run_cell()["CustomRidge"](), run_cell("10.0", "1e4")["CustomRidge"]()
    study = kd.Study(make_table(classes=0), "y", cv=3)
    board = study.compare([bad, good])
    assert board.table["model"].to_list() == ["CustomRidge #2", "CustomRidge", "baseline"]
    assert board.best() is good
    assert study.finalize(good).name == study.finalize("CustomRidge #2").name == "CustomRidge #2"
    with pytest.raises(StudyError, match="same name but different code"):
        study.finalize(bad)


def test_resumed_study_refits_edited_model(tmp_path):
    means = [
        kd.Study(make_table(classes=0), "y", cv=3, folder=tmp_path)
        .compare(cell["CustomRidge"]())
        .table["mean"]
        for cell in (run_cell(), run_cell("10.0", "1e4"))
    ]
    assert means[1][0] > 2 * means[0][0]


def test_study_ignores_model_side_effects():
    log = []

    @attrs.frozen
    class LoggingRidge(Ridge):
        def fit(self, data, context):
            log.append(data.n_rows)
            return Ridge().fit(data, context)

    study = kd.Study(make_table(), "y", cv=4)
    board = study.compare([LoggingRidge()])
    for _ in range(2):
        assert len(study.finalize(board.best(), threshold=kd.BestFBeta()).openings) == 1
    assert log == [120] * 4 + [160]


def test_compare_refits_after_global_changes():
    cell = run_cell("return 10.0", "return POWER")
    study = kd.Study(make_table(classes=0), "y", cv=3)
    model = cell["CustomRidge"]()
    before = study.compare(model).table["mean"][0]
    cell["POWER"] = 1e3
    assert study.compare(model).table["mean"][0] > 2 * before


@pytest.fixture
def hash_module_function(tmp_path, monkeypatch):
    """Writes modules below `tmp_path`, and hashes `hashed_main.compute` after a fresh import."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def compute_hash(directory_name, sources):
        directory = tmp_path / directory_name
        for name, source in sources.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(source)
        monkeypatch.syspath_prepend(directory)
        try:
            return hash_component(importlib.import_module("hashed_main").compute)
        finally:
            for name in [name for name in sys.modules if name.startswith("hashed_")]:
                del sys.modules[name]

    return compute_hash


@pytest.mark.parametrize(
    "main_source",
    [
        "lazy from hashed_package.helpers import helper\ndef compute(): return helper()",
        "lazy import hashed_package.helpers\ndef compute(): return hashed_package.helpers.helper()",
        "def compute():\n from hashed_package.helpers import helper\n return helper()",
        "def compute():\n from hashed_package import helpers\n return helpers.helper()",
    ],
)
def test_hash_component_follows_deferred_imports(main_source, hash_module_function):
    sources = {"hashed_main.py": main_source, "hashed_package/__init__.py": ""}
    first, same, edited = (
        hash_module_function(
            "project", sources | {"hashed_package/helpers.py": f"def helper(): return {value}"}
        )
        for value in (1, 1, 2)
    )
    assert first == same != edited


@pytest.mark.parametrize(
    ("directory_name", "record", "is_library"),
    [
        (".local/lib/site-packages", "", True),
        ("vendored", "hashed_main.py,,\n", True),
        ("editable", "hashed_main.pth,,\n", False),
    ],
)
def test_library_is_hashed_by_name_wherever_installed(
    directory_name, record, is_library, hash_module_function
):
    metadata = {"hashed_main-1.dist-info/RECORD": record}
    first, upgraded = (
        hash_module_function(
            directory_name, metadata | {"hashed_main.py": f"def compute(): return {value}"}
        )
        for value in (1, 2)
    )
    assert (first == upgraded) == is_library


def test_hash_component_follows_third_party_model_in_nested_spec(monkeypatch):
    catalog, hashes = kd.registry().models, set()
    monkeypatch.setitem(catalog.plugin_by_name, "custom_ridge", "third_party")
    for cell in (run_cell(), run_cell("10.0", "1e4")):
        monkeypatch.setitem(catalog._factories, "custom_ridge", cell["CustomRidge"])
        hashes.add(hash_component(kd.model("ensemble", models=["custom_ridge()", "linear"])))
    assert len(hashes) == 2
