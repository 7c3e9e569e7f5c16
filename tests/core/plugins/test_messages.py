"""Tests the hints that errors give for scikit-learn's names and conventions."""

import dataclasses

import numpy as np
import pytest

import kodachi as kd
from kodachi.errors import SettingError
from kodachi.plugins import describe_component, parse_spec

Y = [0, 1]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("RandomForestClassifier", "forest"),
        ("ExtraTreesRegressor", "extra_trees"),
        ("DecisionTreeClassifier", "tree"),
        ("KNeighborsClassifier", "knn"),
        ("LGBMClassifier", "boosting"),
        ("ridge", "linear"),
        ("LinearRegression", "linear"),
    ],
)
def test_unknown_model_suggests_registered_name(name, expected):
    with pytest.raises(SettingError, match=f"Did you mean '{expected}'"):
        kd.model(name)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kd.model("logistic", C=0.1), "Use 'l2'. `l2` is 1 / C"),
        (lambda: kd.model("forest", criterion="gini"), "Use 'impurity'"),
        (lambda: kd.model("forest", random_state=0), "`seed`"),
        (lambda: kd.model("forest", max_dept=3), "Did you mean 'max_depth'"),
        (lambda: kd.model("knn", criterion="gini"), r"'criterion'\. Known"),
        (lambda: kd.model("forest(max_depth=3)"), "parameters as keywords"),
        (lambda: kd.model(["forest"]), "must be a str"),
        (lambda: kd.model("tree", impurity=lambda probabilities: 0), "with @kodachi.impurity"),
        (lambda: kd.score("f1", Y, Y, pos_label=0), "Use `positive`"),
        (lambda: kd.score("accuracy", Y, Y, sample_weight=Y), "Use `weight`"),
        (lambda: kd.score("kappa", Y, Y), "'accuracy'.*'specificity'"),
        (lambda: kd.score(Y, Y, "accuracy"), "type list, which lacks 'needs'"),
        (lambda: kd.pipeline("StandardScaler", "knn"), "Did you mean 'standardize'"),
        (lambda: kd.pipeline("knn", "standardize"), "its last step"),
        (lambda: kd.pipeline([("scale", "standardize"), ("knn", "knn")]), "without a list"),
        (
            lambda: parse_spec(kd.registry().models, f"tree(max_depth={'-' * 10**5}1)"),
            "Cannot read",
        ),
    ],
)
def test_error_message_names_remedy(call, message):
    with pytest.raises(SettingError, match=message):
        call()


def test_describe_component_formats_array_and_label_parameters():
    @dataclasses.dataclass(frozen=True)
    class Costs:
        prices: np.ndarray
        label: str = "yes"

    assert (
        describe_component(Costs(np.array([1.0, 2.0]), "no"))
        == "Costs(prices=[1.0, 2.0], label='no')"
    )
