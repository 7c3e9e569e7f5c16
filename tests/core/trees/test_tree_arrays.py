import numpy as np
import pytest

from kodachi.errors import ModelFileError
from kodachi.protocols import State
from kodachi.trees import Trees
from support.tree_samples import make_random_trees, make_schema

SCHEMA = make_schema((0, 3))
# Two trees: a split on a number above a split on categories, and a lone leaf.
VALID_TREES = Trees(
    starts=[0, 5, 6],
    first_output=[0, 1],
    column=[0, -1, 1, -1, -1, -1],
    left=[1, 0, 3, 0, 0, 0],
    threshold=[np.inf, 0, 0, 0, 0, 0],
    missing_left=[False] * 6,
    category_starts=[0, 0, 0, 2, 2, 2, 2],
    categories=[0, 2],
    mass=[3, 1, 2, 2, 0, 3],
    value=np.ones((6, 1)),
)


@pytest.mark.parametrize(
    "trees",
    [
        VALID_TREES,
        VALID_TREES.head(0),
        make_random_trees(np.random.default_rng(0), SCHEMA, 9, 30, 2),
    ],
)
def test_from_state_restores_valid_trees(trees):
    restored = Trees.from_state(State("trees", 1, arrays=trees.to_arrays()), SCHEMA, 2)

    np.testing.assert_equal(restored.to_arrays(), trees.to_arrays())


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("starts", 1, 6, "do not partition the nodes"),
        ("starts", 1, -(2**63), "do not partition the nodes"),
        ("starts", 2, 7, "do not partition the nodes"),
        ("left", 2, 2, "child index is out of range"),
        ("left", 2, 4, "child index is out of range"),
        ("left", 0, 3, "no parent, or two"),
        ("column", 2, -1, "no parent, or two"),
        ("column", 0, 2, "column that does not exist"),
        ("column", 1, -2, "column that does not exist"),
        ("column", 2, 0, "category that does not exist"),
        ("threshold", 0, np.nan, "NaN"),
        ("category_starts", 3, 3, "do not partition the categories"),
        ("category_starts", 3, 1, "category that does not exist"),
        ("categories", 1, 3, "category that does not exist"),
        ("categories", 0, -1, "category that does not exist"),
        ("categories", 0, 2, "out of order"),
        ("first_output", 1, 2, "output that does not exist"),
        ("first_output", 0, -1, "output that does not exist"),
        ("value", 3, np.inf, "not finite"),
        ("mass", 3, -1, "mass"),
        ("mass", 3, np.nan, "mass"),
    ],
)
def test_from_state_names_each_invalid_array(name, index, value, message):
    arrays = {key: array.copy() for key, array in VALID_TREES.to_arrays().items()}
    arrays[name][index] = value
    with pytest.raises(ModelFileError, match=message):
        Trees.from_state(State("trees", 1, arrays=arrays), SCHEMA, 2)


@pytest.mark.parametrize("name", VALID_TREES.to_arrays())
def test_from_state_rejects_wrong_shape_or_dtype(name):
    arrays = VALID_TREES.to_arrays()
    for invalid in (arrays[name][:-1], arrays[name].astype(np.float32)):
        with pytest.raises(ModelFileError):
            Trees.from_state(State("trees", 1, arrays=arrays | {name: invalid}), SCHEMA, 2)
