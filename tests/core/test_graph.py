import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import kodachi as kd
from kodachi.errors import ExportError
from kodachi.fitting.baseline import Baseline, Constant
from kodachi.graph import (
    concatenate,
    count_edges,
    evaluate_expression,
    make_inputs,
    sort_topologically,
)
from kodachi.testing import ConformanceError, checks_for

VALUES = np.random.default_rng(0).normal(0, 50, (20, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (2 - x) * [1, 2, 3] / (x * x + 1),
        lambda x: np.array([1.0, 2.0, 3.0]) - np.float64(2) * -x,
        lambda x: x // 7 + x % 7,
        lambda x: (x > 3) * 1 + (np.float64(0) >= x) * 2 + (x <= 9) * 4,
        lambda x: np.sin(x) + np.log(np.exp(np.floor(x))),
        lambda x: x.clip(-5, 5) @ np.eye(3)[:, :2],
    ],
)
def test_expression_matches_numpy(function):
    result = evaluate_expression(function(make_inputs(3)), VALUES)
    np.testing.assert_allclose(result, function(VALUES), atol=1e-12)


def test_softmax_matches_scipy():
    result = evaluate_expression((make_inputs(3) * 100).softmax(), VALUES)
    np.testing.assert_allclose(result, special.softmax(VALUES * 100, axis=1))


@given(st.lists(st.integers(-20, 20), max_size=40))
def test_count_edges_matches_searchsorted(edges):
    values = np.arange(-21, 22, 0.5)
    result = evaluate_expression(count_edges(make_inputs(1), sorted(edges)), values[:, np.newaxis])
    assert result.ravel().tolist() == np.searchsorted(sorted(edges), values, "right").tolist()


def test_selection_drops_unused_columns():
    x, y = make_inputs(2)
    assert sort_topologically([concatenate([x + 1, y, np.exp(x)])[1]]) == [y]


def test_expression_rejects_unsupported_use():
    with pytest.raises(TypeError, match="where"):
        bool(make_inputs(1) > 0)
    with pytest.raises(ExportError, match="tanh"):
        np.tanh(make_inputs(1))
    with pytest.raises(ExportError, match="width 3; got 2"):
        make_inputs(2) @ np.ones(3)


class ShiftedConstant(Constant):
    def to_graph(self, inputs, columns):
        return super().to_graph(inputs, columns) + 1e-7


@attrs.frozen
class ShiftedBaseline(Baseline):
    def fit(self, data, context):
        return ShiftedConstant(super().fit(data, context).outputs)


def test_export_check_detects_wrong_graph():
    correct, wrong = (
        check
        for check in checks_for(kd.model("baseline"), ShiftedBaseline())
        if check.name == "export"
    )
    correct()
    with pytest.raises(ConformanceError, match="to_graph"):
        wrong()
