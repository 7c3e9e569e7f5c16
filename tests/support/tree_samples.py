"""Synthetic trees, and plain-Python reference implementations of the tree kernels."""

import itertools
import math

import numpy as np

from kodachi.data import Column, Features, Schema, Target
from kodachi.trees import LEAF, Trees, concatenate_trees

SPECIAL_VALUES = [-np.inf, np.inf, np.nan, 0.0, -0.0]


def build_tree(root, describe, first_output=0):
    """Build one tree. `describe(node)` returns a node's fields, with `children` for a split."""
    queue, nodes = [root], []
    for source in queue:
        node = {"column": LEAF, "threshold": 0.0, "missing_left": False, "category_set": []}
        node |= describe(source)
        node["left"] = len(queue) if "children" in node else 0
        queue.extend(node.get("children", ()))
        nodes.append(node)
    fields = ("column", "left", "threshold", "missing_left", "mass", "value")
    return Trees(
        starts=[0, len(nodes)],
        first_output=[first_output],
        category_starts=np.cumsum([0] + [len(node["category_set"]) for node in nodes]),
        categories=[code for node in nodes for code in sorted(node["category_set"])],
        **{name: [node[name] for node in nodes] for name in fields},
    )


def make_schema(cardinalities=(0, 0, 0, 5, 70, 3_000)):
    """Return a schema with a numeric column per 0, and otherwise a categorical column."""
    columns = [
        Column(f"c{index}", "category", tuple(f"k{code:04}" for code in range(count)))
        if count
        else Column(f"x{index}")
        for index, count in enumerate(cardinalities)
    ]
    return Schema(tuple(columns), Target("y"))


def make_random_values(rng, column, count):
    if column.is_category:
        codes = rng.integers(len(column.categories), size=count)
        return np.where(rng.random(count) < 0.1, np.nan, codes).astype(np.float32)
    # Rounded, so that values often equal thresholds.
    values = rng.normal(size=count).round(rng.integers(1, 4))
    return np.where(rng.random(count) < 0.1, rng.choice(SPECIAL_VALUES, count), values)


def make_random_features(rng, schema, n_rows):
    values = [make_random_values(rng, column, n_rows) for column in schema.columns]
    return Features(schema.columns, values)


def make_random_trees(rng, schema, n_trees, n_leaves, width=1, n_outputs=None):
    def describe(source):
        leaves, weight_sum = source
        node = {"mass": weight_sum, "value": rng.normal(size=width)}
        if leaves == 1:
            return node
        index, n_left_leaves, fraction = (
            rng.integers(len(schema.columns)),
            rng.integers(1, leaves),
            rng.random(),
        )
        column = schema.columns[index]
        if count := len(column.categories):
            node["category_set"] = rng.choice(
                count, rng.integers(1, min(count, rng.choice([4, 90]))), replace=False
            )
        else:
            node["threshold"] = np.fmax(make_random_values(rng, column, 1)[0], -np.inf)
        children = [
            (n_left_leaves, weight_sum * fraction),
            (leaves - n_left_leaves, weight_sum * (1 - fraction)),
        ]
        return node | {"column": index, "missing_left": rng.random() < 0.5, "children": children}

    n_first_outputs = (n_outputs or width) - width + 1
    return concatenate_trees(
        [build_tree((n_leaves, 100.0), describe, tree % n_first_outputs) for tree in range(n_trees)]
    )


def build_chain_tree(depth, n_columns):
    """Build a degenerate tree whose split `d` sends values up to `d` to a leaf of value `d`."""

    def describe(source):
        level, is_leaf = source
        node = {"mass": 1.0 if is_leaf else depth - level + 1.0, "value": [float(level)]}
        children = [(level, True), (level + 1, level + 1 == depth)]
        split = {"column": level % n_columns, "threshold": level, "children": children}
        return node if is_leaf else node | split

    return build_tree((0, False), describe)


def convert_lightgbm(booster, schema):
    """Convert a LightGBM booster that was fitted on encoded features."""

    def describe(node):
        if "leaf_value" in node:
            return {"mass": node.get("leaf_count", 1), "value": [node["leaf_value"]]}
        split = {
            "column": node["split_feature"],
            "mass": node["internal_count"],
            "value": [node["internal_value"]],
            "children": [node["left_child"], node["right_child"]],
        }
        if node["decision_type"] == "==":
            return split | {
                "category_set": [int(code) for code in str(node["threshold"]).split("||")]
            }
        saw_missing = node["missing_type"] == "NaN"
        missing_left = node["default_left"] if saw_missing else node["threshold"] >= 0
        return split | {"threshold": node["threshold"], "missing_left": missing_left}

    model = booster.dump_model()
    return concatenate_trees(
        [
            build_tree(tree["tree_structure"], describe, index % model["num_tree_per_iteration"])
            for index, tree in enumerate(model["tree_info"])
        ]
    )


def find_child_naively(trees, root, node, value):
    category_set = trees.categories[trees.category_starts[node] : trees.category_starts[node + 1]]
    if math.isnan(value):
        goes_left = trees.missing_left[node]
    elif len(category_set):
        goes_left = trees.missing_left[node] != (value in category_set)
    else:
        goes_left = value <= trees.threshold[node]
    return root + trees.left[node] + (not goes_left)


def find_leaf_naively(trees, tree, row):
    node = root = trees.starts[tree]
    while trees.column[node] != LEAF:
        node = find_child_naively(trees, root, node, row[trees.column[node]])
    return node


def predict_naively(trees, matrix, base):
    sums = np.tile(base, (len(matrix), 1))
    for row, total in zip(matrix, sums, strict=True):
        for tree, first in enumerate(trees.first_output):
            total[first : first + trees.value.shape[1]] += trees.value[
                find_leaf_naively(trees, tree, row)
            ]
    return sums


def compute_shapley_values(value_function, n_players):
    """Return Shapley values by enumerating all coalitions. The last axis is the player."""
    players = range(n_players)
    subsets = [s for size in range(n_players + 1) for s in itertools.combinations(players, size)]
    coalition_values = {frozenset(subset): value_function(subset) for subset in subsets}
    values = [
        sum(
            (coalition_values[coalition | {player}] - value)
            / n_players
            / math.comb(n_players - 1, len(coalition))
            for coalition, value in coalition_values.items()
            if player not in coalition
        )
        for player in players
    ]
    return np.stack(values, axis=-1)
