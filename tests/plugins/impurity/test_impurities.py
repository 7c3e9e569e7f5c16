import importlib
import pickle
import subprocess
import sys
from typing import ClassVar

import attrs
import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import CompileError, DataError, PluginError, SettingError
from kodachi.protocols import Criterion
from kodachi.trees.criterion_kernels import compile_criterion
from support.third_party import are_trees_equal, build_dataset, make_mixed_frame, own_gini

FRAME = make_mixed_frame(400)


def fit(impurity, frame=FRAME, **params):
    return kd.fit(kd.model("tree", impurity=impurity, **params), frame, target="y")


@kd.impurity("classification")
def tsallis(fractions, q=1.5):
    return (1.0 - (fractions**q).sum()) / (q - 1.0)


def test_custom_gini_matches_builtin():
    assert are_trees_equal(fit(own_gini).predictor.trees, fit("gini").predictor.trees)


def test_impurity_parameters_do_not_recompile():
    assert str(fit(tsallis(q=2.0), max_depth=3).predictor) == str(
        fit("gini", max_depth=3).predictor
    )
    assert not are_trees_equal(fit(tsallis(q=0.2)).predictor.trees, fit(tsallis).predictor.trees)
    data = build_dataset(FRAME)
    assert len({compile_criterion(tsallis(q=q).criterion(data)) for q in (0.5, 2, 3.0)}) == 1


def test_regression_impurity_receives_uncentered_mean():
    @kd.impurity("regression")
    def poisson(mean, variance):
        return -mean * np.log(mean)

    frame = make_mixed_frame(400, regression=True).with_columns(pl.col("y").exp())
    short, full = (
        fit(impurity, frame, max_depth=4, min_samples_leaf=9) for impurity in (poisson, "poisson")
    )
    assert short.predict(frame).to_list() == pytest.approx(full.predict(frame).to_list())


def test_predictor_does_not_pickle_impurity():
    assert b"tsallis" not in pickle.dumps(fit(tsallis).predictor)


def test_poisson_predicts_positive_and_rejects_negative_targets():
    frame = pl.DataFrame({"x": range(6), "y": [0.0, 0.0, 0.0, 1.5, 2.0, 0.0]})
    assert fit("poisson", frame).predict(frame).min() > 0
    with pytest.raises(DataError, match="'y' ranges from -1 to 1"):
        fit("poisson", frame.with_columns(pl.col("y") - 1))


def test_nan_impurity_raises_plugin_error():
    @kd.impurity("classification")
    def unguarded_entropy(fractions):
        return -fractions[0] * np.log(fractions[0]) - fractions[1] * np.log(fractions[1])

    with pytest.raises(PluginError, match="where a class fraction is 0"):
        fit(unguarded_entropy)


def test_compile_error_names_impurity():
    @kd.impurity("classification")
    def polars_variance(fractions):
        return pl.Series(fractions).var()

    with pytest.raises(CompileError, match="polars_variance"):
        fit(polars_variance)


def test_impurity_rejects_wrong_task():
    with pytest.raises(SettingError, match="does not do classification"):
        fit("mse")
    with pytest.raises(SettingError, match="Write @impurity"):
        kd.impurity(len)


def add_to_arm(sums, mass, target, auxiliary):
    arm = 2 * int(auxiliary[0])
    sums[arm] += mass
    sums[arm + 1] += mass * target


def compute_effect(parameters, node, parent):
    return node.sums[3] / node.sums[2] - node.sums[1] / node.sums[0]


def write_effect(parameters, node, out):
    out[0] = compute_effect(parameters, node, node)


def compute_effect_gain(parameters, left, right):
    difference = compute_effect(parameters, left, left) - compute_effect(parameters, right, right)
    return difference**2 * left.mass * right.mass / (left.mass + right.mass) - parameters[0]


def has_both_arms(parameters, child):
    return min(child.sums[0], child.sums[2]) >= 20


@attrs.frozen
class Uplift:
    tasks: ClassVar = ("regression",)
    auxiliary_columns: ClassVar = ("treated",)

    def criterion(self, data):
        return Criterion(
            width=4,
            add=add_to_arm,
            value=write_effect,
            order=compute_effect,
            gain=compute_effect_gain,
            admits=has_both_arms,
            parameters=np.array([2.0]),
            auxiliary=self.auxiliary_columns,
        )


def test_criterion_reads_auxiliary_column_and_skips_negative_gain():
    rng = np.random.default_rng(0)
    helped, other, treated = rng.integers(2, size=(3, 2_000))
    y = 0.2 * other + 3.0 * helped * treated + rng.normal(size=2_000) / 10
    frame = pl.DataFrame({"helped": helped, "other": other, "treated": treated, "y": y})
    fitted = fit(Uplift(), frame)
    assert fitted.predictor.n_leaves == 2
    assert fitted.predict(frame.drop("treated")).to_numpy() == pytest.approx(3 * helped, abs=0.05)


# A tree grown with a flat impurity has one leaf, and otherwise two.
SOURCE = """
import kodachi as kd, polars as pl
SCALE = {scale}

def helper(share):
    return {factor} * share

@kd.impurity("classification")
def edited(shares):
    return SCALE * helper(shares[0]) * shares[1]

def n_leaves():
    model = kd.model("tree", impurity=edited, min_impurity_decrease=0.1)
    frame = pl.DataFrame(dict(x=[0, 0, 1, 1], y=[0, 0, 1, 1]))
    return kd.fit(model, frame, target="y").predictor.n_leaves
"""
EDITS = [(1.0, 1.0, 2), (0.0, 1.0, 1), (1.0, 0.0, 1), (1.0, 1.0, 2)]


def test_impurity_recompiles_after_notebook_edit():
    cell = {"__name__": "__main__"}
    exec(SOURCE.format(scale=1.0, factor=1.0), cell)
    assert cell["n_leaves"]() == 2
    exec("SCALE = 0.0", cell)
    assert cell["n_leaves"]() == 1
    exec("SCALE = 1.0\ndef helper(share):\n    return 0.0 * share", cell)
    assert cell["n_leaves"]() == 1


def test_impurity_recompiles_after_package_edit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "edited_package").mkdir()
    for scale, factor, n_leaves in EDITS:
        (tmp_path / "edited_package" / "__init__.py").write_text(
            SOURCE.format(scale=scale, factor=factor)
        )
        importlib.invalidate_caches()
        assert importlib.import_module("edited_package").n_leaves() == n_leaves
        del sys.modules["edited_package"]


def test_impurity_in_script_is_cached_until_edited(tmp_path):
    script = tmp_path / "script.py"
    count_compiles_source = """
from numba.core import event
with event.install_recorder("numba:compile") as compiles:
    print(n_leaves(), len(compiles.buffer))
"""

    def run_script(scale):
        script.write_text(SOURCE.format(scale=scale, factor=1.0) + count_compiles_source)
        output = subprocess.check_output([sys.executable, script], text=True)
        return [int(word) for word in output.split()]

    assert run_script(1.0)[0] == 2
    assert run_script(0.0)[0] == 1
    assert run_script(1.0) == [2, 0]
