import pytest

import kodachi as kd
from kodachi.errors import LimitError, SettingError
from kodachi.plugins import describe_component, parse_spec


def test_grid_has_every_combination():
    grid = kd.grid(kd.model("tree", min_samples_leaf=3), max_depth=[1, 2], impurity=["gini", "mse"])
    assert [(tree.max_depth, tree.impurity, tree.min_samples_leaf) for tree in grid] == [
        (1, "gini", 3),
        (1, "mse", 3),
        (2, "gini", 3),
        (2, "mse", 3),
    ]


@pytest.mark.parametrize(
    ("axes", "error", "message"),
    [
        ({"depth": [1]}, SettingError, "Did you mean 'max_depth'"),
        ({"max_depth": 3}, SettingError, "needs a list"),
        ({"max_depth": [-1]}, SettingError, "max_depth must be"),
        ({"max_depth": range(1, 10**12)}, LimitError, "the limit is 10,000"),
    ],
)
def test_grid_rejects_invalid_axes(axes, error, message):
    with pytest.raises(error, match=message):
        kd.grid(kd.model("tree"), **axes)


def test_model_error_lists_known_names():
    with pytest.raises(SettingError, match=r"Did you mean 'forest'\? Known: .*'boosting'"):
        kd.model("forrest")
    with pytest.raises(SettingError, match=r"no tree setting 'depth'.*'max_leaf_nodes'"):
        kd.model("tree", depth=2)


@pytest.mark.parametrize(
    "text",
    [
        "baseline",
        "tree(max_depth=8)",
        "tree(impurity='entropy')",
        "bagging(base=knn(n_neighbors=3))",
        "boosting(loss=poisson())",
        "pipeline(transforms=[standardize(), 'impute'], model=logistic(l2=0.5))",
    ],
)
def test_parse_spec_inverts_describe_component(text):
    assert describe_component(parse_spec(kd.registry().models, text)) == text


def test_parse_spec_reads_bare_words_as_strings():
    assert parse_spec(kd.registry().models, "tree(impurity=entropy)").impurity == "entropy"


@pytest.mark.parametrize("text", ["tree(8)", "tree(max_depth=", "tree(max_depth=1+1)", "a.b()"])
def test_parse_spec_rejects_expressions(text):
    with pytest.raises(SettingError, match="Cannot read the model"):
        parse_spec(kd.registry().models, text)


def test_grid_accepts_name_and_suggests_equivalent_parameter():
    assert [model.n_neighbors for model in kd.grid("knn", n_neighbors=[1, 2])] == [1, 2]
    with pytest.raises(kd.KodachiError, match="Use 'l2'"):
        kd.grid("logistic", C=[1.0])
