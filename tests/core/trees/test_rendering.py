"""Tests rendering as text, DataFrame and SVG."""

from xml.etree import ElementTree

import attrs
import numpy as np
import pytest

from kodachi.data import Column, Schema, Target
from kodachi.errors import LimitError, SettingError
from kodachi.trees import concatenate_trees, rendering
from support.tree_samples import build_chain_tree, build_tree, make_random_trees, make_schema

CHURN = Target("churn", "classification", ("no", "yes"))
SCHEMA = Schema((Column("joined", "date"), Column("plan", "category", ("a", "b", "c"))), CHURN)


def make_split(column, weight_sum, value, *children, **fields):
    return {"column": column, "mass": weight_sum, "value": value, "children": children, **fields}


def make_leaf(weight_sum, value):
    return {"mass": weight_sum, "value": value}


TREE = build_tree(
    make_split(
        0,
        1_004,
        [0.5, 0.5],
        make_split(
            1, 4, [0.25, 0.75], make_leaf(1, [1, 0]), make_leaf(3, [0, 1]), category_set=[0, 2]
        ),
        make_leaf(1_000, [0.6, 0.4]),
        threshold=1.5,
    ),
    dict,
)


def make_stump(**fields):
    return build_tree(
        make_split(0, 2, [0.0], make_leaf(1, [1.0]), make_leaf(1, [2.0]), **fields), dict
    )


def test_text_uses_original_names_units_and_labels():
    assert TREE.text(SCHEMA).splitlines() == [
        "all rows (1,004 rows)",
        "├─ joined ≤ 1970-01-02 (4 rows)",
        "│  ├─ plan in {a, c} → no 100.0% (1 row)",
        "│  └─ plan not in {a, c} → yes 100.0% (3 rows)",
        "└─ joined > 1970-01-02 or missing → no 60.0%, yes 40.0% (1,000 rows)",
    ]
    assert TREE.text(SCHEMA, max_depth=1).splitlines()[1].endswith("yes 75.0%, no 25.0% (4 rows) …")
    with pytest.raises(SettingError, match="max_depth"):
        TREE.text(SCHEMA, max_depth=-1)


@pytest.mark.parametrize(
    ("column", "fields", "expected"),
    [
        (Column("x"), {"threshold": 0.15, "missing_left": True}, ("≤ 0.15 or missing", "> 0.15")),
        (Column("x"), {"threshold": np.inf}, ("is present", "is missing")),
        (Column("x", "boolean"), {"threshold": 0.5}, ("is False", "is True or missing")),
        (Column("x", "duration"), {"threshold": 90}, ("≤ 0:01:30", "> 0:01:30 or missing")),
        (SCHEMA.columns[1], {"category_set": [1], "missing_left": True}, ("is not b", "is b")),
    ],
)
def test_format_rules_covers_each_column_type(column, fields, expected):
    assert (
        rendering.format_rules(make_stump(**fields), 0, Schema((column,), Target("y"))) == expected
    )


def test_text_size_is_linear_in_depth():
    lines = build_chain_tree(3_000, 1).text(make_schema((0,))).splitlines()

    assert len(lines) == 6_001
    assert max(map(len, lines)) < 200


def test_nodes_returns_one_row_per_node():
    nodes = concatenate_trees([TREE, TREE]).nodes(SCHEMA)

    assert nodes.columns[-2:] == ["share_no", "share_yes"]
    assert nodes.rows()[5:8] == [
        (1, 0, 0, "joined", 1.5, None, False, 1, 2, 1_004, 0.5, 0.5),
        (1, 1, 1, "plan", None, ["a", "c"], False, 3, 4, 4, 0.25, 0.75),
        (1, 2, 1, None, None, None, None, None, None, 1_000, 0.6, 0.4),
    ]
    assert TREE.head(0).nodes(SCHEMA).schema == nodes.schema


def test_rendering_escapes_user_text():
    unsafe_text = '<b>"年齢&\x1b[31m\n\uffff'
    columns = (Column(unsafe_text), Column("]]>", "category", ("<i>", unsafe_text, "z")))
    schema = Schema(columns, attrs.evolve(CHURN, name=unsafe_text, classes=(unsafe_text, "</svg>")))
    svg = ElementTree.fromstring(TREE.draw(schema).svg)
    escaped = '<b>"年齢&\\x1b[31m\\n\\uffff'

    assert {node.tag.split("}")[1] for node in svg.iter()} == {
        "svg",
        "rect",
        "path",
        "g",
        "title",
        "text",
    }
    assert escaped in "".join(svg.itertext())
    assert escaped in TREE.text(schema)
    assert len(TREE.text(schema).splitlines()) == 5


def test_draw_respects_max_depth_without_overlap(tmp_path):
    schema = make_schema()
    trees = make_random_trees(np.random.default_rng(0), schema, 1, 2_000)
    diagram = trees.draw(schema, max_depth=5)
    diagram.save(tmp_path / "tree.svg")
    boxes = ElementTree.parse(tmp_path / "tree.svg").findall("{*}g")
    corners = np.array([box.get("transform")[10:-1].split() for box in boxes], float)
    size = [float(boxes[0].find("{*}rect").get(side)) for side in ("width", "height")]

    assert len(boxes) == np.count_nonzero(trees.depths <= 5)
    assert (abs(corners - corners[:, None]) < size).all(axis=2).sum() == len(boxes)
    assert diagram._repr_svg_().startswith("<svg")
    with pytest.raises(LimitError, match="max_depth"):
        trees.draw(schema, max_depth=99)
